"""Seeded faults in real runs on CPU ranks: SIGKILL, SIGSTOP, and one flipped bit in a stored file.

    python -m benchmarks.faults [--faults 200] [--seed 0] [--only N]

After a signal the other ranks have to end by themselves, within train.timeout and with one message that names the rank,
and the same command must then give the export of an uninterrupted run, to the last bit. After a flipped bit it must
give that export too, or one error. A hang or a traceback fails.
"""

import argparse
import os
import random
import re
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from tests.support.ranks import Ended, Job, command, metrics, signal_in_step
from tests.support.runs import flip, in_small_windows
from tests.support.tiny import example, tiny_model, tiny_tokenizer, words, write_jsonl

STEPS, TIMEOUT = 6, 6
# Ranks that are still starting have not begun to wait, and one that has waited needs a moment to exit.
SLACK = 2.0
# Each kind's ranks and settings. DPO is here for the files that only it stores.
KINDS = {
    "full": (2, ["train.sequence_parallel=2"]),
    "LoRA": (2, ["lora.r=4", "lora.dropout=0.1", "train.sequence_parallel=1", "data.share_context=tree"]),
    "streamed": (3, ["data.streaming=true", "data.seq_len=160", "train.sequence_parallel=1", "train.epochs=9"]),
    "DPO": (2, ["task=dpo", "lora.r=4", "train.sequence_parallel=2", "ds_config=zero2"]),
}
FAULTS = ("SIGKILL", "flip", "SIGSTOP", "flip", "flip")


class Subject:
    """One kind of run. `work` holds its data, token caches and output. `stopped` and `finished` are copies of it."""

    def __init__(self, folder: Path, kind: str, model: Path) -> None:
        self.kind, (self.ranks, settings) = kind, KINDS[kind]
        self.work, self.fresh, self.stopped, self.finished = (folder / kind / name for name in ["work", "0", "1", "2"])
        self.out, data = self.work / "run", self.work / "data.jsonl"
        self.work.mkdir(parents=True)
        records = [example(40 + 9 * n, [5, 6, 20 + n], n) for n in range(13)]
        if kind == "DPO":
            records = [
                {"prompt": words(30, n), "chosen": words(3, -n), "rejected": words(4, n + 20)} for n in range(13)
            ]
        write_jsonl(data, records)
        held_out = write_jsonl(folder / kind / "eval.jsonl", records[:2])
        self.argv = [
            *["train", f"model.name={model}", f"data.train={data}", f"data.eval={held_out}", f"output_dir={self.out}"],
            *[f"data.cache_dir={self.work}/cache", f"train.max_steps={STEPS}", "train.save_every=2", "train.lr=1e-3"],
            *["train.eval_every=3", f"train.timeout={TIMEOUT}s", *settings],
        ]
        shutil.copytree(self.work, self.fresh)
        Job(self.ranks, in_small_windows, signal_in_step, [*self.argv, "train.timeout=5m"], 4, signal.SIGUSR1).wait(400)
        shutil.copytree(self.work, self.stopped)
        self.restore(self.fresh)
        began = time.monotonic()
        self.start().wait().expect(0)
        self.seconds = time.monotonic() - began
        shutil.copytree(self.work, self.finished)

    def restore(self, state: Path) -> None:
        shutil.rmtree(self.work)
        shutil.copytree(state, self.work)

    def start(self) -> Job:
        return Job(self.ranks, in_small_windows, command, self.argv)

    def require_same_export(self) -> None:
        for path in (self.finished / "run/final").iterdir():
            assert (self.out / "final" / path.name).read_bytes() == path.read_bytes(), f"{path.name} differs"


def strike(subject: Subject, fault: str, rng: random.Random) -> tuple[str, str, float]:
    """What the signal interrupted, how it ended, and the seconds that the other ranks took to end."""
    subject.restore(subject.fresh)
    out, job = subject.out, subject.start()
    aim = rng.choice(["anywhere", "anywhere", "start", "step", "step", "save", "save", "export"])
    if aim in ("anywhere", "start"):
        time.sleep(rng.uniform(0, subject.seconds if aim == "anywhere" else 0.15))
    elif aim == "step":
        done = f"step {rng.choice([1, 3, 5])}/"  # no save follows these
        job.wait_until(lambda: done in job.said())
        time.sleep(rng.uniform(0, 0.15))
    else:
        target = out / ("final" if aim == "export" else f"checkpoints/step-{rng.randrange(2, STEPS + 1, 2)}")
        job.wait_until(lambda: target.exists() or target.with_name(f".{target.name}.partial").exists())
        time.sleep(rng.uniform(0, 0.02))
    rank = 0 if aim == "export" else rng.randrange(subject.ranks)  # rank 0 writes the export
    if (victim := job.processes[rank]).is_alive():
        os.kill(victim.pid, signal.Signals[fault])
    began = time.monotonic()
    marks = {"the end": "final", "the export": ".final.partial", "a save": "checkpoints/.step-*", "a step": "run.json"}
    place = next((place for place, pattern in marks.items() if any(out.glob(pattern))), "start-up")
    for process in set(job.processes) - {victim}:
        process.join(10 * TIMEOUT)
    seconds = time.monotonic() - began
    victim.kill()  # as a launcher does once the others have ended
    ended = job.wait(1)
    others = {status for other, status in enumerate(ended.statuses) if other != rank}
    assert seconds < TIMEOUT + SLACK, f"the others took {seconds:.1f} s to end\n{ended.stderr}"
    if others != {0}:
        assert re.match(rf"Rank {rank}\b.*train.timeout", _only_error(ended)), ended.stderr
    assert "Traceback" not in ended.stderr, ended.stderr

    again = subject.start().wait().expect(0)
    assert "Traceback" not in again.stderr, again.stderr
    subject.require_same_export()
    assert [line["step"] for line in metrics(out)] == [*range(1, STEPS + 1)], "a step is not logged once"
    return f"rank {rank} in {place}", f"{fault} in {place}", seconds


