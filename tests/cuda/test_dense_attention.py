"""Soft-capped scores and chunks on the CUDA code path in bf16, on a GPU or on the stub with values."""

import pytest

from tests.cuda.test_commands import run_commands
from tests.support import bf16
from tests.support.tiny import tiny_model, varied_examples
from tests.support.trained import SHARED, Trained

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(1200)]

# In bf16, rounding tips a router between two experts now and then, so here each token goes to all of them.
SHAPES = {"gemma2": {}, "llama4": {"num_experts_per_tok": 4}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, cuda_environment):
    trained = {}
    for family, shape in SHAPES.items():
        folder = tmp_path_factory.mktemp(family)
        model = tiny_model(folder / "model", family, **shape)
        settings = (SHARED, "memory.tile=48", *bf16.SETTINGS)
        trained[family] = Trained(folder, model, varied_examples(), 1, 1, "zero3_no_offload", *settings, main=None)
    log = run_commands(cuda_environment, *(["train", *run.argv] for run in trained.values()))
    assert log.count("sequence parallel, on 1 GPU") == log.count("in bf16 precision") == len(SHAPES), log
    return trained


@pytest.mark.parametrize("family", SHAPES)
def test_gradients_are_as_near_to_float32_as_those_of_plain_bf16(runs, family):
    bf16.assert_answers_within_twice_the_error(runs[family], varied_examples())
