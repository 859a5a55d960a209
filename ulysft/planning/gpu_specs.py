"""The GPUs that the plan knows: their memory, and how fast they are taken to work."""

import re
from typing import NamedTuple

from ulysft.units import GIB

# The shares of a data sheet's numbers that real work is assumed to reach.
_MATMUL_SHARE, _COPY_SHARE = 0.65, 0.75
_HOST_ADAM_PARAMETERS_PER_SECOND = 2e9


class Rates(NamedTuple):
    """What one rank reaches, each second."""

    matmul: float  # floating-point operations
    attention: float  # the same, in the kernel, counting only the pairs that attend
    short_attention: float  # the same, on short examples and in narrow windows, which cuDNN does not get
    memory: float  # bytes of element-wise work
    host_link: float  # bytes to the host, or from it
    link: float  # bytes to the other ranks of its node
    network: float  # bytes to other nodes
    host_adam: float  # parameters of an offloaded update, for the whole node


class GpuSpec(NamedTuple):
    """A GPU as its maker's data sheet describes it. The two shares for attention are our assumptions."""

    memory: int
    bf16: float  # dense operations a second, accumulating in float32
    fp32: float
    bandwidth: float
    link: float  # one way, to the node's other GPUs; without NVLink, half of PCIe's rate
    pcie: float
    network: float  # of the adapter that each GPU usually has
    attention: float  # the share of `bf16` that the best kernel reaches on long rows
    short_attention: float  # the share that PyTorch's flash attention reaches on short blocks

    @property
    def has_own_link(self) -> bool:
        """Whether NVLink or Infinity Fabric connects the node's GPUs, and not PCIe."""
        return self.link > self.pcie

    def rates(self, bf16: bool) -> Rates:
        peak = self.bf16 if bf16 else self.fp32
        return Rates(
            matmul=_MATMUL_SHARE * peak,
            attention=self.attention * peak,
            short_attention=self.short_attention * peak,
            memory=_COPY_SHARE * self.bandwidth,
            host_link=_COPY_SHARE * self.pcie,
            link=_COPY_SHARE * self.link,
            network=_COPY_SHARE * self.network,
            host_adam=_HOST_ADAM_PARAMETERS_PER_SECOND,
        )


GPU_SPECS = {
    "a100": GpuSpec(80 * GIB, 312e12, 19.5e12, 2.04e12, 300e9, 32e9, 25e9, 0.6, 0.45),
    "h100": GpuSpec(80 * GIB, 989e12, 67e12, 3.35e12, 450e9, 64e9, 50e9, 0.55, 0.25),
    "h200": GpuSpec(140 * GIB, 989e12, 67e12, 4.8e12, 450e9, 64e9, 50e9, 0.55, 0.25),
    "b200": GpuSpec(179 * GIB, 2250e12, 75e12, 7.7e12, 900e9, 64e9, 50e9, 0.5, 0.13),
    "mi300x": GpuSpec(192 * GIB, 1307e12, 163e12, 5.3e12, 448e9, 64e9, 50e9, 0.25, 0.15),
    "l40s": GpuSpec(45 * GIB, 362e12, 91.6e12, 864e9, 16e9, 32e9, 12.5e9, 0.5, 0.4),
    "rtx4090": GpuSpec(24 * GIB, 165e12, 82.6e12, 1008e9, 16e9, 32e9, 1.25e9, 0.8, 0.65),
    "rtx5090": GpuSpec(32 * GIB, 209.5e12, 104.8e12, 1792e9, 32e9, 64e9, 1.25e9, 0.8, 0.65),
    "rtxpro6000": GpuSpec(95 * GIB, 504e12, 125e12, 1792e9, 32e9, 64e9, 12.5e9, 0.6, 0.45),
}
DEFAULT_GPU = "h100"
LARGEST_MEMORY = 288 * GIB  # of any card on sale


def gpu_spec_named(name: str) -> GpuSpec | None:
    """Find a GPU by a driver's or a site's name for it, such as `NVIDIA GeForce RTX 4090` or `nvidia_a100_80gb`."""
    words = re.split(r"[^a-z0-9]+", name.lower())
    if {"nvl", "laptop"} & set(words):  # These forms have other memory.
        return None
    phrases = {"".join(words[start : start + count]) for start in range(len(words)) for count in (1, 2, 3)}
    return next((card for key, card in GPU_SPECS.items() if key in phrases), None)
