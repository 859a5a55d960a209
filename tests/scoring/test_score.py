"""`ulysft score` against plain Transformers on each record alone, and killed and resumed."""

import json
import os
import signal

import pytest

from tests.support import reference
from tests.support.ranks import Job, command
from tests.support.tiny import example, tiny_model, tiny_tokenizer, words, write_jsonl
from tests.support.trained import commands
from ulysft.training.resumable_results import ResumableResults

# Packing puts these into rows in a different order than they have here.
ANSWERS = [example(5 + 7 * n % 31, 1 + n % 4, n) | {"id": f"record-{n}"} for n in range(12)]
SAMPLES = [
    {"prompt": words(10, n % 3), "completion": words(1 + n, 50 + n), "group": n % 3, "note": [n]} for n in range(9)
]
PAIR = {"prompt": SAMPLES[0]["prompt"], "chosen": SAMPLES[0]["completion"], "rejected": SAMPLES[3]["completion"]}
QUESTIONS = [{"question": words(2, n), "answer": words(3, 9 + n)} for n in range(3)]
DOCUMENT = words(20, 0)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def ids_of(text):
    return [int(word[1:]) for word in text.split()]


class Scorer:
    def __init__(self, folder):
        self.folder = folder
        self.models = {"language": tiny_model(folder / "lm"), "reward": tiny_model(folder / "reward", reward=True)}
        for model in self.models.values():
            tiny_tokenizer(model)

    def argv(self, name, model, records, *settings):
        data = self.folder / f"{name}-input.jsonl"
        if not data.exists():
            write_jsonl(data, records)
        common = [f"data.cache_dir={self.folder}/cache", f"output_dir={self.folder}/out", "data.seq_len=48"]
        return ["score", f"model.name={self.models[model]}", f"data.eval={data}", *common, *settings]

    def output(self, name):
        return f"--output={self.folder / name}.jsonl"

    def lines(self, name):
        return read_lines(self.folder / f"{name}.jsonl")


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    scorer = Scorer(tmp_path_factory.mktemp("score"))
    separate = [{"context": DOCUMENT, **question} for question in QUESTIONS]
    jobs = {
        "sp": ("language", ANSWERS, "train.sequence_parallel=2"),
        "dp": ("language", ANSWERS, "train.sequence_parallel=1", "train.micro_batch_size=2"),
        "questions": ("language", [{"context": DOCUMENT, "qa": QUESTIONS}, *separate]),
        "documents": ("language", [{"input_ids": ids_of(DOCUMENT)}], "task=pretrain"),
        "rewards": ("reward", [*SAMPLES, PAIR], "task=sft", "train.sequence_parallel=2", "data.share_context=tree"),
        "best": ("reward", SAMPLES, "--best"),
    }
    argvs = [scorer.argv(name, *job, scorer.output(name)) for name, job in jobs.items()]
    Job(2, commands, argvs).wait(300).expect(0)
    return scorer


@pytest.mark.parametrize("name", ["sp", "dp"])
def test_a_language_model_gives_each_answer_s_log_probability_in_the_order_of_the_input(scorer, name):
    model, lines = reference.load(scorer.models["language"]), scorer.lines(name)
    assert [line["id"] for line in lines] == [record["id"] for record in ANSWERS]
    expected = [-reference.token_losses(model, record)[0].sum().item() for record in ANSWERS]
    assert [line["log_prob"] for line in lines] == pytest.approx(expected, rel=1e-5)


def test_a_record_with_several_answers_gets_one_line(scorer):
    together, *separate = scorer.lines("questions")
    assert together["log_probs"] == pytest.approx([line["log_prob"] for line in separate], rel=1e-5)
    assert together["log_prob"] == pytest.approx(sum(together["log_probs"]))


def test_a_document_is_scored_as_a_whole(scorer):
    record = {"input_ids": ids_of(DOCUMENT), "labels": ids_of(DOCUMENT)}
    losses, _ = reference.token_losses(reference.load(scorer.models["language"]), record)
    assert [line["log_prob"] for line in scorer.lines("documents")] == pytest.approx([-losses.sum().item()], rel=1e-5)


def expected_rewards(scorer):
    model = reference.load(scorer.models["reward"], reward=True)
    eos = model.config.eos_token_id
    return [reference.score(model, [*ids_of(s["prompt"] + s["completion"]), eos]).item() for s in SAMPLES]


def test_a_reward_model_scores_an_answer_as_it_does_in_a_pair(scorer):
    *singles, pair = scorer.lines("rewards")
    expected = expected_rewards(scorer)
    assert [line["score"] for line in singles] == pytest.approx(expected, abs=1e-5)
    assert [pair["chosen_score"], pair["rejected_score"]] == pytest.approx([expected[0], expected[3]], abs=1e-5)


