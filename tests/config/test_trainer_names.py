import dataclasses
import re

import pytest

from ulysft import UserError, load_config
from ulysft.config.data_settings import RECORD_FIELDS
from ulysft.config.error_messages import is_known_name
from ulysft.config.schema import SETTING_FIELDS, Config
from ulysft.config.trainer_names import TRAINER_NAMES, TRANSLATED_VALUES


def refusal(settings):
    with pytest.raises(UserError) as error:
        load_config(None, settings)
    return error.value.problem


@pytest.mark.parametrize("section", ["", "train.", "lora."])
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("save_steps", "Did you mean train.save_every?"),
        ("save_step", "Did you mean train.save_every?"),
        ("eval_steps", "Did you mean train.eval_every?"),
        ("per_device_train_batch_size", "Did you mean train.micro_batch_size?"),
        ("max_length", "Did you mean data.seq_len?"),
        ("lora_alpha", "Did you mean lora.alpha?"),
        ("logging_steps", "Remove it. It is not needed"),
        ("optim", "Remove it. It has no equivalent"),
        ("adapter", "Did you mean model.adapter? That setting loads an existing adapter."),
    ],
)
def test_a_trainers_name_gets_its_equivalent_in_any_section(section, name, said):
    assert refusal({section + name: 1}).startswith(f"Unknown setting {section}{name}. {said}")


def test_every_name_of_the_installed_libraries_is_ours_or_explained():
    trl = pytest.importorskip("trl")
    from peft import LoraConfig

    classes = (trl.SFTConfig, trl.RewardConfig, trl.DPOConfig, trl.ModelConfig, trl.ScriptArguments, LoraConfig)
    theirs = {field.name for one in classes for field in dataclasses.fields(one)}
    assert "save_steps" in theirs  # those of TrainingArguments
    assert theirs - TRAINER_NAMES.keys() - {name.rpartition(".")[2] for name in SETTING_FIELDS} == set()


def test_every_key_that_is_suggested_exists():
    named = {key for said in TRAINER_NAMES.values() for key in re.findall(r"Did you mean (\S+)\?", said.text)}
    assert named - {*SETTING_FIELDS, *Config.model_fields, *(f"data.columns.{name}" for name in RECORD_FIELDS)} == set()


def test_every_translated_value_is_valid():
    for flag, overrides in TRANSLATED_VALUES.items():
        assert is_known_name(flag.partition("=")[0])
        load_config(None, ["lora.r=1", *overrides.split()])


def test_a_file_for_another_trainer_is_answered_at_once():
    lines = refusal({"learning_rate": 1e-5, "num_train_epochs": 2, "train": {"zebra_steps": 1}}).splitlines()
    assert sorted(lines) == [
        "Unknown setting learning_rate. Did you mean train.lr?",
        "Unknown setting num_train_epochs. Did you mean train.epochs?",
        "Unknown setting train.zebra_steps.",
    ]
