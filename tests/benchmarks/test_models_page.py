"""The lists of supported models: the configs that they are made from, and the text that goes into the manual."""

import pytest
import transformers

from benchmarks.model_configs import KnownModel, default_config, known_models
from benchmarks.models import check_model
from benchmarks.models_page import BEGIN, END, Result, render, with_generated_text

RESULTS = [
    Result("new_vl", "new_text", "refused", "its layers are <a|b>", name="New 1", note="Use a copy."),
    Result("old", "old", "passes", name="Old 2", note="Use a copy."),
    # These three pass only because their default configs lack what the checkpoints of New 1 have.
    Result("new_vl", "new_text", "passes"),
    Result("new_text", "new_text", "passes"),
    Result("new_omni", "new_text", "passes"),
    Result("old", "old", "passes"),
    Result("old_vl", "old", "passes"),
    Result("biased", "biased", "fp32 only", "its bias would be rounded"),
    Result("faulty", "faulty", "wrong", "its gradients differ"),
    Result("vague", "vague", "unchecked", "its config cannot be built"),
]


def test_known_models_come_first_and_stand_for_their_types():
    table, other_types = render(RESULTS, "5.0").split("## Other model types")
    assert table.splitlines()[-3:-1] == [
        r"| New 1 | `new_vl` | No | Its layers are &lt;a\|b>. |",
        "| Old 2 | `old` | Yes | Use a copy. |",
    ]
    assert "has 5 other types" in other_types
    assert "These pass: `old_vl`.\n\nThese pass with `train.precision=fp32`: `biased`.\n" in other_types
    assert "`vague`" in other_types and "new_" not in other_types and "faulty" not in other_types


def test_only_the_text_between_the_markers_is_replaced():
    page = with_generated_text(f"Before.\n{BEGIN}\nOld.\n{END}\nAfter.\n", "New.")
    assert page == f"Before.\n{BEGIN}\n\nNew.\n\n{END}\nAfter.\n" == with_generated_text(page, "New.")
    with pytest.raises(ValueError, match="must have the line"):
        with_generated_text(f"{END}\n{BEGIN}\n", "New.")


def test_the_known_models_have_the_layers_that_their_default_configs_lack():
    models = [model for model in known_models() if model.model_type in transformers.CONFIG_MAPPING]
    configs = {model.name: default_config(model.model_type, model.changes).get_text_config() for model in models}
    assert configs["LFM2"].layer_types.count("conv") == 10
    assert configs["Gemma 4 E2B"].layer_types.count("full_attention") == 7
    assert configs["MiniMax-M3"].layer_types.count("indexed_attention") == 57
    assert configs["GLM-5.2"].indexer_types.count("shared") == 57


def test_a_default_config_without_its_checkpoints_layers_does_not_pass():
    result = check_model(KnownModel("", "lfm2", {"num_hidden_layers": 2}, ""))
    assert (result.status, result.reason) == ("unchecked", "its default config has no conv layers")
