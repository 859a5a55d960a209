"""Models whose indexers select keys, in one process: every gradient against plain Transformers, and what is refused."""

import random

import pytest
import torch

from tests.support import reference, tiny_sparse
from tests.support.alone import assert_exact, loss_of, one_batch, sp_model_of
from tests.support.tiny import example, tiny_config, tiny_model, varied_examples
from tests.support.trees import random_tree
from ulysft import load_config
from ulysft.errors import UserError
from ulysft.mixers.sparse import attention, deepseek_v4, selection
from ulysft.model.hf.loading import empty_model, load_model
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.parity_check import check_parity, made_up_batch
from ulysft.planning.trace import StepShape, working_bytes
from ulysft.pretrained.model_config import Pretrained
from ulysft.zero.adam import make_adam

FAMILIES = (*tiny_sparse.CONFIGS, "gemma4_e2b")


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture
def small_chunks(monkeypatch):
    """Make every loop over chunks take several turns on the tiny examples."""
    monkeypatch.setattr(selection, "_CPU_CHUNKS", selection._ChunkLimits(scores=150, min_queries=3, max_queries=11))
    monkeypatch.setattr(selection, "_GROUPS_POOLED_AT_ONCE", 9)
    monkeypatch.setattr(attention, "_CPU_CHUNK_ELEMENTS", 1500)
    monkeypatch.setattr(deepseek_v4, "_TOKENS_COMPRESSED_AT_ONCE", 64)


@pytest.mark.parametrize("memory", [{"keep_activations": 99}, {"recompute": 99, "offload": True}], ids=str)
def test_a_random_tree_beside_packed_examples(tmp_path, model, memory, small_chunks):
    records = [*random_tree(random.Random(str(memory)), records=8, longest=13), example(53, [1, 30, 52], 1)]
    assert_exact(model, one_batch(tmp_path, model, records, share_context="tree"), records, tile=29, **memory)


def test_a_micro_batch_without_rows_gives_gradients_of_zero(model):
    """A data-parallel rank gets one when the step has too few rows."""
    ours = reference.load(model)
    batch = made_up_batch(torch.zeros(1, dtype=torch.int64), (), torch.zeros(0, dtype=torch.int64))
    gradients = reference.gradients(ours, sp_model_of(ours)(batch=batch, scale=1.0)[0])
    assert gradients and not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("family", ["qwen4", "deepseek_v32"])
def test_in_bf16_the_first_layer_selects_the_keys_that_transformers_does(tmp_path, monkeypatch, family):
    """Only in the first layer are the indexer's inputs rounded in exactly the same way."""
    folder, record = tiny_model(tmp_path / "model", family), example(53, 1, 1)
    config = load_config(None, {"model.name": folder})
    ours, plain = (load_model(config, Pretrained.read(config.model), torch.bfloat16) for _ in range(2))
    expected, selected = [], []
    plain.model.layers[0].self_attn.indexer.register_forward_hook(lambda *call: expected.extend(call[2][0].tolist()))
    plain(input_ids=torch.tensor([record["input_ids"]]), use_cache=False)

    keys_of_chunk = attention.SparsePlan.keys_of_chunk

    def recording(plan, rows, selection):
        keys = keys_of_chunk(plan, rows, selection)
        selected.append(keys[:, 0].tolist())
        return keys

    monkeypatch.setattr(attention.SparsePlan, "keys_of_chunk", recording)
    loss_of(sp_model_of(ours, tile=64), one_batch(tmp_path, folder, [record]))
    assert [set(keys) - {-1} for keys in selected[0]] == [set(keys) - {-1} for keys in expected[: len(selected[0])]]
    assert len(selected[0]) > 50


def test_ties_go_to_the_earlier_key_however_the_queries_are_chunked(tmp_path, request):
    """With a single head, half of an indexer's scores are zero."""
    folder = tiny_model(tmp_path / "model", "deepseek_v32", index_n_heads=1)
    batch, long = one_batch(tmp_path, folder, varied_examples()), sp_model_of(reference.load(folder), tile=64)
    in_large_chunks = loss_of(long, batch)
    request.getfixturevalue("small_chunks")
    torch.testing.assert_close(loss_of(long, batch), in_large_chunks)
    check_parity(Pretrained("org/model", tiny_config("deepseek_v32", index_n_heads=1)))


