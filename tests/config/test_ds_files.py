"""DeepSpeed JSONs as they are written for other trainers."""

import json
import os
from unittest import mock

import pytest

from tests.data.support import ulysft
from ulysft import UserError, load_config
from ulysft.zero.schema_check import check_schema

STEPS = ["steps", "--rows=8", "data.train=a.jsonl"]
TWO, CPU = {"zero_optimization": {"stage": 2}}, {"device": "cpu"}
SCALING = {"loss_scale": 0, "loss_scale_window": 1000, "initial_scale_power": 16, "hysteresis": 2}


def zero(stage, **keys):
    return {"zero_optimization": {"stage": stage, **keys}}


@pytest.fixture
def saved(tmp_path):
    def saved(values):
        (path := tmp_path / "ds.json").write_text(json.dumps(values))
        return path

    return saved


@pytest.mark.parametrize(
    ("given", "same", "note"),
    [
        (zero(1, legacy_stage1=True), TWO, "stage 1 runs as stage 2"),
        (zero(0), TWO, "stage 0 runs as stage 2"),
        (zero(1, offload_optimizer=CPU), zero(2, offload_optimizer=CPU), "stage 1 runs as stage 2"),
        ({"zero_optimization": True}, TWO, "stage 1 runs as stage 2"),
        (zero("auto"), TWO, "no ZeRO stage"),
        ({"gradient_clipping": "auto"}, TWO | {"gradient_clipping": "auto"}, "no ZeRO stage"),
        (TWO | {"bf16": {"enabled": "auto", "loss_scale": 0}}, TWO | {"bf16": {"enabled": "auto"}}, "bf16.loss_scale"),
        (TWO | {"bfloat16": {"enabled": True, **SCALING}}, TWO | {"bf16": {"enabled": True}}, "no loss scaling"),
        (TWO | {"bf16": {"enabled": "false"}}, TWO | {"bf16": {"enabled": False}}, None),
        (TWO | {"seq_parallel_communication_data_type": "bf16"}, TWO, "summed in fp32"),
        (TWO | {"communication_data_type": "FP16"}, TWO, "summed in fp32"),
        (TWO | {"gradient_allreduce_op": "sum", "prescale_gradients": True}, TWO, "mean loss"),
        (TWO | {"data_types": {"keep_in_fp32_modules": ["norm"]}}, TWO | {"data_types": {}}, "the run's precision"),
        (TWO | {"amp": {"enabled": "auto", "opt_level": "auto"}, "sparse_gradients": False}, TWO, None),
        (zero(2, cpu_offload=True), zero(2, offload_optimizer=CPU), None),
        (zero(2, cpu_offload=False), TWO, None),
        (zero(3, cpu_offload_param=True, mics_shard_size=-1), zero(3, offload_param=CPU), None),
        (
            zero(3, cpu_offload_params=True, cpu_offload_use_pin_memory=False),
            zero(3, offload_param=CPU | {"pin_memory": False}),
            None,
        ),
        (zero(3, max_live_parameters=1e9), zero(3, stage3_max_live_parameters=1e9), None),
    ],
)
def test_it_is_read_as_its_equivalent_which_deepspeed_takes(saved, given, same, note):
    """The plan and the engine know the file through `values` alone."""
    assert load_config(ds_config=saved(given)).deepspeed.values == same
    outcome = ulysft(*STEPS, "--ds_config", saved(given))
    assert outcome.status == 0, outcome.err
    assert outcome.err.count("note: ") == bool(note) and (note or "") in outcome.err


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (zero(2, overlap_com=True), "zero_optimization.overlap_com: there is no such key. Did you mean overlap_comm?"),
        (
            zero(3, offload_param=CPU | {"pin_mem": True}),
            "offload_param.pin_mem: there is no such key. Did you mean pin",
        ),
        (zero(2, reduce_bucket_size="big", zebra=1), "zero_optimization.reduce_bucket_size: Input should be"),
        (zero(2, offload_optimizer="cpu"), "refuses zero_optimization.offload_optimizer:"),
        (zero(2, cpu_offload=False, offload_optimizer=CPU), "refuses zero_optimization.cpu_offload:"),
        (
            TWO | {"bfloat16": {"zebra": 1}},
            "refuses bfloat16.zebra: there is no such key. Correct that key, or remove it.",
        ),
        (TWO | {"checkpoint": {"tag_validation": "no"}}, "refuses checkpoint.tag_validation:"),
        (TWO | {"tensorboard": True}, "refuses tensorboard:"),
        ({"zero_optimisation": {"stage": 3}, "bf16": {}}, "Did you mean zero_optimization?"),
        ({"hidden_size": 8}, 'has no "zero_optimization" section'),
        ({"zero_optimization": 3}, "zero_optimization is not a section"),
    ],
)
def test_what_deepspeed_would_refuse_is_named_by_steps(saved, given, said):
    outcome = ulysft(*STEPS, "--ds_config", saved(given))
    assert outcome.status == 2 and "ds.json" in outcome.err and said in outcome.err, outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("command", [["plan"], ["slurm"], ["train", "--nproc=2"]])
def test_and_before_the_model_is_read_or_a_rank_starts(saved, command, tmp_path):
    inputs = [f"model.name={tmp_path}", "data.train=mock:1"]  # The folder holds no model.
    with mock.patch.dict(os.environ):  # `train` sets the process up
        outcome = ulysft(*command, *inputs, "--ds_config", saved(zero(2, zebra=1)))
    # A rank's message would go to the real standard error.
    assert outcome.status == 2 and "DeepSpeed refuses zero_optimization.zebra" in outcome.err


@pytest.mark.parametrize("name", ["zero2", "zero3_no_offload", "zero3_ulysses"])
def test_the_shipped_configs_pass_the_check_that_commands_spare_them(name):
    config = load_config(ds_config=name)
    assert config.deepspeed.is_shipped
    check_schema(config)


def test_an_accumulation_from_the_json_is_blamed_on_the_json_and_the_hint_works(saved):
    def plan(accumulation):
        path = saved(TWO | {"gradient_accumulation_steps": accumulation})
        return load_config(None, ["train.global_batch_size=4"], path).plan(rows=8, world_size=1)

    with pytest.raises(UserError, match=r'Set gradient_accumulation_steps to "auto".* In \S+ds\.json') as error:
        plan(1)
    assert "Leave train.grad_accum unset" not in str(error.value)
    assert plan("auto").grad_accum == 4
