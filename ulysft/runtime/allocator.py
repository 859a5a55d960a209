"""The settings of torch's memory allocators that the plan counts on."""

import os
import re

from packaging.version import Version

from ulysft import versions

# In the order in which torch looks for them. It reads one only, and torch 2.9 never the last.
_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def configure_allocator() -> None:
    """Add our keys to the user's, whose values stay. Call this before the first tensor is put on a GPU."""
    # Long rows make tensors of many sizes, and fixed segments would fragment.
    ours = {"expandable_segments": "True"}
    if not rounds_pinned_memory():
        ours |= {"pinned_max_round_threshold_mb": "32", "pinned_max_cached_size_mb": "32"}
    theirs = next((text for name in _VARIABLES if (text := os.environ.get(name, "").strip(" ,"))), "")
    added = [f"{key}:{value}" for key, value in ours.items() if not re.search(rf"\b{key}\s*:", theirs)]
    for name in (_VARIABLES[0], _VARIABLES[-1]):
        os.environ[name] = ",".join(filter(None, [theirs, *added]))


def rounds_pinned_memory() -> bool:
    """Torch rounds DeepSpeed's pinned buffers up to a power of two, and keeps those that loading has freed.

    The keys that turn this off came with 2.13, and earlier versions refuse them.
    """
    return versions.release(versions.installed("torch") or "0") < Version("2.13")
