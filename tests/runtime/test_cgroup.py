"""A run under a real memory limit, in a cgroup that the test makes below its own."""

import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.ranks import Job, command
from tests.support.tiny import example, tiny_config, write_jsonl

LIMIT = 400 * 2**20


@pytest.fixture
def cgroup():
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    version_1 = "memory" in own
    parent = Path("/sys/fs/cgroup" + (f"/memory{own['memory']}" if version_1 else own[""]))
    folder = parent / f"ulysft-test-{os.getpid()}"
    try:
        folder.mkdir()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup here: {error}")
    try:
        memory, swap = ("limit_in_bytes", "swappiness") if version_1 else ("max", "swap.max")
        if not (folder / f"memory.{memory}").exists():
            pytest.skip("this cgroup has no memory controller to hand down")
        (folder / f"memory.{memory}").write_text(str(LIMIT))
        if (folder / f"memory.{swap}").exists():
            (folder / f"memory.{swap}").write_text("0")
        yield folder
    finally:
        folder.rmdir()


def inside(cgroup, argv):
    (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    command(argv)


def test_a_run_that_the_limit_would_kill_is_refused_though_the_host_has_room(tmp_path, cgroup):
    tiny_config(hidden_size=900, intermediate_size=8192).save_pretrained(tmp_path / "model")  # 45M parameters
    data = write_jsonl(tmp_path / "data.jsonl", [example(9, 2, 0)])
    argv = ["train", f"model.name={tmp_path}/model", "model.init=random", f"data.train={data}", "ds_config=zero2"]
    argv += [f"data.cache_dir={tmp_path}/cache", f"output_dir={tmp_path}/run"]

    said = Job(1, inside, cgroup, argv).wait().expect(2).stderr
    free = re.search(r"does not fit in memory: it needs .* per node \(([\d.]+) MiB available", said)
    assert free and 0 < float(free[1]) * 2**20 < LIMIT, said
    Job(1, inside, cgroup, [*argv, "memory.check=false"]).wait().expect(-signal.SIGKILL)
