import shutil

import pytest
import transformers

from tandem_client import Client
from tests.support import services
from tests.support.fronts import TOOL_TEMPLATE


@pytest.mark.slow
def test_a_tokenizer_whose_tags_are_special_tokens(tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=True)
    tokenizer.chat_template = TOOL_TEMPLATE
    tokenizer.save_pretrained(model)
    with services.serve(model, eager=True, threads=1, cache_tokens=512) as server, Client(server) as client:
        result = client.chat([{"role": "user", "content": "Time?"}], tools=[{"name": "clock"}], tool_choice="clock")
    assert result.token_ids[0] == tokenizer.convert_tokens_to_ids("<tool_call>")
    assert (result.text, [call.name for call in result.tool_calls]) == ("", ["clock"])
