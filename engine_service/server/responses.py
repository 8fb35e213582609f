"""Writes the engine's reports and its description as messages."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.intake.config import write_options
from engine_service.intake.media import picture_modalities
from engine_service.loop.engine import Engine
from engine_service.loop.task import Report, Summary
from engine_service.output.stream import Delta, Logprobs
from tandem.chunks import ChunkMerger
from tandem.options.codec import write_config
from tandem.tensors import write_tensor
from tandem.v1 import generation_pb2, inputs_pb2
from tandem.v1 import outputs_pb2 as pb

_ENTRY_BYTES = 20


def add_reports(response: pb.GenerateResponse, reports: list[Report], pieces: list[bytes]) -> None:
    """Merges them, so that a slow reader gets several steps in one message."""
    if len(reports) > 1:
        reports = list(_join_plain(reports))
    _write_report(response, reports[0], pieces)
    if len(reports) > 1:
        merger, later = ChunkMerger(response), pb.GenerateResponse()
        for report in reports[1:]:
            _write_report(later, report, pieces)
        merger.add(later)
        merger.finish()
    # After the merge, which would copy its tensors.
    if (summary := reports[-1].summary) is not None:
        _add_summary(response, summary)


def estimate_bytes(report: Report) -> int:
    """About what the report takes in a message."""
    entries = _count_entries(report.prompt_logprobs)
    for delta in report.deltas:
        entries += len(delta.tokens) + _count_entries(delta.logprobs)
    return _ENTRY_BYTES * entries


def _count_entries(logprobs: list[Logprobs]) -> int:
    return len(logprobs) * (1 + len(logprobs[0].top)) if logprobs else 0


def _join_plain(reports: list[Report]) -> Iterator[Report]:
    """Joining lists takes a fraction of the time of merging messages, and this thread holds up the loop's."""
    for index, run in groupby(reports, _output_if_plain):
        if index is None:
            yield from run
        else:
            deltas = [report.deltas[0] for report in run]
            tokens = [token for delta in deltas for token in delta.tokens]
            yield Report(None, [Delta(index, tokens, b"".join([delta.text for delta in deltas]))], [])


def _output_if_plain(report: Report) -> int | None:
    """The index of the one output to which the report adds tokens and text, if it says nothing else."""
    if len(report.deltas) != 1 or any(report[2:]):
        return None
    delta = report.deltas[0]
    return delta.index if delta == Delta(delta.index, delta.tokens, delta.text) else None


def _write_report(response: pb.GenerateResponse, report: Report, pieces: list[bytes]) -> None:
    for delta in report.deltas:
        # A fifth quicker than keywords.
        output = response.outputs.add()
        output.index, output.text_bytes = delta.index, delta.text
        output.token_ids.extend(delta.tokens)
        if delta.logprobs:
            _add_logprobs(output.logprobs, delta.logprobs, pieces)
        if delta.finish_reason is not None:
            output.finish_reason = getattr(pb, f"FINISH_REASON_{delta.finish_reason.name}")
            if delta.score is not None:
                output.score = delta.score
        if delta.language:
            output.language = delta.language
        for segment in delta.segments:
            output.segments.add(**segment._asdict() | {"words": [word._asdict() for word in segment.words]})
    if report.prompt_logprobs:
        _add_logprobs(response.prompt_logprobs, report.prompt_logprobs, pieces)


def _add_logprobs(target: Any, entries: list[Logprobs], pieces: list[bytes]) -> None:
    for token, logprob, top in entries:
        message = target.add(token=pb.TokenLogprob(id=token, logprob=logprob, piece=pieces[token]))
        for other, value in top:
            message.top.add(id=other, logprob=value, piece=pieces[other])


def _add_summary(response: pb.GenerateResponse, summary: Summary) -> None:
    response.usage.MergeFrom(pb.Usage(generated_tokens=summary.generated_tokens, **vars(summary.usage)))
    response.timings.queue_seconds = summary.queue_seconds
    response.timings.prefill_seconds = summary.prefill_seconds
    response.timings.decode_seconds = summary.decode_seconds
    for index, name, layer, values in summary.internals:
        owner: Any = response if index is None else _output_at(response, index)
        write_tensor(getattr(owner, name).add(layer=layer).values, values)
    if summary.pooled is not None:
        return write_tensor(response.pooled, summary.pooled)
    response.mode = getattr(pb, f"DECODING_MODE_{summary.options.mode.name}")
    write_options(vars(summary.options), response.config)


def _output_at(response: pb.GenerateResponse, index: int) -> pb.Output:
    return next((each for each in response.outputs if each.index == index), None) or response.outputs.add(index=index)


def describe(engine: Engine) -> generation_pb2.GetModelInfoResponse:
    resources = engine.resources
    checkpoint, model = resources.main.checkpoint, resources.main.model
    unserved = "; ".join(f"{kind}: {reason}" for kind, reason in model.unserved.items())
    return generation_pb2.GetModelInfoResponse(
        model=checkpoint.name,
        revision=checkpoint.revision,
        fingerprint=resources.host.vocabulary.fingerprint,
        is_encoder_decoder=model.encoder is not None,
        context_length=checkpoint.context_length,
        vocab_size=resources.host.vocab_size,
        hidden_size=model.decoder.hidden_size,
        modalities=[inputs_pb2.MODALITY_AUDIO] if model.audio else picture_modalities(model.images),
        defaults=write_config(vars(resources.defaults)),
        runtime=resources.runtime | ({"unserved_media": unserved} if unserved else {}),
        plugins=resources.plugins.names,
        deterministic=resources.deterministic,
        bos_token_id=resources.bos_token_id,
        load=read_load(engine),
        weights_digest=resources.weights_digest,
        task=("MODEL_TASK_RERANK" if model.pooler.reranks else "MODEL_TASK_EMBED") if model.pooler else None,
        embedding_size=model.pooler.width if model.pooler and not model.pooler.reranks else 0,
    )


def read_load(engine: Engine) -> generation_pb2.EngineLoad:
    resources, scheduler, folder = engine.resources, engine.scheduler, engine.resources.adapters.folder
    return generation_pb2.EngineLoad(
        running_requests=len(scheduler.running),
        waiting_requests=len(scheduler.waiting),
        cache_blocks=sum(each.cache_tokens for each in resources.models) // BLOCK_TOKENS,
        held_blocks=sum(each.held_tokens for each in resources.models) // BLOCK_TOKENS,
        block_tokens=BLOCK_TOKENS,
        cache_bytes=sum(each.storage.resident_bytes for each in resources.models),
        steps=engine.steps,
        preemptions=scheduler.preemptions,
        restored_blocks=sum(each.pool.restored for each in resources.models),
        adapter_bytes=folder.nbytes if folder else 0,
        adapter_loads=folder.loads if folder else 0,
    )
