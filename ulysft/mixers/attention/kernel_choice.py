"""Checks each attention kernel on the device at hand, and picks the fastest correct one for the run's own shapes."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from ulysft.batch import Segment
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.mixers.attention.blocks import QuerySpan, all_token_spans
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import Kernel, attend, attend_backward
from ulysft.mixers.attention.flash_kernels import Flash2Kernel, Flash3Kernel, Flash4Kernel, HubFlash3Kernel
from ulysft.mixers.attention.kernel_check import check_kernel
from ulysft.mixers.attention.tiled_kernel import TiledKernel
from ulysft.mixers.attention.torch_kernels import CpuKernel, CudnnKernel, EfficientKernel, TorchFlashKernel
from ulysft.mixers.base import KernelReport
from ulysft.mixers.check_results import describe_exception

# Neither flash attention nor cuDNN takes larger heads.
_MAX_FLASH_HEAD_DIM = 256
# Only the beginning of a longer micro-batch is timed, because from here on the speed does not depend on the length.
_MAX_TIMED_TOKENS = 2**18
# The first pass builds execution plans and warms caches, so the fastest of several counts.
_TIMED_PASSES = 3
_MAX_REASON_LENGTH = 200
# These are the major compute capabilities of NVIDIA's GPU generations.
_AMPERE = 8
_HOPPER = 9


@dataclass(frozen=True)
class KernelShapes:
    """The work that a kind of layer gives its kernel: the heads of one call, a micro-batch, the window and the cap."""

    heads: int
    kv_heads: int
    head_dim: int
    segments: Sequence[Segment]
    window: int | None = None
    spans: Sequence[QuerySpan] | None = None  # The tokens that are queries, or None for all.
    softcap: float | None = None

    def shortened(self) -> Self:
        """Return the beginning of the micro-batch, with every token as a query, for a timing that stays short."""
        segments: list[Segment] = []
        stop = 0
        for segment in self.segments:
            if stop >= _MAX_TIMED_TOKENS:
                break
            segments.append(Segment(stop, min(segment.length, _MAX_TIMED_TOKENS), segment.trunk))
            stop = segments[-1].stop
        return replace(self, segments=segments, spans=None)


@dataclass(frozen=True)
class KernelVerdict:
    """The result of checking one kernel. It has either a `problem` or a `kernel`."""

    title: str
    problem: str | None = None  # Why the kernel cannot be used, as a clause.
    kernel: Kernel | None = None
    seconds: float = 0.0  # The time of a forward and a backward pass, or zero if it was not timed.
    installed: bool = True


def candidates(device: torch.device, dtype: torch.dtype, head_dim: int) -> list[type[Kernel]]:
    """Return the kernels that are made for this device, dtype and head size, whether or not they are installed."""
    if device.type == "cpu":
        return [CpuKernel]
    if dtype == torch.float32 or head_dim > _MAX_FLASH_HEAD_DIM:
        return [EfficientKernel]
    kernel_classes: list[type[Kernel]] = []
    if not torch.version.hip:
        generation, _ = torch.cuda.get_device_capability(device)
        if generation >= _HOPPER:
            kernel_classes.append(Flash4Kernel)
        if generation in (_AMPERE, _HOPPER):
            kernel_classes += [Flash3Kernel, HubFlash3Kernel]
        kernel_classes.append(CudnnKernel)
    return [*kernel_classes, Flash2Kernel, TorchFlashKernel, EfficientKernel]


def allowed_kernels(
    device: torch.device, dtype: torch.dtype, head_dim: int, setting: str, capped: bool = False
) -> list[type[Kernel]]:
    """Return the candidates that `setting`, the value of `model.attention`, selects on this device.

    With `capped`, only those that can soft-cap the scores are returned.
    """
    usable = candidates(device, dtype, head_dim)
    if capped:
        usable = [*(kernel_class for kernel_class in usable if kernel_class.caps_scores), TiledKernel]
    allowed = [kernel_class for kernel_class in usable if setting == "auto" or setting in kernel_class.names]
    if not allowed:
        device_name = "the CPU" if device.type == "cpu" else torch.cuda.get_device_name(device)
        dtype_name = str(dtype).removeprefix("torch.")
        features = f"a head size of {head_dim}" + (" and soft-capped attention scores" if capped else "")
        problem = f"model.attention={setting} does not run on {device_name} in {dtype_name} with {features}."
        raise UserError(problem, "Set model.attention=auto.")
    # No code is downloaded unless the user has asked for it by name.
    if HubFlash3Kernel in allowed and setting != "flash3_hub" and not HubFlash3Kernel.is_downloaded():
        allowed.remove(HubFlash3Kernel)
    return allowed


def survey_kernels(
    device: torch.device, dtype: torch.dtype, shapes: KernelShapes, setting: str = "auto"
) -> list[KernelVerdict]:
    """Check each kernel that the value of `model.attention` allows. If several pass, time them too."""
    kernel_classes = allowed_kernels(device, dtype, shapes.head_dim, setting, bool(shapes.softcap))
    verdicts = [examine_kernel(kernel_class, device, dtype, shapes) for kernel_class in kernel_classes]
    if len(_passed(verdicts)) > 1:
        # The memory-efficient and the tiled kernel are last resorts, and would take the longest to time.
        verdicts = [verdict for verdict in verdicts if not isinstance(verdict.kernel, EfficientKernel | TiledKernel)]
    if len(_passed(verdicts)) > 1:
        verdicts = [time_kernel(verdict, device, dtype, shapes.shortened()) for verdict in verdicts]
    return verdicts


def choose_fastest_kernel(verdicts: Sequence[KernelVerdict]) -> Kernel:
    """Return the fastest kernel that has passed, and warn of each installed one that has failed."""
    passed = _passed(verdicts)
    if not passed:
        reasons = " ".join(f"{verdict.title}: {str(verdict.problem).rstrip('.')}." for verdict in verdicts)
        hint = (
            "If you have set model.attention, try model.attention=auto. "
            "Otherwise run `ulysft doctor` to check the installation."
        )
        raise UserError(f"No attention kernel passed its start-up check. {reasons}", hint)
    fastest = min(passed, key=lambda verdict: verdict.seconds)
    for verdict in verdicts:
        if verdict.problem and verdict.installed:
            logger.warning(
                f"The attention kernel {verdict.title} failed its start-up check ({verdict.problem}). "
                f"Using {fastest.title} instead."
            )
    if isinstance(fastest.kernel, TiledKernel) and not all(verdict.installed for verdict in verdicts):
        logger.warning(
            "This model soft-caps its attention scores. Without flash-attn, its attention runs in plain PyTorch, which "
            "is much slower than `ulysft plan` estimates. `ulysft doctor` says how to install flash-attn."
        )
    assert fastest.kernel is not None
    return fastest.kernel


def report_on_verdicts(verdicts: Sequence[KernelVerdict], case: str) -> Iterator[KernelReport]:
    """Put each verdict into words for `ulysft doctor`. A wrong kernel is a failure only if no other one is right.

    `case` lists the precision and the sizes that were checked, and is shown in parentheses.
    """
    passed = [verdict for verdict in verdicts if verdict.problem is None]
    fastest = min(passed, key=lambda verdict: verdict.seconds, default=None)
    for verdict in verdicts:
        if verdict.problem is None:
            timing = (
                f" A forward and backward pass over one long row takes {verdict.seconds * 1000:.1f} ms."
                if verdict.seconds
                else ""
            )
            usage = " Training uses this kernel for long rows." if verdict is fastest else ""
            yield KernelReport("ok", f"{verdict.title} matches the reference implementation ({case}).{timing}{usage}")
        elif passed and not verdict.installed:
            yield KernelReport("ok", f"{verdict.title} is optional, and {verdict.problem}.")
        else:
            text = f"{verdict.title} cannot be used ({case}): {verdict.problem.rstrip('.')}."
            hint = "Install a build of this kernel that matches your PyTorch and GPU, or update the GPU driver. "
            if passed:
                hint += "Until then, training uses a different kernel."
            else:
                hint += "If you have set model.attention, also try model.attention=auto."
            yield KernelReport("warn" if passed else "fail", text, hint)


def examine_kernel(
    kernel_class: type[Kernel], device: torch.device, dtype: torch.dtype, shapes: KernelShapes
) -> KernelVerdict:
    """Load one kernel and check its results. Any exception becomes the verdict's problem."""
    # Two key/value heads are enough to check how the query heads are matched with them.
    kv_heads = min(2, shapes.kv_heads)
    heads = shapes.heads // shapes.kv_heads * kv_heads
    try:
        kernel = kernel_class()
        problem = check_kernel(kernel, device, dtype, heads, kv_heads, shapes.head_dim, bool(shapes.softcap))
        if problem is None and isinstance(kernel, CudnnKernel):
            # The check's blocks are short, so they all went to flash attention. Shorter buckets send them to cuDNN.
            problem = check_kernel(CudnnKernel(shortest=128), device, dtype, heads, kv_heads, shapes.head_dim)
    except Exception as error:  # A build for a different torch or GPU can fail with any exception.
        if kernel_class.install and isinstance(error, ModuleNotFoundError):
            problem = f"it is not installed (to install it, {kernel_class.install})"
            return KernelVerdict(kernel_class.title, problem, installed=False)
        return KernelVerdict(kernel_class.title, describe_exception(error, _MAX_REASON_LENGTH))
    if problem:
        return KernelVerdict(kernel_class.title, problem)
    return KernelVerdict(kernel_class.title, kernel=kernel)


