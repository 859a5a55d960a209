"""Runs that release f35d483 wrote resume with their own losses, and export. See f35d483_runs.py."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import ulysft as package
from tests.release import f35d483_runs as stored
from tests.support import reference
from tests.support.ranks import Job, command, metrics, ulysft
from ulysft.checkpoint.export_record import read_export_record
from ulysft.pretrained.weights import weights_digest

EXPECTED = json.loads((stored.STORED / "expected.json").read_text())
BASES = {"lora": "model", "dpo": "model", "smollm": "smollm_model"}  # of the runs that train an adapter
IDS = torch.arange(3, 30)[None]


def export_and_resume_all(folder):
    for name in stored.RUNS:
        merge = ["--merge", "--base", str(folder / BASES[name])] if name in BASES else []
        with pytest.raises(SystemExit, match=r"^0$"):
            command(["export", str(folder / name), str(folder / f"{name}-step-3"), *merge])
        for _ in range(2):  # The second time, it is known to be finished.
            package.train(package.load_config(None, stored.arguments(folder, name)))


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = stored.unpack(tmp_path_factory.mktemp("f35d483") / "stored")
    return folder, Job(1, export_and_resume_all, folder).wait(400).expect(0).stderr


@pytest.mark.parametrize("name", stored.RUNS)
def test_it_resumes_with_the_same_losses(resumed, name):
    folder, said = resumed
    assert f"Resuming from {folder / name}/checkpoints/step-{stored.SAVED}" in said and "step 1/" not in said
    assert f"finished already, and its model is in {folder / name}/final" in said and "earlier" not in said
    for key, expected in EXPECTED[name].items():
        assert [line[key] for line in metrics(folder / name, key)] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", stored.RUNS)
def test_its_stored_checkpoint_and_its_last_one_export(resumed, name):
    folder, _ = resumed
    base = reference.load(folder / BASES.get(name, "model"))(IDS).logits
    third = reference.load(folder / f"{name}-step-3")(IDS).logits
    final = folder / name / "final"
    last = (AutoPeftModelForCausalLM.from_pretrained(final) if name in BASES else reference.load(final))(IDS).logits
    assert not torch.allclose(third, base, atol=1e-3) and not torch.allclose(last, third, atol=1e-4)
    assert json.loads((final / "ulysft.json").read_text())["format"] == 2


def test_the_smollm_run_keeps_its_tokens_and_is_scored_on_what_it_held_out(resumed):
    folder, _ = resumed
    text, final = "cargo:\n\n1. rope", folder / "smollm/final"
    as_it_began = AutoTokenizer.from_pretrained(folder / "smollm_model").encode(text)
    for export in (final, folder / "smollm-step-3"):
        assert AutoTokenizer.from_pretrained(export).encode(text) == as_it_began
    scored = ulysft(1, "eval", "--json", *stored.arguments(folder, "smollm"), f"model.name={final}").expect(0)
    assert json.loads(scored.stdout)["loss"] == pytest.approx(EXPECTED["smollm"]["eval_loss"][-1], rel=1e-4)


def test_a_stored_adapter_is_checked_against_its_base(resumed, tmp_path):
    folder, _ = resumed
    other = shutil.copytree(folder / "full/final", tmp_path / "other")
    given = [f"model.adapter={folder}/adapter", f"data.eval={folder}/rollouts.jsonl", f"data.cache_dir={tmp_path}"]
    given.append(f"output_dir={tmp_path}/scored")
    ulysft(1, "eval", f"model.name={folder}/model", *given).expect(0)
    assert "has different weights" in ulysft(1, "eval", f"model.name={other}", *given).expect(2).stderr


def test_a_resumed_run_gains_the_full_digest_of_its_base(resumed):
    folder, _ = resumed
    identity = read_export_record(folder / "smollm/final").run.identity
    assert identity.base_digest == weights_digest([folder / "smollm_model/model.safetensors"])
