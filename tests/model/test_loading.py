"""What is loaded, quantized and adapted, in one process."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CTRLConfig, GPT2Config

from tests.support import reference
from tests.support.quantized import as_fp8, as_mxfp4
from tests.support.tiny import tiny_config, tiny_model
from ulysft import UserError, load_config
from ulysft.model.hf.frozen_model import blaming_the_reference, reference_model
from ulysft.model.hf.loading import choose_dtype, empty_model, load_model, model_config
from ulysft.model.hf.quantization import quantized_matrices
from ulysft.model.projections import gets_weight_decay
from ulysft.pretrained.model_config import Pretrained

IDS = torch.arange(3, 23)[None]
QLORA = ("lora.r=2", "model.load_in_4bit=true")
ATTENTION, MLP = "q_proj k_proj v_proj o_proj", "gate_proj up_proj down_proj"
GPT2 = GPT2Config(n_layer=1, n_embd=8, n_head=2)


def loaded(folder, *settings):
    config = load_config(None, [f"model.name={folder}", *settings])
    return load_model(config, Pretrained.read(config.model), torch.float32)


def empty(described, *settings):
    return empty_model(load_config(None, list(settings)), described, torch.float32)


def adapted(model):
    return {name.split(".lora_")[0] for name, _ in model.named_parameters() if ".lora_" in name}


def edit_config(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "kinds"),
    [
        ("gemma4_multimodal", f"{ATTENTION} {MLP}"),
        ("qwen3_5_moe", f"{ATTENTION} {MLP} in_proj_qkv in_proj_z in_proj_a in_proj_b out_proj"),
        ("gpt2", "c_attn c_proj c_fc"),
    ],
)
def test_all_linear_reaches_neither_routers_nor_routed_experts(family, kinds):
    model = empty(GPT2 if family == "gpt2" else tiny_config(family), "lora.r=2")
    assert {name.rpartition(".")[2] for name in adapted(model)} == set(kinds.split())
    assert not any(".experts" in name for name in adapted(model))


@pytest.mark.parametrize(
    ("family", "targets", "count"),
    [
        ("deepseek_v3", "all-linear", 24),
        ("deepseek_v3", r"'.*layers\.1\..*down_proj'", 1),
        ("qwen3_next", "[q_proj,experts]", 7),
        ("mixtral", "experts", 4),
        ("qwen3_5_moe_multimodal", "all-linear,experts", 29),
    ],
)
def test_plain_peft_and_transformers_load_the_adapter_that_was_trained(tmp_path, family, targets, count):
    base = tiny_model(tmp_path / "base", family)
    model = loaded(base, "lora.r=2", f"lora.target_modules={targets}").eval()
    assert len(adapted(model)) == count
    before = model(input_ids=IDS).logits
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.05)
    model.peft_config["default"].base_model_name_or_path = base
    model.save_pretrained(tmp_path / "adapter")
    trained = model(input_ids=IDS).logits
    assert not torch.allclose(trained, before, atol=1e-3)
    again = reference.load(tmp_path / "adapter", base=base).eval()
    for other in (again, type(again.get_base_model()).from_pretrained(tmp_path / "adapter")):
        assert len(adapted(other)) == count
        torch.testing.assert_close(other(input_ids=IDS).logits, trained)


def test_lora_mistakes_get_the_models_own_names():
    with pytest.raises(UserError, match=r"Choose from q_proj, k_proj, v_proj, o_proj, experts\."):
        empty(tiny_config("qwen3_moe"), "lora.r=2", "lora.target_modules=[q_proj,gate_proj]")
    with pytest.raises(UserError, match=r"has experts, which matches no .* To train wte or lm_head, list them"):
        empty(GPT2, "lora.r=2", "lora.target_modules=experts")
    with pytest.raises(UserError, match=r"Set lora\.dropout=0"):
        load_config(None, ["lora.r=2", "lora.target_modules=experts", "lora.dropout=0.1"])


@pytest.mark.parametrize(("family", "experts"), [("qwen3_5", False), ("gemma4_multimodal", True)])
def test_qlora_quantizes_what_the_plan_counts_and_says_what_it_leaves(tmp_path, capsys, family, experts):
    model = loaded(tiny_model(tmp_path, family), *QLORA)
    found = {
        name: one.quant_state.shape.numel() for name, one in model.named_parameters() if hasattr(one, "quant_state")
    }
    planned = empty(tiny_config(family), *QLORA)
    names = {parameter: name for name, parameter in planned.named_parameters()}
    assert found == {names[one]: one.numel() for one in quantized_matrices(planned)}
    assert found and not any("router" in name for name in found)
    left = 1 - sum(found.values()) / sum(one.numel() for one in names if not one.requires_grad)
    assert (f"leaves {left:.0%} of the weights in float32" in capsys.readouterr().err) == experts


@pytest.mark.parametrize("settings", [(), QLORA])
@pytest.mark.parametrize("make", [as_mxfp4, lambda folder: as_fp8(folder, "mistral3", None)], ids=["mxfp4", "fp8"])
def test_a_quantized_checkpoint_loads_as_the_weights_that_it_stands_for(tmp_path, make, settings):
    packed, plain = make(tmp_path)
    found, expected = (loaded(folder, *settings)(input_ids=IDS).logits for folder in (packed, plain))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    config = load_config(None, [f"model.name={packed}"])
    assert "quantization_config" not in model_config(config, Pretrained.read(config.model)).to_json_string()


def test_other_quantized_forms_are_refused(tmp_path):
    packed, _ = as_fp8(tmp_path, "llama", [16, 16])
    edit_config(packed, quantization_config={"quant_method": "fp8", "weight_block_size": [8, 8]})
    with pytest.raises(UserError, match="is quantized in a format that ulysft cannot read"):
        loaded(packed)
    edit_config(packed, quantization_config={"quant_method": "awq"})
    with pytest.raises(UserError, match=r"is stored quantized \(awq\)"):
        loaded(packed)


def test_a_tower_may_be_missing_but_no_weight_of_the_language_model(tmp_path):
    file = Path(tiny_model(tmp_path, "qwen3_5_multimodal"), "model.safetensors")
    text = {key: tensor.clone() for key, tensor in load_file(file).items() if "visual" not in key}
    save_file(text, file)
    assert loaded(tmp_path).state_dict().keys() == text.keys()
    for broken in ({}, {"model.language_model.norm.weight": torch.ones(3)}):
        save_file({key: one for key, one in text.items() if not key.endswith("model.norm.weight")} | broken, file)
        with pytest.raises(UserError, match=r"has no weights for model\.language_model\.norm\.weight"):
            loaded(tmp_path)


@pytest.mark.parametrize("family", ["granite", "gemma4_multimodal", "mistral3", "qwen3_5_moe"])
def test_a_score_head_goes_on_a_model_that_transformers_has_none_for(tmp_path, family):
    model = loaded(tiny_model(tmp_path, family), "task=reward")
    assert re.fullmatch(r"\w+ForSequenceClassification", type(model).__name__)
    states = reference.load(tmp_path).base_model(input_ids=IDS).last_hidden_state
    torch.testing.assert_close(model(input_ids=IDS).logits, model.score(states[:, -1]))


def test_a_classifier_of_another_kind_is_refused(tmp_path):
    CTRLConfig(n_layer=1).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="CTRLForSequenceClassification has a different kind of head"):
        loaded(tmp_path, "task=reward")


@pytest.mark.parametrize(("family", "kept"), [("gpt_oss", "bias sinks norm"), ("qwen3_next", "A_log dt_bias norm")])
def test_only_matrices_decay(family, kept):
    model = empty(tiny_config(family))
    for name, _ in model.named_parameters():
        assert gets_weight_decay(model, name) != any(word in name for word in kept.split()), name


def test_a_gpu_that_is_only_planned_for_is_assumed_to_have_bf16(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)  # This machine has an older GPU.
    auto, fp32 = load_config(None, []), load_config(None, ["train.precision=fp32"])
    assert choose_dtype(auto, torch.device("cuda"), is_planned=True) == torch.bfloat16
    assert choose_dtype(auto, torch.device("cuda")) == torch.float32
    assert choose_dtype(auto, torch.device("cpu")) == choose_dtype(fp32, torch.device("cuda")) == torch.float32


def test_an_error_in_the_reference_names_its_setting_and_never_model_name(tmp_path):
    config = load_config(None, ["task=dpo", f"dpo.reference={tmp_path}/absent"])
    with pytest.raises(UserError, match=r"^Cannot use dpo\.reference: dpo\.reference=.*absent"):
        reference_model(config)
    expected = r"^Cannot use dpo\.reference: It is broken\. Set dpo\.reference to another\.$"
    with pytest.raises(UserError, match=expected), blaming_the_reference(config):
        raise UserError("It is broken.", "Set model.name to another.")


def test_a_reference_whose_base_has_moved_gets_a_fix_that_works_for_a_reference(tmp_path):
    base = tiny_model(tmp_path / "base")
    adapter = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), peft.LoraConfig())
    adapter.save_pretrained(tmp_path / "adapter")
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    config = load_config(None, ["task=dpo", f"dpo.reference={tmp_path}/adapter"])
    with pytest.raises(UserError, match="which does not exist") as refusal:
        reference_model(config)
    assert "symbolic link" in refusal.value.hint and "model.adapter" not in str(refusal.value)
    (tmp_path / "base").symlink_to(moved)
    assert reference_model(config).pretrained.adapter
