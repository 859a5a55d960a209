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

# In the order in which torch looks for them. It reads one only, and torch 2.9 never the last.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_FLASH_4_CACHE = "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"


def prepare_environment() -> None:
    """Call before torch and DeepSpeed are imported. Calling it again changes nothing."""
    configure_allocator()
    # ninja is installed beside the interpreter, and `srun /venv/bin/python` activates no environment.
    scripts, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    if scripts not in path.split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([scripts, path])

    # flash-attn 4 would otherwise compile its kernels at every start, which takes about half a minute. Its default
    # folder is in /tmp, under a name that another user could take first.
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    os.environ.setdefault(_FLASH_4_CACHE, str(compile_caches()[_FLASH_4_CACHE]))

    # On a shared file system, nodes wait for each other's locks, and load code built for another node's CPU.
    for variable, folder in compile_caches().items():
        if not can_hold_code(folder) and (local := _private_local_folder()):
            # torch adds no Python or CUDA version to a folder that it is given, so each environment gets its own.
            environment = hashlib.sha256(os.fsencode(sys.prefix)).hexdigest()[:12]
            os.environ[variable] = str(local / environment / variable.lower())


def configure_allocator() -> None:
    """Add our keys to the user's, whose values stay. Call this before the first tensor is put on a GPU."""
    # Long rows make tensors of many sizes, and fixed segments would fragment.
    ours = {"expandable_segments": "True"}
    if not rounds_pinned_memory():
        ours |= {"pinned_max_round_threshold_mb": "32", "pinned_max_cached_size_mb": "32"}
    theirs = next((text for name in _ALLOCATOR_VARIABLES if (text := os.environ.get(name, "").strip(" ,"))), "")
    added = [f"{key}:{value}" for key, value in ours.items() if not re.search(rf"\b{key}\s*:", theirs)]
    for name in (_ALLOCATOR_VARIABLES[0], _ALLOCATOR_VARIABLES[-1]):
        os.environ[name] = ",".join(filter(None, [theirs, *added]))


def rounds_pinned_memory() -> bool:
    """Torch rounds DeepSpeed's pinned buffers up to a power of two, and keeps those that loading has freed.

    The keys that turn this off came with 2.13, and earlier versions refuse them.
    """
    return versions.release(versions.installed("torch") or "0") < Version("2.13")


def compile_caches() -> dict[str, Path]:
    """The variable that moves each cache -> where that cache is now."""
    env, home = os.environ, Path(os.path.expanduser("~"))
    user_cache = Path(env.get("XDG_CACHE_HOME") or home / ".cache")
    defaults = {
        "TORCH_EXTENSIONS_DIR": user_cache / "torch_extensions",
        _FLASH_4_CACHE: user_cache / "flash_attention_cute_dsl",
        "TRITON_CACHE_DIR": Path(env.get("TRITON_HOME") or home) / ".triton",
    }
    return {variable: Path(env.get(variable) or default) for variable, default in defaults.items()}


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


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)


def import_deepspeed() -> Any:
    with no_warnings():
        import deepspeed
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    # On CPUs it would spend a minute compiling a shared-memory all-reduce that only its inference engine calls.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed
