"""Named evaluation sets, the breakdowns by position and by group, and the records' ids."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.data.support import Desk, ulysft
from tests.support import reference
from tests.support.ranks import Job, metrics
from tests.support.tiny import example, tiny_model, write_jsonl
from tests.support.trained import commands
from tests.tasks.rollouts import branching_rollouts
from ulysft import UserError, load_config
from ulysft.checkpoint.export_record import export_record_or_none
from ulysft.config.validation import require_inputs
from ulysft.data.evaluation_sets import MAX_GROUPS
from ulysft.data.report.statistics import reading_counts
from ulysft.tracking.scalars import as_scalars

PREFIX = example(20, 0, 99)["input_ids"]
# The long records share a prefix, and the last two of them also share supervised tokens.
LONG = [
    example(40, 5, 1, PREFIX) | {"id": "first", "meta": {"topic": "law"}},
    example(70, [9, 30, 31, 69], 2, PREFIX) | {"id": 7, "meta": {"topic": "a/b"}},
    example(35, [9, 33, 34], 3, PREFIX) | {"meta": {"topic": "law"}},
]
SHORT = [example(6 + n, 2, 10 + n) | {"id": f"short-{n}"} for n in range(5)]
UNNAMED = [example(12, 3, 20)]
ROLLOUTS = [record | {"reward": float(n % 3), "group": "all"} for n, record in enumerate(branching_rollouts())]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One launch of two ranks, which trains with sp=2 and evaluates with dp=2."""
    folder = tmp_path_factory.mktemp("sets")
    # The files' names are not in the order of the settings, which the results must follow.
    files = {"z-long": LONG, "b-unnamed": UNNAMED, "a-short": SHORT, "train": [example(9, 3, 30)]}
    files |= {"some": ROLLOUTS[:3], "others": [record | {"group": "other"} for record in ROLLOUTS[3:]]}
    paths = {name: write_jsonl(folder / f"{name}.jsonl", records) for name, records in files.items()}
    common = [f"model.name={tiny_model(folder / 'model')}", f"data.cache_dir={folder / 'cache'}"]

    def sources(*entries):
        return json.dumps([{"path": paths[file], "name": name} if name else paths[file] for file, name in entries])

    settings = {"eval": json.loads(sources(("z-long", "long"), ("b-unnamed", None), ("a-short", "short")))}
    (folder / "sets.yaml").write_text(json.dumps({"data": settings | {"share_context": "tree", "seq_len": 128}}))
    sets = ["--config", str(folder / "sets.yaml"), *common, "train.eval_group_by=[meta.topic]"]
    train = [f"data.train={paths['train']}", "train.max_steps=2", "train.eval_every=1", "train.lr=0.05"]
    train += ["train.eval_on_start=true", "train.keep_best=short_loss", "train.sequence_parallel=2"]
    rollouts = {"task": "grpo", "data": {"eval": json.loads(sources(("some", "some"), ("others", "others")))}}
    (folder / "rollouts.yaml").write_text(json.dumps(rollouts))
    evaluate = ["eval", "--json", "train.sequence_parallel=1", f"output_dir={folder / 'eval'}"]
    ended = Job(
        2,
        commands,
        [
            ["train", *sets, *train, f"output_dir={folder / 'run'}"],
            [*evaluate, *sets, f"--output={folder / 'results.jsonl'}"],
            [*evaluate, *common, "--config", str(folder / "rollouts.yaml"), "grpo.loss=cispo"],
            [*evaluate, *common, "task=grpo", f"data.eval={paths['others']}", "grpo.loss=cispo"],
            ["eval", *sets, f"output_dir={folder / 'eval'}"],
        ],
    ).wait(300)
    (folder / "stdout").write_text(ended.expect(0).stdout)
    (folder / "stderr").write_text(ended.stderr)
    return folder


@pytest.fixture(scope="module")
def printed(folder):
    return [json.loads(line) for line in (folder / "stdout").read_text().splitlines()[:3]]


