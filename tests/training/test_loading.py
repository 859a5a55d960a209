"""Loading under real ZeRO, on every rank, against plain Transformers. Many models share a launch."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, Mistral3PreTrainedModel
from transformers.modeling_layers import GenericForSequenceClassification

from tests.support import bf16, reference
from tests.support.quantized import as_fp8, as_mxfp4
from tests.support.ranks import Job, ulysft
from tests.support.tiny import small_buckets, tiny_model, tiny_tokenizer, varied_examples, words
from tests.support.trained import LORA, SHARED, Trained
from ulysft import load_config
from ulysft.model.hf.loading import load_model
from ulysft.model.hf.quantization import nf4_config
from ulysft.model.skeleton import text_only
from ulysft.model.submodules import Submodules
from ulysft.pretrained.model_config import Pretrained
from ulysft.training.run import join_ranks
from ulysft.zero.engine import Engine

pytestmark = pytest.mark.slow

KINDS = ("mixtral", "deepseek_v3", "gpt_oss", "gemma4_multimodal", "mistral3", "qwen3_5_moe_multimodal")


def published(folder, family):
    """With what Transformers does not write: layers that predict further tokens, and Qwen3.5's fused experts."""
    file = Path(tiny_model(folder, family), "model.safetensors")
    tensors = reference.load(folder).state_dict() if family == "qwen3_5_moe_multimodal" else load_file(file)
    if family.startswith(("qwen3_5", "qwen3_next", "glm4_moe", "deepseek")):
        after = "mtp.layers.0." if family.startswith("qwen") else f"model.layers.{92 if family == 'glm4_moe' else 61}."
        tensors |= {after + key.partition("layers.1.")[2]: -one for key, one in tensors.items() if "layers.1." in key}
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, file, {"format": "pt"})
    return folder


