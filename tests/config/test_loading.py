from operator import attrgetter
from pathlib import Path

import pytest

from ulysft import UserError, load_config
from ulysft.config import to_yaml

YAML = "model:\n  name: org/café\ndata:\n  train: a.jsonl\n  seq_len: 128Ki\ntrain:\n  lr: 1e-5\nlora:\n"


def saved(tmp_path, content):
    path = tmp_path / "run.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def test_words_override_the_file(tmp_path):
    config = load_config(saved(tmp_path, YAML), ["train.lr=3e-4", "data.train=[a.csv,b.csv]", "data.columns.answer=1"])
    assert (config.train.lr, config.data.train, config.data.columns) == (3e-4, ["a.csv", "b.csv"], {"answer": "1"})
    assert (config.model.name, config.data.seq_len, config.output_dir) == ("org/café", 131_072, "runs/run")


def test_a_mapping_may_be_nested_or_dotted():
    nested, dotted = load_config(None, {"train": {"seed": 3}}), load_config(None, {"train.seed": 3})
    assert nested == dotted and nested.train.seed == 3


def test_a_mapping_may_stand_in_for_the_file():
    settings = {"model": {"name": "org/model"}, "data.train": Path("books.jsonl"), "train": {"seed": 3, "lr": 0.5}}
    config = load_config(settings)
    assert config == load_config(None, settings) and config.output_dir == "runs/books"
    changed = load_config(settings, ["train.seed=4"], "zero2")
    assert (changed.train.seed, changed.train.lr, changed.ds_config) == (4, 0.5, "zero2")
    assert load_config({}) == load_config()
    with pytest.raises(UserError, match=r"^Unknown setting train\.epoch\."):
        load_config({"train": {"epoch": 2}})


@pytest.mark.parametrize("key", ["output_dir", "model.name", "data.eval", "dpo.reference", "train.resume"])
def test_a_path_is_verbatim_and_may_begin_at_the_home_folder(monkeypatch, key):
    monkeypatch.setenv("HOME", "/home/me")
    assert attrgetter(key)(load_config(None, ["task=dpo", f"{key}=~/a: #1"])) == "/home/me/a: #1"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    clean = load_config(saved(tmp_path, YAML))
    assert load_config(saved(tmp_path, YAML.replace("\n", "\r\n").encode(encoding))) == clean


@pytest.mark.parametrize("text", ["### Answer:", "007", "no", "${oc.env:HOME}", "\\${x}", "[A]", "a: b", "1e3"])
def test_text_stays_text_on_the_command_line_and_in_the_saved_settings(tmp_path, text):
    config = load_config(None, [f"data.marker={text}"])
    assert config.data.marker == text
    assert load_config(saved(tmp_path, to_yaml(config))).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["train.epoch=2"], "Did you mean train.epochs?"),
        (["seq_len=8"], "Did you mean data.seq_len?"),
        (["lora.targets=q_proj"], "Did you mean lora.target_modules?"),
        (["train.warmup_steps=0.1"], "train.warmup_ratio=0.1"),
        (["train.warmup_steps=-1"], "greater than or equal to 0"),
        (["train.lr=fast"], "train.lr is 'fast'. Expected a number, or 'auto'."),
        (["train.lr=.nan"], "train.lr is nan"),
        (["train.micro_batch_size=0"], "above zero"),
        (["train.save_every=soon"], "duration"),
        (["data.overlong=cut"], "'trim_context'"),
        (["data=a.jsonl"], "is a section"),
        (["run.yaml"], "write --config run.yaml"),
        (["train.lr"], "--config"),
        (["train.lr", "1e-4"], "Write train.lr=1e-4."),
        (["data.eval_fraction=20"], "For 20%, write 0.2."),
        (["data.eval_fraction=0.5%"], "For 0.5%, write 0.005."),
        (["data.eval_fraction=1"], "Expected a number less than 1."),
        (["task=lora"], "set lora.r=16"),
        (["train.adam_betas=[0.9]"], "Expected a list of two numbers."),
        (["model.rope={a"], "Cannot read the value"),
        (["task=pretrain"], "Set data.seq_len"),
        (["data.stride=4"], "task=pretrain only"),
        (["task=pretrain", "data.seq_len=4", "data.stride=5"], "would skip tokens"),
        (["data.eval=a", "data.eval_fraction=0.1"], "set data.eval_fraction=0"),
        (["data.marker=null", "data.prompt_marker=Q:"], "Set data.marker"),
    ],
)
def test_a_mistaken_override_is_named(argv, said):
    with pytest.raises(UserError) as error:
        load_config(None, argv)
    assert said in str(error.value)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("train:\n  lr: 1\n   seed: 2\n", "run.yaml:3 is not valid YAML"),
        ("train:\n\tlr: 1\n", "Indent with spaces"),
        ("train:\n  lr: 1\n  lr: 2\n", "duplicate key"),
        ("data:\n  marker: ### Answer:\n", 'run.yaml:2: YAML reads an unquoted # as a comment. Write marker: "###'),
        ("trian:\n  lr: 1\n", "run.yaml: Unknown setting trian. Did you mean train?"),
        ("model:\n  name: ???\n", "model.name"),
        ("model:\n  config: &a {b: *a}\n", "run.yaml is not valid YAML"),
        ("- a\n", "does not hold settings"),
        (YAML.encode("cp1252"), "run.yaml:2 is not UTF-8"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_in_the_file_is_named(tmp_path, content, said):
    with pytest.raises(UserError) as error:
        load_config(saved(tmp_path, content))
    assert said in str(error.value)


def test_the_usual_rate_follows_what_is_trained():
    peaks = [load_config(None, argv).schedule(100).peak for argv in ([], ["lora.r=8"], ["lora.r=8", "train.lr=0.5"])]
    assert peaks == [2e-5, 2e-4, 0.5]
    assert load_config().schedule(100).warmup_steps == 3
