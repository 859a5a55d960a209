"""What the two kernels of indexed attention must compute.

The caller passes a chunk of its queries and all keys. The gradient of a tensor `x` is called `dx`.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

# In a list of keys, this marks a place that holds no key.
NO_KEY = -1


class SparseSizes(NamedTuple):
    """The sizes that a `SparseKernel` is called with."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    lists: int  # The lists of keys for each query: one for all heads, or one for each key/value head.
    keys_per_query: int
    # Whether the values are a view of the keys' first `value_dim` elements, as in latent attention.
    values_in_keys: bool


class SparseKernel(ABC):
    """Softmax attention in which each query has a list of keys of its own.

    `q` is [queries, heads, key dim], `k` is [keys, key/value heads, key dim], and `v` is [keys, key/value heads, value
    dim]. `indexes` is int32 [queries, lists, keys per query]. No list names a key twice, and `NO_KEY` may be anywhere
    in it. Only the last dimension of each tensor is sure to be contiguous.
    """

    title: str  # Its name in messages.

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, indexes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Return the output, and the log-sum-exp of the scores as [queries, heads] in at least float32.

        A query without any key gets zeros, and a log-sum-exp of minus infinity.
        """

    @abstractmethod
    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        indexes: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        dk: Tensor,
        dv: Tensor,
    ) -> Tensor:
        """Return dq, and add to `dk` and `dv`, which are in at least float32.

        If `v` is a view of `k`, so is `dv` of `dk`. The caller may have merged an attention sink into `out` and `lse`.
        """


class ScoreSizes(NamedTuple):
    """The sizes that a `ScoreKernel` is called with."""

    heads: int
    dim: int
    block_size: int | None  # The keys in a block if `block_scores` is used, or None if `relu_scores` is.


class ScoreKernel(ABC):
    """Computes an indexer's scores in float32, without a tensor that has a score for each head and key.

    `q` is [queries, heads, dim]. Nothing is masked, and no gradient is needed.
    """

    title: str  # Its name in messages.

    @abstractmethod
    def relu_scores(self, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        """Return the sum over the heads of `weights * relu(q . key)`, as [queries, keys].

        `weights` is float32 [queries, heads], and `keys` is [keys, dim].
        """

    @abstractmethod
    def block_scores(self, q: Tensor, blocks: Tensor) -> Tensor:
        """Return each head's largest `q . key` in each block, as [queries, heads, blocks].

        `blocks` is [blocks, keys in a block, dim].
        """
