"""A wrong path is reported before the large libraries are imported, and a path that may still work is not refused."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from ulysft import UserError, load_config
from ulysft.checkpoint import records
from ulysft.cli.common import launch, paths
from ulysft.errors import suggest_path
from ulysft.remote import hub

# Runs many command lines in one process, to share its start-up. Importing a large library ends a command.
PROGRAM = """
import contextlib, io, json, os, sys
from unittest import mock
from ulysft.cli import main

class ImportedLibrary(BaseException):
    pass

class Tripwire:
    def find_spec(self, name, *_):
        if name in ("torch", "transformers", "deepspeed"):
            raise ImportedLibrary(name)

sys.meta_path.insert(0, Tripwire())
outcomes = {}
for line in json.load(sys.stdin):
    variables, _, arguments = line.rpartition(";")
    drivers = ["NVIDIA"] if "GPUS" in variables else []
    with (
        contextlib.redirect_stderr(io.StringIO()) as errors,
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.dict(os.environ, dict(variable.split("=") for variable in variables.split())),
        mock.patch("ulysft.runtime.no_gpu.drivers", return_value=drivers),
        mock.patch("ulysft.cli.common.launch.start_ranks", side_effect=ImportedLibrary),
    ):
        try:
            main(arguments.split())
        except SystemExit as ending:
            outcomes[line] = [ending.code, errors.getvalue()]
        except ImportedLibrary:
            outcomes[line] = ["imports", errors.getvalue()]
print(json.dumps(outcomes))
"""
GOOD = "model.name=runs/first/final data.train=data/train.jsonl"
WRONG_DATA = "data.train=data/trian.jsonl does not exist. Did you mean train.jsonl?"
WRONG_MODEL = "runs/first/finl does not exist. Did you mean runs/first/final?"
COMMANDS = ("train", "train --nproc 2", "eval", "eval --nproc 2", "generate", "inspect", "prepare", "plan", "steps")
REFUSED = {
    **{f"{command} {GOOD} data.train=data/trian.jsonl": WRONG_DATA for command in COMMANDS},
    **{f"{command} {GOOD} model.name=runs/first/finl": f"model.name={WRONG_MODEL}" for command in COMMANDS},
    **{f"{command} {GOOD} model.adapter=runs/first/finl": f"model.adapter={WRONG_MODEL}" for command in COMMANDS},
    **{f"{command} {GOOD} model.tokenizer=/no/such": "model.tokenizer=/no/such does not" for command in COMMANDS},
    **{f"{command} {GOOD} model.chat_template=t.jinja": "Cannot read t.jinja" for command in COMMANDS},
    **{f"{command} {GOOD} data.eval=data/*.csv": "data.eval=data/*.csv matches no file" for command in COMMANDS},
    **{
        f"{command} {GOOD} task=dpo dpo.reference=runs/first/finl": f"dpo.reference={WRONG_MODEL}"
        for command in ("train", "eval", "plan", "steps")
    },
    f"RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2; train {GOOD} data.train=data/trian.jsonl": WRONG_DATA,
    f"GPUS=8; train {GOOD} data.train=data/trian.jsonl": WRONG_DATA,
    f"train {GOOD} data.train=[data/train.jsonl,data/trian.jsonl]": WRONG_DATA,
    f"train {GOOD} model.name=runs/frist": "model.name=runs/frist does not exist. Did you mean runs/first?",
    f"train {GOOD} model.name=runs/first": "is the output_dir of a run",
    f"train {GOOD} model.name=runs/lora": "set model.adapter=runs/lora/final instead of model.name",
    "eval runs/lora/final": "write model.name=runs/lora/final.",
    f"train {GOOD} train.resume=runs/first/checkpoints/step-4": "Did you mean runs/first/checkpoints/step-3?",
    f"train {GOOD} ds_config=data/dss.json": "Did you mean data/ds.json?",
    "train --config rn.yaml": "Did you mean run.yaml?",
    "export runs/first/finl out": WRONG_MODEL,
    "export runs/first out --base /no/such": "--base=/no/such does not exist",
}
# These commands get as far as importing a library, and so decide for themselves.
LEFT_TO_THE_COMMAND = [
    f"train {GOOD}",
    f"train {GOOD} model.name=org/model model.tokenizer=gpt2 model.adapter=org/adapter@refs/pr/1",
    f"train {GOOD} model.name=data/cached-model",  # A Hub id, although there is a folder of its organization's name.
    f"train {GOOD} data.train=[org/set:subset,s3://bucket/a.jsonl,mock:4,data/corpus,data/*.jsonl,data::train]",
    f"train {GOOD} model.chat_template={{{{messages}}}}",
    f"train {GOOD} output_dir=runs/first train.resume=runs/deleted/checkpoints/step-1",
    f"RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=1; train {GOOD} data.train=data/trian.jsonl",
    f"RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2; train {GOOD} model.name=data/uncached-model",
    f"eval {GOOD} data.train=moved.jsonl data.eval=data/train.jsonl train.resume=/no/such",
    f"eval {GOOD} model.name=runs/first model.adapter=/no/such",
    f"generate {GOOD} task=dpo dpo.reference=/no/such",
    f"prepare {GOOD} task=dpo dpo.reference=/no/such train.resume=/no/such",
    f"plan {GOOD} data.train=moved.jsonl data.seq_len=8 model.tokenizer=/no/such",
    f"steps --rows 8 {GOOD} data.train=moved.jsonl",
    f"slurm {GOOD} model.name=/no/such data.train=moved.jsonl",
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each command line's exit status, or "imports", with what it wrote to standard error."""
    folder = tmp_path_factory.mktemp("paths")
    files = ["run.yaml", "data/train.jsonl", "data/ds.json", "data/corpus.bin", "data/corpus.idx"]
    files += ["runs/first/run.json", "runs/first/final/config.json", "runs/first/checkpoints/step-3/checkpoint.json"]
    files += ["runs/lora/run.json", "runs/lora/final/adapter_config.json"]
    for name in [*files, "hub/models--data--cached-model/refs/main"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        input=json.dumps([*REFUSED, *LEFT_TO_THE_COMMAND]),
        cwd=folder,
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "hub")},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_wrong_path_is_refused_before_any_large_import(outcomes):
    for command_line, expected in REFUSED.items():
        status, said = outcomes[command_line]
        assert status == 2 and expected in said and said.count("\n") == 1, (command_line, status, said)


