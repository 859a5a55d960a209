"""`ulysft report` as a command: what it writes, what it refuses, and what it leaves alone."""

import subprocess
import sys

import pytest

from tests.report.folders import evaluation_line, exit_status, report, result, set_results, step_line, write_run
from ulysft.runtime import locks


@pytest.fixture
def run(tmp_path):
    lines = [step_line(1), evaluation_line(1, set_results(1.0))]
    results = [result(1, loss=1.0, expected="confidential", predicted="confidential")]
    return write_run(tmp_path / "runs" / "first", lines, results=results)


def test_an_earlier_report_is_refreshed(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert exit_status(run) == 0 and "1 of 10" in (tmp_path / "report.html").read_text()
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "loss": 1}\n')
    assert exit_status(run) == 0 and "<dd>2 of 10</dd>" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html><p>My page about `ulysft report`", b"\xff\xfe"])
def test_no_other_file_is_overwritten(run, tmp_path, capfd, content):
    (tmp_path / "mine.html").write_bytes(content)
    (tmp_path / "link.html").symlink_to("mine.html")
    for name in ("mine.html", "link.html"):
        assert exit_status(run, "--output", tmp_path / name) == 2
        assert "is not a report" in capfd.readouterr().err
    assert (tmp_path / "mine.html").read_bytes() == content


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/frist"], "Did you mean runs/first?"),
        (["runs"], "pass runs/*/"),
        (["runs/first/eval"], "Pass the run's own folder, runs/first."),
        (["runs/first/metrics.jsonl"], "Pass the run's own folder, runs/first."),
        (["runs/first", "--output", "runs"], "runs is a folder"),
        (["runs/first", "--examples", "-1"], "--examples is -1"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_fix(run, tmp_path, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert exit_status(*arguments) == 2
    assert message in capfd.readouterr().err and not (tmp_path / "report.html").exists()


def test_a_locked_run_is_read_and_left_unchanged(run, tmp_path):
    def state():
        return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in [run, *run.rglob("*")]}

    with locks.locked(run / ".lock"):
        before = state()
        report(tmp_path / "new" / "page.html", run)
        assert state() == before


def test_the_text_of_the_examples_can_be_kept_off_the_page(run, tmp_path):
    assert "confidential" in report(tmp_path / "page.html", run).read_text()
    assert "confidential" not in report(tmp_path / "page.html", run, "--examples", "0").read_text()


@pytest.mark.parametrize("settings_file", ["config.resolved.yaml", "config.yaml"])
def test_no_secret_reaches_the_page(tmp_path, settings_file):
    settings = {
        "model": {"name": "https://SECRET@hub.example/model"},
        "data": {
            "train": "s3://key:SECRET@bucket/train.jsonl",
            "eval": [{"path": "https://files.example/eval.jsonl?signature=SECRET", "name": "long"}],
        },
        "sampling": {"server": "http://user:SECRET@server.example:8000"},
    }
    folder = write_run(tmp_path / "run", [step_line(1)], settings=settings)
    (folder / "config.resolved.yaml").rename(folder / settings_file)
    page = report(tmp_path / "page.html", folder).read_text()
    assert "SECRET" not in page and "s3://bucket/train.jsonl" in page and "files.example/eval.jsonl" in page


def test_neither_torch_nor_a_custom_task_is_imported(tmp_path):
    (tmp_path / "my_task.py").write_text("open('imported', 'w')")
    lines = [step_line(1), evaluation_line(1, set_results(1.0))]
    write_run(tmp_path / "run", lines, settings={"task": "my_task.py:MyTask", "data": {"transform": "my_task.py:f"}})
    command = [sys.executable, "-X", "importtime", "-m", "ulysft", "report", "run"]
    imports = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True, timeout=120).stderr
    modules = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "jinja2" in modules and not modules & {"torch", "transformers", "my_task"}
    assert not (tmp_path / "imported").exists() and "my_task.py:MyTask" in (tmp_path / "report.html").read_text()
