import json
from pathlib import Path

import pytest

from tests.data.support import Desk, answered, ulysft

RECORDS = [answered([2] * 3, [3]), answered([2] * 14, [3, 4]), {"oops": 1}, answered([2] * 40, [3])]


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def test_the_report_has_lengths_the_supervised_share_and_every_drop(desk):
    path = desk.write(RECORDS)
    argv = desk.argv(path, seq_len=20, overlong="drop", bad_records="skip")
    found = json.loads(ulysft("prepare", "--json", *argv).out)
    train = found["train"]
    assert (train["examples"], train["rows"], train["tokens"], train["supervised_tokens"]) == (2, 1, 20, 3)
    assert [(one["up_to"], one["examples"]) for one in train["histogram"]] == [(4, 1), (8, 0), (16, 1)]
    drops = [(f"{path}:3", "no known shape"), (f"{path}:4", "too long")]
    assert [(drop["source"], drop["reason"]) for drop in found["drops"]] == drops
    out = ulysft("prepare", *argv).out
    left_out = [f"{path}:3: left out (unrecognized format)", f"{path}:4: left out (too long)"]
    assert "3 supervised (15.0%)" in out and all(line in out for line in left_out)
    assert "Left out: " in out and "lists each one" not in out


def test_a_run_finds_the_prepared_token_cache(desk):
    path = desk.write(RECORDS[:2])
    (store,) = json.loads(ulysft("prepare", "--json", *desk.argv(path)).out)["stores"]
    made = (Path(store) / "meta.json").stat().st_mtime_ns
    assert (desk.corpus(path).training.folder / "meta.json").stat().st_mtime_ns == made


def test_a_failure_leaves_no_token_cache(desk):
    assert ulysft("prepare", *desk.argv(RECORDS)).status == 2
    assert not [path for path in (desk.folder / "cache").iterdir() if path.is_dir()]


def test_a_stream_has_nothing_to_prepare(desk):
    status, _, err = ulysft("prepare", *desk.argv(RECORDS, streaming=True, seq_len=8))
    assert status == 2 and "uses no token cache" in err