def time_kernel(
    verdict: KernelVerdict, device: torch.device, dtype: torch.dtype, shapes: KernelShapes
) -> KernelVerdict:
    """Return the verdict with its kernel's time on these shapes. A kernel that has failed is not timed."""
    if verdict.kernel is None:
        return verdict
    try:
        return replace(verdict, seconds=_time_forward_and_backward(verdict.kernel, device, dtype, shapes))
    except Exception as error:  # Long blocks may take a different code path than those of the check did.
        return KernelVerdict(verdict.title, describe_exception(error, _MAX_REASON_LENGTH))


def _passed(verdicts: Sequence[KernelVerdict]) -> list[KernelVerdict]:
    return [verdict for verdict in verdicts if verdict.problem is None]


def _time_forward_and_backward(kernel: Kernel, device: torch.device, dtype: torch.dtype, shapes: KernelShapes) -> float:
    """Return the seconds that the kernel takes for a forward and a backward pass on random inputs."""
    tokens = shapes.segments[-1].stop
    spans = shapes.spans or all_token_spans(shapes.segments)
    query_count = sum(len(span.tokens) for span in spans)
    # To save memory, q also serves as the output's gradient, and k as the values.
    q = torch.randn(query_count, shapes.heads, shapes.head_dim, device=device, dtype=dtype)
    k = torch.randn(tokens, shapes.kv_heads, shapes.head_dim, device=device, dtype=dtype)
    calls = plan_calls(
        kernel,
        shapes.segments,
        spans,
        shapes.window,
        heads=shapes.heads,
        longest=tokens,
        device=device,
        softcap=shapes.softcap,
    )
    scale = shapes.head_dim**-0.5
    seconds = []
    for _ in range(_TIMED_PASSES):
        started = time.perf_counter()
        out, lse = attend(kernel, calls, q, k, k, scale)
        dq = attend_backward(kernel, calls, q, q, k, k, out, lse, scale)[0]
        dq[0, 0, 0].item()  # Reading a value waits for the device.
        del dq
        seconds.append(time.perf_counter() - started)
    return min(seconds)
