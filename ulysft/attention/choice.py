"""Checks each kernel on the device at hand, and picks the fastest that is right."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ulysft.attention import kernels
from ulysft.attention.blocks import plan_blocks, whole_spans
from ulysft.attention.calls import Kernel, attend, attend_backward, plan_calls
from ulysft.batch import Segment
from ulysft.errors import UserError

# A packed example, a trunk with two branches, and a lone token: every shape of block, at lengths that nothing divides.
_SEGMENTS = (Segment(0, 37), Segment(37, 150), Segment(187, 21, 1), Segment(208, 1, 1), Segment(209, 1))
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_TIMED_TOKENS = 16_384


@dataclass(frozen=True)
class Verdict:
    name: str  # its `model.attention`
    title: str
    problem: str | None = None
    kernel: Kernel | None = None
    seconds: float = 0.0
    installed: bool = True


def candidates(device: torch.device, dtype: torch.dtype) -> list[type[Kernel]]:
    if device.type == "cpu":
        return [kernels.CpuKernel]
    if dtype == torch.float32:
        return [kernels.EfficientKernel]
    cudnn: list[type[Kernel]] = [] if torch.version.hip else [kernels.CudnnKernel]
    return [kernels.FlashAttnKernel, *cudnn, kernels.TorchFlashKernel, kernels.EfficientKernel]


def survey(
    device: torch.device, dtype: torch.dtype, *, heads: int, kv_heads: int, head_dim: int, setting: str = "auto"
) -> list[Verdict]:
    """A verdict on each kernel that `setting` allows for this device and type. Several are timed, too."""
    allowed = [kind for kind in candidates(device, dtype) if setting in ("auto", kind.name)]
    if not allowed:
        raise UserError(
            f"model.attention={setting} does not run on {'ROCm' if torch.version.hip else device.type} in "
            f"{str(dtype).removeprefix('torch.')}. Set model.attention=auto."
        )
    shape = (heads // kv_heads * min(2, kv_heads), min(2, kv_heads), head_dim)
    verdicts = []
    for kind in allowed:
        try:
            kernel = kind()
            # cuDNN leaves short blocks to another kernel, so the check lowers that limit.
            problem = check(kernels.CudnnKernel(shortest=2), device, dtype, *shape) if kind.name == "cudnn" else None
            problem = problem or check(kernel, device, dtype, *shape)
            seconds = _time(kernel, device, dtype, *shape) if len(allowed) > 1 and not problem else 0.0
            verdicts.append(Verdict(kind.name, kind.title, problem, kernel, seconds))
        except ModuleNotFoundError:
            problem = "it is not installed (pip install flash-attn --no-build-isolation)"
            verdicts.append(Verdict(kind.name, kind.title, problem, installed=False))
        except Exception as error:  # a build for another torch or card fails in any way it likes
            reason = (str(error).strip().splitlines() or [""])[0][:200]
            verdicts.append(Verdict(kind.name, kind.title, f"{type(error).__name__}: {reason}"))
    return verdicts


def choose(verdicts: Sequence[Verdict], warn: Callable[[str], None]) -> Kernel:
    passed = [verdict for verdict in verdicts if verdict.problem is None]
    if not passed:
        reasons = "; ".join(f"{verdict.title}: {verdict.problem}" for verdict in verdicts)
        raise UserError(
            f"No attention kernel passed its check. {reasons}. Try model.attention=auto or `ulysft doctor`."
        )
    best = min(passed, key=lambda verdict: verdict.seconds)
    for verdict in verdicts:
        if verdict.problem and verdict.installed:
            warn(f"{verdict.title} failed its check ({verdict.problem}). Using {best.title}.")
    assert best.kernel is not None
    return best.kernel


def check(kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> str | None:
    """What is wrong with the kernel, forward or backward, against masked attention in fp32; None if nothing is."""
    tokens, scale = _SEGMENTS[-1].stop, 0.8 * dim**-0.5
    random = torch.Generator().manual_seed(0)
    inputs = [torch.randn(tokens, n, dim, generator=random).to(dtype) for n in (heads, heads, kv_heads, kv_heads)]
    dout, q, k, v = (tensor.to(device) for tensor in inputs)
    exact_dout, exact_q, exact_k, exact_v = (tensor.float() for tensor in inputs)
    for window, batches in ((None, kernel.batches), (30, kernel.batches), (None, False)):
        blocks = plan_blocks(_SEGMENTS, whole_spans(_SEGMENTS), window, longest=tokens, native_window=kernel.batches)
        groups = [blocks] if batches else [[block] for block in blocks]
        calls = [c for some in groups for c in plan_calls(some, batches=kernel.batches, longest=tokens, device=device)]
        out, lse = attend(kernel, calls, q, k, v, scale)
        found = (out, *attend_backward(kernel, calls, dout, q, k, v, out, lse, scale))
        expected = masked_attention(exact_dout, exact_q, exact_k, exact_v, visible(_SEGMENTS, window), scale)
        for name, ours, right in zip(("output", "dq", "dk", "dv"), found, expected, strict=True):
            error = float((ours.cpu().float() - right).norm() / right.norm())
            if not error <= _TOLERANCE[dtype]:
                return f"its {name} is off by {error:.1e}{' under a window' if window else ''}"
    return None


def visible(segments: Sequence[Segment], window: int | None) -> Tensor:
    """The length x length mask that blocks stand for. For checks only."""
    mask = torch.zeros(segments[-1].stop, segments[-1].stop, dtype=torch.bool)
    for segment in segments:
        parts = [segment] if segment.trunk is None else [segments[segment.trunk], segment]
        alone = torch.cat([torch.arange(part.start, part.stop) for part in parts])
        band = torch.ones(len(alone), len(alone), dtype=torch.bool).tril().triu(1 - (window or len(alone)))
        mask[alone[:, None], alone] = band
    return mask


def masked_attention(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> list[Tensor]:
    """The output, dq, dk and dv, by the definition."""
    with torch.enable_grad():
        q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
        keys, values = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
        weights = (torch.einsum("qhd,khd->hqk", q, keys) * scale).masked_fill(~mask, -torch.inf).softmax(-1)
        out = torch.einsum("hqk,khd->qhd", weights, values)
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), dout)]


def _time(kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> float:
    segments = [Segment(0, _TIMED_TOKENS)]
    blocks = plan_blocks(segments, whole_spans(segments), None, longest=_TIMED_TOKENS, native_window=False)
    calls = plan_calls(blocks, batches=kernel.batches, longest=_TIMED_TOKENS, device=device)
    q, k = (torch.randn(_TIMED_TOKENS, n, dim, device=device, dtype=dtype) for n in (heads, kv_heads))
    times = []
    for _ in range(4):  # the first builds graphs and warms caches
        started = time.perf_counter()
        out, lse = attend(kernel, calls, q, k, k, 1.0)
        attend_backward(kernel, calls, q, q, k, k, out, lse, 1.0)[0][0, 0, 0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times)
