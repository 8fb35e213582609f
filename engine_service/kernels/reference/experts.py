"""Mixtures of experts."""

import torch
from torch import Tensor

from engine_service.kernels.experts import Neurons, Router
from engine_service.kernels.reference.rowwise import ACTIVATIONS


def choose(logits: Tensor, router: Router) -> Tensor:
    routing = router.routing
    logits = logits if router.bias is None else logits + router.bias
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    # Scores of a softmax can round to a tie where their logits do not.
    merits = scores if routing.sigmoid else logits
    merits = merits if routing.correction is None else merits + routing.correction
    if routing.kept_groups < routing.groups:
        groups = merits.unflatten(1, (routing.groups, -1))
        dropped = _best_first(groups.topk(2).values.sum(2))[:, routing.kept_groups :]
        merits = groups.scatter(1, dropped[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
    chosen = _best_first(merits)[:, : routing.chosen]
    shares = scores.gather(1, chosen)
    if routing.renormalizes:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    if routing.expert_scales is not None:
        shares = shares * routing.expert_scales[chosen]
    return torch.cat([chosen.float(), shares * routing.scale], dim=1)


def fire(projected: Tensor, neurons: Neurons) -> Tensor:
    activation = ACTIVATIONS[neurons.activation]
    if not neurons.gated:
        return activation(projected)
    gate, value = projected.chunk(2, dim=1)
    gate, value = gate.clamp(max=neurons.limit), value.clamp(-neurons.limit, neurons.limit)
    return activation(neurons.slope * gate) / neurons.slope * (value + neurons.shift)


def _best_first(merits: Tensor) -> Tensor:
    return merits.argsort(dim=1, descending=True, stable=True)
