"""What drafts gain, and what they cost where they do not help. Times include the prompt."""

from typing import Any

from benchmarks.features.common import LARGER_MODEL, MODEL, PARAGRAPHS, alternate, served
from benchmarks.ratios import Ratio
from tandem_client import Client

_LOOKUP = {"prompt_lookup_num_tokens": 10}


def _copying(paragraph: str) -> str:
    return f"Text: {paragraph}\n\nThe same text again, word for word: {' '.join(paragraph.split()[:4])}"


def _speedup(client: Client, prompts: list[str], draft: dict[str, Any], **options: Any) -> Ratio:
    outputs = set()

    def run(**extra: Any) -> None:
        results = client.generate_batch(
            prompts, max_new_tokens=64, eos_token_id=[], use_cache=False, **options, **extra
        )
        outputs.add(tuple(tuple(result.token_ids) for result in results))

    plain, drafted = alternate(run, lambda: run(**draft))
    if len(outputs) != 1:
        raise RuntimeError("drafts changed the output")
    return Ratio.of(plain, drafted)


def measure() -> dict[str, Ratio]:
    with served() as client:
        figures = {
            "Prompt lookup, copying a paragraph (times plain)": _speedup(client, [_copying(PARAGRAPHS[0])], _LOOKUP),
            "Prompt lookup, continuing a story (times plain)": _speedup(client, [PARAGRAPHS[7]], _LOOKUP),
            "Prompt lookup, sampling a story (times plain)": _speedup(
                client, [PARAGRAPHS[7]], _LOOKUP, do_sample=True, seed=0
            ),
            "Prompt lookup, 16 requests that continue prose (times plain)": _speedup(client, PARAGRAPHS[:16], _LOOKUP),
        }
    with served(LARGER_MODEL, assistant_model=MODEL) as client:
        for task, prompt in (("copying a paragraph", _copying(PARAGRAPHS[0])), ("continuing a story", PARAGRAPHS[7])):
            figures[f"135M drafting for 360M, {task} (times plain)"] = _speedup(
                client, [prompt], {"use_assistant": True}
            )
    return figures
