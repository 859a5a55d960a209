"""Values that YAML 1.1 or pydantic would take for something else."""

import re

import pytest
import yaml

from ulysft import UserError, load_config
from ulysft.config import to_yaml
from ulysft.config.schema import SETTING_FIELDS
from ulysft.units import parse_duration

LAYER_COUNTS = ["memory.recompute_layers", "memory.keep_activations"]
NUMBERS = [name for name, field in SETTING_FIELDS.items() if re.search(r"\b(int|float)\b", str(field.annotation))]
NUMBERS = [name for name in NUMBERS if name not in LAYER_COUNTS]  # These take a boolean too.


@pytest.fixture(params=["file", "command line"])
def read(request, tmp_path):
    """The setting's value, when it is written so."""

    def read(key, text):
        section, _, name = key.rpartition(".")
        path = tmp_path / "run.yaml"
        path.write_text(f"{section}:\n  {name}: {text}  # é\n" if section else f"{name}: {text}\n")
        config = load_config(path) if request.param == "file" else load_config(None, [f"{key}={text}"])
        path.write_text(to_yaml(config))
        assert load_config(path).model_dump() == config.model_dump()
        return getattr(getattr(config, section) if section else config, name)

    return read


@pytest.mark.parametrize(
    ("key", "text", "meant"),
    [
        ("train.max_steps", "010", 10),
        ("train.seed", "0_042", 42),
        ("train.seed", "000", 0),
        ("train.seed", "0x10", 16),
        ("train.epochs", "010", 10),
        ("train.warmup_steps", "1e3", 1000),
        ("train.save_every", "0100", 100),
        ("train.max_grad_norm", "off", 0),
        ("model.rope", "{factor: 010, short_factor: [08, 1.0]}", {"factor": 10, "short_factor": [8, 1.0]}),
        ("data.packing", "yes", True),
        ("data.packing", "no", False),
        ("memory.offload_activations", "on", True),
        ("output_dir", "1.10", "1.10"),
        ("output_dir", "12:30", "12:30"),
        ("model.name", "1e5", "1e5"),
        ("data.train", "[007, no, 2024-01-01]", ["007", "no", "2024-01-01"]),
        ("data.ignore_fields", "010", ["010"]),
        ("data.columns", "{answer: no, question: 01}", {"answer": "no", "question": "01"}),
    ],
)
def test_it_is_read_as_meant(read, key, text, meant):
    assert read(key, text) == meant


@pytest.mark.parametrize("key", ["train.save_every", "train.timeout"])
@pytest.mark.parametrize(("text", "seconds"), [("1:00:00", 3600), ("00:30:00", 1800), ("1-00:00:01.5", 86401.5)])
def test_a_clock_is_a_duration(read, key, text, seconds):
    assert parse_duration(read(key, text), key) == seconds


def test_a_clock_of_two_parts_is_refused_with_both_readings(read):
    with pytest.raises(UserError, match=r"train\.save_every is '1:30'") as error:
        read("train.save_every", "1:30")
    offered = re.findall(r"\b\d+[hm]\d+[ms]\b", error.value.hint)
    assert [parse_duration(read("train.save_every", text), "") for text in offered] == [5400, 90]


@pytest.mark.parametrize("text", ["yes", "1:30", "1:30.5"])
def test_no_number_is_made_of_a_switch_or_a_clock(read, text):
    assert {"train.lr", "train.save_every", "memory.tile", "lora.r"} < set(NUMBERS)
    for key in NUMBERS:
        with pytest.raises(UserError, match=re.escape(f"{key} is ")):
            read(key, f"[0.9, {text}]" if key == "train.adam_betas" else text)


@pytest.mark.parametrize("key", LAYER_COUNTS)
def test_a_count_of_layers_tells_a_boolean_from_a_number(read, key):
    found = [read(key, text) for text in ("yes", "1", "off", "auto", "010")]
    assert list(map(repr, found)) == ["True", "1", "False", "'auto'", "10"]
    for text in ("-1", "0.5", "1:30", "all"):
        with pytest.raises(UserError, match="a number of layers"):
            read(key, text)


def test_nor_of_a_boolean_from_python():
    given = [{key: True} for key in NUMBERS] + [{"train.lr": False}, {"train.seed": False}]
    for one in [*given, {"train.adam_betas": (False, 0.9)}, {"model.rope": {"factor": True}}]:
        with pytest.raises(UserError, match=re.escape(f"{next(iter(one))} is ")):
            load_config(None, one)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("data: {marker: no}", "data.marker is False. Expected text in quotes."),
        ("train: {eval_every: 10m}", "this setting does not take a duration"),
        ("train: {resume: no}", "Expected 'auto', 'never'"),
        ("train: {timeout: 3600}", "Expected a duration with its unit"),
        ("train:\n  seed: 010\n  on: 1", "Unknown setting train.on."),
        ("train:\n  seed: 010\n  seed: 1", "run.yaml:3 is not valid YAML"),
    ],
)
def test_what_may_mean_two_things_is_refused(tmp_path, content, said):
    (path := tmp_path / "run.yaml").write_text(content)
    with pytest.raises(UserError, match=re.escape(said)):
        load_config(path)


def test_anchors_and_references_follow_the_value(tmp_path):
    text = "train: {<<: {seed: &n 010}, max_steps: *n, lr: 1e-5}\noutput_dir: r/${train.seed}-${train.lr}\n"
    (path := tmp_path / "run.yaml").write_text(text)
    config = load_config(path)
    assert (config.train.max_steps, config.output_dir) == (10, "r/10-1e-05")


def test_a_free_form_mapping_has_real_types(read):
    text = "{a: 1e-5, b: '1e-5', c: off, d: null, e: 2024-01-01, on: [1, 1.0, x], id2label: {0: x}}"
    meant = {"a": 1e-5, "b": "1e-5", "c": False, "d": None, "e": "2024-01-01", "on": [1, 1.0, "x"]}
    assert repr(read("model.config", text.replace(", id2label: {0: x}", ""))) == repr(meant)
    assert load_config(None, [f"model.config={text}"]).model.config["id2label"] == {0: "x"}


def test_a_path_that_a_program_has_dumped_is_read(tmp_path):
    (path := tmp_path / "run.yaml").write_text(yaml.dump({"output_dir": tmp_path / "007"}))
    assert load_config(path).output_dir == str(tmp_path / "007")
