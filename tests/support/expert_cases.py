"""Random routers and experts, run on any kernels."""

import dataclasses

import torch

from engine_service.kernels.experts import Neurons, Router, Routing, StoredExpert
from engine_service.kernels.operands import Activation
from tests.support.quantized_cases import FORMS, random_quantized

_PER_EXPERT = torch.rand(24, generator=torch.Generator().manual_seed(1))
ROUTINGS = {
    "softmax": Routing(3, renormalizes=False),
    "biased": Routing(4),
    "scaled": Routing(1, expert_scales=_PER_EXPERT),
    "sigmoid": Routing(24, sigmoid=True, renormalizes=False, scale=2.5),
    "grouped": Routing(5, sigmoid=True, scale=2.5, correction=_PER_EXPERT - 2, groups=4, kept_groups=2),
}
NEURONS = {
    "gated": Neurons(Activation.GELU_TANH),
    "plain": Neurons(Activation.RELU_SQUARED, gated=False),
    "clamped": Neurons(Activation.SILU, limit=0.7, slope=1.702, shift=1.0),
}


def _floats(dtype):
    def make(shape, expert, part):
        generator = torch.Generator().manual_seed(3 * expert + part)
        return (torch.randn(shape, generator=generator) / shape[1] ** 0.5).to(dtype)

    return make


def _quantized(*forms):
    """With a form for each of the gate, the value and the way out."""
    return lambda shape, expert, part: random_quantized(FORMS[forms[part]], *shape, seed=3 * expert + part)


def _act_order(shape, expert, part):
    """As a rank holds them: the experts differ in their orders, and in how many columns they keep."""
    whole = random_quantized(FORMS["Q4_0"], shape[0], 4 * shape[1], shuffled=expert > 0, seed=3 * expert + part)
    return whole.with_inputs(slice(shape[1]))


STORAGES = {
    "bfloat16": _floats(torch.bfloat16),
    "float16": _floats(torch.float16),
    "MXFP4": _quantized("MXFP4", "MXFP4", "MXFP4"),
    "a form for each projection": _quantized("Q4_K", "Q4_0", "Q6_K"),
    "one expert left as floats": lambda shape, expert, part: (
        _floats(torch.float32) if expert == 2 else STORAGES["MXFP4"]
    )(shape, expert, part),
    "act-order": _act_order,
}


def run_route(kernels, rows, name, x=None):
    generator, routing = torch.Generator().manual_seed(0), ROUTINGS[name]
    weight, bias = torch.randn(24, 45, generator=generator) / 4, torch.randn(24, generator=generator)
    x = torch.randn(rows, 45, generator=generator) if x is None else x
    tensors = {key: value.to(kernels.device) for key, value in vars(routing).items() if torch.is_tensor(value)}
    bias = bias.to(kernels.device) if name == "biased" else None
    router = Router(kernels.pack_embedding(weight), bias, dataclasses.replace(routing, **tensors))
    return kernels.route(x.to(kernels.device, kernels.dtype), router).cpu()


def run_experts(kernels, rows, name, storage="bfloat16", width=77, size=45):
    """No row goes to the first of the six experts, nor to the fifth. Only the clamped ones have biases."""
    generator, neurons, make = torch.Generator().manual_seed(0), NEURONS[name], STORAGES[storage]
    stored = []
    for expert in range(6):
        inward = tuple(make((size, width), expert, part) for part in range(1 + neurons.gated))
        biases = [torch.randn(count, generator=generator) / 4 for count in (2 * size, width) if name == "clamped"]
        stored.append(StoredExpert(inward, make((width, size), expert, 2), *biases))
    x, residual = torch.randn(2, 400, width, generator=generator)[:, rows].to(kernels.device, kernels.dtype)
    numbers = torch.tensor([1.0, 2, 3, 5])[torch.rand(400, 4, generator=generator).argsort()[:, :3]]
    routes = torch.cat([numbers, torch.rand(400, 3, generator=generator)], dim=1)[rows].to(kernels.device)
    residual = None if name == "plain" else residual / 8
    return kernels.experts(x, routes, kernels.pack_experts(stored, neurons), residual).float().cpu()
