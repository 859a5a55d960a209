import json

import pytest

from ulysft import UserError, load_config

ZERO = {"zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": "auto"}}
FOR_THE_TRAINER = ZERO | {
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": 3e-5, "betas": [0.9, 0.95], "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": "auto", "warmup_num_steps": 10}},
    "gradient_accumulation_steps": 4,
    "train_batch_size": "auto",
    "steps_per_print": "auto",
}


def saved(tmp_path, values):
    path = tmp_path / "ds.json"
    path.write_text(values if isinstance(values, str) else json.dumps(values))
    return path


@pytest.mark.parametrize(
    ("name", "stage", "offloads"),
    [("zero3_ulysses", 3, True), ("ds_configs/zero3_no_offload.json", 3, False), ("zero2", 2, False)],
)
def test_shipped_configs_are_found_from_any_folder(tmp_path, monkeypatch, name, stage, offloads):
    monkeypatch.chdir(tmp_path)
    found = load_config(ds_config=name).deepspeed
    assert (found.stage, found.offloads_parameters) == (stage, offloads)


def test_literals_are_adopted_and_autos_filled(tmp_path):
    config = load_config(None, ["train.sequence_parallel=2"], saved(tmp_path, FOR_THE_TRAINER))
    train = config.train
    assert (train.lr, train.adam_betas, train.grad_accum) == (3e-5, (0.9, 0.95), 4)
    assert (train.lr_schedule, train.warmup_steps, train.warmup_curve) == ("constant", 10, "log")
    plan = config.plan(rows=100, world_size=6)
    resolved = config.deepspeed.resolve(plan, clip=1.0, hidden_size=7, layer_size=600, bf16=True)
    assert (resolved["train_batch_size"], resolved["sequence_parallel_size"]) == (12, 2)
    assert resolved["zero_optimization"]["stage3_prefetch_bucket_size"] == 600
    assert "auto" not in json.dumps(resolved) and "optimizer" not in resolved


def test_a_literal_may_agree_with_a_setting_but_not_contradict_it(tmp_path):
    path = saved(tmp_path, FOR_THE_TRAINER)
    assert load_config(None, ["train.grad_accum=4"], path).train.grad_accum == 4
    with pytest.raises(UserError, match=r"gradient_accumulation_steps to 4, but train\.grad_accum is 2"):
        load_config(None, ["train.grad_accum=2"], path)


@pytest.mark.parametrize(
    ("values", "said"),
    [
        (ZERO | {"fp16": {"enabled": True}}, "fp16.enabled"),
        (ZERO | {"optimizer": {"type": "Lamb"}}, "optimizer.type"),
        (ZERO | {"scheduler": {"type": "OneCycle"}}, "scheduler.type"),
        (ZERO | {"train_batch_size": -1}, "train_batch_size is -1"),
        (ZERO | {"bf16": True}, "not a section"),
        ({"zero_optimization": {"stage": 4}}, "zero_optimization.stage"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload_param.device"),
        ({}, "zero_optimization"),
        ('{\n"a": 1,\n}', "ds.json:3 is not valid JSON"),
    ],
)
def test_what_cannot_be_honored_is_refused_by_name(tmp_path, values, said):
    with pytest.raises(UserError) as error:
        load_config(ds_config=saved(tmp_path, values))
    assert said in str(error.value)


def test_the_file_is_read_once(tmp_path):
    path = saved(tmp_path, FOR_THE_TRAINER)
    config = load_config(ds_config=path)
    path.write_text("changed since")
    assert config.with_(train={"seed": 1}).deepspeed.values == FOR_THE_TRAINER


def test_a_batch_size_from_the_json_is_named_as_the_user_wrote_it(tmp_path):
    config = load_config(None, ["train.sequence_parallel=1"], saved(tmp_path, ZERO | {"train_batch_size": 3}))
    with pytest.raises(UserError, match=r"ds\.json, train_batch_size sets train\.global_batch_size"):
        config.plan(rows=10, world_size=2)


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean zero3_ulysses"):
        load_config(ds_config="zero3_ulyses")


def test_an_override_that_the_flag_hides_is_warned_of(capsys):
    assert load_config(None, ["ds_config=zero2"], "ds_configs/zero3_ulysses.json").deepspeed.stage == 3
    assert "Write --ds_config zero2 instead" in capsys.readouterr().err
