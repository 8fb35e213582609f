"""Mixtures of experts. A visit is one row at one of its experts. Grids depend on the row count alone.

Visits are sorted into tiles, each of which has one expert, so that a tile reads that expert's weights once.
"""

import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from engine_service.kernels.cuda import packed
from engine_service.kernels.cuda.launch import Launch, arrives_last
from engine_service.kernels.cuda.overlap import EARLY_START, await_inputs
from engine_service.kernels.cuda.packed import Arrays, Coding
from engine_service.kernels.cuda.products import load_weights, multiply_row, row_blocks
from engine_service.kernels.cuda.rowwise import activate
from engine_service.kernels.cuda.tiles import choose_tile, multiply_tile
from engine_service.kernels.experts import Experts, Neurons, Router, StoredExpert
from engine_service.kernels.quantized import Blocks, Matrix, Quantized, as_int8, dense, stack, stored_alike

logger = logging.getLogger(__name__)

_BLOCK = 1024
_LOWEST = tl.constexpr(-3e38)


class Stack(NamedTuple):
    """One projection of every expert, with each one's outputs after those of the one before."""

    weight: Tensor | Arrays
    coding: Coding | None
    outputs: int
    columns: int
    # int32 [experts, columns], as in `Quantized`.
    orders: Tensor | None


class Stacks(NamedTuple):
    # Two if gates and values are stored in different forms.
    inward: tuple[Stack, ...]
    outward: Stack
    neurons: int
    # [experts, outputs]
    inward_bias: Tensor | None
    outward_bias: Tensor | None


def pack(stored: Sequence[StoredExpert], device: torch.device, dtype: torch.dtype, int8: bool) -> Stacks:
    def stacked(experts: Sequence[Sequence[Matrix]]) -> Stack:
        forms = {each.form if isinstance(each, Quantized) else None for parts in experts for each in parts}
        if len(forms) > 1:
            logger.warning("A layer's experts are not all stored in one form, so they are widened on load")
        elif None not in forms:
            return _quantized_stack([stack(parts) for parts in experts], device)
        if int8:
            return _quantized_stack([stack([as_int8(each) for each in parts]) for parts in experts], device)
        return _dense_stack(experts, device, dtype)

    def joined(biases: Sequence[Tensor | None]) -> Tensor | None:
        sample = next((each for each in biases if each is not None), None)
        if sample is None:
            return None
        return torch.stack([torch.zeros_like(sample) if each is None else each for each in biases]).to(device, dtype)

    if all(stored_alike(each.inward[0], each.inward[-1]) for each in stored):
        inward = [stacked([each.inward for each in stored])]
    else:
        inward = [stacked([[each.inward[part]] for each in stored]) for part in range(2)]
    outward, neurons = stacked([[each.outward] for each in stored]), stored[0].outward.shape[1]
    biases = joined([each.inward_bias for each in stored]), joined([each.outward_bias for each in stored])
    return Stacks(tuple(inward), outward, neurons, *biases)


def _dense_stack(experts: Sequence[Sequence[Matrix]], device: torch.device, dtype: torch.dtype) -> Stack:
    matrices = [each for parts in experts for each in parts]
    weight = torch.empty(len(matrices), *matrices[0].shape, device=device, dtype=dtype)
    for place, matrix in zip(weight, matrices, strict=True):
        place.copy_(dense(matrix))
    return Stack(weight, None, sum(map(len, experts[0])), weight.shape[2], None)


def _quantized_stack(experts: Sequence[Matrix], device: torch.device) -> Stack:
    """With act-order, each expert has an order of its own, and a rank's parts of them differ in their columns."""
    matrices = [each for each in experts if isinstance(each, Quantized)]
    columns, orders = max(each.columns for each in matrices), None
    if any(each.order is not None for each in matrices):
        own = [torch.arange(each.shape[1]) if each.order is None else each.order for each in matrices]
        orders = torch.stack([F.pad(each.int(), (0, columns - len(each)), value=-1) for each in own]).to(device)
    whole = stack([_padded(each, columns) for each in matrices])
    assert isinstance(whole, Quantized)
    layout = packed.pack(whole, device)
    return Stack(layout.arrays, layout.coding, len(matrices[0]), columns, orders)


