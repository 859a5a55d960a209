"""Makes sure that what is measured is real hardware."""

import os

from ulysft.errors import UserError


def refuse_the_cuda_stub() -> None:
    """The tests' stub of the CUDA driver runs no kernels, so its times must never be reported as a GPU's."""
    if "CUDA_STUB_GPUS" in os.environ:
        raise UserError("This is the CUDA stub, a simulated GPU, which cannot be measured.", "Run outside the stub.")
