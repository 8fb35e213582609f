"""How a command's flags are divided between its models."""

from pathlib import Path

import pytest

from tandem.errors import StartupError
from tandem.settings.engine import EngineSettings, Precision
from tandem.settings.preprocess import PreprocessSettings
from tandem_cli.model_flags import plan
from tandem_cli.services import NOT_FOR_SERVE


def test_what_names_one_models_files_goes_to_the_first_and_the_rest_to_all():
    front = PreprocessSettings(revision="v2", chat_template=Path("t.jinja"), max_pixels=5)
    plans, engines = plan(["a", "b"], front, EngineSettings(revision="v2", assistant_model="d", threads=3), [], set())
    assert [(each.settings.revision, each.settings.chat_template) for each in plans] == [
        ("v2", Path("t.jinja")),
        (None, None),
    ]
    assert [each.settings.max_pixels for each in plans] == [5, 5]
    assert engines == {
        "a": EngineSettings(revision="v2", assistant_model="d", threads=3),
        "b": EngineSettings(threads=3),
    }


def test_flags_for_one_model_reach_both_services_and_change_nothing_else(monkeypatch):
    monkeypatch.setenv("TANDEM_THREADS", "7")
    flags = ["second=--precision int8 --revision=v3", "b=--chat-template 'my file.jinja' --eager"]
    plans, engines = plan(
        ["a", "b"], PreprocessSettings(served_name=["second=b"]), EngineSettings(threads=3), flags, set()
    )
    assert engines["a"] == EngineSettings(threads=3)
    assert engines["b"] == EngineSettings(threads=3, precision=Precision.INT8, revision="v3", eager=True)
    assert [(each.settings.revision, each.settings.chat_template) for each in plans] == [
        (None, None),
        ("v3", Path("my file.jinja")),
    ]


def test_a_flag_that_repeats_loses_no_value():
    computing = EngineSettings(adapter=["x=one"], plugin=["all"])
    flags = ["a=--adapter y=two", "b=--plugin own", "first=--adapter z=three"]
    _, engines = plan(["a", "b"], PreprocessSettings(served_name=["first=a"]), computing, flags, set())
    assert engines == {
        "a": EngineSettings(adapter=["x=one", "y=two", "z=three"], plugin=["all"]),
        "b": EngineSettings(plugin=["all", "own"]),
    }


def test_names_and_engines_go_to_their_models():
    front = PreprocessSettings(served_name=["x=b", "y=b"], engine=["a=h:1", "x=h:2", "b=[::1]:3"])
    plans, _ = plan(["a", "b"], front, None, [], set())
    assert [(each.name, each.aliases, each.settings.engine) for each in plans] == [
        ("a", [], ["h:1"]),
        ("x", ["x", "y"], ["h:2", "[::1]:3"]),
    ]
    (alone,), _ = plan(["a"], PreprocessSettings(served_name=["x", "a"], engine=["h:1"]), None, [], set())
    assert (alone.aliases, alone.settings.engine) == (["x", "a"], ["h:1"])


@pytest.mark.parametrize(
    ("models", "front", "flags_for", "message"),
    [
        ("aa", {}, [], "a is listed twice"),
        ("ab", {"served_name": ["x"]}, [], "--served-name: .* x=MODEL"),
        ("ab", {"served_name": ["x=c"]}, [], "--served-name: 'c' is not one of the models: a, b"),
        ("ab", {"served_name": ["x=a", "x=b"]}, [], "'x' is a name of a already"),
        ("ab", {"served_name": ["b=a"]}, [], "'b' is a name of b already"),
        ("a", {"served_name": [""]}, [], "--served-name: got ''"),
        ("ab", {"engine": ["h:1"]}, [], "--engine: .* MODEL=h:1"),
        ("ab", {"engine": ["a=h:1"]}, [], "--engine: b has none"),
        ("ab", {}, ["a=--adapter b=folder"], "--adapter: 'b' is a name of b already"),
        ("ab", {}, ["a=--adapter x=one", "b=--adapter x=two"], "--adapter: 'x' is a name of a already"),
        ("ab", {}, ["c=--eager"], "--flags-for: 'c' is not one"),
        ("ab", {}, ["b"], "--flags-for b: no flag follows"),
        ("ab", {}, ["b=--precision int3"], "--flags-for b: .*--precision.*int3"),
        ("ab", {}, ["b=--revision 'open"], "--flags-for b: No closing quotation"),
        ("ab", {}, ["b=--port 1"], "--flags-for b: .*--port"),
        ("ab", {}, ["b=--http-port 1"], "--http-port cannot be set for one model"),
        ("ab", {}, ["b=--engine-api-key k"], "--engine-api-key cannot be set for one model"),
    ],
)
def test_what_is_unclear_is_refused(models, front, flags_for, message):
    with pytest.raises(StartupError, match=message):
        plan(list(models), PreprocessSettings(**front), EngineSettings(), flags_for, NOT_FOR_SERVE)


def test_a_preprocessor_takes_no_flag_of_an_engine():
    with pytest.raises(StartupError, match="--eager cannot be set"):
        plan(["a"], PreprocessSettings(), None, ["a=--eager"], set())
