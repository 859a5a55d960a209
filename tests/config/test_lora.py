"""LoRA settings that were written for a language model, in a run with a score head."""

import pytest
import torch
from transformers import LlamaConfig

from ulysft import UserError, load_config
from ulysft.model.hf.loading import empty_model

SHAPE = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 8}


def trained(*settings):
    model = empty_model(load_config(None, ["lora.r=2", *settings]), LlamaConfig(**SHAPE), torch.float32)
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ("target_modules=[q_proj,lm_head]", "target_modules=[q_proj]"),
        ("target_modules=lm_head,q_proj,score", "target_modules=[q_proj]"),
        ("target_modules=all-linear,lm_head", "target_modules=all-linear"),
        ("target_modules=.*(q_proj|lm_head)", "target_modules=[q_proj]"),
        ("modules_to_save=[embed_tokens,lm_head]", "modules_to_save=embed_tokens"),
    ],
)
def test_lm_head_is_ignored_with_one_note(capsys, given, same):
    found = trained("task=reward", f"lora.{given}")
    assert found == trained("task=reward", f"lora.{same}") and any("score" in name for name in found)
    assert capsys.readouterr().err.count("note: Ignoring lm_head") == 1


def test_no_hint_of_a_reward_run_leads_back_to_lm_head():
    with pytest.raises(UserError, match="target_modules=all-linear"):
        trained("task=reward", "lora.target_modules=lm_head")
    with pytest.raises(UserError, match="To train embed_tokens, list it"):
        trained("task=reward", "lora.target_modules=embed_tokens")


def test_a_language_model_keeps_its_head():
    with pytest.raises(UserError, match=r"lm_head, list them in lora\.modules_to_save"):
        trained("lora.target_modules=[q_proj,lm_head]")
    assert any("lm_head" in name for name in trained("lora.modules_to_save=[lm_head]"))
