"""The rules in plain PyTorch, as matrix products on chunks of tokens. Everything is computed in float32.

Inside a chunk, tokens see each other through a [chunk, chunk] matrix, as in attention. Only the state at each chunk's
end is computed in a loop.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.shape import Rule

L2_NORM_EPS = 1e-6
# A stronger decay is far below float32's rounding. It would lead to denormal numbers, on which CPUs are very slow.
_MIN_LOG_DECAY = -30.0
# The log of a decay is positive only from a later token to an earlier one. Those entries are clamped before they are
# masked, because masking inf would give NaN.
_MAX_LOG_DECAY = 1.0


class TorchRule(Rule):
    """The rule for CPUs, and the fallback on a GPU. Sequences with the same number of chunks run as one batch."""

    title = "the PyTorch scan"

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        inputs = [q, k, v, g] if beta is None else [q, k, v, g, beta]
        lengths = list(sequences.lengths)
        if len(lengths) == 1:
            out, states = self._run_batch([tensor[None] for tensor in inputs], states)
            return out.squeeze(0), states

        indexes_by_chunk_count = defaultdict(list)
        for index, length in enumerate(lengths):
            indexes_by_chunk_count[math.ceil(length / self.chunk)].append(index)
        split_inputs = [tensor.split(lengths) for tensor in inputs]
        initial_states = states.unbind()
        outs, last_states = {}, {}
        for indexes in indexes_by_chunk_count.values():
            padded = [pad_sequence([parts[index] for index in indexes], batch_first=True) for parts in split_inputs]
            batch_out, batch_states = self._run_batch(padded, torch.stack([initial_states[index] for index in indexes]))
            for index, out, last_state in zip(indexes, batch_out, batch_states, strict=True):
                outs[index] = out[: lengths[index]]
                last_states[index] = last_state
        in_order = range(len(lengths))
        return torch.cat([outs[index] for index in in_order]), torch.stack([last_states[index] for index in in_order])

    def _run_batch(self, inputs: Sequence[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        """Run inputs of [batch, tokens, heads, dim]. They can be padded, as a token of zeros changes no state."""
        tokens, dtype = inputs[0].shape[1], inputs[0].dtype
        if padding := -tokens % self.chunk:
            inputs = [F.pad(tensor, (0, 0, 0, 0, 0, padding)) for tensor in inputs]
        # Each becomes [chunks, batch, heads, chunk, dim].
        q, k, v, g, *beta = (
            tensor.unflatten(1, (-1, self.chunk)).permute(1, 0, 3, 2, 4).contiguous().float() for tensor in inputs
        )
        log_decay = g.cumsum(-2)  # From the start of the chunk.
        if beta:
            out, states = _delta_rule(q, k, v, log_decay, beta[0], states)
        else:
            out, states = _additive_rule(q, k, v, log_decay, states)
        out = out.permute(1, 0, 3, 2, 4).flatten(1, 2)
        return (out[:, :tokens] if padding else out).to(dtype), states


def _additive_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """Mamba-2's rule. The heads that share a key head are laid side by side, so q and k are never repeated."""
    key_heads = k.shape[2]
    v, log_decay = (tensor.unflatten(2, (key_heads, -1)) for tensor in (v, log_decay))
    scores = (q @ k.mT).tril().unsqueeze(3)
    within_chunk = (scores * _decay(log_decay - log_decay.mT)) @ v

    # From here on, tensors are [chunks, batch, key heads, chunk or key dim, heads of the key head, value dim].
    v, log_decay = v.transpose(3, 4), log_decay.transpose(3, 4).contiguous()
    chunk_log_decay = log_decay[:, :, :, -1:]
    written = k.mT @ (_decay(chunk_log_decay - log_decay) * v).flatten(4)
    state = states.unflatten(1, (key_heads, -1)).transpose(2, 3).contiguous()
    read = []
    for chunk_q, chunk_written, chunk_decay in zip(q, written, _decay(chunk_log_decay), strict=True):
        read.append(chunk_q @ state.flatten(3))
        state = torch.addcmul(chunk_written.view(state.shape), state, chunk_decay)
    from_state = torch.stack(read).view(v.shape) * _decay(log_decay)
    out = within_chunk + from_state.transpose(3, 4)
    return out.flatten(2, 3), state.transpose(2, 3).flatten(1, 2)


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """The rule of Gated DeltaNet and KDA.

    What a token writes depends on what the earlier tokens of its chunk have written. That is a triangular system of
    equations, whose matrix does not depend on the state, and so is inverted for all chunks at once.
    """
    q, k = (tensor * (tensor.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt() for tensor in (q, k))
    q = q * q.shape[-1] ** -0.5
    if v.shape[2] != k.shape[2]:
        q, k = (tensor.repeat_interleave(v.shape[2] // k.shape[2], dim=2) for tensor in (q, k))
    scores, key_overlaps = _decayed_products([q, k], k, log_decay)
    solution = torch.linalg.solve_triangular(
        key_overlaps * beta, torch.diag_embed(beta.squeeze(-1)), upper=False, unitriangular=True
    )

    since_start = _decay(log_decay)
    chunk_log_decay = log_decay[..., -1:, :]
    writing_keys = (k * _decay(chunk_log_decay - log_decay)).mT
    chunks = (q * since_start, k * since_start, writing_keys, v, scores, solution, _decay(chunk_log_decay).mT)
    outs = []
    for query, reading_key, writing_key, value, chunk_scores, chunk_solution, chunk_decay in zip(*chunks, strict=True):
        written = chunk_solution @ (value - reading_key @ state)
        outs.append(query @ state + chunk_scores @ written)
        state = torch.addcmul(writing_key @ written, state, chunk_decay)
    return torch.stack(outs), state


def _decayed_products(readers: Sequence[Tensor], k: Tensor, log_decay: Tensor) -> list[Tensor]:
    """For each of `readers`, return the lower triangle of its products with k, with each key decayed up to the reader.

    A decay for each channel must be applied before the product, as one factor on either side. So that neither factor
    overflows, both are measured from a token between the two. The triangle is built by doubling: two neighboring
    triangles are joined by the square between them, whose decays are measured from the earlier one's last token.
    """
    if log_decay.shape[-1] == 1:
        decay = _decay(log_decay - log_decay.mT).tril()
        return [(reader @ k.mT) * decay for reader in readers]

    def halves(tensor: Tensor, size: int) -> tuple[Tensor, ...]:
        return tensor.unflatten(-2, (-1, 2, size)).unbind(-3)

    triangles = [(reader * k).sum(-1, keepdim=True) for reader in readers]  # Each is [..., chunk, size].
    size = 1
    while size < k.shape[-2]:
        earlier_log_decay, later_log_decay = halves(log_decay, size)
        between = earlier_log_decay[..., -1:, :]
        earlier_keys = halves(k, size)[0] * _decay(between - earlier_log_decay)
        later_decay = _decay(later_log_decay - between)
        for index, reader in enumerate(readers):
            square = (halves(reader, size)[1] * later_decay) @ earlier_keys.mT
            earlier, later = halves(triangles[index], size)
            joined = torch.cat([F.pad(earlier, (0, size)), torch.cat([square, later], dim=-1)], dim=-2)
            triangles[index] = joined.flatten(-3, -2)
        size *= 2
    return triangles


def _decay(log_decay: Tensor) -> Tensor:
    return F.hardtanh(log_decay, _MIN_LOG_DECAY, _MAX_LOG_DECAY).exp_()