def test_a_path_that_may_work_is_left_to_the_command(outcomes):
    for command_line in LEFT_TO_THE_COMMAND:
        status, said = outcomes[command_line]
        assert status == "imports" and "error" not in said, (command_line, status, said)


def test_only_one_rank_of_a_node_reports_the_path(monkeypatch):
    monkeypatch.setattr(launch, "_SECONDS_FOR_RANK0_BEFORE_MEETING", 0)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    args = SimpleNamespace(config=None, ds_config=None, overrides=["data.train=/no/such.jsonl"])
    with pytest.raises(UserError, match="does not exist") as error:
        launch.read_checked_settings(args, paths.check_for_training)
    assert error.value.quiet


@pytest.mark.parametrize(
    ("answer", "is_refused"),
    [([Path("config.json")], False), ([None], False), (hub.HubUnavailable("Busy."), False), (UserError("404"), True)],
)
def test_the_hub_decides_a_name_that_may_be_a_path_or_an_id(tmp_path, monkeypatch, answer, is_refused):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "some-org").mkdir()
    monkeypatch.setattr(hub, "model_file", mock.Mock(side_effect=answer))
    with pytest.raises(UserError, match="does not exist") if is_refused else contextlib.nullcontext():
        paths.check_model(load_config({"model.name": "some-org/model"}))


def test_a_repeated_command_no_longer_needs_the_checkpoint_that_it_resumed_from(tmp_path, monkeypatch):
    def check(resume):
        paths.check_for_training(load_config({"output_dir": tmp_path, "train.resume": resume}))

    (tmp_path / "checkpoints").mkdir()
    check("/deleted/step-1")  # Without run.json, only a checkpoint could tell how the run began.
    monkeypatch.setattr(records, "read_record", lambda path, kind: SimpleNamespace(resume="/deleted/step-1"))
    check("/deleted/step-1")
    with pytest.raises(UserError, match=r"train\.resume=/deleted/step-2 does not exist"):
        check("/deleted/step-2")


def test_the_nearest_path_corrects_each_name(tmp_path):
    (tmp_path / "models/llama").mkdir(parents=True)
    (tmp_path / "file").touch()
    assert suggest_path(tmp_path / "modles/lama") == f" Did you mean {tmp_path}/models/llama?"
    assert [suggest_path(tmp_path / name) for name in ("models", "models/qwen", "file/a", "x" * 300)] == [""] * 4
