import json
from pathlib import Path

import pytest

from ulysft.recipes.alpaca import TRANSFORM_NAME, add_prompt

LORA = {"adapter": "lora", "lora_r": 8, "lora_alpha": 4}
EVALUATED = {"val_set_size": 0.1}


def dataset(**keys):
    return {"datasets": [{"path": "acme/logs", "type": "chat_template"} | keys]}


def test_axolotls_defaults_are_written_out(axolotl):
    axolotl({}).assert_settings(
        {"task": "sft", "data.seq_len": 512, "data.packing": False, "data.overlong": "drop", "data.turns": "whole"}
        | {"train.sequence_parallel": 1, "train.seed": 42, "train.lr_schedule": "cosine", "train.warmup_ratio": 0.03}
    )


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"num_epochs": 2.5, "seed": 0}, {"train.epochs": 2.5, "train.seed": 0}),
        ({"max_steps": 1000}, {"train.max_steps": 1000, "train.warmup_steps": 30}),
        ({"max_steps": 10_000}, {"train.warmup_steps": 100}),
        ({"warmup_ratio": 0.2}, {"train.warmup_ratio": 0.2, "train.warmup_steps": None}),
        ({"lr_scheduler": "constant", "warmup_steps": 9}, {"train.lr_schedule": "constant", "train.warmup_steps": 0}),
        ({"lr_scheduler": "constant_with_warmup", "warmup_steps": 9}, {"train.warmup_steps": 9}),
        ({"cosine_min_lr_ratio": 0.1}, {"train.min_lr_ratio": 0.1}),
        ({"adam_beta2": 0.95, "max_grad_norm": 0}, {"train.adam_betas": [0.9, 0.95], "train.max_grad_norm": 0}),
        ({"micro_batch_size": 2, "batch_size": 16}, {"train.micro_batch_size": 2, "train.grad_accum": 8}),
        ({"context_parallel_size": 4, "tensor_parallel_size": 2}, {"train.sequence_parallel": 8}),
        ({"sequence_parallel_degree": 4}, {"train.sequence_parallel": 4}),
        ({"bf16": False}, {"train.precision": "fp32"}),
        ({"bf16": False, "fp16": True}, {"train.precision": "auto"}),
        ({"excess_length_strategy": "truncate"}, {"data.overlong": "error"}),
        ({"excess_length_strategy": "raise"}, {"data.overlong": "error"}),
        ({"shuffle_merged_datasets": False}, {"data.shuffle": True}),
        ({"shuffle_merged_datasets": False, "curriculum_sampling": True}, {"data.shuffle": False}),
        ({"lora_r": 8}, {"lora.r": 0}),
        (LORA, {"lora.r": 8, "lora.alpha": 4, "lora.dropout": 0, "lora.target_modules": ["q_proj", "v_proj"]}),
        (LORA | {"lora_target_linear": True}, {"lora.target_modules": "all-linear"}),
        (LORA | {"adapter": "qlora", "peft_use_rslora": True}, {"model.load_in_4bit": True, "lora.use_rslora": True}),
        (LORA | {"lora_model_dir": "old"}, {"model.adapter": "old", "lora.r": 0}),
        (
            {"tokens": ["<a>"], "special_tokens": {"additional_special_tokens": ["<b>"], "pad_token": "<p>"}},
            {"model.add_tokens": ["<a>", "<b>"]},
        ),
        (
            {
                "overrides_of_model_config": {
                    "rope_scaling": {"type": "yarn"},
                    "rope_theta": 1e6,
                    "sliding_window": None,
                }
            },
            {"model.rope": {"type": "yarn", "rope_theta": 1e6}, "model.config": {"sliding_window": None}},
        ),
        (EVALUATED | {"evals_per_epoch": 4}, {"data.eval_fraction": 0.1, "train.eval_every": "epoch"}),
        (EVALUATED | {"eval_steps": 0.25, "max_steps": 50}, {"train.eval_every": 13}),
        (EVALUATED | {"early_stopping_patience": 3}, {"train.patience": 3, "train.keep_best": "loss"}),
        ({"eval_steps": 5, "save_steps": 7}, {"train.eval_every": None, "train.save_every": 7}),
        ({"wandb_project": "lamps"}, {"train.report_to": ["wandb"]}),
        ({"rl": "ipo", "rl_beta": 0.3}, {"task": "dpo", "dpo.loss": "ipo", "dpo.beta": 0.3, "data.seq_len": 1024}),
        (LORA | {"rl": "dpo", "lora_dropout": 0.1, "rpo_alpha": 0.5}, {"lora.dropout": 0, "dpo.sft_weight": 0.5}),
        ({"reward_model": True, "num_labels": 1}, {"task": "reward", "data.overlong": "error"}),
    ],
)
def test_a_key_becomes_its_setting(axolotl, keys, expected):
    axolotl(keys).assert_settings(expected)


