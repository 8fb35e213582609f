import grpc
import numpy as np

from tandem.tensors import encode_tensor
from tandem.v1 import inputs_pb2
from tests.support.engines import start_engine, token_inputs
from tests.support.tiny import IMAGE


def picture(shade):
    features = {
        "pixel_values": encode_tensor(np.full((1, 16, 16, 3), shade, np.uint8)),
        "valid_sizes": encode_tensor(np.array([[16, 16]], np.int32)),
    }
    item = {"modality": inputs_pb2.MODALITY_IMAGE, "features": features, "placeholders": [{"offset": 1, "length": 4}]}
    return token_inputs([40, *[IMAGE] * 4, 41], multi_modal_data=[item])


def test_an_image_that_makes_the_tower_raise_fails_its_own_request_alone(tiny):
    options = {"max_new_tokens": 60, "eos_token_id": [], "logprobs": 0, "use_cache": False}
    with start_engine(tiny("idefics3"), plugin=["tests.engine_service.runtime.broken_tower"]) as engine:
        prompts = [[40, 41], picture(9), picture(255), picture(200)]
        text, dark, white, light = engine.all([(prompt, options) for prompt in prompts])
        assert white.code == grpc.StatusCode.INTERNAL
        assert dark.outputs != light.outputs
        for prompt, result in ((prompts[0], text), (prompts[1], dark), (prompts[3], light)):
            assert result.outputs == engine.generate(prompt, **options).outputs
        engine.assert_no_leak()
