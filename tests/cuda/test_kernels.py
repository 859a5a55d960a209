"""Which kernels the CUDA code path builds and launches, as the stub's driver sees them."""

import json

import pytest

from tests.cuda.processes import run_python
from tests.cuda.stub.build import stub_environment

pytestmark = pytest.mark.cuda


def probe(cuda_torch, name, *, values):
    environment = stub_environment(cuda_torch, values=values)
    return json.loads(run_python(environment, "-m", "tests.cuda.kernel_probes", name, timeout=500).stdout)


def test_every_fused_operation_compiles_for_nvidia_and_amd(cuda_torch):
    results = probe(cuda_torch, "fused_kernels", values=False)
    assert results
    for name, result in results.items():
        assert not result["failure"] and result["binary_sizes"], (name, result)
        assert all(sizes["sm_90"] > 0 and sizes["gfx942"] > 0 for sizes in result["binary_sizes"])


def test_decoding_builds_no_cudnn_plans(cuda_torch):
    plans = probe(cuda_torch, "plans_while_decoding", values=True)
    assert plans["ulysft"] == 0 and plans["plain"] >= 8


def test_a_bf16_gradient_is_added_to_its_float32_sum_inside_the_matrix_product(cuda_torch):
    assert probe(cuda_torch, "gradient_sum_kernels", values=False) == {"kernel cuBLAS": 1}
