"""Gets DeepSpeed's compiled optimizer ready before the model loads, and keeps compile caches on the node."""

import contextlib
import fcntl
import hashlib
import io
import logging
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from filelock import FileLock

from ulysft.errors import UserError
from ulysft.runtime.allocator import configure_allocator
from ulysft.runtime.host import mount_of
from ulysft.units import format_duration

# No build of cpu_adam takes this long, even on one slow core.
LONGEST_BUILD = 15 * 60
REMOVED_LOCK = "Removed the build lock that a killed job left"

_WITHOUT_COMPILER = (
    'To do without it, at a slower optimizer step, put "optimizer": {"type": "AdamW", "params": {"torch_adam": true}} '
    "in the DeepSpeed JSON."
)


def prepare_environment() -> None:
    """Call before torch and DeepSpeed are imported. Calling it again changes nothing."""
    configure_allocator()
    # ninja is installed beside the interpreter, and `srun /venv/bin/python` activates no environment.
    scripts, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    if scripts not in path.split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([scripts, path])

    # On a shared file system, nodes wait for each other's locks, and load code built for another node's CPU.
    for variable, folder in compile_caches().items():
        if not can_hold_code(folder) and (local := _private_local_folder()):
            # torch adds no Python or CUDA version to a folder that it is given, so each environment gets its own.
            environment = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]
            os.environ[variable] = str(local / environment / variable.lower())


def compile_caches() -> dict[str, Path]:
    """The variable that moves each cache -> where that cache is now."""
    env, home = os.environ, Path(os.path.expanduser("~"))
    defaults = {
        "TORCH_EXTENSIONS_DIR": Path(env.get("XDG_CACHE_HOME") or home / ".cache") / "torch_extensions",
        "TRITON_CACHE_DIR": Path(env.get("TRITON_HOME") or home) / ".triton",
    }
    return {variable: Path(env.get(variable) or default) for variable, default in defaults.items()}


