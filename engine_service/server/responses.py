"""Writes the engine's reports and its description as messages."""

from typing import Any

from engine_service.cache.pool import BLOCK_TOKENS
from engine_service.decoding.output import Logprobs
from engine_service.engine import Engine
from engine_service.server.config import write_config
from engine_service.task import Report, Summary
from tandem.v1 import generation_pb2, inputs_pb2
from tandem.v1 import outputs_pb2 as pb


def add_report(response: pb.GenerateResponse, report: Report, pieces: list[bytes]) -> None:
    """Adds to what the response holds already, so that a slow reader gets several steps in one message."""
    outputs = response.outputs
    known = {output.index: output for output in outputs} if len(outputs) else None
    for delta in report.deltas:
        output = known.get(delta.index) if known else None
        if output is None:
            output = outputs.add(index=delta.index, token_ids=delta.tokens, text_bytes=delta.text)
        else:
            output.token_ids.extend(delta.tokens)
            output.text_bytes += delta.text
        if delta.logprobs:
            _add_logprobs(output.logprobs, delta.logprobs, pieces)
        if delta.finish_reason is not None:
            output.finish_reason = getattr(pb, f"FINISH_REASON_{delta.finish_reason.name}")
            if delta.score is not None:
                output.score = delta.score
        if delta.language:
            output.language = delta.language
        for segment in delta.segments:
            output.segments.add(**segment._asdict())
    if report.prompt_logprobs:
        _add_logprobs(response.prompt_logprobs, report.prompt_logprobs, pieces)
    if report.summary is not None:
        _add_summary(response, report.summary)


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
    response.mode = getattr(pb, f"DECODING_MODE_{summary.options.mode.name}")
    response.config.CopyFrom(write_config(summary.options))


def describe(engine: Engine) -> generation_pb2.GetModelInfoResponse:
    assembly, scheduler = engine.assembly, engine.scheduler
    checkpoint, model = assembly.main.checkpoint, assembly.main.model
    modalities = [inputs_pb2.MODALITY_IMAGE, inputs_pb2.MODALITY_VIDEO] if model.images else []
    return generation_pb2.GetModelInfoResponse(
        model=checkpoint.name,
        revision=checkpoint.revision,
        fingerprint=assembly.host.vocabulary.fingerprint,
        is_encoder_decoder=model.encoder is not None,
        context_length=checkpoint.context_length,
        vocab_size=assembly.host.vocab_size,
        hidden_size=model.decoder.width,
        modalities=[inputs_pb2.MODALITY_AUDIO] if model.audio else modalities,
        defaults=write_config(assembly.defaults),
        runtime=assembly.runtime,
        plugins=assembly.plugins.names,
        deterministic=assembly.deterministic,
        bos_token_id=assembly.bos_token_id,
        load=generation_pb2.EngineLoad(
            running_requests=len(scheduler.running),
            waiting_requests=len(scheduler.waiting),
            cache_blocks=sum(each.pool.capacity for each in assembly.models),
            held_blocks=sum(each.pool.held for each in assembly.models),
            block_tokens=BLOCK_TOKENS,
            cache_bytes=sum(each.storage.resident_bytes for each in assembly.models),
            steps=engine.steps,
            preemptions=scheduler.preemptions,
            restored_blocks=sum(each.storage.restored_blocks for each in assembly.models),
        ),
    )
