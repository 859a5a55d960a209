"""Checks each kernel on the device at hand, and picks the one that is right and fastest on the run's own shapes."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from ulysft.batch import Segment
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.mixers.attention import flash_kernels, torch_kernels
from ulysft.mixers.attention.blocks import QuerySpan, whole_spans
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import Kernel, attend, attend_backward
from ulysft.mixers.attention.kernel_check import check

# Neither flash attention nor cuDNN takes larger heads.
_WIDEST_HEAD = 256
# Of a longer micro-batch only the beginning is timed: from here on, speed no longer depends on the length.
_MOST_TIMED_TOKENS = 2**18


@dataclass(frozen=True)
class KernelShapes:
    """What a kind of layer asks of its kernel: the heads of one call, a micro-batch, and the window."""

    heads: int
    kv_heads: int
    head_dim: int
    segments: Sequence[Segment]
    window: int | None = None
    spans: Sequence[QuerySpan] | None = None  # the queries; None for all tokens

    def shortened(self) -> Self:
        segments, stop = list[Segment](), 0
        for one in self.segments:
            if stop >= _MOST_TIMED_TOKENS:
                break
            segments.append(Segment(stop, min(one.length, _MOST_TIMED_TOKENS), one.trunk))
            stop = segments[-1].stop
        return replace(self, segments=segments, spans=None)


@dataclass(frozen=True)
class Verdict:
    title: str
    problem: str | None = None
    kernel: Kernel | None = None
    seconds: float = 0.0
    installed: bool = True


def candidates(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[type[Kernel]]:
    if device.type == "cpu":
        return [torch_kernels.CpuKernel]
    if dtype == torch.float32 or head_dim > _WIDEST_HEAD:
        return [torch_kernels.EfficientKernel]
    everywhere: list[type[Kernel]] = [
        flash_kernels.Flash2Kernel,
        torch_kernels.TorchFlashKernel,
        torch_kernels.EfficientKernel,
    ]
    if torch.version.hip:
        return everywhere
    generation = torch.cuda.get_device_capability(device)[0]  # Ampere is 8, Hopper 9
    fourth: list[type[Kernel]] = [flash_kernels.Flash4Kernel] if generation >= 9 else []
    third: list[type[Kernel]] = (
        [flash_kernels.Flash3Kernel, flash_kernels.HubFlash3Kernel] if generation in (8, 9) else []
    )
    return [*fourth, *third, torch_kernels.CudnnKernel, *everywhere]


def allowed_kernels(device: torch.device, dtype: torch.dtype, head_dim: int, setting: str) -> list[type[Kernel]]:
    """Those that `model.attention` stands for on this device."""
    allowed = [kind for kind in candidates(device, dtype, head_dim) if setting in ("auto", *kind.names)]
    if not allowed:
        where = "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device)
        raise UserError(
            f"model.attention={setting} does not run on {where} in {str(dtype).removeprefix('torch.')} with heads of "
            f"{head_dim}.",
            "Set model.attention=auto.",
        )
    if (
        flash_kernels.HubFlash3Kernel in allowed
        and setting != "flash3_hub"
        and not flash_kernels.HubFlash3Kernel.is_fetched()
    ):
        allowed.remove(flash_kernels.HubFlash3Kernel)  # no code is downloaded unasked
    return allowed


def survey(device: torch.device, dtype: torch.dtype, shapes: KernelShapes, setting: str = "auto") -> list[Verdict]:
    """A verdict on each kernel that `setting` allows. Several that pass are timed, too."""
    verdicts = [
        examine(kind, device, dtype, shapes) for kind in allowed_kernels(device, dtype, shapes.head_dim, setting)
    ]
    passed = [verdict for verdict in verdicts if verdict.problem is None]
    if len(passed) > 1:  # the memory-efficient kernel is a last resort, and would take longest to time
        verdicts = [verdict for verdict in verdicts if not isinstance(verdict.kernel, torch_kernels.EfficientKernel)]
    if sum(verdict.problem is None for verdict in verdicts) > 1:
        verdicts = [timed(verdict, device, dtype, shapes.shortened()) for verdict in verdicts]
    return verdicts


def choose(verdicts: Sequence[Verdict]) -> Kernel:
    passed = [verdict for verdict in verdicts if verdict.problem is None]
    if not passed:
        reasons = "; ".join(f"{verdict.title}: {verdict.problem}" for verdict in verdicts)
        hint = "Try model.attention=auto or `ulysft doctor`."
        raise UserError(f"No attention kernel passed its check. {reasons}.", hint)
    best = min(passed, key=lambda verdict: verdict.seconds)
    for verdict in verdicts:
        if verdict.problem and verdict.installed:
            logger.warning(f"{verdict.title} failed its check ({verdict.problem}). Using {best.title}.")
    assert best.kernel is not None
    return best.kernel


def _seconds_for(kernel: Kernel, device: torch.device, dtype: torch.dtype, shapes: KernelShapes) -> float:
    """Of a forward and a backward pass."""
    tokens, spans = shapes.segments[-1].stop, shapes.spans or whole_spans(shapes.segments)
    q = torch.randn(sum(len(span.tokens) for span in spans), shapes.heads, shapes.head_dim, device=device, dtype=dtype)
    k = torch.randn(tokens, shapes.kv_heads, shapes.head_dim, device=device, dtype=dtype)
    calls = plan_calls(kernel, shapes.segments, spans, shapes.window, heads=shapes.heads, longest=tokens, device=device)
    scale, times = shapes.head_dim**-0.5, []
    for _ in range(3):  # the first builds plans and warms caches
        started = time.perf_counter()
        out, lse = attend(kernel, calls, q, k, k, scale)
        attend_backward(kernel, calls, q, q, k, k, out, lse, scale)[0][0, 0, 0].item()  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times)


def examine(kind: type[Kernel], device: torch.device, dtype: torch.dtype, shapes: KernelShapes) -> Verdict:
    kv_heads = min(2, shapes.kv_heads)
    heads = (shapes.heads // shapes.kv_heads * kv_heads, kv_heads, shapes.head_dim)
    try:
        kernel = kind()
        problem = check(kernel, device, dtype, *heads)
        if isinstance(kernel, torch_kernels.CudnnKernel):  # which has left all those short blocks to another kernel
            problem = problem or check(torch_kernels.CudnnKernel(shortest=128), device, dtype, *heads)
    except Exception as error:  # a build for another torch or card fails in any way it likes
        if kind.install and isinstance(error, ModuleNotFoundError):
            return Verdict(kind.title, f"it is not installed ({kind.install})", installed=False)
        return Verdict(kind.title, _reason(error))
    return Verdict(kind.title, problem, None if problem else kernel)


def timed(verdict: Verdict, device: torch.device, dtype: torch.dtype, shapes: KernelShapes) -> Verdict:
    try:
        return (
            replace(verdict, seconds=_seconds_for(verdict.kernel, device, dtype, shapes)) if verdict.kernel else verdict
        )
    except Exception as error:  # long blocks may take other code than the check's did
        return Verdict(verdict.title, _reason(error))


def _reason(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:200]}"
