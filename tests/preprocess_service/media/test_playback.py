"""Recordings that a player plays through, though they are joined, damaged or have gaps."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

from tandem.tensors import decode_tensor
from tests.preprocess_service.helpers import preprocess, refused
from tests.preprocess_service.media_files import audio_file, tones

MP3, AAC, OPUS, TS = ("mp3", "libmp3lame"), ("adts", "aac"), ("ogg", "libopus"), ("mpegts", "aac")


def heard(speech, data):
    """The length, and for each hundredth of a second whether the higher of the two tones sounds."""
    (item,) = preprocess(speech, media=[{"data": data}]).encoder_decoder.encoder_multi_modal_data
    return item.seconds, decode_tensor(item.features["input_features"], "")[32:35].max(axis=0) > 0.9


def clip(kind, rate=48_000, channels=1, seconds=2):
    return audio_file(np.tile(tones(seconds, rate), (channels, 1)), rate, *kind)


def remuxed(kind, change):
    """Four seconds, of which `change` gets each packet with its time, and returns the packet to write."""
    file = io.BytesIO()
    with av.open(io.BytesIO(clip(kind, seconds=4))) as source, av.open(file, "w", format=kind[0]) as output:
        stream = output.add_stream_from_template(source.streams.audio[0])
        for packet in source.demux():
            if packet.size:
                changed = change(packet, packet.pts * packet.time_base)
                changed.stream = stream
                output.mux(changed)
    return file.getvalue()


def muted_for(seconds):
    def change(packet, time):
        if time >= 2:
            packet.pts = packet.dts = packet.pts + int(seconds / packet.time_base)
        return packet

    return change


def damaged(start, end):
    def change(packet, time):
        if not start <= time < end:
            return packet
        broken = av.Packet(b"\xff" * packet.size)
        for name in ("pts", "dts", "duration", "time_base"):
            setattr(broken, name, getattr(packet, name))
        return broken

    return change


@pytest.mark.parametrize("kind", [MP3, AAC, OPUS, TS], ids=lambda kind: kind[0])
@pytest.mark.parametrize(
    ("rate", "channels", "order"), [(48_000, 1, 1), (24_000, 1, -1), (48_000, 2, 1), (16_000, 2, 1), (16_000, 2, -1)]
)
def test_two_files_joined_end_to_end(speech, kind, rate, channels, order):
    seconds, sounds = heard(speech, b"".join([clip(kind), clip(kind, rate, channels)][::order]))
    assert seconds == pytest.approx(4, abs=0.25)
    assert sounds.sum() == pytest.approx(400, abs=15)


@pytest.mark.parametrize("kind", [("webm", "libopus"), ("ipod", "aac"), TS], ids=lambda kind: kind[0])
def test_a_gap_in_the_timestamps_is_silence(speech, kind):
    seconds, sounds = heard(speech, remuxed(kind, muted_for(5)))
    assert seconds == pytest.approx(9, abs=0.1)
    assert (sounds[10:190].all(), sounds[215:690].any(), sounds[715:890].all()) == (True, False, True)


def test_a_gap_counts_towards_the_limit(speech):
    with refused("prompt.media[0].data", "at most 80"):
        heard(speech, remuxed(("webm", "libopus"), muted_for(10**6)))


@pytest.mark.parametrize("kind", [("webm", "libopus"), ("ipod", "aac"), ("matroska", "libmp3lame")], ids=str)
def test_damaged_packets_keep_their_time(speech, kind):
    seconds, sounds = heard(speech, remuxed(kind, damaged(1, Fraction(3, 2))))
    assert seconds == pytest.approx(4, abs=0.1)
    assert (sounds[10:90].all(), sounds[115:140].any(), sounds[170:390].all()) == (True, False, True)
    with refused("prompt.media[0].data", "truncated"):
        heard(speech, remuxed(kind, damaged(Fraction(1, 2), 4)))


@pytest.mark.parametrize("kind", [MP3, AAC, OPUS, TS, ("flac", "flac")], ids=lambda kind: kind[0])
def test_damaged_bytes(speech, kind):
    data = bytearray(clip(kind, seconds=6))
    data[len(data) // 2 : len(data) // 2 + 300] = np.random.default_rng(0).bytes(300)
    seconds, sounds = heard(speech, bytes(data))
    assert seconds == pytest.approx(6, abs=0.25)
    assert sounds[450:570].all()


def test_a_bare_stream_that_is_cut_is_refused(speech):
    with refused("prompt.media[0].data", "truncated"):
        heard(speech, clip(AAC)[:5001])


@pytest.mark.parametrize(("share", "size"), [(1, 2000), (0.5, 200_000)], ids=["end", "middle"])
def test_a_broadcast_is_read_past_bytes_that_are_no_packets(speech, share, size):
    data = clip(TS, seconds=4)
    at = int(len(data) // 188 * share) * 188
    seconds, sounds = heard(speech, data[:at] + bytes(size) + data[at:])
    assert seconds == pytest.approx(4, abs=0.1)
    assert sounds[10:390].all()
