"""What a client sends back of earlier answers, as each kind of template gets it."""

from types import SimpleNamespace

import pytest

from preprocess_service.prompts.chat import ChatTemplate
from tandem.errors import FieldError
from tandem.settings.preprocess import PreprocessSettings
from tandem_client import Chat
from tests.support.formats import tokenizer_with

TOKENIZER, VOCABULARY = tokenizer_with()
USER = {"role": "user", "content": "Hi"}
ANY_ROLE = "{{ m.role }}:{{ m.content }};"


def called(arguments, **fields):
    call = {"id": "call_1", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def render(each_message, *messages, **options):
    template = "{% for m in messages %}" + each_message + "{% endfor %}"
    checkpoint = SimpleNamespace(name="model", read_json=lambda _: {"chat_template": template})
    chat = ChatTemplate(checkpoint, TOKENIZER, VOCABULARY, PreprocessSettings(), takes_parts=False)
    return chat.render(chat.read(Chat(messages, **options).message.chat, [], "chat"), "chat")


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_a_thought_has_the_name_that_the_template_reads(key):
    assert render("{{ m." + key + " }}", {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"}) == "Hm"


def test_unknown_fields_reach_the_template():
    assert render("{{ m.mood.level }}", USER | {"mood": {"level": 3}}) == "3"


def test_roles():
    developer, critic = ({"role": role, "content": "A"} for role in ("developer", "critic"))
    assert render(ANY_ROLE, developer, critic) == "system:A;critic:A;"
    assert render("{# developer #}" + ANY_ROLE, developer) == "developer:A;"
    assert (
        render("{% if m.role == 'system' %}developer says {{ m.content }}{% endif %}", developer) == "developer says A"
    )
    with pytest.raises(FieldError, match=r"messages\[1\]\.role: got 'critic'"):
        render("{% if m.role == 'user' %}{{ m.content }}{% endif %}", USER, critic)


def test_text_parts_are_parted_by_a_line_break_unless_the_template_takes_parts():
    message = {"role": "user", "content": ["A", "B"]}
    assert render("{{ m.content }}", message) == "A\nB"
    assert render("{% for part in m.content %}<{{ part.text }}>{% endfor %}", message) == "<A><B>"


def test_arguments_that_were_cut_off():
    message = called('{"city": "Zü')
    assert render("{{ m.tool_calls[0].function.arguments }}", message) == '{"city": "Zü'
    assert render("{{ m.tool_calls[0].function.arguments | items | list }}", message) == "[]"


def test_mistral_gets_ids_of_nine_characters_and_its_thought_in_the_text():
    template = "{# [TOOL_CALLS] [THINK] #}{{ m.content }}{{ m.tool_calls[0].id if m.tool_calls else m.tool_call_id }} "
    answer = {"role": "tool", "content": "", "tool_call_id": "call_1"}
    first, second = render(template, called({}, reasoning="Hm"), answer).split()
    assert (first, len(second)) == (f"[THINK]Hm[/THINK]{second}", 9)


def test_the_first_lfm2_template_gets_calls_in_the_text():
    written = render("{# List of tools: <|im_start|> #}{{ m.content }}", called({"a": "é", "b": 1}, content="So"))
    assert written == 'So<|tool_call_start|>[f(a="é", b=1)]<|tool_call_end|>'


def test_harmony_gets_one_text_before_a_call():
    template = "{# <|channel|> <|message|> tool_calls #}{{ m.thinking }}|{{ m.content }}"
    assert render(template, called({}, content="So", reasoning="Hm")) == "Hm\nSo|"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ","),
        ({"reasoning_effort": "high"}, "high,True"),
        ({"reasoning_effort": "none"}, "none,False"),
        ({"enable_thinking": False}, ",False"),
    ],
)
@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_effort_and_the_switch_reach_the_template(switch, options, expected):
    assert render("{{ reasoning_effort }},{{ " + switch + " }}", USER, **options) == expected
