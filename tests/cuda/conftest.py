import pytest
import torch

from tests.cuda.stub.build import stub_environment


@pytest.fixture(scope="session")
def cuda_torch(request):
    """The folder with a CUDA build of torch, for the tests that need the stub itself."""
    return request.config.getoption("--cuda-stub") or pytest.skip("needs the CUDA stub: run `make test-cuda`")


@pytest.fixture(scope="session")
def cuda_environment(request, gpu_environment):
    """The variables for a new process that computes with CUDA: on the stub with values, or else on a GPU."""
    if folder := request.config.getoption("--cuda-stub"):
        return stub_environment(folder, values=True)
    return (
        gpu_environment if torch.cuda.is_available() else pytest.skip("needs a GPU or the stub: run `make test-cuda`")
    )
