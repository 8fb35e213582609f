import random

import pytest

from tandem.text_files import decode_text

# A free guess at the encoding reads each of these wrongly.
ODD = ["a€", "½ ± ¾ §§§ ¶", "+/v8-x", "ÀÉÎÕÜ ÀÉÎÕÜ", "{{ x }}▁<｜User｜>", "# coding: latin1\né", "| −0.01% |", ""]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_is_never_taken_for_anything_else(encoding):
    rng = random.Random(0)
    ranges = [(0x20, 0x7F), (0xA0, 0x250), (0x2000, 0x3100), (0x1F300, 0x1F600)]
    noise = ["".join(chr(rng.randrange(*rng.choice(ranges))) for _ in range(rng.randrange(1, 9))) for _ in range(300)]
    for text in ODD + noise:
        for or_western in (False, True):
            assert decode_text(text.encode(encoding), or_western=or_western) == text


def test_joined_files_and_their_line_ends():
    assert decode_text("a\r\nb\r".encode("utf-8-sig") + "c\n".encode("utf-8-sig")) == "a\nb\nc\n"


def test_a_nul_is_named():
    with pytest.raises(ValueError, match="NUL"):
        decode_text(b"first-key\0\n")


def test_windows_1252_is_read_only_where_it_is_asked_for(caplog):
    data = "It’s a “café”".encode("cp1252")
    assert decode_text(data, or_western=True) == "It’s a “café”"
    assert "is read as Windows-1252" in caplog.text
    with pytest.raises(ValueError, match="is not UTF-8"):
        decode_text(data)


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r"])
def test_what_could_only_be_guessed_is_refused(encoding):
    with pytest.raises(ValueError, match="is not UTF-8"):
        decode_text("Привет, как дела?".encode(encoding), or_western=True)


def test_bytes_that_are_no_text_are_refused():
    with pytest.raises(ValueError, match="holds NUL characters"):
        decode_text(b"PK\x03\x04\x14\x00\x00\x00")
