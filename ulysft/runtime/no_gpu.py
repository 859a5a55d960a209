"""Why PyTorch sees no GPU."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from ulysft.shipped import shipped

_VISIBLE = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# A driver's device file -> its maker. The last is that of Windows' subsystem for Linux.
_DRIVERS = {"dev/nvidiactl": "NVIDIA", "dev/kfd": "AMD", "dev/dxg": "NVIDIA"}
# PCI vendor and class. AMD's plain graphics are left out: many processors have one built in.
_CARDS = {("0x10de", "0x0300"): "NVIDIA", ("0x10de", "0x0302"): "NVIDIA"}
_CARDS |= {("0x1002", "0x0380"): "AMD", ("0x1002", "0x1200"): "AMD"}


class NoGpu(NamedTuple):
    cause: str
    hint: str
    present: bool  # the machine has GPUs all the same
    broken: bool = False  # and nobody has hidden them on purpose


def drivers(root: Path = Path("/")) -> list[str]:
    return [maker for file, maker in _DRIVERS.items() if (root / file).exists()]


def explain_no_gpu(cuda: str | None, hip: str | None, root: Path = Path("/")) -> NoGpu:
    """`cuda` and `hip` are the versions that PyTorch was built for."""
    makers, cards = drivers(root), _cards(root)
    if hidden := [name for name in _VISIBLE if os.environ.get(name) in ("", "-1", "NoDevFiles")]:
        hint = f"If this node has GPUs, unset {hidden[0]}, or ask SLURM for them with --gpus-per-node."
        return NoGpu(f"{hidden[0]} hides every GPU, so runs use the CPU.", hint, bool(makers or cards))
    if not makers and not cards:
        hint = "Enough for trials. Otherwise use a GPU node; docker needs --gpus all, or --device /dev/kfd for AMD."
        return NoGpu("No GPU driver is present, so runs use the CPU.", hint, False)
    if not makers:
        cause = f"The node has an {cards[0]} GPU, and its driver is not loaded or not in this container."
        hint = "Install or load the driver; docker needs --gpus all, or --device /dev/kfd for AMD."
    elif not ("NVIDIA" in makers and cuda) and not ("AMD" in makers and hip):
        stack = "CUDA" if makers[0] == "NVIDIA" else "ROCm"
        cause = f"The node has an {makers[0]} driver, and this PyTorch is built without {stack}."
        hint = f"Install PyTorch's {stack} build, as {shipped('docs', 'install.md')} shows."
    elif cuda:
        cause = f"PyTorch is built for CUDA {cuda}, and the driver gives it no GPU."
        hint = (
            f"Run nvidia-smi: it must list a GPU and CUDA {cuda.split('.')[0]} or later. If its CUDA is older, update "
            f"the driver, or install a PyTorch for that CUDA, as {shipped('docs', 'install.md')} shows."
        )
    else:
        cause = f"PyTorch is built for ROCm {hip}, and the driver gives it no GPU."
        hint = "Run rocminfo: it must list a GPU. Your user needs the render and video groups, for /dev/kfd."
    return NoGpu(cause, hint, present=True, broken=True)


def _cards(root: Path) -> list[str]:
    found = []
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError, KeyError):
            found.append(_CARDS[(device / "vendor").read_text()[:6], (device / "class").read_text()[:6]])
    return found
