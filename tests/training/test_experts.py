"""Packed experts, the load-balancing loss and float32 routers, through the real command on 2 and 3 ranks."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import reference
from tests.support.quantized import as_fp8, as_int4, as_mxfp4, with_experts_rounded_to_nf4
from tests.support.ranks import Job, metrics
from tests.support.tiny import example, tiny_model, varied_examples
from tests.support.trained import LORA, SHARED, Trained, commands, train_together
from tests.support.trees import random_tree
from ulysft.checkpoint.format import Checkpoint
from ulysft.export.exporter import export
from ulysft.model.hf.quantization import nf4_config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

EXPERTS = "lora.target_modules=[all-linear,experts]"
SHARED_TREE = "data.share_context=tree"
FOUR_BIT = "model.load_in_4bit=true"
SLICES = "memory.experts_per_slice=3"  # It divides no model's number of experts but 6.
# Only the last rank has labels, so the others send no token to any slice of the last layer.
ONE_ANSWER = [example(40, 5, 0)]
TREE = [*random_tree(random.Random(26), records=10), example(31, [1, 20, 30], 1), example(2, 1, 2)]
FORMATS = {
    "FP8": lambda folder: as_fp8(folder, "deepseek_v3", [16, 12]),
    "MXFP4": as_mxfp4,
    "INT4": as_int4,
    "NF4": lambda folder: with_experts_rounded_to_nf4(folder, "qwen3_moe"),
    "unquantized": lambda folder: (tiny_model(folder / "model", "gemma4_moe"),) * 2,
}


@pytest.fixture(scope="module")
def packed_runs(tmp_path_factory):
    """For each format, a run on 2 ranks that keeps its activations, and one on 3 that recomputes its layers."""
    runs = {2: {}, 3: {}}
    for name, make in FORMATS.items():
        stored, expanded = make(tmp_path_factory.mktemp(name))
        common = (LORA, EXPERTS, SLICES, *([FOUR_BIT] if name == "NF4" else []))
        for ranks, records, zero, settings in (
            (2, TREE, "zero3_no_offload", (SHARED_TREE, "memory.keep_activations=true")),
            (3, ONE_ANSWER, "zero3_ulysses", ("memory.recompute_layers=true", "train.global_batch_size=1")),
        ):
            run = Trained(
                tmp_path_factory.mktemp("run"), stored, records, 1, ranks, zero, *common, *settings, main=None
            )
            run.model, run.stored_model, run.records = expanded, stored, records
            runs[ranks][name] = run
    logs = {ranks: train_together(ranks, list(by_name.values())).stderr for ranks, by_name in runs.items()}
    return runs, logs


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_packed_experts_give_the_lora_gradients_of_transformers_on_the_expanded_weights(packed_runs, name, ranks):
    runs, logs = packed_runs
    run = runs[ranks][name]
    run.read()
    assert any("experts" in name for name in run.gradients)
    options = {"quantization_config": nf4_config(torch.float32), "device_map": "cpu"} if name == "NF4" else {}
    run.assert_answers_exact(run.records, **options)
    assert f"run in slices of 3, frozen and held {'' if name == 'unquantized' else 'in '}{name}" in logs[ranks]
    assert "the routed experts" in logs[ranks]


def test_the_adapter_and_its_merge_evaluate_to_the_loss_of_transformers(packed_runs, tmp_path):
    runs = packed_runs[0][2]
    evaluations = []
    for name, run in runs.items():
        export(Checkpoint.read(run.out / "checkpoints/step-2"), tmp_path / name, merge=True)
        data = [f"data.eval={run.out.parent / 'data.jsonl'}", f"data.cache_dir={tmp_path / 'cache'}"]
        for kind, model in (("adapter", run.out / "final"), ("merge", tmp_path / name)):
            evaluations.append(["eval", f"model.name={model}", *data, "--output", f"{tmp_path / name}-{kind}.jsonl"])
    Job(2, commands, evaluations).wait(300).expect(0)

    for name, run in runs.items():
        # An adapter from QLoRA is evaluated on, and merged into, the original weights and not the rounded ones.
        adapted = reference.load(run.out / "final", base=run.stored_model if name == "NF4" else run.model)
        expected = [reference.answer_loss(adapted, [record]).item() for record in TREE]
        merged = reference.load(tmp_path / name)
        assert [reference.answer_loss(merged, [record]).item() for record in TREE] == pytest.approx(expected, rel=1e-4)
        for kind in ("adapter", "merge"):
            lines = Path(f"{tmp_path / name}-{kind}.jsonl").read_text().splitlines()
            assert sorted(json.loads(line)["loss"] for line in lines) == pytest.approx(sorted(expected), rel=1e-4)


WEIGHT = 0.5
BALANCED = f"train.router_aux_loss={WEIGHT}"
FROM_CONFIG = {"output_router_logits": True, "router_aux_loss_coef": WEIGHT}
# Each case has the family, changes to its config, the records, the data-parallel size, the JSON, and settings.
BALANCE_CASES = {
    "a tree": (
        "qwen3_moe",
        {},
        TREE,
        1,
        "zero3_ulysses",
        (BALANCED, SLICES, SHARED_TREE, "memory.recompute_layers=true"),
    ),
    "from the config": (
        "mixtral",
        FROM_CONFIG,
        varied_examples(),
        3,
        "zero2",
        ("data.packing=false", "train.global_batch_size=9"),
    ),
    "LoRA, kept activations": (
        "gpt_oss",
        {},
        varied_examples(),
        1,
        "zero3_no_offload",
        (BALANCED, SHARED, LORA, EXPERTS, "memory.keep_activations=true"),
    ),
}


@pytest.fixture(scope="module")
def balanced_runs(tmp_path_factory):
    runs = {}
    for case, (family, changes, records, dp, zero, settings) in BALANCE_CASES.items():
        folder = tmp_path_factory.mktemp("balanced")
        model = tiny_model(folder / "model", family, **changes)
        runs[case] = Trained(folder, model, records, dp, 3 // dp, zero, *settings, main=None)
    train_together(3, list(runs.values()))
    return runs


@pytest.mark.parametrize("case", BALANCE_CASES)
def test_the_balance_loss_has_the_gradients_of_transformers_on_each_example_alone(balanced_runs, case):
    run, records = balanced_runs[case], BALANCE_CASES[case][2]
    run.read()
    model = run.before()
    loss, balance_loss = reference.loss_with_balance_loss(model, records, WEIGHT)
    reference.assert_same_gradients(run.gradients, reference.gradients(model, loss))
    assert run.record["router_aux_loss"] == pytest.approx(balance_loss.item(), rel=1e-5)
    assert run.record["loss"] + WEIGHT * run.record["router_aux_loss"] == pytest.approx(loss.item(), rel=1e-5)


def with_a_bias_that_bf16_would_flatten(folder, family):
    """The routers' biases lie between 256 and 257, so they all round to one value in bf16."""
    file = Path(tiny_model(folder, family), "model.safetensors")
    tensors = load_file(file)
    for key, tensor in tensors.items():
        if key.endswith(("correction_bias", "expert_bias")):
            tensor.fill_(256).view(-1)[-2:] = 256.99
        elif key.endswith(("gate.weight", "router.weight")):
            tensor.mul_(0.1)
    save_file(tensors, file, {"format": "pt"})
    return folder


