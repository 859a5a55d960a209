"""What the kinds of recurrent layer have in common, and the little in which they differ.

Each begins with a short causal convolution. All but the plain convolution then run a rule, which carries a state of
[key dim, value dim] for each head from token to token. Several heads may share their queries and keys.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ulysft.mixers.base import MixerShape
from ulysft.mixers.recurrent.pieces import Sequences


class Rule(ABC):
    """A kernel for the recurrence. At each token a head's state decays by exp(g), is written to, and is read with q.

    - Without `beta`, the product of k and v is added to the state. That is Mamba-2's rule.
    - With `beta`, the state's value for k moves towards v by that fraction. That is the delta rule, which also
      L2-normalizes the queries and keys, and scales the queries by key dim ** -0.5.
    """

    title: str  # Its name in messages.
    chunk = 64  # It works on each sequence in chunks of this many tokens.

    @abstractmethod
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and each sequence's last state. Autograd must be able to differentiate both.

        q and k are [tokens, key heads, key dim], and v is [tokens, heads, value dim]. `beta` and `g` are
        [tokens, heads, 1], but KDA's `g` has an entry for each channel of the keys. `states`, from which the sequences
        start, are [sequences, heads, key dim, value dim]. `states` and `g` are float32.
        """


class ScanInput(NamedTuple):
    """The layout of one input of a scan, which is [tokens, heads, dim]."""

    dim: int
    convolved: bool = False
    per_key_head: bool = False  # It has an entry for each key head, and not for each head.
    dtype: torch.dtype | None = None  # None stands for the model's dtype.


@dataclass(frozen=True)
class ScanShape(MixerShape):
    """The sizes of a recurrent layer. `heads` counts its value heads, each of which has a state."""

    kind: ScanKind
    key_heads: int  # Mamba-2 calls these groups.
    key_dim: int  # Mamba-2 calls this the state size.
    value_dim: int
    conv_size: int
    conv_has_silu: bool

    @property
    def inputs(self) -> tuple[ScanInput, ...]:
        """The scan's inputs. The convolved ones come first, in the order of the convolution's channels."""
        return self.kind.inputs(self.key_dim, self.value_dim)

    def heads_of(self, scan_input: ScanInput) -> int:
        """Return the number of heads that this input has."""
        return self.key_heads if scan_input.per_key_head else self.heads

    @property
    def conv_channels(self) -> list[int]:
        """The number of the convolution's channels that belong to each convolved input."""
        return [self.heads_of(scan_input) * scan_input.dim for scan_input in self.inputs if scan_input.convolved]

    @property
    def head_dim(self) -> int:
        return max(self.key_dim, self.value_dim)

    @property
    def output_size(self) -> int:
        return self.heads * self.value_dim


class ScanKind(ABC):
    """A kind of recurrent layer: its inputs, and what it computes from them after the convolution."""

    title: ClassVar[str]
    # The matrix products of a token with its head's state. Without any, the kind needs no `Rule`.
    state_products: ClassVar[int]
    has_beta: ClassVar[bool] = False

    def decay_dim(self, key_dim: int) -> int:
        """Return the number of decay rates that a head has for a token."""
        return 1

    @abstractmethod
    def inputs(self, key_dim: int, value_dim: int) -> tuple[ScanInput, ...]:
        """Return what `ScanShape.inputs` does."""

    @abstractmethod
    def run(
        self, rule: Rule, inputs: Sequence[Tensor], weights: Sequence[Tensor], states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        """Return the output and the last states. `weights` are those after the convolution's, each [heads, 1]."""


@dataclass(frozen=True)
class GatedDeltaNet(ScanKind):
    """The delta rule with one decay rate for each head. Its inputs are q, k, v, g and beta, and it has no weights."""

    title = "Gated DeltaNet"
    state_products = 3  # A token reads the state with its key, writes it, and reads it with its query.
    has_beta = True

    def inputs(self, key_dim: int, value_dim: int) -> tuple[ScanInput, ...]:
        key = ScanInput(key_dim, convolved=True, per_key_head=True)
        decay = ScanInput(self.decay_dim(key_dim), dtype=torch.float32)
        return key, key, ScanInput(value_dim, convolved=True), decay, ScanInput(1)

    def run(
        self, rule: Rule, inputs: Sequence[Tensor], weights: Sequence[Tensor], states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        q, k, v, g, beta = inputs
        return rule(q, k, v, g, beta, states, sequences)


@dataclass(frozen=True)
class KimiDeltaAttention(GatedDeltaNet):
    """Gated DeltaNet with a decay rate for each channel of the keys."""

    title = "KDA"

    def decay_dim(self, key_dim: int) -> int:
        return key_dim


@dataclass(frozen=True)
class Mamba2(ScanKind):
    """Mamba-2. Its inputs are x, B, C, the raw time step dt and the output's gate z. Its weights are A, dt_bias and D.

    One projection makes all five inputs. Because the scan applies the gate, the layer's second half does not have to
    compute that projection, the layer's largest, once more.
    """

    title = "Mamba-2"
    state_products = 2

    time_step_limit: tuple[float, float] = (0.0, float("inf"))

    def inputs(self, key_dim: int, value_dim: int) -> tuple[ScanInput, ...]:
        key = ScanInput(key_dim, convolved=True, per_key_head=True)
        return ScanInput(value_dim, convolved=True), key, key, ScanInput(1), ScanInput(value_dim)

    def run(
        self, rule: Rule, inputs: Sequence[Tensor], weights: Sequence[Tensor], states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        x, keys, queries, raw_time_step, gate = inputs
        decay_rate, time_step_bias, skip_weight = weights
        time_step = F.softplus(raw_time_step + time_step_bias).clamp(*self.time_step_limit)
        values = (x * time_step).to(x.dtype)
        out, states = rule(queries, keys, values, decay_rate * time_step, None, states, sequences)
        return (torch.addcmul(out, x, skip_weight) * F.silu(gate)).to(x.dtype), states


@dataclass(frozen=True)
class ShortConvolution(ScanKind):
    """The convolution alone, as in LFM2. Its heads are just groups of channels, and its states are empty."""

    title = "a short convolution"
    state_products = 0

    def inputs(self, key_dim: int, value_dim: int) -> tuple[ScanInput, ...]:
        return (ScanInput(value_dim, convolved=True),)

    def run(
        self, rule: Rule, inputs: Sequence[Tensor], weights: Sequence[Tensor], states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        return inputs[0], states
