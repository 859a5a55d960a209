"""The kernels of flash-linear-attention compile for sm_90 with our arguments, and allocate what the plan assumes."""

import json

import pytest

from tests.cuda.processes import run_python
from tests.cuda.stub.build import stub_environment

pytestmark = pytest.mark.cuda


def test_each_traced_rule_allocates_what_its_kernels_do(cuda_torch):
    environment = stub_environment(cuda_torch, values=False)
    peaks = json.loads(run_python(environment, "-m", "tests.cuda.scan_probe", timeout=500).stdout)
    assert peaks.keys() == {"Gated DeltaNet", "KDA", "Mamba-2"}
    assert all(0.85 * peak["traced"] <= peak["real"] <= 1.01 * peak["traced"] for peak in peaks.values()), peaks
