"""`ulysft generate`, against Transformers' `generate` on each whole prompt alone."""

from functools import wraps
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from tests.data.support import ulysft
from tests.export.support import Trained
from tests.generation.support import NEW, generate
from tests.support import reference
from tests.support.tiny import MODELS, example, tiny_model, tiny_tokenizer, varied_examples, write_jsonl
from ulysft.generation.metrics import exact_match, token_f1
from ulysft.model.hf.generating import TokenGenerator

DOCUMENT = example(35, 0, 7)["input_ids"]
# Prompts that fork within a fork, one that begins another, the same one twice, and an example with three answers.
RECORDS = [
    *(example(41, 2, seed, DOCUMENT[:shared]) for seed, shared in enumerate((35, 12, 33, 35))),
    *varied_examples()[:5],
    *[example(34, 1, 9, DOCUMENT[:33])] * 2,
]


def prompts(records):
    for record in records:
        ids, labels = record["input_ids"], record["labels"]
        yield from (ids[:at] for at in range(1, len(ids)) if labels[at] != -100 and labels[at - 1] == -100)


def plainly(model, records):
    answers = []
    for ids in prompts(records):
        given = torch.tensor([ids])
        written = model.generate(input_ids=given, attention_mask=given * 0 + 1, max_new_tokens=NEW, do_sample=False)
        answers.append(written[0, len(ids) :].tolist())
    return answers


def written(results):
    return [[int(word.removeprefix("w")) for word in result["generated"].split()] for result in results]


def without_stop(answers, stops):
    return [answer[:-1] if answer[-1] in stops else answer for answer in answers]


@pytest.mark.slow
@pytest.mark.parametrize("family", MODELS)
def test_answers_are_those_of_the_whole_prompt(tmp_path, family, monkeypatch):
    """The last logits are compared too: a tiny model's first choices hardly depend on its document."""
    folder = tiny_model(tmp_path / "model", family)
    GenerationConfig(eos_token_id=5, pad_token_id=0).save_pretrained(folder)
    seen, plain = {}, TokenGenerator._generate

    def watched(self, ids, *arguments, **options):
        logits = []
        with self._model.register_forward_hook(lambda model, args, out: logits.append(out.logits[0, -1])):
            result = plain(self, ids, *arguments, **options)
        seen[tuple(ids[0].tolist())] = logits[0]
        return result

    monkeypatch.setattr(TokenGenerator, "_generate", watched)
    _, results = generate(tmp_path, folder, RECORDS)
    model = reference.load(folder).eval()
    for ids in prompts(RECORDS):
        expected = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1]
        torch.testing.assert_close(seen[tuple(ids)], expected, rtol=1e-4, atol=1e-4)
    assert written(results) == without_stop(plainly(model, RECORDS), [5])


def test_a_document_is_read_once_and_in_chunks(tmp_path, monkeypatch):
    from transformers import LlamaForCausalLM

    widths, forward = [], LlamaForCausalLM.forward
    monkeypatch.setattr(
        LlamaForCausalLM,
        "forward",
        wraps(forward)(lambda self, **given: widths.append(given["input_ids"].shape[1]) or forward(self, **given)),
    )
    documents = [example(100, 0, seed, [3 + seed])["input_ids"] for seed in range(2)]
    records = [example(104, 1, n, [*documents[n % 2], 10 + n]) for n in range(6)]  # not side by side in the file
    figures, results = generate(tmp_path, tiny_model(tmp_path / "model"), records, "--max-new-tokens=1")
    assert max(widths) == 7 and sum(widths) == figures["prompt_tokens_read"] == 2 * 100 + 6 * 3
    assert figures["prompt_tokens"] == 6 * 103
    assert [result["source"] for result in results] == [f"{tmp_path}/data.jsonl:{n}" for n in range(1, 7)]


def test_it_is_greedy_whatever_the_model_asks_and_scores_what_it_writes(tmp_path):
    folder = tiny_model(tmp_path / "model")
    candidates = [example(20, 1, seed) for seed in range(20)]
    varied = [
        one
        for one in zip(candidates, plainly(reference.load(folder), candidates), strict=True)
        if len({*one[1]}) == NEW
    ]
    stop = varied[0][1][2]
    records, answers = zip(varied[0], next(one for one in varied if stop not in one[1]), strict=True)
    GenerationConfig(do_sample=True, temperature=5.0, repetition_penalty=9.0, eos_token_id=stop).save_pretrained(folder)
    ids = [
        [*prompt, *answer]
        for prompt, answer in zip(prompts(records), (answers[0][:3], [answers[1][0], 0, stop]), strict=True)
    ]
    figures, results = generate(tmp_path, folder, [{"input_ids": x, "labels": [-100] * 19 + x[19:]} for x in ids])
    assert written(results) == [answers[0][:2], answers[1]]
    assert [(x["stopped"], x["exact_match"]) for x in results] == [(True, True), (False, False)]
    assert (figures["exact_match"], figures["cut_off"]) == (0.5, 1)
    assert figures["token_f1"] == pytest.approx((1 + 2 / (NEW + 2)) / 2)


