import dataclasses
from pathlib import Path

import pytest

NOT_SUPERVISED = {"assistant_only_loss": None}


@pytest.mark.parametrize(
    ("task", "config_class"), [("sft", "SFTConfig"), ("dpo", "DPOConfig"), ("reward", "RewardConfig")]
)
def test_the_defaults_are_those_of_the_installed_trl(trl, task, config_class):
    library = pytest.importorskip("trl")
    fields = [*dataclasses.fields(getattr(library, config_class)), *dataclasses.fields(library.ModelConfig)]
    defaults = {field.name: field.default for field in fields}
    keys = {"use_peft": True} | ({} if task == "sft" else NOT_SUPERVISED)
    same_meaning = {
        "train.lr": "learning_rate",
        "train.lr_schedule": "lr_scheduler_type",
        "train.warmup_steps": "warmup_steps",
        "train.epochs": "num_train_epochs",
        "train.micro_batch_size": "per_device_train_batch_size",
        "train.weight_decay": "weight_decay",
        "train.max_grad_norm": "max_grad_norm",
        "train.seed": "seed",
        "lora.r": "lora_r",
        "lora.alpha": "lora_alpha",
    }
    expected = {setting: defaults[key] for setting, key in same_meaning.items()}
    expected["data.seq_len"] = defaults["max_length"] * (1 if task == "sft" else 2)
    expected["lora.dropout"] = 0 if defaults.get("disable_dropout") else defaults["lora_dropout"]
    trl(keys, "--task", task).assert_settings(expected | {"data.packing": False})


@pytest.mark.parametrize(
    ("task", "config_class"), [("sft", "SFTConfig"), ("dpo", "DPOConfig"), ("reward", "RewardConfig")]
)
def test_every_key_of_the_installed_trl_is_known_and_harmless_at_its_default(trl, task, config_class):
    library = pytest.importorskip("trl")
    classes = (getattr(library, config_class), library.ModelConfig, library.ScriptArguments)
    fields = [field for config in classes for field in dataclasses.fields(config)]
    defaults = {field.name: field.default for field in fields if isinstance(field.default, bool | int | float | str)}
    keys = defaults | {"assistant_only_loss": True if task == "sft" else None}
    assert len(defaults) > 80 and trl(keys, "--task", task).config.task == task

    all_keys = NOT_SUPERVISED | {field.name: "some value" for field in fields}
    refused = trl(all_keys | {"use_peft": True, "load_in_4bit": True}, "--task", task).refused
    assert [key for key, reason in refused.items() if "does not know" in reason] == []


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, {"task": "sft", "data.train": "acme/chats::train", "data.eval": None, "data.overlong": "error"}),
        (NOT_SUPERVISED | {"dataset_text_field": "body"}, {"data.columns": {"text": "body"}, "data.marker": None}),
        (
            {"dataset_config": "en", "dataset_train_split": "sft", "eval_strategy": "steps", "eval_steps": 20},
            {"data.train": "acme/chats:en:sft", "data.eval": "acme/chats:en:test", "train.eval_every": 20},
        ),
        ({"eval_strategy": False, "save_strategy": "no"}, {"data.eval": None, "train.save_every": None}),
        ({"dataset_streaming": True, "max_steps": 5}, {"data.streaming": True, "train.max_steps": 5}),
        ({"max_length": None}, {"data.seq_len": None}),
        ({"max_seq_length": 99, "truncation_mode": "keep_end"}, {"data.seq_len": 99, "data.overlong": "trim_context"}),
        ({"warmup_steps": 0.1}, {"train.warmup_ratio": 0.1, "train.warmup_steps": None}),
        ({"warmup_steps": 0, "warmup_ratio": 0.1}, {"train.warmup_ratio": 0.1, "train.warmup_steps": None}),
        (
            {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 2e-6}},
            {"train.lr_schedule": "cosine", "train.min_lr_ratio": 0.1},
        ),
        ({"use_peft": True, "lora_target_modules": [".*_proj"]}, {"lora.target_modules": ".*_proj"}),
        ({"lora_r": 64}, {"lora.r": 0}),
        ({"chat_template_path": "chat.jinja"}, {"model.chat_template": "chat.jinja"}),
        ({"report_to": ["trackio", "wandb"]}, {"train.report_to": ["wandb"]}),
        ({"train_sampling_strategy": "sequential"}, {"data.shuffle": False}),
        (NOT_SUPERVISED | {"beta": 0.05}, {"task": "dpo", "dpo.beta": 0.05, "train.lr": 1e-6}),
        (
            NOT_SUPERVISED | {"loss_type": ["ipo", "sft"], "loss_weights": [1, 0.2]},
            {"task": "dpo", "dpo.loss": "ipo", "dpo.sft_weight": 0.2},
        ),
        (NOT_SUPERVISED | {"lora_task_type": "SEQ_CLS"}, {"task": "reward", "data.overlong": "drop"}),
    ],
)
def test_a_key_becomes_its_setting(trl, keys, expected):
    trl(keys).assert_settings(expected)


