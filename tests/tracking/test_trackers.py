"""The real clients: W&B offline, and MLflow on a local store. Nothing leaves this machine."""

import json
import os
import signal
import socket
import sqlite3
import struct
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.ranks import Job, command, metrics, ulysft
from tests.support.runs import STEPS, Runs
from ulysft.runtime import locks
from ulysft.tracking import sender
from ulysft.training.callbacks.loggers import Logging

pytestmark = pytest.mark.slow

pytest.importorskip("wandb.proto.wandb_internal_pb2")
BOTH = "train.report_to=[wandb,mlflow]"


@pytest.fixture
def env(tmp_path):
    homes = {f"WANDB_{kind}_DIR": tmp_path / "home" for kind in ("CONFIG", "CACHE", "DATA")}
    return homes | {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_BASE_URL": "http://127.0.0.1:1",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
    }


def in_wandb(out):
    """The ids and the history of its offline runs. Their files are LevelDB logs of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    ids, lines = set(), []
    for path in sorted(out.glob("wandb/offline-run-*/*.wandb")):
        content, at, whole = path.read_bytes(), 7, b""
        while at + 7 <= len(content):
            if (left := -at % 2**15) in range(1, 7):
                at += left
                continue
            length, kind = struct.unpack_from("<HB", content, at + 4)
            whole, at = whole + content[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):
                record, whole = Record.FromString(whole), b""
                ids |= {record.run.run_id} - {""}
                if items := record.history.item:
                    lines.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    return ids, lines


def in_mlflow(folder, query):
    with closing(sqlite3.connect(folder / "mlflow.db")) as store:
        return store.execute(query).fetchall()


def assert_in_mlflow(folder, out):
    assert in_mlflow(folder, "select name, status from runs") == [("run", "FINISHED")]
    buckets = in_mlflow(folder, "select step, value from metrics where key = 'eval_by_length/loss/up_to_16'")
    assert sorted(buckets) == [(line["step"], line["eval_by_length"][0]["loss"]) for line in metrics(out, "eval_loss")]
    for key in ("loss", "eval_loss"):
        found = in_mlflow(folder, f"select step, value from metrics where key = '{key}' order by step")
        assert found == [(line["step"], line[key]) for line in metrics(out, key)] != []


def killed_after(argv, step):
    log = Logging._log

    def dying(self, record):
        log(self, record)
        if record["step"] == step:
            os.kill(os.getpid(), signal.SIGKILL)

    Logging._log = dying
    command(argv)


def test_a_killed_run_continues_the_same_tracked_run_with_each_step_once(tmp_path, env):
    runs, out = Runs(tmp_path), tmp_path / "run"
    given = [*runs.argv(out), BOTH, f"data.eval={runs.data}", "train.eval_every=3", "train.save_every=3"]
    given.append("train.eval_on_start=true")
    Job(1, killed_after, given, 5, env=env).wait().expect(-signal.SIGKILL)
    said = ulysft(1, *given, env=env).expect(0).stderr
    assert "step 4/8" in said and "warning" not in said.rpartition("=====\n")[2] and not (out / "tensorboard").exists()
    assert_in_mlflow(tmp_path, out)
    assert ("train.lr", "0.003") in in_mlflow(tmp_path, "select key, value from params")
    ids, lines = in_wandb(out)
    assert (
        ids == {sender.read_state(out, "wandb")["id"]}
        and len(lines) == STEPS + 4
        and "eval_by_position/loss/up_to_16" in lines[0]
    )
    for key in ("loss", "eval_loss"):
        assert [(x["step"], x[key]) for x in lines if key in x] == [(x["step"], x[key]) for x in metrics(out, key)]
    assert "Sending" not in ulysft(1, *given, env=env).expect(0).stderr


def test_a_tracker_that_is_down_stops_nothing_and_gets_the_run_later(tmp_path, env):
    runs, out = Runs(tmp_path), tmp_path / "run"
    given = [*runs.argv(out), BOTH, f"data.eval={runs.data}"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        down = {"MLFLOW_TRACKING_URI": address, "WANDB_BASE_URL": address, "WANDB_MODE": "online"}
        down |= {"WANDB_API_KEY": "0" * 40, "WANDB_INIT_TIMEOUT": 2}
        said = ulysft(1, *given, env=env | down).expect(0).stderr
    assert said.count("Some of this run's metrics were not sent") == 2 and "Traceback" not in said
    assert len(metrics(out)) == STEPS and (out / "final").exists()
    assert "finished already" in ulysft(1, *given, env=env).expect(0).stderr
    assert_in_mlflow(tmp_path, out)
    assert len(in_wandb(out)[1]) == STEPS + 1


def test_a_sender_that_hangs_ends_by_itself(tmp_path):
    """Here it waits for a lock, as it might for a server that accepts and never answers."""
    (lines := tmp_path / "metrics.jsonl").touch()
    program = "import sys; from ulysft.tracking import sender; sender.GRACE_SECONDS[False] = 0.1; "
    program += "sender.main(*sys.argv[1:])"
    with locks.locked(tmp_path / ".mlflow.lock"):
        command = [sys.executable, "-c", program, "mlflow", tmp_path, lines]
        ended = subprocess.run(command, input=b"", capture_output=True, start_new_session=True, timeout=120)
    assert b"did not answer in time" in ended.stderr and ended.returncode == -signal.SIGKILL
