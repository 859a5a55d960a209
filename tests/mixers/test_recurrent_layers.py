"""Finding the scan in Transformers' models, in one process: what passes the start-up check, and what is refused."""

import pytest
import torch
import transformers
from transformers.models.lfm2.modeling_lfm2 import causal_conv1d_fn

from tests.mixers.scans import Problem, scanned
from tests.support.alone import assert_exact, one_batch
from tests.support.tiny import tiny_config, tiny_model, varied_examples
from ulysft import load_config
from ulysft.batch import Segment
from ulysft.errors import UserError
from ulysft.mixers.recurrent.interception import intercepted_forward, without_gpu_kernels
from ulysft.mixers.recurrent.torch_rule import TorchRule
from ulysft.model.lora.adapters import add_lora
from ulysft.model.parity_check import check_parity
from ulysft.model.projections import gets_weight_decay
from ulysft.model.skeleton import skeleton
from ulysft.model.tracing.model_spec import trace_model
from ulysft.pretrained.model_config import Pretrained

FALCON_H1 = {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "ssm_multipliers": [0.4, 0.3, 0.2, 0.5, 0.6]}
# Where the released checkpoints differ from Transformers' defaults in more than their sizes.
RELEASED = {
    "nemotron_h": {"hybrid_override_pattern": "MEMEM*EM-", "moe_latent_size": 1024, "mamba_head_dim": 80},
    "granitemoehybrid": {"num_hidden_layers": 4, "layer_types": ["mamba", "mamba", "attention", "mamba"]},
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "mamba2": {},
    "falcon_h1": FALCON_H1,
    "kimi_linear": {},
    "olmo_hybrid": {},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "conv", "full_attention", "conv"]},
}


def check(model_type, **changes):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This version of Transformers has no {model_type}.")
    check_parity(Pretrained("org/model", transformers.AutoConfig.for_model(model_type, **changes)))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", RELEASED)
def test_configs_like_the_released_ones_pass_the_start_up_check(model_type):
    check(model_type, **RELEASED[model_type])


@pytest.mark.parametrize(
    ("model_type", "changes", "reason"),
    [
        ("jamba", {}, "its module JambaMambaMixer has a recurrence other than Gated DeltaNet, KDA and Mamba-2"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "its short convolutions have the activation gelu"),
        ("falcon_h1", FALCON_H1 | {"mamba_norm_before_gate": True}, "normalize their output before they gate it"),
    ],
)
def test_what_the_scan_does_not_compute_is_refused(model_type, changes, reason):
    with pytest.raises(UserError, match=reason):
        check(model_type, **changes)


def test_time_steps_are_limited_and_a_convolution_may_lack_its_bias(tmp_path):
    model = tiny_model(tmp_path / "model", "nemotron_h", time_step_limit=(0.15, 0.7), use_conv_bias=False)
    assert_exact(model, one_batch(tmp_path, model, varied_examples()), varied_examples(), piece=16)


class DilatedConvolution(torch.nn.Module):
    def forward(self, x, weight):
        return causal_conv1d_fn(x, weight, activation="silu", dilation=3)


@pytest.mark.skipif("qwen4_moe" not in transformers.CONFIG_MAPPING, reason="Transformers cannot dilate it yet.")
def test_a_convolution_may_be_dilated():
    def run_scan(module, shape, inputs, weights):
        problem = Problem([Segment(0, 30)], inputs, weights, inputs[0], shape)
        return scanned(problem, TorchRule(), piece=7)[0][0]

    module, x, weight = DilatedConvolution(), torch.randn(1, 16, 30), torch.randn(16, 4)
    with without_gpu_kernels(module):
        torch.testing.assert_close(intercepted_forward(module, run_scan)(x, weight), module(x, weight))


def test_the_second_half_of_a_mamba_layer_does_not_compute_the_input_projection():
    assert "mixer.in_proj" in trace_model(tiny_config("nemotron_h")).layers[0].second_half_skips.unused


@pytest.mark.parametrize("family", ["nemotron_h", "kimi_linear"])
def test_decay_rates_and_biases_get_no_weight_decay(family):
    model = skeleton(tiny_config(family), torch.float32)
    names = [name for name, _ in model.named_parameters() if name.endswith((".A_log", ".D", ".dt_bias"))]
    assert len(names) >= 4 and not any(gets_weight_decay(model, name) for name in names)


def adapted_modules(family, targets):
    config = load_config(None, ["lora.r=2", f"lora.target_modules={targets}"])
    model = add_lora(skeleton(tiny_config(family), torch.float32), config, torch.float32)
    return {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "lora_A")}


def test_all_linear_takes_the_projections_on_which_peft_can_load_an_adapter():
    assert adapted_modules("granitemoehybrid", "all-linear") >= {"in_proj", "out_proj"}
    assert adapted_modules("nemotron_h", "all-linear") & {"in_proj", "out_proj"} == {"in_proj"}
    with pytest.raises(UserError, match="PEFT can neither add nor load an adapter on out_proj"):
        adapted_modules("nemotron_h", "[in_proj,out_proj]")
