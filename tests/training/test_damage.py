"""Nothing in a run's folder is believed unchecked, and nothing of the user's there is touched."""

import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import time

import pytest

from tests.support.ranks import Job, command, metrics, signal_in_step, ulysft
from tests.support.runs import flip, in_small_windows
from tests.support.system import small_disk
from tests.support.tiny import example, write_jsonl
from ulysft import UserError
from ulysft.checkpoint.export_record import read_export_record, verify_weights
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint
from ulysft.data.sources import versions
from ulysft.data.sources.files import SourceFile
from ulysft.runtime import checksummed_json, locks
from ulysft.zero import cpu_adam

pytestmark = pytest.mark.slow


def test_no_changed_bit_of_a_record_passes(tmp_path):
    values, path = {"format": 1, "step": 12, "run": {"lr": 1e-8, "name": "é"}}, tmp_path / "record.json"
    text = checksummed_json.dumps(values)
    for at in range(len(text)):
        for bit in range(8):
            path.write_text(text)
            flip(path, at, bit)
            try:
                found = checksummed_json.read(path, 1)
            except checksummed_json.Damaged:
                continue
            assert {key: found[key] for key in values} == values  # only white space, spelling or the checksum's name


def test_a_damaged_export_is_kept_and_made_again(runs, tmp_path):
    out = shutil.copytree(runs.whole(), tmp_path / "run")
    flip(out / "final/model.safetensors")
    before = {path.name: path.read_bytes() for path in (out / "final").iterdir()}
    said = ulysft(2, *runs.argv(out)).expect(0).stderr
    assert "finished already" not in said and said.count("The run is not finished") == 1
    runs.assert_same(out)
    assert {path.name: path.read_bytes() for path in (out / "final.earlier-1").iterdir()} == before


@pytest.mark.parametrize("fault", ["empty", "cut", "flipped"])
def test_damage_to_an_export_is_found(runs, tmp_path, fault):
    final = shutil.copytree(runs.whole() / "final", tmp_path / "final")
    verify_weights(final, read_export_record(final))
    if fault == "cut":
        os.truncate(final / "model.safetensors", 1000)
    elif fault == "flipped":
        flip(final / "model.safetensors")
    else:
        shutil.rmtree(final)
        final.mkdir()
    with pytest.raises(DamagedCheckpoint):
        verify_weights(final, read_export_record(final))


def as_released(path, *gone):
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in gone}
    path.write_text(json.dumps(kept | {"format": 1}))


def test_a_finished_run_without_checkpoints_and_as_the_release_left_it(runs, tmp_path):
    out = shutil.copytree(runs.whole(), tmp_path / "run", ignore=shutil.ignore_patterns("step-*"))
    record = (out / "run.json").read_bytes()
    os.truncate(out / "run.json", 100)
    assert "finished already" in ulysft(1, *runs.argv(out)).expect(0).stderr

    (out / "run.json").write_bytes(record)
    as_released(out / "run.json", checksummed_json.CHECKSUM_KEY, "commits", "streamed_files")
    as_released(out / "final/ulysft.json", checksummed_json.CHECKSUM_KEY, "files", "run", "last")
    assert "finished already" in ulysft(1, *runs.argv(out)).expect(0).stderr
    os.truncate(out / "final/model.safetensors", 5000)
    assert "truncated. No checkpoint is left" in ulysft(1, *runs.argv(out)).expect(2).stderr