def train_and_check_routers(argvs):
    """Whenever a router of a bf16 run is called, it must compute with the optimizer's float32 weights."""
    from ulysft import Callback, Trainer, load_config

    class CheckRouters(Callback):
        def on_train_begin(self, trainer):
            self.seen, self.chosen = {}, set()
            for name, module in trainer.model.named_modules():
                if name.endswith("mlp.gate") and "weight" in module._parameters:
                    module.forward = self.recording(f"{name}.weight", module)
                if name.endswith("mlp.experts"):
                    module.register_forward_pre_hook(lambda _, args: self.chosen.update(args[1].flatten().tolist()))
            self.masters = None

        def recording(self, name, module):
            def forward(x, router_forward=module.forward):
                outputs = router_forward(x)
                self.seen[name] = (x.detach().flatten(0, -2), outputs[0].detach())
                return outputs

            return forward

        def on_step_end(self, trainer, record):
            if self.masters and "ernie" in trainer.config.model.name:
                for name, (x, logits) in self.seen.items():
                    torch.testing.assert_close(logits, x.float() @ self.masters[name].T, rtol=1e-5, atol=1e-6)
            self.masters = {name: trainer.gather_parameter(name) for name in sorted(self.seen)}
            assert self.chosen == {4, 5}

    for argv in argvs:
        Trainer(load_config(None, argv), [CheckRouters()]).train()


