"""What is learned of a model from its config, and what is refused before its weights load."""

import re

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from benchmarks.model_configs import default_config
from tests.support import reference
from tests.support.alone import assert_exact, loss_of, one_batch, sp_model_of
from tests.support.tiny import VOCAB, tiny_config, tiny_tokenizer, varied_examples
from ulysft import load_config
from ulysft.errors import UserError
from ulysft.mixers.attention import mixer as attention_mixer
from ulysft.mixers.attention.ulysses import AttentionShape
from ulysft.model.hf.loading import check_model
from ulysft.model.parity_check import check_parity
from ulysft.model.tracing import layer_spec, model_spec
from ulysft.model.tracing.model_spec import trace_model
from ulysft.pretrained.model_config import Pretrained


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    monkeypatch.setattr(model_spec, "_traced_models", {})


def saved(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    return str(folder)


def gpt2(**changes):
    return transformers.GPT2Config(vocab_size=VOCAB, n_embd=24, n_head=3, n_layer=2, n_positions=64, **changes)


def test_each_half_of_a_llama_layer_computes_only_its_own_projections():
    (kind,) = set(trace_model(tiny_config()).layers)
    q, k, v = (f"self_attn.{name}_proj" for name in "qkv")
    (first,) = kind.first_halves
    halves = {
        "first": first.skips,
        "first without queries": first.skips_without_queries,
        "second": kind.second_half_skips,
    }
    found = {half: (set(skips.unused), set(skips.unread)) for half, skips in halves.items()}
    assert found == {
        "first": (set(), {q, k, v}),
        "first without queries": ({q}, {k, v}),
        "second": ({"input_layernorm", q, k, v}, {"mlp.down_proj"}),
    }


def test_layers_may_differ_in_heads_sizes_and_windows():
    assert trace_model(tiny_config("gemma4_moe")).mixer_shapes == [
        AttentionShape(4, 2, 8, 8, 6),
        AttentionShape(4, 1, 16, 16, None),
    ]
    assert trace_model(tiny_config("deepseek_v3")).mixer_shapes == [AttentionShape(4, 4, 20, 12, None)]


@pytest.mark.parametrize(
    "config",
    [
        gpt2(attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0),  # a table of positions
        transformers.PhiConfig(
            vocab_size=VOCAB, hidden_size=32, intermediate_size=8, num_attention_heads=2, num_hidden_layers=2
        ),
        tiny_config("qwen3_next", layer_types=["full_attention", "linear_attention", "linear_attention"]),
        tiny_config("llama", tie_word_embeddings=True, num_hidden_layers=1),
        transformers.NanoChatConfig(
            vocab_size=VOCAB, hidden_size=32, intermediate_size=8, num_attention_heads=4, num_hidden_layers=2
        ),
        transformers.DiffLlamaConfig(
            vocab_size=VOCAB, hidden_size=32, intermediate_size=8, num_attention_heads=4, num_hidden_layers=2
        ),
        transformers.NemotronHConfig(
            vocab_size=VOCAB,
            hidden_size=32,
            intermediate_size=8,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=8,
            layers_block_type=["full_attention", "mlp", "mlp"],
        ),
    ],
    ids=[
        "gpt2",
        "a head with a bias",
        "a scan as the last layer",
        "one layer",
        "one norm before and after the layers",
        "two mixers in a layer",
        "layers without a mixer",
    ],
)
def test_other_builds_are_exact(tmp_path, config):
    model = saved(tmp_path / "model", config)
    assert_exact(model, one_batch(tmp_path, model, varied_examples()), varied_examples(), piece=16)


@pytest.mark.parametrize("config", [gpt2(attn_pdrop=0.0), tiny_config("mixtral", router_jitter_noise=0.3)])
def test_a_model_s_own_randomness_is_replayed(tmp_path, config):
    """The gradient is that of the very function that the forward pass computed."""
    model = reference.load(folder := saved(tmp_path / "model", config)).train()
    long, batch = sp_model_of(model), one_batch(tmp_path, folder, varied_examples())
    assert loss_of(long, batch, seed=1) != loss_of(long, batch)
    loss_of(long, batch).backward()
    steepest = [(one, one.detach().clone(), one.grad) for one in model.parameters()]

    def moved(distance):
        for parameter, start, direction in steepest:
            parameter.data = start + distance * direction
        return loss_of(long, batch).item()

    slope = sum(direction.square().sum() for _, _, direction in steepest).item()
    assert (moved(2e-4) - moved(-2e-4)) / 4e-4 == pytest.approx(slope, rel=1e-2)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}, "not causal"),
        ("doge", {}, "a custom mask or bias"),
        ("rwkv", {}, "mixes tokens in a way that ulysft does not know"),
        ("bert", {}, "not a decoder"),
        ("vit", {}, "no causal language model"),
    ],
)
def test_refusals_give_the_reason(kind, changes, reason):
    config = transformers.AutoConfig.for_model(kind, **changes)
    with pytest.raises(UserError, match=f"org/model .{kind}. cannot be trained exactly: .*{re.escape(reason)}"):
        check_parity(Pretrained("org/model", config))


