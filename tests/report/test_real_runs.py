"""Reports on what `ulysft train` really writes, for each task. The other tests write their folders themselves."""

import json
from pathlib import Path

import pytest

from tests.report.folders import report
from tests.support.ranks import Job, metrics
from tests.support.tiny import tiny_model, tiny_tokenizer, words, write_jsonl
from tests.support.trained import commands
from ulysft.report.breakdowns import breakdown_charts
from ulysft.report.heat_maps import confusion_matrices
from ulysft.report.metrics import metric_title
from ulysft.report.runs import read_runs
from ulysft.report.summary import overview, result_rows
from ulysft.report.worst_examples import worst_examples

pytestmark = pytest.mark.slow

CUSTOM_TASK = Path(__file__).parents[2] / "examples" / "weighted_task.py"
TEXTS = ["Expected", "Predicted"]


def answer(n):
    return {"prompt": words(5 + 4 * n, n), "completion": words(3, -n)}


def pair(n):
    return {"prompt": words(5 + 4 * n, n), "chosen": words(3, -n), "rejected": words(4, 99 + n)}


def rollout(n):
    return answer(n) | {"advantage": n % 2 - 0.5}


def prompt(n):
    return {"prompt": words(5 + 4 * n, n)}


def text_with_class(n):
    return {"text": words(5 + 4 * n, n), "label": ["contract", "invoice", "court filing"][n % 3]}


def text_with_number(n):
    return {"text": words(5 + 4 * n, n), "label": n + 0.5}


# The records, the settings, the metric that ranks the examples, which of its values is the worst, and the texts shown.
CASES = {
    "sft": (answer, [], "loss", max, TEXTS),
    "dpo": (pair, ["task=dpo"], "loss", max, TEXTS),
    "reward": (pair, ["task=reward"], "loss", max, []),
    "classes": (text_with_class, ["task=classify"], "loss", max, TEXTS),
    "regression": (text_with_number, ["task=classify"], "loss", max, TEXTS),
    "custom": (answer, [f"task={CUSTOM_TASK}:WeightedAnswers"], "cross_entropy", max, TEXTS),
    "grpo": (rollout, ["task=grpo"], "clip_fraction", max, []),
    "online": (
        prompt,
        ["task=grpo", "grpo.reward={folder}/scores.py:score", "grpo.num_generations=2", "sampling.max_new_tokens=3"],
        "reward",
        min,
        ["Completion 1 of 2", "Completion 2 of 2"],
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Train all cases in one launch."""
    folder = tmp_path_factory.mktemp("runs")
    model = tiny_model(folder / "model")
    tiny_tokenizer(model)
    (folder / "scores.py").write_text("def score(completion_ids):\n    return [sum(ids) for ids in completion_ids]\n")
    argvs = []
    for case, (make_record, settings, *_) in CASES.items():
        records = [make_record(n) | {"id": f"doc-{n}", "domain": ["law", "code"][n % 2]} for n in range(1, 10)]
        short, long, train = (write_jsonl(folder / f"{case}-{n}.jsonl", records[n : n + 3]) for n in (0, 3, 6))
        argv = ["train", f"model.name={model}", f"output_dir={folder / case}", f"data.cache_dir={folder / 'cache'}"]
        argv += [f"data.train={train}", f"data.eval=[{{path: {short}, name: short}}, {{path: {long}, name: long}}]"]
        argv += ["train.max_steps=2", "train.lr=1e-2", "train.eval_on_start=true", "train.eval_group_by=[domain]"]
        argvs.append([*argv, *(setting.format(folder=folder) for setting in settings)])
    Job(1, commands, argvs).wait(300).expect(0)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_the_report_agrees_with_the_files_of_the_run(folder, case):
    *_, ranking_metric, worst_of, texts = CASES[case]
    baseline, latest = metrics(folder / case, "eval_loss")
    (run,) = read_runs([folder / case])
    assert (overview(run).status, overview(run).facts["Steps"]) == ("Finished", "2 of 2")

    for row, prefix in zip(result_rows([run]), ["eval", "eval_short", "eval_long"], strict=True):
        shown = [float(row.metrics["Loss"].baseline), float(row.metrics["Loss"].latest)]
        assert shown == pytest.approx([baseline[f"{prefix}_loss"], latest[f"{prefix}_loss"]], abs=1e-4)

    groups = {group.title: group for group in breakdown_charts([run])}
    assert ("By position" in groups) == ("eval_by_position" in latest)
    charts = {chart.title: chart for chart in groups["Set “long”: by domain"].charts}
    assert [trace["x"] for trace in charts[metric_title(ranking_metric)].traces] == [
        [group[ranking_metric] for group in line["eval_long_by_group"]["domain"]] for line in (baseline, latest)
    ]

    results = [json.loads(line) for line in (folder / case / "eval" / "step-2.jsonl").read_text().splitlines()]
    examples_by_title = {worst.title: worst.examples for worst in worst_examples(run, 1)}
    for name in ("short", "long"):
        values = {result["id"]: result[ranking_metric] for result in results if result["set"] == name}
        (example,) = examples_by_title[f"Set “{name}”"]
        assert values[example.id] == worst_of(values.values()) and list(example.texts) == texts
    assert run.notices == []


def test_the_confusion_matrices_are_those_of_the_baseline_and_the_latest_evaluation(folder):
    pooled, *named_sets = confusion_matrices(read_runs([folder / "classes"]))
    for chart, line in zip(pooled.charts, metrics(folder / "classes", "eval_loss"), strict=True):
        matrix = line["eval_confusion_matrix"]
        assert chart.layout["yaxis"]["ticktext"] == matrix["labels"]
        assert [list(map(int, row)) for row in chart.traces[0]["text"]] == matrix["counts"]
    assert len(named_sets) == 2


def test_runs_of_different_tasks_share_a_page(folder):
    page = report(folder / "report.html", *(folder / case for case in CASES)).read_text()
    assert f"Comparison of {len(CASES)} runs" in page and "<th>Pair accuracy</th>" in page