def _padded(matrix: Quantized, columns: int) -> Quantized:
    """Its stored columns as they are, and then zeros."""

    def pad(each: Tensor) -> Tensor:
        return F.pad(each, (0, each.shape[1] * (columns - matrix.columns) // matrix.columns))

    def read(first: int, end: int) -> Blocks:
        return matrix.read(first, end).map(pad)

    return Quantized(matrix.form, (len(matrix), columns), matrix.read if matrix.columns == columns else read)


@triton.jit
def _take_best(merits: tl.tensor, places: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The largest merit, its first place, and the merits without it."""
    best = tl.max(merits)
    place = tl.min(tl.where(merits == best, places, places.shape[0]))
    return best, place, tl.where(places == place, float("-inf"), merits)


@triton.jit
def _drop_groups(
    merits: tl.tensor, places: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    # Each expert holds the merit of its group.
    group_merits = tl.full(merits.shape, float("-inf"), tl.float32)
    for group in range(GROUPS):
        best, _, rest = _take_best(tl.where(places // SIZE == group, merits, float("-inf")), places)
        group_merits = tl.where(places // SIZE == group, tl.maximum(best + tl.max(rest), _LOWEST), group_merits)
    kept = tl.full(merits.shape, float("-inf"), tl.float32)
    for _rank in range(KEPT):
        is_best = places // SIZE == tl.argmax(group_merits, 0) // SIZE
        kept, group_merits = tl.where(is_best, merits, kept), tl.where(is_best, float("-inf"), group_merits)
    return kept


@triton.jit
def choose_kernel(
    logits: tl.tensor,
    routes: tl.tensor,
    bias: tl.tensor,
    correction: tl.tensor,
    expert_scales: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = places < EXPERTS
    merits = tl.load(logits + row * EXPERTS + places, inside, float("-inf"))
    if bias is not None:
        merits += tl.load(bias + places, inside, 0.0)
    if SIGMOID:
        scores = tl.sigmoid(merits)
        merits = scores if correction is None else scores + tl.load(correction + places, inside, 0.0)
    else:
        scores = tl.exp(merits - tl.max(merits))
        scores /= tl.sum(scores)
    # A padding row may hold NaN, and must still choose experts that exist, each once.
    merits = tl.where(inside, tl.where(merits > _LOWEST, merits, _LOWEST), float("-inf"))
    if KEPT_GROUPS < GROUPS:
        merits = _drop_groups(merits, places, EXPERTS // GROUPS, GROUPS, KEPT_GROUPS)

    ranks = tl.full((BLOCK,), CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        _best, place, merits = _take_best(merits, places)
        ranks = tl.where(places == place, rank, ranks)
    is_chosen = ranks < CHOSEN
    if RENORMALIZES:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if expert_scales is not None:
        scores *= tl.load(expert_scales + places, inside, 0.0)
    tl.store(routes + row * 2 * CHOSEN + ranks, places.to(tl.float32), is_chosen)
    tl.store(routes + row * 2 * CHOSEN + CHOSEN + ranks, scores * scale, is_chosen)


@triton.jit
def _expert_of(routes: tl.tensor, visit: tl.tensor, visits: tl.tensor, CHOSEN: tl.constexpr) -> tl.tensor:
    return tl.load(routes + visit // CHOSEN * 2 * CHOSEN + visit % CHOSEN, visit < visits, -1.0).to(tl.int32)


@triton.jit(do_not_specialize=["visits"])
def sort_kernel(
    routes: tl.tensor,
    sorted_visits: tl.tensor,
    counts: tl.tensor,
    visits: tl.tensor,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Lists one expert's visits, in its row of [experts, rows]."""
    await_inputs()
    expert, count, first = tl.program_id(0), 0, 0
    while first < visits:
        visit = first + tl.arange(0, BLOCK)
        is_own = (_expert_of(routes, visit, visits, CHOSEN) == expert).to(tl.int32)
        tl.store(sorted_visits + expert * (visits // CHOSEN) + count + tl.cumsum(is_own, 0) - 1, visit, is_own != 0)
        count += tl.sum(is_own)
        first += BLOCK
    tl.store(counts + expert, count)


@triton.jit
def _inputs_of(orders: tl.tensor, expert: tl.tensor, columns: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """The input that each of these columns multiplies. For padding it is -1, or past the last."""
    return columns if orders is None else tl.load(orders + expert * COLUMNS + columns, columns < COLUMNS, -1)


@triton.jit(do_not_specialize=["rows"])
def tile_kernel(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    orders: tl.tensor,
    bias: tl.tensor,
    sorted_visits: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    CODING: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    VISITS_AN_INPUT: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    await_inputs()
    numbers = tl.arange(0, BLOCK_E)
    tiles = tl.cdiv(tl.load(counts + numbers, numbers < EXPERTS, 0), BLOCK_M)
    is_before = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tl.program_id(0) - tl.sum(tl.where(is_before, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_real = places < tl.load(counts + expert)
    visit = tl.load(sorted_visits + expert * rows + places, is_real, 0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    outputs = tl.minimum(columns, OUTPUTS - 1)

    sums = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for first in range(0, INPUTS if orders is None else COLUMNS, BLOCK_K):
        inputs = _inputs_of(orders, expert, first + tl.arange(0, BLOCK_K), COLUMNS)[:, None]
        at = x + (visit // VISITS_AN_INPUT * INPUTS)[None, :] + inputs
        values = tl.load(at, is_real[None, :] & (inputs >= 0) & (inputs < INPUTS), 0.0)
        weights = load_weights(weight, expert * OUTPUTS + outputs, first, CODING, COLUMNS, BLOCK_K)
        sums = multiply_tile(weights, values, sums, CODING)
    if bias is not None:
        sums += tl.load(bias + expert * OUT_WIDTH + outputs).to(tl.float32)[:, None]
    tl.store(out + visit[None, :] * OUT_WIDTH + columns[:, None], sums, is_real[None, :] & (columns[:, None] < OUTPUTS))


class Firing(NamedTuple):
    """The numbers of `Neurons`."""

    limit: float
    slope: float
    shift: float


@triton.jit
def _fire_gate(gate: tl.tensor, firing: Firing, ACTIVATION: tl.constexpr) -> tl.tensor:
    return activate(tl.where(gate > firing.limit, firing.limit, gate) * firing.slope, ACTIVATION) / firing.slope


@triton.jit
def _fire_value(value: tl.tensor, firing: Firing) -> tl.tensor:
    limit = firing.limit
    return tl.where(value > limit, limit, tl.where(value < -limit, -limit, value)) + firing.shift


@triton.jit
def _add_up_visits(
    results: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,
    residual: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> None:
    inside = columns < WIDTH
    total = tl.zeros(columns.shape, tl.float32)
    for rank in tl.static_range(CHOSEN):
        result = tl.load(results + (row * CHOSEN + rank) * WIDTH + columns, inside, 0.0, cache_modifier=".cg")
        total += tl.load(routes + row * 2 * CHOSEN + CHOSEN + rank) * result.to(tl.float32)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, inside)


class Sum(NamedTuple):
    """Where a single row's visits are added up."""

    out: Tensor
    residual: Tensor | None
    arrivals: Tensor


@triton.jit
def visit_kernel(
    x: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    orders: tl.tensor,
    bias: tl.tensor,
    route: tl.tensor,
    firing: Firing,
    added: Sum,
    CODING: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    VISITS_AN_INPUT: tl.constexpr,
    CHOSEN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ADDS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """The visits of a single row share no expert, so they need no sorting and no tiles.

    With `firing` it fires the neurons too, and if it `ADDS` it sums the visits into `added`.
    """
    await_inputs()
    SIDES: tl.constexpr = 2 if GATED else 1
    visit, n = tl.program_id(1), tl.arange(0, BLOCK_N * SIDES)
    expert = tl.load(route + visit).to(tl.int32)
    # A gate and its value are neighbours.
    lines = tl.minimum(tl.program_id(0) * BLOCK_N + n // SIDES, OUTPUTS - 1) + n % SIDES * OUTPUTS
    TERMS: tl.constexpr = BLOCK_K if CODING is None else BLOCK_K // CODING.group
    sums = tl.zeros((BLOCK_N * SIDES, TERMS), tl.float32)
    for first in tl.static_range(0, INPUTS if orders is None else COLUMNS, BLOCK_K):
        inputs = _inputs_of(orders, expert, first + tl.arange(0, BLOCK_K), COLUMNS)
        values = tl.load(x + visit // VISITS_AN_INPUT * INPUTS + inputs, (inputs >= 0) & (inputs < INPUTS), 0.0)
        weights = load_weights(weight, expert * OUTPUTS * SIDES + lines, first, CODING, COLUMNS, BLOCK_K)
        sums += multiply_row(weights, values.to(tl.float32), CODING)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += tl.load(bias + expert * OUT_WIDTH * SIDES + lines).to(tl.float32)
    if GATED:
        gate, value = tl.split(tl.reshape(result, (BLOCK_N, 2)))
        result = _fire_gate(gate, firing, ACTIVATION) * _fire_value(value, firing)
    elif firing is not None:
        result = _fire_gate(result, firing, ACTIVATION)
    columns = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    tl.store(out + visit * OUT_WIDTH + columns, result, columns < OUTPUTS)
    if ADDS:  # noqa: SIM102
        if arrives_last(added.arrivals + tl.program_id(0), CHOSEN):
            _add_up_visits(out, added.out, route, added.residual, 0, columns, OUTPUTS, CHOSEN)


@triton.jit
def fire_kernel(
    projected: tl.tensor,
    out: tl.tensor,
    firing: Firing,
    NEURONS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    visit, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < NEURONS
    source = projected + visit * (2 * NEURONS if GATED else NEURONS) + columns
    fired = _fire_gate(tl.load(source, inside, 0.0).to(tl.float32), firing, ACTIVATION)
    if GATED:
        fired *= _fire_value(tl.load(source + NEURONS, inside, 0.0).to(tl.float32), firing)
    tl.store(out + visit * NEURONS + columns, fired, inside)


@triton.jit
def sum_kernel(
    results: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,
    residual: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    await_inputs()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _add_up_visits(results, out, routes, residual, row, columns, WIDTH, CHOSEN)


def choose(logits: Tensor, router: Router) -> Tensor:
    (rows, count), routing = logits.shape, router.routing
    routes = logits.new_empty(rows, 2 * routing.chosen)
    choose_kernel[(rows,)](
        *(logits, routes, router.bias, routing.correction, routing.expert_scales, float(routing.scale)),
        *(count, routing.chosen, routing.sigmoid, routing.renormalizes, routing.groups, routing.kept_groups),
        triton.next_power_of_2(count),
        num_warps=1,
        **EARLY_START,
    )
    return routes


def mix(x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None, launch: Launch) -> Tensor:
    if len(x) == 1 and not launch.deterministic:
        return _mix_one_row(x, routes, experts, Sum(torch.empty_like(x), residual, launch.arrivals))
    stacks, visits = experts.weights, _SortedVisits(routes, experts.count, launch)
    fired = _fire(visits.project(x, stacks.inward, stacks.inward_bias), stacks.neurons, experts.neurons)
    results, out = visits.project(fired, [stacks.outward], stacks.outward_bias), torch.empty_like(x)
    grid = len(x), triton.cdiv(experts.width, _BLOCK)
    sum_kernel[grid](results, out, routes, residual, experts.width, routes.shape[1] // 2, _BLOCK, **EARLY_START)
    return out


def _firing(neurons: Neurons) -> Firing:
    return Firing(float(neurons.limit), float(neurons.slope), float(neurons.shift))


def _fire(projected: Tensor, count: int, neurons: Neurons) -> Tensor:
    out = projected.new_empty(len(projected), count)
    fire_kernel[(len(out), triton.cdiv(count, _BLOCK))](
        projected, out, _firing(neurons), count, neurons.activation.value, neurons.gated, _BLOCK, **EARLY_START
    )
    return out


def _side_by_side(
    stacks: Sequence[Stack], out: Tensor, bias: Tensor | None
) -> Iterator[tuple[Stack, Tensor, Tensor | None]]:
    """Each stack, with the results and the biases from its first on."""
    filled = 0
    for each in stacks:
        yield each, out[:, filled:], None if bias is None else bias[:, filled:]
        filled += each.outputs


def _mix_one_row(x: Tensor, route: Tensor, experts: Experts, added: Sum) -> Tensor:
    """Two kernels, unless gates and values are stored in different forms."""
    stacks, chosen = experts.weights, route.shape[1] // 2

    def visit(
        x: Tensor,
        own: Stack,
        out: Tensor,
        bias: Tensor | None,
        neurons: Neurons | None = None,
        added: Sum | None = None,
    ) -> None:
        gated = neurons is not None and neurons.gated
        outputs = own.outputs // 2 if gated else own.outputs
        block_n, block_k, warps = row_blocks(own.coding, own.columns, gated)
        visit_kernel[(triton.cdiv(outputs, block_n), chosen)](
            *(x, out, own.weight, own.orders, bias, route, neurons and _firing(neurons), added),
            *(own.coding, x.shape[1], own.columns, outputs, out.stride(0), chosen // len(x), chosen),
            *(neurons.activation.value if neurons else 0, gated, added is not None, block_n, block_k),
            num_warps=warps,
            **EARLY_START,
        )

    if len(stacks.inward) == 1:
        fired = x.new_empty(chosen, stacks.neurons)
        visit(x, stacks.inward[0], fired, stacks.inward_bias, experts.neurons)
    else:
        projected = x.new_empty(chosen, 2 * stacks.neurons)
        for own, out, bias in _side_by_side(stacks.inward, projected, stacks.inward_bias):
            visit(x, own, out, bias)
        fired = _fire(projected, stacks.neurons, experts.neurons)
    visit(fired, stacks.outward, x.new_empty(chosen, experts.width), stacks.outward_bias, added=added)
    return added.out


class _SortedVisits:
    def __init__(self, routes: Tensor, experts: int, launch: Launch) -> None:
        self._experts, self._launch = experts, launch
        self._rows, chosen = len(routes), routes.shape[1] // 2
        self._count = self._rows * chosen
        self._sorted = routes.new_empty(experts, self._rows, dtype=torch.int32)
        self._counts = routes.new_empty(experts, dtype=torch.int32)
        sort_kernel[(experts,)](routes, self._sorted, self._counts, self._count, chosen, _BLOCK, **EARLY_START)

    def project(self, x: Tensor, stacks: Sequence[Stack], biases: Tensor | None) -> Tensor:
        """`x` has inputs for each row, or for each visit. The stacks' results lie side by side, for each visit."""
        results = x.new_empty(self._count, sum(each.outputs for each in stacks))
        for own, out, bias in _side_by_side(stacks, results, biases):
            tile = choose_tile(triton.cdiv(self._count, self._experts), own.coding, x.element_size(), self._launch)
            # Each expert that has a visit may end in a tile that is not full.
            most_tiles = min(self._count, self._count // tile.rows + self._experts)
            tile_kernel[(most_tiles, triton.cdiv(own.outputs, tile.outputs))](
                *(x, out, own.weight, own.orders, bias, self._sorted, self._counts, self._rows),
                *(own.coding, x.shape[1], own.columns, own.outputs, results.shape[1], self._count // len(x)),
                *(self._experts, triton.next_power_of_2(self._experts), tile.rows, tile.outputs, tile.inputs),
                num_warps=tile.warps,
                num_stages=tile.stages,
                **self._launch.options,
            )
        return results