@pytest.mark.parametrize(
    ("keys", "refused_key"),
    [
        (NOT_SUPERVISED, "assistant_only_loss"),
        (NOT_SUPERVISED | {"dataset_text_field": "text"}, "assistant_only_loss"),
        (NOT_SUPERVISED | {"completion_only_loss": False}, "completion_only_loss"),
        (NOT_SUPERVISED | {"dataset_text_field": "messages"}, "assistant_only_loss"),
        ({"num_generations": 8}, "num_generations"),
        ({"dataset_train_split": "train[:50%]+train[50%:]", "num_train_epochs": 1}, "dataset_train_split"),
        ({"loss_type": "dft"}, "loss_type"),
        (NOT_SUPERVISED | {"loss_type": "hinge"}, "loss_type"),
        (NOT_SUPERVISED | {"loss_type": ["sigmoid", "sft"], "loss_weights": [0.5, 1]}, "loss_weights"),
        ({"packing": True, "packing_strategy": "wrapped"}, "packing_strategy"),
        ({"chat_template_path": "acme/other-model"}, "chat_template_path"),
        ({"use_peft": True, "use_dora": True}, "use_dora"),
        ({"model_init_kwargs": {"dtype": "bfloat16", "num_layers": 2}}, "model_init_kwargs.num_layers"),
        ({"datasets": [{"path": "a/b", "fraction": 0.3}, {"path": "c/d"}]}, "datasets.0.fraction"),
        ({"accelerate_config": "missing.yaml"}, "accelerate_config"),
        ({"num_processes": 6, "parallelism_config": {"sp_size": 4}}, "num_processes"),
    ],
)
def test_a_key_that_changes_what_is_learned_is_refused_until_it_is_ignored(trl, keys, refused_key):
    assert list(trl(keys).refused) == [refused_key]
    accepted = trl(keys, "--ignore", refused_key)
    assert accepted.config.model.name == "acme/lighthouse" and f"{refused_key}: " in accepted.comments


def test_wrapped_packing_of_plain_text_is_pretraining(trl):
    result = trl(NOT_SUPERVISED | {"packing": True, "packing_strategy": "wrapped"}, "--task", "pretrain")
    result.assert_settings({"task": "pretrain", "data.packing": True, "data.seq_len": 1024})


def test_a_mixture_replaces_dataset_name(trl):
    datasets = [
        {"path": "acme/logs", "name": "en", "columns": ["prompt", "completion", "id"]},
        {"path": "acme/books", "data_dir": "novels"},
        {"path": "parquet", "data_files": "local/*.parquet"},
    ]
    logs = {"path": "acme/logs:en:train", "columns": {"prompt": "prompt", "completion": "completion"}}
    result = trl({"datasets": datasets, "test_split_size": 0.02})
    sources = [logs, "hf://datasets/acme/books/novels", "local/*.parquet"]
    result.assert_settings({"data.train": sources, "data.eval_fraction": 0.02})
    assert "dataset_name: It is overridden by datasets." in result.comments


def test_the_number_of_processes_fixes_the_global_batch_size(trl):
    keys = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trl(keys).assert_settings({"train.grad_accum": 3, "train.global_batch_size": None})
    trl(keys | {"num_processes": 4}).assert_settings({"train.grad_accum": None, "train.global_batch_size": 24})
    trl(keys | {"accelerate_config": "zero2"}).assert_settings({"ds_config": "zero2", "train.global_batch_size": 48})


def test_an_accelerate_config_gives_the_zero_stage_and_the_parallelism(trl):
    Path("launch.yaml").write_text(
        "distributed_type: DEEPSPEED\nnum_processes: 16\n"
        "deepspeed_config: {zero_stage: 3, offload_optimizer_device: cpu, gradient_accumulation_steps: 5}\n"
        "parallelism_config: {parallelism_config_sp_size: 8, parallelism_config_sp_backend: deepspeed}\n"
    )
    trl({"accelerate_config": "launch.yaml", "per_device_train_batch_size": 1}).assert_settings(
        {"ds_config": "zero3_ulysses", "train.sequence_parallel": 8, "train.global_batch_size": 10}
    )


@pytest.mark.parametrize(
    ("record", "is_refused"),
    [
        ('{"text": "The lamp was dark."}', False),
        ('{"prompt": "Lit?", "completion": " No."}', False),
        ('{"messages": [], "text": "The lamp was dark."}', True),
        ('{"text": "broken', True),
    ],
)
def test_local_data_shows_whether_trl_would_train_on_other_tokens(trl, record, is_refused):
    Path("data.jsonl").write_text(record + "\n")
    result = trl(NOT_SUPERVISED | {"dataset_name": None, "datasets": [{"path": "json", "data_files": "data.jsonl"}]})
    if is_refused:
        assert list(result.refused) == ["assistant_only_loss"]
    else:
        result.assert_settings({"data.train": "data.jsonl", "data.marker": None})


def test_completion_only_loss_does_not_apply_to_whole_conversations(trl):
    Path("chats.jsonl").write_text('{"messages": []}\n')
    keys = NOT_SUPERVISED | {"dataset_name": "chats.jsonl", "completion_only_loss": True}
    assert list(trl(keys).refused) == ["assistant_only_loss"]
