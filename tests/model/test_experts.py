"""Sliced and packed experts in one process, against Transformers' own experts."""

import json
import logging
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.mixers.layouts import SEEDED
from tests.support import reference
from tests.support.quantized import INT4_CONFIG, as_fp8, as_int4, as_mxfp4, with_experts_rounded_to_nf4
from tests.support.tiny import tiny_config, tiny_model
from ulysft import UserError, load_config
from ulysft.model.experts.packed import Field, MatrixPart, PackedExperts, Placement
from ulysft.model.experts.slices import SlicedExperts
from ulysft.model.gradients import GradientSums
from ulysft.model.hf.base_weights import BaseWeights
from ulysft.model.hf.loading import load_for_generation, load_model
from ulysft.model.hf.quantization import nf4_config
from ulysft.model.hf.router_loss import router_aux_loss_weight
from ulysft.model.skeleton import skeleton
from ulysft.model.submodules import ExpertsCall, is_experts
from ulysft.model.tracing.model_spec import trace_model
from ulysft.model.weight_formats import Unquantized
from ulysft.planning.parameters import ParameterCounts
from ulysft.pretrained.model_config import Pretrained

CPU = torch.device("cpu")
IDS = torch.arange(3, 23)[None]


def read(folder, *overrides):
    config = load_config(None, [f"model.name={folder}", *overrides])
    return config, Pretrained.read(config.model)


def load_packed(folder, placement, *overrides):
    model = load_model(*read(folder, "lora.r=2", *overrides), torch.float32, packed_experts=placement)
    return [module.packed_experts for module in model.modules() if is_experts(module)]


@pytest.fixture(scope="module", params=["qwen3_moe", "gpt_oss", "nemotron_h"])
def experts_module(request):
    module = next(filter(is_experts, skeleton(tiny_config(request.param), torch.float32).modules()))
    module.to_empty(device="cpu").config._experts_implementation = "eager"
    generator = torch.Generator().manual_seed(0)
    for parameter in module.parameters():
        parameter.data.normal_(std=0.2, generator=generator)
    return module


@settings(SEEDED, max_examples=25)
@given(st.integers(1, 30), st.integers(1, 6), st.integers(1, 20), st.integers(2, 6), st.randoms(use_true_random=False))
def test_any_slices_and_chunks_give_the_outputs_and_gradients_of_transformers(
    experts_module, tokens, experts_per_slice, max_rows, used_count, rng
):
    torch.manual_seed(tokens)
    expert_count = len(experts_module.down_proj)
    used = rng.sample(range(expert_count), min(used_count, expert_count))  # The others get no token.
    chosen = torch.tensor([rng.sample(used, 2) for _ in range(tokens)])
    x = torch.randn(tokens, experts_module.config.hidden_size, requires_grad=True)
    scores, grad = torch.rand(tokens, 2, requires_grad=True), torch.randn_like(x)
    parameters = list(experts_module.parameters())
    expected = experts_module(x, chosen, scores)
    expected_grads = torch.autograd.grad(expected, [x, scores, *parameters], grad)

    experts = SlicedExperts(experts_module, experts_per_slice, max_rows)
    call, sums = ExpertsCall(x.detach(), chosen, scores.detach()), GradientSums(parameters, 1)
    with torch.no_grad():
        rows = experts.sort(call)
        torch.testing.assert_close(experts.forward(call, rows), expected, rtol=1e-4, atol=1e-5)
        grads = [*experts.backward(call, rows, grad, sums), *sums.totals()]
    torch.testing.assert_close(grads, list(expected_grads), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "is_added"),
    [("qwen3_moe", True), ("deepseek_v3", True), ("gpt_oss", True), ("gemma4_moe", False), ("afmoe", False)],
)
def test_tracing_tells_whether_a_layer_only_adds_its_experts_output(family, is_added):
    assert {routing.cut.output_is_added for routing in trace_model(tiny_config(family)).routings} == {is_added}


