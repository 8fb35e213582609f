"""Picks the scheme that a checkpoint's quantization_config names."""

import logging
from collections.abc import Callable

from engine_service.kernels.quantized import dense
from engine_service.weights.schemes.awq import Awq
from engine_service.weights.schemes.compressed_tensors import CompressedTensors
from engine_service.weights.schemes.fp8 import Fp8
from engine_service.weights.schemes.gptq import Gptq
from engine_service.weights.schemes.mxfp4 import Mxfp4
from engine_service.weights.schemes.scheme import Scheme
from engine_service.weights.schemes.settings import SchemeError, Settings
from engine_service.weights.schemes.source import SchemeSource
from engine_service.weights.source import WeightSource
from tandem.checkpoint import Checkpoint
from tandem.errors import StartupError

logger = logging.getLogger(__name__)

_SCHEMES: dict[str, Callable[[Settings], Scheme]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "mxfp4": Mxfp4,
}
_QUANTIZED_PARTS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", "_proj_blocks")


def with_scheme(checkpoint: Checkpoint, source: WeightSource) -> WeightSource:
    try:
        settings = _settings(checkpoint, source)
        if not settings.values:
            _check_unquantized(source)
            return source
        scheme = _SCHEMES[settings.choice("quant_method", _SCHEMES)](settings)
        source = SchemeSource(source, scheme)
    except SchemeError as error:
        raise StartupError(f"{checkpoint.name} cannot be served: {error}") from error
    if scheme.rounds_activations:
        logger.info("The activation scheme of %s is not applied: --precision sets the arithmetic", checkpoint.name)
    if scheme.rounds_cache:
        logger.info("The KV-cache scheme of %s is not applied: --cache sets how the cache is stored", checkpoint.name)
    return source


def _check_unquantized(source: WeightSource) -> None:
    """Without their scales, codes could pass for weights. Weights that were widened may have kept theirs."""
    for name in source.places:
        if not name.endswith(_QUANTIZED_PARTS):
            continue
        weight = f"{name.rpartition('.')[0]}.weight"
        if weight not in source.places or dense(source.read(weight)).itemsize == 1:
            raise SchemeError(f"{name} is part of a quantized weight, but its config.json has no quantization_config")


def _settings(checkpoint: Checkpoint, source: WeightSource) -> Settings:
    def under(key: str) -> Settings:
        value = getattr(checkpoint.config, key, None) or getattr(checkpoint.text_config, key, None)
        return Settings({key: value}, "config").part(key)

    settings = under("quantization_config")
    if any(name.endswith(".qweight") for name in source.places):
        # AutoGPTQ keeps its settings in a file of their own. Where both have a value, transformers reads config.json.
        if beside := checkpoint.read_json("quantize_config.json"):
            path = settings.path if settings.values else "quantize_config"
            return Settings({"quant_method": "gptq"} | beside | settings.values, path)
    elif not settings.values and any(name.endswith(".weight_scale") for name in source.places):
        # Its name in older releases of compressed-tensors.
        return under("compression_config")
    return settings
