"""Gets DeepSpeed's compiled optimizer ready before the model loads."""

import contextlib
import fcntl
import io
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
from packaging.version import Version

from ulysft import versions
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.runtime.environment import no_warnings, prepare_environment
from ulysft.runtime.host import mount_of
from ulysft.runtime.locks import locked
from ulysft.units import format_duration

# No build of cpu_adam takes this long, even on one slow core.
LONGEST_BUILD = 15 * 60

_WITHOUT_COMPILER = (
    'To do without it, at a slower optimizer step, put "optimizer": {"type": "AdamW", "params": {"torch_adam": true}} '
    "in the DeepSpeed JSON."
)


def build_cpu_adam() -> None:
    """Compile cpu_adam if need be, and load it. One rank of each node calls this, while the others wait."""
    prepare_environment()
    with no_warnings():
        from deepspeed.ops.op_builder import CPUAdamBuilder

    builder = CPUAdamBuilder()
    if cpu_adam_is_prebuilt():
        try:
            builder.load()
        except (ImportError, RuntimeError) as error:
            raise UserError(
                f"The cpu_adam that was built with DeepSpeed does not load: {_first_error(error)}",
                "Reinstall DeepSpeed against this torch: pip install --force-reinstall --no-deps deepspeed.",
            ) from None
        return

    folder = build_folder()
    wait_for_build_lock(folder)
    if not _is_built(folder, builder.deepspeed_src_path(builder.sources()[0])):
        require_build_tools()
        logger.info(f"Compiling DeepSpeed's cpu_adam in {folder}. This takes a minute or two, once.")
    try:
        with no_warnings(), contextlib.redirect_stdout(io.StringIO()):
            builder.load(verbose=False)
    except (ImportError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        require_build_tools()  # torch runs both even when there is nothing to compile
        raise _failed_build(error, folder) from None


def build_folder() -> Path:
    with no_warnings():
        from torch.utils.cpp_extension import _get_build_directory

    try:
        return Path(_get_build_directory("cpu_adam", verbose=False))
    except OSError as error:
        hint = "Set TORCH_EXTENSIONS_DIR to one on a local disk."
        raise UserError(f"Cannot make a folder to compile cpu_adam in: {error}.", hint) from None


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
        shown = f"CXX={name}" if "CXX" in os.environ else name
        hint = f"Install g++ (or `module load gcc`), or set CXX to a compiler. {_WITHOUT_COMPILER}"
        raise UserError(f"DeepSpeed's cpu_adam needs a C++ compiler, and {shown} is not found.", hint)
    if shutil.which("ninja") is None:
        raise UserError("DeepSpeed's cpu_adam is built with ninja, which is not on PATH.", "Run `pip install ninja`.")
    return compiler


def torch_can_hang() -> bool:
    """From 2.14 its build lock ends with the process, and the file that stays means nothing."""
    return versions.release(versions.installed("torch") or "0") < Version("2.14")


def wait_for_build_lock(folder: Path, patience: float = LONGEST_BUILD) -> bool:
    """Return once nobody builds in `folder`; True if a killed job's lock was removed, on which torch would hang."""
    if not torch_can_hang():
        return False
    lock, started, said = folder / "lock", time.monotonic(), False
    while lock.exists():
        # Without the guard, two jobs could both find the lock stale, and the slower remove the faster's new one.
        with locked(folder / "lock.guard", waiting=""), contextlib.suppress(FileNotFoundError):
            if not _is_open_elsewhere(lock) and not _ninja_runs_in(folder):
                lock.unlink()
                logger.info(f"Removed the build lock that a killed job left: {lock}.")
                return True
        waited = time.monotonic() - started
        if waited > patience:
            hint = "End it (`fuser` names it), or set TORCH_EXTENSIONS_DIR to another folder."
            raise UserError(f"Another process has held {lock} for {format_duration(waited)}.", hint)
        if waited > 1 and not said:  # every job that loads the optimizer holds the lock for a moment
            logger.info(f"Waiting for another job, which is compiling in {folder}.")
            said = True
        time.sleep(0.2)
    return False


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
    """A compiler outlives the Python process that started it, and keeps writing."""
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


def _failed_build(error: Exception, folder: Path) -> UserError:
    text, log = str(error), folder / "build.log"
    with contextlib.suppress(OSError):
        log.write_text(text)
    hints = {
        "Python.h": "Install Python's headers (the python3-dev or python3-devel package).",
        "omp.h": "Install OpenMP for this compiler, or set CXX to g++.",
        "No space left": "Free some space, or set TORCH_EXTENSIONS_DIR to a folder on another disk.",
        "Killed": "The compiler ran out of memory: set MAX_JOBS=1, or give the job more.",
        "GLIBCXX": "The compiler is newer than the libstdc++ that Python loads: update that (in conda, libstdcxx-ng).",
    }
    usual = "Set CXX to a compiler that knows C++20 and OpenMP, such as a recent g++."
    if isinstance(error, ImportError):
        usual = f"Delete {folder}, and it is built again."
    hint = next((hint for sign, hint in hints.items() if sign in text), usual)
    problem = f"Cannot build DeepSpeed's cpu_adam: {_first_error(error)}"
    return UserError(problem, f"{hint} {log} has the rest. {_WITHOUT_COMPILER}")


def _first_error(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [type(error).__name__]
    line = next((line[line.index("error: ") + 7 :] for line in lines if "error: " in line), lines[0])
    return line.strip()[:200].rstrip(".") + "."
