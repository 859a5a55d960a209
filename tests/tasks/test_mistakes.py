"""Mistakes in a user's task get a message that names them, and never a silently wrong result."""

import pytest

import ulysft
from tests.support import reference
from tests.support.alone import one_batch, sp_model_of
from tests.support.tiny import example, tiny_model
from ulysft.training.evaluation import summarize_task, task_results

WEIGHTED = "examples/weighted_task.py:WeightedAnswers"
RECORDS = [example(9, 2, 0), example(7, 3, 1)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


def task_with(loss=lambda head: head.cross_entropy(), **attributes):
    return type("Mine", (ulysft.Task,), {"loss": lambda self, head, batch: loss(head), **attributes})()


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda head: None, "Mine.loss returned NoneType"),
        (lambda head: head.share(head.gather(head.token_losses())), r"returned a tensor of shape \[5\]"),
        (lambda head: head.gather(head.token_losses()).sum(), "would depend on the number of ranks"),
        (lambda head: head.share(head.token_losses().sum()), "would depend on the number of ranks"),
        (lambda head: head.cross_entropy().detach(), "without a gradient"),
    ],
)
def test_a_wrong_loss(tmp_path, model, loss, message):
    with pytest.raises(ulysft.UserError, match=message):
        sp_model_of(reference.load(model), task=task_with(loss))(batch=one_batch(tmp_path, model, RECORDS), scale=1.0)


def test_results_and_metrics_that_lack_something(tmp_path, model):
    with pytest.raises(ulysft.UserError, match="lacks one of the required keys source, tokens, part"):
        task_results(task_with(results=lambda *_: [{"loss": 1}]), one_batch(tmp_path, model, RECORDS), {})
    with pytest.raises(ulysft.UserError, match=r"Mine\.summarize did not return the metric perplexity"):
        summarize_task(task_with(summarize=lambda *_: {}, eval_metrics={"perplexity": "min"}), [])


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("bad_import", "\nimport numpyy", r"No module named 'numpyy'\. See .*bad_import\.py:2"),
        ("bad_syntax", "class Mine(", r"SyntaxError: .*bad_syntax\.py, line 1"),
        ("no_loss", "import ulysft\nclass Mine(ulysft.Task): ...", "does not define the method loss"),
        ("no_direction", "import ulysft\nclass Mine(ulysft.Task):\n loss = print\n eval_metrics = ('ppl',)", '"min"'),
        ("json", "", "has the same name as another Python module"),
    ],
)
def test_a_file_that_gives_no_task(tmp_path, monkeypatch, name, source, message):
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # This also undoes what loading adds to the path.
    (tmp_path / f"{name}.py").write_text(source)
    with pytest.raises(ulysft.UserError, match=message):
        ulysft.load_config({"task": f"{tmp_path}/{name}.py:Mine"})


@pytest.mark.parametrize(("task", "message"), [("sfft", "Did you mean sft"), ("__main__:Mine", r"script\.py:Mine")])
def test_a_name_that_gives_no_task(task, message):
    with pytest.raises(ulysft.UserError, match=message):
        ulysft.load_config({"task": task})


def test_a_default_does_not_hide_a_misspelt_field_name(tmp_path, model):
    records = [RECORDS[0] | {"quality": 3}, RECORDS[1] | {"quality": None}]
    batch = one_batch(tmp_path, model, records, WEIGHTED, columns={"importance": "quality"})
    assert sorted(batch["columns"]["importance"].tolist()) == [1, 3]
    with pytest.raises(ulysft.UserError, match=r"data\.jsonl:1.*no field 'qualty'.*data\.columns\.importance"):
        one_batch(tmp_path, model, records, WEIGHTED, columns={"importance": "qualty"})