def untied_in_all_but_name(folder):
    file = Path(tiny_model(folder), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tie_word_embeddings": True}))
    return folder


class Loaded(nn.Module):
    """As much of a `SequenceParallelModel` as the engine needs."""

    device = torch.device("cpu")

    def __init__(self, config):
        super().__init__()
        self.model = load_model(config, Pretrained.read(config.model), torch.bfloat16)
        self.submodules = Submodules.of(self.model)
        self.dtype = torch.bfloat16
        self.model_spec = SimpleNamespace(final_modules=["norm"])
        self.whole_in_layers = [name for name, one in self.submodules.layers.named_parameters() if one.numel()]
        self.whole_in_layers = [name for name in self.whole_in_layers if not name.endswith("mlp.gate.weight")]


def loads(cases, ds_config):
    from deepspeed.runtime.zero import GatheredParameters

    common = [f"ds_config={ds_config}"]
    with join_ranks(load_config(None, common)) as ranks:
        for folder, truth, init in cases:
            config = load_config(None, [*common, f"model.name={folder}", f"model.init={init}"])
            plan = config.plan(rows=2, seq_len=8, heads=2, world_size=2, gpus_per_node=2)
            values = config.deepspeed.resolve(plan, clip=0, hidden_size=32, layer_size=1000, bf16=True)
            engine = Engine(
                config, values, ranks, lambda config=config: Loaded(config), trains=config.deepspeed.stage == 2
            )
            model, plain = engine.model.model, text_only(reference.load(truth, dtype=torch.bfloat16))
            if engine.stage == 3:
                assert not engine.model.whole_in_layers, folder
            with GatheredParameters(list(model.parameters())):
                found = {name: one.detach().clone() for name, one in model.named_parameters()}
            buffers = dict(model.named_buffers())
            # A float32 router that is not trained has become a buffer.
            routers = {name: buffers.pop(name) for name in list(buffers) if name.endswith("mlp.gate.weight")}
            found |= routers
            if init == "random":
                assert_drawn_alike(found, type(plain)._from_config(plain.config, dtype=torch.bfloat16))
            else:
                torch.testing.assert_close(
                    found, {n: p if n in routers else p.bfloat16() for n, p in plain.named_parameters()}, rtol=0, atol=0
                )
                torch.testing.assert_close(buffers, dict(plain.named_buffers()), rtol=0, atol=0)
            engine.close()


def assert_drawn_alike(found, plain):
    for name, expected in plain.named_parameters():
        if expected.min() == expected.max():
            assert torch.equal(found[name], expected), name
        else:
            assert 1 / 3 < found[name].abs().max() / expected.abs().max() < 3, name


@pytest.mark.parametrize("zero", ["zero3_no_offload", "zero2"])
def test_every_rank_gets_the_weights_and_buffers_that_plain_transformers_does(tmp_path, zero):
    kinds = KINDS if zero != "zero2" else ["deepseek_v3"]
    cases = [(published(tmp_path / family, family), tmp_path / family, "pretrained") for family in kinds]
    if zero != "zero2":
        cases.append((untied_in_all_but_name(tmp_path / "untied"), tmp_path / "untied", "pretrained"))
        cases.append((*as_mxfp4(tmp_path / "mxfp4"), "pretrained"))
        cases.append((*as_fp8(tmp_path / "fp8", "deepseek_v3", [16, 12]), "pretrained"))
        cases += [(tiny_model(tmp_path / one, one), tmp_path / one, "random") for one in ("qwen3_next", "gpt_oss")]
    Job(2, loads, cases, small_buckets(tmp_path, zero)).wait().expect(0)


def test_qlora_on_a_multimodal_hybrid_with_experts(tmp_path):
    model, records = tiny_model(tmp_path / "model", "qwen3_5_moe_multimodal"), varied_examples()
    settings = (LORA, SHARED, "model.load_in_4bit=true", "model.quantize_experts=false")
    trained = Trained(tmp_path, model, records, 1, 2, "zero3_ulysses", *settings)
    four_bit = nf4_config(torch.float32, ["lm_head", "shared_expert_gate"])
    trained.assert_answers_exact(records, quantization_config=four_bit, device_map="cpu")


def test_bf16_with_a_router_that_transformers_keeps_in_float32(tmp_path):
    """Against Transformers on a flash kernel, which it takes where values are as wide as keys. Any such kernel reads
    the rounded output in its backward pass, and so errs more than eager attention in the last layer's queries here.

    The latent norms are wide: over a handful of numbers, a ratio of two rounding errors is luck.
    """
    shape = {"n_group": 1, "n_routed_experts": 2, "q_lora_rank": 48, "kv_lora_rank": 64, "v_head_dim": 20}
    model, records = tiny_model(tmp_path / "model", "deepseek_v3", **shape), varied_examples()
    trained = Trained(tmp_path, model, records, 1, 2, "zero3_no_offload", *bf16.SETTINGS)
    bf16.assert_answers_within_twice_the_error(trained, records, attention="sdpa")


def test_a_score_head_of_our_making_trains_and_is_evaluated(tmp_path):
    model, records = tiny_model(tmp_path / "model", "mistral3"), [{"chosen": words(9, 4), "rejected": words(4, 5)}]
    tiny_tokenizer(model)
    settings = ("task=reward", "data.packing=false", "train.global_batch_size=1")
    trained = Trained(tmp_path, model, records, 1, 2, "zero3_ulysses", *settings)
    pair = [[*(int(word[1:]) for word in text.split()), 2] for text in records[0].values()]
    before = trained.before(reward=True)
    trained.assert_exact(before, reference.pair_loss(before, [pair]))

    final, results = trained.out / "final", tmp_path / "results.jsonl"
    data = f"data.eval={tmp_path / 'data.jsonl'}"
    ulysft(
        1, "eval", "task=reward", data, f"data.cache_dir={tmp_path}", f"model.name={final}", "--output", results
    ).expect(0)

    class Scorer(GenericForSequenceClassification, Mistral3PreTrainedModel):  # as docs/reference/models.md has it
        pass

    plain = Scorer.from_pretrained(final, config=AutoConfig.from_pretrained(final))
    found = json.loads(results.read_text())
    expected = [reference.score(plain, ids).item() for ids in pair]
    assert [found["chosen_score"], found["rejected_score"]] == pytest.approx(expected, abs=1e-4)
