"""Gives the Triton kernels of indexed attention their values on the stub, where a launch computes nothing.

Each call is compiled and launched as on a GPU, and the plain-PyTorch kernel then computes its results. So this shows
nothing of the Triton kernels' numerics, which tests/cuda/test_sparse_kernels.py checks in Triton's interpreter.
"""

import importlib.abc
import importlib.machinery
import sys

_MODULE = "ulysft.mixers.sparse.kernels.triton_kernels"


def compute_triton_kernels_in_torch():
    """Change the kernels when they are imported. Importing them here could interrupt ulysft's own imports."""
    sys.meta_path.insert(0, _AfterKernelsImport())


class _AfterKernelsImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _MODULE else None
        if spec is not None:
            spec.loader = _KernelsLoader(name, spec.origin)
        return spec


class _KernelsLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from ulysft.mixers.sparse.kernels.torch_kernels import TorchScoreKernel, TorchSparseKernel

        for name in ("forward", "backward"):
            _launch_and_compute(module.TritonSparseKernel, name, TorchSparseKernel())
        for name in ("relu_scores", "block_scores"):
            _launch_and_compute(module.TritonScoreKernel, name, TorchScoreKernel())


def _launch_and_compute(kernel_class, name, torch_kernel):
    launch, compute = getattr(kernel_class, name), getattr(torch_kernel, name)

    def method(kernel, *args, **kwargs):
        launch(kernel, *args, **kwargs)
        return compute(*args, **kwargs)

    setattr(kernel_class, name, method)
