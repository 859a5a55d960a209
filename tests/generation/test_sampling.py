"""Sampling, rejection sampling and resuming, through the command."""

import json
import os
import signal
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch

from tests.data.support import ulysft
from tests.generation.support import NEW, arguments, generate, model_with_words, read_lines
from tests.support import ranks, reference
from tests.support.tiny import tiny_model, words
from ulysft import load_config
from ulysft.config.loading import to_yaml
from ulysft.generation import decoding
from ulysft.generation.prompts import Decoding
from ulysft.model.hf.generating import TokenGenerator

# Two documents with several questions each, which share prefixes of different lengths.
RECORDS = [{"id": n, "prompt": words(20 - n, n % 2) + words(3, n)} for n in range(7)]
RATE = """
def rate(prompts, completions, favorite):
    assert all(prompt.startswith(" w") for prompt in prompts)
    return [-abs(len(text) - length) for text, length in zip(completions, favorite)]
"""


def token_ids(text):
    return [{"<unk>": 0, "<s>": 1}.get(word) if "<" in word else int(word[1:]) for word in text.split()]


@torch.no_grad()
def sample_plainly(model, prompt_ids, seed, temperature):
    """Sample by the inverse of the cumulative distribution, with a whole forward pass for each token."""
    written = []
    for draw in np.random.Generator(np.random.PCG64(seed)).random(NEW):
        logits = model(input_ids=torch.tensor([prompt_ids + written]), use_cache=False).logits[0, -1]
        token = int(((logits / temperature).softmax(0).cumsum(0) <= draw).sum())
        if token == 2:
            break
        written.append(token)
    return written


@pytest.mark.parametrize("batch_tokens", [1, 60, 32768], ids=["in turn", "in pairs", "together"])
@pytest.mark.parametrize(
    "family",
    ["llama", pytest.param("gemma3", marks=pytest.mark.slow), pytest.param("qwen3_next", marks=pytest.mark.slow)],
)
def test_samples_are_those_of_the_whole_prompt_which_is_read_once(tmp_path, family, batch_tokens, monkeypatch):
    folder, records = model_with_words(tmp_path, family), [*RECORDS[:3], {"prompt": "w9"}]
    monkeypatch.setattr(decoding, "MAX_BATCH_TOKENS", batch_tokens)
    first_widths, plain = [], TokenGenerator._generate

    def watched(self, ids, mask, cache, **options):
        first_widths.append(ids.shape[1] - int(cache.get_seq_length()) if "logits_processor" in options else 1)
        return plain(self, ids, mask, cache, **options)

    monkeypatch.setattr(TokenGenerator, "_generate", watched)
    _, lines = generate(tmp_path, folder, records, "--samples=3", "sampling.temperature=0.3", "train.seed=5")
    model, seeds = reference.load(folder).eval(), Decoding(None, 3, 5, NEW, [])
    assert [token_ids(line["generated"]) for line in lines] == [
        sample_plainly(model, token_ids(record["prompt"]), seeds.seed_of_sample(index, sample), 0.3)
        for index, record in enumerate(records)
        for sample in range(3)
    ]
    assert set(first_widths) == {1} and list(Counter(line["group"] for line in lines).values()) == [3] * 4


def test_only_a_setting_of_the_users_turns_sampling_on(tmp_path):
    folder = model_with_words(tmp_path)

    def answers(*more):
        return [line["generated"] for line in generate(tmp_path, folder, RECORDS[:3], *more)[1]]

    greedy, sampled = answers(), answers("sampling.temperature=1")
    assert greedy != sampled != answers("sampling.temperature=1", "train.seed=1")
    assert answers("sampling.top_p=1") == sampled == answers("--samples=2")[::2]
    assert answers("sampling.top_p=0.0001") == answers("sampling.temperature=0") == greedy
    assert answers("sampling.temperature=1", "--greedy") == greedy
    (tmp_path / "saved.yaml").write_text(to_yaml(load_config({"model.name": folder})))
    assert answers("--config", tmp_path / "saved.yaml") == greedy


def test_prompts_need_no_data_and_their_whole_answers_are_printed(tmp_path):
    given = ["generate", f"model.name={model_with_words(tmp_path, eos_token_id=0)}", f"output_dir={tmp_path}"]
    one = ulysft(*given, "--prompt", "w5 w6", "sampling.max_new_tokens=40")
    (line,) = read_lines(tmp_path / "generate/model.jsonl")
    assert one.out == line["generated"] + "\n" and len(one.out.split()) == 40 and "demo.yaml" not in one.err
    two = ulysft(*given, "--prompt", "w7", "--prompt", "w5 w6", "sampling.max_new_tokens=40")
    assert two.out.endswith(f"--- prompt:2, sample 1\n{one.out}")


