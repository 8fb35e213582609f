"""Tiny random-weight GGUF files, and generate() on transformers' own load of them."""

import functools
import json
from dataclasses import dataclass, field

import gguf
import numpy as np
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from engine_service.resources import load_resources
from tests.support import tiny
from tests.support.engines import engine_settings
from tests.support.oracle import Oracle

# The K-quants need multiples of 256. The neurons are none, so the MLP's last matrix falls back as in real files.
WIDTH, NEURONS, HEAD = 256, 96, 64
# Where a block has its float16 scale, and any second one.
_HALVES = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS", "IQ2_XXS", "IQ3_S"), (0,)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ2_0": (64,),
}
# By the last word of a tensor's name; layers take turns. Any other tensor is F32.
MIXED = {
    "token_embd": ["Q6_K"],
    "output": ["Q8_0"],
    "q": ["Q4_K", "Q2_K"],
    "k": ["Q4_K", "F16"],
    "v": ["Q6_K", "IQ4_XS"],
    "qkv": ["Q5_K", "F16"],
    "o": ["Q3_K", "Q5_K"],
    "gate": ["Q5_K", "Q4_0"],
    "up": ["Q4_1", "Q4_0"],
    "down": ["Q5_0", "IQ4_NL", "Q5_1", "MXFP4"],
}
# What tokenizers tend to differ on.
TEXTS = [
    "The lighthouse keeper climbed the stairs at dusk, as he had done for thirty years.",
    " Hello  world,   it's THEY'RE we'll I'M\tdone.  ",
    "In 1987 there were 1234567 of them:  42, 3.14159 and\n\n  7",
    "def area(radius):\n    if radius < 0:\n        raise ValueError('negative')\r\n\n\n    return 3 * radius**2\n",
    "café cafe\u0301 ﬁne ＡＢＣ ½ Привет, мир! 你好，世界 🦙\u00a0naïve",
    "<|im_start|>user\nWhat?!...<|im_end|>\n",
    "\n",
    "",
]


def random_rows(rng, kind, rows, columns, size=0.1):
    """The gguf package cannot quantize to most types. So these are random bytes, scaled to weights of about `size`."""
    kind = Type[kind]
    if kind.name not in _HALVES:
        return gguf.quants.quantize(rng.normal(0, size, (rows, columns)).astype(np.float32), kind)
    weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows * columns // weights, block_bytes), np.uint8)
    places = _HALVES[kind.name]

    def with_halves(*values):
        for place, value in zip(places, values, strict=False):
            blocks[:, place : place + 2] = (np.ones((len(blocks), 1)) * value).astype(np.float16).view(np.uint8)
        return gguf.quants.dequantize(blocks, kind)

    # The second one centres the weights.
    ratio = -with_halves(1, 0).mean() / with_halves(0, 1).mean() if len(places) > 1 else 0
    scales = rng.uniform(0.5, 1.5, (len(blocks), 1)) * size / with_halves(1, ratio).std()
    with_halves(scales, scales * ratio)
    return blocks.reshape(rows, -1)


def byte_level_metadata(tokenizer, pre="gpt-2", size=None):
    """As llama.cpp's converter describes a tokenizer of transformers'."""
    ids, added = tokenizer.get_vocab(), tokenizer.added_tokens_decoder
    tokens = sorted(ids, key=ids.get)
    types = [(3 if added[index].special else 4) if index in added else 1 for index in range(len(tokens))]
    fillers = range(len(tokens), size or 0)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in fillers],
        "tokenizer.ggml.token_type": types + [5] * len(fillers),
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.padding_token_id": tokenizer.pad_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


