"""The public interface for plugins: all that a processor, a criterion or a strategy needs to import."""

from engine_service.cache.sequence import Sequence
from engine_service.options.options import Options
from engine_service.output.stream import FinishReason, Logprobs, Output
from engine_service.plugins.registry import ArgumentError, Plugins
from engine_service.request.branch import Branch
from engine_service.request.forward import Forward, Logits, OutOfCapacity, Steps
from engine_service.request.request import LogitsProcessor, Request, StoppingCriterion
from engine_service.request.work import Candidate, Choice, Choose, Extend, Likeliest, Rank, Strategy
from engine_service.strategies.assisted import assisted
from engine_service.strategies.beam import Beams, BeamStream, Hypothesis, beam_search
from engine_service.strategies.sample import sample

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
