"""Any other causal model of transformers whose only memory is attention: its own modules run, over the kernels."""

import copy
import logging
import math
from typing import Any

import torch
from torch import Tensor, nn

from engine_service.kernels.attention import Attention
from engine_service.kernels.dry_run import DryRun
from engine_service.kernels.host_memory import available_host_bytes
from engine_service.kernels.interface import Kernels, Step
from engine_service.kernels.paging import PagedRows, RowBuffers
from engine_service.kernels.quantized import dense
from engine_service.models.base import Model, Stack, Watch
from engine_service.models.generic_attention import page_attention
from engine_service.models.generic_limits import UnservableError, check_configuration, check_inputs
from engine_service.models.kernel_modules import KernelExperts, OpaqueCall, use_kernels
from engine_service.weights.reader import Weights
from tandem.errors import StartupError, first_line

logger = logging.getLogger(__name__)

_PROBE_TOKENS = 14


class _Given(nn.Module):
    """Stands in for a model's body, so that its head can run alone, with whatever scaling or capping it has."""

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> Any:
        return _BodyOutput(inputs_embeds)

    @property
    def decoder(self) -> "_Given":
        return self


class _BodyOutput:
    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, _: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, _: str) -> None:
        return None


class GenericDecoder(Stack):
    def __init__(self, model: Any, kernels: Kernels, layers: dict[nn.Module, Attention], *, routes: bool) -> None:
        self._kernels, self._routes = kernels, routes
        self._body, self._embedding = model.base_model, model.get_input_embeddings()
        self.width = self._embedding.embedding_dim
        self._head = copy.copy(model)
        self._head._modules = model._modules | {model.base_model_prefix: _Given()}
        self._rows: PagedRows
        self._attentions = list(layers.values())
        for module, attention in layers.items():
            module.paged_attention = self._attention_call(attention)  # type: ignore[assignment]

    def embed(self, ids: Tensor) -> Tensor:
        rows: Tensor = self._embedding(ids)
        return rows

    def dry_run(self) -> DryRun:
        ops = DryRun()
        ops.attentions = self._attentions
        return ops

    def forward(self, ops: Kernels, hidden: Tensor, rows: PagedRows) -> Tensor:
        self._rows = rows
        return self._run_body(hidden, rows.positions.long())

    @property
    def layer_count(self) -> int:
        return int(self._body.config.num_hidden_layers)

    def forward_watched(self, ops: Kernels, hidden: Tensor, rows: PagedRows, watch: Watch) -> Tensor:
        own, self._kernels, self._rows = self._kernels, ops, rows
        try:
            inputs = {"inputs_embeds": hidden[None], "position_ids": rows.positions.long()[None]}
            result = self._body(**inputs, use_cache=False, output_hidden_states=True)
        finally:
            self._kernels = own
        for layer, states in zip(range(self.layer_count + 1), result.hidden_states, strict=True):
            watch(layer, states[0])
        last: Tensor = result[0][0]
        return last

    def logits(self, ops: Kernels, hidden: Tensor) -> Tensor:
        logits: Tensor = self._head(inputs_embeds=hidden[None]).logits[0]
        return logits.float()

    def compile(self, kernels: Kernels, buffers: RowBuffers) -> tuple[Step, str]:
        """On failure the step runs eagerly, which changes nothing but its speed."""
        try:
            if kernels.device.type == "cpu":
                return self._torch_compiled(buffers), "torch.compile"
            # The host decides which experts run, and dynamic RoPE asks it about positions; no graph can hold that.
            if not self._routes:
                return super().compile(kernels, buffers)
        except Exception as error:
            logger.warning("This model's step cannot be compiled, so it runs eagerly: %s", first_line(error))
        return kernels.eager_step(self.forward, buffers), "eager"

    def _attention_call(self, attention: Attention) -> OpaqueCall:
        def attend(qkv: Tensor) -> Tensor:
            # A compiled step may have a row of padding.
            count = len(self._rows.positions)
            result = self._kernels.attention(qkv[:count].to(self._kernels.dtype), attention, self._rows)
            return result if count == len(qkv) else result.repeat(len(qkv), 1)

        return OpaqueCall(attend, attention.output_width)

    def _run_body(self, hidden: Tensor, positions: Tensor) -> Tensor:
        result: Tensor = self._body(inputs_embeds=hidden[None], position_ids=positions[None], use_cache=False)[0][0]
        return result

    def _torch_compiled(self, buffers: RowBuffers) -> Step:
        logger.info("Compiling the step with torch.compile; later starts reuse the result")
        body = torch.compile(self._run_body, fullgraph=True)

        def step(hidden: Tensor) -> Tensor:
            count = len(hidden)
            self._rows = buffers.rows(count)
            # One row would be a graph of its own to compile, so it goes in twice.
            repeats = 2 if count == 1 else 1
            inputs = hidden.repeat(repeats, 1), self._rows.positions.long().repeat(repeats)
            for tensor in inputs:
                torch._dynamo.mark_dynamic(tensor, 0)
            return body(*inputs)[:count]

        staging = buffers.staging()
        staging["indexes"][0], staging["lengths"][0] = 0, 1
        step(torch.zeros(1, self.width))

        def settled_step(hidden: Tensor) -> Tensor:
            # No request may wait for the compiler, even if a guard that it set should fail.
            with torch.compiler.set_stance("eager_on_recompile"):
                return step(hidden)

        return settled_step