@pytest.mark.parametrize(
    ("keys", "refused_key"),
    [
        ({"train_on_inputs": True}, "train_on_inputs"),
        ({"rl": "grpo"}, "rl"),
        ({"optimizer": "schedule_free_adamw"}, "optimizer"),
        ({"lr_scheduler": "one_cycle"}, "lr_scheduler"),
        ({"lr_scheduler_kwargs": {"num_cycles": 3}}, "lr_scheduler_kwargs.num_cycles"),
        ({"chat_template": "chatml"}, "chat_template"),
        ({"special_tokens": {"eos_token": "<end>"}}, "special_tokens.eos_token"),
        ({"plugins": ["axolotl.integrations.kd.KDPlugin"]}, "plugins"),
        ({"liger_use_token_scaling": True}, "liger_use_token_scaling"),
        ({"attn_implementation": "s2"}, "attn_implementation"),
        ({"pretrain_multipack_attn": False}, "pretrain_multipack_attn"),
        ({"accelerator_config": {"split_batches": True, "even_batches": True}}, "accelerator_config.split_batches"),
        ({"overrides_of_model_config": {"rope_theta": 1e6}}, "overrides_of_model_config.rope_theta"),
        ({"val_set_size": 100}, "val_set_size"),
        ({"resume_from_checkpoint": "out/checkpoint-5"}, "resume_from_checkpoint"),
        ({"reward_model": True, "num_labels": 2}, "num_labels"),
        ({"adapter": "lora", "lora_r": 8}, "lora_alpha"),
        (dataset(type="oasst"), "datasets.0.type"),
        (dataset(type={"format": "Q: {instruction}"}), "datasets.0.type.format"),
        (dataset(roles_to_train=["user", "assistant"]), "datasets.0.roles_to_train"),
        (dataset(roles={"assistant": ["keeper"]}), "datasets.0.roles"),
        (dataset(train_on_eos="last"), "datasets.0.train_on_eos"),
        (dataset(message_property_mappings={"role": "speaker"}), "datasets.0.message_property_mappings.role"),
        (dataset(chat_template_jinja="{{ b }}") | {"chat_template_jinja": "{{ a }}"}, "datasets.0.chat_template_jinja"),
        (dataset(split="train[:500]"), "datasets.0.split"),
        (dataset(split="train[:10%]") | {"num_epochs": 2}, "datasets.0.split"),
        ({"test_datasets": [{"path": "acme/logs", "split": "test[:10%]"}]}, "test_datasets.0.split"),
    ],
)
def test_a_key_that_changes_what_is_learned_is_refused_until_it_is_ignored(axolotl, keys, refused_key):
    assert list(axolotl(keys).refused) == [refused_key]
    accepted = axolotl(keys, "--ignore", refused_key)
    assert accepted.config.model.name == "acme/lighthouse" and f"{refused_key}: " in accepted.comments


@pytest.mark.parametrize(
    ("keys", "sources"),
    [
        ({}, "acme/logs::train"),
        ({"name": "en", "split": "sft", "revision": "v2"}, "acme/logs@v2:en:sft"),
        ({"name": ["en", "de"]}, ["acme/logs:en:train", "acme/logs:de:train"]),
        ({"split": "a+b[25%:]"}, ["acme/logs::a", {"path": "acme/logs::b", "weight": 0.75}]),
        ({"split": "train[-10%:]"}, [{"path": "acme/logs::train", "weight": 0.1}]),
        ({"data_files": "x/a.jsonl", "revision": "refs/pr/1"}, "hf://datasets/acme/logs@refs%2Fpr%2F1/x/a.jsonl"),
        ({"path": "json", "data_files": ["a.jsonl", "/b.jsonl"]}, ["a.jsonl", "/b.jsonl"]),
        ({"path": "json", "data_files": {"train": "a.jsonl", "test": "b.jsonl"}}, "a.jsonl"),
        ({"path": "logs/a.jsonl.gz", "ds_type": "json", "split": "train"}, "logs/a.jsonl.gz"),
        ({"path": "s3://bucket/logs"}, "s3://bucket/logs"),
        ({"path": "local/folder"}, "local/folder"),
        ({"path": "local/folder", "data_files": "local/folder/a.jsonl"}, "local/folder/a.jsonl"),
    ],
)
def test_a_dataset_becomes_its_sources(axolotl, keys, sources):
    Path("local/folder").mkdir(parents=True)
    axolotl(dataset(**keys)).assert_settings({"data.train": sources})


