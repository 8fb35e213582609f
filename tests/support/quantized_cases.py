"""Random quantized matrices, in each form that a file format is read into."""

import torch

from engine_service.kernels.quantized import Blocks, Form, Quantized

_UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FORMS = {
    "Q8_0": Form(8, 32, zero=128),
    "Q4_0": Form(4, 32, zero=8),
    "Q4_1": Form(4, 32, has_offsets=True),
    "Q5_0": Form(5, 32, zero=16),
    "Q5_1": Form(5, 32, has_offsets=True),
    "Q2_K": Form(2, 256, has_offsets=True, group=16, has_small_steps=True),
    "Q3_K": Form(3, 256, zero=4, group=16),
    "Q4_K": Form(4, 256, has_offsets=True, group=32),
    "Q5_K": Form(5, 256, has_offsets=True, group=32),
    "Q6_K": Form(6, 256, zero=32, group=16),
    "IQ4_NL": Form(4, 32, levels=_UNEVEN),
    "IQ4_XS": Form(4, 256, levels=_UNEVEN, group=32),
    "MXFP4": Form(4, 32, torch.bfloat16, levels=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)),
    "asymmetric 4": Form(4, 128, torch.float32, has_offsets=True),
    "asymmetric 8": Form(8, 64, torch.float32, has_offsets=True),
    "float8": Form(8, 128, torch.float32, is_float8=True),
}


def random_quantized(form, outputs, inputs, *, shuffled=False, seed=0):
    """Its weights are of about the same size in every form."""
    generator = torch.Generator().manual_seed(seed)
    columns = inputs + -inputs % form.block

    def integers(low, high, per):
        return torch.randint(low, high, (outputs, columns // per), generator=generator)

    codes = integers(0, 2**form.bits, 1).to(torch.uint8)
    if form.is_float8:
        # These two are NaN.
        codes[codes & 127 == 127] = 0
    level = 100 if form.is_float8 else max(form.levels, default=2**form.bits)
    most_step = 16 if form.has_small_steps else 64 if form.group else 1
    scales = (integers(-99, 100, form.block) / (300 * level * most_step)).to(form.scale_type)
    offsets = (scales.float() * integers(30, 70, form.block) * level / 100).to(form.scale_type)
    steps = [None, None]
    if form.group:
        steps[0] = integers(0 if form.has_offsets else -most_step, most_step, form.group).to(torch.int8)
        steps[1] = integers(0, most_step, form.group).to(torch.int8) if form.has_offsets else None
    blocks = Blocks(codes, scales, offsets if form.has_offsets else None, *steps)
    order = torch.randperm(columns, generator=generator).int() if shuffled else None
    if shuffled:
        order[order >= inputs] = -1
    return Quantized(form, (outputs, inputs), lambda first, end: blocks.map(lambda each: each[first:end]), order)
