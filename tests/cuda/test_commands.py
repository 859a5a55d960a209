"""The real commands on the CUDA code path in bf16, on a GPU or on the stub with values, against plain Transformers."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.cuda.processes import run_python
from tests.data.support import VOCABULARY, make_tokenizer
from tests.support import bf16, reference
from tests.support.ranks import metrics, ulysft
from tests.support.tiny import example, tiny_model, tiny_tokenizer, varied_examples, write_jsonl
from tests.support.trained import LORA, SHARED, Trained
from tests.tasks.rollouts import branching_rollouts
from ulysft.checkpoint.format import Checkpoint

pytestmark = [pytest.mark.cuda, pytest.mark.timeout(1200)]

LLAMA = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
ANSWERS = varied_examples()
TEXTS = [example(length, range(1, length), length) for length in (40, 23, 9)]
_IDS = example(64, 0, 5)["input_ids"]
PAIRS = [{"prompt": _IDS[: 20 + n], "chosen": _IDS[30 : 36 + n], "rejected": [_IDS[50 + n : 54]]} for n in range(3)]
LABELED = [{"input_ids": record["input_ids"], "label": index % 3} for index, record in enumerate(ANSWERS)]
# The advantages do not cancel out, which would leave a loss near zero. The policy changes slowly and is clipped only
# far out, since rounding could put a token on either side of a bound.
ROLLOUTS = [rollout | {"advantage": 1.5 - index % 3} for index, rollout in enumerate(branching_rollouts())]
GRPO = ("task=grpo", "grpo.beta=0.1", "grpo.clip=[0.99,99]", "train.lr=1e-4")
SAVING_MEMORY = ("memory.offload_activations=true", "memory.recompute_layers=true", "memory.head_groups=2")
# At the usual learning rate, the model learns three pairs by heart, and a loss near zero magnifies rounding errors.
LOW_LR = "train.lr=2e-3"
# Each case has a model's family, changes to its shape, the records, the DeepSpeed JSON and further settings.
CASES = {
    "sft": ("llama", LLAMA, ANSWERS, "zero3_no_offload", SHARED),
    "sft, offloaded": ("llama", LLAMA, ANSWERS, "zero3_ulysses", *SAVING_MEMORY),
    "sft, LoRA": ("llama", LLAMA, ANSWERS, "zero2", LORA, "memory.keep_activations=false"),
    "heads of 12": ("llama", LLAMA | {"head_dim": 12}, ANSWERS, "zero3_no_offload"),
    "windows": ("gemma3", {"head_dim": 64}, ANSWERS, "zero3_no_offload"),
    "Mamba-2": ("granitemoehybrid", {"num_local_experts": 0}, ANSWERS, "zero3_no_offload", SHARED),
    "Gated DeltaNet": ("qwen3_5", {}, ANSWERS, "zero3_no_offload", SHARED),
    "KDA": ("kimi_linear", {"mlp_layer_types": ["dense"] * 3}, ANSWERS, "zero3_no_offload", SHARED),
    "short convolutions": ("lfm2", {}, ANSWERS, "zero3_no_offload", SHARED),
    # These select all their keys, since rounding would otherwise change the selection, and with it the gradients.
    "latent indexed attention": ("glm5", {"index_topk": 56, "first_k_dense_replace": 4}, ANSWERS, "zero2", SHARED),
    "blocks of keys": ("minimax_m3", {"index_topk_blocks": 19, "mlp_layer_types": ["dense"] * 3}, ANSWERS, "zero2"),
    "compressed attention": ("deepseek_v4", {"index_topk": 14, "num_experts_per_tok": 4}, ANSWERS, "zero2", SHARED),
    "groups of keys, and n-grams": (
        "qwen4_moe",
        {"indexer_budget": 56, "num_experts_per_tok": 4},
        ANSWERS,
        "zero3_no_offload",
        SHARED,
    ),
    "shared keys": ("gemma4_e2b", {}, ANSWERS, "zero3_no_offload", SHARED),
    "pretrain": ("llama", LLAMA, TEXTS, "zero2", "task=pretrain", "data.seq_len=128"),
    "reward": ("llama", LLAMA | {"pad_token_id": 0}, PAIRS, "zero3_ulysses", "task=reward", LOW_LR),
    "classify": ("llama", LLAMA | {"pad_token_id": 0}, LABELED, "zero3_no_offload", "task=classify", "train.lr=5e-4"),
    "dpo": ("llama", LLAMA, PAIRS, "zero3_no_offload", "task=dpo", LOW_LR),
    "grpo": ("llama", LLAMA, ROLLOUTS, "zero3_no_offload", *GRPO),
    "distill": ("llama", LLAMA, ANSWERS, "zero3_ulysses", "task=distill", "distill.teacher={teacher}"),
}
RESUMED = ("sft", "sft, offloaded", "sft, LoRA")
LAST_CHECKPOINT = f"checkpoints/step-{bf16.LAST_STEP}"


def run_commands(environment, *commands):
    """Run them all in one new process, which saves the imports of the others, and return its log."""
    argvs = json.dumps([[str(argument) for argument in command] for command in commands])
    program = "import json, sys; from tests.support.trained import commands; commands(json.loads(sys.argv[1]))"
    return run_python(environment, "-c", program, argvs, timeout=1000).stderr


@pytest.fixture(scope="module")
def runs(tmp_path_factory, cuda_environment):
    trained = {}
    for name, (family, shape, records, zero, *settings) in CASES.items():
        folder = tmp_path_factory.mktemp("run")
        model = tiny_model(folder / "model", family, **shape)
        if name == "distill":
            settings = [setting.format(teacher=tiny_model(folder / "teacher", "qwen3")) for setting in settings]
        settings = ["memory.tile=48", "memory.keep_activations=auto", *bf16.SETTINGS, *settings]
        trained[name] = Trained(folder, model, records, 1, 1, zero, *settings, main=None)
    log = run_commands(cuda_environment, *(["train", *run.argv] for run in trained.values()))
    assert log.count("sequence parallel, on 1 GPU") == log.count("in bf16 precision") == len(CASES), log
    return trained


def plain_loss(name, run, dtype):
    """Return plain Transformers' model, with the weights from before the step that was last read, and its loss."""
    model, records = bf16.with_rounded_weights(run.before(reward=name in ("reward", "classify")), dtype), CASES[name][2]
    if name == "classify":
        logits = torch.cat([model(input_ids=torch.tensor([record["input_ids"]])).logits for record in records])
        labels = torch.tensor([record["label"] for record in records])
        return model, torch.nn.functional.cross_entropy(logits.float(), labels)
    if name == "reward":
        sides = [[example["input_ids"] for example in pair] for pair in reference.answers_of(records)]
        return model, reference.pair_loss(model, sides)
    if name == "dpo":
        reference_model = bf16.with_rounded_weights(reference.load(run.model), dtype)
        return model, reference.dpo(model, reference_model, records)[0]
    if name == "grpo":
        reference_model = bf16.with_rounded_weights(reference.load(run.model), dtype)
        return model, reference.grpo(model, reference_model, records, clip=(0.99, 99), beta=0.1)[0]
    if name == "distill":
        teacher = bf16.with_rounded_weights(reference.load(Path(run.model).with_name("teacher")), dtype)
        return model, reference.distillation(model, teacher, records)
    return model, reference.answer_loss(model, records)


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_as_near_to_float32_as_those_of_plain_bf16(runs, name):
    bf16.assert_within_twice_the_error_of_transformers(runs[name], partial(plain_loss, name, runs[name]))


