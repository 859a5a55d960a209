"""Holds what a layer takes besides its hidden states, and hands it out for one tile of tokens at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

Tokens = slice | Tensor


@dataclass(frozen=True)
class TokenValues:
    """A nested value, such as a layer's arguments, for all of this rank's tokens. It is flattened into its leaves."""

    leaves: list[Any]
    structure: TreeSpec
    token_axes: Sequence[int | None] = ()  # For each leaf, the dimension that counts tokens, if it has one.
    _grad_sums: dict[int, Tensor] = field(default_factory=dict, init=False)  # By the index of their leaves.

    @classmethod
    def of(cls, value: Any) -> Self:
        """Flatten a value whose token axes are not known yet."""
        return cls(*tree_flatten(value))

    @property
    def value(self) -> Any:
        """The nested value, for all tokens."""
        return tree_unflatten(self.leaves, self.structure)

    @property
    def trainable_indexes(self) -> list[int]:
        """The indexes of the leaves that need a gradient, such as Gemma 4's embeddings for each layer."""
        return [index for index, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]

    def at(self, tokens: Tokens) -> tuple[Any, list[Tensor]]:
        """Return the nested value at these tokens, and its leaves that need a gradient, cut from their graphs."""
        leaves = [
            leaf if self.token_axes[index] is None else leaf[self._subscript(index, tokens)]
            for index, leaf in enumerate(self.leaves)
        ]
        for index in self.trainable_indexes:
            leaves[index] = leaves[index].detach().requires_grad_()
        return tree_unflatten(leaves, self.structure), [leaves[index] for index in self.trainable_indexes]

    def add_grad(self, leaf_index: int, tokens: Tokens, grad: Tensor) -> None:
        """Add a tile's part to the gradient of a leaf."""
        self.grad(leaf_index)[self._subscript(leaf_index, tokens)] += grad

    def grad(self, leaf_index: int) -> Tensor:
        """Return the sum of a leaf's gradients so far."""
        if leaf_index not in self._grad_sums:
            self._grad_sums[leaf_index] = torch.zeros_like(self.leaves[leaf_index])
        return self._grad_sums[leaf_index]

    def pop_grads(self) -> list[Tensor]:
        """Return the gradient of each leaf that needs one, and forget the sums."""
        grads = [self.grad(index) for index in self.trainable_indexes]
        self._grad_sums.clear()
        return grads

    # The remaining methods are for a value that one layer computes, and shares with later layers.

    def empty_like(self, tokens: int, dtype: torch.dtype, device: torch.device) -> Self:
        """Allocate room for a value like this traced one, for so many tokens. Its floating-point leaves get `dtype`."""
        leaves = list(self.leaves)
        for index, axis in enumerate(self.token_axes):
            if axis is not None:
                shape = list(leaves[index].shape)
                shape[axis] = tokens
                is_float = leaves[index].is_floating_point()
                leaf_dtype = dtype if is_float else leaves[index].dtype
                leaves[index] = torch.empty(shape, dtype=leaf_dtype, device=device, requires_grad=is_float)
        return replace(self, leaves=leaves)

    @property
    def nbytes(self) -> int:
        """The size of the leaves that have a token axis."""
        return sum(leaf.nbytes for leaf, axis in zip(self.leaves, self.token_axes, strict=True) if axis is not None)

    def store(self, tokens: slice, tile_value: Any) -> None:
        """Copy in the nested value that a layer has computed for one tile."""
        for index, tile_leaf in enumerate(tree_leaves(tile_value)):
            if self.token_axes[index] is not None:
                self.leaves[index].detach()[self._subscript(index, tokens)] = tile_leaf.detach()

    def trainable_leaves_of(self, tile_value: Any) -> list[Tensor]:
        """Return the leaves of a tile's nested value that stand for those which need a gradient."""
        tile_leaves = tree_leaves(tile_value)
        return [tile_leaves[index] for index in self.trainable_indexes]

    def grads_at(self, tokens: slice) -> list[Tensor]:
        """Return the gradient of each leaf that needs one, at these tokens."""
        return [self.grad(index)[self._subscript(index, tokens)] for index in self.trainable_indexes]

    def _subscript(self, leaf_index: int, tokens: Tokens) -> tuple[Any, ...]:
        """Return the subscript that selects these tokens from a leaf, or all of a leaf that has no token axis."""
        axis = self.token_axes[leaf_index]
        if axis is None:
            return (...,)
        return (slice(None),) * axis + (tokens,)
