"""An export has the keys of the files that its run began from, and the logits of the model that was trained."""

import copy
import functools
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

from tests.export import logits
from tests.export.support import LORA, REWARD, Trained, as_published, read_by_version_4, rewrite, shapes, tensors
from tests.support import tiny_sparse
from tests.support.records import with_changed_run
from tests.support.tiny import MODELS, VOCAB, tiny_model
from ulysft.errors import Failure, UserError
from ulysft.export import base_layout

# The types that Transformers 4.57 does not have.
NEWER = ("gemma4", "qwen3_5", "ministral3", "mistral3", "nemotron_h", "kimi", "afmoe", "laguna", *tiny_sparse.CONFIGS)
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 70.0}}  # no type's default
YARN = {"rope_type": "yarn", "rope_theta": 70.0, "factor": 256.0, "original_max_position_embeddings": 16}
ROPES = {
    **dict.fromkeys(("qwen3_moe", "mixtral", "phi3", "olmo2", "smollm3", "glm4", "glm4_moe", "qwen3_next"), THETA),
    "gpt_oss": {"rope_parameters": YARN | {"truncate": False}},
    "deepseek_v3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
    "olmo3": {"rope_parameters": {"full_attention": YARN, "sliding_attention": THETA["rope_parameters"]}},
}
OTHERS = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 16, "rope_parameters": THETA["rope_parameters"] | {"partial_rotary_factor": 0.5}},
}


def saved(folder, kind, **changes):
    if kind in MODELS:
        tiny_model(folder, kind, **ROPES.get(kind, {}) | changes)
        if kind == "granitemoehybrid":  # The published configs have version 4's names for the layer types.
            text = (folder / "config.json").read_text()
            (folder / "config.json").write_text(text.replace("linear_attention", "mamba").replace("full_att", "att"))
        return as_published(folder) if kind == "gemma3_multimodal" else folder
    shape = {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    shape |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.3} | OTHERS.get(kind, {}) | changes
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(shape))
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def bare_gpt2(folder):
    """As it is published: the decoder's own keys, and a mask for each layer."""
    masks = {f"h.{n}.attn.bias": torch.ones(1, 1, 8, 8).tril() for n in range(2)}
    return rewrite(saved(folder, "gpt2"), lambda old: {k.removeprefix("transformer."): old[k] for k in old} | masks)


def assert_unchanged(out, before, pattern):
    after, keys = tensors(out), [key for key in before if re.search(pattern, key)]
    assert keys and all(after[key].dtype == before[key].dtype and torch.equal(after[key], before[key]) for key in keys)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="module")
def wholes(tmp_path_factory):
    """Each exported after its base has gone."""

    @functools.cache
    def make(kind):
        folder = tmp_path_factory.mktemp("whole") / "base"
        base = bare_gpt2(folder) if kind.startswith("gpt2") else saved(folder, kind)
        trained, expected = Trained(base, *[REWARD] * kind.endswith("reward")), shapes(base)
        shutil.rmtree(base)
        return trained, expected, trained.export()

    return make


@pytest.mark.parametrize("kind", [*MODELS, *OTHERS])
def test_a_whole_model_has_its_bases_keys_and_needs_no_base(wholes, kind, caplog):
    trained, expected, out = wholes(kind)
    trained.assert_exported(out, expected)
    assert "Transformers 4" not in caplog.text


@pytest.mark.slow
def test_transformers_4_gives_the_trained_logits_for_the_types_that_it_has(wholes, tmp_path):
    kinds = [kind for kind in (*MODELS, *OTHERS, "gpt2 reward") if not kind.startswith(NEWER)]
    found = read_by_version_4([wholes(kind)[2] for kind in kinds], tmp_path / "4.pt", logits)
    expected = {kind: wholes(kind)[0].logits() for kind in kinds}
    torch.testing.assert_close(dict(zip(kinds, found, strict=True)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*MODELS, *OTHERS])
def test_an_adapter_loads_in_peft_and_merges(tmp_path, kind):
    base = bare_gpt2(tmp_path / "base") if kind == "gpt2" else saved(tmp_path / "base", kind)
    routed = any(".experts." in key for key in shapes(base))
    trained = Trained(base, LORA, "lora.dropout=0", *["lora.target_modules=[all-linear,experts]"] * routed)
    trained.assert_same_logits(PeftModel.from_pretrained(trained.load(base), trained.export("adapter")))
    trained.assert_exported(trained.export(merge=True))


def fused(folder):
    base = saved(folder, "qwen3_5_moe_multimodal")
    model = transformers.AutoModelForImageTextToText.from_pretrained(base)
    assert model.state_dict().keys() != shapes(base).keys()
    return rewrite(base, lambda old: model.state_dict())


