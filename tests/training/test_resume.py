"""A resumed run is the same run."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.ranks import Job, command, metrics, signal_in_step, ulysft
from tests.support.runs import STEPS
from tests.support.system import small_disk
from tests.support.tiny import tiny_model, write_jsonl
from tests.support.trained import commands
from ulysft import Callback, Trainer, load_config
from ulysft.checkpoint.format import Checkpoint, list_checkpoints
from ulysft.distributed.stop_requests import EXIT_STOPPED
from ulysft.runtime import checksummed_json


def test_interrupted_twice_with_dropout(runs, tmp_path):
    argv = runs.argv(tmp_path, "dropout")
    assert (
        "after step 3 (SIGUSR1)" in Job(2, signal_in_step, argv, 3, signal.SIGUSR1).wait().expect(EXIT_STOPPED).stderr
    )
    assert "after step 5 (Ctrl-C)" in Job(2, signal_in_step, argv, 2, signal.SIGINT).wait().expect(EXIT_STOPPED).stderr
    said = ulysft(2, *argv).expect(0).stderr
    assert "step 6/8" in said and "step 5/8" not in said
    runs.assert_same(tmp_path, "dropout")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks", "settings"),
    [
        ("full", 1, ["ds_config=zero2"]),
        ("full", 4, ["train.sequence_parallel=2"]),
        ("lora", 1, ["ds_config=zero3_no_offload"]),
        ("lora", 4, []),
    ],
)
def test_resuming_on_other_ranks(runs, tmp_path, kind, ranks, settings):
    out = runs.cut_back(tmp_path / "run", 2, kind)
    said = ulysft(ranks, *runs.argv(out, kind), *settings).expect(0).stderr
    assert "different layout: 1 data parallel x 2 sequence parallel" in said
    assert ("plus 1 empty row" in said) == (kind == "full" and ranks == 4)
    runs.assert_same(out, kind, 1e-4)


@pytest.mark.slow
def test_damaged_checkpoints_are_skipped_and_each_step_is_logged_once(runs, tmp_path):
    out = runs.cut_back(tmp_path / "run", 6)
    next((out / "checkpoints/step-6").glob("rank-00001-*")).unlink()
    flipped = next((out / "checkpoints/step-4").glob("rank-00000-*"))
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"\1\2\3\4")
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "lo')
    said = ulysft(2, *runs.argv(out), "train.keep_checkpoints=2").expect(0).stderr
    assert said.count("is damaged") == 2 and "Resuming from" in said and "step 3/8" in said
    runs.assert_same(out)
    assert [path.name for path in list_checkpoints(out / "checkpoints")] == ["step-8", "step-6"]
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("loss")] == list(range(1, STEPS + 1))


@pytest.mark.slow
def test_another_run_is_refused_with_the_difference(runs, tmp_path):
    out, other = runs.cut_back(tmp_path / "run", 4), write_jsonl(tmp_path / "data.jsonl", runs.records[1:])
    before = (out / "metrics.jsonl").read_text()
    model = tiny_model(tmp_path / "model", tie_word_embeddings=True, initializer_range=0.1)
    changes = [f"data.train={other}", "train.lr=1e-3", "train.grad_accum=2", f"model.name={model}"]
    said = ulysft(2, *runs.argv(out), *changes).expect(2).stderr
    for change in (
        "examples was 13, and is now 12",
        "learning rate was 0.003",
        "per step was 3",
        "model's weights changed",
    ):
        assert said.count(change) == 1
    assert (out / "metrics.jsonl").read_text() == before


@pytest.mark.slow
def test_a_finished_run_is_left_alone(runs):
    out = runs.whole()

    def state():
        return {path: path.stat().st_mtime_ns for path in out.rglob("*") if path.is_file() and path.name != ".lock"}

    before = state()
    assert (
        "finished already"
        in ulysft(1, "train", "--config", out / "config.yaml", "train.sequence_parallel=1").expect(0).stderr
    )
    refused = [[*runs.argv(out), "train.seed=1"], [*runs.argv(out), "train.resume=never"]]
    said = Job(1, commands, refused, [2, 2]).wait().expect(0).stderr
    assert "is finished. The settings or the data have changed" in said and "would overwrite it" in said
    assert state() == before


@pytest.mark.slow
def test_a_checkpoint_by_its_path_and_one_from_a_later_release(runs, tmp_path):
    checkpoint = shutil.copytree(runs.whole() / "checkpoints/step-6", tmp_path / "step-6")
    ulysft(1, *runs.argv(tmp_path / "run"), f"train.resume={checkpoint}").expect(0)
    expected = [line["loss"] for line in metrics(runs.whole())[6:]]
    assert [line["loss"] for line in metrics(tmp_path / "run")] == pytest.approx(expected, rel=1e-4)

    shutil.rmtree(tmp_path / "run/final")
    assert (
        "run/checkpoints/step-8"
        in ulysft(1, *runs.argv(tmp_path / "run"), f"train.resume={checkpoint}").expect(0).stderr
    )

    manifest = checkpoint / "checkpoint.json"
    manifest.write_text(checksummed_json.dumps(checksummed_json.read(manifest, 2) | {"format": 99}))
    assert "Upgrade ulysft" in ulysft(1, "export", checkpoint, tmp_path / "out").expect(2).stderr


def killed_in(argv, rank, place, call):
    """`rank` dies as it returns from `place` for the `call`-th time."""
    from ulysft.checkpoint import format as checkpoints
    from ulysft.export import exporter
    from ulysft.zero import engine

    owner, name = {
        "step": (engine.Engine, "backward"),
        "save": (checkpoints, "save_file"),
        "export": (exporter, "save_file"),
    }[place]
    work, calls = getattr(owner, name), []

    def dying(*args, **options):
        calls.append(work(*args, **options))
        if len(calls) == call and os.environ["RANK"] == str(rank):
            os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, dying)
    command(argv)


@pytest.mark.slow
def test_kills_in_a_step_a_save_and_the_export(runs, tmp_path):
    """The other rank has no launcher to end it."""
    argv = runs.argv(tmp_path)
    for rank, place, call, newest in ((1, "step", 8, "step-2"), (1, "save", 2, "step-4"), (0, "export", 1, "step-8")):
        ended = Job(2, killed_in, argv, rank, place, call).wait(120)
        assert (ended.statuses[rank], ended.statuses[1 - rank]) == (-signal.SIGKILL, 1)
        assert list_checkpoints(tmp_path / "checkpoints")[0].name == newest and not (tmp_path / "final").exists()
    ulysft(2, *argv).expect(0)
    runs.assert_same(tmp_path)


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_usable(runs, tmp_path):
    whole, disk = runs.whole(), tmp_path / "disk"
    size = sum(file.stat().st_size for file in (whole / "checkpoints/step-2").rglob("*"))
    disk.mkdir()
    with small_disk(disk, size * 7 // 4):
        said = ulysft(2, *runs.argv(disk / "run")).expect(1).stderr
        assert said.count("No space left") == 1 and "Traceback" not in said
        assert os.listdir(disk / "run/checkpoints") == ["step-2"]
        Checkpoint.read(disk / "run/checkpoints/step-2").verify()
        subprocess.run(["mount", "-o", "remount,size=64m", disk], check=True)
        ulysft(2, *runs.argv(disk / "run")).expect(0)
        runs.assert_same(disk / "run")


def slow_third_step(argv):
    from ulysft.zero.engine import Engine

    update, taken = Engine.update, []

    def slow(self, lr):
        taken.append(lr)
        if len(taken) == 3:
            print("in the slow step", file=sys.stderr, flush=True)
            time.sleep(600)
        return update(self, lr)

    Engine.update = slow
    command(argv)


@pytest.mark.slow
def test_a_step_that_outlasts_the_grace_period_loses_only_itself(runs, tmp_path):
    job = Job(2, slow_third_step, runs.argv(tmp_path))
    job.wait_until(lambda: "in the slow step" in job.said())
    second = ulysft(1, *runs.argv(tmp_path))
    for process in job.processes:  # as a launcher does, with a shorter grace
        process.terminate()
    job.processes[0].join(1)
    for process in job.processes:
        process.kill()
    assert -signal.SIGKILL in job.wait().statuses
    assert "Another job is writing" in second.expect(2).stderr
    assert "step 3/8" in ulysft(2, *runs.argv(tmp_path)).expect(0).stderr
    runs.assert_same(tmp_path)


@pytest.mark.slow
def test_the_run_stops_itself_before_slurms_time_limit(runs, tmp_path):
    assert "time limit is near" in Job(2, near_the_limit, runs.argv(tmp_path)).wait().expect(EXIT_STOPPED).stderr
    assert [path.name for path in list_checkpoints(tmp_path / "checkpoints")] == ["step-1"]


def near_the_limit(argv):
    os.environ.update(SLURM_JOB_ID="1", SLURM_JOB_END_TIME=str(int(time.time()) + 5), SLURM_CONF=os.devnull)
    command(argv)


@pytest.mark.slow
def test_lora_checkpoints_hold_no_frozen_weights(runs):
    files = (runs.whole("lora") / "checkpoints/step-2").glob("*.safetensors")
    names = [name for file in files for name in load_file(file)]
    assert names and all(".lora_" in name for name in names)


class SteppedClock(Callback):
    """A clock on which some steps take half an hour, and which steps those are differs between the ranks."""

    def __init__(self, long_steps):
        self.long_steps, self.trainer = long_steps, None

    def on_train_begin(self, trainer):
        self.trainer = trainer

    def __call__(self):
        return 1800 * sum(step <= self.trainer.step for step in self.long_steps) if self.trainer else 0


def with_long_steps(settings, long_steps):
    clock = SteppedClock(long_steps[int(os.environ["RANK"])])
    Trainer(load_config(None, settings), [clock], clock=clock).train()


@pytest.mark.slow
def test_saves_by_time_follow_the_clock_of_rank_0_and_count_from_the_last_save(runs, tmp_path):
    settings = [*runs.argv(tmp_path)[1:], "train.save_every=50m"]
    Job(2, with_long_steps, settings, [{1, 2, 4, 5, 7}, {2, 3}]).wait().expect(0)
    assert [path.name for path in list_checkpoints(tmp_path / "checkpoints")] == ["step-8", "step-5", "step-2"]
    runs.assert_same(tmp_path)
