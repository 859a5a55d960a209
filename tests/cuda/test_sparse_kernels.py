"""The Triton kernels of indexed attention: their results in Triton's interpreter, and their launches on the stub."""

import json

import pytest
import torch

from tests.cuda.processes import run_python
from tests.cuda.stub.build import stub_environment
from ulysft.mixers.sparse.kernels.check import check_score_kernel, check_sparse_kernel
from ulysft.mixers.sparse.kernels.triton_kernels import TritonScoreKernel, TritonSparseKernel

pytestmark = pytest.mark.cuda

# What one program may use on the NVIDIA GPUs with the least, such as the A10 and the L40S. An H100 allows 227 KiB.
SHARED_BYTES = 99 * 1024


def probe(environment, name):
    return json.loads(run_python(environment, "-m", "tests.cuda.sparse_probes", name, timeout=500).stdout)


@pytest.fixture(scope="module")
def interpreted(cuda_torch):
    return probe(stub_environment(cuda_torch, values=False) | {"TRITON_INTERPRET": "1"}, "interpreted")


@pytest.fixture(scope="module")
def at_true_size(cuda_torch):
    results = probe(stub_environment(cuda_torch, values=False), "at_true_size")
    assert results
    return results


def test_the_interpreted_kernels_match_their_definitions(interpreted):
    assert set(interpreted["problems"].values()) == {None}, interpreted["problems"]


def test_the_interpreted_kernels_reach_keys_beyond_32_bit_offsets(interpreted):
    assert interpreted["far_key_errors"] == [0, 0, 0]


def test_each_program_is_compiled_once_for_all_lengths(at_true_size):
    for model, result in at_true_size.items():
        programs = 1 if "indexer" in model else 3
        assert len(result["compiled"]) == programs and result["launches"] == [3] * programs, model


def test_the_programs_fit_the_shared_memory_and_the_registers_of_hopper_and_ampere(at_true_size):
    for model, result in at_true_size.items():
        for program in result["compiled"]:
            hopper, ampere = program["sm_90"], program["sm_80"]
            assert max(hopper["shared_bytes"], ampere["shared_bytes"]) <= SHARED_BYTES, (model, program)
            # A thread's registers hold about 1,000 bytes. On Ampere, a few more values spill to the cache.
            assert hopper["spilled_bytes"] == 0 and ampere["spilled_bytes"] <= 128, (model, program)


def test_the_traced_kernels_allocate_what_the_real_ones_do(at_true_size):
    for model, result in at_true_size.items():
        assert result["traced_bytes"] == pytest.approx(result["bytes"], rel=0.01), model


def test_the_doctor_and_a_run_accept_the_kernels(cuda_environment):
    result = probe(cuda_environment, "doctor_reports")
    assert [level for level, _ in result["reports"]] == ["ok"] * 4, result
    assert result["chosen"] == ["Triton", "Triton"]


@pytest.mark.gpu
def test_the_kernels_pass_their_checks_on_a_gpu_at_the_sizes_of_every_model():
    from tests.cuda.sparse_probes import ATTENTION, CUDA, INDEXERS  # It imports Triton.

    for model, sizes in ATTENTION.items():
        assert check_sparse_kernel(TritonSparseKernel(), CUDA, torch.bfloat16, sizes) is None, model
    for model, sizes in INDEXERS.items():
        assert check_score_kernel(TritonScoreKernel(), CUDA, torch.bfloat16, sizes) is None, model
