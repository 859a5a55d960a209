"""Where a run starts, for each state of its folder. tests/training has a real launch for each mechanism."""

from pathlib import Path

import pytest

from tests.support.records import identity, run_record
from ulysft import UserError
from ulysft.checkpoint import resume_policy
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint
from ulysft.checkpoint.records import ExportRecord, Manifest
from ulysft.checkpoint.resume_policy import Decision, FolderState, StoredRun

FOLDER = Path("/run")
RUN = run_record()
STREAM = run_record(identity=identity(data={"data.streaming": True}))
OTHER_RUN = run_record(identity=identity(lora={"r": 4}))
DAMAGE = DamagedCheckpoint("/run/final is damaged: model.safetensors does not match its checksum.")
NAMED = "/elsewhere/step-4"


def saved(step):
    return FOLDER / f"checkpoints/step-{step}"


def state(run=RUN, steps=(), **more):
    return FolderState(FOLDER, run, [saved(step) for step in steps], **more)


def final(step, run=RUN, last=False):
    return ExportRecord(ulysft="0", step=step, base="/model", last=last, run=run and run.for_export())


def checkpoint(path=NAMED, step=4, run=RUN):
    run = run.model_copy(update={"position": {"step": step}})
    return Checkpoint(Path(path), Manifest(step=step, shapes={"weight": [1]}, run=run))


def began_with(resume):
    return run_record(resume=resume)


STARTS = {
    "an empty folder": (state(None), "auto", Decision()),
    "an attempt that saved nothing": (state(), "auto", Decision()),
    "the newest checkpoint": (state(steps=[6, 4]), "auto", Decision(saved(6))),
    "the last step is saved and not exported": (state(steps=[8]), "auto", Decision(saved(8))),
    "finished": (state(steps=[8], final=final(8)), "auto", Decision(finished_at=8)),
    "finished, without checkpoints": (state(final=final(8)), "auto", Decision(finished_at=8)),
    "ended early": (state(steps=[5], final=final(5, last=True)), "auto", Decision(finished_at=5)),
    "a first-form stream that ended early": (
        state(STREAM, final=final(3, None, None)),
        "auto",
        Decision(finished_at=3),
    ),
    "never, in an empty folder": (state(None), "never", Decision()),
    "never, after an attempt that saved nothing": (state(began_with("never")), "never", Decision()),
    "never, requeued": (state(began_with("never"), [4], is_requeued=True), "never", Decision(saved(4))),
    "a named checkpoint": (state(None, named_checkpoint=checkpoint()), NAMED, Decision(Path(NAMED))),
    "a named one that is ahead": (state(steps=[2], named_checkpoint=checkpoint()), NAMED, Decision(Path(NAMED))),
    "a named one that is the newest here": (
        state(steps=[4], named_checkpoint=checkpoint(saved(4))),
        str(saved(4)),
        Decision(saved(4)),
    ),
    "the same command again": (state(began_with(NAMED), [6], named_checkpoint=checkpoint()), NAMED, Decision(saved(6))),
    "again, when the named one is gone": (
        state(began_with(NAMED), [6], named_checkpoint=DAMAGE),
        NAMED,
        Decision(saved(6)),
    ),
    "again, when nothing was saved": (
        state(began_with(NAMED), named_checkpoint=checkpoint()),
        NAMED,
        Decision(Path(NAMED)),
    ),
    "finished, when the named one is gone": (
        state(final=final(8), named_checkpoint=DAMAGE),
        NAMED,
        Decision(finished_at=8),
    ),
}


@pytest.mark.parametrize("case", STARTS)
def test_where_a_run_starts(case):
    folder, resume, expected = STARTS[case]
    assert resume_policy.decide_start(folder, resume) == expected


@pytest.mark.parametrize(
    ("export", "problem", "exported_step"),
    [
        (DAMAGE, "model.safetensors does not match its checksum", None),
        (final(8, OTHER_RUN), "is the export of a different run", None),
        (final(6), "holds only step 6 of 8", 6),
        (final(6, None, None), "holds only step 6 of 8", 6),
    ],
)
def test_only_the_last_steps_undamaged_export_makes_a_run_finished(export, problem, exported_step):
    folder = state(steps=[6], final=export)
    decision = resume_policy.decide_start(folder, "auto")
    assert (decision.checkpoint, decision.finished_at, folder.exported_step) == (saved(6), None, exported_step)
    assert problem in decision.warning and "The run is not finished" in decision.warning
    with pytest.raises(UserError, match=f"{problem}. No checkpoint is left"):
        resume_policy.decide_start(state(final=export), "auto")


