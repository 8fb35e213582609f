"""Every system, its class of arithmetic, and what it cannot do."""

from contextlib import AbstractContextManager
from dataclasses import dataclass

from benchmarks.jobs import Runner
from benchmarks.peers import setup
from benchmarks.systems.peer import Launch, start_peer
from benchmarks.workloads import T5, WHISPER, Workload

TANDEM, TRANSFORMERS = "Tandem", "transformers"
LLAMA_CPP, OPENVINO, CTRANSLATE2 = "llama.cpp", "OpenVINO GenAI", "CTranslate2"
PRECISIONS = ("exact", "int8")
HAS_NONE, NOT_MEASURED = "has none", "not measured"

_SET_UP = {
    TRANSFORMERS: setup.transformers,
    LLAMA_CPP: setup.llama_cpp,
    OPENVINO: setup.openvino,
    CTRANSLATE2: setup.ctranslate2,
}


@dataclass(frozen=True)
class System:
    name: str
    product: str
    weights: str
    # The precision of Tandem that it is compared with.
    precision: str
    # For Tandem: the commit to run in place of the working tree.
    commit: str | None = None

    @property
    def label(self) -> str:
        return f"{self.product}, {self.weights}"

    def absence(self, workload: Workload) -> str | None:
        if (self.product == LLAMA_CPP and workload.beams > 1) or (self.product, workload.model) == (OPENVINO, T5):
            return HAS_NONE
        # It does have a pipeline for Whisper, but that takes a model exported by Optimum.
        return NOT_MEASURED if (self.product, workload.model) == (OPENVINO, WHISPER) else None

    def set_up(self, model: str) -> Launch:
        if self.product == TANDEM:
            return setup.tandem(model, self.precision, self.commit)
        return _SET_UP[self.product](model, self.weights)

    def start(self, model: str) -> AbstractContextManager[Runner]:
        return start_peer(self.set_up(model))


SYSTEMS = {
    system.name: system
    for system in (
        System("tandem-exact", TANDEM, "exact", "exact"),
        System("transformers", TRANSFORMERS, "float32", "exact"),
        System("llama.cpp-f16", LLAMA_CPP, "f16", "exact"),
        System("openvino-f16", OPENVINO, "f16", "exact"),
        System("ctranslate2-float32", CTRANSLATE2, "float32", "exact"),
        System("tandem-int8", TANDEM, "int8", "int8"),
        System("llama.cpp-q8_0", LLAMA_CPP, "q8_0", "int8"),
        System("openvino-q8_0", OPENVINO, "q8_0", "int8"),
        System("ctranslate2-int8", CTRANSLATE2, "int8", "int8"),
    )
}
