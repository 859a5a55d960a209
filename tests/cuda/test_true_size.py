"""Rank 0 of real models at true size, on the stub without values. These tests count, and time nothing."""

import functools
import json

import pytest

from tests.cuda.processes import run_python
from tests.cuda.stub.build import stub_environment

pytestmark = [pytest.mark.cuda, pytest.mark.slow, pytest.mark.timeout(900)]

# A few layers would fit without any offloading, so these settings are what `auto` chooses for the whole models.
PACKED = ("lora.r=16", "lora.target_modules=[all-linear,experts]", "ds_config=zero3_ulysses", "--steps=2")
PACKED += ("memory.keep_activations=false",)
# Each case has a number of GPUs, and the arguments of `true_size.py`.
CASES = {
    "8B at 128K": (8, "llama-8b", "128Ki"),
    "8B at 1M": (8, "llama-8b", "1Mi", "--steps=2"),
    "8B at 50,000, offloaded": (8, "llama-8b", "50000", "ds_config=zero3_ulysses"),
    "8B GRPO at 1M": (8, "llama-8b", "1Mi", "--rollouts=16", "--last-slice", "--steps=2"),
    "8B LoRA at 32K, ZeRO-2": (8, "llama-8b", "32Ki", "lora.r=16", "ds_config=zero2", "--steps=2"),
    "8B LoRA at 1M": (1, "llama-8b", "1Mi", "lora.r=16", "--host-memory=125", "--steps=1"),
    "70B LoRA at 64K": (8, "llama-70b", "64Ki", "lora.r=16", "memory.recompute_layers=true", "--steps=2"),
    "Nemotron 3 Nano at 256K": (8, "nemotron-3-nano", "256Ki", "--steps=2"),
    "Qwen4 at 256K": (8, "qwen4", "256Ki", "--steps=2"),
    "gpt-oss-120b": (1, "gpt-oss-120b", "128Ki", *PACKED),
    "DeepSeek-V3": (8, "deepseek-v3", "128Ki", *PACKED),
    "Kimi K2.5": (8, "kimi-k2.5", "256Ki", *PACKED),
    "Qwen3-30B-A3B": (
        1,
        "qwen3-30b-a3b",
        "64Ki",
        *PACKED,
        "model.load_in_4bit=true",
        "memory.offload_activations=true",
    ),
}
LLAMA_8B_PARAMETERS = 8_030_261_248


@pytest.fixture(scope="module")
def simulate(cuda_torch):
    @functools.cache
    def run(case):
        gpus, *arguments = CASES[case]
        environment = stub_environment(cuda_torch, values=False, gpus=gpus)
        done = run_python(environment, "-m", "tests.cuda.true_size", *arguments, timeout=850)
        return json.loads(done.stdout) | {"log": done.stderr}

    return run


# No other test uses the simulations with LoRA, so each may run in any worker.
LORA_CASES = [
    pytest.param(case, marks=pytest.mark.xdist_group(f"lora-{n}")) for n, case in enumerate(CASES) if "LoRA" in case
]


@pytest.mark.parametrize("case", [*reversed(LORA_CASES), "8B at 128K", "8B at 1M"])
def test_peak_memory_is_at_most_the_plans_and_within_15_percent(simulate, case):
    result = simulate(case)
    assert 0.85 * result["planned_bytes"] <= result["peak_bytes"] <= result["planned_bytes"]


@pytest.mark.xdist_group("hybrids")
@pytest.mark.parametrize("case", ["Nemotron 3 Nano at 256K", "Qwen4 at 256K"])
def test_a_hybrid_runs_the_kernels_of_flash_linear_attention_within_15_percent_of_the_plan(simulate, case):
    result = simulate(case)
    assert "flash-linear-attention" in result["kernels"] and ("Triton" in result["kernels"]) == ("Qwen4" in case)
    assert 0.85 * result["planned_bytes"] <= result["peak_bytes"] <= result["planned_bytes"]