def test_damaged_records_cost_no_whole_checkpoint(runs, tmp_path):
    out = runs.cut_back(tmp_path / "run", 6)
    flip(out / "checkpoints/step-6/checkpoint.json", b'"step": ')
    flip(out / "checkpoints/step-4/checkpoint.json", b'"format": ', 1)
    os.truncate(out / "run.json", 100)
    flip(out / "metrics.jsonl", b'"secon')
    said = ulysft(2, *runs.argv(out)).expect(0).stderr
    assert (
        said.count("checkpoint.json does not match its checksum") == 2 and "step 3/8" in said and "step 2/8" not in said
    )
    assert "run.json is damaged" in said and "metrics.jsonl has changed since the run wrote it" in said
    runs.assert_same(out)
    assert checksummed_json.read(out / "run.json", 2)["identity"]

    manifest = out / "checkpoints/step-2/checkpoint.json"
    as_released(manifest, checksummed_json.CHECKSUM_KEY, "metrics")
    assert Checkpoint.read(manifest.parent).step == 2
    flip(manifest, b'"step": ')
    with pytest.raises(DamagedCheckpoint):
        Checkpoint.read(manifest.parent)


def test_a_zeroed_cache_stops_the_run_and_is_rebuilt_at_the_restart(runs, tmp_path):
    out = runs.cut_back(tmp_path / "run", 4)
    cache = shutil.copytree(runs.folder / "cache", tmp_path / "cache")
    for tokens in cache.glob("*/tokens.bin"):
        tokens.write_bytes(bytes(tokens.stat().st_size))
    stopped = ulysft(2, *runs.argv(out), f"data.cache_dir={cache}").expect(1).stderr
    assert stopped.count("is damaged: tokens.bin") == 1 and "Run the same command again" in stopped
    said = ulysft(2, *runs.argv(out), f"data.cache_dir={cache}").expect(0).stderr
    assert said.count("is damaged: tokens.bin") == 1
    runs.assert_same(out)


def test_a_stream_that_was_edited_at_the_same_size_is_refused_and_a_copy_is_not(runs, tmp_path):
    data = tmp_path / "data.jsonl"
    write_jsonl(data, [example(20, 2, n) for n in range(9)])
    argv = [*runs.argv(tmp_path / "run"), f"data.train={data}", "data.streaming=true", "data.seq_len=32"]
    Job(2, in_small_windows, signal_in_step, argv, 2, signal.SIGUSR1).wait().expect(75)
    copy, times = shutil.copy(data, tmp_path / "copy.jsonl"), data.stat()
    for at in (data.read_bytes().rindex(b"]") - 1, data.read_bytes().index(b",") - 1):  # the last window, the first
        flip(data, at)
        os.utime(data, ns=(times.st_atime_ns, times.st_mtime_ns))
        said = Job(2, in_small_windows, command, argv).wait().expect(2).stderr
        assert said.count(f"{data} has changed since the run began") == 1

    def again():
        return Job(1, in_small_windows, command, [*argv, f"data.train={copy}"]).wait().expect(0).stderr

    assert "The stream ended after 3" in again() and "finished already" in again()
    as_released(tmp_path / "run/final/ulysft.json", checksummed_json.CHECKSUM_KEY, "files", "run", "last")
    assert "kept as" not in again() and "finished already" in again()


def test_streams_beyond_the_checksums_go_by_time_and_remote_ones_by_etag(monkeypatch, capsys):
    monkeypatch.setattr(versions, "CHECKSUM_BYTES", 0)

    def resume(old, new):
        old, new = (SourceFile("a.jsonl", url, "json", 9, stamp, etag=etag) for url, stamp, etag in (old, new))
        versions.require_unchanged(
            [new], versions.stream_file_versions([old]), versions.stream_file_versions([new]), "Cannot resume"
        )

    resume(("/a", "9:1700.25", ""), ("/a", "9:1700.0", ""))
    resume(("https://h/a?sig=1", "Monday", "x"), ("https://h/a?sig=2", "Tuesday", "x"))
    resume(("/a", "9:1700.25", ""), ("/b", "9:1700.0", ""))
    assert not capsys.readouterr().err
    resume(("s3://b/a", "", "x"), ("/b", "9:1800.0", ""))
    assert "only its size could be checked" in capsys.readouterr().err
    for path in ("/a", "/b"):
        with pytest.raises(UserError, match="touch -d @1700`"):
            resume(("/a", "9:1700.25", ""), (path, "9:1800.0", ""))
    with pytest.raises(UserError, match="has changed"):
        resume(("s3://b/a", "", "x"), ("s3://b/a", "", "y"))