def loaded_names(folder):
    base = saved(folder, "mistral3")
    names = {"language_model.lm_head": "lm_head", "language_model.model": "model.language_model"}
    return rewrite(base, lambda old: {re.sub("|".join(names), lambda m: names[m[0]], k): old[k] for k in old})


def stored_twice(folder):
    """Tied, in a file from before PyTorch 1.6."""
    state = tensors(base := saved(folder, "llama", tie_word_embeddings=True))
    (base / "model.safetensors").unlink()
    state["lm_head.weight"] = state["model.embed_tokens.weight"]
    torch.save(state, base / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    return base


def tied_in_name_only(folder):
    base = saved(folder, "llama", tie_word_embeddings=True)
    return rewrite(base, lambda old: old | {"lm_head.weight": torch.randn(VOCAB, 36)})


def transposed(folder):
    """Qwen3-VL's experts, as they are published."""
    text = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_experts": 4}
    text |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    vision = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"out_hidden_size": 32})
    (model := transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    state = model.state_dict()
    return rewrite(folder, lambda old: {k: v.mT.contiguous() if ".experts." in k else v for k, v in state.items()})


@pytest.mark.parametrize("settings", [[], [LORA]])
@pytest.mark.parametrize("make", [fused, transposed, loaded_names, stored_twice, tied_in_name_only])
def test_other_layouts_of_a_model_are_kept(tmp_path, make, settings):
    trained = Trained(make(tmp_path / "base"), *settings)
    trained.assert_exported(out := trained.export(merge=bool(settings)))
    if make is stored_twice:
        assert torch.equal(tensors(out)["lm_head.weight"], tensors(out)["model.embed_tokens.weight"])


def test_parts_of_unequal_size_are_cut_where_they_were_joined(tmp_path):
    shape = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_key_head_dim": 4, "pad_token_id": 0}
    base = saved(tmp_path / "base", "olmo_hybrid", intermediate_size=8, linear_value_head_dim=10, **shape)
    keys = [f"model.layers.0.linear_attn.{part}_conv1d.weight" for part in "qkv"]
    parts = {key: torch.randn(size, 1, 4) for key, size in zip(keys, (8, 8, 20), strict=True)}
    trained = Trained(rewrite(base, lambda old: old | parts))
    trained.assert_exported(trained.export())


@pytest.mark.parametrize("settings", [[], [LORA]])
def test_untrained_tensors_keep_their_values_and_dtypes(tmp_path, settings):
    extra = {"model.layers.3.eh_proj.weight": torch.randn(4, 4).half(), "limit": torch.tensor(-torch.inf)}
    extra["model.layers.3.mlp.experts.0.up_proj.weight"] = torch.randn(16, 32).half()  # an MTP layer's
    base = rewrite(saved(tmp_path / "base", "deepseek_v3"), lambda old: old | extra)
    out = Trained(base, *settings, dtype=torch.bfloat16).export(merge=bool(settings))
    assert_unchanged(out, tensors(base), pattern := r"layers\.3|limit|correction_bias")
    for key, tensor in tensors(out).items():
        if not re.search(pattern, key):
            is_router = key.endswith("mlp.gate.weight")
            assert tensor.dtype == (torch.float32 if is_router else torch.bfloat16), key


def test_large_untrained_tensors_come_from_the_base(tmp_path, monkeypatch):
    monkeypatch.setattr(base_layout, "MAX_UNTRAINED_BYTES", 100)
    trained = Trained(base := saved(tmp_path / "base", "gemma4_multimodal"))
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UserError, match="pass its new location to `ulysft export --base`"):
        trained.export()
    trained.assert_exported(out := trained.export(base=str(moved)), shapes(moved))
    assert_unchanged(out, tensors(moved), "vision")


def test_a_checkpoint_of_the_release_gives_a_tower_its_published_name(tmp_path):
    trained = Trained(base := Path(tiny_model(tmp_path / "base", "gemma3_multimodal")))
    for name in (base_layout.LAYOUT_FILE, base_layout.UNTRAINED_FILE):
        (trained.checkpoint.path / "model" / name).unlink()
    trained.checkpoint = with_changed_run(trained.checkpoint, exports_base_keys=False)
    trained.assert_exported(trained.export(), shapes(as_published(base)))


@pytest.mark.parametrize("kind", ["glm4_moe", "gemma4"])
def test_a_new_model_has_the_keys_that_transformers_saves(tmp_path, kind):
    trained = Trained(saved(tmp_path / "base", kind), "model.init=random")
    trained.assert_exported(trained.export())


@pytest.mark.parametrize(
    ("kind", "settings"), [("mixtral", []), ("gpt_neox", [LORA]), ("gemma4_multimodal", []), ("mistral3", [LORA])]
)
def test_a_reward_model_has_a_score_in_place_of_its_head(tmp_path, kind, settings):
    trained = Trained(base := saved(tmp_path / "base", kind), REWARD, *settings)
    expected = {key: shape for key, shape in shapes(base).items() if not re.search("lm_head|embed_out", key)}
    expected["score.weight"] = [1, trained.model.config.get_text_config().hidden_size]
    trained.assert_exported(trained.export(merge=bool(settings)), expected)


