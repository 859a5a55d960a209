"""A rank that is frozen, gone or stuck ends the job, with one message. No launcher helps here."""

import os
import re
import signal
import time

import pytest
import torch.distributed as dist

from tests.support.ranks import Job, command
from ulysft.distributed import heartbeat, launcher
from ulysft.distributed.ranks import Ranks

pytestmark = pytest.mark.slow


def struck(argv, rank, place, number):
    """`rank` gets the signal, or with none hangs, as it comes back from `place`."""
    from ulysft.checkpoint import format as checkpoints
    from ulysft.distributed import ranks
    from ulysft.training import setup
    from ulysft.zero.engine import Engine

    owner, name = {
        "start": (ranks, "_claim_device"),
        "connecting": (dist, "init_process_group"),
        "update": (Engine, "update"),
        "kernels": (setup, "_choose_kernels"),
        "save": (checkpoints, "save_file"),
    }[place]
    work = getattr(owner, name)

    def striking(*arguments, **options):
        result = work(*arguments, **options)
        os.write(2, b"struck\n")
        os.kill(os.getpid(), number) if number else time.sleep(600)
        return result

    if os.environ["RANK"] == str(rank):
        setattr(owner, name, striking)
    heartbeat.SECONDS_AFTER_SIGTERM = 3.0
    command(argv)


def last_words(job, victim):
    """Far less than the ranks would wait by themselves: an hour, or the control group's 30 days."""
    for rank, process in enumerate(job.processes):
        process.join(60 if rank != victim else 0)
    job.processes[victim].kill()
    ended = job.wait(5)
    assert {status for rank, status in enumerate(ended.statuses) if rank != victim} == {1}, ended.stderr
    assert ended.stderr.count("error:") == 1 and "Traceback" not in ended.stderr, ended.stderr
    return ended.stderr.partition("error: ")[2]


@pytest.mark.parametrize(
    ("ranks", "victim", "place", "number", "limit", "message"),
    [
        (2, 1, "update", signal.SIGSTOP, "6s", "Rank 1 on .* did not respond within"),
        (3, 0, "save", signal.SIGSTOP, "6s", "Rank 0 on .* did not respond within"),
        (3, 2, "update", signal.SIGKILL, "1h00m", "Rank 2 on .* stopped responding"),
        (2, 1, "kernels", None, "6s", "Rank 1 on .* kept the other ranks waiting"),
        (3, 1, "start", signal.SIGKILL, "4s", "Rank 1 did not join the job at 127.0.0.1"),
        (2, 0, "start", signal.SIGKILL, "4s", "Rank 0 did not join"),
        (2, 1, "connecting", signal.SIGKILL, "4s", "Rank 1 "),
    ],
)
def test_the_job_ends_with_one_message(runs, tmp_path, ranks, victim, place, number, limit, message):
    job = Job(ranks, struck, [*runs.argv(tmp_path), f"train.timeout={limit}"], victim, place, number)
    assert re.match(f"{message}.*train.timeout={limit}", last_words(job, victim))


def test_sigterm_ends_the_wait_for_a_frozen_rank(runs, tmp_path):
    job = Job(2, struck, runs.argv(tmp_path), 1, "update", signal.SIGSTOP)
    job.wait_until(lambda: "struck" in job.said())
    time.sleep(1)  # until the first rank is inside a collective, where Python runs no handler
    job.processes[0].terminate()
    assert re.match("Rank 1 on .* the job was told to stop", last_words(job, 1))


def slow_to_save(argv):
    from ulysft.checkpoint import format as checkpoints

    work = checkpoints.save_file
    if os.environ["RANK"] == "1":
        checkpoints.save_file = lambda *arguments: [time.sleep(0.1) for _ in range(80)] and work(*arguments)
    command(argv)


def test_neither_a_long_save_nor_a_suspended_job_is_a_frozen_rank(runs, tmp_path):
    job = Job(2, slow_to_save, [*runs.argv(tmp_path), "train.timeout=6s", "train.max_steps=1"])
    job.wait_until(lambda: any(tmp_path.glob("checkpoints/.step-1.partial/rank-00000-*")))
    for number, seconds in ((signal.SIGSTOP, 6), (signal.SIGCONT, 0)):
        for process in job.processes:
            os.kill(process.pid, number)
        time.sleep(seconds)
    job.wait().expect(0)


def test_steps_that_are_shorter_than_a_beat_go_on_beyond_the_time_out():
    Job(2, gathering).wait(60).expect(0)


def gathering():
    with Ranks.start(3) as ranks:
        ends = time.monotonic() + 5
        while ranks.gather(time.monotonic() < ends)[0]:
            time.sleep(0.01)


def failing_alone():
    with Ranks.start(3600) as ranks:
        if ranks.launch.rank:
            raise RuntimeError("CUDA error: the launch timed out and was terminated")
        ranks.gather(None)


def test_a_ranks_own_time_out_is_not_blamed_on_another():
    said = Job(2, failing_alone).wait(60).expect(1).stderr
    assert "the launch timed out" in said and "Rank 1 on" in said and "Rank 0" not in said


def launching(script):
    os._exit(launcher.start_ranks(["sh", "-c", script], 2))


@pytest.mark.parametrize("status", [0, 1])
def test_our_launcher_does_not_wait_for_a_frozen_rank(status):
    Job(1, launching, f'test "$RANK" = 1 && kill -STOP $$; sleep 0.2; exit {status}').wait(30).expect(status)
