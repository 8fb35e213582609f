"""tandem generate, chat and info."""

import json
import os
import pty
import subprocess

import pytest

from tandem.v1.config_pb2 import GenerationConfig
from tests.preprocess_service.media_files import audio_file, picture, tones, video_file
from tests.support import services
from tests.tandem_cli.running import assert_one_line_failure, tandem

SMALL = ["--option", 'mm_processor_kwargs={"size": {"longest_edge": 64}}']


def test_generate_takes_flags_and_variables(front, engine):
    flags = ["--no-do-sample", "--stop", "a b", "--stop", "c", "--option", "eos_token_id=[]", "--option", "regex=[1]"]
    done = tandem("generate", "the fox", *flags, env={"TANDEM_TARGET": front, "TANDEM_MAX_NEW_TOKENS": "9"})
    assert (done.returncode, done.stdout, done.stderr) == (0, "ok\n", "")
    received = engine.next().request
    assert received.inputs.prompt == "the fox"
    assert received.config == GenerationConfig(
        max_new_tokens=9,
        do_sample=False,
        stop_strings={"values": ["a b", "c"]},
        eos_token_id={},
        constraint={"regex": "[1]"},
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_generate_reads_standard_input_and_prints_json(front, engine, encoding):
    done = tandem("generate", "-", "--target", front, "--json", "--system", "hi", stdin="é\r\nb\r\n".encode(encoding))
    assert json.loads(done.stdout)["outputs"][0]["token_ids"] == [5, 6]
    assert engine.next().request.inputs.prompt == "<s>system: hi\nuser: é\nb\nassistant:"


def test_a_models_text_is_neither_markup_nor_escape_codes(front, engine):
    text = "[bold]a[/x] \x1b]0;title\x07"
    engine.script = lambda submission: submission.finish({"text_bytes": text.encode()})
    assert tandem("generate", "a", "--target", front).stdout == text + "\n"
    screen, terminal = pty.openpty()
    subprocess.run([*services.TANDEM, "generate", "a", "--target", front], stdout=terminal, check=True)
    assert os.read(screen, 999).decode().strip() == r"[bold]a[/x] \x1b]0;title\x07"
    os.close(screen)
    os.close(terminal)


def test_generate_with_media(vision, speech, tmp_path):
    image, video, audio = tmp_path / "a.png", tmp_path / "a.mp4", tmp_path / "a.wav"
    picture().save(image)
    video.write_bytes(video_file(2, 1))
    audio.write_bytes(audio_file(tones(1, 8000), 8000))
    for prompt, order, opening in (("Same?", [1, 3], "<|im_start|>User:"), ("<video><image>", [3, 1], "You are")):
        done = tandem("generate", prompt, "--image", image, "--video", video, "--target", vision, *SMALL)
        assert done.stdout == "ok\n", done.stderr
        inputs = vision.engine.next().request.inputs
        assert [item.modality for item in inputs.decoder_only.multi_modal_data] == order
        assert inputs.prompt.startswith(opening)
    segment = {"start_seconds": 0, "end_seconds": 1.5, "text": " Hello"}
    speech.engine.script = lambda submission: submission.finish({"text_bytes": b" Hello", "segments": [segment]})
    done = tandem("generate", "--audio", audio, "--target", speech, "--option", "return_timestamps=true")
    assert done.stdout == "[0.00 - 1.50] Hello\n"
    assert len(speech.engine.next().request.inputs.encoder_decoder.encoder_multi_modal_data) == 1


def test_chat_remembers_until_the_context_is_full(front, engine):
    done = tandem("chat", "--target", front, "--system", "hi", stdin=b"one\r\n\ntwo\n" + b"x" * 160)
    assert done.stdout == "ok\n" * 3
    _, second, third = (engine.next().request.inputs for _ in range(3))
    assert second.prompt == "<s>system: hi\nuser: one\nassistant: ok\nuser: two\nassistant:"
    assert third.prompt == f"<s>system: hi\nuser: {'x' * 160}\nassistant:"


def test_info(front):
    assert ["runtime", "device=none"] in [
        line.split() for line in tandem("info", "--target", front).stdout.splitlines()
    ]
    assert json.loads(tandem("info", "--target", front, "--json").stdout)["context_length"] == 256


def test_failures_are_one_line(front):
    nowhere = f"127.0.0.1:{services.free_port()}"
    assert_one_line_failure(tandem("info", "--target", nowhere), nowhere, "tandem serve")
    generate = ["generate", "--target", front]
    assert_one_line_failure(tandem(*generate, "é" * 999), "prompt.text", "at most 255")
    assert_one_line_failure(tandem(*generate, "a", "--option", "top_q=1"), "top_q is not an option")
    assert_one_line_failure(tandem(*generate, "a", "--image", "missing.png"), "missing.png")
    assert_one_line_failure(tandem(*generate, "-", stdin="café noir".encode("cp1252")), "not UTF-8")