def test_routers_and_their_biases_compute_in_float32_in_a_bf16_run(tmp_path):
    cases = [
        ("ernie4_5_moe", "zero3_ulysses", ()),
        ("ernie4_5_moe", "zero2", ()),
        ("afmoe", "zero3_no_offload", (LORA,)),
        ("laguna", "zero3_no_offload", ()),
    ]
    runs = []
    for index, (family, zero, settings) in enumerate(cases):
        model = with_a_bias_that_bf16_would_flatten(tmp_path / f"{index}" / family, family)
        settings = ("train.precision=bf16", "train.max_steps=3", "train.global_batch_size=1", *settings)
        runs.append(Trained(model.parent, model, [example(24, 23, 0)], 1, 2, zero, *settings, main=None))
    Job(2, train_and_check_routers, [run.argv for run in runs]).wait(300).expect(0)

    for run in runs:
        assert metrics(run.out)[-1]["loss"] < metrics(run.out)[0]["loss"]
        if not run.lora:
            base, final = (load_file(Path(folder, "model.safetensors")) for folder in (run.model, run.out / "final"))
            biases = [key for key in base if key.endswith("correction_bias")]
            assert biases and all(torch.equal(final[key], base[key]) for key in biases)


def test_a_new_model_gets_the_balance_loss_and_a_saved_router_evaluates_as_it_trained(tmp_path):
    """Both are in bf16, where the routers are in float32. The second run also reads FP8 in that precision."""
    (tmp_path / "new").mkdir()
    new_model = tiny_model(tmp_path / "ernie", "ernie4_5_moe")
    common = ("train.precision=bf16", "train.global_batch_size=2")
    texts = [example(24, 23, seed) for seed in range(2)]
    new = Trained(tmp_path / "new", new_model, texts, 1, 2, "zero3_ulysses", *common, "model.init=random", main=None)
    stored, _ = as_fp8(tmp_path, "deepseek_v3", [16, 12])
    data = f"data.eval={tmp_path / 'data.jsonl'}"
    settings = (*common, LORA, "lora.modules_to_save=[gate]", data)
    saved = Trained(tmp_path, stored, texts, 1, 2, "zero3_no_offload", *settings, main=None)
    results = tmp_path / "results.jsonl"
    evaluation = ["eval", *saved.argv, f"model.name={saved.out / 'final'}", "--output", str(results)]
    Job(2, commands, [["train", *new.argv], ["train", *saved.argv], evaluation]).wait(200).expect(0)

    assert metrics(new.out)[0]["router_aux_loss"] == pytest.approx(2, rel=0.05)  # New routers are about even.
    exported = load_file(new.out / "final/model.safetensors")
    assert {tensor.dtype for key, tensor in exported.items() if "mlp.gate." in key} == {torch.float32}
    losses = [json.loads(line)["loss"] for line in results.read_text().splitlines()]
    assert sum(losses) / 2 == pytest.approx(metrics(saved.out, "eval_loss")[-1]["eval_loss"], rel=1e-6)


def test_a_resumed_run_keeps_its_choices_for_the_experts_and_ends_as_if_uninterrupted(tmp_path):
    model = tiny_model(tmp_path / "model", "qwen3_moe")
    choices = ("model.quantize_experts=false", BALANCED)
    settings = (LORA, EXPERTS, FOUR_BIT, "train.lr_schedule=constant")
    run = Trained(tmp_path, model, TREE, 1, 2, "zero3_no_offload", *settings, main=None)
    whole = [*run.argv, *choices, f"output_dir={tmp_path / 'whole'}"]
    first_step = [*run.argv, *choices, "train.max_steps=1"]
    changed = [*run.argv, "model.quantize_experts=true", "train.router_aux_loss=0"]
    argvs = [["train", *argv] for argv in (whole, first_step, changed, run.argv)]
    log = Job(2, commands, argvs, [0, 0, 2, 0]).wait(200).expect(0).stderr
    assert "model.quantize_experts was false, and is now true" in log
    assert "train.router_aux_loss was 0.5, and is now 0.0" in log
    resumed, uninterrupted = (
        load_file(folder / "final/adapter_model.safetensors") for folder in (run.out, tmp_path / "whole")
    )
    torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


