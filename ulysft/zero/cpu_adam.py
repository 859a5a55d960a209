"""Compiles and loads DeepSpeed's CPU Adam before the model loads, so that a failed build is early and explained."""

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
_MAX_BUILD_SECONDS = 15 * 60
_LOCK_POLL_SECONDS = 0.2
_STALE_LOCK_PAUSE_SECONDS = 2
# Every job that loads the optimizer holds the lock for a moment, so a shorter wait is not worth a message.
_SILENT_WAIT_SECONDS = 1
_MAX_ERROR_LENGTH = 200

_HINT_WITHOUT_COMPILER = (
    "To train without cpu_adam, with a slower optimizer step, add "
    '"optimizer": {"type": "AdamW", "params": {"torch_adam": true}} to the DeepSpeed config.'
)
# Each key is text in the output of the compiler or the linker, and its value is the hint for that failure.
_BUILD_HINTS = {
    "Python.h": "Install Python's headers (the python3-dev or python3-devel package).",
    "omp.h": "Install OpenMP for this compiler, or set CXX to g++.",
    "No space left": "Free some space, or set TORCH_EXTENSIONS_DIR to a folder on a different disk.",
    "Killed": "The compiler ran out of memory. Set MAX_JOBS=1, or request more memory for the job.",
    "GLIBCXX": "The compiler is newer than the libstdc++ that Python loads. Update libstdc++ (libstdcxx-ng in conda).",
}


def build_cpu_adam() -> None:
    """Compile cpu_adam if that is needed, and load it. One rank of each node calls this, while the others wait."""
    prepare_environment()
    with no_warnings():
        from deepspeed.ops.op_builder import CPUAdamBuilder

    builder = CPUAdamBuilder()
    if cpu_adam_is_prebuilt():
        try:
            builder.load()
        except (ImportError, RuntimeError) as error:
            raise UserError(
                f"The cpu_adam that was built with DeepSpeed does not load: {_first_error_line(error)}",
                "Reinstall DeepSpeed for this version of PyTorch: `pip install --force-reinstall --no-deps deepspeed`.",
            ) from None
        return

    folder = build_folder()
    wait_for_build_lock(folder)
    source_file = builder.deepspeed_src_path(builder.sources()[0])
    if not _is_up_to_date(folder, source_file):
        require_build_tools()
        logger.info(f"Compiling DeepSpeed's cpu_adam in {folder}. This takes a minute or two, and later runs reuse it.")
    try:
        with no_warnings(), contextlib.redirect_stdout(io.StringIO()):
            builder.load(verbose=False)
    except (ImportError, OSError, RuntimeError, subprocess.SubprocessError) as error:
        require_build_tools()  # torch runs the compiler and ninja even when there is nothing to compile.
        raise _build_error(error, folder) from None


def build_folder() -> Path:
    """Return the folder in which torch compiles cpu_adam, and create it if it is missing."""
    with no_warnings():
        from torch.utils.cpp_extension import _get_build_directory

    try:
        return Path(_get_build_directory("cpu_adam", verbose=False))
    except OSError as error:
        hint = "Set TORCH_EXTENSIONS_DIR to a folder on a local disk."
        raise UserError(f"Cannot create a folder to compile cpu_adam in: {error}.", hint) from None


def cpu_adam_is_prebuilt() -> bool:
    """Whether DeepSpeed was installed with DS_BUILD_CPU_ADAM=1."""
    with no_warnings():
        from deepspeed.git_version_info import installed_ops

    return bool(installed_ops.get("cpu_adam"))


def require_build_tools() -> str:
    """Check that the C++ compiler that torch will call and ninja can both be found. Return the compiler's path."""
    command = _compiler_command()
    words = shlex.split(command)  # CXX may have several words, as in "ccache g++".
    compiler_path = shutil.which(words[0]) if words else None
    if compiler_path is None:
        description = f"CXX={command}" if "CXX" in os.environ else command
        hint = f"Install g++ (or `module load gcc`), or set CXX to a compiler. {_HINT_WITHOUT_COMPILER}"
        raise UserError(f"DeepSpeed's cpu_adam needs a C++ compiler, but {description} was not found.", hint)
    if shutil.which("ninja") is None:
        raise UserError("DeepSpeed's cpu_adam is built with ninja, which is not on PATH.", "Run `pip install ninja`.")
    return compiler_path


def torch_can_hang() -> bool:
    """Whether the installed torch waits forever for a build lock that a killed job has left.

    From torch 2.14 on, the lock ends with its process, and the file that remains means nothing.
    """
    return versions.release_version(versions.installed_version("torch") or "0") < Version("2.14")


