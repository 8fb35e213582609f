"""Pictures at their own sizes, sent to an engine in ProcessorInputs that no preprocessor would make."""

import numpy as np
import pytest

from tandem.tensors import encode_tensor
from tandem.v1 import inputs_pb2 as pb
from tests.support.engines import start_engine
from tests.support.family_checks import answers
from tests.support.vision import Prompts, noise


def with_feature(name, array):
    return lambda item: item.features[name].CopyFrom(encode_tensor(array))


def seconds(*values):
    return with_feature("second_per_grid_ts", np.array(values, np.float32))


def shift_last_run(item):
    item.placeholders[-1].offset += 1


def swap_runs(item):
    first, second = item.placeholders[:2]
    first.offset, second.offset = second.offset, first.offset


def check_refusals(folder, parts, faults):
    good, cases = Prompts(folder).ours(parts), []
    for change, _ in faults:
        cases.append(pb.ProcessorInputs.FromString(good.SerializeToString()))
        change(cases[-1].decoder_only.multi_modal_data[0])
    options = {"max_new_tokens": 3, "logprobs": 1}
    with start_engine(folder, eager=True) as engine:
        *refusals, beside = engine.all([(each, options) for each in (*cases, good)])
        for (_, message), refusal in zip(faults, refusals, strict=True):
            assert message in refusal.message
        assert answers([beside]) == answers([engine.generate(good, **options)])
        engine.assert_no_leak()


def test_a_faulty_video(tiny):
    shape = "features.pixel_values: got "
    faults = [
        (with_feature("pixel_values", noise(3, 16, 24)), shape),
        (with_feature("pixel_values", noise(4, 15, 24)), shape),
        (with_feature("pixel_values", noise(4, 16, 24).astype(np.float32)), shape),
        (with_feature("pixel_values", noise(4, 0, 24)), "features.pixel_values"),
        (with_feature("pixel_values", noise(0, 16, 24)), "features.pixel_values"),
        (with_feature("pixel_values", np.zeros((), np.uint8)), "features.pixel_values"),
        (with_feature("pixel_values", noise(6, 16, 24)), "placeholders: got 2 runs"),
        (lambda item: item.features.pop("second_per_grid_ts"), "features: got ['pixel_values']"),
        (lambda item: setattr(item, "modality", pb.MODALITY_IMAGE), "features: got "),
        *((seconds(*values), "second_per_grid_ts") for values in ([0], [-1], [np.nan], [1e30], [1, 1])),
        (seconds(400), "take the prompt to position"),
        (shift_last_run, "must fill each of the prompt's"),
        (swap_runs, "placeholders: must follow each other"),
    ]
    check_refusals(tiny("qwen2.5-vl"), ["the ", noise(4, 16, 24), " fox"], faults)


@pytest.mark.slow
def test_a_faulty_image_with_breaks_between_its_lines(tiny):
    faults = [
        (with_feature("pixel_values", noise(2, 12, 18)), "features.pixel_values: got "),
        (with_feature("pixel_values", noise(1, 18, 12)), "placeholders: got 2 runs"),
        (with_feature("pixel_values", noise(1, 774, 774)), "at most 16384 are allowed"),
        (lambda item: setattr(item, "modality", pb.MODALITY_VIDEO), "modality: got "),
        (shift_last_run, "exactly one token between the lines"),
    ]
    check_refusals(tiny("mistral3"), ["the ", noise(12, 18), " fox"], faults)


def test_an_image_in_place_of_another_images_line_break(tiny):
    inputs = Prompts(tiny("mistral3")).ours(["the ", noise(12, 18), noise(6, 6), " fox"])
    ids = inputs.decoder_only.prompt_token_ids
    line, small = (item.placeholders[0] for item in inputs.decoder_only.multi_modal_data)
    gap = line.offset + line.length
    ids[gap], ids[small.offset] = ids[small.offset], ids[gap]
    small.offset = gap
    with start_engine(tiny("mistral3"), eager=True) as engine:
        (refusal,) = engine.all([(inputs, {"max_new_tokens": 1})])
    assert "multi_modal_data: has the placeholders of one image between" in refusal.message
