"""One pair of calls in each family's format, and a tokenizer that has a family's marks."""

from types import SimpleNamespace

from tandem.vocabulary import load_vocabulary
from tests.support import tiny

WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "exact": {"type": "boolean"},
            "tags": {"type": "array", "items": {"type": "string"}},
        },
        "required": ["city"],
    },
}
CLOCK = {"name": "clock"}
ARGUMENTS = '{"city": "Zürich \\"🔥\\"", "days": 3, "exact": true, "tags": ["a", "b"]}'
CALLS = [("weather", ARGUMENTS), ("clock", "{}")]

_WEATHER_JSON, _CLOCK_JSON = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in CALLS)
_GEMMA = (
    '<|tool_call>call:weather{city:<|"|>Zürich "🔥"<|"|>,days:3,exact:true,tags:[<|"|>a<|"|>,<|"|>b<|"|>]}<tool_call|>'
    "<|tool_call>call:clock{}<tool_call|>"
)
# As each family's template writes them. Llama 3 and gpt-oss make one call a turn.
WRITTEN = {
    "hermes": f"<tool_call>\n{_WEATHER_JSON}\n</tool_call>\n<tool_call>\n{_CLOCK_JSON}\n</tool_call>",
    "qwen-xml": '<tool_call>\n<function=weather>\n<parameter=city>\nZürich "🔥"\n</parameter>\n'
    "<parameter=days>\n3\n</parameter>\n<parameter=exact>\ntrue\n</parameter>\n"
    '<parameter=tags>\n["a", "b"]\n</parameter>\n</function>\n</tool_call>\n'
    "<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "llama3": _WEATHER_JSON.replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]clock[CALL_ID]a1b2c3d4e[ARGS]{{}}",
    "mistral-list": f'[TOOL_CALLS][{_WEATHER_JSON}, {_CLOCK_JSON[:-1]}, "id": "a1b2c3d4e"}}]',
    "gemma": _GEMMA,
    "function-gemma": _GEMMA.replace('<|"|>', "<escape>")
    .replace("<|tool_call>", "<start_function_call>")
    .replace("<tool_call|>", "<end_function_call>"),
    "harmony": f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}",
    "lfm2": '<|tool_call_start|>[weather(city="Zürich \\"🔥\\"", days=3, exact=True, tags=["a", "b"]), clock()]'
    "<|tool_call_end|>",
}
MARKS = {
    "hermes": ["<tool_call>", "</tool_call>"],
    "qwen-xml": ["<tool_call>", "</tool_call>"],
    "llama3": ["<|python_tag|>"],
    "mistral": ["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"],
    "mistral-list": ["[TOOL_CALLS]"],
    "gemma": ["<|tool_call>", "<tool_call|>", '<|"|>'],
    "function-gemma": ["<start_function_call>", "<end_function_call>", "<escape>"],
    "harmony": ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>"],
    "lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"],
}


def calls_in(name):
    return CALLS[:1] if name in ("llama3", "harmony") else CALLS


def tokenizer_with(special=(), plain=(), base=tiny.byte_level_tokenizer):
    """Gives a tokenizer and its vocabulary."""
    tokenizer = base()
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.add_tokens(list(plain))
    checkpoint = SimpleNamespace(text_config=SimpleNamespace(vocab_size=0), read_json=lambda _: {}, media_kinds=())
    return tokenizer, load_vocabulary(checkpoint, tokenizer)
