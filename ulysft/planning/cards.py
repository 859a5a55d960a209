"""The GPUs that the plan knows: their memory, and how fast they are taken to work."""

import re
from typing import NamedTuple

from ulysft.units import GIB


class Rates(NamedTuple):
    """What one rank reaches, each second."""

    matmul: float  # floating-point operations
    attention: float  # the same, in the kernel, counting only the pairs that attend
    memory: float  # bytes of element-wise work
    host_link: float  # bytes to the host, or from it
    link: float  # bytes to the other ranks of its node
    network: float  # bytes to other nodes
    host_adam: float  # parameters of an offloaded update, for the whole node


class Card(NamedTuple):
    """From the makers' data sheets, but for `attention`."""

    memory: int
    bf16: float  # dense operations a second
    fp32: float
    bandwidth: float
    link: float  # one way
    pcie: float
    network: float  # of the adapter that each GPU usually has
    attention: float  # the share of `bf16` that the best kernel reaches on long rows

    def rates(self, bf16: bool) -> Rates:
        """Assumed: matrix products reach 65% of the peak, and copies 75% of a bandwidth."""
        peak = self.bf16 if bf16 else self.fp32
        copies = (0.75 * rate for rate in (self.bandwidth, self.pcie, self.link, self.network))
        return Rates(0.65 * peak, self.attention * peak, *copies, 2e9)  # type: ignore[call-arg]


CARDS = {
    "a100": Card(80 * GIB, 312e12, 19.5e12, 2.04e12, 300e9, 32e9, 25e9, 0.6),
    "h100": Card(80 * GIB, 989e12, 67e12, 3.35e12, 450e9, 64e9, 50e9, 0.55),
    "h200": Card(140 * GIB, 989e12, 67e12, 4.8e12, 450e9, 64e9, 50e9, 0.55),
    "b200": Card(179 * GIB, 2250e12, 75e12, 7.7e12, 900e9, 64e9, 50e9, 0.5),
    "mi300x": Card(192 * GIB, 1307e12, 163e12, 5.3e12, 448e9, 64e9, 50e9, 0.25),
}
DEFAULT_CARD = "h100"
LARGEST_MEMORY = 288 * GIB  # of any card on sale


def card_named(name: str) -> Card | None:
    """By a site's name, such as `nvidia_a100_80gb`. The NVL forms have other memory."""
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    return next((card for known, card in CARDS.items() if known in words and "nvl" not in words), None)
