"""What a start on a GPU decides, as far as that shows without one."""

import ctypes
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine_service.cache.prompt import Prompt
from engine_service.kernels.experts import Neurons, StoredExpert
from engine_service.kernels.layout import KVLayout, LayerCache
from engine_service.kernels.operands import Activation
from engine_service.models.loading import load_model
from engine_service.runtime import capacity, step_size, storage
from engine_service.runtime.backend import gpu_dtype
from engine_service.runtime.model import ModelRuntime
from engine_service.weights.formats import open_weights
from engine_service.weights.reader import Weights
from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError
from tandem.settings.engine import Precision
from tests.support.engines import engine_settings, start_engine
from tests.support.kernel_cases import relative_error
from tests.support.oracle import Oracle
from tests.support.triton_kernels import triton_kernels

GB = 10**9


def load(folder, kernels):
    checkpoint = find_checkpoint(str(folder), weights=True)
    return checkpoint, load_model(Weights(checkpoint, open_weights(checkpoint), kernels))


class Allocations(TorchDispatchMode):
    """Adds up all that is ever allocated on a device, which no peak can pass."""

    def __init__(self, device):
        super().__init__()
        self.device, self.bytes = device, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if torch.is_tensor(result) and result.device.type == self.device and not function._schema.returns[0].alias_info:
            self.bytes += result.nbytes
        return result


@pytest.mark.parametrize(
    ("model_type", "stored", "has_bfloat16", "expected"),
    [
        ("llama", torch.float16, True, torch.float16),
        ("llama", torch.float32, True, torch.bfloat16),
        ("llama", torch.bfloat16, False, torch.float16),
        *((name, torch.float16, True, torch.bfloat16) for name in ("t5", "mt5", "gemma2", "gemma3_text")),
        *((name, torch.bfloat16, False, torch.float32) for name in ("t5", "gemma3_text")),
    ],
)
def test_families_that_overflow_float16_never_run_in_it(model_type, stored, has_bfloat16, expected):
    for precision in (Precision.HALF, Precision.INT8):
        assert gpu_dtype(precision, stored, model_type, has_bfloat16=has_bfloat16) == expected
    assert gpu_dtype(Precision.EXACT, stored, model_type, has_bfloat16=has_bfloat16) == torch.float32


def test_int8_puts_no_floats_on_the_device_on_its_way():
    kernels, weight = triton_kernels(torch.bfloat16, "meta", int8=True), torch.randn(512, 512).bfloat16()
    with Allocations("meta") as allocations:
        kernels.pack_stacked([weight, weight], None, Activation.SILU, gated=True)
        kernels.pack_experts([StoredExpert((weight, weight), weight)] * 2, Neurons(Activation.SILU, gated=True))
    # A byte for each weight, and two for every 32.
    assert allocations.bytes == 8 * weight.numel() * 34 // 32


@pytest.mark.parametrize(("precision", "dtype", "share"), [("exact", torch.float32, 2), ("half", torch.bfloat16, 1)])
def test_weights_are_sized_at_the_width_that_a_gpu_keeps(tiny, precision, dtype, share):
    checkpoint = find_checkpoint(str(tiny("llama")), weights=True)
    source, kernels = open_weights(checkpoint), mock.Mock(device=torch.device("cuda"), dtype=dtype)
    assert capacity.bytes_once_loaded(checkpoint, source, kernels, Precision(precision)) == share * source.stored_bytes


def test_the_cache_takes_its_share_of_what_the_largest_step_leaves(monkeypatch):
    monkeypatch.setattr(capacity, "free_bytes", lambda _: 10 * GB)
    layout = KVLayout([LayerCache(8, 128) for _ in range(32)], torch.bfloat16)

    def cache_bytes(step_bytes, sharers=1, tokens=None):
        settings, device = engine_settings(cache_tokens=tokens), torch.device("cuda")
        return layout.bytes_for(capacity.fit_cache(settings, [layout], 4096, device, step_bytes, sharers))

    assert cache_bytes(4 * GB) == pytest.approx(0.9 * 6 * GB, rel=0.01)
    assert cache_bytes(4 * GB, sharers=2) == pytest.approx(0.9 * GB, rel=0.01)
    with pytest.raises(StartupError, match=r"6\.00 GB is free; lower --cache-tokens"):
        cache_bytes(4 * GB, tokens=50_000)
    for step_bytes, sharers in ((11 * GB, 1), (6 * GB, 2)):
        with pytest.raises(StartupError, match="lower --step-tokens"):
            cache_bytes(step_bytes, sharers)
    assert cache_bytes(6 * GB, sharers=2, tokens=1024) == layout.bytes_for(1024)


@pytest.mark.parametrize(
    "name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mixtral", "qwen3-next", "t5", "phi"))]
)
@torch.inference_mode()
def test_the_largest_step_runs_before_there_is_a_cache(tiny, monkeypatch, name):
    kernels = triton_kernels()
    checkpoint, model = load(tiny(name), kernels)

    def allocated(work):
        with Allocations(kernels.device.type) as allocations:
            work()
        return allocations.bytes

    monkeypatch.setattr(step_size, "peak_bytes", allocated)
    monkeypatch.setattr(type(checkpoint), "encoder_context_length", 6)
    few, more = (
        step_size.largest_step_bytes(checkpoint, model, kernels, engine_settings(step_tokens=rows)) for rows in (2, 4)
    )
    assert more - few > 2 * checkpoint.text_config.vocab_size * torch.float32.itemsize


