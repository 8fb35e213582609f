"""Prompts with images and video: as Tandem prepares them, and as transformers' own processors do."""

import functools
import importlib
import io
import json
import shutil
import sys
from unittest import mock

import av
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from transformers.models.gemma4.processing_gemma4 import Gemma4Processor
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from preprocess_service.prompts.preprocessor import Preprocessor
from tandem.checkpoint import find_checkpoint
from tandem.security.keys import Caller
from tandem.settings.preprocess import PreprocessSettings
from tandem.tensors import encode_tensor
from tandem.v1 import inputs_pb2 as pb
from tandem.vocabulary import load_vocabulary
from tests.support.oracle import Oracle
from tests.support.schemes import save_checkpoint
from tests.support.shapes.vision import MARKS, SHAPES, of_family

BUILT_IN = [name for name in SHAPES if name != "ministral3-vision"]


def noise(*shape, seed=0):
    """An image of [height, width], or a video of [frames, height, width]."""
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def frames_of(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def rewritten(source, folder, *, config=lambda values: values, tensors=lambda named: named):
    """A copy of a checkpoint, with its configuration and its tensors passed through these."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"), dirs_exist_ok=True)
    stored = {name: each for file in source.glob("*.safetensors") for name, each in load_file(file).items()}
    save_checkpoint(folder, config(json.loads((source / "config.json").read_text())), tensors(stored))
    return folder


def oracle_of(folder):
    return Oracle(folder, transformers.AutoModelForImageTextToText)


def check_logprobs(engine, oracle, ours, theirs):
    result = engine.generate(ours, max_new_tokens=8, eos_token_id=[], logprobs=0)
    with torch.no_grad():
        run = oracle.model.generate(
            **theirs, max_new_tokens=8, eos_token_id=None, output_logits=True, return_dict_in_generate=True
        )
    assert result.token_ids == run.sequences[0, -8:].tolist()
    expected = torch.cat(run.logits).log_softmax(-1).amax(-1).tolist()
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=5e-4)


def families(*usual):
    """Every shape with a tower, as parameters. Those that are not named are slow."""
    return [pytest.param(name, marks=[] if name in usual else pytest.mark.slow) for name in BUILT_IN]


class Prompts:
    """Takes a prompt as parts: texts, images and videos."""

    def __init__(self, folder, **settings):
        self.folder, checkpoint = folder, find_checkpoint(str(folder), weights=False)
        self.model_type, tokenizer = checkpoint.config.model_type, checkpoint.load_tokenizer()
        vocabulary = load_vocabulary(checkpoint, tokenizer)
        self._preprocessor = Preprocessor(checkpoint, tokenizer, vocabulary, PreprocessSettings(**settings))

    def process(self, options=None, **prompt):
        message = pb.Prompt(mm_processor_kwargs=json.dumps(options) if options else "", **prompt)
        return self._preprocessor.process(message, "prompt", Caller())

    def text(self, parts):
        marks = of_family(MARKS, self.model_type)
        return "".join(part if isinstance(part, str) else marks[part.ndim == 4] for part in parts)

    def ours(self, parts, **options):
        return self.process(options, text=self.text(parts), media=media_of(parts))

    def theirs(self, parts, fps=2, **options):
        """A video is frames that have been sampled already."""
        images, videos = ([part for part in parts if getattr(part, "ndim", 0) == rank] for rank in (3, 4))
        if videos:
            metadata = [VideoMetadata(len(each), fps, frames_indices=list(range(len(each)))) for each in videos]
            options |= {"videos": videos, "video_metadata": metadata, "do_sample_frames": False}
        images = [Image.fromarray(image) for image in images] or None
        return dict(self.library(text=[self.text(parts)], images=images, return_tensors="pt", **options))

    @functools.cached_property
    def library(self):
        return of_family(_LIBRARY, self.model_type)(self.folder)


def media_of(parts):
    return [{"tensor": encode_tensor(part)} for part in parts if not isinstance(part, str)]


class _OverPillow(BaseVideoProcessor):
    """Does without torchvision, which transformers' video processors ask only for these steps."""

    def resize(self, image, size, resample, **_):
        frames = [Image.fromarray(frame.numpy()) for frame in image.flatten(0, 1).movedim(1, -1)]
        frames = [frame.resize((size.width, frame.height), resample) for frame in frames]
        resized = np.stack([frame.resize((size.width, size.height), resample) for frame in frames])
        return torch.tensor(resized).movedim(-1, 1).unflatten(0, image.shape[:2]).contiguous()

    def rescale_and_normalize(self, videos, do_rescale, factor, do_normalize, mean, deviation):
        assert do_rescale
        assert do_normalize
        mean, deviation = (torch.tensor(each).reshape(-1, 1, 1) for each in (mean, deviation))
        return (videos * factor - mean) / deviation

    def _prepare_input_videos(self, videos, **_):
        return [torch.tensor(np.asarray(video)).movedim(-1, 1) for video in videos]


def _import(name):
    """A module that imports torchvision at its top, for steps that are not taken here."""
    stand_ins = [".".join(("torchvision", "transforms", "v2", "functional")[:depth]) for depth in range(1, 5)]
    stand_ins = [] if transformers.utils.is_torchvision_available() else stand_ins
    sys.modules.update(dict.fromkeys(stand_ins, mock.Mock()))
    try:
        return importlib.import_module(f"transformers.models.{name}")
    finally:
        for each in stand_ins:
            del sys.modules[each]


def _images(folder, family, name):
    module = importlib.import_module(f"transformers.models.{family}.image_processing_pil_{family}")
    return getattr(module, f"{name}ImageProcessorPil").from_pretrained(folder)


def _processor(kind, **parts):
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(**parts)


def _tokenizer(folder, **named):
    return transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named or None)


def _mistral3(folder):
    settings = json.loads((folder / "processor_config.json").read_text())
    kind = _import("pixtral.processing_pixtral").PixtralProcessor
    return kind(_images(folder, "pixtral", "Pixtral"), _tokenizer(folder), **settings)


def _qwen(video_family, video_name, name, folder):
    theirs = getattr(_import(f"{video_family}.video_processing_{video_family}"), video_name)
    videos = type(video_name, (theirs, _OverPillow), {}).from_pretrained(folder)
    parts = {"image_processor": _images(folder, "qwen2_vl", "Qwen2VL"), "video_processor": videos}
    return _processor(getattr(transformers, name), tokenizer=_tokenizer(folder), **parts)


def _gemma3(folder):
    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    settings = json.loads((folder / "processor_config.json").read_text())
    return transformers.Gemma3Processor(_images(folder, "gemma3", "Gemma3"), _tokenizer(folder, **names), **settings)


def _gemma4(folder):
    names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    names |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    parts = {"feature_extractor": transformers.Gemma4AudioFeatureExtractor(), "video_processor": BaseVideoProcessor()}
    parts |= {"image_processor": _images(folder, "gemma4", "Gemma4"), "tokenizer": _tokenizer(folder, **names)}
    return _processor(Gemma4Processor, **parts)


_LIBRARY = {
    "mistral3": _mistral3,
    "qwen2": functools.partial(_qwen, "qwen2_vl", "Qwen2VLVideoProcessor", "Qwen2_5_VLProcessor"),
    "qwen3": functools.partial(_qwen, "qwen3_vl", "Qwen3VLVideoProcessor", "Qwen3VLProcessor"),
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