def test_online_training_samples_on_the_gpu_with_the_trainers_log_probabilities(tmp_path, cuda_environment):
    model = tiny_model(tmp_path / "model", **LLAMA)
    (tmp_path / "rewards.py").write_text("def reward(completion_ids):\n    return [sum(ids) for ids in completion_ids]")
    settings = ["task=grpo", f"grpo.reward={tmp_path}/rewards.py:reward", "grpo.num_generations=3", "grpo.beta=0.1"]
    settings += ["sampling.max_new_tokens=4", "sampling.top_p=0.9", "train.global_batch_size=2", LORA]
    run = Trained(tmp_path, model, ANSWERS[:2], 1, 1, "zero3_ulysses", *settings, main=None)
    assert "on 1 GPU" in run_commands(cuda_environment, ["train", *run.argv])
    first, second = metrics(run.out)
    assert first["kl"] < 1e-3 < second["kl"] and max(first["logprob_gap"], second["logprob_gap"]) < 0.05


def test_a_needle_grid_has_the_same_answers_as_on_the_cpu(tmp_path, cuda_environment):
    shape = LLAMA | {"vocab_size": VOCABULARY, "max_position_embeddings": 1024, "initializer_range": 0.5}
    model = tiny_model(tmp_path / "model", **shape)
    make_tokenizer("bytes").save_pretrained(model)
    argv = ["needle", "--lengths=900", "--depths=3", "--repeats=2", f"model.name={model}", "train.precision=fp32"]
    run_commands(cuda_environment, [*argv, f"--output={tmp_path / 'cuda'}"])
    ulysft(1, *argv, f"--output={tmp_path / 'cpu'}").expect(0)
    on_cuda, on_cpu = (json.loads((tmp_path / name).read_text())["answers"] for name in ("cuda", "cpu"))
    assert on_cuda == on_cpu and len({answer["predicted"] for answer in on_cpu}) > 1


