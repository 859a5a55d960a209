"""A run that gets worse: keeping its best model and losing patience. Then longer runs, and data from Python."""

import json
import os
import shutil
import signal

import pytest
import torch
from datasets import Dataset, DatasetDict
from safetensors.torch import load_file

import ulysft as package
from tests.data.support import ulysft
from tests.support import reference
from tests.support.ranks import Job, command, metrics
from tests.support.runs import STEPS, flip, in_small_windows
from tests.support.tiny import example, write_jsonl
from tests.support.trained import commands
from ulysft.checkpoint.format import list_checkpoints, step_of
from ulysft.training.callbacks import best_model
from ulysft.training.trainer import Trainer

pytestmark = pytest.mark.slow


def argv(runs, out, *more):
    """Three held-out records are close to trained ones, so the loss falls and then rises. An epoch has two steps."""
    similar = [{key: values[1:] for key, values in record.items()} for record in runs.records[:3]]
    held_out = write_jsonl(runs.folder / "held-out.jsonl", [*similar, example(20, 3, 50), example(9, 3, 51)])
    return [
        *runs.argv(out),
        *[f"data.eval={held_out}", "train.eval_every=epoch", "train.save_every=epoch", "train.grad_accum=1"],
        *["train.max_steps=60", "train.lr=2e-2", "train.warmup_ratio=0", "train.keep_checkpoints=1"],
        *["train.micro_batch_size=7", "train.keep_best=loss", "train.patience=2", *more],
    ]


def losses(out):
    return {line["step"]: line["eval_loss"] for line in metrics(out, "eval_loss")}


def step_in(folder):
    return json.loads((folder / "ulysft.json").read_text())["step"]


def assert_same_weights(one, other):
    torch.testing.assert_close(*(load_file(x / "model.safetensors") for x in (one, other)), rtol=0, atol=0)


@pytest.fixture(scope="module")
def whole(runs):
    out = runs.folder / "best"
    given = argv(runs, out)
    scored = [*given[1:], "--json", "--output"]
    evals = [
        ["eval", *scored, str(runs.folder / f"{n}.jsonl"), f"model.name={x}"] for n, x in enumerate((out / "best", out))
    ]
    return out, Job(2, commands, [given, given, *evals]).wait().expect(0)


def test_the_best_is_kept_and_patience_ends_the_run(whole, runs, tmp_path):
    out, ended = whole
    found = losses(out)
    best, last = min(found, key=found.get), max(found)
    assert list(found) == list(range(2, last + 1, 2)) and 2 < best == last - 4 < 50
    assert (step_in(out / "best"), step_in(out / "final")) == (best, last)
    assert [*map(step_of, list_checkpoints(out / "checkpoints"))] == [last, best]
    held_out = [json.loads(line) for line in (runs.folder / "held-out.jsonl").read_text().splitlines()]
    assert reference.answer_loss(reference.load(out / "best"), held_out).item() == pytest.approx(found[best], rel=1e-5)
    assert ended.stderr.count("finished already") == 1 and "warning" not in ended.stderr.rpartition("=====\n")[2]
    # `eval` of best/, and of the run's folder, which stands for its newest checkpoint
    assert [json.loads(line)["loss"] for line in ended.stdout.splitlines()] == pytest.approx([found[best], found[last]])
    assert not [path for path in out.iterdir() if path.name.startswith((".export", ".best"))]
    assert ulysft("export", out / "best", tmp_path / "again").status == 0
    assert_same_weights(tmp_path / "again", out / "best")
    (shutil.copytree(out, tmp_path / "run") / "final/ulysft.json").unlink()
    assert f"Exported step {last}." in ulysft("export", tmp_path / "run/final", tmp_path / "mended").err


def killed(argv, step, where):
    """At that step's evaluation: before best/ is replaced, or just after the evaluation."""

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    replace, evaluate = best_model.replace_best, Trainer._evaluate
    if where == "export":
        best_model.replace_best = lambda path, checkpoint, *more: (
            die() if checkpoint.step == step else replace(path, checkpoint, *more)
        )
    else:
        Trainer._evaluate = lambda self: [evaluate(self), self.run.step == step and die()]
    command(argv)


def test_killed_and_resumed_it_ends_the_same(whole, runs, tmp_path):
    done, out = whole[0], tmp_path / "run"
    best, given = step_in(done / "best"), argv(runs, out)
    best_before = min((step for step in losses(done) if step < best), key=losses(done).get)
    for step, where in ((best, "export"), (best + 2, "evaluation"), (best + 4, "evaluation")):
        assert -signal.SIGKILL in Job(2, killed, given, step, where).wait().statuses
        assert step_in(out / "best") == (best_before if where == "export" else best)
    flip(out / "best/model.safetensors")
    said = Job(2, command, given).wait().expect(0).stderr
    assert "kept as best.earlier-1" in said and f"step {best + 5}/" not in said
    assert losses(out) == losses(done)
    for name in ("best", "final"):
        assert_same_weights(out / name, done / name)


