import os

import pytest

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ["OMP_NUM_THREADS"] = "1"  # tiny tensors gain nothing from threads, and lose much on a busy machine
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
_WITH_GPUS = dict(os.environ)


def pytest_addoption(parser):
    parser.addoption("--cuda-stub", metavar="FOLDER", help="run tests/cuda on the stub, with the CUDA torch in FOLDER")


def pytest_report_header(config):
    if config.getoption("--cuda-stub"):
        return "CUDA: the stub, a simulated GPU. No result of this run is a GPU's."


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep a file's tests in one worker, where they share its fixtures, unless they name a group of their own.

    The files with slow tests go first, so that the quick ones fill the time in which a worker would be idle.
    """
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _cpu_ranks():
    """Tests start more ranks than a machine may have GPUs, so ranks use CPUs unless a `gpu` test says otherwise."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.init()  # this process keeps its GPUs
        torch.cuda.device_count()  # and their number, which torch 2.9 would read from the variable again
        os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")


@pytest.fixture(scope="session")
def gpu_environment():
    """For a new process that is to see the GPUs."""
    return _WITH_GPUS
