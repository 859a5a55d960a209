"""Sets a process up for torch and DeepSpeed: the allocator, compile caches on the node's own disk, a quiet import."""

import contextlib
import hashlib
import logging
import os
import re
import stat
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from ulysft import versions
from ulysft.runtime.host import mount_of

_CUDA_ALLOCATOR_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
_GENERIC_ALLOCATOR_VARIABLE = "PYTORCH_ALLOC_CONF"
# Torch looks for these in this order, and reads only the first that is set. Torch 2.9 never reads the last.
_ALLOCATOR_VARIABLES = (_CUDA_ALLOCATOR_VARIABLE, "PYTORCH_HIP_ALLOC_CONF", _GENERIC_ALLOCATOR_VARIABLE)
_FLASH_4_CACHE_VARIABLE = "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"


def prepare_environment() -> None:
    """Set the variables that torch and DeepSpeed read, before they are imported. A second call changes nothing."""
    configure_allocator()
    _add_scripts_to_path()
    # flash-attn 4 would otherwise compile its kernels at every start, which takes about half a minute. Its default
    # folder is in /tmp, under a name that another user could take first.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ.setdefault(_FLASH_4_CACHE_VARIABLE, str(compile_caches()[_FLASH_4_CACHE_VARIABLE]))
    _move_compile_caches_to_local_disk()


def configure_allocator() -> None:
    """Add our options for torch's allocator to the user's, which override ours. Call this before using a GPU."""
    # Long rows make tensors of many sizes, and fixed segments would fragment.
    default_options = {"expandable_segments": "True"}
    if not rounds_pinned_memory():
        default_options |= {"pinned_max_round_threshold_mb": "32", "pinned_max_cached_size_mb": "32"}

    user_options = _user_allocator_options()
    options = [user_options] if user_options else []
    for key, value in default_options.items():
        if not re.search(rf"\b{key}\s*:", user_options):
            options.append(f"{key}:{value}")
    os.environ[_CUDA_ALLOCATOR_VARIABLE] = os.environ[_GENERIC_ALLOCATOR_VARIABLE] = ",".join(options)


def rounds_pinned_memory() -> bool:
    """Whether torch rounds DeepSpeed's pinned buffers up to a power of two, and keeps those that loading has freed.

    The allocator options that turn this off came with torch 2.13, and earlier versions refuse them.
    """
    return versions.release_version(versions.installed_version("torch") or "0") < Version("2.13")


def compile_caches() -> dict[str, Path]:
    """Return the current folder of each cache of compiled code, by the environment variable that moves it."""
    home = Path(os.path.expanduser("~"))
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    defaults = {
        "TORCH_EXTENSIONS_DIR": user_cache / "torch_extensions",
        _FLASH_4_CACHE_VARIABLE: user_cache / "flash_attention_cute_dsl",
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or home) / ".triton",
    }
    return {variable: Path(os.environ.get(variable) or default) for variable, default in defaults.items()}


def can_hold_code(folder: Path) -> bool:
    """Whether `folder`, which need not exist yet, is writable and on a local disk that allows execution."""
    folder = folder.absolute()
    nearest_existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    mount = mount_of(nearest_existing)
    return not mount.is_network and "noexec" not in mount.options and os.access(nearest_existing, os.W_OK)


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    """Silence every logger's warnings, and all messages below that level, inside the block."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(previous_level)


def import_deepspeed() -> Any:
    """Import DeepSpeed without its start-up messages, and return the module."""
    with no_warnings():
        import deepspeed
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed calls deprecated functions of torch.distributed, which users can do nothing about.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # On CPUs it would spend a minute compiling a shared-memory all-reduce that only its inference engine calls.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def _user_allocator_options() -> str:
    for variable in _ALLOCATOR_VARIABLES:
        if options := os.environ.get(variable, "").strip(" ,"):
            return options
    return ""


def _add_scripts_to_path() -> None:
    """Let torch find ninja, which is installed beside the interpreter. `srun /venv/bin/python` activates no venv."""
    scripts_folder = os.path.dirname(sys.executable)
    search_path = os.environ.get("PATH", os.defpath)
    if scripts_folder not in search_path.split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([scripts_folder, search_path])


def _move_compile_caches_to_local_disk() -> None:
    """Point each compile cache that cannot hold code to a private folder on this node.

    On a shared file system, nodes wait for each other's locks, and load code that was built for another node's CPU.
    """
    for variable, folder in compile_caches().items():
        if can_hold_code(folder):
            continue
        if local_folder := _private_local_folder():
            # Torch adds no Python or CUDA version to a folder that it is given, so environments must not share one.
            environment_id = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]
            os.environ[variable] = str(local_folder / environment_id / variable.lower())


def _private_local_folder() -> Path | None:
    """Find or create a folder on this node that only this user can write to."""
    for parent in map(Path, (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm")):
        if not can_hold_code(parent):
            continue
        folder = parent / f"ulysft-{os.getuid()}"
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            status = folder.lstat()
            # We load code from it, so a folder that another user made, or can write to, will not do.
            others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not others_can_write:
                return folder
    return None
