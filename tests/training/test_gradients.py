"""Every parameter's gradient, through the real command, against plain Transformers on each example alone."""

import json
import re

import pytest
import torch

from tests.support import bf16, reference
from tests.support.ranks import command, ulysft
from tests.support.tiny import example, tiny_model, tiny_tokenizer, varied_examples, words
from tests.support.trained import LORA, SHARED, Trained, train_together
from ulysft.checkpoint.format import Checkpoint
from ulysft.export.exporter import export
from ulysft.model.hf.quantization import nf4_config
from ulysft.tasks import BUILT_IN_TASKS
from ulysft.tasks.sft import Sft


@pytest.mark.parametrize(
    ("dp", "sp", "zero", "tied", "settings"),
    [
        pytest.param(1, 1, "zero3_ulysses", True, [], marks=pytest.mark.slow),
        pytest.param(1, 1, "zero2", False, [LORA, "data.packing=false"], marks=pytest.mark.slow),
        (2, 1, "zero3_ulysses", False, [LORA, SHARED]),
        pytest.param(
            2, 1, "zero3_no_offload", True, ["data.packing=false", "train.micro_batch_size=2"], marks=pytest.mark.slow
        ),
        (1, 2, "zero3_ulysses", True, [SHARED, "memory.offload_activations=true", "memory.head_groups=5"]),
        pytest.param(
            1,
            2,
            "zero3_no_offload",
            True,
            [LORA, "lora.modules_to_save=[embed_tokens,lm_head,norm]"],
            marks=pytest.mark.slow,
        ),
        pytest.param(1, 2, "zero2", True, ["data.packing=false", "memory.split_heads=false"], marks=pytest.mark.slow),
        pytest.param(
            1,
            3,
            "zero3_ulysses",
            False,
            [SHARED, "memory.keep_attention=false", "train.micro_batch_size=8"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            1, 3, "zero3_ulysses", True, [LORA, r"lora.target_modules='.*layers\.1\..*_proj'"], marks=pytest.mark.slow
        ),
        pytest.param(2, 2, "zero3_ulysses", True, ["data.packing=false"], marks=pytest.mark.slow),
        pytest.param(2, 2, "zero2", False, [LORA, SHARED, "train.micro_batch_size=2"], marks=pytest.mark.slow),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else None,
)
def test_layouts(tmp_path, dp, sp, zero, tied, settings):
    model, records = tiny_model(tmp_path / "model", tie_word_embeddings=tied), varied_examples()
    Trained(tmp_path, model, records, dp, sp, zero, *settings).assert_answers_exact(records)


@pytest.mark.slow
def test_recomputing_sharing_heads_and_fusing(tmp_path):
    """In one launch, which compiles once. Five layers make a group of three; a step has room for 16 rows."""
    model, records = tiny_model(tmp_path / "model", num_hidden_layers=5, tie_word_embeddings=True), varied_examples()
    cases = [
        (1, "zero3_ulysses", SHARED, "memory.fuse=true", "memory.offload_activations=true"),
        (1, "zero3_ulysses", LORA, "memory.fuse=true", r"lora.target_modules='.*layers\.[1-3]\..*_proj'"),
        (2, "zero3_no_offload", "data.packing=false", "memory.keep_attention=false"),
        (2, "zero2", "data.packing=false", "memory.recompute_layers=3"),
        (1, "zero3_ulysses", "memory.fuse=true", r"model.freeze=embed|layers\.[03]\.|2\.input_layernorm|up_proj"),
    ]
    runs, common = [], ("memory.recompute_layers=true", "memory.tile=33", "train.global_batch_size=16")
    for number, (dp, zero, *settings) in enumerate(cases):
        (folder := tmp_path / str(number)).mkdir()
        runs.append(Trained(folder, model, records, dp, 2 // dp, zero, *common, *settings, main=None))
    said = train_together(2, runs).stderr
    assert said.count("with recomputation of") == 5 and said.count(", fused") == 3 and "unfused" not in said
    for run in runs:
        run.read()
        run.assert_answers_exact(records)


@pytest.mark.slow
def test_kept_activations(tmp_path):
    """In one launch. ZeRO-3 releases and gathers each weight again between the two passes over a kept graph."""
    cases = [
        ("llama", "zero3_ulysses", SHARED, "memory.fuse=true"),
        ("llama", "zero3_no_offload", LORA, "memory.fuse=true", "memory.keep_activations=1"),
        ("llama", "zero2", "memory.head_groups=5"),
        ("qwen3_moe", "zero3_no_offload"),
        ("qwen3_5", "zero3_ulysses", LORA),
    ]
    runs, records = [], varied_examples()
    for number, (family, zero, *settings) in enumerate(cases):
        model = tiny_model(tmp_path / str(number) / "model", family)
        settings = ["memory.keep_activations=auto", "memory.tile=33", *settings]
        runs.append(Trained(tmp_path / str(number), model, records, 1, 2, zero, *settings, main=None))
    assert re.findall(r"Layers: +(\d) of \d+ keeps? all", train_together(2, runs).stderr) == ["2", "1", "2", "2", "3"]
    for run in runs:
        run.read()
        run.assert_answers_exact(records)


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "kv_heads", "sp"), [(8, 2, 4), (12, 3, 2), (1, 1, 4)])
def test_ranks_with_none_one_and_five_labels(tmp_path, heads, kv_heads, sp):
    """At tile size 4, so each runs another number of tiles. One label is predicted from the last token of a slice."""
    model = tiny_model(tmp_path / "model", num_attention_heads=heads, num_key_value_heads=kv_heads, hidden_size=24)
    records = [example(32, [16, 25, 26, 27, 28, 29], 0)]
    settings = ("memory.tile=4", "train.global_batch_size=1")
    Trained(tmp_path, model, records, 1, sp, "zero3_ulysses", *settings).assert_answers_exact(records)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", []),
        ("qwen2", []),
        ("qwen3", []),
        ("gemma3", []),
        ("gemma3_multimodal", []),
        ("gemma3_multimodal", [LORA]),
        ("llama", ["model.rope={rope_type: llama3, factor: 4}"]),
        ("llama", ["model.rope={rope_type: yarn, factor: 4}", LORA]),
    ],
)
def test_families_and_rope(tmp_path, family, settings):
    """Packed, with a shared trunk. Windows are shorter than the rows, and so is the length that RoPE was trained on."""
    rope = any("rope" in arg for arg in settings)
    model = tiny_model(tmp_path / "model", family, max_position_embeddings=16 if rope else 64)
    trained = Trained(tmp_path, model, records := varied_examples(), 1, 2, "zero3_ulysses", SHARED, *settings)
    trained.assert_answers_exact(records)
    if rope:
        exported = json.loads((trained.out / "final/config.json").read_text())
        assert (exported["max_position_embeddings"], exported["rope_parameters"]["factor"]) == (64, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("zero", "keep"), [("zero3_ulysses", False), ("zero3_no_offload", True), ("zero2", False)])
