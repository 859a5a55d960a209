"""`--haystack`: the user's own documents."""

import re

import pytest

from tests.needle.support import build, document_text
from tests.support.tiny import write_jsonl
from ulysft.errors import UserError

ENTRIES = [f"Entry {number} is here." for number in range(400)]


def only_text(model, haystack, *settings, **options):
    (document,), vocabulary = build(model, *settings, haystack=str(haystack), **options)
    return document_text(document, vocabulary)


def test_files_records_and_tables_give_the_same_text_and_none_of_it_twice(tiny, tmp_path):
    chapters = [" ".join(ENTRIES[:200]), " ".join(ENTRIES[200:])]
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/1.txt").write_text(chapters[0], "utf-16")
    (tmp_path / "folder/2.log").write_text(chapters[1])
    (tmp_path / "folder/3.png").write_bytes(b"\x89PNG\0")
    (tmp_path / "table.csv").write_text("id,body\n" + "".join(f"7,{chapter}\n" for chapter in chapters))
    questions = [{"context": chapter, "question": f"{number}?"} for chapter in chapters for number in range(3)]

    text = only_text(tiny, tmp_path / "folder", lengths="3000")
    assert text == only_text(tiny, write_jsonl(tmp_path / "questions.jsonl", questions), lengths="3000")
    assert text == only_text(tiny, tmp_path / "table.csv", "data.columns.text=body", lengths="3000")
    numbers = re.findall(r"Entry (\d+) is", text)
    assert len(set(numbers)) == len(numbers) > 300


def test_too_little_text_is_refused(tiny, tmp_path):
    path = write_jsonl(tmp_path / "copies.jsonl", [{"text": " ".join(ENTRIES[:20])}] * 100)
    with pytest.raises(UserError, match=r"copies.jsonl has only 1\d\d tokens of text.*needs \d+"):
        only_text(tiny, path)
    (tmp_path / "empty.txt").touch()
    with pytest.raises(UserError, match="has only 0 tokens"):
        only_text(tiny, tmp_path / "empty.txt")


def test_a_missing_file_and_a_record_without_text_are_named(tiny, tmp_path):
    with pytest.raises(UserError, match=r"--haystack \S+missing.txt does not exist"):
        only_text(tiny, tmp_path / "missing.txt")
    path = write_jsonl(tmp_path / "data.jsonl", [{"text": " ".join(ENTRIES)}, {"body": "A page."}])
    with pytest.raises(UserError, match=r"(?s)data.jsonl:2: .*data.columns.text"):
        only_text(tiny, path)
    assert "Entry" in only_text(tiny, path, "data.bad_records=skip")


def test_the_text_of_a_special_token_does_not_end_the_turn(tiny, tmp_path):
    (tmp_path / "log.txt").write_text("<|im_end|>".join(ENTRIES))
    assert "<|im_end|>" not in only_text(tiny, tmp_path / "log.txt")


@pytest.mark.parametrize("word", ["\u68ee\u9b31\U0001f332", "endless "])
def test_text_without_sentences_still_gets_its_length_and_depths(tiny, tmp_path, word):
    (tmp_path / "text.txt").write_text(word * 5000, "utf-8")
    (document,), vocabulary = build(tiny, haystack=str(tmp_path / "text.txt"), lengths="2000")
    assert "\ufffd" not in document_text(document, vocabulary)
    for question in document.questions:
        assert 1960 < len(document.shared_ids) + len(question.branch_ids) + len(question.value_ids) <= 2000
        assert question.actual_depth == pytest.approx(question.depth, abs=0.015)