@pytest.fixture(params=["baseline at sp=2", "ulysft eval at dp=2"])
def start_metrics(request, folder, printed):
    if request.param.startswith("baseline"):
        return {key.removeprefix("eval_"): value for key, value in metrics(folder / "run", "eval_loss")[0].items()}
    return printed[0]


@pytest.fixture(scope="module")
def model(folder):
    return reference.load(folder / "model")


def test_each_set_has_its_own_loss_beside_the_pooled_one(start_metrics, model):
    assert start_metrics["sets"] == ["long", "short"]
    for prefix, records in (("", LONG + UNNAMED + SHORT), ("long_", LONG), ("short_", SHORT)):
        assert start_metrics[f"{prefix}examples"] == len(records)
        assert start_metrics[f"{prefix}loss"] == pytest.approx(reference.answer_loss(model, records).item(), rel=1e-5)


@pytest.mark.parametrize(("prefix", "records"), [("", LONG + UNNAMED + SHORT), ("long_", LONG)])
def test_the_loss_by_position_counts_a_shared_token_for_each_example(start_metrics, model, prefix, records):
    losses = defaultdict(list)
    for record in records:
        positions = [position for position, label in enumerate(record["labels"]) if label != -100]
        for position, loss in zip(positions, reference.token_losses(model, record)[0].tolist(), strict=True):
            losses[next(2**n for n in range(9) if position <= 2**n)].append(loss)
    found = start_metrics[f"{prefix}by_position"]
    assert [(bucket["up_to"], bucket["tokens"]) for bucket in found] == [(n, len(losses[n])) for n in sorted(losses)]
    assert [bucket["loss"] for bucket in found] == pytest.approx([fmean(losses[n]) for n in sorted(losses)], rel=1e-5)


def test_the_breakdown_by_a_field_has_a_group_for_the_records_without_it(start_metrics, model):
    groups = {"a/b": [LONG[1]], "law": [LONG[0], LONG[2]], None: UNNAMED + SHORT}
    found = start_metrics["by_group"]["meta.topic"]
    assert [group["value"] for group in found] == list(groups)
    expected = [reference.answer_loss(model, records).item() for records in groups.values()]
    assert [group["loss"] for group in found] == pytest.approx(expected, rel=1e-5)
    assert [group["value"] for group in start_metrics["long_by_group"]["meta.topic"]] == ["a/b", "law"]


@pytest.mark.parametrize("file", ["results.jsonl", "run/eval/step-0.jsonl", "run/eval/step-2.jsonl"])
def test_results_have_the_ids_and_sets_of_their_records_in_the_order_of_the_input(folder, file):
    results = read_lines(folder / file)
    assert [result.get("id") for result in results] == [record.get("id") for record in LONG + UNNAMED + SHORT]
    assert [result.get("set") for result in results] == ["long"] * 3 + [None] + ["short"] * 5
    assert results[1]["groups"] == {"meta.topic": "a/b"}


def test_a_set_has_its_own_loss_also_where_examples_have_none(printed):
    _, both, alone = printed
    assert both["others_loss"] == pytest.approx(alone["loss"], rel=1e-5)
    assert both["others_loss"] != pytest.approx(both["loss"], rel=1e-2)


def test_the_best_model_follows_the_named_set_and_is_compared_with_the_baseline(folder):
    baseline, *evaluations = metrics(folder / "run", "eval_loss")
    best = min(evaluations, key=lambda line: line["eval_short_loss"])
    record = export_record_or_none(folder / "run/best")
    assert (record.step, record.best.value) == (best["step"], best["eval_short_loss"])
    assert best["eval_short_loss"] > baseline["eval_short_loss"]  # The data is random, so training only does harm.
    assert "Training has not improved on the starting model" in (folder / "stderr").read_text()


