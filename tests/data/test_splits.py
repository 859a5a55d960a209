"""A file that is named for a test split is not trained on, unless the user asks for it."""

import os

import pytest

from tests.data.support import ulysft
from ulysft.data.sources.find import find_files
from ulysft.data.sources.records import EVAL


def lay_out(desk, names):
    for name in names.split(","):
        desk.write("x", f"test/{name}")  # the name of the folder that the user gives says nothing
    return f"{desk.folder}/test"


def found(desk, source, key="train", **settings):
    """The names of the files that are used on that side."""
    files = find_files(desk.config(source, **settings), None, key)
    used = (file for file in files if key == "eval" or file.split != EVAL)
    return {os.path.relpath(file.url, desk.folder / "test") for file in used}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_test_file_beside_others_is_evaluated_with_one_warning(desk, streaming):
    desk.use_model()
    for name in ("extra", "test", "train"):
        desk.write(f'{{"prompt": "{name}", "completion": " ok"}}\n', f"splits/{name}.jsonl")
    argv = desk.argv(folder := f"{desk.folder}/splits", streaming=streaming, seq_len=30)
    _, out, err = ulysft("inspect", *argv, "--json")
    assert ["test.jsonl" in line for line in out.splitlines() if '"split": "eval"' in line] == [True]
    assert len(out.splitlines()) == 3 and err.count("warning") == 1 and "test.jsonl. They are evaluated" in err
    assert "add its path to data.train" in err
    _, out, err = ulysft("inspect", *argv, f"data.train=[{folder},{folder}/test.jsonl]", "--json")
    assert len(out.splitlines()) == 3 and '"eval"' not in out and "warning" not in err


@pytest.mark.parametrize("pattern", ["", "/*", "/**/*.*"])
@pytest.mark.parametrize(
    ("trained", "held"),
    [
        ("train.jsonl,extra.jsonl", "test.jsonl,Validation.csv,held_out.jsonl"),
        ("part-0.jsonl", "data_test.jsonl.gz,dev-00001-of-00002-0123456789abcdef.parquet,myTestSet_v2.json,val2.tsv"),
        ("a/part-0.jsonl,b.jsonl", "test/part-0.jsonl,split=valid/0.jsonl,a/test_data.jsonl"),
        ("train/train-0.parquet", "test/train-0.parquet"),
        ("latest.jsonl,unit_test_traces.jsonl,contest.jsonl,devices.jsonl,interval.jsonl", "test.jsonl"),
        ("qa_train_long.jsonl,extra.jsonl", "qa_test_long.jsonl"),
        ("blood test results.txt,blood_test.txt,test document.txt,train times.txt,testing.md,dev/a.rst", "test.txt"),
        ("wiki.train.txt,notes.txt", "wiki.valid.txt,test/1.txt"),
    ],
)
def test_which_names_are_held_out(desk, capsys, pattern, trained, held):
    source = lay_out(desk, f"{trained},{held}") + pattern
    assert found(desk, source) == set(trained.split(","))
    said = capsys.readouterr().err
    assert said.count("not trained on") == 1 and all(name in said for name in held.split(","))


def test_what_matches_only_test_files_is_trained_on(desk, capsys):
    folder = lay_out(desk, "train.jsonl,test-0.jsonl,test-1.jsonl,dev/0.jsonl")
    assert found(desk, f"{folder}/test-0.jsonl") == {"test-0.jsonl"}
    assert found(desk, f"{folder}/test*") == {"test-0.jsonl", "test-1.jsonl"}
    assert found(desk, f"{folder}/dev") == {"dev/0.jsonl"}
    assert len(find_files(desk.config([folder, f"{folder}/test*", f"{folder}/dev"]), None, "train")) == 4
    assert not capsys.readouterr().err


def test_a_test_file_that_other_evaluation_data_replaces_is_mentioned(desk, capsys):
    files = find_files(desk.config(lay_out(desk, "a.jsonl,test.jsonl"), eval_fraction=0.1), None, "train")
    assert len(files) == 1 and "test.jsonl. They are not trained on" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["", "/*.jsonl"])
@pytest.mark.parametrize(
    ("evaluated", "left", "same_source"),
    [
        ("test.jsonl,dev.jsonl", "train.jsonl,extra.jsonl", False),
        ("test.jsonl", "part-0.jsonl", True),
        ("questions.jsonl", "train.jsonl", False),
        ("sums_test.jsonl,questions.jsonl", "", False),
        ("train-0.jsonl,train-1.jsonl", "", False),
    ],
)
def test_training_files_are_not_evaluated(desk, capsys, pattern, evaluated, left, same_source):
    source = lay_out(desk, f"{evaluated},{left}".strip(",")) + pattern
    assert found(desk, source if same_source else "other.jsonl", "eval", eval=source) == set(evaluated.split(","))
    said = capsys.readouterr().err
    assert said.count("not evaluated") == bool(left) and all(name in said for name in left.split(","))


def test_a_training_file_is_evaluated_if_it_is_listed(desk, capsys):
    folder = lay_out(desk, "train.jsonl,test.jsonl")
    assert found(desk, folder, "eval", eval=[folder, f"{folder}/train.jsonl"]) == {"train.jsonl", "test.jsonl"}
    assert not capsys.readouterr().err