@settings(SEEDED, max_examples=30)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 12))
def test_the_shards_of_any_number_of_ranks_join_into_each_slice(expert_count, experts_per_slice, shards):
    weights = torch.arange(expert_count * 15.0).view(expert_count, 3, 5)
    matrices = {"down_proj": [MatrixPart(Unquantized(), (3, 5), [Field((3, 5), torch.float32)])]}
    ranks = [
        PackedExperts(matrices, expert_count, Placement(experts_per_slice, shards, rank), CPU, torch.float32)
        for rank in range(shards)
    ]
    for experts in ranks[0].slices:
        for packed in ranks:
            packed.fill(experts, lambda expert: [weights[expert]])
        gathered = torch.cat([packed._shards[experts] for packed in ranks])
        assert torch.equal(ranks[0].expand(gathered, len(experts))["down_proj"], weights[experts.start : experts.stop])


def test_each_rank_reads_only_its_own_experts_and_expands_none(tmp_path, monkeypatch):
    stored, _ = as_int4(tmp_path, "deepseek_v3")
    keys, read_stored = [], BaseWeights.stored
    monkeypatch.setattr(BaseWeights, "stored", lambda self, key: keys.append(key) or read_stored(self, key))
    monkeypatch.setattr("ulysft.model.weight_formats.Int4.expand", None)
    for rank, expected in enumerate([{0, 1, 4, 5}, {0, 2, 3, 6, 7}]):  # Expert 0 also gives the fields' shapes.
        keys.clear()
        load_packed(stored, Placement(4, shards=2, rank=rank))
        assert {int(key.split(".experts.")[1].split(".")[0]) for key in keys if ".experts." in key} == expected


@pytest.mark.parametrize(
    ("make", "overrides", "title"),
    [
        (as_mxfp4, (), "MXFP4"),
        (as_mxfp4, ("model.load_in_4bit=true",), "MXFP4"),
        (as_int4, (), "INT4"),
        (lambda folder: as_fp8(folder, "qwen3_moe", [16, 16]), (), "FP8"),
        (lambda folder: as_fp8(folder, "qwen3_moe", None), (), "FP8"),
        (lambda folder: as_fp8(folder, "qwen3_moe", [16, 16]), ("model.load_in_4bit=true",), "NF4"),
        (lambda folder: [tiny_model(folder, "llama4")], ("model.load_in_4bit=true",), "NF4"),
        (
            lambda folder: [tiny_model(folder, "mixtral")],
            ("model.load_in_4bit=true", "model.quantize_experts=false"),
            "unquantized",
        ),
    ],
)
def test_the_plan_knows_the_format_and_the_size_that_loading_gives(tmp_path, make, overrides, title):
    folder = make(tmp_path)[0]
    counts = ParameterCounts.of(*read(folder, "lora.r=2", *overrides))
    parts = [
        (part, packed.slices[-1].stop)
        for packed in load_packed(folder, Placement(3), *overrides)
        for parts in packed.matrices.values()
        for part in parts
    ]
    assert {part.format.title for part, _ in parts} == {counts.expert_format.title} == {title}
    held = sum(field.nbytes * expert_count for part, expert_count in parts for field in part.fields)
    assert held == pytest.approx(counts.packed_bytes(torch.float32), rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "is_packed"),
    [
        ((), False),
        (("model.freeze=experts",), True),
        (("model.freeze=layers.0.mlp.experts",), False),
        (("lora.r=2", "lora.modules_to_save=[experts]"), False),
    ],
)
def test_experts_are_packed_only_if_none_is_trained(tmp_path, overrides, is_packed):
    tiny_config("qwen3_moe").save_pretrained(tmp_path)
    assert bool(ParameterCounts.of(*read(tmp_path, *overrides)).packed) == is_packed


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4"])
def test_generation_in_4_bits_has_the_experts_that_training_has(tmp_path, family):
    original, rounded = with_experts_rounded_to_nf4(tmp_path, family)
    config, pretrained = read(original, "lora.r=2", "model.load_in_4bit=true", "lora.target_modules=experts")
    model = load_for_generation(config, pretrained, torch.float32)
    assert not any(parameter.dim() == 3 for parameter in model.parameters())
    plain = reference.load(
        rounded, quantization_config=nf4_config(torch.float32, ["lm_head", "router"]), device_map="cpu"
    )
    with torch.no_grad():
        torch.testing.assert_close(model(input_ids=IDS).logits, plain.train()(input_ids=IDS).logits)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "kimi_k25", "llama4"])