def test_qlora(tmp_path, zero, keep):
    model = tiny_model(
        tmp_path / "model", hidden_size=64, intermediate_size=128, num_attention_heads=8, num_key_value_heads=2
    )
    settings = (LORA, "model.load_in_4bit=true", f"memory.keep_activations={keep}")
    trained = Trained(tmp_path, model, records := varied_examples(), 1, 2, zero, *settings)
    trained.assert_answers_exact(records, quantization_config=nf4_config(torch.float32), device_map="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("zero", "settings"), [("zero3_ulysses", []), ("zero3_ulysses", [LORA]), ("zero2", [])])
def test_bf16_is_as_near_to_fp32_as_plain_transformers(tmp_path, zero, settings):
    model, records = tiny_model(tmp_path / "model", tie_word_embeddings=True), varied_examples()
    trained = Trained(tmp_path, model, records, 1, 2, zero, SHARED, *bf16.SETTINGS, *settings)
    bf16.assert_answers_within_twice_the_error(trained, records)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_on_gpus(tmp_path, gpu_environment, precision):
    sp = min(2, torch.cuda.device_count())
    model, records = tiny_model(tmp_path / "model", "gemma3", head_dim=64), varied_examples()
    settings = (SHARED, "memory.offload_activations=true", "memory.head_groups=2", "memory.recompute_layers=true")
    settings += bf16.SETTINGS if precision == "bf16" else ("train.precision=fp32",)
    trained = Trained(tmp_path, model, records, 1, sp, "zero3_ulysses", *settings, env=gpu_environment)
    if precision == "fp32":
        trained.assert_answers_exact(records)
    else:
        bf16.assert_answers_within_twice_the_error(trained, records)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "settings"), [("llama", []), ("gemma3_multimodal", [LORA])])