@pytest.mark.xdist_group("packed")
@pytest.mark.parametrize(
    ("case", "weight_format"),
    [("gpt-oss-120b", "MXFP4"), ("DeepSeek-V3", "FP8"), ("Kimi K2.5", "INT4"), ("Qwen3-30B-A3B", "NF4")],
)
def test_packed_experts_stay_within_15_percent_of_the_plan(simulate, case, weight_format):
    result = simulate(case)
    assert result["expert_format"] == weight_format
    assert 0.85 * result["planned_bytes"] <= result["peak_bytes"] <= result["planned_bytes"]
    # The host reads how many rows each expert has once in a layer's forward pass, and once in its backward pass.
    assert result["host_waits"]["model/experts/slices.py"] == 2 * result["layers_with_experts"]


@pytest.mark.xdist_group("grpo")
def test_16_rollouts_on_a_prompt_of_1m_tokens_are_one_row_that_stays_within_the_plan(simulate):
    """The rank with the last slice has all 65,536 targets."""
    result = simulate("8B GRPO at 1M")
    assert result["rows"] == 1 and result["row_tokens"] == pytest.approx(2**20 + 16 * 4096, abs=16)
    assert 0.85 * result["planned_bytes"] <= result["peak_bytes"] <= result["planned_bytes"] < 70 * 2**30


def test_by_default_the_optimizer_stays_on_the_gpus_and_spare_memory_holds_activations(simulate):
    result = simulate("8B at 128K")
    assert result["ds_config"] == "zero3_no_offload" and 0 < result["settings"]["keep_activations"] < 32
    assert result["bytes_over_pcie"] < 2**20 and "also fits" not in result["log"]


def test_a_named_json_is_obeyed_and_a_much_faster_one_is_mentioned(simulate):
    result = simulate("8B at 50,000, offloaded")
    assert result["ds_config"] == "zero3_ulysses" and "also fits with ds_config=zero3_no_offload" in result["log"]


def test_offloaded_weights_cross_pcie_twice_and_their_gradients_three_times(simulate):
    """The plan's time counts as much. Weights are in bf16 and gradients in float32, and a rank has an eighth."""
    expected = (2 * 2 + 3 * 4) * LLAMA_8B_PARAMETERS / 8
    assert simulate("8B at 50,000, offloaded")["bytes_over_pcie"] == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(("case", "most"), [("8B at 128K", 9_150), ("8B at 1M", 65_000)])
def test_the_number_of_launches(simulate, case, most):
    assert simulate(case)["launches"] <= most


@pytest.mark.parametrize("case", ["8B at 128K", "8B at 1M"])
def test_the_host_waits_for_the_gpu_only_at_the_ends_of_a_step(simulate, case):
    """It copies the batch and the blocks' bounds before the first layer, and reads the loss and norm after the last."""
    waits = simulate(case)["host_waits"]
    assert waits.keys() <= {
        "model/forward/decoder.py",
        "model/forward/heads.py",
        "mixers/attention/call_planning.py",
        "training/trainer.py",
        "zero/engine.py",
    }
    assert sum(waits.values()) < 32, waits  # which is less than one for each layer


@pytest.mark.parametrize("case", ["8B at 128K", "8B at 50,000, offloaded"])
def test_cudnn_gets_nearly_all_pairs_and_builds_no_plans_after_the_first_step(simulate, case):
    result = simulate(case)
    assert result["cudnn_share_of_pairs"] >= 0.97 and result["new_cudnn_plans"] == 0


def test_the_stub_names_itself_and_the_benchmarks_refuse_it(simulate, cuda_torch, tmp_path):
    assert "not a GPU" in simulate("8B at 128K")["device"]
    for module in ("benchmarks.gpu_report", "benchmarks.run"):
        environment = stub_environment(cuda_torch, values=False)
        done = run_python(environment, "-m", module, f"--out={tmp_path}/result.json", timeout=100, status=2)
        assert "CUDA stub" in done.stderr and not any(tmp_path.iterdir())
