"""What goes wrong before the first step: no compiler, a killed job's build lock, compile caches on NFS."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ulysft.errors import UserError
from ulysft.runtime.environment import compile_caches, prepare_environment
from ulysft.zero import cpu_adam

# What torch does around a build, with the build replaced by a wait.
before_torch_2_14 = pytest.mark.skipif(not cpu_adam.torch_can_hang(), reason="torch's lock ends with its process")
HOLD_LOCK = (
    "import os, sys; os.open(sys.argv[1], os.O_CREAT | os.O_EXCL); print(flush=True); input(); os.remove(sys.argv[1])"
)


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """A copy of the variables, with a home and a temp folder of the test's own."""
    moved = ("TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR", "TRITON_HOME", "XDG_CACHE_HOME", "CXX")
    moved += ("FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED")
    copy = {name: value for name, value in os.environ.items() if name not in moved} | {"HOME": str(tmp_path / "home")}
    monkeypatch.setattr(os, "environ", copy)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "local"))
    for name in ("home", "local"):
        (tmp_path / name).mkdir()
    return copy


@pytest.fixture
def mount_home(monkeypatch, tmp_path):
    """No test can count on an NFS server, so the table of mounts is given."""

    def mount(kind: str, options: str = "rw") -> None:
        (tmp_path / "self").mkdir()
        table = f"/dev/sda1 / ext4 rw 0 0\nserver:/home {tmp_path}/home {kind} {options} 0 0\n"
        (tmp_path / "self/mounts").write_text(table)
        monkeypatch.setattr("psutil.PROCFS_PATH", str(tmp_path))

    return mount


@pytest.fixture
def builder(tmp_path):
    command = [sys.executable, "-c", HOLD_LOCK, tmp_path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.parametrize(("kind", "options"), [("nfs4", "rw"), ("lustre", "rw"), ("ext4", "rw,noexec")])
def test_caches_move_to_a_private_folder_on_the_node(environment, mount_home, tmp_path, kind, options):
    mount_home(kind, options)
    prepare_environment()
    private = tmp_path / "local" / f"ulysft-{os.getuid()}"
    assert all(folder.is_relative_to(private) for folder in compile_caches().values())
    assert private.stat().st_mode & 0o777 == 0o700

    once = dict(environment)
    prepare_environment()
    assert environment == once


def test_caches_on_a_local_disk_stay(environment, mount_home, tmp_path):
    mount_home("ext4")
    prepare_environment()
    assert compile_caches()["TORCH_EXTENSIONS_DIR"] == tmp_path / "home/.cache/torch_extensions"
    assert "TRITON_CACHE_DIR" not in environment


def test_flash_attn_4_keeps_its_compiled_kernels_in_the_users_own_cache(environment, mount_home, tmp_path):
    mount_home("ext4")
    prepare_environment()
    assert environment["FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED"] == "1"
    assert environment["FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"] == str(tmp_path / "home/.cache/flash_attention_cute_dsl")


def test_code_is_not_kept_where_others_can_write(environment, mount_home, tmp_path):
    mount_home("nfs4")
    open_to_all = tmp_path / "local" / f"ulysft-{os.getuid()}"
    open_to_all.mkdir()
    open_to_all.chmod(0o777)
    prepare_environment()
    assert not any(folder.is_relative_to(tmp_path) for folder in compile_caches().values())


def test_ninja_is_found_without_activating_the_environment(environment, tmp_path):
    environment |= {"PATH": str(tmp_path), "CXX": sys.executable}
    with pytest.raises(UserError, match="pip install ninja"):
        cpu_adam.require_build_tools()
    prepare_environment()
    assert cpu_adam.require_build_tools() == sys.executable


@before_torch_2_14
def test_a_killed_jobs_lock_is_removed(builder, tmp_path, capsys):
    builder.kill()
    builder.wait()
    assert cpu_adam.wait_for_build_lock(tmp_path, patience=30)
    assert not (tmp_path / "lock").exists()
    assert capsys.readouterr().err == f"Removed the build lock that a killed job left: {tmp_path / 'lock'}.\n"


@before_torch_2_14
@pytest.mark.parametrize("next_job_locks", [False, True])
def test_a_lock_that_its_job_is_releasing_is_left_alone(tmp_path, next_job_locks):
    """Torch closes the lock and then removes it, and fails if it has gone."""
    lock = tmp_path / "lock"
    lock.touch()

    def finish_releasing():
        time.sleep(0.3)
        lock.unlink()
        if next_job_locks:
            lock.touch()

    with ThreadPoolExecutor() as pool:
        releasing = pool.submit(finish_releasing)
        assert not cpu_adam._remove_if_stale(lock)
        releasing.result()
    assert lock.exists() == next_job_locks


def test_the_file_that_torch_2_14_always_leaves_is_no_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu_adam.versions, "installed_version", lambda name: "2.14.1")
    (tmp_path / "lock").touch()
    assert not cpu_adam.wait_for_build_lock(tmp_path) and (tmp_path / "lock").exists()


