"""The operators that every model is made of.

A family's forward pass does all of its arithmetic through these, so a step is nothing but a list of calls,
which a backend records once and replays. Norms, activations, residual sums and rotations are arguments, and
not operators of their own, so that each backend can fuse them.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from engine_service.device.selector import Selector
from engine_service.kernels.attention import Attention
from engine_service.kernels.experts import Experts, Neurons, Router, StoredExpert
from engine_service.kernels.layout import LayerCache
from engine_service.kernels.operands import Activation, Linear, Norm
from engine_service.kernels.paging import PagedRows, RowBuffers
from engine_service.kernels.quantized import Matrix, dense, stack, stored_alike
from engine_service.kernels.recurrence import Convolution, Scan
from engine_service.kernels.terms import RowTerms

T = TypeVar("T")
# A forward pass: hidden rows in, hidden rows out.
Layers = Callable[["Kernels", Tensor, PagedRows], Tensor]
# Runs the layers on the rows last loaded into its RowBuffers. The result lasts until the next call.
Step = Callable[[Tensor], Tensor]


class Kernels(ABC):
    name: str
    device: torch.device
    # Of activations.
    dtype: torch.dtype
    # Whether its arithmetic has been chosen for speed over the last digits.
    is_lossy: bool = False
    # Whether a row's result is bit-identical whatever rows are beside it.
    batch_invariant: bool = False
    # Whether `pack` and `pack_embedding` agree, so that a tied head needs no copy.
    packs_as_embedding: bool = True
    # What one more row adds to a step, as a share of a step with none. Drafts are as long as this makes worthwhile.
    row_cost: float = 0.07
    threads: int = 1
    # What `compile` makes.
    compiles_to: str = "eager"
    selector: Selector = Selector()

    def pack(
        self, weight: Matrix, bias: Tensor | None = None, activation: Activation = Activation.NONE, gated: bool = False
    ) -> Linear:
        """`weight` is [outputs, inputs], in the type or the form that it is stored in."""
        outputs, inputs = weight.shape
        bias = None if bias is None else bias.to(self.device, self.dtype, copy=True)
        weight = dense(weight).to(self.device, self.dtype, copy=True).contiguous()
        return Linear(weight, bias, inputs, outputs // 2 if gated else outputs, activation, gated)

    def pack_stacked(
        self, weights: Sequence[Matrix], bias: Tensor | None, activation: Activation, gated: bool
    ) -> Linear:
        """Several projections of one input, as one."""
        runs = [[weights[0]]]
        for weight in weights[1:]:
            if stored_alike(runs[-1][0], weight):
                runs[-1].append(weight)
            else:
                runs.append([weight])
        if len(runs) == 1:
            return self.pack(stack(weights), bias, activation, gated)
        matrices = [stack(run) for run in runs]
        sizes = [len(matrix) for matrix in matrices]
        biases = [None] * len(runs) if bias is None else bias.split(sizes)
        activations = [activation, Activation.NONE] if gated else [activation] * len(runs)
        parts = tuple(map(self.pack, matrices, biases, activations))
        outputs = sizes[0] if gated else sum(sizes)
        return Linear(torch.empty(0), None, parts[0].in_features, outputs, activation, gated, parts=parts)

    def pack_embedding(self, weight: Matrix) -> Linear:
        """A table that `embed` reads, and that `linear` can use as a tied output projection."""
        return self.pack(weight)

    def pack_experts(self, stored: Sequence[StoredExpert], neurons: Neurons) -> Experts:
        """Here each expert is two projections of its own, so that no two need be stored alike."""
        projections = [
            (
                self.pack_stacked(each.inward, each.inward_bias, Activation.NONE, gated=False),
                self.pack(each.outward, each.outward_bias),
            )
            for each in stored
        ]
        return Experts(len(stored), len(stored[0].outward), neurons, projections)

    def embed(self, table: Linear, ids: Tensor) -> Tensor:
        return table.weight.index_select(0, ids)

    def linear(self, x: Tensor, layer: Linear, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        """residual + activation(norm(x) @ weight.T + bias). It may overwrite `residual`."""
        if layer.parts:
            assert residual is None
            return self.join_parts(x, layer, norm)
        result = self.product(x, layer, norm, None if layer.rank else residual)
        return result if layer.rank is None else self.sum_ranks(result)

    @abstractmethod
    def product(self, x: Tensor, layer: Linear, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """This rank's part of `linear`."""

    def join_parts(self, x: Tensor, layer: Linear, norm: Norm | None) -> Tensor:
        results = [self.product(x, part, norm, None) for part in layer.parts]
        return results[0] * results[1] if layer.gated else torch.cat(results, dim=1)

    def unfinished(self, layer: Linear) -> Linear:
        """The same weights and bias, with no activation, gating or sum over ranks: `finish` does the first two."""
        return dataclasses.replace(
            layer,
            out_features=layer.out_features * (2 if layer.gated else 1),
            activation=Activation.NONE,
            gated=False,
            was_gated=layer.gated,
            rank=None,
            parts=tuple(map(self.unfinished, layer.parts)),
            sites=(),
        )

    @abstractmethod
    def finish(self, products: Tensor, layer: Linear, residual: Tensor | None) -> Tensor:
        """What `product` would have made of the results of `unfinished(layer)`."""

    @abstractmethod
    def adapt(self, y: Tensor, x: Tensor, terms: RowTerms) -> Tensor:
        """Applies each row's terms to y, in place. x is what y was made from: rows, or the ids of tokens."""

    def term_type(self, stored: torch.dtype) -> torch.dtype:
        """The type in which `adapt` reads matrices that are stored as float32, float16 or bfloat16."""
        return self.dtype

    def logits(self, x: Tensor, head: Linear, norm: Norm | None = None) -> Tensor:
        """As `linear`, but always float32."""
        return self.linear(x, head, norm).float()

    def route(self, x: Tensor, router: Router, norm: Norm | None = None) -> Tensor:
        """float32 [rows, 2 * chosen]: the numbers of each row's experts, best first, and then their shares."""
        return self.choose(self.logits(x, router.projection, norm), router)

    @abstractmethod
    def choose(self, logits: Tensor, router: Router) -> Tensor:
        """The part of `route` that follows its projection."""

    def experts(self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None = None) -> Tensor:
        """residual + the sum of share * expert(x) over each row's route."""
        result = self.mix(x, routes, experts, None if experts.rank else residual)
        return result if experts.rank is None else self.sum_ranks(result)

    @abstractmethod
    def mix(self, x: Tensor, routes: Tensor, experts: Experts, residual: Tensor | None) -> Tensor:
        """This rank's part of `experts`."""

    @abstractmethod
    def normalize(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """residual + norm(x)."""

    @abstractmethod
    def columns(self, x: Tensor, start: int, end: int, scale: float = 1.0) -> Tensor:
        """scale * x[:, start:end]."""

    @abstractmethod
    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        """residual + scale * x."""

    @abstractmethod
    def multiply(self, gate: Tensor, value: Tensor, activation: Activation = Activation.NONE) -> Tensor:
        """activation(gate) * value. A gate of one column applies to all of the value's."""

    @abstractmethod
    def convolve(self, x: Tensor, convolution: Convolution, rows: PagedRows) -> Tensor:
        """Reads and writes the rows' slots of state."""

    @abstractmethod
    def scan(self, x: Tensor, scan: Scan, rows: PagedRows) -> Tensor:
        """Reads and writes the rows' slots of state."""

    @abstractmethod
    def attention(self, qkv: Tensor, attention: Attention, rows: PagedRows) -> Tensor:
        """Stores each row's key and value, then attends over its table. `qkv` has the three side by side."""

    @abstractmethod
    def store_kv(self, kv: Tensor, cache: LayerCache, rows: PagedRows) -> None:
        """Stores keys and values that only other sequences will attend to."""

    def sum_ranks(self, x: Tensor) -> Tensor:
        """Adds up the shares of all tensor-parallel ranks, in place."""
        torch.distributed.all_reduce(x)
        return x

    def compile(self, layers: Layers, buffers: RowBuffers, width: int) -> Step:
        return self.eager_step(layers, buffers)

    def record(self, work: Callable[[int], T], max_rows: int) -> Callable[[int], T] | None:
        """Records any work on the device, given its rows, if this backend can.

        A replay may run more rows than it is asked for, as padding, and the next one overwrites its result.
        """
        return None

    def eager_step(self, layers: Layers, buffers: RowBuffers) -> Step:
        return lambda hidden: layers(self, hidden, buffers.rows(len(hidden)))

    def tile_rows(self, queries_a_head: int, rows: int) -> int:
        """How many rows of a sequence the attention kernel wants in one of `PagedRows.tiles`; zero for no tiles."""
        return 0
