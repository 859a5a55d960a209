"""When the built-in callbacks ask for a save, an evaluation or an end. No ranks start, and the tests set the clock."""

import math
from types import SimpleNamespace
from typing import ClassVar

import pytest

from tests.support.records import run_record
from ulysft import Trainer, load_config
from ulysft.checkpoint.records import EvaluationData
from ulysft.tasks.sft import Sft
from ulysft.training.callbacks.best_model import Patience, best_evaluation
from ulysft.training.callbacks.schedules import EvaluationSchedule, SaveSchedule, StopOnSignalOrTimeLimit
from ulysft.training.state import Requests, TrainerState


class Perplexity(Sft):
    eval_metrics: ClassVar = {"exact_match": "max", "perplexity": "min"}


def idle_trainer(*settings, has_eval=False, is_rank0=True, clock=lambda: 0.0, step=0, **state):
    """A trainer with only the facts that the callbacks read: 12 steps, of which 4 make an epoch."""
    config = load_config(None, [*settings, "train.max_steps=12"])
    trainer = Trainer(config, clock=clock)
    trainer.run = SimpleNamespace(
        config=config,
        step=step,
        plan=config.plan(rows=4),
        ranks=SimpleNamespace(is_rank0=is_rank0),
        spec=SimpleNamespace(task=config.get_task(), corpus=SimpleNamespace(has_eval=has_eval)),
    )
    trainer.state = TrainerState(**{"record": run_record()} | state)
    return trainer


def requests_by_step(trainer, callback, seconds=lambda step: 1.0):
    """Let the steps pass, and carry out each request as far as the callbacks can tell."""
    requests = {}
    callback.on_train_begin(trainer)
    for step in range(1, 13):
        trainer.run.step, trainer.requests = step, Requests()
        callback.on_step_end(trainer, {"seconds": seconds(step)})
        requests[step] = trainer.requests
        if trainer.requests.save:
            callback.on_save(trainer, None)
            trainer.state.evaluation_seconds = 1.0
    return requests


@pytest.mark.parametrize(
    ("settings", "has_eval", "expected"),
    [
        (["train.save_every=5"], False, [5, 10]),
        (["train.save_every=epoch"], False, [4, 8, 12]),
        (["train.save_every=null", "train.eval_every=3"], True, []),
        (["train.save_every=10", "train.eval_every=3"], True, [3, 10]),  # It saves before the first evaluation.
    ],
)
def test_saves_by_steps(settings, has_eval, expected):
    requests = requests_by_step(idle_trainer(*settings, has_eval=has_eval), SaveSchedule())
    assert [step for step in requests if requests[step].save] == expected


@pytest.mark.parametrize(("is_rank0", "expected"), [(True, [3, 6, 9, 12]), (False, [])])
def test_saves_by_time_count_from_the_last_save_on_rank_0(is_rank0, expected):
    trainer = idle_trainer("train.save_every=50m", is_rank0=is_rank0, clock=lambda: 20 * 60.0 * trainer.step)
    requests = requests_by_step(trainer, SaveSchedule())
    assert [step for step in requests if requests[step].save] == expected


@pytest.mark.parametrize(("every", "expected"), [("5", [5, 10]), ("epoch", [4, 8, 12]), ("null", [])])
def test_evaluations_by_steps(every, expected):
    requests = requests_by_step(idle_trainer(f"train.eval_every={every}", has_eval=True), EvaluationSchedule())
    assert [step for step in requests if requests[step].evaluate] == expected


@pytest.mark.parametrize(
    ("step", "evaluated", "expected"), [(0, [], False), (4, [2], True), (4, [2, 4], False), (5, [2], False)]
)
def test_a_resumed_run_makes_up_for_the_evaluation_that_it_missed(step, evaluated, expected):
    trainer = idle_trainer("train.eval_every=2", has_eval=True, step=step, evaluations=[{"step": n} for n in evaluated])
    EvaluationSchedule().on_train_begin(trainer)
    assert trainer.requests.evaluate == expected


def test_a_run_stops_when_its_longest_step_and_a_save_might_not_fit_in_the_time_limit():
    def stop_reason(seconds_needed):
        return "the limit is near" if seconds_needed > 1000 - 100 * trainer.step else None

    trainer = idle_trainer(save_seconds=45.0, evaluation_seconds=50.0)
    callback = StopOnSignalOrTimeLimit(stop_reason, closing_seconds=lambda: 30.0)
    requests = requests_by_step(trainer, callback, seconds=lambda step: 300.0 if step == 2 else 10.0)
    # From step 2 on it needs 1.2 x (300 + 50 + 45 + 5) + 30 = 510 seconds, and after step 5 only 500 are left.
    assert next(step for step in requests if requests[step].stop_reason) == 5 and requests[5].is_stop_urgent


def evaluations(metric, values):
    return [{"step": step, f"eval_{metric}": value} for step, value in enumerate(values, 1)]


@pytest.mark.parametrize(
    ("metric", "values", "best_step", "finishes"),
    [
        ("loss", [3, 2, 2.5], 2, False),
        ("loss", [3, 2, 2.5, 2], 2, True),
        ("loss", [3, 4, 2, 5], 3, False),
        ("loss", [math.nan, math.inf], None, True),
        ("loss", [math.nan, 1, -math.inf], 2, False),
        ("exact_match", [0.1, 0.5, 0.4, 0.3], 2, True),
        ("perplexity", [99, 97, 95], 3, False),
    ],
)
def test_the_best_evaluation_and_patience(metric, values, best_step, finishes):
    history = evaluations(metric, values)
    best = best_evaluation(Perplexity(), history, metric)
    assert (best and best.step) == best_step
    trainer = idle_trainer(
        f"task={__name__}:Perplexity", "train.patience=2", f"train.keep_best={metric}", evaluations=history
    )
    Patience().on_evaluate(trainer, history[-1])
    assert bool(trainer.requests.finish_reason) == finishes


def test_patience_forgets_other_evaluation_data_and_waits_for_an_evaluation_that_is_due():
    def finishes_at_once(since=0, evaluation_is_due=False):
        record = run_record(evaluation=EvaluationData(data="a", since=since))
        trainer = idle_trainer("train.patience=2", record=record, evaluations=evaluations("loss", [1, 5, 4]))
        trainer.requests.evaluate = evaluation_is_due
        Patience().on_train_begin(trainer)
        return bool(trainer.requests.finish_reason)

    assert finishes_at_once()
    assert not finishes_at_once(since=2) and not finishes_at_once(evaluation_is_due=True)
