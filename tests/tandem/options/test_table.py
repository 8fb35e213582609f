"""An option is its field in the schema and its entry in the table. All else follows from the two."""

import subprocess
import sys
from pathlib import Path

from tandem.options.codec import TYPES, read_config, write_config
from tandem.options.table import ENTRIES, DecodingOptions
from tandem.settings.limits import RequestLimits
from tandem.v1.config_pb2 import GenerationConfig

ROOT = Path(__file__).parents[3]


def test_every_field_has_an_entry_and_every_entry_a_field():
    assert set(ENTRIES) == set(GenerationConfig.DESCRIPTOR.fields_by_name)


def test_every_number_has_a_range_that_holds_its_default():
    numbers = {name: ENTRIES[name] for name, kind in TYPES.items() if kind in ("int32", "double")}
    assert [name for name, entry in numbers.items() if entry.range is None and not entry.is_token_id] == []
    assert all(entry.default is None or entry.range.holds(entry.default) for entry in numbers.values())


def test_every_limit_is_a_setting_of_the_engine():
    assert {entry.limit for entry in ENTRIES.values()} - {None} <= vars(RequestLimits()).keys()


def test_the_defaults_survive_the_wire():
    sent = write_config(vars(DecodingOptions())).SerializeToString()
    assert DecodingOptions(**read_config(GenerationConfig.FromString(sent))) == DecodingOptions()


def test_the_clients_keywords_and_the_docs_are_up_to_date():
    done = subprocess.run([sys.executable, ROOT / "scripts/option_reference.py", "--check"], capture_output=True)
    assert done.returncode == 0, done.stderr
