"""Classifiers and regressions against `AutoModelForSequenceClassification`, from their gradients to their exports."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from tests.support import reference
from tests.support.ranks import Job, metrics
from tests.support.tiny import tiny_model, tiny_tokenizer, words, write_jsonl
from tests.support.trained import LORA, Trained, commands, train_together
from ulysft.tasks.classify import Classification

NAMES = ["spam", "ham", "\N{SNOWMAN} eggs"]
# The last two texts repeat the first, so in a tree one target has several labels. Another text begins with it.
TEXTS = [words(length, length) for length in (30, 3, 17, 1, 24, 9)]
TEXTS += [TEXTS[0] + words(5, 0), TEXTS[0], TEXTS[0]]
CLASSES = [{"text": text, "label": NAMES[n % 3]} for n, text in enumerate(TEXTS)]
NUMBERS = [{"text": text, "label": n - 2 if n % 2 else n / 4 - 1.1} for n, text in enumerate(TEXTS)]
HELD_OUT = [words(4 + 5 * n, 100 + n) for n in range(7)]
# The family, the records, the ranks as (dp, sp), and further settings.
CASES = {
    "full": ("llama", CLASSES, (1, 2), []),
    "lora": ("llama", CLASSES, (1, 2), [LORA, "data.seq_len=40"]),
    "tree": ("qwen3", CLASSES, (1, 2), ["data.share_context=tree"]),
    "data-parallel": ("qwen3_5", CLASSES, (2, 1), ["data.seq_len=40"]),
    "regression": ("llama", NUMBERS, (1, 2), ["data.share_context=true"]),
    "regression-lora": ("gemma3", NUMBERS, (2, 1), [LORA, "data.seq_len=40"]),
}
EXPORTED = ["full", "lora", "regression", "regression-lora"]


def held_out(case):
    records = CASES[case][1]
    return [{"id": n, "text": text, "label": records[n]["label"]} for n, text in enumerate(HELD_OUT)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    runs = {}
    for case, (family, records, (dp, sp), settings) in CASES.items():
        folder = tmp_path_factory.mktemp(case)
        model = tiny_model(folder / "model", family)
        tiny_tokenizer(model)
        settings = ["task=classify", f"data.eval={write_jsonl(folder / 'eval.jsonl', held_out(case))}", *settings]
        runs[case] = Trained(folder, model, records, dp, sp, "zero3_ulysses", *settings, main=None)
    train_together(2, list(runs.values()))
    return runs


@pytest.fixture(scope="module")
def commands_output(runs):
    """Score unlabelled texts with each export, evaluate one, and train one further. No command names the task."""
    argvs = []
    for case in EXPORTED:
        out = runs[case].out
        texts = write_jsonl(out.parent / "unlabelled.jsonl", [{"text": text} for text in HELD_OUT])
        common = [f"model.name={out / 'final'}", f"data.cache_dir={out.parent / 'cache'}", f"output_dir={out}"]
        argvs.append(["score", *common, f"data.eval={texts}", "train.sequence_parallel=2", f"--output={out}/s.jsonl"])
    argvs.append(["export", str(runs["lora"].out / "checkpoints/step-2"), str(runs["lora"].out / "merged"), "--merge"])
    out = runs["lora"].out
    common = [f"data.cache_dir={out.parent / 'cache'}", f"output_dir={out.parent / 'further'}"]
    evaluate = ["eval", f"model.name={out}", f"data.eval={out.parent / 'eval.jsonl'}", *common, "--json"]
    fewer_classes = write_jsonl(out.parent / "fewer.jsonl", CLASSES[:1])
    further = ["train", "task=classify", f"model.adapter={out / 'final'}", f"data.train={fewer_classes}", *common]
    Job(1, commands, argvs[-1:]).wait(120).expect(0)
    return Job(2, commands, [*argvs[:-1], further, evaluate]).wait(300).expect(0)


def transformers_outputs(model, folder, records):
    """Return the output of Transformers for each record alone, with its own loss."""
    tokenizer, config = AutoTokenizer.from_pretrained(folder), model.config
    for record in records:
        label = float(record["label"]) if config.num_labels == 1 else config.label2id[record["label"]]
        input_ids = tokenizer(record["text"], return_tensors="pt")["input_ids"]
        yield model(input_ids=input_ids, labels=torch.tensor([label]))


@pytest.mark.parametrize("case", CASES)
def test_gradients_equal_those_of_transformers(runs, case):
    run, records = runs[case], CASES[case][1]
    run.read()
    model = run.before(reward=True)
    outputs = transformers_outputs(model, run.model, records)
    run.assert_exact(model, torch.stack([output.loss for output in outputs]).mean())
    assert run.record["examples"] == len(records)


@pytest.mark.parametrize("case", [*EXPORTED, "merged"])
def test_the_pipeline_gives_the_scores_of_an_export(runs, commands_output, case):
    out = runs["lora" if case == "merged" else case].out
    classifier = pipeline("text-classification", str(out / ("merged" if case == "merged" else "final")), top_k=None)
    lines = [json.loads(line) for line in (out / "s.jsonl").read_text().splitlines()]
    # The batches are padded, so this also checks the pad token.
    for line, expected in zip(lines, classifier(HELD_OUT, batch_size=3), strict=True):
        if case.startswith("regression"):
            assert line["label"] == pytest.approx(expected[0]["score"], abs=1e-5)
        else:
            assert line["probabilities"] == pytest.approx({e["label"]: e["score"] for e in expected}, abs=1e-5)
            assert line["label"] == expected[0]["label"]


def test_the_evaluation_has_the_metrics_of_the_exported_classifier(runs):
    final = runs["full"].out / "final"
    model = AutoModelForSequenceClassification.from_pretrained(final)
    outputs = list(transformers_outputs(model, final, held_out("full")))
    counts = torch.zeros(3, 3, dtype=torch.int64)
    for record, output in zip(held_out("full"), outputs, strict=True):
        counts[sorted(NAMES).index(record["label"]), output.logits.argmax()] += 1
    (found,) = metrics(runs["full"].out, "eval_loss")
    assert found["eval_confusion_matrix"] == {"labels": sorted(NAMES), "counts": counts.tolist()}
    assert found["eval_accuracy"] == pytest.approx(counts.trace().item() / len(outputs))
    assert found["eval_loss"] == pytest.approx(torch.stack([output.loss for output in outputs]).mean().item(), rel=1e-5)
    assert "# A fine-tuned classifier" in (final / "README.md").read_text()


def test_the_evaluation_has_the_metrics_of_the_exported_regression(runs):
    final = runs["regression"].out / "final"
    outputs = transformers_outputs(reference.load(final, reward=True), final, held_out("regression"))
    predicted = torch.cat([output.logits[0] for output in outputs])
    expected = torch.tensor([record["label"] for record in held_out("regression")])
    (found,) = metrics(runs["regression"].out, "eval_loss")
    assert found["eval_loss"] == pytest.approx((predicted - expected).square().mean().item(), rel=1e-4)
    assert found["eval_mean_absolute_error"] == pytest.approx((predicted - expected).abs().mean().item(), rel=1e-4)
    assert found["eval_correlation"] == pytest.approx(torch.stack([predicted, expected]).corrcoef()[0, 1].item(), 1e-3)


def test_a_saved_classifier_brings_its_task_and_its_classes(runs, commands_output):
    evaluated, (in_training,) = (
        json.loads(commands_output.stdout.splitlines()[-1]),
        metrics(runs["lora"].out, "eval_loss"),
    )
    assert evaluated["confusion_matrix"] == in_training["eval_confusion_matrix"]
    assert evaluated["loss"] == pytest.approx(in_training["eval_loss"], rel=1e-5)
    further = AutoModelForSequenceClassification.from_pretrained(runs["lora"].out.parent / "further/final")
    assert further.config.id2label == dict(enumerate(sorted(NAMES)))


def test_the_model_card_loads_an_adapter_with_its_classes_wherever_it_is(runs, commands_output, tmp_path):
    moved = shutil.copytree(runs["lora"].out / "final", tmp_path / "moved")
    code = (moved / "README.md").read_text().partition("```python")[2].partition("```")[0]
    loaded = {}
    exec(code.replace("path/to/this/folder", str(moved)), loaded)
    logits = loaded["model"](**loaded["tokenizer"](HELD_OUT[0], return_tensors="pt")).logits[0]
    probabilities = {loaded["base"].config.id2label[n]: value for n, value in enumerate(logits.softmax(0).tolist())}
    first_line = json.loads((runs["lora"].out / "s.jsonl").read_text().splitlines()[0])
    assert probabilities == pytest.approx(first_line["probabilities"], abs=1e-5)


def test_macro_f1_averages_over_the_classes_that_are_expected_or_predicted():
    pairs = ["aa", "aa", "ab", "bb", "bc", "ba"]  # The class d does not occur, and c is only predicted.
    results = [{"expected_label": e, "predicted_label": p, "correct": e == p, "loss": 0} for e, p in pairs]
    # The precision and the recall are 2/3 and 2/3 for a, 1/2 and 1/3 for b, and 0 for c.
    assert Classification(labels=tuple("abcd")).summarize(results)["macro_f1"] == pytest.approx((2 / 3 + 0.4 + 0) / 3)