def wait_for_build_lock(folder: Path, patience: float = _MAX_BUILD_SECONDS) -> bool:
    """Wait, for at most `patience` seconds, until no other process builds in `folder`.

    A lock that a killed job has left is removed, since torch would hang on it. Return whether that was necessary.
    """
    if not torch_can_hang():
        return False
    lock = folder / "lock"
    started = time.monotonic()
    announced = False
    while lock.exists():
        if _remove_if_stale(lock):
            logger.info(f"Removed the build lock that a killed job left: {lock}.")
            return True
        waited = time.monotonic() - started
        if waited > patience:
            hint = f"End that process (`fuser {lock}` finds it), or set TORCH_EXTENSIONS_DIR to a different folder."
            raise UserError(f"Another process has held {lock} for {format_duration(waited)}.", hint)
        if waited > _SILENT_WAIT_SECONDS and not announced:
            logger.info(f"Waiting for another job, which is compiling in {folder}.")
            announced = True
        time.sleep(_LOCK_POLL_SECONDS)
    return False


def _remove_if_stale(lock: Path) -> bool:
    """Remove torch's build lock if no process is building any more, and return whether it was removed.

    Torch closes its lock just before removing it, and fails if the lock has gone by then. A lock that looks abandoned
    is therefore checked again after a pause, and is removed only if it is still the same file.
    """
    # Without the guard, two jobs could both find the lock stale, and the slower would remove the faster's new lock.
    with locked(lock.parent / "lock.guard", waiting=""), contextlib.suppress(FileNotFoundError):
        created = lock.stat().st_mtime_ns
        if not _looks_abandoned(lock):
            return False
        time.sleep(_STALE_LOCK_PAUSE_SECONDS)
        if _looks_abandoned(lock) and lock.stat().st_mtime_ns == created:
            lock.unlink()
            return True
    return False


def _looks_abandoned(lock: Path) -> bool:
    return not _is_open_elsewhere(lock) and not _ninja_runs_in(lock.parent)


def _is_open_elsewhere(lock: Path) -> bool:
    """Whether another process has the lock file open, as torch does for as long as it builds.

    Where the kernel cannot tell, a lock counts as open until it is older than any build.
    """
    if sys.platform == "linux" and not mount_of(lock).is_network:
        # The kernel grants a write lease only on a file that nobody else has open, in any container of the node.
        with contextlib.suppress(PermissionError), lock.open("rb") as file:
            try:
                # A broken lease normally sends SIGIO, which would kill this process. SIGURG is ignored.
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                return False
            except BlockingIOError:
                return True
            except OSError:
                pass  # This file system has no leases.
    return time.time() - lock.stat().st_mtime < _MAX_BUILD_SECONDS


def _ninja_runs_in(folder: Path) -> bool:
    """Whether ninja is running in the folder. It outlives the Python process that started it, and keeps writing."""
    ninja_in_folder = {"name": "ninja", "cwd": str(folder.resolve())}
    return any(process.info == ninja_in_folder for process in psutil.process_iter(["name", "cwd"]))


def _compiler_command() -> str:
    return os.environ.get("CXX", "c++")


def _is_up_to_date(folder: Path, source_file: str) -> bool:
    """Whether the folder has a finished build from this environment's source file and compiler."""
    try:
        ninja_file = (folder / "build.ninja").read_text(errors="replace")
        ninja_file = ninja_file.replace("$ ", " ")  # This is how ninja escapes a space in a path.
        if os.path.abspath(source_file) not in ninja_file or f"cxx = {_compiler_command()}\n" not in ninja_file:
            return False
        dry_run = subprocess.run(["ninja", "-n"], cwd=folder, capture_output=True)
        return b"no work to do" in dry_run.stdout
    except OSError:
        return False


def _build_error(error: Exception, folder: Path) -> UserError:
    """Write the output of a failed build to a log file, and return the short error for the user."""
    output = str(error)
    log_file = folder / "build.log"
    with contextlib.suppress(OSError):
        log_file.write_text(output)
    if isinstance(error, ImportError):
        default_hint = f"Delete {folder}, so that cpu_adam is compiled again."
    else:
        default_hint = "Set CXX to a compiler that supports C++20 and OpenMP, such as a recent g++."
    hint = next((hint for symptom, hint in _BUILD_HINTS.items() if symptom in output), default_hint)
    problem = f"Cannot build DeepSpeed's cpu_adam: {_first_error_line(error)}"
    return UserError(problem, f"{hint} The full output is in {log_file}. {_HINT_WITHOUT_COMPILER}")


def _first_error_line(error: Exception) -> str:
    """Return the compiler's first error in an exception's text, or else its first line, as a short sentence."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    compiler_errors = [line.partition("error: ")[2] for line in lines if "error: " in line]
    message = compiler_errors[0] if compiler_errors else lines[0]
    return message.strip()[:_MAX_ERROR_LENGTH].rstrip(".") + "."