def test_plain_text_is_pretraining_and_each_source_keeps_its_own_field(axolotl):
    books = {"path": "books.jsonl", "type": "completion", "field": "chapter"}
    result = axolotl({"datasets": [{"path": "web.jsonl", "type": "completion"}, books], "sample_packing": True})
    sources = ["web.jsonl", {"path": "books.jsonl", "columns": {"text": "chapter"}}]
    result.assert_settings({"task": "pretrain", "data.train": sources, "data.columns": {}, "data.packing": True})


def test_plain_text_beside_conversations_is_learned_in_full_and_never_dropped(axolotl):
    datasets = [{"path": "web.jsonl", "type": "completion"}, {"path": "chats.jsonl", "type": "chat_template"}]
    sources = [{"path": "web.jsonl", "marker": None}, "chats.jsonl"]
    axolotl({"datasets": datasets}).assert_settings({"task": "sft", "data.train": sources, "data.overlong": "error"})


def test_a_pretraining_dataset_is_streamed(axolotl):
    keys = {"datasets": None, "pretraining_dataset": [{"path": "acme/web", "text_column": "body"}], "max_steps": 9}
    axolotl(keys | {"saves_per_epoch": 1}).assert_settings(
        {"task": "pretrain", "data.streaming": True, "data.train": "acme/web::train", "data.columns": {"text": "body"}}
        | {"data.packing": True, "train.save_every": "30m"}
    )


def test_settings_that_all_sources_share_go_into_the_data_section(axolotl):
    keys = dataset(field_messages="turns", message_property_mappings={"role": "from", "content": "value"})
    axolotl(keys | {"test_datasets": keys["datasets"]}).assert_settings(
        {"data.train": "acme/logs::train", "data.eval": "acme/logs::test", "data.columns": {"messages": "turns"}}
    )


@pytest.mark.parametrize(
    ("keys", "columns"),
    [
        (dataset(type={"field_instruction": "q", "field_output": "a"}), {"prompt": "q", "completion": "a"}),
        (dataset(type={"field_prompt": "q", "field_chosen": "a"}) | {"rl": "dpo"}, {"prompt": "q", "chosen": "a"}),
        (dataset(type="chat_template.default", field_messages="turns") | {"rl": "dpo"}, {"question": "turns"}),
        (dataset(type="bradley_terry.chat_template") | {"reward_model": True}, {"question": "input"}),
    ],
)
def test_field_names_become_columns(axolotl, keys, columns):
    assert axolotl(keys).config.data.columns == columns


def test_alpaca_records_keep_alpacas_prompt(axolotl):
    assert axolotl(dataset(type="alpaca")).config.data.transform == TRANSFORM_NAME == "ulysft.recipes.alpaca:add_prompt"
    record = {"instruction": "Is it lit?", "input": "", "output": "No."}
    plain, with_input = add_prompt(record), add_prompt(record | {"input": "It is dark."})
    assert plain["completion"] == with_input["completion"] == "No."
    assert plain["prompt"].endswith("the request.\n\n### Instruction:\nIs it lit?\n\n### Response:\n")
    assert with_input["prompt"].endswith("Is it lit?\n\n### Input:\nIt is dark.\n\n### Response:\n")
    assert "paired with an input" in with_input["prompt"] and "paired" not in plain["prompt"]
    with pytest.raises(ValueError, match="needs the field output"):
        add_prompt({"instruction": "Is it lit?"})


def test_an_axolotl_recipe_takes_no_task_option(axolotl):
    assert "Remove --task." in axolotl({}, "--task", "dpo").err


@pytest.mark.slow
def test_an_imported_recipe_trains_with_its_batch_size_and_learning_rate(axolotl, tmp_path):
    from tests.support.ranks import metrics, ulysft
    from tests.support.tiny import tiny_model, tiny_tokenizer, words, write_jsonl

    tiny_tokenizer(tiny_model(tmp_path / "model"))
    documents = write_jsonl(tmp_path / "logs.jsonl", [{"body": words(40, seed)} for seed in range(8)])
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}, "gradient_accumulation_steps": "auto"}))
    keys = {
        "base_model": str(tmp_path / "model"),
        "output_dir": str(tmp_path / "run"),
        "deepspeed": str(tmp_path / "ds.json"),
    }
    keys |= {"datasets": [{"path": documents, "type": "completion", "field": "body"}], "sample_packing": True}
    keys |= {"sequence_len": 32, "gradient_accumulation_steps": 3, "max_steps": 2, "lr_scheduler": "constant"}
    assert axolotl(keys, "--output", "run.yaml").status == 0

    ulysft(1, "train", "--config", str(tmp_path / "run.yaml"), f"data.cache_dir={tmp_path}/cache").expect(0)
    assert [(step["tokens"], step["lr"]) for step in metrics(tmp_path / "run")] == [(3 * 32, 1e-4)] * 2


def test_the_minimum_length_is_kept(axolotl):
    axolotl({"min_sample_len": 200, "sequence_len": 500}).assert_settings({"data.min_length": 200})