def test_transformers_does_not_report_packed_experts_as_newly_initialized(tmp_path, caplog, monkeypatch, family):
    """The command line hides Transformers' warnings, but a Python program shows them."""
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.set_level(logging.WARNING, logger="transformers")
    assert load_packed(tiny_model(tmp_path, family), Placement(3))
    assert "MISSING" not in caplog.text


@pytest.mark.parametrize("lost", ["experts.3.", "experts.3.up_proj", "layers.1.mlp.experts."])
def test_a_checkpoint_that_lacks_experts_is_refused(tmp_path, lost):
    file = Path(tiny_model(tmp_path, "qwen3_moe"), "model.safetensors")
    save_file({key: tensor.clone() for key, tensor in load_file(file).items() if lost not in key}, file)
    with pytest.raises(UserError, match=r"has no weights for model\.layers\.\d\.mlp\.experts\."):
        load_packed(tmp_path, Placement(3))


@pytest.mark.parametrize("change", [{"symmetric": False}, {"num_bits": 8}, {"actorder": "group"}, {"type": "float"}])
def test_other_schemes_of_compressed_tensors_are_refused(tmp_path, change):
    quantization = json.loads(json.dumps(INT4_CONFIG))
    quantization["config_groups"]["group_0"]["weights"] |= change
    tiny_config("qwen3_moe", quantization_config=quantization).save_pretrained(tmp_path)
    with pytest.raises(UserError, match="in a scheme other than symmetric, packed INT4"):
        load_model(*read(tmp_path), torch.float32)


@pytest.mark.parametrize(
    ("family", "changes", "overrides", "weight"),
    [
        ("qwen3_moe", {}, (), 0),
        ("qwen3_moe", {"output_router_logits": True, "router_aux_loss_coef": 0.02}, (), 0.02),
        ("qwen3_moe", {"output_router_logits": True}, ("train.router_aux_loss=0",), 0),
        ("qwen3_moe", {"router_aux_loss_coef": 0.02}, ("model.init=random",), 0.02),
        ("deepseek_v3", {}, ("model.init=random",), 0.001),
        ("llama4", {}, ("model.init=random",), 0.001),
        ("llama", {}, ("model.init=random",), 0),
    ],
)
def test_the_weight_of_the_balance_loss(tmp_path, family, changes, overrides, weight):
    tiny_config(family, **changes).save_pretrained(tmp_path)
    assert router_aux_loss_weight(*read(tmp_path, *overrides)) == weight


def test_a_balance_loss_is_refused_if_transformers_does_not_record_the_routers_logits(tmp_path, monkeypatch):
    """Transformers 5.17 does not record those of DeepSeek-V3, for example."""
    monkeypatch.setattr("ulysft.model.tracing.model_spec._router_recorders", lambda decoder: [])
    tiny_config("deepseek_v3").save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"(?s)does not record its routers' logits.*Upgrade Transformers"):
        router_aux_loss_weight(*read(tmp_path, "model.init=random"))


def test_a_balance_loss_without_routers_is_refused(tmp_path):
    tiny_config().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"train\.router_aux_loss=0\.1 asks for .* it has no routed experts"):
        router_aux_loss_weight(*read(tmp_path, "train.router_aux_loss=0.1"))


@pytest.mark.parametrize(("memory", "is_packed"), [(2**30, False), (2**10, True)])
def test_generation_keeps_stored_experts_packed_only_if_they_would_not_fit_expanded(tmp_path, memory, is_packed):
    stored, expanded = as_int4(tmp_path)
    model = load_for_generation(*read(stored), torch.float32, memory=memory)
    assert any(parameter.dim() == 3 for parameter in model.parameters()) != is_packed
    with torch.no_grad():
        torch.testing.assert_close(model(input_ids=IDS).logits, reference.load(expanded)(input_ids=IDS).logits)


def test_experts_that_are_not_stored_as_the_config_says_are_named(tmp_path, capsys):
    tiny_model(tmp_path, "gpt_oss", quantization_config={"quant_method": "mxfp4"})
    load_packed(tmp_path, Placement(3))
    assert "cannot be held in MXFP4" in capsys.readouterr().err
