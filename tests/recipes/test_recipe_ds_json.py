import json
from pathlib import Path

import pytest

from tests.data.support import ulysft

WITH_SCHEDULER = {
    "zero_optimization": {"stage": 3},
    "gradient_clipping": 0.5,
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.95]}},
    "scheduler": {"type": "WarmupDecayLR", "params": {"warmup_num_steps": 7, "total_num_steps": "auto"}},
}


def saved(content, name="ds.json"):
    Path(name).write_text(json.dumps(content))
    return name


@pytest.mark.parametrize("is_inline", [False, True])
def test_the_jsons_values_override_the_recipes(axolotl, is_inline):
    value = WITH_SCHEDULER if is_inline else saved(WITH_SCHEDULER)
    result = axolotl({"deepspeed": value, "lr_scheduler": "cosine", "warmup_ratio": 0.2})
    result.assert_settings(
        {"ds_config": "zero3_no_offload" if is_inline else "ds.json", "train.lr": 1e-4, "train.max_grad_norm": 0.5}
        | {"train.adam_betas": [0.9, 0.95], "train.lr_schedule": "linear", "train.warmup_steps": 7}
    )
    assert "warmup_ratio, lr_scheduler: It is overridden by the DeepSpeed JSON." in result.comments


def test_the_jsons_accumulation_counts_in_the_global_batch_size(trl):
    name = saved({"zero_optimization": {"stage": 2}, "gradient_accumulation_steps": 4})
    assert trl({"deepspeed": name, "num_processes": 2}).config.train.global_batch_size == 8 * 4 * 2


def test_stage_1_runs_as_stage_2(axolotl):
    result = axolotl({"deepspeed": saved({"zero_optimization": {"stage": 1}})})
    assert result.config.deepspeed.stage == 2 and "ZeRO stage 1 runs as stage 2" in result.comments


def test_the_json_is_found_above_the_recipe(tmp_path):
    Path("project/recipes").mkdir(parents=True)
    saved({"zero_optimization": {"stage": 3}}, "project/ds.json")
    Path("project/recipes/a.yaml").write_text("base_model: a/b\ndeepspeed: ds.json\n")
    assert f"ds_config: {tmp_path}/project/ds.json\n" in ulysft("import", "project/recipes/a.yaml").out


def test_axolotls_own_json_need_not_be_present(axolotl):
    result = axolotl({"deepspeed": "deepspeed_configs/zero3_bf16.json"})
    assert result.config.ds_config == "auto" and "deepspeed: The file was not found." in result.comments


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("missing.json", "missing.json was not found"),
        ("ds.json", 'ds.json: ulysft does not support optimizer.type = "Lamb"'),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "ulysft does not support zero_"),
    ],
)
def test_a_missing_or_unsupported_json_is_refused_until_it_is_ignored(axolotl, value, message):
    saved({"optimizer": {"type": "Lamb"}})
    assert axolotl({"deepspeed": value}).refused["deepspeed"].startswith(message)
    assert axolotl({"deepspeed": value}, "--ignore", "deepspeed").config.ds_config == "auto"
