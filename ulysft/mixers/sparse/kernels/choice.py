"""Chooses the kernels of indexed attention for a device: Triton's if they pass their check, and otherwise PyTorch's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from ulysft.log import logger
from ulysft.mixers.base import KernelReport
from ulysft.mixers.check_results import describe_exception
from ulysft.mixers.sparse.kernels import check
from ulysft.mixers.sparse.kernels.base import ScoreKernel, ScoreSizes, SparseKernel, SparseSizes
from ulysft.mixers.sparse.kernels.torch_kernels import TorchScoreKernel, TorchSparseKernel
from ulysft.mixers.sparse.kernels.traced import TracedScoreKernel, TracedSparseKernel
from ulysft.mixers.sparse.kernels.triton_kernels import TRITON_DTYPES, TritonScoreKernel, TritonSparseKernel

_MAX_REASON_LENGTH = 300

KernelT = TypeVar("KernelT", SparseKernel, ScoreKernel)


def choose_sparse_kernel(device: torch.device, dtype: torch.dtype, sizes: SparseSizes) -> SparseKernel:
    """Return the attention kernel for a run. On a GPU, this checks Triton's, and warns if that cannot be used."""
    return _sparse_choice(device, dtype, sizes).choose()


def choose_score_kernel(device: torch.device, dtype: torch.dtype, sizes: ScoreSizes) -> ScoreKernel:
    """Return the indexer's kernel for a run. On a GPU, this checks Triton's, and warns if that cannot be used."""
    return _score_choice(device, dtype, sizes).choose()


def report_on_sparse_kernels(device: torch.device, dtype: torch.dtype, sizes: SparseSizes) -> Iterator[KernelReport]:
    """Check every attention kernel that a run might use, for `ulysft doctor`."""
    return _sparse_choice(device, dtype, sizes).reports()


def report_on_score_kernels(device: torch.device, dtype: torch.dtype, sizes: ScoreSizes) -> Iterator[KernelReport]:
    """Check every kernel that a run might use for the indexer, for `ulysft doctor`."""
    return _score_choice(device, dtype, sizes).reports()


def traced_sparse_kernel(gpu: bool) -> SparseKernel:
    """Return an attention kernel for the meta device, which allocates what the real one would on a GPU or a CPU."""
    return TracedSparseKernel(gpu)


def traced_score_kernel(gpu: bool) -> ScoreKernel:
    """Return an indexer's kernel for the meta device, which allocates what the real one would on a GPU or a CPU."""
    return TracedScoreKernel(gpu)


@dataclass(frozen=True)
class _Choice(Generic[KernelT]):
    """The kernels that can compute one operation on one device."""

    operation: str  # Its name, at the start of a sentence.
    fast_class: type[KernelT] | None  # This is None if Triton's kernel is not made for the device and the dtype.
    fallback_class: type[KernelT]
    check_kernel: Callable[[KernelT], str | None]

    def choose(self) -> KernelT:
        if self.fast_class is None:
            return self.fallback_class()
        problem = self._problem_of(self.fast_class)
        if problem is None:
            return self.fast_class()
        logger.warning(
            f"{self._describe_failure(self.fast_class, problem)} It will run in plain PyTorch instead, which is many "
            "times slower on a GPU, and needs more memory than the plan estimates."
        )
        return self.fallback_class()

    def reports(self) -> Iterator[KernelReport]:
        for kernel_class in filter(None, (self.fast_class, self.fallback_class)):
            problem = self._problem_of(kernel_class)
            if problem is None:
                text = f"{self.operation}, computed with {kernel_class.title}, matches the reference implementation."
                yield KernelReport("ok", text)
            elif kernel_class is self.fast_class:
                hint = "Install a C compiler, and the Triton that your PyTorch requires. Until then, training is slow."
                yield KernelReport("warn", self._describe_failure(kernel_class, problem), hint)
            else:
                hint = "Install a build of PyTorch that matches your hardware and its driver."
                yield KernelReport("fail", self._describe_failure(kernel_class, problem), hint)

    def _problem_of(self, kernel_class: type[KernelT]) -> str | None:
        """Load one kernel and check its results. Return why it cannot be used, as a clause, or None if it can."""
        try:
            return self.check_kernel(kernel_class())
        except Exception as error:  # Triton's import, its compiler and its launcher can fail with any exception.
            return describe_exception(error, _MAX_REASON_LENGTH)

    def _describe_failure(self, kernel_class: type[KernelT], problem: str) -> str:
        return f"{self.operation} cannot be computed with {kernel_class.title}: {problem.rstrip('.')}."


def _sparse_choice(device: torch.device, dtype: torch.dtype, sizes: SparseSizes) -> _Choice[SparseKernel]:
    return _Choice[SparseKernel](
        "Indexed attention",
        TritonSparseKernel if _suits_triton(device, dtype) else None,
        TorchSparseKernel,
        lambda kernel: check.check_sparse_kernel(kernel, device, dtype, sizes),
    )


def _score_choice(device: torch.device, dtype: torch.dtype, sizes: ScoreSizes) -> _Choice[ScoreKernel]:
    return _Choice[ScoreKernel](
        "The indexer's scoring",
        TritonScoreKernel if _suits_triton(device, dtype) else None,
        TorchScoreKernel,
        lambda kernel: check.check_score_kernel(kernel, device, dtype, sizes),
    )


def _suits_triton(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype in TRITON_DTYPES
