"""Real signals, to real processes. tests/cluster/test_slurm_jobs.py has the time limit as SLURM reports it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest

from ulysft.distributed.stop_requests import StopRequests


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("SLURM") or name in ("RANK", "WORLD_SIZE")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))  # as in a container, where there is no squeue


@pytest.mark.parametrize(
    ("number", "reason"), [(signal.SIGUSR1, "SIGUSR1"), (signal.SIGTERM, "SIGTERM"), (signal.SIGINT, "Ctrl-C")]
)
def test_a_signal_is_noted_even_if_it_comes_twice_and_the_handler_is_put_back(number, reason):
    before = signal.getsignal(number)
    with StopRequests() as stop:
        assert stop.reason(1e9) is None
        signal.raise_signal(number)
        signal.raise_signal(number)
        assert stop.reason(0) == reason
    assert signal.getsignal(number) == before


def test_the_first_cause_is_kept():
    with StopRequests() as stop:
        signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGTERM)
        assert stop.reason(0) == "SIGUSR1"


def test_a_thread_that_cannot_take_signals_can_still_train():
    reasons = []

    def train():
        with StopRequests() as stop:
            reasons.append(stop.reason(0))

    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert reasons == [None]


def test_a_forked_worker_can_still_be_terminated():
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    with StopRequests() as stop:
        worker = context.Process(target=lambda: (ready.set(), time.sleep(60)))
        worker.start()
        ready.wait(30)
        worker.terminate()
        worker.join(30)
        assert worker.exitcode == -signal.SIGTERM
        assert stop.reason(0) is None


def test_a_second_ctrl_c_ends_a_rank_that_is_stuck_in_native_code():
    program = (
        "import ctypes, os\n"
        "from ulysft.distributed.stop_requests import StopRequests\n"
        "with StopRequests():\n"
        "    print(flush=True)\n"
        "    ctypes.CDLL(None).read(os.pipe()[0], ctypes.create_string_buffer(1), 1)\n"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as rank:
        try:
            rank.stdout.readline()
            rank.send_signal(signal.SIGINT)
            with pytest.raises(subprocess.TimeoutExpired):
                rank.wait(3)
            rank.send_signal(signal.SIGINT)
            assert rank.wait(30) == 130
        finally:
            rank.kill()


def test_without_squeue_the_deadline_comes_from_the_environment(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 3600))
    stop = StopRequests()
    assert stop.reason(1800) is None
    assert stop.reason(3601) == "SLURM's time limit is near"


@pytest.mark.parametrize("end", ["", "soon", "1000"])
def test_an_unknown_or_past_deadline_stops_nothing(monkeypatch, end):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", end)
    assert StopRequests().reason(1e9) is None