def test_rejection_sampling_keeps_the_correct_or_the_best_answers_and_training_reads_them(tmp_path):
    folder, samples = model_with_words(tmp_path, eos_token_id=list(range(2, 22))), "--samples=12"
    (tmp_path / "rate.py").write_text(RATE)
    function = f"--reward-function={tmp_path}/rate.py:rate"
    records = [{"prompt": record["prompt"], "favorite": 3 + 4 * record["id"]} for record in RECORDS[:2]]
    metrics, every = generate(tmp_path, folder, records, samples, function)
    groups = [every[:12], every[12:]]
    usable = [[line for line in group if line["stopped"] and line["generated"]] for group in groups]
    assert metrics["cut_off"] and all(0 < len(group) < 12 for group in usable) and "exact_match" not in metrics
    assert [line["reward"] for line in groups[1]] == [-abs(len(line["generated"]) - 7) for line in groups[1]]
    online = ["task=grpo", f"grpo.reward={tmp_path}/rate.py:rate"]
    for settings in ([function], online):
        best = generate(tmp_path, folder, records, samples, "--keep=best", *settings)[1]
        assert best == [max(group, key=lambda line: line["reward"]) for group in usable]

    # The second prompt expects the text of an answer that is cut off, which must not count as correct.
    expected = [usable[0][-1]["generated"], next(line["generated"] for line in groups[1] if not line["stopped"])]
    answered = [record | {"completion": f" {text}"} for record, text in zip(records, expected, strict=True)]
    metrics, correct = generate(tmp_path, folder, answered, samples, "--keep=correct")
    assert [line["completion"] for line in correct] == [f" {expected[0]}"]
    assert (metrics["examples"], metrics["kept"], metrics["any_exact_match"]) == (24, 1, 1)
    inspected = ulysft(
        "inspect", f"model.name={folder}", f"data.train={tmp_path}/out.jsonl", f"data.cache_dir={tmp_path}"
    )
    assert inspected.status == 0 and "Unused" not in inspected.err + inspected.out

    (tmp_path / "out.jsonl").unlink()
    assert "no prompt has an expected answer" in ulysft(*arguments(tmp_path, folder, records, "--keep=correct")).err


@pytest.fixture
def stop_after(monkeypatch):
    """Makes the next job get a SIGTERM after this many prompts."""
    plain = decoding.Decoder.answers

    def arrange(count):
        def interrupted(self, prompts, done):
            monkeypatch.setattr(decoding.Decoder, "answers", plain)
            yield from islice(plain(self, prompts, done), count)
            signal.raise_signal(signal.SIGTERM)

        monkeypatch.setattr(decoding.Decoder, "answers", interrupted)

    return arrange


@pytest.mark.parametrize("count", [2, 5])
def test_a_stopped_job_resumes_with_the_same_arithmetic(tmp_path, stop_after, count, monkeypatch):
    folder, calls, plain = model_with_words(tmp_path), [], TokenGenerator._generate

    def watched(self, ids, mask, cache, **options):
        calls.append((cache.get_seq_length(), ids.tolist()))
        return plain(self, ids, mask, cache, **options)

    monkeypatch.setattr(TokenGenerator, "_generate", watched)
    whole_metrics, whole = generate(tmp_path, folder, RECORDS, "--samples=2")
    whole_calls, argv = list(calls), arguments(tmp_path, folder, RECORDS, "--samples=2")
    (tmp_path / "out.jsonl").unlink()
    stop_after(count)
    stopped = ulysft(*argv)
    assert (
        stopped.status == 143 and "incomplete" in stopped.err and len(read_lines(tmp_path / "out.jsonl")) == 2 * count
    )

    calls.clear()
    metrics = json.loads(ulysft(*argv).out)
    assert read_lines(tmp_path / "out.jsonl") == whole and not list(tmp_path.glob("*.progress"))
    assert metrics.pop("prompt_tokens_read") < whole_metrics.pop("prompt_tokens_read") and metrics == whole_metrics
    assert [call for call in calls if call not in whole_calls] == []


def test_a_changed_job_is_not_mixed_with_an_unfinished_one(tmp_path, stop_after):
    folder = model_with_words(tmp_path)
    stop_after(1)
    ulysft(*arguments(tmp_path, folder, RECORDS, "--samples=2"))
    changes = {"train.seed": "train.seed=1", "sampling.top_p": "sampling.top_p=0.5", "the prompts": "--limit=3"}
    for name, change in changes.items():
        assert f"changed since: {name}" in ulysft(*arguments(tmp_path, folder, RECORDS, "--samples=2", change)).err
    tiny_model(folder, initializer_range=0.3)
    assert "changed since: the weights" in ulysft(*arguments(tmp_path, folder, RECORDS, "--samples=2")).err


def generate_until_killed(argv):
    plain = decoding.Decoder.answers

    def killed(self, prompts, done):
        yield from islice(plain(self, prompts, done), 3)
        os.kill(os.getpid(), signal.SIGKILL)

    decoding.Decoder.answers = killed
    ranks.command(argv)


@pytest.mark.slow
def test_a_killed_job_finds_its_own_file_again(tmp_path):
    folder = model_with_words(tmp_path)
    whole = generate(tmp_path, folder, RECORDS, "--samples=2")[1]
    argv = [str(word) for word in arguments(tmp_path, folder, RECORDS, "--samples=2")]
    del argv[argv.index("--output") : argv.index("--output") + 2]
    ranks.Job(1, generate_until_killed, argv).wait(120)
    assert "has answered 3 of the 7 prompts" in ulysft(*argv).err
    assert [read_lines(path) for path in (tmp_path / "run/generate").iterdir()] == [whole]