def test_more_patience_goes_on_and_other_data_is_not_compared(whole, runs, tmp_path):
    more, other = (shutil.copytree(whole[0], tmp_path / name) for name in ("more", "other"))
    best, last = step_in(more / "best"), step_in(more / "final")
    harder = write_jsonl(tmp_path / "harder.jsonl", [example(30, 20, 60)])
    argvs = [argv(runs, more, "train.patience=3"), argv(runs, other, "train.patience=1", f"data.eval={harder}")]
    Job(2, commands, [*argvs, argvs[0]]).wait().expect(0)
    assert [step_in(more / name) for name in ("best", "final.earlier-1", "final")] == [best, last, last + 2]
    assert "an export of step" in ulysft("export", more / "final.earlier-1", tmp_path / "out").err
    assert step_in(other / "best.earlier-1") == best and step_in(other / "best") > last
    assert losses(other)[step_in(other / "best")] > losses(other)[best]


def test_a_finished_run_with_a_constant_rate_is_extended(runs, tmp_path):
    """Its warm-up stays that of the first length, also when it is extended again."""

    def constant(name, steps, *more):
        more = ("train.grad_accum=1", "train.micro_batch_size=3", *more)
        more += (f"data.eval={runs.data}", "train.keep_best=loss") * (name == "run")
        return [*runs.argv(tmp_path / name), "train.lr_schedule=constant", f"train.max_steps={steps}", *more]

    cosine = runs.whole()
    longer = [*runs.argv(cosine), f"train.max_steps={STEPS + 2}"]
    elsewhere = [*longer, f"output_dir={tmp_path}/new", f"train.resume={cosine}/checkpoints/step-{STEPS}"]
    argvs = [*(constant("run", n) for n in (4, 5, 7, 7)), constant("once", 7, "train.warmup_steps=2")]
    argvs += [constant("pruned", 1, "train.save_every=null")]
    refused = [constant("run", 6), constant("pruned", 2), longer, elsewhere]
    said = Job(2, commands, argvs + refused, [0] * len(argvs) + [2] * 4).wait().expect(0).stderr
    for key in ("step", "lr", "loss"):
        assert [line[key] for line in metrics(tmp_path / "run")] == [line[key] for line in metrics(tmp_path / "once")]
    assert_same_weights(tmp_path / "run/final", tmp_path / "once/final")
    assert [step_in(tmp_path / f"run/best{end}") for end in (".earlier-1", ".earlier-2", "")] == [4, 5, 7]
    assert said.count("Extending it") == 2 and said.count("finished already") == 1
    shorter, pruned, finished, resumed = said.split("error: ")[1:]
    assert "has already taken 7 steps" in shorter and f"model.name={tmp_path}/pruned/final" in pruned
    assert "cosine learning-rate schedule spans 8 steps" in finished
    assert f"model.name={cosine}/final, with a different" in finished
    assert "ulysft export" in resumed and "without train.resume" in resumed and "output_dir" not in resumed


def test_mistakes_in_what_is_watched(runs, tmp_path):
    given = runs.argv(tmp_path)
    assert "metrics are loss, token_accuracy, exact_match" in ulysft("steps", *given[1:], "train.keep_best=f1").err
    stream = ["data.streaming=true", "data.seq_len=64", "train.save_every=epoch"]
    argvs = [[*given, "train.patience=1"], [*given, *stream]]
    said = Job(1, in_small_windows, commands, argvs, [2, 2]).wait().expect(0).stderr
    assert "there is no evaluation data" in said and "save_every=epoch needs the length of an epoch" in said


def from_python(given, records, folder):
    config, seen = package.load_config(None, [*given, "data.train=null"]), []
    data = Dataset.from_list([example(5, 1, 0), *records[::-1]]).select(range(len(records), 0, -1))
    for wrong, message in ((DatasetDict(train=data), r"data=dataset\['train'\]"), (data.with_transform(dict), "map")):
        with pytest.raises(package.UserError, match=message):
            package.train(config, data=wrong)
    held_out = Dataset.from_list([example(20, 3, 50), example(9, 3, 51)])
    for _ in range(2):  # the second time it is finished
        outcome = package.train(config, on_record=seen.append, data=data, eval_data=held_out)
    assert outcome.final == folder / "final" and outcome.step == STEPS
    assert seen == (metrics(folder, "step") if os.environ["RANK"] == "0" else [])


def test_a_dataset_trains_as_its_file_does(runs, tmp_path):
    out = tmp_path / "run"
    Job(2, from_python, runs.argv(out)[1:], runs.records, out).wait().expect(0)
    runs.assert_same(out)
    assert metrics(out, "eval_loss")[0]["eval_examples"] == 2 and len(list((out / "data").iterdir())) == 2
