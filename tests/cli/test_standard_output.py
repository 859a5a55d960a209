"""JSON and job scripts are read by programs, so what the user's own code prints must stay out of them."""

import json
import os
import time

import pytest

from tests.data.support import EOS, Desk, answered, ulysft
from ulysft.data.cache import parallel

TRANSFORM_THAT_PRINTS = """
print("while importing")

def keep(record):
    print("while transforming")
    return record
"""
TASK_THAT_PRINTS = """
from ulysft.tasks.sft import Sft

print("while importing the task")

class Loud(Sft):
    pass
"""


@pytest.fixture
def settings(tmp_path):
    desk = Desk(tmp_path)
    desk.use_model()
    (tmp_path / "prepare.py").write_text(TRANSFORM_THAT_PRINTS)
    return desk.argv([answered([2, 3], [EOS])], transform=f"{tmp_path}/prepare.py:keep")


@pytest.mark.parametrize("command", ["inspect", "prepare", "steps"])
def test_json_is_alone_on_standard_output(settings, command):
    status, out, err = ulysft(command, "--json", *settings)
    assert status == 0 and isinstance(json.loads(out), dict)
    assert "while transforming" in err


def test_a_job_script_is_alone_on_standard_output(settings, tmp_path):
    (tmp_path / "loud_task.py").write_text(TASK_THAT_PRINTS)
    status, out, err = ulysft("slurm", "--no-check", *settings, f"task={tmp_path}/loud_task.py:Loud")
    assert status == 0 and out.startswith("#!")
    assert "while importing the task" in err


def print_in_a_worker(parent):
    if os.getpid() != parent:
        print("from a worker", flush=True)
    return os.getpid()


@pytest.mark.slow
def test_worker_processes_print_to_standard_error(monkeypatch, capfd):
    monkeypatch.setattr(parallel, "PROCESSES_AFTER_SECONDS", 0)
    monkeypatch.setattr(parallel, "usable_cores", lambda: {0, 1})
    batches = (time.sleep(0.02) or os.getpid() for _ in range(5000))
    assert any(pid != parent for parent, pid in parallel.map_in_order(print_in_a_worker, batches, lambda batch: 1))
    out, err = capfd.readouterr()
    assert out == "" and "from a worker" in err