def test_a_routers_fixed_bias_is_never_trained_so_a_run_can_resume_in_another_precision(tmp_path):
    runs, argvs = [], []
    for init in ("pretrained", "random"):
        model = tiny_model(tmp_path / init / "model", "afmoe")
        settings = (f"model.init={init}", "train.lr_schedule=constant", "train.warmup_steps=0")
        run = Trained(tmp_path / init, model, ONE_ANSWER, 1, 2, "zero3_no_offload", *settings, main=None)
        argvs += [["train", *run.argv, "train.precision=bf16", "train.max_steps=1"], ["train", *run.argv]]
        runs.append(run)
    assert Job(2, commands, argvs).wait(200).expect(0).stderr.count("Resuming from") == 2

    for run in runs:
        assert not any("expert_bias" in name for name in Checkpoint.read(run.out / "checkpoints/step-2").shapes)
        assert "model.layers.0.mlp.expert_bias" in load_file(run.out / "final/model.safetensors")


def test_adapters_in_4_bits_and_on_laguna_evaluate_as_they_trained(tmp_path):
    """PEFT would skip the adapters of Laguna's shared experts, if they had the names of their modules."""
    runs, argvs = [], []
    for family, settings in {"qwen3_moe": (FOUR_BIT,), "laguna": ()}.items():
        model, data = tiny_model(tmp_path / family / "model", family), f"data.eval={tmp_path / family / 'data.jsonl'}"
        run = Trained(tmp_path / family, model, ONE_ANSWER, 1, 1, "zero2", LORA, EXPERTS, data, *settings, main=None)
        evaluation = [f"model.name={run.out / 'final'}", data, f"data.cache_dir={tmp_path}", *settings]
        argvs += [["train", *run.argv], ["eval", *evaluation, "--output", str(tmp_path / f"{family}.jsonl")]]
        runs.append(run)
    untrainable = ["train", *runs[0].argv, "lora.r=0", f"output_dir={tmp_path / 'refused'}"]
    log = Job(1, commands, [*argvs, untrainable], [0, 0, 0, 0, 2]).wait(200).expect(0).stderr
    assert "Training with model.load_in_4bit=true needs LoRA" in log

    for run in runs:
        trained_loss = metrics(run.out, "eval_loss")[-1]["eval_loss"]
        assert json.loads(run.out.parent.with_suffix(".jsonl").read_text())["loss"] == pytest.approx(trained_loss)
    with_plain_peft = reference.load(run.out / "final", base=run.model)
    assert reference.answer_loss(with_plain_peft, ONE_ANSWER).item() == pytest.approx(trained_loss, rel=1e-5)


def test_online_training_logs_the_balance_loss_of_the_groups_that_it_computes(tmp_path):
    """The first prompt's rollouts all get the same reward, so they are never computed."""
    (tmp_path / "rewards.py").write_text(
        "def reward(factor, completion_ids):\n"
        "    return [scale * sum(ids) for scale, ids in zip(factor, completion_ids)]"
    )
    settings = ["task=grpo", f"grpo.reward={tmp_path}/rewards.py:reward", "grpo.num_generations=3", BALANCED, LORA]
    settings += ["sampling.max_new_tokens=4", "train.global_batch_size=2"]
    prompts = [example(30, 1, factor) | {"factor": factor} for factor in (0, 1)]
    run = Trained(
        tmp_path, tiny_model(tmp_path / "model", "qwen3_moe", eos_token_id=2), prompts, 1, 1, "zero2", *settings
    )
    assert run.record["uniform_fraction"] == 0.5 and 2 <= run.record["router_aux_loss"] < 3
