"""How the engine computes."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from typer import Option

from tandem.settings.checkpoint import CheckpointSettings
from tandem.settings.limits import RequestLimits


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class Precision(StrEnum):
    AUTO = "auto"
    EXACT = "exact"
    HALF = "half"
    INT8 = "int8"


class KVBits(StrEnum):
    AUTO = "auto"
    SIXTEEN = "16"
    THIRTY_TWO = "32"


class CacheKind(StrEnum):
    STATIC = "static"
    DYNAMIC = "dynamic"
    OFFLOADED = "offloaded"
    QUANTIZED = "quantized"


@dataclass(frozen=True)
class EngineSettings(RequestLimits, CheckpointSettings):
    device: Annotated[Device, Option(help="auto takes a GPU if there is one.")] = Device.AUTO
    precision: Annotated[
        Precision, Option(help="auto is half on a GPU; on a CPU, int8 for quantized weights and else exact.")
    ] = Precision.AUTO
    threads: Annotated[int | None, Option(help="CPU threads. Default: the cores available.", min=1)] = None
    tensor_parallel: Annotated[
        int, Option(help="Split a Llama-family model over this many GPUs, or processes on a CPU.", min=1)
    ] = 1
    eager: Annotated[bool, Option("--eager", help="Call each operator from Python; compile no step.")] = False
    cache: Annotated[CacheKind, Option(help="How the KV cache is stored.")] = CacheKind.STATIC
    cache_tokens: Annotated[
        int | None, Option(help="How many tokens the KV cache holds. Default: from free memory.", min=16)
    ] = None
    offload_tokens: Annotated[
        int | None,
        Option(help="How many tokens the offloaded cache's second tier holds. Default: up to four caches.", min=16),
    ] = None
    no_prefix_cache: Annotated[bool, Option("--no-prefix-cache", help="Share no blocks between requests.")] = False
    step_tokens: Annotated[
        int | None, Option(help="The most tokens in one step. Default: 256 on a CPU, 2048 on a GPU.", min=1)
    ] = None
    assistant_model: Annotated[
        str | None, Option(help="A draft model with the same vocabulary, for assisted generation.")
    ] = None
    adapter: Annotated[
        list[str] | None,
        Option(help="A LoRA adapter that requests pick by `model`. May be repeated.", metavar="NAME=FOLDER_OR_REPO"),
    ] = None
    adapter_dir: Annotated[
        str | None, Option(help="Each subfolder is an adapter, loaded when it is asked for.", metavar="FOLDER")
    ] = None
    adapter_megabytes: Annotated[
        int | None, Option(help="The memory for the adapters of --adapter-dir. Default: 1024.", min=1)
    ] = None
    plugin: Annotated[
        list[str] | None, Option(help="A module, file, folder or hub repository of plugins. May be repeated.")
    ] = None
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Let plugins from the hub run.")] = False
    kv_bits: Annotated[
        KVBits, Option(help="The width of cached keys and values on a CPU. auto is 32 in exact precision, else 16.")
    ] = KVBits.AUTO
    deterministic: Annotated[
        bool,
        Option("--deterministic", help="Give a request the same logits in any batch, on a GPU too, or do not start."),
    ] = False
