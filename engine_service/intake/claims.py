"""Whose share of the engine a request draws on."""

import grpc

from engine_service.scheduling.job import Claim
from tandem.errors import FieldError
from tandem.options.table import HIGHEST_PRIORITY
from tandem.security.keys import Caller
from tandem.security.terms import LEAST_WEIGHT, MOST_WEIGHT, NAME
from tandem.v1.engine_pb2 import EngineRequest

_LONGEST_ID = 128


def read_claim(message: EngineRequest, caller: Caller) -> Claim:
    """The range of `config.priority` is checked with the other options."""
    sender = message.sender if message.HasField("sender") else caller.as_sender()
    if message.HasField("sender") and caller.has_terms:
        problem = "is set, but a key with terms of its own cannot speak for other callers"
        raise FieldError("sender", problem, grpc.StatusCode.PERMISSION_DENIED)
    if not LEAST_WEIGHT <= sender.weight <= MOST_WEIGHT:
        raise FieldError("sender.weight", f"got {sender.weight}; must be from {LEAST_WEIGHT} to {MOST_WEIGHT}")
    if len(sender.id) > _LONGEST_ID:
        raise FieldError("sender.id", f"got {len(sender.id)} characters; at most {_LONGEST_ID} are allowed")
    if sender.name and not NAME.fullmatch(sender.name):
        raise FieldError("sender.name", "must be at most 64 letters, digits and _.@-")
    if abs(sender.max_priority) > HIGHEST_PRIORITY:
        problem = f"got {sender.max_priority}; must be from {-HIGHEST_PRIORITY} to {HIGHEST_PRIORITY}"
        raise FieldError("sender.max_priority", problem)
    priority = message.config.priority if message.config.HasField("priority") else min(0, sender.max_priority)
    if sender.max_priority < priority <= HIGHEST_PRIORITY:
        problem = f"got {priority}; this API key may ask for at most {sender.max_priority}"
        raise FieldError("config.priority", problem, grpc.StatusCode.PERMISSION_DENIED)
    return Claim(sender.id, sender.name, sender.weight, priority)
