"""The cross-entropy of one tile of logits in plain PyTorch. `fusion/operations.py` has its compiled counterpart."""

import torch
from torch import Tensor

from ulysft.mixers.base import accum_dtype


def plain_loss_tile(
    logits: Tensor, labels: Tensor, weights: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each token's loss, the model's most likely token, and the gradient of the weighted losses.

    `logits` is the head's raw output, [tokens, vocabulary], and may be overwritten. The model's own logits are
    `softcap * tanh(scale * logits / softcap)`. The gradient is that of the raw output, or None if there are no
    `weights`. All other tensors are [tokens, 1].
    """
    input_dtype = logits.dtype
    # From here on every step works in place, so that only one float32 copy of the tile exists.
    logits = logits.to(accum_dtype(input_dtype))
    if scale != 1:
        logits.mul_(scale)
    softcap_slope = None
    if softcap:
        logits.div_(softcap).tanh_()
        softcap_slope = 1 - logits.square()
        logits.mul_(softcap)

    max_logits, predictions = logits.max(1, keepdim=True)
    logits.sub_(max_logits)
    label_logits = logits.gather(1, labels)
    exponentials = logits.exp_()
    normalizer = exponentials.sum(1, keepdim=True)

    grad = None
    if weights is not None:
        grad = exponentials.div_(normalizer)  # The gradient is the softmax, minus one at the label.
        grad.scatter_add_(1, labels, torch.full_like(label_logits, -1))
        grad.mul_(weights * scale)
        if softcap_slope is not None:
            grad.mul_(softcap_slope)
        grad = grad.to(input_dtype)
    return normalizer.log() - label_logits, predictions, grad
