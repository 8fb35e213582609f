"""Checkpoints, raw stubs and assertions that the tests of the front share."""

import functools
from contextlib import contextmanager

import grpc
import pytest
import transformers
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from tandem.v1 import generation_pb2, generation_pb2_grpc
from tests.support import services, tiny

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
T5 = "google-t5/t5-small"
WHISPER = "openai/whisper-tiny"

TOOL_TEMPLATE = (
    "{{ bos_token }}{% if tools %}tools: {{ tools | tojson }}\n{% endif %}{% if mood %}mood: {{ mood }}\n{% endif %}"
    "{% for m in messages %}{% if m.content == 'forbidden' %}{{ raise_exception('not that word') }}{% endif %}"
    "{{ m.role }}{% if m.tool_call_id %} {{ m.tool_call_id }} {{ m.name }}{% endif %}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call | tojson }}{% endfor %}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_fallback_tokenizer():
    """As Llama 2's: SentencePiece pieces, and <0xNN> for what they cannot spell."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁thefox日",
        "th",
        "the",
        "▁the",
        "▁▁",
    ]
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "▁")]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>")


def save_text_model(folder, chat_template=TOOL_TEMPLATE):
    """The files that a preprocessor reads, with a tokenizer that adds BOS itself. It has no weights."""
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    transformers.LlamaConfig(**tiny.DECODER).save_pretrained(folder)
    return folder


@functools.cache
def stub(address):
    return generation_pb2_grpc.GenerationServiceStub(services.channel(address, ("grpc.use_local_subchannel_pool", 1)))


def preprocess(address, **prompt):
    return stub(address).Preprocess(generation_pb2.PreprocessRequest(prompt=prompt)).inputs


def request(text="the fox", **fields):
    return generation_pb2.GenerateRequest(**{"prompt": {"text": text}, **fields})


@contextmanager
def refused(field, *words, code=grpc.StatusCode.INVALID_ARGUMENT):
    """The status names the field in its message and its details, and the message has all of `words`."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    message = caught.value.details()
    assert caught.value.code() == code, message
    assert message.startswith(f"{field}: "), message
    assert all(str(word) in message for word in words), message
    details = error_details_pb2.BadRequest()
    assert rpc_status.from_call(caught.value).details[0].Unpack(details)
    assert details.field_violations[0].field == field


@contextmanager
def fails(code, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code() == code, caught.value.details()
    assert all(word in caught.value.details() for word in words), caught.value.details()
