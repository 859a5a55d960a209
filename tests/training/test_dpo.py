"""A DPO run from start to end: against TRL, killed in the reference's pass, resumed, and with other references."""

import json
import os
import shutil
import signal
import weakref
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file

from tests.data.support import ulysft
from tests.support import reference
from tests.support.ranks import Job, command, metrics, signal_in_step
from tests.support.tiny import VOCAB, small_buckets, tiny_model, tiny_tokenizer, words, write_jsonl
from tests.support.trained import commands
from ulysft import load_config
from ulysft.distributed.stop_requests import EXIT_STOPPED
from ulysft.model.lora.adapters import add_lora
from ulysft.planning.footprint import Hardware
from ulysft.planning.preflight import Inputs, preflight
from ulysft.runtime import checksummed_json
from ulysft.tasks.reference.log_probs import LogProbs
from ulysft.training import run as run_module
from ulysft.training.run import Run
from ulysft.training.trainer import train_steps

pytestmark = pytest.mark.slow

PAIRS = [
    {"prompt": words(9 + 4 * n, n), "chosen": words(2 + n, 10 + n), "rejected": words(9 - n, 20 + n)} for n in range(6)
]
AS_IDS = [
    {key: [int(word[1:]) for word in text.split()] + [2] * (key != "prompt") for key, text in pair.items()}
    for pair in PAIRS
]
AS_IDS = [pair | {"rejected": [pair["rejected"]]} for pair in AS_IDS]
STEPS, LR = 3, 1e-3
NAME, ENTRY = LogProbs.name, LogProbs.entry_dtype


class Setup:
    def __init__(self, folder):
        self.folder, self.model = folder, tiny_model(folder / "model")
        tiny_tokenizer(self.model)
        self.data = write_jsonl(folder / "pairs.jsonl", PAIRS)

    def argv(self, name, *settings, rows=2):
        return [
            *["task=dpo", f"model.name={self.model}", f"data.train={self.data}", f"data.cache_dir={self.folder}/cache"],
            *[f"output_dir={self.folder / name}", f"ds_config={small_buckets(self.folder, 'zero3_ulysses')}"],
            *["data.packing=false", "data.shuffle=false", "train.sequence_parallel=node", f"train.lr={LR}"],
            *[f"train.global_batch_size={rows}", f"train.max_steps={STEPS}", "train.lr_schedule=constant"],
            *["train.warmup_ratio=0", "train.save_every=1", "train.keep_checkpoints=9", *settings],
        ]


AGAINST_TRL = {
    "sigmoid": ([], {}),
    "lora-ipo": (
        ["lora.r=4", "dpo.loss=ipo", "dpo.beta=0.5", "dpo.sft_weight=0.3"],
        {"loss_type": ["ipo", "sft"], "loss_weights": [1.0, 0.3], "beta": 0.5},
    ),
}


def with_one_model_at_a_time(argvs):
    load_model, weights = run_module.load_model, []

    def loading(*args, **options):
        assert not any(weight() is not None for weight in weights)
        model = load_model(*args, **options)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    run_module.load_model = loading
    for argv in argvs:
        weights.clear()
        commands([argv])


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """In one launch: two runs, one that has the adapter of the second as its reference, and `eval` of the first."""
    setup = Setup(tmp_path_factory.mktemp("dpo"))
    folder, held_out = setup.folder, f"data.eval={setup.data}"
    argvs = [["train", *setup.argv(name, *settings, held_out)] for name, (settings, _) in AGAINST_TRL.items()]
    argvs.append(["train", *setup.argv("other", f"dpo.reference={folder}/lora-ipo/final", "train.max_steps=1", rows=6)])
    argvs.append(["eval", *setup.argv("sigmoid", held_out, f"model.name={folder}/sigmoid/final"), "--json"])
    setup.ended = Job(2, with_one_model_at_a_time, argvs).wait(240).expect(0)
    return setup


@pytest.mark.parametrize("name", AGAINST_TRL)
def test_losses_and_figures_are_trls(done, tmp_path, name):
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer

    settings, options = AGAINST_TRL[name]
    model, config = reference.load(done.model), load_config(None, done.argv(name, *settings))
    torch.manual_seed(config.train.seed)
    arguments = trl.DPOConfig(
        tmp_path,
        per_device_train_batch_size=2,
        train_sampling_strategy="sequential",
        max_steps=STEPS,
        learning_rate=LR,
        lr_scheduler_type="constant",
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
        **options,
    )
    trainer = trl.DPOTrainer(
        add_lora(model, config, torch.float32),
        args=arguments,
        train_dataset=Dataset.from_list(PAIRS),
        processing_class=AutoTokenizer.from_pretrained(done.model),
    )
    trainer.train()
    theirs, ours = trainer.state.log_history[:STEPS], metrics(done.folder / name)
    for own, their in (("loss", "loss"), ("grad_norm", "grad_norm"), ("reward_margin", "rewards/margins")):
        assert [line[own] for line in ours] == pytest.approx([line[their] for line in theirs], rel=1e-4, abs=1e-5)
    assert [line["pair_accuracy"] for line in ours[1:]] == [line["rewards/accuracies"] for line in theirs[1:]]
    assert abs(ours[-1]["reward_margin"]) > 1e-3