def load(weights: Weights) -> Model:
    try:
        return _load(weights)
    except (StartupError, MemoryError, torch.OutOfMemoryError):
        raise
    except UnservableError as error:
        raise weights.refusal(str(error)) from error
    except Exception as error:
        raise weights.refusal(f"transformers' code for it fails ({first_line(error)})") from error


def _load(weights: Weights) -> Model:
    check_configuration(weights.checkpoint)
    model, config, kernels = _read(weights), weights.checkpoint.text_config, weights.kernels
    has_experts = False
    for parent in list(model.modules()):
        if isinstance(experts := getattr(parent, "experts", None), nn.Module):
            has_experts = True
            if KernelExperts.can_replace(experts) and "_apply_gate" not in _own_methods(experts):
                parent.experts = KernelExperts(experts, config.hidden_act, kernels)
    use_kernels(model, kernels, head=model.get_output_embeddings())

    tokens = torch.randint(config.vocab_size, (1, _PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(kernels.device)
    expected = model(input_ids=tokens, use_cache=False).logits[0].float()
    check_inputs(model, tokens, expected)
    layers = page_attention(model, tokens)
    decoder = GenericDecoder(model, kernels, layers, routes=has_experts or _rotation_follows_length(config))
    return Model(decoder, batch_invariant=False, probe=(tokens[0].tolist(), expected))


def _rotation_follows_length(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    return any(each.get("rope_type") in ("dynamic", "longrope") for each in (rope, *by_layer_type))


def _own_methods(module: nn.Module) -> set[str]:
    """Those written in the module's own file, not the defaults that transformers attaches."""
    kind = type(module)
    return {name for name, value in vars(kind).items() if getattr(value, "__module__", None) == kind.__module__}


def _read(weights: Weights) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    config = weights.checkpoint.config
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # transformers gets the weights widened, and must not quantize or round them again.
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    model, report = kind.from_pretrained(
        None,
        config=config,
        state_dict=_float_tensors(weights),
        dtype=torch.float32 if weights.source.is_quantized else "auto",
        attn_implementation="eager",
        experts_implementation="eager",
        use_kernels=False,
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise UnservableError(f"its weights lack {min(report['missing_keys'])}")
    _widen_constants(model)
    return model


def _float_tensors(weights: Weights) -> dict[str, Tensor]:
    """Floats are mapped from their files, not copied. Quantized weights are widened, and all held at once."""
    stored = {name: weights.source.read(name) for name in weights.source.places}
    if weights.source.is_quantized:
        size = sum(math.prod(each.shape) for each in stored.values()) * torch.float32.itemsize
        reason = f"{weights.checkpoint.config.model_type} is no built-in family, so its weights are widened to float32"
        if size > (free := available_host_bytes()):
            raise MemoryError(f"{reason}: they need {size / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free")
        logger.warning("%s (%.2f GB), and then stored as --precision says", reason, size / 1e9)
    return {name: dense(each) for name, each in stored.items()}


def _widen_constants(model: Any) -> None:
    """Constants such as Gemma's embedding scale were rounded to the weights' type. A weightless twin has them whole."""

    def drop_data(_module: nn.Module, _name: str, parameter: Tensor) -> Any:
        return nn.Parameter(parameter.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(drop_data):
        twin = type(model)(copy.deepcopy(model.config))
    stored = model.state_dict().keys()
    for name, buffer in twin.named_buffers():
        if name not in stored:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, buffer)
