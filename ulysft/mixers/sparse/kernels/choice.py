"""Chooses the kernels of indexed attention for a device."""

from collections.abc import Iterator

import torch

from ulysft.mixers.base import KernelReport
from ulysft.mixers.sparse.kernels.base import ScoreKernel, ScoreSizes, SparseKernel, SparseSizes
from ulysft.mixers.sparse.kernels.torch_kernels import TorchScoreKernel, TorchSparseKernel


def choose_sparse_kernel(device: torch.device, dtype: torch.dtype, sizes: SparseSizes) -> SparseKernel:
    return TorchSparseKernel()


def choose_score_kernel(device: torch.device, dtype: torch.dtype, sizes: ScoreSizes) -> ScoreKernel:
    return TorchScoreKernel()


def report_on_sparse_kernels(device: torch.device, dtype: torch.dtype, sizes: SparseSizes) -> Iterator[KernelReport]:
    yield from ()


def report_on_score_kernels(device: torch.device, dtype: torch.dtype, sizes: ScoreSizes) -> Iterator[KernelReport]:
    yield from ()


def traced_sparse_kernel(gpu: bool) -> SparseKernel:
    return TorchSparseKernel()


def traced_score_kernel(gpu: bool) -> ScoreKernel:
    return TorchScoreKernel()