def build_cpu_adam(say: Callable[[str], None]) -> None:
    """Compile cpu_adam if need be, and load it. One rank of each node calls this, while the others wait."""
    prepare_environment()
    with no_warnings():
        from deepspeed.ops.op_builder import CPUAdamBuilder
        from torch.utils.cpp_extension import _get_build_directory

    builder = CPUAdamBuilder()
    if cpu_adam_is_prebuilt():
        try:
            builder.load()
        except (ImportError, RuntimeError) as error:
            raise UserError(
                f"The cpu_adam that was built with DeepSpeed does not load: {_first_error(error)} "
                "Reinstall DeepSpeed against this torch: pip install --force-reinstall --no-deps deepspeed."
            ) from None
        return

    try:
        folder = Path(_get_build_directory(builder.name, verbose=False))
    except OSError as error:
        raise UserError(
            f"Cannot make a folder to compile cpu_adam in: {error}. Set TORCH_EXTENSIONS_DIR to one on a local disk."
        ) from None
    wait_for_build_lock(folder, say)
    if not _is_built(folder, builder.deepspeed_src_path(builder.sources()[0])):
        require_build_tools()
        say(f"Compiling DeepSpeed's cpu_adam in {folder}. This takes a minute or two, once.")
    try:
        with no_warnings(), contextlib.redirect_stdout(io.StringIO()):
            builder.load(verbose=False)
    except (ImportError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        require_build_tools()  # torch runs both even when there is nothing to compile
        raise UserError(_explain_failed_build(error, folder)) from None


def cpu_adam_is_prebuilt() -> bool:
    """Whether DeepSpeed was installed with DS_BUILD_CPU_ADAM=1."""
    with no_warnings():
        from deepspeed.git_version_info import installed_ops

    return bool(installed_ops.get("cpu_adam"))


def require_build_tools() -> str:
    """The path of the C++ compiler that torch will call."""
    name = os.environ.get("CXX", "c++")
    compiler = shutil.which((shlex.split(name) or [""])[0])  # CXX may be "ccache g++"
    if compiler is None:
        raise UserError(
            f"DeepSpeed's cpu_adam needs a C++ compiler, and {'CXX=' if 'CXX' in os.environ else ''}{name} is not "
            f"found. Install g++ (or `module load gcc`), or set CXX to a compiler. {_WITHOUT_COMPILER}"
        )
    if shutil.which("ninja") is None:
        raise UserError("DeepSpeed's cpu_adam is built with ninja, which is not on PATH. Run `pip install ninja`.")
    return compiler


def wait_for_build_lock(folder: Path, say: Callable[[str], None], patience: float = LONGEST_BUILD) -> None:
    """Return once nobody builds in `folder`. torch would wait for ever, silently, on the lock of a killed job."""
    lock, started, said = folder / "lock", time.monotonic(), False
    while lock.exists():
        # Without the guard, two jobs could both find the lock stale, and the slower remove the faster's new one.
        with FileLock(folder / "lock.guard"), contextlib.suppress(FileNotFoundError):
            if not _is_open_elsewhere(lock) and not _ninja_runs_in(folder):
                lock.unlink()
                say(f"{REMOVED_LOCK}: {lock}.")
                return
        waited = time.monotonic() - started
        if waited > patience:
            raise UserError(
                f"Another process has held {lock} for {format_duration(waited)}. End it (`fuser` names it), "
                "or set TORCH_EXTENSIONS_DIR to another folder."
            )
        if waited > 1 and not said:  # every job that loads the optimizer holds the lock for a moment
            say(f"Waiting for another job, which is compiling in {folder}.")
            said = True
        time.sleep(0.2)


def _is_open_elsewhere(lock: Path) -> bool:
    """torch keeps its lock file open for as long as it builds."""
    if sys.platform == "linux" and not mount_of(lock).is_network:
        # The kernel grants a write lease only on a file that nobody else has open, in any container of the node.
        with contextlib.suppress(PermissionError), lock.open("rb") as file:
            try:
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease's usual signal would kill us
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                return False
            except BlockingIOError:
                return True
            except OSError:
                pass  # this file system has no leases
    return time.time() - lock.stat().st_mtime < LONGEST_BUILD


def _ninja_runs_in(folder: Path) -> bool:
    """A compiler outlives the Python process that started it, and goes on writing."""
    real = str(folder.resolve())
    return any(process.info == {"name": "ninja", "cwd": real} for process in psutil.process_iter(["name", "cwd"]))


def _is_built(folder: Path, source: str) -> bool:
    try:
        recipe = (folder / "build.ninja").read_text(errors="replace").replace("$ ", " ")
        if os.path.abspath(source) not in recipe or f"cxx = {os.environ.get('CXX', 'c++')}\n" not in recipe:
            return False  # built by another environment or compiler
        return b"no work to do" in subprocess.run(["ninja", "-n"], cwd=folder, capture_output=True).stdout
    except OSError:
        return False


def _explain_failed_build(error: Exception, folder: Path) -> str:
    text, log = str(error), folder / "build.log"
    with contextlib.suppress(OSError):
        log.write_text(text)
    mends = {
        "Python.h": "Install Python's headers (the python3-dev or python3-devel package).",
        "omp.h": "Install OpenMP for this compiler, or set CXX to g++.",
        "No space left": "Free some space, or set TORCH_EXTENSIONS_DIR to a folder on another disk.",
        "Killed": "The compiler ran out of memory: set MAX_JOBS=1, or give the job more.",
        "GLIBCXX": "The compiler is newer than the libstdc++ that Python loads: update that (in conda, libstdcxx-ng).",
    }
    usual = "Set CXX to a compiler that knows C++20 and OpenMP, such as a recent g++."
    if isinstance(error, ImportError):
        usual = f"Delete {folder}, and it is built again."
    mend = next((mend for sign, mend in mends.items() if sign in text), usual)
    return f"Cannot build DeepSpeed's cpu_adam: {_first_error(error)} {mend} {log} has the rest. {_WITHOUT_COMPILER}"


def _first_error(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    line = next((line[line.index("error: ") + 7 :] for line in lines if "error: " in line), lines[0])
    return line.strip()[:200].rstrip(".") + "."


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def can_hold_code(folder: Path) -> bool:
    nearest = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    mount = mount_of(nearest)
    return not mount.is_network and "noexec" not in mount.options and os.access(nearest, os.W_OK)


def _private_local_folder() -> Path | None:
    for base in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"):
        folder = Path(base) / f"ulysft-{os.getuid()}"
        if not can_hold_code(Path(base)):
            continue
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
            # We load code from it, so one that another user made, or can write to, will not do.
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o022:
                return folder
    return None