def damage(subject: Subject, state: Path, file: Path, rng: random.Random) -> tuple[str, str]:
    subject.restore(state)
    path, times = subject.work / file, (subject.work / file).stat()
    flip(path, rng.randrange(times.st_size), rng.randrange(8))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # a bad disk does not change the time
    what = f"{_name(file)} of a {'stopped' if state == subject.stopped else 'finished'} run"
    ended = subject.start().wait()
    if any(ended.statuses):
        return f"{what}: {_only_error(ended)}", "flip, then one message"
    assert "Traceback" not in ended.stderr, ended.stderr
    subject.require_same_export()
    return what, "flip, then the same weights"


def _only_error(ended: Ended) -> str:
    assert ended.stderr.count("error:") == 1 and "Traceback" not in ended.stderr, ended.stderr
    return ended.stderr.partition("error: ")[2].partition("\n")[0]


def _name(file: Path) -> str:
    return re.sub(r"[0-9a-f]{32}|\d+\..*ulysft|\d+", "*", str(file))


def stored_files(subjects: list[Subject], rng: random.Random) -> Iterator[tuple[Subject, Path, Path]]:
    """Each name that any run stores comes once before any comes again."""
    by_name: dict[str, list[tuple[Subject, Path, Path]]] = {}
    for subject in subjects:
        for state in (subject.stopped, subject.finished):
            for path in sorted(state.rglob("*"), key=lambda path: _name(path.relative_to(state))):
                file = path.relative_to(state)
                # A finished run reads little, and only a stream's source is read again.
                # The files of final/ are the user's to edit, except for the weights and their record.
                is_checked = file.parts[1:2] == ("final",) and file.name.endswith((".safetensors", "ulysft.json"))
                matters = state == subject.stopped or is_checked or file.parts[1:2] == ("run.json",)
                matters &= bool(file.parts[1:]) or subject.kind == "streamed"
                if matters and path.is_file() and path.stat().st_size:
                    by_name.setdefault(_name(file), []).append((subject, state, file))
    print(f"The runs store files of {len(by_name)} names.", flush=True)
    while True:
        for name in rng.sample(sorted(by_name), len(by_name)):
            yield rng.choice(by_name[name])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", "--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, metavar="N", help="repeat that one fault")
    args = parser.parse_args()
    outcomes, slowest, began = Counter[str](), 0.0, time.monotonic()

    with tempfile.TemporaryDirectory() as name:
        model = tiny_model(Path(name, "model"), hidden_size=144, intermediate_size=2048)
        tiny_tokenizer(model)
        subjects = [Subject(Path(name), kind, model) for kind in KINDS]
        files = stored_files(subjects, random.Random(args.seed))
        for number in range(1, args.faults + 1):
            rng, fault = random.Random(f"{args.seed} {number}"), FAULTS[number % len(FAULTS)]
            subject, *place = next(files) if fault == "flip" else [subjects[number % len(subjects)]]
            if args.only not in (None, number):
                continue
            try:
                if fault == "flip":
                    what, outcome = damage(subject, *place, rng)
                else:
                    what, outcome, seconds = strike(subject, fault, rng)
                    slowest = max(slowest, seconds)
            except AssertionError as error:
                what, outcome = f"FAILED {' '.join(map(str, place[1:]))}: {error}", "FAILED"
            outcomes[outcome] += 1
            print(f"{number:3} {subject.kind:8} {fault:7} {what}", flush=True)
    print(*(f"{count:4} {outcome}" for outcome, count in sorted(outcomes.items())), sep="\n")
    print(f"The slowest end after a signal took {slowest:.1f} s, at train.timeout={TIMEOUT}s.", end=" ")
    print(f"{outcomes['FAILED']} of {outcomes.total()} failed, in {(time.monotonic() - began) / 60:.0f} minutes.")
    sys.exit(bool(outcomes["FAILED"]))


if __name__ == "__main__":
    main()
