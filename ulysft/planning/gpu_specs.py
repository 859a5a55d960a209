"""The GPUs that the plan knows: their memory, and how fast they are assumed to work."""

import re
from typing import NamedTuple

from ulysft.units import GIB

# The shares of a data sheet's numbers that real work is assumed to reach.
_MATMUL_SHARE = 0.65
_COPY_SHARE = 0.75
_HOST_ADAM_PARAMETERS_PER_SECOND = 2e9
# A key of `GPU_SPECS` is spread over at most this many words of a GPU's name, as in `RTX PRO 6000`.
_MAX_WORDS_IN_KEY = 3


class Rates(NamedTuple):
    """How much work one rank really does in a second."""

    matmul: float  # Floating-point operations in matrix products.
    attention: float  # Operations in the attention kernel, counting only the pairs that attend.
    short_attention: float  # The same on short examples and in narrow windows, which cuDNN does not get.
    memory_bandwidth: float  # Bytes read or written by element-wise work.
    host_link: float  # Bytes to the host, or from it.
    link: float  # Bytes to the other ranks of its node.
    network: float  # Bytes to other nodes.
    host_adam: float  # Parameters in an offloaded update, for the whole node.


class GpuSpec(NamedTuple):
    """A GPU as its maker's data sheet describes it. The two shares for attention are our assumptions."""

    memory: int
    bf16_flops: float  # Dense operations a second, accumulating in float32.
    fp32_flops: float
    bandwidth: float  # Bytes a second to the GPU's own memory.
    link: float  # Bytes a second, one way, to the node's other GPUs. Without NVLink, it is half of PCIe's rate.
    pcie: float  # Bytes a second, one way, to the host.
    network: float  # Bytes a second through the adapter that each GPU usually has.
    attention_share: float  # The share of the peak that the best kernel reaches on long rows.
    short_attention_share: float  # The share that PyTorch's flash attention reaches on short blocks.
    has_fp8: bool = True

    @property
    def has_dedicated_link(self) -> bool:
        """Whether NVLink or Infinity Fabric connects the node's GPUs, and not PCIe."""
        return self.link > self.pcie

    def rates(self, bf16: bool) -> Rates:
        """Return the rates that training is assumed to reach, in bf16 or else in fp32."""
        peak = self.bf16_flops if bf16 else self.fp32_flops
        return Rates(
            matmul=_MATMUL_SHARE * peak,
            attention=self.attention_share * peak,
            short_attention=self.short_attention_share * peak,
            memory_bandwidth=_COPY_SHARE * self.bandwidth,
            host_link=_COPY_SHARE * self.pcie,
            link=_COPY_SHARE * self.link,
            network=_COPY_SHARE * self.network,
            host_adam=_HOST_ADAM_PARAMETERS_PER_SECOND,
        )


GPU_SPECS = {
    "a100": GpuSpec(80 * GIB, 312e12, 19.5e12, 2.04e12, 300e9, 32e9, 25e9, 0.6, 0.45, has_fp8=False),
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
LARGEST_MEMORY = 288 * GIB  # No GPU on sale has more.


def gpu_spec_named(name: str) -> GpuSpec | None:
    """Find a GPU by a driver's or a site's name for it, such as `NVIDIA GeForce RTX 4090` or `nvidia_a100_80gb`."""
    words = re.split(r"[^a-z0-9]+", name.lower())
    if {"nvl", "laptop"} & set(words):  # These forms have other memory.
        return None
    phrases: set[str] = set()
    for count in range(1, _MAX_WORDS_IN_KEY + 1):
        phrases.update("".join(words[start : start + count]) for start in range(len(words)))
    return next((gpu_spec for key, gpu_spec in GPU_SPECS.items() if key in phrases), None)
