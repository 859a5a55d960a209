"""The losses of one tile of logits in plain PyTorch. `fusion/operations.py` has a compiled cross-entropy."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ulysft.batch import Teacher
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
    logits, softcap_slope = _transform_logits(logits, scale, softcap)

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


class Divergence(NamedTuple):
    """The KL divergence between a teacher and the model: KL(teacher || model), or with `reverse` the other way."""

    teacher: Teacher
    reverse: bool

    def tile(
        self, logits: Tensor, targets: slice, weights: Tensor | None, scale: float, softcap: float | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return what `plain_loss_tile` does, with the divergence as the loss, for a slice of this rank's targets."""
        teacher, input_dtype, vocab_size = self.teacher, logits.dtype, logits.shape[1]
        # Models with one tokenizer may pad their vocabularies to different sizes. The padding holds no tokens.
        common = slice(min(vocab_size, len(teacher.weight)))
        bias = None if teacher.bias is None else teacher.bias[common]
        teacher_logits = nn.functional.linear(teacher.hidden_states[targets], teacher.weight[common], bias)
        teacher_log_probs = _to_log_probs(_transform_logits(teacher_logits, teacher.scale, teacher.softcap)[0])
        del teacher_logits
        logits, softcap_slope = _transform_logits(logits[:, common], scale, softcap)
        predictions = logits.argmax(1, keepdim=True)
        log_probs = _to_log_probs(logits)

        log_ratios = log_probs - teacher_log_probs
        if self.reverse:
            probs = log_probs.exp_()
            losses = (probs * log_ratios).sum(1, keepdim=True)
            grad = log_ratios.sub_(losses).mul_(probs)
        else:
            teacher_probs = teacher_log_probs.exp_()
            losses = -log_ratios.mul_(teacher_probs).sum(1, keepdim=True)
            grad = log_probs.exp_().sub_(teacher_probs)
        if weights is None:
            return losses, predictions, None
        grad.mul_(weights * scale)
        if softcap_slope is not None:
            grad.mul_(softcap_slope)
        grad = grad.to(input_dtype)
        if common.stop < vocab_size:
            grad = nn.functional.pad(grad, (0, vocab_size - common.stop))
        return losses, predictions, grad


def _transform_logits(outputs: Tensor, scale: float, softcap: float | None) -> tuple[Tensor, Tensor | None]:
    """Return the logits for a head's raw `outputs`, which may be overwritten, and the slope of the cap, if any."""
    logits = outputs.to(accum_dtype(outputs.dtype))
    if scale != 1:
        logits.mul_(scale)
    if not softcap:
        return logits, None
    logits.div_(softcap).tanh_()
    softcap_slope = 1 - logits.square()
    return logits.mul_(softcap), softcap_slope


def _to_log_probs(logits: Tensor) -> Tensor:
    return logits.sub_(logits.logsumexp(1, keepdim=True))
