"""The public interface for plugins. The built-in decoding modes use nothing else."""

from engine_service.cache.sequence import Sequence
from engine_service.decoding.assisted import assisted
from engine_service.decoding.beam import Beams, BeamStream, Hypothesis, beam_search
from engine_service.decoding.branch import Branch
from engine_service.decoding.options import Options
from engine_service.decoding.output import FinishReason, Logprobs, Output
from engine_service.decoding.plugins import ArgumentError, Plugins
from engine_service.decoding.request import LogitsProcessor, Request, StoppingCriterion
from engine_service.decoding.sample import sample
from engine_service.decoding.work import (
    Candidate,
    Choice,
    Choose,
    Extend,
    Forward,
    Likeliest,
    Logits,
    OutOfCapacity,
    Rank,
    Steps,
    Strategy,
)

__all__ = [
    "ArgumentError",
    "BeamStream",
    "Beams",
    "Branch",
    "Candidate",
    "Choice",
    "Choose",
    "Extend",
    "FinishReason",
    "Forward",
    "Hypothesis",
    "Likeliest",
    "Logits",
    "LogitsProcessor",
    "Logprobs",
    "Options",
    "OutOfCapacity",
    "Output",
    "Plugins",
    "Rank",
    "Request",
    "Sequence",
    "Steps",
    "StoppingCriterion",
    "Strategy",
    "assisted",
    "beam_search",
    "sample",
]