@before_torch_2_14
def test_a_living_jobs_lock_is_waited_for(builder, tmp_path, monkeypatch):
    said = []

    def say(message):
        said.append(message)
        threading.Thread(target=builder.communicate, args=(b"\n",)).start()

    monkeypatch.setattr(cpu_adam.logger, "info", say)
    assert not cpu_adam.wait_for_build_lock(tmp_path, patience=60)
    assert said == [f"Waiting for another job, which is compiling in {tmp_path}."]
    assert builder.wait(30) == 0  # it found its lock in place


@before_torch_2_14
def test_the_wait_for_a_lock_ends_with_a_hint(builder, tmp_path):
    with pytest.raises(UserError, match=r"has held .*lock for .* set TORCH_EXTENSIONS_DIR"):
        cpu_adam.wait_for_build_lock(tmp_path, patience=0.3)
    assert (tmp_path / "lock").exists()


def test_each_way_that_a_build_fails_has_its_hint(tmp_path):
    """One process for all, since importing DeepSpeed is slow. Each has a stale lock, which must not hang it."""
    (tmp_path / "file").touch()
    without_headers = tmp_path / "g++"
    without_headers.write_text('#!/bin/sh\nexec c++ "$@" -include no/such/Python.h -nostdinc\n')
    without_headers.chmod(0o755)
    cases = [
        {"TORCH_EXTENSIONS_DIR": str(tmp_path / "file")},
        {"TORCH_EXTENSIONS_DIR": str(tmp_path / "a"), "CXX": "no-such-compiler"},
        {"TORCH_EXTENSIONS_DIR": str(tmp_path / "b"), "CXX": str(without_headers)},
    ]
    for name in "ab":
        (tmp_path / name / "cpu_adam").mkdir(parents=True)
        (tmp_path / name / "cpu_adam" / "lock").touch()
    program = (
        "import json, os, sys\n"
        "from ulysft.errors import UserError\n"
        "from ulysft.zero.cpu_adam import build_cpu_adam\n"
        "for case in json.loads(sys.argv[1]):\n"
        "    os.environ.update(case)\n"
        "    try:\n"
        "        build_cpu_adam()\n"
        "    except UserError as error:\n"
        "        print('refused:', error)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, json.dumps(cases)], capture_output=True, text=True, timeout=240
    )
    no_folder, no_compiler, no_headers = (line for line in done.stdout.splitlines() if line.startswith("refused:"))
    assert "Cannot create a folder" in no_folder and "Set TORCH_EXTENSIONS_DIR" in no_folder
    assert "CXX=no-such-compiler was not found. Install g++" in no_compiler and "torch_adam" in no_compiler
    assert "python3-dev" in no_headers
    assert "Python.h" in Path(tmp_path, "b/cpu_adam/build.log").read_text()
