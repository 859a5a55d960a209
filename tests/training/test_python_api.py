"""The public Python API on real ranks: callbacks, a task of the user's, `evaluate` and `generate`."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

import ulysft
from examples.stop_callback import WatchLoss
from tests.support import reference
from tests.support.ranks import Job, metrics
from tests.support.runs import STEPS
from tests.support.tiny import example, tiny_model, tiny_tokenizer, words, write_jsonl
from tests.support.trained import Trained, commands
from ulysft.checkpoint.format import Checkpoint, list_checkpoints, step_of

TASK_FILE = Path(__file__).parents[2] / "examples/weighted_task.py"
WEIGHTED = f"task={TASK_FILE}:WeightedAnswers"


class Recorder(ulysft.Callback):
    """Notes each event. Rank 1 alone makes requests, and each rank compares the weights that it sees at a save."""

    def __init__(self):
        self.events, self.lines = [], []

    def on_train_begin(self, trainer):
        self.events.append(f"begin {trainer.step}")
        trainer.request_save()  # There is nothing to save before the first step.
        if trainer.step == 0:
            trainer.request_evaluation()

    def on_step_end(self, trainer, metrics):
        self.events.append(f"step {trainer.step}")
        self.lines.append(dict(metrics))
        metrics.clear()
        self.weight = trainer.gather_parameter("model.norm.weight")
        if not trainer.is_rank0:
            requests = {1: trainer.request_save, 2: trainer.request_evaluation, 3: trainer.request_stop}
            requests.get(trainer.step, lambda: None)()
        elif trainer.step == 3:
            trainer.request_evaluation()

    def on_evaluate(self, trainer, metrics):
        self.events.append(f"evaluate {trainer.step}")
        self.lines.append(metrics)

    def on_save(self, trainer, checkpoint):
        self.events.append(f"save {checkpoint.name}")
        assert torch.equal(Checkpoint.read(checkpoint).tensor("model.norm.weight"), self.weight)
        assert trainer.model.config.model_type == "llama"

    def on_train_end(self, trainer, outcome):
        self.events.append(f"end {outcome.step} {outcome.final is not None}")


def with_callbacks(settings, folder):
    config, recorder = ulysft.load_config(None, settings), Recorder()
    assert ulysft.Trainer(config, callbacks=[recorder]).train() == ulysft.Outcome(3, None)
    assert recorder.events == [
        *["begin 0", "evaluate 0", "step 1", "save step-1", "step 2", "evaluate 2"],
        *["step 3", "save step-3", "evaluate 3", "end 3 False"],
    ]
    assert ulysft.Trainer(config, [WatchLoss(target_loss=100)]).train().step == 4
    recorder.events.clear()
    assert ulysft.Trainer(config, [recorder]).train().final == folder / "final"
    assert recorder.events[0] == "begin 4" and recorder.events[-3:] == ["save step-8", "evaluate 8", "end 8 True"]
    assert recorder.lines == [line for line in metrics(folder, "step") if line["step"] != 4]


def test_callbacks_see_the_run_and_any_rank_may_ask_for_a_save_an_evaluation_or_a_stop(runs, tmp_path):
    settings = [*runs.argv(tmp_path)[1:], "train.save_every=99", f"data.eval={runs.data}"]
    said = Job(2, with_callbacks, settings, tmp_path).wait().expect(0).stderr
    assert "after step 3 (a callback requested it)" in said and "after step 4 (the loss is below 100)" in said
    assert [step_of(path) for path in list_checkpoints(tmp_path / "checkpoints")] == [STEPS, 4, 3, 1]
    runs.assert_same(tmp_path)


def with_mistakes_and_a_batch_source(settings):
    class Evaluating(ulysft.Callback):
        def on_step_end(self, trainer, metrics):
            trainer.request_evaluation()

    config, drawn_at = ulysft.load_config(None, settings), []
    with pytest.raises(ulysft.UserError, match="which is not a callback"):
        ulysft.Trainer(config, [Evaluating])
    with pytest.raises(ulysft.UserError, match=r"Mistyped.on_step would never be called. Did you mean on_step_end"):
        ulysft.Trainer(config, [type("Mistyped", (ulysft.Callback,), {"on_step": print})()])
    with pytest.raises(ulysft.UserError, match="there is no evaluation data"):
        ulysft.Trainer(config, [Evaluating()]).train()

    def two_steps(run):
        for batch in run.micro_batches("train"):
            if run.step == 2:
                return
            drawn_at.append(run.step)
            yield batch

    assert ulysft.Trainer(config, batch_source=two_steps).train().step == 2
    assert drawn_at == [0, 0, 0, 1, 1, 1]


@pytest.mark.slow
def test_mistakes_with_callbacks_and_batches_from_another_source(runs, tmp_path):
    Job(1, with_mistakes_and_a_batch_source, runs.argv(tmp_path)[1:]).wait().expect(0)


def weighted_records():
    records = [example(9 + 5 * n, 1 + n % 4, n) | {"importance": [0.25, 5, 0, 1.5][n % 4]} for n in range(5)]
    return [*records, example(12, 3, 9)]


def weighted_loss(model, records):
    """Plain Transformers on each example alone."""
    losses = [reference.token_losses(model, record)[0] for record in records]
    total = sum(loss.sum() * record.get("importance", 1) for loss, record in zip(losses, records, strict=True))
    return total / sum(map(len, losses))


@pytest.mark.parametrize(("dp", "sp", "more"), [(1, 2, []), (2, 1, ["data.share_context=tree", "lora.r=4"])])
def test_the_example_task_has_the_gradients_of_plain_transformers(tmp_path, dp, sp, more):
    records = weighted_records()
    run = Trained(tmp_path, tiny_model(tmp_path / "model"), records, dp, sp, "zero3_ulysses", WEIGHTED, *more)
    model = run.before()
    run.assert_exact(model, weighted_loss(model, records))
    assert run.record["loss"] != pytest.approx(reference.answer_loss(model, records).item(), rel=1e-2)


class TokenWeights(ulysft.Task):
    columns = (ulysft.Column("token_weights", per="token"),)

    def loss(self, head, batch):
        losses = head.by_example_token(head.gather(head.token_losses()))
        return head.share((losses * head.columns["token_weights"]).sum())


def test_a_weight_for_each_token_of_a_tree(tmp_path):
    """Two records share supervised tokens, and give them different weights."""
    prefix = example(10, 3, 0)
    records = [{key: values + [20 + n] * (n + 1) for key, values in prefix.items()} for n in range(2)]
    records = [*records, example(7, 2, 5)]
    for n, record in enumerate(records):
        record["token_weights"] = [0.5 * n - place for place in range(sum(x >= 0 for x in record["labels"]))]
    settings = (f"task={__file__}:TokenWeights", "data.share_context=tree")
    run = Trained(tmp_path, tiny_model(tmp_path / "model"), records, 1, 2, "zero3_ulysses", *settings)
    model = run.before()
    losses = torch.cat([reference.token_losses(model, record)[0] for record in records])
    weights = torch.tensor([weight for record in records for weight in record["token_weights"]])
    run.assert_exact(model, (losses * weights).mean())
    assert run.record["tokens"] < sum(len(record["labels"]) for record in records)


@pytest.mark.slow
def test_a_tasks_run_evaluates_with_its_settings_and_exports_without_importing_the_task(tmp_path):
    task_file, imported = tmp_path / "my_own_task.py", tmp_path / "imported"
    task_file.write_text(f"{TASK_FILE.read_text()}\nopen({str(imported)!r}, 'w').close()\n")
    records, out = weighted_records(), tmp_path / "run"
    data = write_jsonl(tmp_path / "data.jsonl", records)
    plain_data = write_jsonl(tmp_path / "plain.jsonl", [example(12, 3, 9)])
    common = [f"data.cache_dir={tmp_path}/cache", f"output_dir={out}"]
    train = ["train", f"task={task_file}:WeightedAnswers", f"model.name={tiny_model(tmp_path / 'model')}", *common]
    train += [f"data.train={data}", f"data.eval={data}", "train.max_steps=1"]
    evaluate = ["eval", "--config", str(out / "config.yaml"), f"model.name={out}/final", "--json"]
    printed = Job(2, commands, [train, evaluate]).wait().expect(0).stdout
    expected = weighted_loss(reference.load(out / "final"), records).item()
    assert json.loads(printed)["loss"] == pytest.approx(expected, rel=1e-5)
    assert metrics(out, "eval_loss")[0]["eval_loss"] == pytest.approx(expected, rel=1e-5)

    imported.unlink()
    copy = shutil.copytree(out, tmp_path / "copy")
    argvs = [["export", str(copy), str(tmp_path / "exported")]]
    argvs += [["eval", f"model.name={model}", f"data.eval={plain_data}", *common] for model in (copy, copy / "final")]
    Job(1, commands, argvs).wait().expect(0)
    assert not imported.exists()
    card = (tmp_path / "exported/README.md").read_text()
    assert "Task: `WeightedAnswers`" in card and task_file.name not in card + (out / "final/ulysft.json").read_text()


def evaluate_and_generate(model, folder):
    from datasets import Dataset

    rows = Dataset.from_list([{"prompt": words(6 + n, n), "completion": words(2, 20 + n)} for n in range(3)])
    config = ulysft.load_config({"model.name": model, "output_dir": folder, "data.cache_dir": folder / "cache"})
    scores = ulysft.evaluate(config, eval_data=rows, output=str(folder / "scores.jsonl"))
    answers = ulysft.generate(config, eval_data=rows, max_new_tokens=3, limit=2)
    with pytest.raises(ulysft.UserError, match="limit is 0"):
        ulysft.generate(config, eval_data=rows, limit=0)
    print(json.dumps([scores, answers]))


@pytest.mark.slow
def test_evaluate_and_generate_return_what_the_commands_print(tmp_path):
    model = tiny_model(tmp_path / "model")
    tiny_tokenizer(model)
    scores, generated = json.loads(Job(1, evaluate_and_generate, model, tmp_path).wait().expect(0).stdout)
    (data,) = os.listdir(tmp_path / "data")
    given = [f"model.name={model}", f"data.eval={tmp_path}/data/{data}", f"output_dir={tmp_path}", "--json"]
    given.append(f"data.cache_dir={tmp_path}/cache")
    argvs = [["eval", *given], ["generate", *given, "--max-new-tokens=3", "--limit=2"]]
    printed = [json.loads(line) for line in Job(1, commands, argvs).wait().expect(0).stdout.splitlines()]

    answers = generated.pop("answers")
    assert len(answers) == 2 and answers == [*map(json.loads, Path(generated["results"]).read_text().splitlines())]
    assert scores["examples"] == 3 and scores["results"] == str(tmp_path / "scores.jsonl")
    for returned, from_command in zip((scores, generated), printed, strict=True):
        assert returned | {"results": None} == from_command | {"results": None}