def test_adding_a_set_on_resume_keeps_the_best_model_of_an_unchanged_set(folder, tmp_path):
    def train(steps, *sets):
        entries = ",".join(f"{{path: {folder / file}.jsonl, name: {name}}}" for file, name in sets)
        settings = [f"model.name={folder / 'model'}", f"data.cache_dir={tmp_path / 'cache'}", f"data.eval=[{entries}]"]
        settings += [
            f"data.train={folder / 'train.jsonl'}",
            f"train.max_steps={steps}",
            f"output_dir={tmp_path / 'run'}",
        ]
        settings += ["train.lr_schedule=constant", "train.warmup_steps=0", "train.lr=0.05", "train.eval_every=1"]
        said = Job(1, commands, [["train", *settings, "train.keep_best=short_loss"]]).wait().expect(0).stderr
        return said, export_record_or_none(tmp_path / "run/best").step

    _, best_step = train(2, ("a-short", "short"))
    said, later_best_step = train(3, ("z-long", "long"), ("a-short", "short"))
    assert later_best_step == best_step and "is kept as" not in said.replace("Its contents are kept as", "")
    said, best_of_changed_set = train(4, ("z-long", "long"), ("b-unnamed", "short"))
    assert best_of_changed_set == 4 and "on different data" in said


def test_the_terminal_shows_the_sets_and_the_groups(folder):
    assert "\n  long: loss " in (folder / "stderr").read_text()
    assert "Unused fields" not in (folder / "stderr").read_text()
    first_cells = [line.split()[0] for line in (folder / "stdout").read_text().splitlines()[3:] if line]
    assert {"set", "long", "short", "position", "meta.topic", "law", "(none)"} <= set(first_cells)


def test_tensorboard_gets_every_breakdown_from_the_baseline_on(folder):
    events = EventAccumulator(str(folder / "run/tensorboard")).Reload()
    evaluations = metrics(folder / "run", "eval_loss")
    expected = {
        "eval_long_loss": [line["eval_long_loss"] for line in evaluations],
        "eval_short_by_length/loss/up_to_8": [line["eval_short_by_length"][0]["loss"] for line in evaluations],
        "eval_by_position/loss/up_to_128": [line["eval_by_position"][-1]["loss"] for line in evaluations],
    }
    (law,) = [tag for tag in events.Tags()["scalars"] if tag.startswith("eval_by_group.") and tag.endswith("loss/law")]
    expected[law] = [line["eval_by_group"]["meta.topic"][1]["loss"] for line in evaluations]
    for tag, values in expected.items():
        assert [event.step for event in events.Scalars(tag)] == [0, 1, 2]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(values)


def test_the_trackers_names_are_distinct_and_allowed_whatever_the_groups_are():
    from mlflow.utils.validation import _validate_metric_name

    values = ["a/b", "a_b", "a b", "../..", "<b>", "é" * 500, "é" * 501, "no value", "\ud800", None]
    groups = [{"value": value, "examples": 1, "loss": 1.0} for value in values]
    names = as_scalars({f"eval_{'s' * 64}_by_group": {"f" * 300: groups, "../x": groups}})
    assert len(names) == 2 * len(values)
    for name in names:
        _validate_metric_name(name)


@pytest.fixture
def desk(tmp_path):
    desk = Desk(tmp_path)
    desk.use_model()
    return desk


def annotations(desk, path, **settings):
    corpus = desk.corpus([{"prompt": "Train", "completion": "on this"}], eval=path, **settings)
    assert not reading_counts(corpus).unused_fields
    return [corpus.evaluation_sets.annotations(example) for example in corpus.evaluation_sets.examples.tolist()]


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet"])
def test_long_ids_and_groups_are_read_in_full_from_every_kind_of_file(desk, kind):
    records = [{"ID": "x" * 300 + str(n), "Year": 1990 + n, "prompt": f"Q{n}", "completion": "A"} for n in range(3)]
    path = desk.folder / f"eval.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif kind == "csv":
        path.write_text("\n".join(",".join(map(str, row)) for row in [records[0], *(r.values() for r in records)]))
    else:
        path.write_text(json.dumps(records) if kind == "json" else "\n".join(map(json.dumps, records)))
    expected = [{"id": record["ID"], "groups": {"year": str(record["Year"])}} for record in records]
    assert annotations(desk, str(path), train__eval_group_by=["year"]) == expected


