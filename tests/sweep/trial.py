"""Tries one model type, in a process of its own."""

import copy
import logging
import multiprocessing
import random
import re
import tempfile
import threading
import traceback
import warnings
from contextlib import suppress
from typing import NamedTuple

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from engine_service.main import run
from engine_service.models.loading import family_of
from engine_service.models.registry import FAMILIES
from engine_service.models.towers.base import TOWERS
from engine_service.resources import load_resources
from preprocess_service.prompts.preprocessor import Preprocessor
from tandem.checkpoint import find_checkpoint
from tandem.errors import StartupError, first_line
from tandem.settings.listen import ListenSettings
from tandem.settings.preprocess import PreprocessSettings
from tandem.tensors import encode_tensor
from tandem.v1 import inputs_pb2
from tandem.vocabulary import load_vocabulary
from tests.support.engines import Direct, engine_settings
from tests.support.services import channel
from tests.support.tiny import byte_level_tokenizer
from tests.sweep.shrinking import NO_TIMESTAMPS, ORDINARY_TOKENS, REACH, save_default_config, save_shrunk

BUILT_IN, GENERIC = "Equal: built in", "Equal: generic path"
TEXT_ALONE = ", without its towers"
REFUSED, NOT_TRIED, FAULT = "Refused: ", "Not tried", "FAULT"
_REFUSAL = " cannot be served: "
# An exception passed on, or blame for a checkpoint that transformers has just written.
_NO_REASON = re.compile(r"\bfails\b|its weights|config\.json")
_BUILT_IN_TYPES = {*TOWERS, *FAMILIES}
_SECONDS = 240
_NEW_TOKENS = 6
_LOGPROB_ERROR = 2e-3


class Verdict(NamedTuple):
    outcome: str
    # For whoever looks into it.
    detail: str = ""


def try_type(model_type):
    forks = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    ours, theirs = forks.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        process = forks.Process(target=_try_here, args=(model_type, folder, theirs.send))
        process.start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(_SECONDS) else Verdict(FAULT, "it hangs")
        except EOFError:
            return Verdict(FAULT, "its process died")
        finally:
            process.kill()
            process.join()


def _try_here(model_type, folder, report):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    try:
        report(_start(model_type, folder, report))
    except StartupError as error:
        report(Verdict(FAULT, str(error)) if model_type in _BUILT_IN_TYPES else _refusal(str(error)))
    except BaseException:
        report(Verdict(FAULT, traceback.format_exc()))


def _start(model_type, folder, report):
    """Returns only if there is nothing to try. Otherwise the engine serves until its process is killed."""
    byte_level_tokenizer().save_pretrained(folder)
    settings = engine_settings(eager=True, threads=1, cache_tokens=2048, step_tokens=19)
    try:
        save_default_config(model_type, folder)
    except Exception as error:
        return Verdict(NOT_TRIED, first_line(error.__cause__ or error))
    if _is_ruled_out(folder):
        with suppress(StartupError):
            _load_preprocessor(folder)
        load_resources(folder, settings)
        return Verdict(FAULT, "the engine loads what its configuration rules out")
    try:
        kind = save_shrunk(model_type, folder)
        model = kind.from_pretrained(folder, attn_implementation="eager", experts_implementation="eager")
    except Exception as error:
        return Verdict(NOT_TRIED, first_line(error.__cause__ or error))

    def compare(address):
        try:
            with channel(address) as connection:
                report(_compare(Direct(connection, address, None), model))
        except Exception:
            report(Verdict(FAULT, traceback.format_exc()))

    _load_preprocessor(folder)
    run(folder, ListenSettings(port=0), settings, lambda at: threading.Thread(target=compare, args=[at]).start())
    return Verdict(FAULT, "the engine stops")


def _is_ruled_out(folder):
    """Such a type needs no tiny model."""
    try:
        family_of(find_checkpoint(folder, weights=False))
    except StartupError as error:
        return _REFUSAL in str(error)
    return False


def _load_preprocessor(folder):
    checkpoint = find_checkpoint(folder, weights=False)
    tokenizer = checkpoint.load_tokenizer()
    Preprocessor(checkpoint, tokenizer, load_vocabulary(checkpoint, tokenizer), PreprocessSettings())


def _refusal(message):
    """Reasons are grouped without their particulars, which come in brackets."""
    _, is_refusal, reason = message.partition(_REFUSAL)
    if not is_refusal or "\n" in message or _NO_REASON.search(reason):
        return Verdict(FAULT, message)
    reason, _, particulars = reason.partition(" (")
    return Verdict(REFUSED + reason, particulars.removesuffix(")"))


def _compare(engine, model):
    """A short prompt, and a long one alone and with beams, all in one batch and in chunks."""
    info, rng = engine.info(), random.Random(0)
    short, long = (_prompt(model, rng.choices(range(3, ORDINARY_TOKENS), k=length)) for length in (3, 2 * REACH))
    length = {"max_new_tokens": _NEW_TOKENS, "min_new_tokens": _NEW_TOKENS}
    cases = [(*short, length), (*long, length), (*long, length | {"num_beams": 2})]
    results = engine.all([(ours, options | {"logprobs": 0}) for ours, _, options in cases])
    for (_, inputs, options), result in zip(cases, results, strict=True):
        if isinstance(result, Exception):
            return Verdict(FAULT, f"a request fails: {result}")
        # transformers' own cache is at fault in a few models.
        differences, failures = [], []
        for use_cache in (True, False):
            try:
                differences.append(_difference(result, model, inputs, options | {"use_cache": use_cache}))
            except Exception as error:
                failures.append(first_line(error))
            if None in differences:
                break
        else:
            return Verdict(FAULT, differences[0]) if differences else Verdict(NOT_TRIED, f"generate(): {failures[0]}")
    outcome = BUILT_IN if info.deterministic else GENERIC
    has_towers = any(hasattr(model.config, name) for name in ("text_config", "vision_config", "audio_config"))
    return Verdict(outcome + TEXT_ALONE * (has_towers and model.config.model_type not in _BUILT_IN_TYPES))


def _prompt(model, ids):
    """As the engine takes it, and as generate() does. A speech model gets the result of its encoder."""
    if model.config.model_type != "whisper":
        return ids, {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
    rows = torch.randn(1, len(ids), model.config.d_model)
    prefix = [model.generation_config.decoder_start_token_id, NO_TIMESTAMPS]
    pair = {"encoder_outputs": encode_tensor(rows[0].numpy()), "decoder_prompt_token_ids": prefix}
    theirs = {"encoder_outputs": BaseModelOutput(rows), "decoder_input_ids": torch.tensor([prefix])}
    return inputs_pb2.ProcessorInputs(encoder_decoder=pair), theirs


def _difference(result, model, inputs, options):
    # Whisper's own generate() wants audio, and calls the common one on each window of it.
    kind = transformers.GenerationMixin if model.config.model_type == "whisper" else type(model)
    expected = kind.generate(
        model, **copy.deepcopy(inputs), **options, return_dict_in_generate=True, output_logits=True
    )
    tokens = expected.sequences[0, -_NEW_TOKENS:].tolist()
    if result.token_ids != tokens:
        return f"its tokens are {result.token_ids}, and those of generate() {tokens}, with {options}"
    if "num_beams" not in options:
        logprobs = torch.cat(expected.logits).log_softmax(-1)[range(_NEW_TOKENS), tokens]
        error = (logprobs - torch.tensor([entry.logprob for entry in result.logprobs])).abs().max()
        if not error <= _LOGPROB_ERROR:
            return f"its logprobs are {error:.2g} off those of generate()"
    return None
