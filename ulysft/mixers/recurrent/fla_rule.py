"""The rules in the Triton kernels of flash-linear-attention, for GPUs."""

from importlib import import_module

from torch import Tensor

from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.shape import Rule


class FlaRule(Rule):
    """Every call of a kernel has the same options, because any other set would run code that the check never ran."""

    title = "flash-linear-attention"

    def __init__(self) -> None:
        self._kernels = import_module("fla.ops")

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        q, k, v, g = (tensor[None] for tensor in (q, k, v, g))
        options = {"initial_state": states, "output_final_state": True, "cu_seqlens": sequences.starts}
        # Without `chunk_indices` or `cu_seqlens_cpu`, a kernel would read the lengths back from the device.
        if beta is None:
            q, k = (tensor.repeat_interleave(v.shape[2] // k.shape[2], dim=2) for tensor in (q, k))
            out, states = self._kernels.chunk_simple_gla(
                q, k, v, g.squeeze(-1), scale=1.0, cu_seqlens_cpu=sequences.host_starts, **options
            )
            return out.squeeze(0), states

        beta = beta[None].squeeze(-1)
        options["use_qk_l2norm_in_kernel"] = True
        if g.shape[-1] == 1:
            out, states = self._kernels.chunk_gated_delta_rule(
                q, k, v, g.squeeze(-1), beta, chunk_indices=sequences.chunks, **options
            )
        else:
            out, states = self._kernels.chunk_kda(q, k, v, g, beta, cu_seqlens_cpu=sequences.host_starts, **options)
        return out.squeeze(0), states