def test_another_reference_is_scored_with_its_adapter(done):
    tuned = reference.load(done.folder / "lora-ipo/final", base=done.model)
    loss, margins = reference.dpo(reference.load(done.model), tuned, AS_IDS)
    (step,) = metrics(done.folder / "other")
    assert (step["loss"], step["reward_margin"]) == pytest.approx((loss.item(), margins.mean().item()), abs=1e-5)
    assert step["reward_margin"] < -1e-3


def test_eval_finds_the_runs_reference(done):
    figures, (logged,) = json.loads(done.ended.stdout), metrics(done.folder / "sigmoid", "eval_loss")
    loss, margins = reference.dpo(reference.load(done.folder / "sigmoid/final"), reference.load(done.model), AS_IDS)
    for found in (figures, {key.removeprefix("eval_"): value for key, value in logged.items()}):
        assert (found["loss"], found["reward_margin"]) == pytest.approx((loss.item(), margins.mean().item()), abs=1e-5)


def test_eval_guesses_no_reference(done, tmp_path):
    shutil.copytree(done.folder / "sigmoid", tmp_path / "run")
    record = checksummed_json.read(path := tmp_path / f"run/{NAME}.json", 2)
    path.write_text(checksummed_json.dumps(record | {"name": str(done.folder / "other/final")}))
    shutil.copytree(tmp_path / "run/final", tmp_path / "moved")
    argvs = [["eval", *done.argv("sigmoid", f"model.name={tmp_path / name}")] for name in ("run/final", "moved")]
    said = Job(1, commands, argvs, [2, 2]).wait().expect(0).stderr
    assert "whose weights have changed" in said and "is not known" in said and said.count("Set dpo.reference") == 2


def first_step_from_an_adapter(argv):
    with closing(Run(load_config(None, argv))) as run:
        run.spec.task.before_training(run, None, lambda seconds: None)
        print(
            json.dumps(
                [next(train_steps(run))["reward_margin"], next(run.micro_batches("train"))["reference"].tolist()]
            )
        )


def test_the_starting_model_is_the_reference_with_its_adapter(done):
    adapter = done.folder / "lora-ipo/final"
    ended = Job(1, first_step_from_an_adapter, done.argv("adapted", f"model.adapter={adapter}")).wait().expect(0)
    margin, found = json.loads(ended.stdout)
    tuned, base = (
        [-reference.token_losses(model, one)[0].sum().item() for one in reference.answers_of(AS_IDS)[2]]
        for model in (reference.load(adapter, base=done.model), reference.load(done.model))
    )
    assert margin == pytest.approx(0, abs=1e-6) and found == pytest.approx(tuned, abs=1e-4) != base


def killed_in_the_pass(argv, after):
    add, calls = LogProbs.add, []

    def dying(self, *arguments, **options):
        if len(calls) == after:
            os.kill(os.getpid(), signal.SIGKILL)
        calls.append(add(self, *arguments, **options))

    LogProbs.add = dying
    command(argv)


def test_killed_in_the_pass_and_then_resumed_on_other_ranks(done):
    argv, out = ["train", *done.argv("cut")], done.folder / "cut"
    Job(2, killed_in_the_pass, argv, 4).wait().expect(-signal.SIGKILL)
    saved = bytearray((out / f"{NAME}.bin").read_bytes())
    assert len(saved) == 4 * 2 * ENTRY.itemsize
    saved[10] ^= 1  # and the last is cut short
    (out / f"{NAME}.bin").write_bytes(saved[:-5])

    said = Job(2, signal_in_step, argv, 1, signal.SIGUSR1).wait().expect(EXIT_STOPPED).stderr
    assert "Reusing 6 saved results" in said and "reference model on the training data: step 3/3" in said
    assert len((out / f"{NAME}.bin").read_bytes()) == (6 + 4 * 2) * ENTRY.itemsize  # two pairs were not scored again

    # Without the saved figures they are computed again, from the starting weights and not from the checkpoint's.
    shutil.copytree(out, done.folder / "lost", ignore=shutil.ignore_patterns(f"{NAME}.bin"))
    other = [*argv, "dpo.beta=0.2", f"dpo.reference={done.folder}/sigmoid/final"]
    said = Job(3, commands, [other, argv, ["train", *done.argv("lost")]], [2, 0, 0]).wait().expect(0).stderr
    assert "beta was 0.1, and is now 0.2" in said and "dpo.reference changed" in said
    assert said.count("Computing each answer's log-probability") == 1
    assert said.count("different layout: 1 data parallel x 2 sequence parallel") == 2
    whole = done.folder / "sigmoid"
    for run in (out, done.folder / "lost"):
        for key in ("loss", "reward_margin"):
            assert [line[key] for line in metrics(run)] == pytest.approx([x[key] for x in metrics(whole)], abs=1e-5)
        found, expected = (load_file(one / "final/model.safetensors") for one in (run, whole))
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_plan_and_steps_know_the_task(done):
    counted = ulysft("steps", *done.argv("counted"), "train.max_steps=null").out
    assert "6 pairs" in counted and "3 steps of 2 rows" in counted and "Reference: the starting model" in counted

    def planned(task):
        config = load_config(None, [*done.argv("counted"), f"task={task}"])
        return preflight(config, Hardware(1, 1, None, None), Inputs.DATA_IF_AVAILABLE).memory_model

    dpo, reward = planned("dpo"), planned("reward")
    assert dpo.supervised_share > 5 * reward.supervised_share
    assert dpo.footprint().host["weights"] - reward.footprint().host["weights"] == 4 * 36 * (VOCAB - 1)
