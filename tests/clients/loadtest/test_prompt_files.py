import json
import os
import threading
import tracemalloc

import pytest

from tandem_client.loadtest import read_prompts
from tandem_client.records import read_records

PROMPTS = ["Café, please; now", 'Say "hi"']
TURNS = [[{"from": "gpt", "value": "x"}, {"from": "Human ", "value": text}] for text in PROMPTS]
FILES = {
    "a.txt": "\n\n".join(PROMPTS) + "\n",
    "a.jsonl": "\n\n".join(json.dumps({"prompt": text}, ensure_ascii=False) for text in PROMPTS),
    "sharegpt.json": json.dumps([{"conversations": turns} for turns in [*TURNS, []]], indent=1),
    "commas.csv": 'id,prompt\n1,"Café, please; now"\n,\n2,"Say ""hi"""\n',
    "excel.csv": 'sep=;\nMy prompts;\n\nId; Prompt \n1;"Café, please; now"\n2;"Say ""hi"""\n',
    "one-column.csv": "prompt\n" + "\n".join(PROMPTS),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name, encoding):
    for newline in ("\n", "\r\n", "\r"):
        (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
        assert read_prompts(tmp_path / name) == PROMPTS


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r"])
def test_another_encoding_is_asked_for(tmp_path, encoding):
    (file := tmp_path / "a.txt").write_text("Привет, как дела?", encoding)
    with pytest.raises(ValueError, match="--encoding"):
        read_prompts(file)
    assert read_prompts(file, encoding) == ["Привет, как дела?"]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", " \n", "no prompts"),
        ("a.jsonl", '{"prompt": "a"}\n{"text": "b"}', "record 2"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt"', "line 2"),
        ("a.json", '[{"conversations": [{"from": "me", "value": "a"}]}]', "'me'"),
        ("a.csv", "id,text\n1,a", 'named "prompt"'),
        ("a.csv", "id,prompt\n1,a,b", "line 2 has more cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "never closed"),
        ("a.xlsx", "PK\x03\x04", "export it"),
    ],
)
def test_a_faulty_file_gets_its_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=cause):
        read_prompts(tmp_path / name)


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_a_block_at_a_time(tmp_path, indent):
    """Records of every length put the ends of blocks inside strings, escapes, numbers and words."""
    values = [{"prompt": "é\\" * (n % 97) + "x", "n": -1.5e-7, "ok": False} for n in range(9000)]
    values[5000]["prompt"] = "long " * 60_000
    (file := tmp_path / "a.json").write_text(json.dumps(values, indent=indent))
    tracemalloc.start()
    try:
        for number, (record, value) in enumerate(zip(read_records(file), values, strict=True)):
            assert (record.value, record.item, record.line) == (value, number + 1, 2 + 5 * number if indent else 1)
        assert tracemalloc.get_traced_memory()[1] < file.stat().st_size * 0.75
    finally:
        tracemalloc.stop()


def test_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=[FILES["a.jsonl"]], daemon=True).start()
    assert read_prompts(pipe) == PROMPTS


def test_a_damaged_line_does_not_change_how_the_others_are_read(tmp_path):
    (file := tmp_path / "a.jsonl").write_bytes(b'[INFO] a log\n"\xc3\xa9"\n"\xc3\n')
    assert [record.problem is None and record.value for record in read_records(file)] == [False, "é", False]


def test_a_nul_spoils_only_its_row(tmp_path):
    (file := tmp_path / "a.csv").write_bytes("prompt\né\0\nb\n".encode())
    assert [record.problem is None for record in read_records(file)] == [False, True]
