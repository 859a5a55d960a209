"""Unicode is read as it is. Anything else is read with a warning, or as `data.encoding` says, or not at all."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.support import ulysft
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import Columns

POLISH = "Latarnik wypłynął o świcie na wyspę."
RUSSIAN = "Смотритель маяка приплыл на остров до восхода, но лампа не горела."


def lines(*answers):
    return "".join(json.dumps({"prompt": "q", "completion": one}, ensure_ascii=False) + "\n" for one in answers)


def answers(path):
    file = SourceFile(path.name, str(path), "json")
    return [json.loads(record.data)["completion"] for record in read_records([file], Columns({}))], file.warnings


@pytest.mark.parametrize("streaming", [False, True])
def test_a_guess_is_shown_with_the_setting_on_every_run(desk, streaming):
    desk.use_model()
    argv = desk.argv(desk.write(lines(POLISH).encode("cp1250"), "a.jsonl"), streaming=streaming, seq_len=99)
    for _ in range(2):  # the second finds the store of the first
        said = ulysft("inspect", *argv).err
        assert said.count("a.jsonl is not Unicode") == 1 and "'wyp³yn¹³'" in said and "set data.encoding" in said
    _, out, err = ulysft("inspect", *argv, "data.encoding=cp1250")
    assert POLISH in out and "not Unicode" not in err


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


@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig", "cp1252"])
def test_a_utf8_file_among_those_of_a_code_page_is_pointed_out(desk, saved):
    desk.use_model()
    said = ulysft("inspect", *desk.argv(desk.write(lines("café").encode(saved), "a.jsonl"), encoding="cp1252")).err
    assert ("a.jsonl looks like UTF-8" in said) == (saved != "cp1252")


def test_what_is_plainly_another_code_page_is_refused(desk):
    desk.use_model()
    said = desk.refusal(desk.write(lines("yes", RUSSIAN).encode("cp1251"), "a.jsonl"))
    assert "a.jsonl:2: The text is not utf-8 or cp1252" in said and "data.encoding" in said


def test_a_file_that_is_not_in_the_given_encoding_is_refused(desk):
    desk.use_model()
    assert "a.jsonl:1: The text is not utf-8" in desk.refusal(
        desk.write(lines("café").encode("cp1252"), "a.jsonl"), encoding="utf-8"
    )


@pytest.mark.parametrize(("encoding", "warns"), [("cp1252", True), ("utf-8", False)])
def test_the_first_accent_may_come_late(tmp_path, encoding, warns):
    texts = ["The lamp was dark."] * 5000 + ["Déjà vu, €2."]
    (path := tmp_path / "a.jsonl").write_bytes(lines(*texts).encode(encoding))
    found, warnings = answers(path)
    assert found == texts and bool(warnings) == warns


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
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
def test_short_or_repetitive_western_text_needs_no_setting(tmp_path, encoding, rows, text):
    content = "\n".join([text] * rows)
    (path := tmp_path / "a.txt").write_bytes(content.encode(encoding))
    (record,) = read_records([SourceFile(path.name, str(path), "text")], Columns({}))
    assert record.data == {"text": content}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(texts=st.lists(st.text(min_size=1) | st.sampled_from(["€2", "é", "🌊" * 20_000]), min_size=1, max_size=3))
def test_unicode_is_never_misread(tmp_path_factory, encoding, texts):
    (path := tmp_path_factory.getbasetemp() / "unicode.jsonl").write_bytes(lines(*texts).encode(encoding))
    assert answers(path) == (texts, [])


def test_a_polish_table_shows_its_words_as_read_and_is_right_with_the_setting(desk):
    desk.use_model()
    path = desk.write(b"prompt,completion\nGdzie?,\xa3\xf3d\x9f\n", "polish.csv")
    said = ulysft("inspect", *desk.argv(path)).err
    assert "'£ódŸ'" in said and "set data.encoding (to cp1250" in said
    assert desk.learned(path, encoding="cp1250") == [["Łódź</s>"]]
