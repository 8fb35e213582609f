import pytest
import torch

from engine_service.kernels.cpu.kernels import CpuKernels
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.reference.kernels import ReferenceKernels
from tests.support.kernel_cases import ATTENTION_CASES, make_attention, relative_error, run_attention

LENGTHS = [70, 1, 17]
# Whole prompts, a chunk that starts inside a block, and single rows.
STEPS = [[37, 1, 0], [68, 1, 16], [69, 1, 17], [70, 1, 17]]


def _steps(case):
    return [LENGTHS] if case == "encoder" else STEPS


@pytest.mark.parametrize("case", ATTENTION_CASES)
@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 3e-6), ("half", 1e-2)])
def test_attention_agrees_with_the_reference(backend, precision, tolerance, case):
    actual = run_attention(backend(precision), LENGTHS, _steps(case), **ATTENTION_CASES[case])
    expected = run_attention(ReferenceKernels(), LENGTHS, [LENGTHS], **ATTENTION_CASES[case])
    assert relative_error(torch.cat(actual), torch.cat(expected)) < tolerance


@pytest.mark.parametrize("case", ["odd width", "cross", "latent"])
@pytest.mark.parametrize(("precision", "tolerance"), [("exact", 1e-3), ("half", 1e-2)])
def test_int8_keys_and_values_agree_with_the_reference(backend, precision, tolerance, case):
    actual = torch.cat(run_attention(backend(precision), LENGTHS, STEPS, quantized=True, **ATTENTION_CASES[case]))
    quantized, exact = (
        torch.cat(run_attention(ReferenceKernels(), LENGTHS, [LENGTHS], quantized=flag, **ATTENTION_CASES[case]))
        for flag in (True, False)
    )
    assert relative_error(actual, quantized) < tolerance
    assert 1e-3 < relative_error(actual, exact) < 2e-2


def test_a_large_step_agrees_with_the_reference(backend):
    values = {"heads": 3, "kv_heads": 1, "head_dim": 16}
    (actual,), (expected,) = (
        run_attention(each, [300], [[299], [300]], **values) for each in (backend(), ReferenceKernels())
    )
    assert relative_error(actual, expected) < 3e-6


def test_the_reference_agrees_with_torch():
    (actual,) = run_attention(ReferenceKernels(), [40], [[25], [40]], heads=4, kv_heads=2, head_dim=8)
    qkv = torch.randn(40, 64, generator=torch.Generator().manual_seed(40)).bfloat16().float()
    heads = qkv.view(40, 8, 8).transpose(0, 1).split([4, 2, 2])
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    assert relative_error(actual, expected.transpose(0, 1).flatten(1)) < 1e-6


def test_the_reference_sees_spans_both_ways_within_the_window_and_gives_sinks_their_share():
    values = {"heads": 1, "kv_heads": 1, "head_dim": 4, "window": 5, "spans": [(3, 8)], "sinks": True}
    (actual,) = run_attention(ReferenceKernels(), [14], [[11], [14]], **values)
    queries, keys, values = (
        torch.randn(14, 12, generator=torch.Generator().manual_seed(14)).bfloat16().float().chunk(3, 1)
    )
    sink = make_attention(ReferenceKernels(), LayerCache(1, 4), 1, sinks=True).sinks
    visible = torch.ones(14, 14).tril()
    visible[3:11, 3:11] = 1
    weights = (queries @ keys.T / 2).exp() * visible.triu(-4)
    assert relative_error(actual, weights @ values / (weights.sum(1, keepdim=True) + sink.exp())) < 1e-6


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_a_row_has_the_same_bits_in_any_chunk_or_batch(instruction_set, case, quantized):
    values = ATTENTION_CASES[case] | {"quantized": quantized}
    cutting = {end for offset, rows in values.get("spans", ()) for end in range(offset + 1, offset + rows)}
    steps = [[70]] if case == "encoder" else [[end] for end in range(1, 71) if end not in cutting]
    (alone,) = run_attention(CpuKernels(instruction_set, 1), [70], steps, **values)
    assert torch.equal(run_attention(CpuKernels(instruction_set, 3), LENGTHS, _steps(case), **values)[0], alone)


@pytest.mark.parametrize("kv_type", [torch.float32, torch.float16, torch.int8])
@pytest.mark.parametrize(("case", "window"), [("odd width", 0), ("odd width", 300), ("latent", 300)])
def test_several_spans_give_the_same_bits_on_one_thread_and_shared_out(instruction_set, kv_type, case, window):
    values = ATTENTION_CASES[case] | {"kv_type": kv_type, "window": window}
    (whole,) = run_attention(CpuKernels(instruction_set, 1), [790], [[790]], **values)
    steps = [[250, 0], [257, 300], [511, 301], [512, 302], [513, 302], [788, 302], [789, 302], [790, 302]]
    assert torch.equal(run_attention(CpuKernels(instruction_set, 3), [790, 302], steps, **values)[0], whole)
    (expected,) = run_attention(ReferenceKernels(), [790], [[790]], **values)
    assert relative_error(whole, expected) < (3e-6 if kv_type == torch.float32 else 1e-3)


def test_16_bit_keys_and_values_are_close_to_32_bit_ones(instruction_set):
    kernels, values = CpuKernels(instruction_set, 2), ATTENTION_CASES["grouped"]
    rounded, exact = (
        torch.cat(run_attention(kernels, LENGTHS, STEPS, kv_type=kind, **values))
        for kind in (torch.float16, torch.float32)
    )
    assert 1e-5 < relative_error(rounded, exact) < 1e-3


def test_sequences_whose_windows_have_moved_on_read_their_own_blocks(backend):
    """In the last step the second table has left as many blocks behind as the first holds, so both start at 0."""
    values, lengths = {"heads": 1, "kv_heads": 1, "head_dim": 16, "window": 5}, [3, 36, 150]
    actual = run_attention(backend(), lengths, [[2, 35, 149], lengths], **values)
    expected = run_attention(ReferenceKernels(), lengths, [lengths], **values)
    assert relative_error(torch.cat(actual), torch.cat(expected)) < 3e-6