def test_attention_dropout_is_refused_with_the_setting_that_lifts_it(tmp_path):
    folder = saved(tmp_path, gpt2())
    with pytest.raises(UserError, match=r"attn_pdrop is 0\.1") as refusal:
        check_parity(Pretrained.read(load_config(None, {"model.name": folder}).model))
    setting = refusal.value.hint.split("'")[1]
    check_parity(Pretrained.read(load_config(None, [f"model.name={folder}", setting]).model))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("model.config={attn_drop: 0}", "Unknown setting model.config.attn_drop. Did you mean attn_pdrop"),
        ("model.config={n_head: many}", "model.config.n_head is 'many'"),
        ("model.rope={rope_type: yarn, factor: 2}", "no RoPE that it can extend"),
    ],
)
def test_wrong_changes_to_the_config(tmp_path, setting, message):
    gpt2().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        Pretrained.read(load_config(None, [f"model.name={tmp_path}", setting]).model)


def test_a_value_that_would_not_load_back_is_refused(tmp_path):
    tiny_config("qwen3_moe").save_pretrained(tmp_path)
    with pytest.raises(UserError, match="sliding_window is 4: Transformers derives this key from other keys"):
        Pretrained.read(load_config(None, [f"model.name={tmp_path}", "model.config={sliding_window: 4}"]).model)
    both = "model.config={use_sliding_window: true, sliding_window: 4}"
    assert Pretrained.read(load_config(None, [f"model.name={tmp_path}", both]).model).text_config.sliding_window == 4


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (lambda: tiny_config("qwen3_moe", moe_intermediate_size=12), "its experts are 32 x 12"),
        (lambda: tiny_config(quantization_config={"quant_method": "awq"}), "is stored quantized"),
    ],
)
def test_what_a_comparison_in_fp32_cannot_see_is_refused_too(config, reason):
    with pytest.raises(UserError, match=reason):
        check_model(load_config(None, {}), Pretrained("org/model", config()), torch.bfloat16)


@pytest.mark.parametrize("name", ["phi3", "gemma4"])
def test_yarn_is_not_advised_where_it_does_not_apply(name):
    assert "no RoPE that YaRN can extend" in Pretrained(name, tiny_config(name)).hint_for_length(10_000)


def test_a_hybrid_without_rope_is_told_how_to_lift_its_limit(tmp_path):
    tiny_config("nemotron_h").save_pretrained(tmp_path)
    hint = Pretrained.read(load_config(None, [f"model.name={tmp_path}"]).model).hint_for_length(10_000)
    setting = hint.split("set '")[1].removesuffix("'.")
    assert Pretrained.read(load_config(None, [f"model.name={tmp_path}", setting]).model).max_positions == 10_000


@pytest.mark.parametrize(
    ("family", "table"), [("gemma4", "per-layer embeddings"), ("deepseek_v4", "each token's experts")]
)
def test_a_vocabulary_that_other_tables_depend_on_cannot_grow(tmp_path, family, table):
    tiny_config(family).save_pretrained(tmp_path)
    tiny_tokenizer(tmp_path)
    with pytest.raises(UserError, match=f"cannot grow the vocabulary .* {table}"):
        Pretrained.read(load_config(None, [f"model.name={tmp_path}", "model.add_tokens=[zz]"]).model)


