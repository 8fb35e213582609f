"""Text, token, chat and embeds prompts for a decoder-only model, through Preprocess."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import transformers

from tandem.tensors import decode_tensor, encode_tensor
from tandem.v1 import generation_pb2, inputs_pb2
from tests.preprocess_service.helpers import SMOLLM, fails, preprocess, refused, request, save_text_model, stub
from tests.support import services
from tests.support.tiny import BOS, CONTEXT, DECODER, EOS, VOCAB_SIZE

WIDTH = DECODER["hidden_size"]
USER = {"role": "user", "content": "the quick fox"}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"z": 10, "a": 1.5}}}


@pytest.fixture(scope="module")
def tokenizer(text_model):
    return transformers.AutoTokenizer.from_pretrained(text_model)


def ids_of(address, **prompt):
    return list(preprocess(address, **prompt).decoder_only.prompt_token_ids)


def templated(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, **{"add_generation_prompt": True, **options})["input_ids"]


@pytest.mark.parametrize("text", ["the quick fox", " ", "ď🔥日本\r\n\x00", "a </s> b"])
@pytest.mark.parametrize("special", [None, True, False])
def test_text_is_tokenized_as_transformers_does(front, tokenizer, text, special):
    inputs = preprocess(front, text=text, tokenization={"add_special_tokens": special}, cache_salt="")
    assert inputs.decoder_only.prompt_token_ids == tokenizer(text, add_special_tokens=special is not False).input_ids
    assert inputs.prompt == text
    assert inputs.decoder_only.HasField("cache_salt")


def test_a_real_model_without_an_engine():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    with services.preprocess(SMOLLM) as front:
        assert ids_of(front, chat={"messages": [USER]}) == templated(tokenizer, [USER])
        ids = tokenizer("ď🔥日本 <|im_end|>").input_ids
        assert stub(front).Detokenize(generation_pb2.DetokenizeRequest(token_ids=ids)).text == "ď🔥日本 "
        pieces = stub(front).GetVocabulary(generation_pb2.GetVocabularyRequest()).pieces
        assert b"".join(pieces[token] for token in ids).decode() == "ď🔥日本 <|im_end|>"
        with refused("prompt.chat.tools", "no place for tools"):
            preprocess(front, chat={"messages": [USER], "tools": [json.dumps(TOOL)]})
        assert not services.is_serving(front)
        with fails(grpc.StatusCode.UNAVAILABLE, "no engine"):
            stub(front).Generate(request())


def test_many_threads_share_one_tokenizer(front, tokenizer):
    def run(number):
        text = f"the fox {number} " * (3000 if number % 3 == 0 else 3)
        return text, number + 2, ids_of(front, text=text, tokenization={"truncate_to": number + 2})

    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(run, range(48)))
    for text, length, ids in results:
        assert ids == tokenizer(text, truncation=True, max_length=length).input_ids


def test_padding_is_dropped_with_its_positions_and_types(front):
    tokens = {
        "ids": [2, 2, 7, 2, 9],
        "attention_mask": [0, 0, 1, 1, 1],
        "position_ids": [-1, -1, 4, 5, 9],
        "token_type_ids": [0, 0, 1, 1, 3],
        "text": "as it was",
    }
    inputs = preprocess(front, tokens=tokens)
    assert inputs.decoder_only == inputs_pb2.DecoderOnlyInputs(
        prompt_token_ids=[7, 2, 9], position_ids=[4, 5, 9], token_type_ids=[1, 1, 3]
    )
    assert (inputs.prompt, inputs.padding_tokens) == ("as it was", 2)
    cut = [preprocess(front, tokens=tokens, tokenization={"truncate_to": length}) for length in (9, 4, 2)]
    assert [each.padding_tokens for each in cut] == [2, 1, 0]


def test_the_longest_prompt_is_one_token_short_of_the_context(front):
    assert len(ids_of(front, tokens={"ids": [7] * (CONTEXT - 1)})) == CONTEXT - 1
    assert ids_of(front, tokens={"ids": [7] * 999, "attention_mask": [0] * 998 + [1]}) == [7]
    assert len(ids_of(front, text="é" * (CONTEXT // 2 - 1))) == CONTEXT - 1
    with refused("prompt.tokens.ids", f"got {CONTEXT} tokens", CONTEXT - 1):
        preprocess(front, tokens={"ids": [7] * CONTEXT})
    with refused("prompt.text", f"got {CONTEXT} tokens", CONTEXT - 1):
        preprocess(front, text="é" * (CONTEXT // 2 - 1) + "!")


@pytest.mark.parametrize(("side", "library_side"), [(None, "right"), ("END", "right"), ("START", "left")])
def test_truncation_keeps_special_tokens(front, text_model, side, library_side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model, truncation_side=library_side)
    text = " ".join(map(str, range(500)))
    inputs = preprocess(front, text=text, tokenization={"truncate_to": 9, "truncation": side and f"TRUNCATION_{side}"})
    assert inputs.decoder_only.prompt_token_ids == tokenizer(text, truncation=True, max_length=9).input_ids
    assert inputs.truncated_tokens == len(tokenizer(text).input_ids) - 9


def test_truncating_tokens_cuts_their_positions_too(front):
    tokens = {"ids": [BOS, 5, 6, 7, 8, EOS], "position_ids": [0, 1, 2, 3, 4, 5]}
    inputs = preprocess(front, tokens=tokens, tokenization={"truncate_to": 4, "truncation": "TRUNCATION_START"})
    assert inputs.decoder_only.prompt_token_ids == [BOS, 7, 8, EOS]
    assert inputs.decoder_only.position_ids == [0, 3, 4, 5]


@pytest.mark.parametrize("special", [None, True])
def test_a_template_that_writes_bos_gives_one(front, tokenizer, special):
    ids = ids_of(front, chat={"messages": [USER]}, tokenization={"add_special_tokens": special})
    assert ids == templated(tokenizer, [USER])
    assert ids.count(BOS) == 1


def test_tools_and_their_results(front, tokenizer):
    call = {"id": "c1", "name": "add", "arguments": '{"z": 10, "a": "é"}'}
    result = {"role": "tool", "content": "11", "tool_call_id": "c1", "name": "add"}
    messages = [USER, {"role": "assistant", "tool_calls": [call]}, result]
    chat = {"messages": messages, "tools": [json.dumps(TOOL["function"])], "template_kwargs": '{"mood": "calm"}'}
    made = {"type": "function", "function": {"name": "add", "arguments": {"z": 10, "a": "é"}}, "id": "c1"}
    expected = tokenizer.apply_chat_template(
        [USER, {"role": "assistant", "content": "", "tool_calls": [made]}, result],
        tools=[TOOL],
        mood="calm",
        add_generation_prompt=True,
        tokenize=False,
    )
    assert (
        preprocess(front, chat=chat, tokenization={"truncate_to": 250, "truncation": "TRUNCATION_END"}).prompt
        == expected
    )
    assert '{"z": 10, "a": 1.5}' in expected


def test_continuing_a_message_given_in_parts(front, tokenizer):
    parts = {"role": "assistant", "parts": [{"text": "the"}, {"text": "dog"}]}
    whole = [USER, {"role": "assistant", "content": "the\ndog"}]
    expected = templated(tokenizer, whole, add_generation_prompt=False, continue_final_message=True)
    assert ids_of(front, chat={"messages": [USER, parts], "continue_final_message": True}) == expected


def test_oldest_turns_go_first_and_the_system_message_stays(front, tokenizer):
    system = {"role": "system", "content": "be true"}
    turns = [{"role": role, "content": f"say {number}"} for number in range(40) for role in ("user", "assistant")]
    chat = {"messages": [system, *turns, USER]}
    for kept in (0, 2, 6):
        expected = templated(tokenizer, [system, *turns[len(turns) - kept :], USER])
        for slack in (0, 5):
            inputs = preprocess(front, chat=chat, tokenization={"truncate_to": len(expected) + slack})
            assert inputs.decoder_only.prompt_token_ids == expected
            assert inputs.truncated_tokens == len(templated(tokenizer, chat["messages"])) - len(expected)
    with refused("prompt.tokenization.truncate_to", "got 5", "last turn"):
        preprocess(front, chat=chat, tokenization={"truncate_to": 5})


def test_chat_needs_a_template_and_the_operator_can_give_one(tmp_path):
    model = save_text_model(tmp_path / "model", chat_template=None)
    with services.preprocess(model) as front, refused("prompt.chat", "has no chat template"):
        preprocess(front, chat={"messages": [USER]})
    template = tmp_path / "chat.jinja"
    template.write_bytes("é\r\n{{ messages[0].content }}\r\n".encode("utf-16"))
    with services.preprocess(model, chat_template=template) as front:
        assert preprocess(front, chat={"messages": [USER]}).prompt == "é\nthe quick fox"


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_embeds_pass_unchanged_or_cut(front, dtype):
    array = np.random.default_rng(0).normal(size=(9, WIDTH)).astype(dtype)
    assert preprocess(front, embeds=encode_tensor(array)).decoder_only.prompt_embeds == encode_tensor(array)
    for side, expected in (("TRUNCATION_END", array[:4]), ("TRUNCATION_START", array[-4:])):
        inputs = preprocess(front, embeds=encode_tensor(array), tokenization={"truncate_to": 4, "truncation": side})
        assert np.array_equal(decode_tensor(inputs.decoder_only.prompt_embeds, ""), expected)
        assert inputs.truncated_tokens == 5


def embeds(*shape, fill=0, dtype=np.float32):
    return {"embeds": encode_tensor(np.full(shape, fill, dtype))}


def chat(*messages, **fields):
    return {"chat": {"messages": messages or [USER], **fields}}


def text(**tokenization):
    return {"text": "the quick fox", "tokenization": tokenization}


BAD_PROMPTS = [
    ({}, "", "empty"),
    ({"text": ""}, ".text", "empty"),
    ({"text": "a" * 6_000_001, "tokenization": {"truncate_to": 9}}, ".text", "6000001 characters; at most 6000000"),
    ({"tokens": {}}, ".tokens.ids", "empty"),
    ({"tokens": {"ids": [5, -1]}}, ".tokens.ids[1]", f"got -1; must be 0 to {VOCAB_SIZE - 1}"),
    ({"tokens": {"ids": [VOCAB_SIZE]}}, ".tokens.ids[0]", f"got {VOCAB_SIZE}"),
    ({"tokens": {"ids": [5], "attention_mask": [0]}}, ".tokens.attention_mask", "all 0"),
    ({"tokens": {"ids": [5], "attention_mask": [2]}}, ".tokens.attention_mask[0]", "got 2"),
    ({"tokens": {"ids": [5], "attention_mask": [1, 1]}}, ".tokens.attention_mask", "got 2 values"),
    ({"tokens": {"ids": [5], "position_ids": [CONTEXT]}}, ".tokens.position_ids[0]", f"got {CONTEXT}"),
    ({"tokens": {"ids": [5], "position_ids": [-1]}}, ".tokens.position_ids[0]", "got -1"),
    ({"tokens": {"ids": [5], "token_type_ids": [-1]}}, ".tokens.token_type_ids[0]", "got -1"),
    (
        {"tokens": {"ids": [5]}, "tokenization": {"add_special_tokens": True}},
        ".tokenization.add_special_tokens",
        "text",
    ),
    (text(truncate_to=0), ".tokenization.truncate_to", "got 0"),
    (text(truncate_to=1), ".tokenization.truncate_to", "special tokens"),
    (text(truncation="TRUNCATION_START"), ".tokenization.truncation", "needs truncate_to"),
    (text(truncate_to=5, truncation=9), ".tokenization.truncation", "got 9"),
    (text(truncate_to=5, truncation="TRUNCATION_OLDEST_TURNS"), ".tokenization.truncation", "needs a chat"),
    (embeds(3, WIDTH, fill=np.nan), ".embeds.data", "NaN"),
    (embeds(3, WIDTH, fill=np.inf), ".embeds.data", "infinity"),
    (embeds(1, 3, WIDTH), ".embeds.shape", f"[length, {WIDTH}]"),
    (embeds(3, WIDTH + 1), ".embeds.shape", f"got [3, {WIDTH + 1}]"),
    (embeds(3, WIDTH, dtype=np.int32), ".embeds.dtype", "INT32"),
    (embeds(CONTEXT, WIDTH), ".embeds", f"got {CONTEXT} tokens"),
    ({"embeds": {"dtype": "DATA_TYPE_FLOAT32", "shape": [2, WIDTH], "data": b"abcd"}}, ".embeds.data", "got 4 bytes"),
    ({"text": "a", "media": [{"data": b"x"}]}, ".media", "text only"),
    ({"text": "a", "mm_processor_kwargs": '{"fps": 1}'}, ".mm_processor_kwargs", "takes no media"),
    ({"encoder_decoder": {"encoder": {"text": "a"}}}, ".encoder_decoder", "no encoder"),
    ({"chat": {}}, ".chat.messages", "empty"),
    (chat({"content": "a"}), ".chat.messages[0].role", "got ''"),
    (chat({"role": "User", "content": "a"}), ".chat.messages[0].role", "got 'User'"),
    (chat({**USER, "parts": [{"text": "b"}]}), ".chat.messages[0].content", "parts"),
    (chat({"role": "user", "parts": [{}]}), ".chat.messages[0].parts[0]", "empty"),
    (chat({"role": "user", "parts": [{"media": {"data": b"x"}}]}), ".chat.messages", "text only"),
    (chat({"role": "user", "content": "forbidden"}), ".chat", "not that word"),
    (chat({"role": "user", "content": "é" * 2_000_000}), ".chat", f"at most {CONTEXT - 1} tokens"),
    (chat(*[{"role": "user"}] * 200_000), ".chat", "at most 6000000"),
    (
        chat({**USER, "template_fields": '{"role": "system"}'}),
        ".chat.messages[0].template_fields",
        "'role'",
    ),
    (chat(tools=["{"]), ".chat.tools[0]", "JSON object"),
    (chat(tools=["{}"]), ".chat.tools[0]", "name"),
    (chat(tools=["[" * 100_000]), ".chat.tools[0]", "JSON object"),
    (chat(template_kwargs='{"mood": "\\ud800"}'), ".chat.template_kwargs", "JSON object"),
    (chat(template_kwargs='{"mood": NaN}'), ".chat.template_kwargs", "JSON object"),
    (chat(template_kwargs='{"chat_template": "{{ 7 * 7 }}"}'), ".chat.template_kwargs", "chat_template"),
    (chat(template_kwargs='{"messages": []}'), ".chat.template_kwargs", "messages"),
    (chat(template_kwargs='{"moood": 1}'), ".chat.template_kwargs", "moood"),
]


@pytest.mark.parametrize(("prompt", "field", "words"), BAD_PROMPTS, ids=[f"{f} {w}" for _, f, w in BAD_PROMPTS])
def test_a_bad_prompt_is_refused_by_name(front, prompt, field, words):
    with refused(f"prompt{field}", words):
        preprocess(front, **prompt)


def test_text_that_looks_like_a_template_stays_text(front):
    assert "{{ 7 * 7 }}" in preprocess(front, **chat({"role": "user", "content": "{{ 7 * 7 }}"})).prompt