def test_prompts_are_those_of_training(tmp_path):
    """Each turn of a chat, after the data's own earlier turns; and of a pair, the chosen answer."""
    folder = tiny_model(tmp_path / "model")
    tiny_tokenizer(folder)
    template = (
        "model.chat_template={% for m in messages %} {{ 'w4' if m.role == 'user' else 'w5' }} {{ m.content }} </s>"
        "{% endfor %}{% if add_generation_prompt %} w5 {% endif %}"
    )
    turns = [{"role": role, "content": f"w{10 + n}"} for n, role in enumerate(["user", "assistant"] * 2)]
    _, results = generate(tmp_path, folder, [{"messages": turns}], template)
    assert [(x["turn"], x["prompt_end"], x["expected"]) for x in results] == [
        (0, "w4 w10 </s> w5", "w11"),
        (1, "w4 w10 </s> w5 w11 </s> w4 w12 </s> w5", "w13"),
    ]
    pair = {"prompt": "w7 w8", "chosen": " w9", "rejected": [" w10", " w11"]}
    _, results = generate(tmp_path, folder, [pair], "task=dpo")
    assert [(x["prompt_end"], x["expected"]) for x in results] == [("w7 w8", "w9")]


@pytest.mark.parametrize("settings", [[], ["lora.r=4"], ["lora.r=4", "model.add_tokens=[<a>,<b>]"]])
def test_from_a_checkpoint_and_from_its_export(tmp_path, settings):
    base = tiny_model(tmp_path / "model")
    tiny_tokenizer(base)
    trained = Trained(base, *settings)
    model = reference.load(export := trained.export(), base=base if settings else None)
    records = [example(20, 1, seed, [96 + 2 * (len(settings) > 1)] * 19 * seed) for seed in range(2)]
    answers, decode = without_stop(plainly(model, records), [2]), AutoTokenizer.from_pretrained(export).decode
    assert answers[0] != plainly(reference.load(base), records[:1])[0]
    (tmp_path / "run/.export-killed/model").mkdir(parents=True)
    for name in (trained.checkpoint.path, export):
        assert [x["generated"] for x in generate(tmp_path, name, records)[1]] == [*map(decode, answers)]
    assert not list((tmp_path / "run").iterdir())


def test_a_later_result_is_not_given_the_adapter_that_the_settings_start_from(tmp_path):
    trained = Trained(base := tiny_model(tmp_path / "model"), "lora.r=4")
    adapter, merged = f"model.adapter={trained.export()}", trained.export("merged", merge=True)
    expected = generate(tmp_path, merged, RECORDS)[1]
    for name in (merged, trained.checkpoint.path, base):
        assert generate(tmp_path, name, RECORDS, adapter)[1] == expected
    assert generate(tmp_path, base, RECORDS)[1] != expected


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["task=reward"], "has no answers to generate"),
        (["--output={data}"], "exists"),
        (["--output={data}/x.jsonl"], "Cannot write"),
        (["--limit=0"], "--limit is '0'"),
        (["--prompt", " "], "Prompt 1 is ' '"),
        (["--samples=2", "--greedy"], "the same answer for each"),
        (["--samples=2", "sampling.temperature=0"], "the same answer for each"),
        (["--keep=best"], "needs a function"),
        (["--reward-function={data}.py:rate"], "Cannot read"),
        (["--served-model=x"], "sampling.server is not set"),
        (["model.name=runs/none/checkpoints/step-3"], "does not exist"),
    ],
)
def test_mistakes(tmp_path, more, message):
    data = write_jsonl(tmp_path / "data.jsonl", RECORDS)
    ended = ulysft("generate", f"model.name={tmp_path}", f"data.eval={data}", *(x.format(data=data) for x in more))
    assert ended.status == 2 and message in ended.err and "auth login" not in ended.err
    assert Path(data).read_text().count("\n") == len(RECORDS)


@pytest.mark.parametrize(
    ("generated", "expected", "exact", "f1"),
    [
        (" I72\n", "I72", True, 1),
        ("the Harbour master.", "The harbour master", False, 1),
        ("It is 3.5", "35", False, 0),
        ("a a b", "a c", False, 0.4),
        ("\u6771\u4eac\u90fd", "\u6771\u4eac\u3002", False, 0.8),
        ("", "A", False, 0),
        ("?", "?", True, 1),
    ],
)
def test_metrics(generated, expected, exact, f1):
    assert exact_match(generated, expected) == exact and token_f1(generated, expected) == pytest.approx(f1)