def test_best_keeps_the_whole_record_with_the_highest_score_of_each_group(scorer):
    rewards = expected_rewards(scorer)
    best = [max(range(group, len(SAMPLES), 3), key=rewards.__getitem__) for group in range(3)]
    assert best != [0, 1, 2]
    assert scorer.lines("best") == [SAMPLES[n] | {"score": pytest.approx(rewards[n], abs=1e-5)} for n in best]


def kill_after_steps(argv, steps):
    add, calls = ResumableResults.add, []

    def add_and_die(self, items):
        add(self, items)
        calls.append(items)
        if len(calls) == steps:
            os.kill(os.getpid(), signal.SIGKILL)

    ResumableResults.add = add_and_die
    command(argv)


def test_a_killed_command_resumes_on_other_ranks_and_scores_only_the_rest(scorer):
    argv = scorer.argv("sp", "language", ANSWERS)
    Job(1, kill_after_steps, argv, 2).wait(120).expect(-signal.SIGKILL)
    output = scorer.folder / "out/score/lm.jsonl"
    progress = output.with_name("lm.jsonl.progress")
    header, first, *others = progress.read_text().splitlines()
    number, (line,) = json.loads(first)
    marked = json.dumps([number, [line | {"log_prob": 1.0}]])  # Scoring this record again would lose the mark.
    progress.write_text("\n".join([header, marked, *others])[:-5])  # The kill has also cut the last line short.

    changed = [*argv, "train.precision=bf16", f"--output={output}"]
    ended = Job(2, commands, [changed, argv, [*argv, f"--output={output}"]], [2, 0, 2]).wait(180).expect(0)
    assert "these have changed since: train.precision" in ended.stderr and "already exists" in ended.stderr
    expected = [1.0 if index == number else line["log_prob"] for index, line in enumerate(scorer.lines("sp"))]
    assert [line["log_prob"] for line in read_lines(output)] == pytest.approx(expected, rel=1e-5)
    assert [path.name for path in output.parent.iterdir()] == [output.name]


def test_best_skips_empty_generations_and_takes_any_field_as_the_group(scorer):
    generated = [sample | {"generate_format": 1, "generated": sample["completion"]} for sample in SAMPLES[:2]]
    empty = generated[0] | {"completion": "", "generated": ""}
    by_note = [sample | {"topic": "all"} for sample in SAMPLES]
    argvs = [
        scorer.argv("empty", "reward", [empty, *generated], "--best", scorer.output("empty")),
        scorer.argv(
            "topic", "reward", by_note, "--best", "data.columns.group=topic", "task=classify", scorer.output("topic")
        ),
    ]
    assert "1 record (generated answer is empty)" in Job(1, commands, argvs).wait(120).expect(0).stderr
    assert [line["completion"] for line in scorer.lines("empty")] == [sample["completion"] for sample in SAMPLES[:2]]
    assert [line["score"] for line in scorer.lines("topic")] == pytest.approx([max(expected_rewards(scorer))], abs=1e-5)


@pytest.mark.parametrize("mapping", ["general", "per-source"])
def test_a_classifier_does_not_see_the_field_that_held_its_labels(scorer, mapping):
    records = [{"context": DOCUMENT, "question": words(2, n), "answer": ("w5", "w6")[n % 2]} for n in range(4)]
    score = scorer.argv("labelled", "language", records)
    out, label = scorer.folder / f"classifier-{mapping}", "data.columns.label=answer"
    train = ["train", *score[1:], "task=classify", label, score[2].replace("eval=", "train="), f"output_dir={out}"]
    if mapping == "per-source":
        path = score[2].partition("=")[2]
        train = [argument for argument in train if argument != label and not argument.endswith(path)]
        train.append(f"data.train=[{{path: {path}, columns: {{label: answer}}}}]")
    trained = [*score[1:], f"model.name={out / 'final'}"]
    argvs = [
        train,
        ["score", *trained, scorer.output(f"labelled-{mapping}")],
        ["eval", *trained, label, scorer.output(f"evaluated-{mapping}")],
    ]
    Job(1, commands, argvs).wait(120).expect(0)
    for scored, evaluated in zip(
        scorer.lines(f"labelled-{mapping}"), scorer.lines(f"evaluated-{mapping}"), strict=True
    ):
        assert scored["tokens"] == evaluated["tokens"] == 22
        assert scored["probabilities"] == pytest.approx(evaluated["probabilities"])


def test_best_is_refused_without_groups_or_a_score_head(scorer):
    argvs = [scorer.argv("sp", model, ANSWERS, "--best") for model in ("language", "reward")]
    said = Job(1, commands, argvs, [2, 2]).wait(120).expect(0).stderr
    assert "--best needs a reward model" in said and "sp-input.jsonl:1: The record has no field 'group'" in said
