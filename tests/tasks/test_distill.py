"""Distillation against a plain implementation, and the teacher's pass: killed, resumed, damaged and planned."""

import json
import os
import shutil
import signal
import weakref

import pytest

from tests.data.support import ulysft
from tests.support import reference
from tests.support.ranks import Job, command, metrics
from tests.support.runs import flip
from tests.support.tiny import VOCAB, tiny_model, tiny_tokenizer, varied_examples
from tests.support.trained import LORA, Trained, commands, train_together
from tests.support.trees import each_turn_once
from tests.tasks.rollouts import branching_rollouts
from ulysft import UserError, load_config
from ulysft.model.hf.frozen_model import reference_model
from ulysft.tasks.reference.teacher import TeacherStates
from ulysft.training import run as run_module

TRACES = [{key: record[key] for key in ("input_ids", "labels")} for record in branching_rollouts()]
TREE = "data.share_context=tree"
# The student, the teacher, the ranks as (dp, sp), and further settings. Gemma 3 caps its logits, Granite scales them,
# and the teacher "padded" has a larger vocabulary than the tokenizer.
CASES = {
    "forward": ("llama", "qwen3_5", (1, 2), []),
    "reverse-lora": ("llama", "gemma3", (1, 2), [LORA, "distill.loss=reverse_kl", "distill.temperature=2", TREE]),
    "forward-lora": ("granite", "padded", (2, 1), [LORA, "distill.temperature=0.5", "data.seq_len=40", TREE]),
    "reverse": ("gemma3", "granite", (1, 3), ["distill.loss=reverse_kl", "distill.temperature=1.5", TREE]),
    "larger-student": ("padded", "mixtral", (1, 3), [LORA]),
    "turns-once": ("llama", "granite", (1, 3), [TREE, "data.repeated_turns=once", "data.seq_len=36"]),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    models = {
        family: tiny_model(folder / family, family) for family in ("llama", "qwen3_5", "gemma3", "granite", "mixtral")
    }
    models["padded"] = tiny_model(folder / "padded", "qwen3", vocab_size=VOCAB + 7)
    for model in models.values():
        tiny_tokenizer(model)
    return models


def records_of(case):
    return TRACES if TREE in CASES[case][3] else varied_examples()


def run_of(case, folder, models, *more_settings):
    student, teacher, (dp, sp), settings = CASES[case]
    settings = ["task=distill", f"distill.teacher={models[teacher]}", *settings, *more_settings]
    return Trained(folder, models[student], records_of(case), dp, sp, "zero3_ulysses", *settings, main=None)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, models):
    runs = {case: run_of(case, tmp_path_factory.mktemp(case), models) for case in CASES}
    for ranks in (2, 3):
        train_together(ranks, [runs[case] for case, (_, _, (dp, sp), _) in CASES.items() if dp * sp == ranks])
    return runs


def expected_loss(case, model, models):
    settings = load_config(None, ["task=distill", "distill.teacher=any", *CASES[case][3]]).distill
    records = each_turn_once(TRACES) if case == "turns-once" else records_of(case)
    teacher = reference.load(models[CASES[case][1]])
    return reference.distillation(model, teacher, records, settings.loss == "reverse_kl", settings.temperature)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_gradients_equal_those_of_a_plain_implementation(runs, models, case):
    run = runs[case]
    run.read()
    model = run.before()
    run.assert_exact(model, expected_loss(case, model, models))


def killed_in_the_pass(argv, after):
    add, calls = TeacherStates.add, []

    def dying(self, *arguments, **options):
        if len(calls) == after:
            os.kill(os.getpid(), signal.SIGKILL)
        calls.append(add(self, *arguments, **options))

    TeacherStates.add = dying
    command(argv)


def with_one_model_at_a_time(argv):
    load_model, weights = run_module.load_model, []

    def loading(config, *arguments, **options):
        assert not any(weight() is not None for weight in weights)
        print(config.model.name)
        model = load_model(config, *arguments, **options)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    run_module.load_model = loading
    command(argv)


@pytest.mark.slow
def test_a_killed_pass_resumes_on_other_ranks_and_a_resumed_run_does_not_load_the_teacher(models, tmp_path):
    settings = [
        "data.packing=false",
        "train.sequence_parallel=node",
        "train.lr_schedule=constant",
        "train.warmup_steps=0",
    ]
    run = run_of("forward", tmp_path, models, *settings)
    argv = ["train", *run.argv]
    Job(2, killed_in_the_pass, argv, 4).wait().expect(-signal.SIGKILL)
    entries = run.out / "teacher-states.bin"
    entries.write_bytes(entries.read_bytes()[:-5])
    ended = Job(3, with_one_model_at_a_time, [*argv, "train.max_steps=1"]).wait().expect(0)
    assert "Reusing" in ended.stderr and ended.stdout.count(str(models["qwen3_5"])) == 3
    size = sum(path.stat().st_size for path in (run.out / "teacher-states").glob("rank-*"))
    targets = sum(label != -100 for record in varied_examples() for label in record["labels"][1:])
    assert size < 1.5 * targets * 32 * 4  # Only what the kill had cut off was stored twice.

    shutil.rmtree(run.out / "final")
    ended = Job(2, with_one_model_at_a_time, [*argv, "train.max_steps=1"]).wait().expect(0)
    assert str(models["qwen3_5"]) not in ended.stdout
    Job(2, command, argv).wait().expect(0)
    run.read()
    model = run.before()
    run.assert_exact(model, expected_loss("forward", model, models))


