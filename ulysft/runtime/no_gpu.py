"""Works out why PyTorch sees no GPU, from the drivers' device files and the PCI bus."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from ulysft.shipped import shipped

_VISIBLE_DEVICES_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_VALUES_THAT_HIDE_ALL = ("", "-1", "NoDevFiles")
_VENDOR_BY_DRIVER_FILE = {
    "dev/nvidiactl": "NVIDIA",
    "dev/kfd": "AMD",
    "dev/dxg": "NVIDIA",  # This is the driver of Windows' subsystem for Linux.
}
# The keys are a PCI vendor id and a device class. AMD's plain graphics are left out: many processors have one built in.
_VENDOR_BY_PCI_ID = {
    ("0x10de", "0x0300"): "NVIDIA",
    ("0x10de", "0x0302"): "NVIDIA",
    ("0x1002", "0x0380"): "AMD",
    ("0x1002", "0x1200"): "AMD",
}
_PCI_ID_LENGTH = len("0x0000")

_DOCKER_HINT = "A docker container needs --gpus all for NVIDIA GPUs, or --device /dev/kfd for AMD GPUs."


class NoGpuDiagnosis(NamedTuple):
    """Why PyTorch sees no GPU, and what to do about it."""

    cause: str
    hint: str
    has_gpus: bool  # The machine does have GPUs.
    is_broken: bool = False  # It has GPUs, and nobody has hidden them on purpose.


def drivers(root: Path = Path("/")) -> list[str]:
    """Return the vendors whose GPU drivers are loaded."""
    return [vendor for file, vendor in _VENDOR_BY_DRIVER_FILE.items() if (root / file).exists()]


def explain_no_gpu(cuda: str | None, hip: str | None, root: Path = Path("/")) -> NoGpuDiagnosis:
    """Diagnose a PyTorch that sees no GPU. `cuda` and `hip` are the versions that it was built for."""
    driver_vendors = drivers(root)
    gpu_vendors = _vendors_on_pci_bus(root)
    has_gpus = bool(driver_vendors or gpu_vendors)
    for variable in _VISIBLE_DEVICES_VARIABLES:
        if os.environ.get(variable) in _VALUES_THAT_HIDE_ALL:
            hint = f"If this node has GPUs, unset {variable}. Under SLURM, request GPUs with --gpus-per-node."
            return NoGpuDiagnosis(f"{variable} hides every GPU, so training runs on the CPU.", hint, has_gpus=has_gpus)
    if not has_gpus:
        hint = (
            f"The CPU is enough for trying out small models. For real training, use a machine with GPUs. {_DOCKER_HINT}"
        )
        return NoGpuDiagnosis("No GPU driver was found, so training runs on the CPU.", hint, has_gpus=False)

    torch_fits_driver = ("NVIDIA" in driver_vendors and cuda) or ("AMD" in driver_vendors and hip)
    if not driver_vendors:
        cause = (
            f"The node has an {gpu_vendors[0]} GPU, but its driver is not loaded, or is not visible in this container."
        )
        hint = f"Install or load the GPU driver. {_DOCKER_HINT}"
    elif not torch_fits_driver:
        platform = "CUDA" if driver_vendors[0] == "NVIDIA" else "ROCm"
        cause = f"The node has an {driver_vendors[0]} driver, but the installed PyTorch is built without {platform}."
        hint = f"Install PyTorch's {platform} build, as {shipped('docs', 'getting-started', 'installation.md')} shows."
    elif cuda:
        cause = f"PyTorch is built for CUDA {cuda}, but it finds no usable GPU."
        hint = (
            f"Check that `nvidia-smi` lists a GPU, and shows CUDA {cuda.split('.')[0]} or later. If it shows an older "
            "version, update the driver, or install a PyTorch build for that version, as "
            f"{shipped('docs', 'getting-started', 'installation.md')} shows."
        )
    else:
        cause = f"PyTorch is built for ROCm {hip}, but it finds no usable GPU."
        hint = (
            "Check that `rocminfo` lists a GPU. To access /dev/kfd, your user must be in the render and video groups."
        )
    return NoGpuDiagnosis(cause, hint, has_gpus=True, is_broken=True)


def _vendors_on_pci_bus(root: Path) -> list[str]:
    """Return the vendor of each GPU on the PCI bus, whether or not it has a driver."""
    vendors = []
    for device in root.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):
            vendor_id = (device / "vendor").read_text()[:_PCI_ID_LENGTH]
            device_class = (device / "class").read_text()[:_PCI_ID_LENGTH]
            if vendor := _VENDOR_BY_PCI_ID.get((vendor_id, device_class)):
                vendors.append(vendor)
    return vendors
