import grpc
import pytest
import torch
import transformers

from engine_service.api import Plugins
from engine_service.plugins import loading as plugin_loading
from tandem.errors import StartupError
from tests.support.plugins import even_or_odd

PROMPT = [40, 41, 42]
MODES = [{}, {"num_beams": 3}, {"do_sample": True, "seed": 4, "num_return_sequences": 2}, {"use_assistant": True}]
REGISTERS = "def register(plugins):\n    plugins.add_logits_processor(NAME, print)\n"


@pytest.mark.parametrize("mode", MODES)
def test_transformers_classes_work_unchanged(llama, oracle, mode):
    ours = {
        "logits_processor": [
            ("no_repeat", {"ngram_size": 1}),
            ("prefix_class", {"parity": 1}),
            ("top_k", {"top_k": 7}),
        ],
        "stopping_criteria": ("max_length", {"max_length": 12}),
    }
    processors = [
        transformers.NoRepeatNGramLogitsProcessor(1),
        transformers.PrefixConstrainedLogitsProcessor(even_or_odd(1), mode.get("num_beams", 1)),
        transformers.TopKLogitsWarper(7),
    ]
    result = llama.generate(PROMPT, max_new_tokens=30, **ours, **mode)
    criteria = [lambda input_ids, _scores: input_ids.shape[1] >= 12]
    oracle.check(result, PROMPT, max_new_tokens=20, logits_processor=processors, stopping_criteria=criteria, **mode)
    assert "criterion" in [output.finish_reason for output in result.outputs]


@pytest.mark.parametrize("mode", MODES)
def test_prefix_allowed_tokens_fn(llama, oracle, mode):
    options = {"max_new_tokens": 9, "forced_eos_token_id": 301, **mode}
    result = llama.generate(PROMPT, logits_processor=("even_or_odd", {"parity": 0}), **options)
    oracle.check(result, PROMPT, prefix_allowed_tokens_fn=even_or_odd(0), **options)


def test_a_custom_strategy(llama, oracle):
    tokens = llama.generate(PROMPT, custom_generate="second_best", max_new_tokens=6).token_ids
    assert tokens == oracle.logits(PROMPT + tokens[:-1])[2:].topk(2).indices[:, 1].tolist()
    assert {"second_best", "diverse_beam_search", "top_k"} <= set(llama.info().plugins)


def test_a_strategy_goes_on_after_the_engine_has_extended_its_branch(llama, oracle):
    result = llama.generate(PROMPT, custom_generate="extend", max_new_tokens=20, eos_token_id=[])
    assert len(result.token_ids) == 20
    assert result.token_ids[::-1] == oracle.logits(PROMPT + result.token_ids[:0:-1])[2:].argmax(-1).tolist()


def test_extending_a_branch_drops_its_draft(llama):
    options = {"max_new_tokens": 5, "sequence_bias": [[[7], 3.0]], "logprobs": 0}
    plain = llama.generate(PROMPT, custom_generate="extend", **options)
    for draft in ([7], plain.token_ids[::-1][:2]):
        assert llama.generate(PROMPT, custom_generate=("extend", {"draft": draft}), **options).outputs == plain.outputs


def test_diverse_beam_search_is_a_beam_search_for_each_group_in_turn(llama, oracle):
    """transformers no longer has it, so each group is generate()'s beam search, penalised by the groups before."""
    taken, expected = [[] for _ in range(8)], []
    for _ in range(3):
        own = []

        def penalize(input_ids, scores, own=own):
            step = input_ids.shape[1] - len(PROMPT)
            scores = scores - 1.5 * torch.bincount(
                torch.tensor(taken[step], dtype=torch.long), minlength=scores.shape[1]
            )
            own += [input_ids[:, -1].tolist()] if step else []
            return scores

        group = oracle.generate(
            PROMPT, num_beams=2, num_return_sequences=2, max_new_tokens=8, min_new_tokens=8, logits_processor=[penalize]
        )
        for step, tokens in enumerate([*own, [tokens[-1] for tokens in group.tokens]]):
            taken[step] += tokens
        expected += zip(group.scores, group.tokens, strict=True)
    plugin = "diverse_beam_search", {"num_beam_groups": 3, "diversity_penalty": 1.5}
    result = llama.generate(
        PROMPT, custom_generate=plugin, num_beams=6, num_return_sequences=6, max_new_tokens=8, min_new_tokens=8
    )
    assert [output.token_ids for output in result.outputs] == [tokens for _, tokens in sorted(expected, reverse=True)]
    llama.assert_no_leak()


