"""The official package against a real pair, with gRPC's answer as the reference."""

import json
import urllib.error
import urllib.request

import openai
import pytest

from tandem_client import Client, TandemError

# The package warns of each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MESSAGES = [{"role": "user", "content": "the quick fox"}]
UNIT = {"type": "object", "properties": {"unit": {"$ref": "#/$defs/unit"}}, "required": ["unit"]}
UNIT |= {"additionalProperties": False, "$defs": {"unit": {"enum": ["C", "F"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": UNIT}},
    {"type": "function", "function": {"name": "clock"}},
]


@pytest.fixture
def api(live):
    with openai.OpenAI(base_url=live.url, api_key="unused", max_retries=0) as api:
        yield api


@pytest.fixture
def client(live):
    with Client(live) as client:
        yield client


def test_models(api, live):
    assert [model.id for model in api.models.list()] == [live.model]
    with pytest.raises(openai.NotFoundError) as caught:
        api.completions.create(model="other", prompt="a")
    assert caught.value.code == "model_not_found"


def test_completions_of_several_prompts_with_beams(api, client, live):
    prompts = ["the fox", "lazy dogs run"]
    answer = api.completions.create(model=live.model, prompt=prompts, temperature=0, n=2, extra_body={"num_beams": 3})
    expected = client.generate_batch(prompts, max_new_tokens=16, num_beams=3, num_return_sequences=2)
    assert [choice.text for choice in answer.choices] == [each.text for result in expected for each in result.outputs]
    assert [choice.index for choice in answer.choices] == [0, 1, 2, 3]
    assert answer.usage.completion_tokens == sum(result.usage.generated_tokens for result in expected)


def test_completion_logprobs_and_echo(api, client, live):
    expected = client.generate([5, 6, 7], max_new_tokens=16, logprobs=2)
    choice = api.completions.create(model=live.model, prompt=[5, 6, 7], temperature=0, logprobs=2).choices[0]
    assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
    echoed = api.completions.create(model=live.model, prompt="fox", temperature=0, echo=True).choices[0]
    assert echoed.text == "fox" + client.generate("fox", max_new_tokens=16).text


def test_chat_samples_with_no_top_k_and_streams_the_same(api, client, live):
    options = {"model": live.model, "messages": MESSAGES, "max_tokens": 20, "seed": 3, "n": 2}
    expected = client.chat(
        MESSAGES, max_new_tokens=20, seed=3, num_return_sequences=2, do_sample=True, top_k=0, logprobs=2
    )
    whole = api.chat.completions.create(**options, logprobs=True, top_logprobs=2)
    assert [choice.message.content for choice in whole.choices] == [output.text for output in expected.outputs]
    assert [
        (each.logprob, bytes(each.bytes), len(each.top_logprobs)) for each in whole.choices[0].logprobs.content
    ] == [(each.logprob, each.piece, 2) for each in expected.logprobs]
    *chunks, last = api.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(each.delta.content or "" for each in own) == choice.message.content
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
    assert last.usage.completion_tokens == expected.usage.generated_tokens


def test_response_format(api, live):
    form = {"type": "json_schema", "json_schema": {"name": "unit", "schema": UNIT}}
    answer = api.chat.completions.create(model=live.model, messages=MESSAGES, seed=1, response_format=form)
    assert json.loads(answer.choices[0].message.content) in ({"unit": "C"}, {"unit": "F"})


def test_a_named_tool_is_called_and_its_result_is_taken_back(api, live):
    named = {"type": "function", "function": {"name": "weather"}}
    options = {"model": live.model, "tools": TOOLS, "seed": 1}
    with api.chat.completions.stream(messages=MESSAGES, tool_choice=named, **options) as stream:
        streamed = stream.get_final_completion().choices[0]
    whole = api.chat.completions.create(messages=MESSAGES, tool_choice=named, **options).choices[0]
    for choice in (streamed, whole):
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
        assert json.loads(call.function.arguments) in ({"unit": "C"}, {"unit": "F"})
    reply = {"role": "tool", "tool_call_id": call.id, "content": "20"}
    after = api.chat.completions.create(messages=[*MESSAGES, whole.message, reply], max_tokens=1, **options)
    assert after.usage.prompt_tokens > 60


@pytest.mark.parametrize("parallel", [True, False])
def test_calls_that_the_model_chooses_are_parsed(api, live, parallel):
    # A constraint with one choice makes the random model write this.
    script = {"choices": ["Well.\n" + '<tool_call>{"name": "clock", "arguments": {}}</tool_call>\n' * 2]}
    choice = api.chat.completions.create(
        model=live.model, messages=MESSAGES, tools=TOOLS, parallel_tool_calls=parallel, extra_body=script
    ).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Well.", "tool_calls")
    assert [call.function.name for call in choice.message.tool_calls] == ["clock"] * (2 if parallel else 1)


def test_tool_choice_over_grpc(client):
    result = client.chat(MESSAGES, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False)
    assert [(call.name, call.arguments) for call in result.tool_calls] == [("clock", "{}")]
    assert (result.text, result.finish_reason) == ("", "tool_calls")
    hidden = client.chat(MESSAGES, tools=TOOLS, tool_choice="none", max_new_tokens=5)
    assert hidden.token_ids == client.chat(MESSAGES, max_new_tokens=5).token_ids
    with pytest.raises(TandemError, match=r"tool_choice\.name: got 'other'"):
        client.chat(MESSAGES, tools=TOOLS, tool_choice="other")


def image(url):
    return {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"max_tokens": -1}, "max_tokens"),
        ({"max_tokens": 2**40}, "max_tokens"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens"),
        ({"temperature": "warm"}, "temperature"),
        ({"n": 1000}, "n"),
        ({"stop": [1]}, "stop"),
        ({"logit_bias": [1]}, "logit_bias"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS + TOOLS}, "tools[2]"),
        (image("picture.png"), "messages[0].content[0].image_url.url"),
        (image("data:image/png;base64,!"), "messages[0].content[0].image_url.url"),
    ],
)
def test_bad_input_names_its_field(api, live, fields, param, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        api.chat.completions.create(model=live.model, messages=MESSAGES, stream=stream, extra_body=fields)
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")


@pytest.mark.parametrize("body", [b"{", b"[]", b'{"prompt": "\\ud800"}', b'{"top_p": NaN}', b"[" * 5000])
def test_a_body_that_is_no_json_object(live, body):
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"{live.url}/completions", body)
    assert (caught.value.code, json.load(caught.value)["error"]["param"]) == (400, "body")