def dying_before_its_first_save(argv):
    from ulysft.training.callbacks.schedules import SaveSchedule

    SaveSchedule.on_step_end = lambda self, trainer, metrics: trainer.step == 3 and os._exit(9)
    command(argv)


def test_the_users_files_in_eval_stay_where_and_as_they_are(runs, tmp_path):
    out = tmp_path / "run"
    mine = [out / "eval" / name for name in ("step-2.jsonl", "notes.md", "step-4.jsonl")]
    mine[0].parent.mkdir(parents=True)
    for path in mine:
        path.write_text("mine")
    argv = [*runs.argv(out), f"data.eval={runs.data}", "train.eval_every=1", "train.max_steps=4"]
    Job(1, dying_before_its_first_save, [*argv, "train.lr=1"]).wait().expect(9)
    assert (
        "not written by this run, so the evaluation results are in step-4-2.jsonl" in ulysft(1, *argv).expect(0).stderr
    )
    assert sorted(os.listdir(out / "earlier-1/eval")) == ["step-1.jsonl", "step-2-2.jsonl"]

    shutil.rmtree(out / "final")
    shutil.rmtree(out / "checkpoints/step-4")
    ulysft(1, *argv).expect(0)  # which evaluates two steps again
    ours = {"step-1.jsonl", "step-2-2.jsonl", "step-3.jsonl", "step-4-2.jsonl"}
    assert set(os.listdir(out / "eval")) == ours | {path.name for path in mine}
    assert [path.read_text() for path in mine] == ["mine"] * 3


def filling_the_disk(argv, disk):
    """After the third step's update. Pages that are begun still take some lines, so the run goes on a little."""
    from ulysft.zero.engine import Engine

    update, taken = Engine.update, []

    def filling(self, lr):
        taken.append(lr)
        if len(taken) == 3:
            subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler-{os.getpid()}", "bs=4k"], capture_output=True)
        return update(self, lr)

    Engine.update = filling
    command(argv)


def test_a_disk_that_fills_between_saves_gives_one_message(runs, tmp_path):
    with small_disk(tmp_path, "8m"):
        argv = [*runs.argv(tmp_path / "run"), "train.save_every=99", "train.max_steps=60", "train.epochs=60"]
        said = Job(2, filling_the_disk, argv, tmp_path).wait().expect(1).stderr
        assert said.count("No space left") == said.count("error:") == 1 and "Traceback" not in said
        assert " 2/60  loss" in said and "Saved" not in said


def without_flock(argv, stall=False):
    """Simulated: Lustre answers so unless it is mounted with -o flock."""
    from ulysft.zero.engine import Engine

    def missing(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def stalling(self, lr):
        os.write(2, b"in a step\n")
        time.sleep(600)

    cpu_adam.build_cpu_adam()
    fcntl.flock, locks.LEASE_RENEWAL_SECONDS, locks.LEASE_SECONDS = missing, 0.2, 3.0
    if stall:
        Engine.update = stalling
    command(argv)


def test_without_flock_a_live_job_keeps_its_folder_and_a_killed_one_does_not(runs, tmp_path):
    argv = [*runs.argv(tmp_path), "train.max_steps=1"]
    first = Job(1, without_flock, argv, True)
    try:
        first.wait_until(lambda: "in a step" in first.said())
        assert "Another job is writing" in Job(1, without_flock, argv).wait().expect(2).stderr
    finally:
        first.processes[0].kill()
        first.wait()
    assert "A killed job seems to have left" in Job(1, without_flock, argv).wait().expect(0).stderr
    assert len(metrics(tmp_path)) == 1 and not (tmp_path / ".lock.lease").exists()
