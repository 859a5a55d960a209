"""Mistakes on the command line, such as settings that are written as flags, and the help texts."""

import shlex
from importlib import import_module

import pytest

from tests.data.support import ulysft
from ulysft.cli import COMMANDS

TAKE_SETTINGS = [name for name in COMMANDS if name not in ("export", "import", "examples", "report")]


def refusal(command_line):
    status, out, err = ulysft(*shlex.split(command_line))
    assert (status, out) == (2, "") and err.startswith("error: "), err
    return err


@pytest.mark.parametrize("command", TAKE_SETTINGS)
def test_each_command_says_which_setting_a_flag_stands_for(command):
    required_options = "--lengths 1Ki" if command == "needle" else ""
    said = refusal(f"{command} {required_options} --learning_rate 1e-4")
    assert "Unknown option --learning_rate. Write train.lr=1e-4 instead." in said
    assert said.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "replacement"),
    [
        ("--learning_rate=1e-4", "train.lr=1e-4"),
        ("--learning-rate 1e-4 lora.r=8", "train.lr=1e-4"),
        ("lora.r=8 -lr 1e-4 --nproc 2", "train.lr=1e-4"),
        ("--train.lr 1e-4", "train.lr=1e-4"),
        ("--data.columns.answer reply", "data.columns.answer=reply"),
        ("--output_dir out", "output_dir=out"),
        ("--model org/name", "model.name=org/name"),
        ("--bf16", "train.precision=bf16"),
        ("--bf16 True", "train.precision=bf16"),
        ("--packing", "data.packing=true"),
        ("--use_peft train.seed=1", "lora.r=16"),
        ("--max_steps -1", "train.max_steps=null"),
        ("--sequence_len 8192", "data.seq_len=8192"),
        ("--adapter qlora", "lora.r=16 model.load_in_4bit=true"),
        ("--lora_target_modules q_proj v_proj", "'lora.target_modules=[q_proj,v_proj]'"),
        ("'--response_template=### Answer:'", "'data.marker=### Answer:'"),
        ("--response_template '### Answer:'", "'data.marker=### Answer:'"),
        # These values would mean something different, or would be refused.
        ("--evals_per_epoch 4", "train.eval_every=VALUE"),
        ("--unfrozen_parameters lm_head", "model.freeze=VALUE"),
        ("--eval_strategy steps", "train.eval_every=VALUE"),
        ("--output_dir", "output_dir=VALUE"),
    ],
)
def test_the_hint_shows_what_to_write(flags, replacement):
    assert f"Write {replacement} instead." in refusal(f"train {flags}")


def test_all_flags_of_a_command_for_trl_are_answered_together():
    lines = refusal("train --max_length 8 --gradient_checkpointing --zebra 1").splitlines()
    assert lines[0] == "error: Unknown option --max_length. Write data.seq_len=8 instead."
    assert lines[1].startswith("Unknown option --gradient_checkpointing. Remove it. It is not needed")
    assert lines[2] == "Unknown option --zebra." and lines[3].startswith("Settings are written as key=value")


@pytest.mark.parametrize(
    ("command_line", "said"),
    [
        ("train --confg run.yaml", "Unknown option --confg. Did you mean --config? See `ulysft train --help`."),
        ("train --num_processes 2", "Did you mean --nproc?"),
        ("steps --seq_len 8", "Did you mean --seq-len?"),
        ("eval --outptu a", "Did you mean --output?"),
        ("eval --output_dir a", "Write output_dir=a"),
        ("export a b --merg", "Did you mean --merge?"),
        ("export a b --learning_rate 1", "Unknown option --learning_rate. See"),
        ("export a b c", "unrecognized arguments: c."),
        ("train --save_step 4", "Unknown option --save_step. Did you mean train.save_every?"),
        ("train --unfrozen_parameters x", "instead. That setting is a regular expression"),
        ("plan --gpu-type h100", "Did you mean --gpu?"),
        ("plan --mem 1TB", "Did you mean --host-memory?"),
        ("plan --gpus 32", "Did you mean --gpus-per-node?"),
        ("slurm --gpu h100", "Did you mean --gpu-type?"),
        ("slurm --host-memory 1TB", "Did you mean --mem?"),
        ("export a --merge", "required: out. Write the command as in `ulysft export runs/my-run merged-model --merge`"),
        ("merge", "run `ulysft export` with --merge"),
        ("serve", "exporting.md"),
        ("finetune", "run `ulysft train`"),
        ("trian", "Unknown command trian. Did you mean train?"),
        ("--config run.yaml", "The first argument must be a command"),
    ],
)
def test_a_misspelt_option_or_command_gets_the_nearest(command_line, said):
    assert said in refusal(command_line)


@pytest.mark.parametrize(
    "flags",
    [
        "--dataset_name https://me:s3cret@host/a.jsonl",
        "--dataset_name=https://host/a.jsonl?signature=s3cret",
        "--data.train a.jsonl s3://key:s3cret@bucket/b.jsonl",
        "--hub_token s3cret",
        "--token s3cret",
        "--zebra=s3cret",
        "https://me:s3cret@host/a.jsonl",
    ],
)
def test_no_secret_is_repeated(flags):
    assert "s3cret" not in refusal(f"steps {flags}")


def test_only_rank_0_reports_a_flag(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ulysft("train", "--bf16") == (2, "", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_keeps_each_example_on_its_line(command):
    status, out, _ = ulysft(command, "--help")
    examples = [line for line in import_module(f"ulysft.cli.{command}").__doc__.splitlines() if line.startswith(" ")]
    assert status == 0 and set(examples) <= set(out.splitlines())
    assert f"\n  {command} " in ulysft("--help").out
