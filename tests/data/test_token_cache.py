"""The cache is reused when it may be, and never when it is stale or half written."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from tests.data.support import PROSE, answered, run_ranks, stock_template
from ulysft.data.cache import encoder, parallel
from ulysft.data.cache.folders import ensure_built
from ulysft.errors import Failure

RECORDS = [{"text": f"{n} {PROSE}### Answer: yes"} for n in range(40)]


def test_the_store_follows_the_files_the_tokenizer_and_the_settings(desk):
    desk.use_model()
    path = desk.write(RECORDS)
    first = desk.corpus(path).training.folder
    made = (first / "tokens.bin").stat().st_mtime_ns
    assert desk.corpus(path, seq_len=300, train__seed=5).training.folder == first
    assert (first / "tokens.bin").stat().st_mtime_ns == made
    assert desk.learned(path, marker="###")[0] == [" Answer: yes</s>"]
    Path(path).write_text(Path(path).read_text().replace("yes", "not"))
    assert desk.learned(path)[0] == [" not</s>"]
    before = desk.examples(path)
    desk.use_model("sentencepiece")
    assert desk.examples(path) != before


def test_the_fingerprint_names_content_not_places(desk):
    records = [answered([n], [9]) for n in range(2, 6)]
    usual = desk.corpus(records).fingerprint
    assert desk.corpus(records).fingerprint == usual
    assert desk.corpus([*records[:3], answered([5], [8])]).fingerprint != usual
    assert desk.corpus(records[::-1]).fingerprint != usual
    assert desk.corpus(records, train__seed=1).fingerprint != usual


def test_a_store_that_lost_data_is_built_again(desk):
    path = desk.write([answered([2, 3], [4])])
    expected, folder = desk.examples(path), desk.corpus(path).training.folder
    (folder / "tokens.bin").write_bytes(b"")
    assert desk.examples(path) == expected
    shutil.rmtree(next(folder.glob("rows-*/")))
    assert desk.examples(path) == expected


def test_a_builder_that_is_killed_leaves_nothing_that_is_used(tmp_path):
    script = """
import os, signal, sys
from pathlib import Path
from ulysft.data.cache.folders import ensure_built

def build(folder):
    (folder / "half").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)

ensure_built(Path(sys.argv[1]), build)
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "store"]).returncode == -9
    assert list(tmp_path.rglob("half"))
    assert ensure_built(tmp_path / "store", lambda folder: {"by": "second"})["by"] == "second"
    assert not list(tmp_path.rglob("half"))


def test_jobs_that_ask_at_once_build_once(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.2)
        return {"number": len(builds)}

    with ThreadPoolExecutor(3) as jobs:
        found = list(jobs.map(lambda _: ensure_built(tmp_path / "store", build)["number"], range(3)))
    assert found == [1, 1, 1] and len(builds) == 1


def test_a_cache_that_cannot_be_written_is_named(desk):
    assert "Set data.cache_dir" in desk.refusal([answered([2], [3])], cache_dir=desk.write("a file", "taken"))


def test_a_corpus_travels_to_a_spawned_worker(desk):
    config = desk.config([answered([n], [9]) for n in range(2, 6)])
    copy = pickle.loads(pickle.dumps(desk.corpus(config.data.train)))
    assert run_ranks(config, corpus=copy) == run_ranks(config)


def test_other_processes_make_the_same_store(desk, monkeypatch):
    desk.use_model(template=stock_template("qwen2_5"))
    path = desk.write([*RECORDS, *({"context": PROSE, "question": f"{n}?", "answer": "yes"} for n in range(40))])
    in_one_batch = desk.corpus(path).training.cache
    handed = []

    class Awaited(parallel.ProcessPoolExecutor):
        def submit(self, *arguments):
            handed.append(future := super().submit(*arguments))
            future.exception()
            return future

    monkeypatch.setattr(parallel, "ProcessPoolExecutor", Awaited)
    monkeypatch.setattr(parallel, "PROCESSES_AFTER_SECONDS", 0)
    monkeypatch.setattr(parallel, "usable_cores", lambda: {0, 1})
    monkeypatch.setattr(encoder, "BATCH_RECORDS", 3)
    spread = desk.corpus(path, cache_dir=str(desk.folder / "other")).training.cache
    assert len(handed) > 20
    assert np.array_equal(spread.table, in_one_batch.table) and np.array_equal(spread.tokens, in_one_batch.tokens)


def die_in_a_worker(parent, batch):
    return time.sleep(0.05) if os.getpid() == parent else os._exit(1)


@pytest.mark.slow
def test_a_worker_that_dies_ends_the_pass_with_a_message(monkeypatch):
    monkeypatch.setattr(parallel, "PROCESSES_AFTER_SECONDS", 0)
    monkeypatch.setattr(parallel, "usable_cores", lambda: {0, 1})
    with pytest.raises(Failure, match="A worker process died while tokenizing"):
        list(parallel.map_in_order(partial(die_in_a_worker, os.getpid()), range(3000), int))


def test_no_process_imports_the_users_files_from_the_working_folder(tmp_path):
    (tmp_path / "tokenize.py").write_text("open('imported', 'w'); raise SystemExit(1)")
    script = """
import os, time
from ulysft.data.cache import parallel

parallel.PROCESSES_AFTER_SECONDS, parallel.usable_cores = 0, lambda: {0, 1}
paths = (time.sleep(0.01) or "/proc/self" for _ in range(3000))
assert any(int(pid) != os.getpid() for _, pid in parallel.map_in_order(os.readlink, paths, len))
assert os.system('test -z "$PYTHONSAFEPATH"') == 0
"""
    subprocess.run([sys.executable, "-P", "-c", script], cwd=tmp_path, check=True, timeout=60)
    assert not (tmp_path / "imported").exists()


class NeverLoads:
    """In a worker it hangs or dies, with more than a pipe holds still to be read, as a tokenizer would be."""

    def __init__(self, *loading):
        self.loading = loading

    def __reduce__(self):
        return *self.loading, {"vocabulary": bytes(2**22)}

    def __call__(self, batch):
        return time.sleep(0.02) or batch


@pytest.mark.timeout(60)
@pytest.mark.parametrize("loading", [(time.sleep, (600,)), (os._exit, (1,))])
def test_threads_do_the_work_of_workers_that_never_start(monkeypatch, loading):
    monkeypatch.setattr(parallel, "PROCESSES_AFTER_SECONDS", 0)
    monkeypatch.setattr(parallel, "usable_cores", lambda: {0, 1})
    assert list(parallel.map_in_order(NeverLoads(*loading), range(200), int)) == [(n, n) for n in range(200)]