@pytest.fixture(scope="module")
def afterwards(runs, tmp_path_factory, cuda_environment):
    """Repeat the last step of a run of each JSON by resuming, then export a checkpoint and use the export."""
    folder, commands = tmp_path_factory.mktemp("afterwards"), []
    for name in RESUMED:
        copy = shutil.copytree(runs[name].out, folder / name, ignore=shutil.ignore_patterns("final"))
        shutil.rmtree(copy / LAST_CHECKPOINT)
        commands.append(["train", *runs[name].argv, f"output_dir={copy}"])
    commands.append(["export", runs["sft"].out / LAST_CHECKPOINT, folder / "exported"])
    tiny_tokenizer(folder / "tokenizer")
    given = [f"model.name={folder}/exported", f"model.tokenizer={folder}/tokenizer", f"data.cache_dir={folder}/cache"]
    given += [f"data.eval={write_jsonl(folder / 'prompts.jsonl', ANSWERS[:3])}", f"output_dir={folder}/generated"]
    commands.append(["generate", *given, "--max-new-tokens=4", "--chunk=16", "--output", folder / "answers.jsonl"])
    commands.append(["score", *given, "--output", folder / "scores.jsonl"])
    commands.append(["eval", *given, "--output", folder / "results.jsonl"])
    return folder, run_commands(cuda_environment, *commands)


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_repeats_the_step(runs, afterwards, name):
    folder, log = afterwards
    assert log.count("Resuming") == len(RESUMED), log
    resumed = folder / name
    runs[name].read(bf16.LAST_STEP)
    # A GPU's attention adds its gradients in no fixed order, so only the loss is equal to the last bit.
    assert metrics(resumed)[bf16.LAST_STEP - 1]["loss"] == runs[name].record["loss"]
    last = Checkpoint.read(resumed / LAST_CHECKPOINT)
    reference.assert_same_gradients(
        {key: last.tensor(key, "exp_avg") for key in last.shapes}, runs[name].gradients, 2e-2
    )


def test_an_export_holds_the_master_weights_in_bf16(runs, afterwards):
    last = Checkpoint.read(runs["sft"].out / LAST_CHECKPOINT)
    expected = {name: last.tensor(name).bfloat16() for name in last.shapes}
    for folder in (afterwards[0] / "exported", runs["sft"].out / "final"):
        torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, rtol=0, atol=0)


def test_scores_and_evaluations_are_those_of_plain_transformers(afterwards):
    folder = afterwards[0]
    model = reference.load(folder / "exported")
    scores, results = ((folder / name).read_text().splitlines() for name in ("scores.jsonl", "results.jsonl"))
    for record, score, result in zip(ANSWERS[:3], scores, results, strict=True):
        losses, _ = reference.token_losses(model, record)
        assert json.loads(score)["log_prob"] == pytest.approx(-losses.sum().item(), rel=2e-2, abs=2e-2)
        assert json.loads(result)["loss"] == pytest.approx(losses.mean().item(), rel=2e-2, abs=2e-2)


def test_each_generated_token_is_plain_transformers_first_choice(afterwards):
    """In bf16, two logits that are nearly equal may change places."""
    folder = afterwards[0]
    model = reference.load(folder / "exported")
    results = [json.loads(line) for line in (folder / "answers.jsonl").read_text().splitlines()]
    assert sum(len(result["generated"].split()) for result in results) > len(results)
    for record, result in zip(ANSWERS[:3], results, strict=True):
        prompt = record["input_ids"][: record["labels"].count(-100)]
        written = [int(word.removeprefix("w")) for word in result["generated"].split()]
        logits = model(input_ids=torch.tensor([prompt + written])).logits[0, len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits[range(len(written)), written] < 0.05).all()