def test_more_yarn_keeps_the_model_s_own_parameters(tmp_path):
    tiny_config("gpt_oss").save_pretrained(tmp_path)
    settings = load_config(None, [f"model.name={tmp_path}", "model.rope={rope_type: yarn, factor: 64}"]).model
    assert Pretrained.read(settings).text_config.rope_parameters == tiny_config("gpt_oss").rope_parameters | {
        "factor": 64
    }


def test_extending_rope_keeps_what_is_no_scaling(tmp_path):
    tiny_config("qwen3_5").save_pretrained(tmp_path)
    settings = load_config(None, [f"model.name={tmp_path}", "model.rope={rope_type: yarn, factor: 4}"]).model
    check_parity(model := Pretrained.read(settings))
    assert (model.text_config.rope_parameters["partial_rotary_factor"], model.max_positions) == (0.25, 4 * 4096)


def test_a_feature_of_long_rows_is_found_without_knowing_its_name(monkeypatch):
    """This model's mask attends within chunks of 100,000 tokens, and no attention function is told so."""
    create_causal_mask = modeling_llama.create_causal_mask

    def create_new_mask(config, **options):
        def in_same_chunk(batch, head, query, key):
            return query // config.a_new_length == key // config.a_new_length

        return create_causal_mask(config, **options, and_mask_function=in_same_chunk)

    config = tiny_config(a_new_length=100_000)
    check_parity(Pretrained("org/plain", config))
    monkeypatch.setattr(modeling_llama, "create_causal_mask", create_new_mask)
    with pytest.raises(UserError, match=r"on a small copy of the model, .* differ from"):
        check_parity(Pretrained("org/new", config))


def test_the_check_reads_no_uninitialized_memory(monkeypatch):
    """Transformers' initialization leaves out the parameters and buffers of Apertus's activation."""
    empty_like = torch.empty_like

    def poisoned(*args, **options):
        tensor = empty_like(*args, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty_like", poisoned)
    check_parity(Pretrained("org/model", default_config("apertus")))


def test_a_window_that_only_the_mask_knows_is_refused_until_it_is_turned_off(tmp_path):
    transformers.PhimoeConfig(sliding_window=131_072).save_pretrained(tmp_path)
    settings = [f"model.name={tmp_path}", "model.config={sliding_window: null}"]
    with pytest.raises(UserError, match=r"on a small copy of the model, .* differ from") as refusal:
        check_parity(Pretrained.read(load_config(None, settings[:1]).model))
    assert "model.config" in refusal.value.hint
    check_parity(Pretrained.read(load_config(None, settings).model))


def test_a_fault_at_large_positions_is_found(monkeypatch):
    from ulysft.model.forward import decoder

    embed = decoder.embed
    monkeypatch.setattr(decoder, "embed", lambda parts, ids, at, *rest: embed(parts, ids, at % 65_536, *rest))
    check_parity(Pretrained("org/short", tiny_config("ministral3", max_position_embeddings=65_536)))
    with pytest.raises(UserError, match=r"on a small copy of the model, .* differ from"):
        check_parity(Pretrained("org/long", tiny_config("ministral3", max_position_embeddings=262_144)))


@pytest.mark.parametrize(
    ("name", "lost"), [("mistral", "sliding_window"), ("gpt_oss", "s_aux"), ("granite", "scaling")]
)
def test_a_model_that_we_would_compute_differently_is_refused(monkeypatch, name, lost):
    attention = attention_mixer._intercepted_attention
    monkeypatch.setattr(
        attention_mixer, "_intercepted_attention", lambda *args, **options: attention(*args, **options | {lost: None})
    )
    with pytest.raises(UserError, match=r"on a small copy of the model, .* differ from"):
        check_parity(Pretrained("org/model", tiny_config(name)))


def test_an_unknown_argument_of_attention_is_refused(monkeypatch):
    attention = attention_mixer._intercepted_attention
    monkeypatch.setattr(
        attention_mixer,
        "_intercepted_attention",
        lambda *args, **options: attention(*args, **options, top_keys=layer_spec.TRACED_TOKENS),
    )
    with pytest.raises(UserError, match="its attention takes the unsupported argument `top_keys`"):
        check_parity(Pretrained("org/model", tiny_config()))
