"""A plugin that makes a random model follow a script which is in its prompt, so that a script can span turns."""

import re

from tests.support import plugins


def _recite(request):
    """Writes the prompt's last «line». A tool's result can thus dictate what comes after it."""
    pieces = request.host.vocabulary.pieces
    prompt = b"".join(pieces[token] for token in request.prompt_ids).decode()
    return plugins._dictate(request, re.findall("«(.*?)»", prompt, re.DOTALL)[-1])


def register(registry):
    registry.add_logits_processor("recite", _recite)
