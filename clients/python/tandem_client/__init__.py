"""The Python client of Tandem."""

from tandem_client.async_client import AsyncClient, AsyncStream
from tandem_client.client import Client, Stream
from tandem_client.embeddings import Embeddings, RankedDocument, Ranking
from tandem_client.errors import TandemError
from tandem_client.launching import LaunchedClient, LaunchError, launch
from tandem_client.media import Audio, Image, Media, Video
from tandem_client.options import Options, Plugin, PromptOptions
from tandem_client.prompts import Chat, EmbedsPrompt, EncoderDecoderPrompt, TextPrompt, TokensPrompt
from tandem_client.results import (
    DecodingMode,
    FinishReason,
    Logprob,
    ModelInfo,
    Output,
    Result,
    Segment,
    Timings,
    ToolCall,
    Usage,
    Word,
)

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Audio",
    "Chat",
    "Client",
    "DecodingMode",
    "Embeddings",
    "EmbedsPrompt",
    "EncoderDecoderPrompt",
    "FinishReason",
    "Image",
    "LaunchError",
    "LaunchedClient",
    "Logprob",
    "Media",
    "ModelInfo",
    "Options",
    "Output",
    "Plugin",
    "PromptOptions",
    "RankedDocument",
    "Ranking",
    "Result",
    "Segment",
    "Stream",
    "TandemError",
    "TextPrompt",
    "Timings",
    "TokensPrompt",
    "ToolCall",
    "Usage",
    "Video",
    "Word",
    "launch",
]