def test_reward(tmp_path, family, settings):
    """From a model without a score head. The last record's two scores lie on different ranks.

    Where padding is the EOS, as for this Llama, Transformers reads the score one token earlier.
    """
    model = tiny_model(tmp_path / "model", family, pad_token_id=2 if family == "llama" else 0)
    tiny_tokenizer(model)
    records = [
        {"prompt": words(30, 0), "chosen": words(3, 1), "rejected": [words(5, 2), words(1, 3)]},
        {"chosen": words(9, 4), "rejected": words(4, 5)},
        {"prompt": words(2, 6), "chosen": words(3, 7), "rejected": words(35, 8)},
    ]
    trained = Trained(tmp_path, model, records, 1, 2, "zero3_ulysses", "task=reward", "data.packing=false", *settings)

    def ids(text):
        return [*(int(word[1:]) for word in text.split()), 2]

    pairs = [
        (ids(record.get("prompt", "") + record["chosen"]), ids(record.get("prompt", "") + rejected))
        for record in records
        for rejected in ([record["rejected"]] if isinstance(record["rejected"], str) else record["rejected"])
    ]
    before = trained.before(reward=True)
    trained.assert_exact(before, reference.pair_loss(before, pairs))
    assert trained.record["examples"] == 4

    # The result, loaded as it is and with the adapter merged, gives the scores that `ulysft eval` does.
    final, results = trained.out / "final", tmp_path / "results.jsonl"
    data = f"data.eval={tmp_path / 'data.jsonl'}"
    ulysft(2, "eval", *trained.argv, data, f"model.name={final}", "--output", results).expect(0)
    found = [json.loads(line) for line in results.read_text().splitlines()]
    loaded = [reference.load(final, base=model if settings else None, reward=True)]
    if settings:
        export(Checkpoint.read(trained.out / "checkpoints/step-2"), tmp_path / "merged", merge=True)
        loaded.append(reference.load(tmp_path / "merged", reward=True))
    for one in loaded:
        expected = [reference.score(one, tokens).item() for pair in pairs for tokens in pair]
        assert [row[key] for row in found for key in ("chosen_score", "rejected_score")] == pytest.approx(
            expected, abs=1e-4
        )


class LogOfAnswerLoss(Sft):
    """As in DPO, a token's weight depends on the losses of its whole answer, which may lie on several ranks."""

    def denominator(self, step):
        return step.examples

    def loss(self, head, batch):
        answers = head.sum_by_example(head.gather(head.token_losses()))
        return head.share(answers.log().sum())


def with_a_new_task(argv):
    BUILT_IN_TASKS["new"] = LogOfAnswerLoss
    command(argv)


@pytest.mark.slow
@pytest.mark.parametrize(("dp", "sp", "tied"), [(1, 3, True), (2, 2, False)])
def test_a_new_task_whose_token_weights_need_a_first_pass(tmp_path, dp, sp, tied):
    model, records = tiny_model(tmp_path / "model", tie_word_embeddings=tied), varied_examples()
    trained = Trained(tmp_path, model, records, dp, sp, "zero3_ulysses", "task=new", SHARED, main=with_a_new_task)
    before = trained.before()
    answers = torch.stack([reference.token_losses(before, record)[0].sum() for record in records])
    trained.assert_exact(before, answers.log().mean())
