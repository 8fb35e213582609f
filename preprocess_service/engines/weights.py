"""Keeps a preprocessor's engines to one set of weights, so that an answer does not depend on which engine gave it."""

import logging
from itertools import takewhile

from preprocess_service.engines.link import EngineLink

logger = logging.getLogger(__name__)


class WeightsCheck:
    def __init__(self) -> None:
        # Why each address is refused.
        self.refusals: dict[str, str] = {}
        self._digest = ""

    def agreeing(self, listed: list[EngineLink]) -> list[EngineLink]:
        """The engines that have the weights in force, or that do not name theirs."""
        self._choose(listed)
        agreeing, refusals = [], {}
        for link in listed:
            if link.info.weights_digest in ("", self._digest):
                agreeing.append(link)
            elif self._digest:
                refusals[link.address] = (
                    f"The engine at {link.address} serves {link.info.model} with other weights: "
                    f"its weights_digest is {link.info.weights_digest}, and the other engines' is {self._digest}"
                )
        for _, refusal in refusals.items() - self.refusals.items():
            logger.warning("%s", refusal)
        self.refusals = refusals
        return agreeing

    def _choose(self, listed: list[EngineLink]) -> None:
        # An engine that is only down still counts, or a crash would hand its callers to another model.
        if self._digest and any(link.info.weights_digest == self._digest for link in listed):
            return
        # The order of the list decides, not which engine is the quickest to answer.
        for link in takewhile(lambda link: link.tried.is_set(), listed):
            if link.info.weights_digest:
                if self._digest:
                    logger.warning("No engine has the earlier weights; now serving those at %s", link.address)
                self._digest = link.info.weights_digest
                return