def test_a_numpy_number_from_a_transform_stays_a_number(desk):
    transform = desk.folder / "number.py"
    transform.write_text("import numpy\ndef add_id(record):\n    return record | {'id': numpy.int64(7)}\n")
    path = desk.write([{"prompt": "Q", "completion": "A"}])
    assert annotations(desk, path, transform=f"{transform}:add_id") == [{"id": 7}]


def test_each_question_of_a_record_has_its_own_id_and_group(desk):
    questions = [{"question": f"Q{n}", "answer": "A", "key": f"q{n}", "kind": kind} for n, kind in enumerate("xy")]
    path = desk.write([{"context": "Text", "qa": questions}])
    found = annotations(desk, path, columns={"id": "qa.key"}, train__eval_group_by=["qa.kind"])
    assert found == [{"id": "q0", "groups": {"qa.kind": "x"}}, {"id": "q1", "groups": {"qa.kind": "y"}}]


def test_held_out_examples_keep_their_ids(desk):
    corpus = desk.corpus([{"id": n, "prompt": f"Q{n}", "completion": "A"} for n in range(20)], eval_fraction=0.2)
    sets = corpus.evaluation_sets
    assert [sets.annotations(example)["id"] for example in sets.examples.tolist()] == sets.examples.tolist() != []


@pytest.mark.parametrize("settings", [{}, {"share_context": "tree"}, {"streaming": True, "seq_len": 64}])
def test_generated_answers_to_evaluated_prompts_are_not_trained_on(desk, settings):
    evaluation = desk.write([{"prompt": "Held out?", "completion": " Yes"}])
    generated = [{"prompt": prompt, "completion": " No", "generate_format": 1} for prompt in ("Held out?", "Other?")]
    corpus = desk.corpus([*generated, {"prompt": "Held out?", "completion": " By hand"}], eval=evaluation, **settings)
    cache, row_plan = next(corpus.caches())
    trained = [
        desk.tokenizer.decode(cache.ids(example), skip_special_tokens=True) for example in row_plan.splits.nonzero()[0]
    ]
    assert trained == ["Other? No", "Held out? By hand"]


def test_an_unfinished_file_of_results_is_pointed_out(desk):
    path = desk.write([{"prompt": "Q", "completion": "A"}])
    assert "is incomplete" not in ulysft("prepare", *desk.argv(path)).err
    Path(f"{path}.progress").touch()
    assert f"{path} is incomplete" in ulysft("prepare", *desk.argv(path)).err


def test_a_group_that_no_record_has_or_with_too_many_values_is_refused(desk):
    records = [{"id": n, "prompt": f"Q{n}", "completion": "A"} for n in range(MAX_GROUPS + 1)]
    path = desk.write(records)
    assert "No evaluation record has the field 'topic'" in desk.refusal(path, eval=path, train__eval_group_by=["topic"])
    assert f"more than {MAX_GROUPS} different" in desk.refusal(path, eval=path, train__eval_group_by=["id"])


def test_a_set_whose_examples_are_all_left_out_is_refused(desk):
    short, long = (desk.write([{"prompt": "Q" * length, "completion": "A"}]) for length in (2, 50))
    sources = [{"path": short, "name": "short"}, {"path": long, "name": "long"}]
    assert "set long has no example" in desk.refusal("mock:4", eval=sources, seq_len=20, overlong="drop")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.train": [{"path": "a.jsonl", "name": "a"}]}, "Only the sources of data.eval have names"),
        ({"data.eval": [{"path": "a.jsonl", "name": "a/b"}]}, "letters, digits"),
        ({"data.eval": [{"path": "a.jsonl", "name": "long"}], "train.keep_best": "lung_loss"}, "long_loss"),
    ],
)
def test_mistakes_in_the_names_of_sets_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        require_inputs(load_config(None, {"model.name": "model", "data.train": "b.jsonl"} | settings))