REFUSALS = {
    "never, with a checkpoint": (state(steps=[2]), "never", "would overwrite it"),
    "never, with an export": (state(final=final(8)), "never", "would overwrite it"),
    "never, repeated by hand": (state(began_with("never"), [2]), "never", "would overwrite it"),
    "never, requeued onto another command's run": (state(steps=[2], is_requeued=True), "never", "would overwrite it"),
    "a damaged named checkpoint": (state(None, named_checkpoint=DAMAGE), NAMED, "to an undamaged checkpoint"),
    "an unreadable one": (state(None, named_checkpoint=UserError("Upgrade ulysft.")), NAMED, "Upgrade ulysft"),
    "another run is here": (state(OTHER_RUN, [2], named_checkpoint=checkpoint()), NAMED, "holds a different run"),
    "this folder is as far": (state(steps=[4], named_checkpoint=checkpoint()), NAMED, "step-4, which is at or past"),
    "this folder is further": (state(steps=[6], named_checkpoint=checkpoint()), NAMED, "step-6, which is at or past"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(case):
    folder, resume, message = REFUSALS[case]
    with pytest.raises(UserError, match=message):
        resume_policy.decide_start(folder, resume)


def test_a_damaged_checkpoint_is_skipped_unless_the_user_has_just_named_it():
    assert resume_policy.may_skip_if_damaged(state(steps=[4]), "auto")
    assert resume_policy.may_skip_if_damaged(state(began_with(NAMED), [6]), NAMED)
    assert not resume_policy.may_skip_if_damaged(state(steps=[2]), NAMED)


@pytest.mark.parametrize(
    ("finished_at", "max_steps", "limits_then", "limits_now", "expected"),
    [
        (8, 8, [2], [3], True),
        (8, 10, [2], [2], False),
        (5, 8, [2], [2], True),
        (5, 8, [2], [3], False),
        (5, 8, None, [3], True),
    ],
)
def test_a_finished_run_continues_with_more_steps_or_patience(
    finished_at, max_steps, limits_then, limits_now, expected
):
    run = run_record(limits=limits_then)
    assert resume_policy.has_nothing_left_to_do(run, finished_at, max_steps, limits_now) == expected


@pytest.mark.parametrize(
    ("changes", "in_output_dir", "message"),
    [
        (
            {"data": {"content": "0f" * 16}},
            True,
            "the training data changed\nTo resume, undo these changes. To train from the beginning, set a different",
        ),
        (
            {"lora": {"r": 4}},
            False,
            "lora.r was 0, and is now 4\nTo resume, undo these changes. .* remove train.resume",
        ),
        ({"schedule": {"max_steps": 9, "warmup_steps": 2}}, True, "cosine learning-rate schedule spans 8 steps"),
        ({"schedule": {"max_steps": 9, "peak": 1.0}}, True, "undo these changes"),
    ],
)
def test_another_run_is_refused_with_the_difference(changes, in_output_dir, message):
    stored = StoredRun.at_checkpoint(checkpoint(), in_output_dir=in_output_dir)
    stored.require_same_run(identity())
    with pytest.raises(UserError, match=message):
        stored.require_same_run(identity(**changes))


def test_a_finished_run_asks_for_a_different_folder_first():
    def refusal(task, column):
        before = identity(data={"task": "sft", "data.columns": {"answer": "a"}})
        now = identity(data={"task": task, "data.columns": {"answer": column}})
        with pytest.raises(UserError) as error:
            StoredRun.finished(run_record(identity=before), 8, FOLDER).require_same_run(now)
        return str(error.value)

    assert refusal("dpo", "b").endswith("has task=sft, but this run has task=dpo. Set a different output_dir.")
    assert 'data.columns.answer was "a", and is now "b"\nSet a different output_dir.' in refusal("sft", "b")


def test_a_constant_learning_rate_allows_a_longer_run_and_not_one_shorter_than_it_is():
    def constant(max_steps):
        return identity(schedule={"decay": "constant", "max_steps": max_steps})

    stored = StoredRun.finished(run_record(identity=constant(8)), 8, FOLDER)
    stored.require_same_run(constant(20))
    with pytest.raises(UserError, match="has already taken 8 steps, but the current settings allow only 6"):
        stored.require_same_run(constant(6))