@pytest.mark.slow
def test_damaged_states_are_refused_and_deleted_ones_are_computed_again(runs, models, tmp_path):
    whole = runs["forward"]
    argvs = []
    for name in ("rank-00001.bin", "head.safetensors", None):
        out = shutil.copytree(whole.out, tmp_path / str(name), ignore=shutil.ignore_patterns("final", "step-2"))
        if name:
            flip(out / "teacher-states" / name)
        else:
            shutil.rmtree(out / "teacher-states")
        argvs.append(["train", *whole.argv, f"output_dir={out}"])
    argvs.append([*argvs[-1], f"distill.teacher={models['gemma3']}"])
    said = Job(2, commands, argvs, [2, 2, 0, 2]).wait().expect(0).stderr
    assert said.count("has changed since it was written") == 2 and "distill.teacher changed" in said
    assert metrics(tmp_path / "None")[-1]["loss"] == metrics(whole.out)[-1]["loss"]


@pytest.mark.slow
def test_eval_measures_the_divergence_and_a_stream_trains_for_several_epochs(runs, models, tmp_path):
    run = runs["forward"]
    data = f"data.eval={run.out.parent / 'data.jsonl'}"
    evaluation = [
        "eval",
        *run.argv,
        data,
        f"model.name={run.out / 'final'}",
        f"output_dir={tmp_path / 'eval'}",
        "--json",
    ]
    streamed = run_of("reverse-lora", tmp_path, models, "data.streaming=true", "data.seq_len=128", "train.epochs=2")
    streamed.argv.append("train.global_batch_size=2")
    ended = Job(2, commands, [evaluation, ["train", *streamed.argv]]).wait().expect(0)
    expected = expected_loss("forward", reference.load(run.out / "final"), models).item()
    assert json.loads(ended.stdout)["loss"] == pytest.approx(expected, rel=1e-5)
    assert [path.name for path in (tmp_path / "eval").iterdir()] == ["eval"]
    assert len(metrics(streamed.out)) == 2


def test_the_plan_counts_the_teachers_head_time_and_disk(models, tmp_path):
    run = run_of("forward", tmp_path, models)
    large = tiny_model(tmp_path / "large", "llama", num_hidden_layers=12, hidden_size=72)
    small_plan, large_plan = (
        json.loads(ulysft("plan", *run.argv, f"distill.teacher={teacher}", "--gpus-per-node=2", "--json").out)
        for teacher in (models["llama"], large)
    )
    targets = sum(label != -100 for record in varied_examples() for label in record["labels"][1:])
    assert large_plan["task_disk_bytes"] == {"the teacher's hidden states": (targets + VOCAB) * 72 * 2}
    assert large_plan["disk_bytes"] - small_plan["disk_bytes"] == (targets + VOCAB) * (72 - 36) * 2
    assert large_plan["device"]["teacher"] == 2 * small_plan["device"]["teacher"] > 2 * VOCAB * 36 * 2
    assert large_plan["reference_seconds"] > 3 * small_plan["reference_seconds"]
    assert large_plan["total_seconds"] == pytest.approx(
        2 * large_plan["step_seconds"] + large_plan["reference_seconds"]
    )


def test_the_teacher_gets_none_of_the_students_changes(models):
    settings = ["model.load_in_4bit=true", "lora.r=4", "model.rope={rope_type: linear, factor: 4}"]
    settings += ["task=distill", f"distill.teacher={models['llama']}", "model.config={rms_norm_eps: 0.5}"]
    teacher = reference_model(load_config(None, settings))
    assert not teacher.config.model.load_in_4bit and teacher.pretrained.config.rms_norm_eps != 0.5
    assert teacher.pretrained.config.rope_parameters["rope_type"] == "default"
    extended = reference_model(load_config(None, [*settings, "distill.teacher_rope={rope_type: linear, factor: 2}"]))
    assert extended.pretrained.config.rope_parameters["factor"] == 2


def test_a_missing_teacher_or_one_with_other_tokens_is_refused(models, tmp_path):
    with pytest.raises(UserError, match=r"distill\.teacher is not set"):
        load_config(None, ["task=distill"])
    other = tiny_model(tmp_path / "other", vocab_size=VOCAB - 10)
    refused = ulysft("plan", *run_of("forward", tmp_path, models).argv, f"distill.teacher={other}", "--gpus-per-node=2")
    assert refused.status == 2 and "has a different vocabulary" in refused.err