@pytest.mark.parametrize(
    ("kind", "module", "head"),
    [
        ("gemma4_multimodal", "embed_tokens", "lm_head"),
        ("gemma3_multimodal", "lm_head", "language_model.lm_head"),
        ("gpt_neox", "embed_in", "embed_out"),
    ],
)
def test_training_one_end_of_a_tied_model_unties_it(tmp_path, kind, module, head):
    base = saved(tmp_path / "base", kind, tie_word_embeddings=True)
    trained = Trained(base, LORA, f"lora.modules_to_save=[{module}]")
    config = transformers.AutoConfig.from_pretrained(out := trained.export(merge=True))
    trained.assert_exported(out, shapes(base) | {f"{head}.weight": [VOCAB, config.get_text_config().hidden_size]})
    assert not config.tie_word_embeddings and not config.get_text_config().tie_word_embeddings


def test_an_adapter_that_trains_a_router_has_its_bias(tmp_path):
    trained = Trained(base := saved(tmp_path / "base", "glm4_moe"), LORA, "lora.modules_to_save=[mlp.gate]")
    trained.assert_same_logits(PeftModel.from_pretrained(trained.load(base), trained.export("adapter")))
    trained.assert_exported(trained.export(merge=True))


def mxfp4(key, tensor):
    if not key.endswith(("up_proj", "down_proj")):
        return {key: tensor}
    blocks = torch.randint(256, (len(tensor), tensor.shape[2], tensor.shape[1] // 32, 16), dtype=torch.uint8)
    return {f"{key}_blocks": blocks, f"{key}_scales": torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)}


def fp8(key, tensor):
    if not key.endswith("_proj.weight"):
        return {key: tensor}
    scales = torch.rand([size // 16 for size in tensor.shape]) + 0.5
    return {key: tensor.to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


@pytest.mark.parametrize("settings", [[], [LORA]])
@pytest.mark.parametrize(("kind", "quantize"), [("gpt_oss", mxfp4), ("qwen3_moe", fp8)])
def test_a_quantized_base_gives_plain_weights(tmp_path, kind, quantize, settings):
    mtp = {"mtp.o_proj.weight": torch.ones(16, 16)}
    plain = shapes(base := rewrite(saved(tmp_path / "base", kind), lambda old: old | mtp))
    rewrite(base, lambda old: {key: one for item in old.items() for key, one in quantize(*item).items()})
    change_config(base, quantization_config={"quant_method": quantize.__name__, "weight_block_size": [16, 16]})
    trained = Trained(base, *settings)
    trained.assert_exported(out := trained.export(merge=bool(settings)), plain)
    assert "quant" not in (out / "config.json").read_text()
    assert {tensor.dtype for tensor in tensors(out).values()} == {torch.float32}


def change_config(folder, **values):
    (path := folder / "config.json").write_text(json.dumps(json.loads(path.read_text()) | values))


def test_keys_of_the_bases_config_stay_unless_the_run_overrode_them(tmp_path):
    change_config(base := saved(tmp_path / "base", "gemma4"), global_head_dim=16)  # as it is published
    assert json.loads((Trained(base).export() / "config.json").read_text())["global_head_dim"] == 16
    change_config(base := saved(tmp_path / "gpt2/base", "gpt2"), num_attention_heads=2)  # another name for n_head
    trained = Trained(base, LORA, "model.config={n_head: 4}")
    config = transformers.AutoConfig.from_pretrained(adapter := trained.export("adapter"))
    model = transformers.AutoModelForCausalLM.from_pretrained(base, config=config)
    trained.assert_same_logits(PeftModel.from_pretrained(model, adapter))


def test_an_adapter_that_only_turned_dropout_off_loads_by_name(tmp_path):
    trained = Trained(saved(tmp_path / "base", "gpt2"), LORA, "model.config={attn_pdrop: 0.0}")
    trained.assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained(trained.export()))


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("model.norm.weight", "no tensor for the trained parameter model.norm"),
        ("model.layers.1.mlp.experts.3.", "cannot be exported in the form"),
    ],
)
def test_a_trained_tensor_is_never_left_out(tmp_path, key, message):
    trained = Trained(saved(tmp_path / "base", "qwen3_moe"))
    path = trained.checkpoint.path / "model" / base_layout.LAYOUT_FILE
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if not k.startswith(key)}))
    with pytest.raises(UserError, match=message):
        trained.export()
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("settings", [[], [LORA]])
def test_weights_that_are_not_finite_are_not_exported(tmp_path, settings):
    with pytest.raises(Failure, match="not finite"):
        Trained(saved(tmp_path / "base", "llama"), *settings, step=torch.nan).export()