def test_a_plugin_that_fails_ends_its_own_request_alone(llama, oracle):
    faults = [{"logits_processor": ("raising", {"error": error})} for error in ("zero", "exit", "none")]
    faults += [
        {"stopping_criteria": ("raising", {"error": error}), "num_beams": 2} for error in ("zero", "exit", "none")
    ]
    faults += [{"logits_processor": "nan", **mode} for mode in ({}, {"do_sample": True}, {"num_beams": 2})]
    kinds = ("token", "length", "released", "emit", "raise", "yield", "rows", "device")
    faults += [{"custom_generate": ("faulty", {"fault": fault})} for fault in kinds]
    long = {"max_new_tokens": 20, "eos_token_id": []}
    faults += [{"logits_processor": ("late", {"error": error}), **long} for error in ("zero", "nan")]
    faults += [{"stopping_criteria": ("late", {"error": "zero"}), **long}]
    faults += [{"custom_generate": ("extend", {"most": 10**6}), **long}]
    faults += [{"custom_generate": "extend", "guidance_scale": 2.0, **long}]
    options = {"max_new_tokens": 40, "do_sample": True, "seed": 1}
    good, *errors = llama.all([(PROMPT, options)] + [(PROMPT, fault) for fault in faults])
    oracle.check(good, PROMPT, **options)
    assert [type(error).__name__ for error in errors] == ["RequestError"] * len(faults)
    assert errors[0].code == grpc.StatusCode.INTERNAL
    assert errors[0].message.startswith("config.logits_processors[0]: raising raised ZeroDivisionError")
    llama.assert_no_leak()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logits_processor": "os.system"}, "config.logits_processors[0].name: got 'os.system'; installed"),
        ({"logits_processor": ("top_k", {"top_k": -1})}, "config.logits_processors[0].arguments: top_k: "),
        ({"stopping_criteria": ("max_length", {"most": 1})}, "config.stopping_criteria[0].arguments: max_length: "),
        ({"custom_generate": "diverse_beam_search"}, "config.custom_generate.arguments: "),
        (
            {
                "custom_generate": ("diverse_beam_search", {"num_beam_groups": 2, "diversity_penalty": 1}),
                "num_beams": 3,
            },
            "config.custom_generate.arguments: diverse_beam_search: num_beam_groups is 2",
        ),
    ],
)
def test_a_wrong_name_or_argument_is_refused(llama, options, message):
    assert llama.refusal(PROMPT, **options).startswith(message)


def _folder(path, name):
    path.mkdir()
    (path / "names.py").write_text(f"NAME = {name!r}\n")
    # As an editor on Windows saves it.
    (path / "plugin.py").write_text(f"from .names import NAME\n{REGISTERS}", encoding="utf-8-sig", newline="\r\n")
    return path


def load(sources, **settings):
    plugins = Plugins()
    plugin_loading.load_plugins(plugins, sources, **settings)
    return plugins


def test_plugins_load_from_files_folders_and_entry_points(tmp_path, monkeypatch):
    for name in ("in_a_file", "installed_plugin"):
        (tmp_path / f"{name}.py").write_text(f"NAME = {name!r}\n{REGISTERS}")
    (metadata := tmp_path / "installed_plugin-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: installed-plugin\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tandem.plugins]\nany = installed_plugin:register\n")
    monkeypatch.syspath_prepend(tmp_path)
    sources = [str(tmp_path / "in_a_file.py"), str(_folder(tmp_path / "folder", "in_a_folder"))]
    plugins = load(sources, trust_remote_code=False)
    assert plugins.names == ["in_a_file", "in_a_folder", "installed_plugin"]


def test_code_from_the_hub_runs_only_when_trusted(tmp_path, monkeypatch):
    asked = []
    folder = _folder(tmp_path / "snapshot", "from_the_hub")
    monkeypatch.setattr(
        plugin_loading, "snapshot_download", lambda name, revision, **_: asked.append((name, revision)) or folder
    )
    with pytest.raises(StartupError, match="needs --trust-remote-code"):
        load(["team/search@v1"], trust_remote_code=False)
    assert not asked
    assert "from_the_hub" in load(["team/search@v1"], trust_remote_code=True).names
    assert asked == [("team/search", "v1")]


@pytest.mark.parametrize("source", ["no_such_module", "./missing.py", "json"])
def test_a_plugin_that_cannot_load_stops_the_start(source):
    with pytest.raises(StartupError, match=f"The plugin {source} cannot be loaded"):
        load([source], trust_remote_code=False)