@torch.inference_mode()
def test_what_the_head_takes_for_a_moment_is_counted_once(tiny, monkeypatch):
    kernels = triton_kernels()
    checkpoint, model = load(tiny("gemma2"), kernels)
    # So that nothing runs.
    monkeypatch.setattr(step_size, "kv_layout", mock.Mock(return_value=KVLayout([LayerCache(1, 16)], torch.float32)))
    monkeypatch.setattr(type(model.decoder), "forward", mock.Mock())

    def kept(head_bytes):
        monkeypatch.setattr(step_size, "peak_bytes", mock.Mock(side_effect=[0, head_bytes]))
        return step_size.largest_step_bytes(checkpoint, model, kernels, engine_settings())

    assert kept(2 * GB) - kept(GB) == GB


@torch.inference_mode()
def test_a_layer_of_llama_is_five_kernels_for_one_row(tiny, monkeypatch):
    kernels, tokens, launches = triton_kernels(), [5, 6, 7], Counter()
    checkpoint, model = load(tiny("llama"), kernels)
    runtime = ModelRuntime(checkpoint, model, kernels, engine_settings(eager=True), 64)
    from engine_service.kernels.cuda.products import row_product_kernel

    kind, run = type(row_product_kernel), type(row_product_kernel).run

    def counted(kernel, *arguments, **keywords):
        launches[kernel.fn.__name__] += 1
        return run(kernel, *arguments, **keywords)

    monkeypatch.setattr(kind, "run", counted)
    # Wide blocks, as the interpreter takes its time over each program.
    monkeypatch.setattr("engine_service.kernels.cuda.products.row_blocks", lambda *_: (64, 128, 4))
    logits = runtime.run_alone(runtime.lane, Prompt(tokens), [1, 2, 3])
    assert launches == {"row_product_kernel": 3 * (2 * 4 + 1), "attention_kernel": 3 * 2}
    assert relative_error(logits.cpu(), Oracle(tiny("llama")).logits(tokens)) < 1e-5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["llama", "mixtral", "qwen3-next"])
@torch.inference_mode()
def test_rows_of_padding_harm_no_others(tiny, monkeypatch, name):
    """As in a graph, which runs more rows than its step has. Their fields are left from a larger step."""
    kernels, tokens = triton_kernels(), [5, 6, 7, 8, 9]
    checkpoint, model = load(tiny(name), kernels)

    def padded(layers, buffers):
        def step(hidden):
            rows = torch.nn.functional.pad(hidden, (0, 0, 0, 4 - len(hidden)), value=torch.nan)
            return layers(kernels, rows, buffers.rows(4))[: len(hidden)]

        return step

    monkeypatch.setattr(kernels, "eager_step", padded)
    runtime = ModelRuntime(checkpoint, model, kernels, engine_settings(eager=True), 1024)
    logits = runtime.run_alone(runtime.lane, Prompt(tokens), [3, 5])
    assert relative_error(logits.cpu(), Oracle(tiny(name)).logits(tokens)) < 1e-5


class FullGpu:
    """CUDA's driver, with room for so many slabs."""

    def __init__(self, room, failing_call):
        self.room, self.failing_call, self.mapped, self.handles = room, failing_call, set(), 0

    def __getattr__(self, name):
        def call(first, *_):
            if name == self.failing_call and len(self.mapped) - (name == "cuMemSetAccess") >= self.room:
                return 2
            self.handles += (name == "cuMemCreate") - (name == "cuMemRelease")
            if name in ("cuMemMap", "cuMemUnmap"):
                self.mapped ^= {first.value}
            return 0

        return call


@pytest.mark.parametrize("failing_call", ["cuMemCreate", "cuMemMap", "cuMemSetAccess"])
def test_a_dynamic_cache_keeps_what_it_got_from_a_full_gpu(monkeypatch, failing_call):
    driver, blocks_a_slab = FullGpu(2, failing_call), 64
    monkeypatch.setattr(ctypes, "CDLL", lambda _: driver)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch, "as_tensor", lambda *_, **__: torch.empty(2**30, dtype=torch.uint8, device="meta"))
    cache = storage.DynamicStorage(1024, 2**20, torch.device("cuda"))
    assert cache.secure(200) == 2 * blocks_a_slab
    assert (len(driver.mapped), driver.handles) == (2, 0)
    driver.room = 9
    assert cache.secure(200) == 4 * blocks_a_slab


def test_deterministic_refuses_a_model_for_which_it_cannot_hold(tiny):
    refusal = pytest.raises(StartupError, match=r"--deterministic cannot hold .* no built-in family")
    with refusal, start_engine(tiny("phi"), deterministic=True):
        pass
    with start_engine(tiny("llama"), deterministic=True) as engine:
        assert engine.info().deterministic


def test_the_second_tier_pins_no_more_than_it_holds(monkeypatch):
    runtime = mock.Mock()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda _: None)
    storage._PinnedTier(slots=129, block_bytes=2**15)
    runtime.cudaHostRegister.assert_called_once_with(mock.ANY, 129 * 2**15, 0)
