"""Fused element-wise work. Where a test is about which modules are fused, the functions run without compiling."""

import pytest
import torch
from torch._dynamo.utils import counters
from transformers.models.llama import modeling_llama

from tests.model.test_schedule import with_lora
from tests.support import reference
from tests.support.alone import assert_exact, loss_of, one_batch, sp_model_of
from tests.support.tiny import MODELS, tiny_config, tiny_model, varied_examples
from ulysft.config.schema import MemorySettings
from ulysft.model.fusion import check, compiled, forms, operations
from ulysft.model.hf.quantization import nf4_config
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.tracing.model_spec import trace_model

FUNCTIONS = [one for one in vars(operations).values() if isinstance(one, compiled.Compiled)]
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    check._passes.cache_clear()
    monkeypatch.setattr(compiled, "_operations_warned_about", set())
    said = []
    monkeypatch.setattr(compiled.logger, "warning", lambda text, **_: said.append(text))
    for function in FUNCTIONS:
        monkeypatch.setattr(function, "failure", "")
    return said


@pytest.fixture
def uncompiled(monkeypatch):
    for function in FUNCTIONS:
        monkeypatch.setitem(vars(function), "_compiled", function.uncompiled)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = tiny_model(folder / "model")
    return model, one_batch(folder, model, varied_examples())


def fused_in(long):
    return {name for name, module in long.submodules.layers[0].named_modules() if name and "forward" in vars(module)}


@pytest.mark.parametrize("family", [name for name in MODELS if "multimodal" not in name and name != "phi4"])
def test_every_family_is_exact(tmp_path, family, uncompiled, warnings):
    model = tiny_model(tmp_path / "model", family)
    batch = one_batch(tmp_path, model, varied_examples())
    long = assert_exact(model, batch, varied_examples(), fuse=True, tile=64, head_tile=16)
    assert any("norm" in name for name in fused_in(long)) and not warnings


@pytest.mark.slow
def test_compiled_it_is_exact_and_no_tile_size_compiles_again(llama, warnings):
    plain = modeling_llama.apply_rotary_pos_emb
    long = sp_model_of(reference.load(llama[0]), fuse=True)
    assert fused_in(long) == {"input_layernorm", "self_attn", "post_attention_layernorm", "mlp"}
    graphs = counters["stats"]["unique_graphs"]
    for tile in (7, 36, 50, 8, 1000):  # some as long as a tensor is wide
        assert_exact(*llama, varied_examples(), fuse=True, tile=tile, head_tile=tile)
    assert 0 < graphs == counters["stats"]["unique_graphs"]
    assert not warnings and modeling_llama.apply_rotary_pos_emb is plain


@pytest.mark.parametrize(("dropout", "four_bits"), [(0.0, False), (0.3, False), (0.3, True)])
def test_lora_has_the_gradients_and_the_masks_of_peft(llama, uncompiled, dropout, four_bits):
    found, loading = [], {"quantization_config": nf4_config(torch.float32), "device_map": "cpu"} if four_bits else {}
    for fuse in (False, True):
        torch.manual_seed(0)
        long = sp_model_of(model := with_lora(llama[0], loading, dropout=dropout), fuse=fuse, recompute=2, tile=40)
        found.append(reference.gradients(model, loss_of(long, llama[1])))
    assert {"self_attn.q_proj", "mlp.down_proj"} < fused_in(long)
    reference.assert_same_gradients(*found)


@pytest.mark.parametrize(
    "form",
    [
        forms.RmsNormForm(40, 1e-6, 1),
        forms.GatedMlpForm(40, True),
        forms.RotaryForm(3, 8),
        check.LoraForm(True),
        check.LossForm(97, 0.5, 3.0),
    ],
)
def test_the_checks_pass_in_bf16(form, uncompiled):
    assert check.passes_check(form, CPU, torch.bfloat16)


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("_norm_backward", "RMSNorm"),
        ("_gate", "The MLP's gated activation"),
        ("_rotate", "RoPE"),
        ("loss_tile", "The loss"),
    ],
)
def test_a_wrong_kernel_is_not_used(llama, uncompiled, monkeypatch, warnings, name, title):
    function = getattr(operations, name)
    monkeypatch.setitem(vars(function), "_compiled", lambda first, *rest: function.uncompiled(first * 1.01, *rest))
    assert_exact(*llama, varied_examples(), fuse=True, tile=40)
    assert len(warnings) == 1 and f"{title} runs unfused" in warnings[0]


def test_without_a_compiler_it_warns_once_and_runs_the_model_as_it_is(llama, monkeypatch, warnings):
    for function in FUNCTIONS:
        monkeypatch.setitem(vars(function), "_compiled", torch.compile(function.uncompiled, backend=_no_compiler))
    long = assert_exact(*llama, varied_examples(), fuse=True, tile=40)
    assert not fused_in(long) and len(warnings) == 1 and "g++ is missing" in warnings[0]


def _no_compiler(graph, inputs):
    raise OSError("g++ is missing")


def test_a_module_that_computes_something_else_is_left_alone():
    class Clamped(modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))

    class Outside(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)

    assert forms.gated_form(modeling_llama.LlamaMLP(tiny_config())) == (50, False)
    assert forms.norm_form(modeling_llama.LlamaRMSNorm(8, 1e-5)) == (8, 1e-5, 0)
    assert not forms.gated_form(Clamped(tiny_config())) and not forms.norm_form(Outside(8, 1e-5))


@pytest.mark.parametrize(
    ("tokens", "gpu", "fuses"), [(715, False, False), (4096, False, True), (8192, True, False), (32_768, True, True)]
)
def test_auto_does_not_compile_for_a_run_as_small_as_the_demo(tokens, gpu, fuses):
    model = trace_model(tiny_config(hidden_size=576, num_hidden_layers=30))
    assert MemoryConfig.choose(MemorySettings(), model, tokens=tokens, sp=1, gpu=gpu).fuse is fuses


@pytest.mark.gpu
def test_the_checks_pass_on_a_gpu():
    shapes = [
        forms.RmsNormForm(4096, 1e-5, 0),
        forms.GatedMlpForm(14_336, False),
        forms.RotaryForm(32, 128),
        check.LossForm(128_256, 1, None),
    ]
    assert all(
        check.passes_check(form, torch.device("cuda", 0), torch.bfloat16) for form in [*shapes, check.LoraForm(False)]
    )
