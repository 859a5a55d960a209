"""Python runs this at the start of every process on the stub with values, including those that a launcher starts.

It must not import torch itself, because the program may still have variables to set before that import.
"""

import importlib.abc
import importlib.machinery
import sys


class _AfterTorchImport(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            spec.loader = _TorchLoader(name, spec.origin)
        return spec


class _TorchLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        from tests.cuda.stub.values import compute_on_cpu_from_now_on

        compute_on_cpu_from_now_on()


sys.meta_path.insert(0, _AfterTorchImport())
