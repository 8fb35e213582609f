"""Convolutions and scans. The program of a sequence's first row takes all its rows, with the state in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.cuda.rowwise import activate
from engine_service.kernels.layout import LayerState
from engine_service.kernels.paging import PagedRows
from engine_service.kernels.recurrence import Convolution, Rule, Scan

_FLOAT_BYTES = tl.constexpr(torch.float32.itemsize)


@triton.jit
def _piece(
    pool: tl.tensor, tables: tl.tensor, places: tl.tensor, slot: tl.tensor, BLOCK_FLOATS: tl.constexpr
) -> tl.tensor:
    """This program's piece of a slot. With no slot, an address that must not be used."""
    place = places + 2 * tl.program_id(1)
    block = tl.load(tables + slot + tl.load(place), slot >= 0, 0).to(tl.int64)
    return pool + block * BLOCK_FLOATS + tl.load(place + 1) // _FLOAT_BYTES


@triton.jit
def convolve_kernel(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    indexes: tl.tensor,
    pool: tl.tensor,
    tables: tl.tensor,
    places: tl.tensor,
    run_lengths: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    BLOCK_FLOATS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PIECE_CHANNELS: tl.constexpr,
    CHANNEL_BLOCK: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """The latest inputs are a ring: that of a row is in line (its index + TAPS - 1) % TAPS.

    So the order in which a row's taps are added does not depend on where its chunk began.
    """
    await_inputs()
    first = tl.program_id(0).to(tl.int64)
    count = tl.load(run_lengths + first)
    if count > 0:
        own, lines = tl.arange(0, CHANNEL_BLOCK), tl.arange(0, TAP_BLOCK)[:, None]
        channels = tl.program_id(1) * PIECE_CHANNELS + own
        inside = (own < PIECE_CHANNELS) & (channels < CHANNELS)
        in_ring = inside[None, :] & (lines < TAPS)
        slot, first_index = tl.load(reads + first), tl.load(indexes + first)
        first_taps = (lines + TAPS - first_index % TAPS) % TAPS
        history = _piece(pool, tables, places, slot, BLOCK_FLOATS) + first_taps * PIECE_CHANNELS + own[None, :]
        ring = tl.load(history, in_ring & (first_taps < tl.where(slot >= 0, TAPS - 1, 0)), 0.0)
        # Other threads are about to write the same slot.
        tl.debug_barrier()
        for number in range(count):
            at = (first + number) * WIDTH + channels
            taps = (lines + TAPS - (first_index + number) % TAPS) % TAPS
            ring = tl.where(taps == TAPS - 1, tl.load(x + at, inside, 0.0).to(tl.float32)[None, :], ring)
            y = tl.sum(ring * tl.load(weight + taps * CHANNELS + channels[None, :], in_ring, 0.0), 0)
            if bias is not None:
                y += tl.load(bias + channels, inside, 0.0)
            tl.store(out + at, activate(y, ACTIVATION), inside)
            written = tl.load(writes + first + number)
            if written >= 0:
                kept = _piece(pool, tables, places, written, BLOCK_FLOATS) + (taps - 1) * PIECE_CHANNELS + own[None, :]
                tl.store(kept, ring, in_ring & (taps > 0))


@triton.jit
def scan_kernel(
    x: tl.tensor,
    out: tl.tensor,
    rate: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    pool: tl.tensor,
    tables: tl.tensor,
    places: tl.tensor,
    run_lengths: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    BLOCK_FLOATS: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    DELTA: tl.constexpr,
) -> None:
    await_inputs()
    first, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    count = tl.load(run_lengths + first)
    if count > 0:
        keys, values = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
        is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
        cells, is_cell = keys[:, None] * VALUE_DIM + values[None, :], is_key[:, None] & is_value[None, :]
        query_at = head // (HEADS // GROUPS) * KEY_DIM + keys
        value_at = 2 * GROUPS * KEY_DIM + head * VALUE_DIM + values
        step_at = 2 * (GROUPS * KEY_DIM + HEADS * VALUE_DIM) + head
        slot = tl.load(reads + first)
        is_kept = tl.where(is_cell, slot, -1) >= 0
        state = tl.load(_piece(pool, tables, places, slot, BLOCK_FLOATS) + cells, is_kept, 0.0)
        # Several warps hold the same cells of a small state, and one of them is about to write this slot.
        tl.debug_barrier()
        for number in range(count):
            row = x + (first + number) * WIDTH
            q = tl.load(row + query_at, is_key, 0.0).to(tl.float32)
            k = tl.load(row + GROUPS * KEY_DIM + query_at, is_key, 0.0).to(tl.float32)
            v = tl.load(row + value_at, is_value, 0.0).to(tl.float32)
            step = _softplus(tl.load(row + step_at).to(tl.float32) + tl.load(step_bias + head))
            step = tl.minimum(tl.maximum(step, least_step), most_step)
            state *= tl.exp(tl.load(rate + head) * step)
            if DELTA:
                q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
                k *= tl.rsqrt(tl.sum(k * k) + 1e-6)
                strength = tl.sigmoid(tl.load(row + step_at + HEADS).to(tl.float32))
                update = strength * (v - tl.sum(state * k[:, None], 0))
            else:
                update = step * v
            state += k[:, None] * update[None, :]
            y = tl.sum(state * q[:, None], 0)
            if skip is not None:
                y += tl.load(skip + head) * v
            if norm_weight is not None:
                y *= tl.rsqrt(tl.sum(y * y) / VALUE_DIM + eps) * tl.load(norm_weight + values, is_value, 0.0)
            gate = tl.load(row + HEADS * VALUE_DIM + value_at, is_value, 0.0).to(tl.float32)
            tl.store(
                out + ((first + number) * HEADS + head) * VALUE_DIM + values, y * gate * tl.sigmoid(gate), is_value
            )
            written = tl.load(writes + first + number)
            if written >= 0:
                tl.store(_piece(pool, tables, places, written, BLOCK_FLOATS) + cells, state, is_cell)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Adding one to a small power would lose its digits, so a series takes over."""
    power = tl.exp(-tl.abs(x))
    series = power * (1.0 - power * (0.5 - power * (1.0 / 3.0 - power * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(power < 0.03, series, tl.log(1.0 + power))


def _slots(state: LayerState, rows: PagedRows) -> tuple[Tensor | int, ...]:
    pool = rows.pool.view(torch.float32)
    return (
        pool,
        rows.tables,
        rows.state_places[state],
        rows.run_lengths,
        rows.state_reads,
        rows.state_writes,
        pool.stride(0),
    )


def convolve(x: Tensor, convolution: Convolution, rows: PagedRows) -> Tensor:
    # The copy brings along the channels that pass unchanged.
    out, run, taps = x.clone(), convolution.piece_channels, convolution.taps
    convolve_kernel[(len(x), convolution.state.pieces)](
        x,
        out,
        convolution.weight,
        convolution.bias,
        rows.indexes,
        *_slots(convolution.state, rows),
        WIDTH=x.shape[1],
        CHANNELS=convolution.channels,
        PIECE_CHANNELS=run,
        CHANNEL_BLOCK=triton.next_power_of_2(run),
        TAPS=taps,
        TAP_BLOCK=triton.next_power_of_2(taps),
        ACTIVATION=convolution.activation.value,
        **EARLY_START,
    )
    return out


def scan(x: Tensor, scan: Scan, rows: PagedRows) -> Tensor:
    out = x.new_zeros(len(x), scan.output_width)
    key_block, value_block = map(triton.next_power_of_2, (scan.key_dim, scan.value_dim))
    scan_kernel[(len(x), scan.heads)](
        x,
        out,
        scan.rate,
        scan.step_bias,
        scan.skip,
        *((scan.norm.weight, scan.norm.eps) if scan.norm else (None, 0.0)),
        *map(float, scan.step_limits),
        *_slots(scan.state, rows),
        WIDTH=x.shape[1],
        HEADS=scan.heads,
        GROUPS=scan.groups,
        KEY_DIM=scan.key_dim,
        KEY_BLOCK=key_block,
        VALUE_DIM=scan.value_dim,
        VALUE_BLOCK=value_block,
        DELTA=scan.rule is Rule.DELTA,
        num_warps=8 if key_block * value_block > 2**13 else 4,
        **EARLY_START,
    )
    return out
