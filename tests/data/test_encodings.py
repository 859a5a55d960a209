"""Unicode is read as it is. Anything else is read as `data.encoding` says, or not at all."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import BadRecord

POLISH = "Latarnik wypłynął o świcie na wyspę."
RUSSIAN = "Смотритель маяка приплыл на остров до восхода, но лампа не горела."


def lines(*answers):
    return "".join(json.dumps({"prompt": "q", "completion": one}, ensure_ascii=False) + "\n" for one in answers)


def answers(path):
    file = SourceFile(path.name, str(path), "json")
    return [json.loads(record.data)["completion"] for record in read_records([file])], file.warnings


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", RUSSIAN), ("shift_jis", "灯台の表示"), ("utf-16", POLISH), ("UTF8", POLISH), ("utf-8-sig", POLISH)],
)
def test_the_setting_decides(desk, name, encoding, text):
    """In Shift JIS, the second byte of 表 is ASCII's backslash."""
    desk.use_model()
    content = lines(text) if name == "a.jsonl" else f'prompt,completion\nq,"{text}"\n'
    assert desk.learned(desk.write(content.encode(encoding), name), encoding=encoding) == [[f"{text}</s>"]]


def test_a_utf8_file_among_those_of_a_code_page_is_never_garbled(desk):
    desk.use_model()
    for saved in ("cp1252", "utf-8-sig", "utf-16"):
        assert desk.learned(desk.write(lines("café").encode(saved), "a.jsonl"), encoding="cp1252") == [["café</s>"]]
    assert "a.jsonl is valid UTF-8" in desk.refusal(desk.write(lines("café"), "a.jsonl"), encoding="cp1252")


def test_a_file_that_is_not_in_the_given_encoding_is_refused(desk):
    desk.use_model()
    path = desk.write(lines("café").encode("cp1252"), "a.jsonl")
    assert "a.jsonl:1: The text is not valid shift_jis" in desk.refusal(path, encoding="shift_jis")


def test_a_run_of_the_first_release_reads_cp1252_unless_its_file_began_in_utf8(tmp_path):
    def read(*encodings):
        (path := tmp_path / "a.jsonl").write_bytes(b"".join(lines("café").encode(name) for name in encodings))
        file = SourceFile(path.name, str(path), "json", began_in_format_1=True)
        return [record.data for record in read_records([file])]

    assert read("cp1252", "utf-8", "cp1252") == [lines("café").strip()] * 3
    first, second = read("utf-8", "cp1252")
    assert first == lines("café").strip() and isinstance(second, BadRecord)


def test_the_first_accent_may_come_late(desk):
    desk.use_model()
    content = lines(*["The lamp was dark."] * 5000, "Déjà vu, €2.")
    assert desk.learned(desk.write(content, "a.jsonl"))[-1] == ["Déjà vu, €2.</s>"]
    assert "a.jsonl:5001: The text is not valid utf-8" in desk.refusal(desk.write(content.encode("cp1252"), "a.jsonl"))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize(
    "text",
    [
        "Le gardien a déjà vérifié l'éclairage à côté du phare, où ça brûle.",
        "¿Dónde está el niño? ¡Aquí!",
        "Não há informação sobre a ação.",
        "ÉTÉ À MONTRÉAL",
        "José",
    ],
)
def test_utf16_needs_no_byte_order_mark(tmp_path, encoding, rows, text):
    content = "\n".join([text] * rows)
    (path := tmp_path / "a.txt").write_bytes(content.encode(encoding))
    (record,) = read_records([SourceFile(path.name, str(path), "text")])
    assert record.data == {"text": content}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(texts=st.lists(st.text(min_size=1) | st.sampled_from(["€2", "é", "🌊" * 20_000]), min_size=1, max_size=3))
def test_unicode_is_never_misread(tmp_path_factory, encoding, texts):
    (path := tmp_path_factory.getbasetemp() / "unicode.jsonl").write_bytes(lines(*texts).encode(encoding))
    assert answers(path) == (texts, [])
