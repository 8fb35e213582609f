import json

import pytest

from tandem_client.loadtest import read_prompts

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
