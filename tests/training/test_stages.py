"""Added tokens, frozen weights, and going on from an adapter: each gradient against plain Transformers and PEFT."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer

from tests.support import reference
from tests.support.ranks import metrics
from tests.support.tiny import VOCAB, example, tiny_model, tiny_tokenizer, varied_examples
from tests.support.trained import LORA, Trained, train_together
from ulysft.checkpoint.format import Checkpoint
from ulysft.export.exporter import export

pytestmark = pytest.mark.slow

TOKENS = "model.add_tokens=[<a>,<b>,w7]"  # the last is one that the model has
WITH_NEW = [*varied_examples(), example(12, [4, 5, 9, 11], 5, [7, 97, 20, 98, 97, 7, 30, 98, 31, 98])]
PAIRS = [{"prompt": [5, 97, 9, 30 + n], "chosen": [98, 7, 2], "rejected": [[11 + n, 97]]} for n in range(3)]
IDS = torch.tensor([WITH_NEW[-1]["input_ids"]])
# Each is its model's family, whether that is tied, `dp`, the DeepSpeed config, and the settings.
CASES = {
    "tokens": ("llama", False, 1, "zero3_ulysses", TOKENS),
    "tokens, LoRA": ("llama", False, 1, "zero3_ulysses", TOKENS, LORA, "lora.use_rslora=true"),
    "tokens, LoRA, tied": ("gemma3", True, 2, "zero3_no_offload", TOKENS, LORA),
    "tokens, whole ends": ("llama", True, 1, "zero2", TOKENS, LORA, "lora.modules_to_save=[embed_tokens,lm_head]"),
    "only the head": ("llama", False, 2, "zero3_ulysses", r"model.freeze=^model\."),
    "frozen head, tied": ("llama", True, 1, "zero2", r"model.freeze=lm_head|layers\.1\."),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One launch. The last two go on from the second's adapter, with neither its base nor its tokens named."""
    runs = {}
    for name, (family, tied, dp, zero, *settings) in CASES.items():
        folder = tmp_path_factory.mktemp("stage")
        tiny_tokenizer(model := tiny_model(folder / "model", family, tie_word_embeddings=tied))
        records = WITH_NEW if TOKENS in settings else varied_examples()
        runs[name] = Trained(folder, model, records, dp, 2 // dp, zero, *settings, main=None)
    first = runs["tokens, LoRA"]
    adapter = (f"model.adapter={first.out}/final", "model.name=null")
    for name, records, *settings in (("again", WITH_NEW), ("dpo", PAIRS, "task=dpo")):
        folder = tmp_path_factory.mktemp("stage")
        runs[name] = Trained(folder, first.model, records, 1, 2, "zero3_ulysses", *adapter, *settings, main=None)
    said = train_together(2, runs.values()).stderr
    assert "warning" not in said.rpartition("=====\n")[2] and f"grows from {VOCAB} to {VOCAB + 2}" in said
    for run in runs.values():
        run.read()
    return runs


@pytest.mark.parametrize("name", [*CASES, "again"])
def test_gradients(runs, name):
    runs[name].assert_answers_exact(varied_examples() if "head" in name else WITH_NEW)


def test_lora_trains_only_the_new_rows_and_scales_by_the_root_of_its_rank(runs):
    run = runs["tokens, LoRA"]
    assert [grad.shape for name, grad in run.gradients.items() if "lora_" not in name] == [(3, 36)] * 2
    assert run.before().base_model.model.model.layers[0].mlp.up_proj.scaling == {"default": 32 / 4**0.5}


def test_new_tokens_begin_as_the_mean_with_and_without_lora(runs):
    model = reference.load(runs["tokens"].model)
    model.resize_token_embeddings(VOCAB + 2)
    for weight in (model.lm_head.weight.data, model.model.embed_tokens.weight.data):
        weight[VOCAB:] = weight[:VOCAB].mean(0)
    loss = reference.answer_loss(model, WITH_NEW).item()
    assert [metrics(runs[name].out)[0]["loss"] for name in ("tokens", "tokens, LoRA")] == pytest.approx([loss] * 2)


@pytest.mark.parametrize("name", [*(name for name in CASES if "tokens, " in name), "dpo"])
def test_the_adapter_and_its_merge_have_the_tokens(runs, name, tmp_path):
    run = runs[name]
    export(Checkpoint.read(run.out / "checkpoints/step-2"), tmp_path / "merged", merge=True)
    merged, adapter = reference.load(tmp_path / "merged"), AutoPeftModelForCausalLM.from_pretrained(run.out / "final")
    torch.testing.assert_close(merged(IDS).logits, adapter(IDS).logits, rtol=1e-4, atol=1e-4)
    assert merged.config.tie_word_embeddings == (name == "tokens, LoRA, tied")
    for folder in (run.out / "final", tmp_path / "merged"):
        assert AutoTokenizer.from_pretrained(folder).encode("w5 <b><a> w7") == [5, 98, 97, 7]


def test_frozen_weights_are_exported_as_they_were(runs):
    run = runs["only the head"]
    before, after = load_file(f"{run.model}/model.safetensors"), load_file(run.out / "final/model.safetensors")
    assert [name for name in before if not before[name].equal(after[name])] == ["lm_head.weight"] == [*run.gradients]


def test_a_later_stage_begins_as_the_adapter_ended(runs):
    first = runs["tokens, LoRA"]
    start = reference.load(first.out / "final", base=first.model)
    assert metrics(runs["again"].out)[0]["loss"] == pytest.approx(reference.answer_loss(start, WITH_NEW).item())
    assert json.loads((runs["again"].out / "final/adapter_config.json").read_text())["use_rslora"]
    before = runs["dpo"].before()
    runs["dpo"].assert_exact(before, reference.dpo(before, start, PAIRS)[0])