@dataclass
class Contents:
    architecture: str
    # A key of None is left out.
    metadata: dict
    # Each is its type's name and its stored rows.
    tensors: dict = field(default_factory=dict)

    def set(self, settings):
        """Keys under the architecture's name."""
        self.metadata |= {f"{self.architecture}.{key}": value for key, value in settings.items()}
        return self

    def write(self, path, **options):
        """Returns the first file. `options` are the writer's, such as `split_max_tensors`."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            if value is not None:
                is_unsigned = type(value) is int and value >= 0
                kind = gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY if type(value) is bytes else kind)
        for name, (kind, rows) in self.tensors.items():
            writer.add_tensor(name, rows, raw_dtype=Type[kind])
        first = writer.format_shard_names(path)[0]
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return first


def _decoder_layer(architecture, heads):
    shapes = {"attn_q": (heads * HEAD, WIDTH), "attn_k": (2 * HEAD, WIDTH), "attn_v": (2 * HEAD, WIDTH)}
    shapes |= {"attn_output": (WIDTH, heads * HEAD), "attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
    shapes |= {"ffn_gate": (NEURONS, WIDTH), "ffn_up": (NEURONS, WIDTH), "ffn_down": (WIDTH, NEURONS)}
    if architecture in ("qwen3", "qwen3moe", "qwen35", "qwen35moe", "lfm2", "gemma3"):
        shapes |= {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}
    if architecture in ("gemma2", "gemma3"):
        shapes |= {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
    return shapes


def _t5_shapes(layers, gated):
    shapes = {}
    for stack, attentions in (("enc", ["attn"]), ("dec", ["attn", "cross_attn"])):
        layer = {f"{kind}_{part}": (WIDTH, WIDTH) for kind in attentions for part in "qkvo"}
        layer |= {f"{kind}_norm": (WIDTH,) for kind in (*attentions, "ffn")}
        layer |= {"ffn_up": (NEURONS, WIDTH), "ffn_down": (WIDTH, NEURONS)}
        layer |= {"ffn_gate": (NEURONS, WIDTH)} if gated else {}
        shapes |= {f"{stack}.blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
        shapes |= {f"{stack}.blk.0.attn_rel_b": (32, 4), f"{stack}.output_norm": (WIDTH,)}
    return shapes


@functools.cache
def _tokenizer_metadata():
    return byte_level_metadata(tiny.byte_level_tokenizer(), size=tiny.VOCAB_SIZE)


def contents(architecture="llama", *, layers=2, heads=4, tied=True, gated=True, biased=(), types=MIXED):
    """`biased` are the endings of the names that have a bias."""
    settings = {"context_length": tiny.CONTEXT, "embedding_length": WIDTH, "feed_forward_length": NEURONS}
    settings |= {"block_count": layers, "attention.head_count": heads}
    shapes = dict.fromkeys(["token_embd"] if tied else ["token_embd", "output"], (tiny.VOCAB_SIZE, WIDTH))
    if architecture == "t5":
        settings |= {"attention.key_length": HEAD, "attention.relative_buckets_count": 32}
        settings |= {"attention.layer_norm_epsilon": 1e-6, "decoder_start_token_id": tiny.PAD}
        shapes |= _t5_shapes(layers, gated)
    else:
        if architecture == "gpt2":
            settings["attention.layer_norm_epsilon"] = 1e-5
            layer = {"attn_qkv": (3 * WIDTH, WIDTH), "attn_output": (WIDTH, WIDTH), "attn_norm": (WIDTH,)}
            layer |= {"ffn_up": (NEURONS, WIDTH), "ffn_down": (WIDTH, NEURONS), "ffn_norm": (WIDTH,)}
            shapes["position_embd"], biased = (tiny.CONTEXT, WIDTH), (*layer, "output_norm")
        else:
            settings |= {"attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
            settings |= {"attention.key_length": HEAD, "rope.dimension_count": HEAD, "rope.freq_base": 5e4}
            layer = _decoder_layer(architecture, heads)
        shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
        shapes["output_norm"] = (WIDTH,)

    made, rng = Contents(architecture, dict(_tokenizer_metadata())).set(settings), np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            made.tensors[f"{name}.weight"] = "F32", rng.normal(1, 0.2, shape).astype(np.float32)
        else:
            word = name if name in types else name.replace("attn_output", "attn_o").rpartition("_")[2]
            choices = types.get(word, ["F32"])
            kind = choices[next((int(part) for part in name.split(".") if part.isdigit()), 0) % len(choices)]
            # T5 does not scale its attention.
            size = 0.02 if architecture == "t5" and word == "q" else 0.1
            made.tensors[f"{name}.weight"] = kind, random_rows(rng, kind, *shape, size)
        if name.endswith(biased):
            made.tensors[f"{name}.bias"] = "F32", rng.normal(0, 0.2, shape[0]).astype(np.float32)
    return made


def with_experts(made, count=5, chosen=2):
    """In place of each layer's MLP, and in the same types."""
    rng = np.random.default_rng(1)
    for name in [
        name for name in made.tensors if name.endswith(("ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"))
    ]:
        kind, _ = made.tensors.pop(name)
        outputs, inputs = (WIDTH, NEURONS) if "down" in name else (NEURONS, WIDTH)
        rows = random_rows(rng, kind, count * outputs, inputs)
        made.tensors[name.replace(".weight", "_exps.weight")] = kind, rows.reshape(count, outputs, -1)
        if "gate" in name:
            made.tensors[name.replace(".weight", "_inp.weight")] = "F32", random_rows(rng, "F32", count, WIDTH)
    return made.set({"expert_count": count, "expert_used_count": chosen})


class GgufOracle(Oracle):
    """`stated` are values of the configuration that the file states, and that transformers' reader drops."""

    def __init__(self, file, tokenizer=None, **stated):
        self.name, place = str(file), {"gguf_file": file.name}
        read, _ = transformers.PreTrainedConfig.get_config_dict(file.parent, **place)
        config = transformers.AutoConfig.for_model(**read | stated | {"model_type": read["model_type"]})
        self.has_encoder = getattr(config, "is_encoder_decoder", False)
        kind = transformers.AutoModelForSeq2SeqLM if self.has_encoder else transformers.AutoModelForCausalLM
        self.model = kind.from_pretrained(
            file.parent, **place, config=config, dtype=torch.float32, attn_implementation="eager"
        ).eval()
        if "model_type" in stated:
            # transformers reads Mistral's files only as Llama, which has no window.
            weights = self.model.state_dict()
            self.model = kind.from_config(
                transformers.AutoConfig.for_model(**read | stated), attn_implementation="eager"
            )
            self.model.eval().load_state_dict(weights)
        self.tokenizer = tokenizer or tiny.byte_level_tokenizer()
        self.vocab_size = config.vocab_size
        self._use_cache = True

    @functools.cached_property
    def _tandem(self):
        settings = engine_settings(precision="exact", cache_tokens=1024, step_tokens=1024, eager=True)
        return load_resources(self.name, settings).main