@pytest.mark.parametrize("settings", [{}, {"lora.r": 4}], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["qwen4", "deepseek_v4"])
def test_indexers_are_frozen_and_get_no_adapters(family, settings):
    model = empty_model(load_config(None, settings), tiny_config(family), torch.float32)
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert any(".indexer." in name for name, _ in model.named_parameters())
    assert any("self_attn" in name for name in trained) and not any(".indexer." in name for name in trained)


def test_random_indexers_are_saved_with_the_trained_weights_but_get_no_weight_decay(tmp_path, caplog):
    tiny_config("qwen4").save_pretrained(tmp_path)
    settings = {
        "model": {"name": tmp_path, "init": "random"},
        "train.weight_decay": 0.1,
        "ds_config": "zero3_no_offload",
    }
    config = load_config(None, settings)
    model = load_model(config, Pretrained.read(config.model), torch.float32)
    decays = {
        weight: group["weight_decay"] for group in make_adam(config, model).param_groups for weight in group["params"]
    }
    attention_module = model.model.layers[0].self_attn
    assert decays[attention_module.indexer.index_qk_proj.weight] == 0 and decays[attention_module.q_proj.weight] == 0.1
    assert "they stay random" in caplog.text


def test_lora_dropout_in_latent_attention_is_replayed(tmp_path):
    """The gradient is that of the very function that the forward pass computed, although every tile draws new masks."""
    folder = tiny_model(tmp_path / "model", "deepseek_v32", index_topk=64, first_k_dense_replace=3)
    config = load_config(None, {"model.name": folder, "lora": {"r": 4, "dropout": 0.5}})
    model = load_model(config, Pretrained.read(config.model), torch.float32)
    long, batch = sp_model_of(model, tile=29), one_batch(tmp_path, folder, varied_examples())
    loss_of(long, batch).backward()
    weights = [weight for name, weight in model.named_parameters() if "kv_b_proj.lora_B" in name]

    def loss_after_moving(distance):
        for weight in weights:
            weight.data = distance * weight.grad
        return loss_of(long, batch).item()

    slope = sum(weight.grad.square().sum() for weight in weights).item()
    assert (loss_after_moving(2e-4) - loss_after_moving(-2e-4)) / 4e-4 == pytest.approx(slope, rel=1e-2)


@pytest.mark.parametrize("family", ["qwen4", "glm5", "minimax_m3", "deepseek_v4"])
def test_no_tensor_grows_with_the_square_of_the_length(family):
    pretrained = Pretrained(family, tiny_config(family))
    memory = MemoryConfig(tile=4096, head_tile=4096, gpu=True)
    short, long = (
        working_bytes(load_config(None, {}), pretrained, memory, StepShape(tokens, 0.1, 4, torch.bfloat16, gpu=True))
        for tokens in (2**17, 2**19)
    )
    assert short < long <= 4.1 * short


def test_the_plan_counts_no_gradient_for_an_n_gram_table_that_is_frozen():
    pretrained = Pretrained("qwen4_moe", tiny_config("qwen4_moe", ngram_vocab_size_base=10**6))
    memory, step = MemoryConfig(tile=64, head_tile=64), StepShape(256, 0.1, 1, torch.float32, gpu=False)
    trained, frozen = (
        working_bytes(load_config(None, {"model.freeze": pattern}), pretrained, memory, step)
        for pattern in ("embed_tokens", "ngram_embedding")
    )
    table_bytes = 10**6 * 16 * 4
    assert frozen < table_bytes < trained


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("minimax_m3", {"index_local_blocks": 2}, "always selects 2 local blocks"),
        ("qwen4", {"attention_dropout": 0.1}, "attention dropout"),
    ],
)
def test_what_is_not_understood_is_refused(family, changes, reason):
    with pytest.raises(UserError, match=reason):
        check_parity(Pretrained("org/model", tiny_config(family, **changes)))
