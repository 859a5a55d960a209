"""Packed experts and FP8 on the CUDA code path, on a GPU or on the stub with values."""

import os
import sys

import pytest
import torch

from tests.cuda.test_commands import run_commands
from tests.support import bf16, reference
from tests.support.quantized import as_fp8, as_int4, as_mxfp4
from tests.support.tiny import tiny_model, varied_examples
from tests.support.trained import LORA, SHARED, Trained

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(1200)]

RECORDS = varied_examples()
# Every token takes all experts, since rounding would otherwise change some choices, and with them the gradients.
ALL_OF_FOUR = {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "first_k_dense_replace": 2}
ALL_OF_FOUR |= {"q_lora_rank": 48, "kv_lora_rank": 64, "v_head_dim": 20}
PACKED = {
    "MXFP4": (lambda folder: as_mxfp4(folder, num_experts_per_tok=6), "zero3_ulysses", "eager"),
    "FP8": (lambda folder: as_fp8(folder, "deepseek_v3", [16, 12], **ALL_OF_FOUR), "zero3_no_offload", "sdpa"),
    "INT4": (lambda folder: as_int4(folder, "deepseek_v3", **ALL_OF_FOUR), "zero2", "sdpa"),
}


@pytest.fixture(scope="module")
def packed_runs(tmp_path_factory, cuda_environment):
    runs = {}
    for name, (make, zero, _) in PACKED.items():
        folder = tmp_path_factory.mktemp(name)
        stored, expanded = make(folder)
        settings = (
            LORA,
            SHARED,
            "lora.target_modules=[o_proj,experts]",
            "memory.experts_per_slice=3",
            "memory.tile=48",
        )
        runs[name] = Trained(folder, stored, RECORDS, 1, 1, zero, *bf16.SETTINGS, *settings, "train.lr=2e-3", main=None)
        runs[name].model = expanded
    log = run_commands(cuda_environment, *(["train", *run.argv] for run in runs.values()))
    assert log.count("on 1 GPU") == log.count("frozen and held in") == len(PACKED), log
    return runs


@pytest.mark.parametrize("name", PACKED)
def test_packed_experts_are_as_near_to_float32_as_plain_bf16(packed_runs, name):
    bf16.assert_answers_within_twice_the_error(packed_runs[name], RECORDS, attention=PACKED[name][2])


def test_fp8_gradients_differ_from_exact_ones_by_no_more_than_its_rounding(tmp_path, cuda_environment):
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 32}
    model = tiny_model(tmp_path / "model", num_key_value_heads=4, **shape)
    run = Trained(tmp_path, model, RECORDS, 1, 1, "zero3_no_offload", "train.precision=fp8", "train.lr=1e-4", main=None)
    paths = [*filter(None, [cuda_environment.get("PYTHONPATH")]), os.path.join(sys.prefix, "torchao")]
    log = run_commands(cuda_environment | {"PYTHONPATH": os.pathsep.join(paths)}, ["train", *run.argv])
    assert "on 1 GPU" in log and "in fp8 precision" in log and "torchao" not in log
    run.read()
    plain = run.before(dtype=torch.float32)
    exact = reference.gradients(plain, reference.answer_loss(plain, RECORDS))
    errors = [reference.relative(run.gradients[name], exact[name]) for name in exact if "_proj" in name]
    # One product rounds its factors to 3 and 2 bits, which is 6% off, and a gradient has passed through up to 20.
    assert min(errors) > 0.04 and max(errors) < 0.06 * 20**0.5 * 1.5, errors


def test_the_balance_loss_and_trained_float32_routers(tmp_path, cuda_environment):
    """The first run is in fp32, because rounding would change the choices that the balance loss counts."""
    runs = []
    for family, changes, settings in (
        ("qwen3_moe", {}, ("train.precision=fp32", "train.router_aux_loss=0.5")),
        ("ernie4_5_moe", {"moe_k": 6}, (*bf16.SETTINGS, "train.lr=2e-3")),
    ):
        model = tiny_model(tmp_path / family / "model", family, **changes)
        settings = (SHARED, "memory.tile=48", *settings)
        runs.append(Trained(tmp_path / family, model, RECORDS, 1, 1, "zero3_ulysses", *settings, main=None))
    assert run_commands(cuda_environment, *(["train", *run.argv] for run in runs)).count("on 1 GPU") == 2

    balanced, with_float32_routers = runs
    balanced.read()
    model = balanced.before()
    loss, _ = reference.loss_with_balance_loss(model, RECORDS, 0.5)
    reference.assert_same_gradients(balanced.gradients, reference.gradients(model, loss))

    def plain_loss(dtype):
        model = bf16.with_rounded_weights(with_float32_routers.before(dtype=dtype), dtype)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.endswith("correction_bias"))
        return model, reference.answer_loss(model, RECORDS)

    bf16.assert_within_twice_the_error_of_transformers(with_float32_routers, plain_loss)
