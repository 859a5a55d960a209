"""Recognizes values that are part of the keys, so that a kernel reads both, and adds to both gradients, in one go."""

from torch import Tensor


def is_start_of(part: Tensor, whole: Tensor) -> bool:
    """Return whether `part` is the view `whole[..., :n]`. Both are [keys, key/value heads, dim]."""
    return (
        part.untyped_storage() is whole.untyped_storage()
        and part.storage_offset() == whole.storage_offset()
        and part.shape[-1] <= whole.shape[-1]
        # The stride of a dimension of size 1 means nothing, and views of one tensor can differ in it.
        and all(part.stride(dim) == whole.stride(dim) for dim in (0, 1) if whole.shape[dim] > 1)
    )
