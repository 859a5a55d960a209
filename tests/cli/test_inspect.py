import json
import os
import re
import subprocess
import sys

import pytest

from tests.data.support import EOS, PROSE, Desk, answered, ulysft


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.mark.parametrize("streaming", [False, True])
def test_json_has_a_line_for_each_example_in_file_order(desk, streaming):
    records = [answered([2 + n] * (n + 1), [EOS]) for n in range(6)]
    path = desk.write([*records, {"oops": 1}])
    argv = desk.argv(path, streaming=streaming, seq_len=8, bad_records="skip")
    status, out, err = ulysft("inspect", "--json", *argv)
    expected = [{"source": f"{path}:{line}", **record} for line, record in enumerate(records, 1)]
    assert (status, [json.loads(line) for line in out.splitlines()]) == (0, expected)
    assert "1 record (unrecognized format)" in err
    assert ulysft("inspect", "--json", "--limit", 2, *argv).out.splitlines() == out.splitlines()[:2]


def test_held_out_examples_are_marked(desk):
    argv = desk.argv([answered([2], [3])], eval=desk.write([answered([4], [5])]))
    assert [json.loads(line).get("split") for line in ulysft("inspect", "--json", *argv).out.splitlines()] == [
        None,
        "eval",
    ]


@pytest.mark.parametrize("pieces", ["bytes", "sentencepiece"])
def test_text_shows_what_is_learned_and_obeys_no_escape_code(desk, pieces):
    desk.use_model(pieces)
    argv = desk.argv([{"text": f"\x1b[2J{PROSE * 12}### Answer: yes"}] * 5)
    status, out, _ = ulysft("inspect", *argv)
    assert status == 0 and out.count("### Answer:[[ yes</s>]]") == 3 and "\x1b" not in out
    assert " tokens not shown ... " in out and "Examples by length:" in out
    assert re.search(r"^Data: +5 examples", out, re.MULTILINE)
    assert PROSE * 12 in ulysft("inspect", "--full", *argv).out


def test_text_is_shown_under_a_locale_that_has_only_ascii(desk):
    desk.use_model("bytes")
    command = [sys.executable, "-m", "ulysft", "inspect", *map(str, desk.argv([{"text": "Zoë ### Answer: sí"}]))]
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(command, env=os.environ | ascii_locale, capture_output=True, check=True, timeout=120)
    assert "Zoë ### Answer:[[ sí</s>]]" in done.stdout.decode()


def test_a_bad_record_ends_with_one_message(desk):
    path = desk.write('{"input_ids": [2, 3]}\n{"input_ids": [2,\n')
    status, out, err = ulysft("inspect", "--json", *desk.argv(path))
    assert (status, out, err.count("\n")) == (2, "", 1) and err.startswith(f"error: {path}:2: ")
