"""The ways in which models write their thoughts and their tool calls."""

from enum import StrEnum


class ToolCallFormat(StrEnum):
    AUTO = "auto"
    HERMES = "hermes"
    QWEN_XML = "qwen-xml"
    LLAMA3 = "llama3"
    MISTRAL = "mistral"
    MISTRAL_LIST = "mistral-list"
    GEMMA = "gemma"
    FUNCTION_GEMMA = "function-gemma"
    HARMONY = "harmony"
    LFM2 = "lfm2"


class ReasoningFormat(StrEnum):
    AUTO = "auto"
    THINK = "think"
    MISTRAL = "mistral"
    GEMMA = "gemma"
    HARMONY = "harmony"
    NONE = "none"
