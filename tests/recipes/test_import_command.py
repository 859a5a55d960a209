import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.data.support import ulysft


def test_the_output_file_has_what_standard_output_would_and_is_never_overwritten(axolotl):
    printed = axolotl({}).out
    written = axolotl({}, "--output", "run.yaml")
    assert (written.status, written.out, Path("run.yaml").read_text()) == (0, "", printed)
    again = axolotl({"seed": 7}, "--output", "run.yaml")
    assert again.status == 2 and "run.yaml already exists" in again.err
    assert Path("run.yaml").read_text() == printed
    assert "Cannot write nowhere/run.yaml" in axolotl({}, "--output", "nowhere/run.yaml").err


def test_a_refusal_lists_all_keys_and_the_options_that_get_past_it(axolotl):
    keys = {"neftune_noise_alpha": 5, "optimizer": "lion_8bit", "weigth_decay": 0.1, "num_epochs": "many"}
    keys["datasets"] = [{"path": "a.jsonl", "type": "chat_template", "drop_system_message": True}]
    result = axolotl(keys, "--output", "run.yaml")
    assert result.refused.keys() == keys.keys() - {"datasets"} | {"datasets.0.drop_system_message"}
    assert "Did you mean weight_decay?" in result.refused["weigth_decay"]
    assert not Path("run.yaml").exists()

    assert "optimizer" not in axolotl(keys, "--ignore", "optimizer").refused
    accepted = axolotl(keys, *result.err.rpartition("add: ")[2].split())
    assert accepted.config.data.train == "a.jsonl"
    ignored_part = accepted.comments.partition("Left out with --ignore")[2]
    assert all(key in ignored_part for key in result.refused)


def test_a_key_that_could_be_translated_can_be_ignored_too(axolotl):
    result = axolotl({"weight_decay": 0.1}, "--ignore", "weight_decay")
    assert result.config.train.weight_decay == 0 and "weight_decay: You passed --ignore." in result.comments


def test_ignoring_a_key_that_the_recipe_lacks_is_an_error(axolotl):
    result = axolotl({"neftune_noise_alpha": 9}, "--ignore", "neftune_alpha")
    assert result.status == 2 and "is not a key of recipe.yaml. Did you mean neftune_noise_alpha?" in result.err


def test_harmless_keys_and_values_are_listed_with_their_reasons(axolotl):
    keys = {"neftune_noise_alpha": 0, "peft_use_dora": False, "from_the_future": None, "pretrain_multipack_attn": True}
    comments = axolotl(keys | {"liger_rope": True, "logging_steps": 1}).comments
    assert f"{', '.join(keys)}: The value is empty, off or the default" in comments
    assert "liger_rope: ulysft always computes" in comments and "logging_steps: ulysft logs every step" in comments


def test_no_secret_reaches_the_output_or_an_error(axolotl):
    url = "https://user:s3cret@data.example/a.jsonl?signature=s3cret"
    keys = {"hub_token": "s3cret", "comet_api_key": "s3cret", "env": {"HF_TOKEN": "s3cret"}}
    keys |= {"datasets": [{"path": url}], "deepspeed": {"zero_optimization": {}, "comet": {"api_key": "s3cret"}}}
    result = axolotl(keys)
    assert result.config.data.train == "https://data.example/a.jsonl" and "are not copied" in result.comments
    refused = axolotl(keys | {"my_password": "s3cret", "seed": "s3cret"})
    assert refused.refused.keys() == {"my_password", "seed"}
    assert "s3cret" not in result.out + result.err + refused.err


@pytest.mark.parametrize("line_break", ["\n", "\r", "\x85", "\u2028", "\x00\n"])
def test_a_line_break_in_a_key_stays_inside_its_comment(axolotl, line_break):
    result = axolotl({f"note{line_break}task: dpo{line_break}#": None})
    assert yaml.safe_load(result.out) == yaml.safe_load(axolotl({}).out) and "task: dpo" in result.comments


@pytest.mark.parametrize("text", ["{{ m }}\n# no comment\ntask: dpo\n", "costs ${{ price }} or ${x}", "1.10", "no"])
def test_text_arrives_unchanged(axolotl, text):
    assert axolotl({"chat_template_jinja": text}).config.model.chat_template == text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base_model: a/b\n  lora_r: 8\n", "recipe.yaml:2 is not valid YAML"),
        ("base_model: a/b\nseed: 1\nseed: 2\n", "recipe.yaml:3 is not valid YAML: found duplicate key seed"),
        ("- base_model\n", "not a YAML mapping"),
        ("", "neither an Axolotl nor a TRL recipe"),
        ("model: {name: a/b}\n", "pass it to `ulysft train --config`"),
        ("distributed_type: DEEPSPEED\n", "add `accelerate_config: recipe.yaml`"),
        ("base_model: a/b\ndatasets: [{type: alpaca}]\n", "recipe.yaml: datasets.0 has no path"),
        ("base_model: a/b\nmicro_batch_size: yes\n", "micro_batch_size: Its value is not valid. Expected a number"),
        ("base_model: a/b\nlearning_rate: -1\n", "learning_rate: Its value is not valid for train.lr."),
        ("base_model: a/b\nstreaming: true\nval_set_size: 0.1\n", "data.eval_fraction comes from val_set_size"),
    ],
)
def test_bad_input_is_named(imported, text, message):
    result = imported(text)
    assert (result.status, result.out) == (2, "") and message in result.err


def test_numbers_are_read_as_people_write_them(imported):
    result = imported("base_model: a/b\nsequence_len: 250_000\nlearning_rate: '3e-5'\nweight_decay: 1e-2\n")
    result.assert_settings({"data.seq_len": 250_000, "train.lr": 3e-5, "train.weight_decay": 0.01})
    assert "The recipe gives no value for data.train" in result.comments


@pytest.mark.parametrize(("key", "trainer"), [("base_model", "Axolotl"), ("model_name_or_path", "TRL")])
def test_train_points_to_import(key, trainer):
    Path("my recipe.yaml").write_text(f"{key}: a/b\n")
    error = ulysft("train", "--config", "my recipe.yaml").err
    assert (
        f"Unknown setting {key}" in error and f"{trainer}, translate it with `ulysft import 'my recipe.yaml'" in error
    )


def test_a_typo_in_our_own_settings_does_not_point_to_import():
    Path("run.yaml").write_text("train: {learning_rate: 1}\n")
    error = ulysft("train", "--config", "run.yaml", "base_model=a/b").err
    assert "Unknown setting train.learning_rate" in error and "ulysft import" not in error


def test_importing_needs_no_torch():
    program = "import importlib, sys; importlib.import_module('ulysft.cli.import'); print('torch' in sys.modules)"
    top = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", program], cwd=top, text=True, timeout=120) == "False\n"
