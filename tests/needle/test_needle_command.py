"""The real command, against greedy generation by plain Transformers."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.needle.support import INSTRUCT, build, document_text, prompt_ids, save_stand_in
from tests.support import reference
from tests.support.ranks import Job, command, ulysft
from tests.support.tiny import tiny_model, write_jsonl
from tests.support.trained import commands

pytestmark = pytest.mark.slow
SMALL_GRID = ["--lengths=200,400", "--depths=3", "--repeats=1"]


def read(path):
    return json.loads(Path(path).read_text())


def test_each_cell_agrees_with_greedy_generation_by_a_real_model(tmp_path):
    grid = {"lengths": "320", "depths": "4", "kinds": "single,multi", "repeats": 1}
    options = [f"--{name}={value}" for name, value in grid.items()]
    ended = ulysft(1, "needle", *options, "--json", f"model.name={INSTRUCT}", f"output_dir={tmp_path}").expect()
    result = json.loads(ended.stdout)
    assert result == read(tmp_path / "needle/SmolLM2-135M-Instruct.json") and result["complete"]

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(INSTRUCT, dtype=torch.float32),
        AutoTokenizer.from_pretrained(INSTRUCT),
    )
    documents, vocabulary = build(INSTRUCT, **grid)
    generated, is_right = {}, {}
    for document in documents:
        for question in document.questions:
            needle = question.needle
            messages = [
                {"role": "user", "content": f"{document_text(document, vocabulary)}\n\n{needle.question}"},
                {"role": "assistant", "content": needle.answer_opening.rstrip()},
            ]
            prompt = tokenizer.apply_chat_template(messages, continue_final_message=True, return_tensors="pt")
            output = model.generate(**prompt, do_sample=False, max_new_tokens=8)
            cell = document.kind, question.depth
            generated[cell] = tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]).removeprefix(" ")
            is_right[cell] = re.findall(r"\w+", generated[cell])[0].lower() == needle.value.lower()
    assert {(cell["kind"], cell["depth"]): cell["accuracy"] for cell in result["cells"]} == is_right
    assert set(is_right.values()) == {True, False}
    for answer in result["answers"]:
        assert answer["predicted"] and generated[answer["kind"], answer["depth"]].startswith(answer["predicted"])


def test_two_ranks_answer_as_one_rank_and_transformers_do(tmp_path):
    model = save_stand_in(tmp_path / "model", INSTRUCT, initializer_range=0.5)  # Its choices depend on the context.

    def arguments(name, *settings):
        grid = ["--lengths=701", "--depths=5", "--repeats=3"]  # The second of two groups has no third document.
        return ["needle", *grid, f"--output={tmp_path / name}", f"model.name={model}", *settings]

    ulysft(1, *arguments("one")).expect()
    layouts = [arguments(f"sp{sp}", f"train.sequence_parallel={sp}") for sp in (1, 2)]
    Job(2, commands, layouts).wait(120).expect()
    alone = read(tmp_path / "one")
    for name in ("sp1", "sp2"):
        assert read(tmp_path / name) | {"results": ""} == alone | {"results": ""}

    # A random model gets no cell right, so it is the predicted tokens that show what was computed.
    documents, vocabulary = build(model, lengths="701", repeats=3)
    plain_model, expected = reference.load(model), {}
    for document in documents:
        for question in document.questions:
            logits = plain_model(torch.tensor([prompt_ids(document, question)]), logits_to_keep=1).logits
            expected[document.repeat, question.depth] = vocabulary.decode([int(logits.argmax())]).removeprefix(" ")
    assert {(answer["repeat"], answer["depth"]): answer["predicted"] for answer in alone["answers"]} == expected
    assert len(set(expected.values())) > 5


def count_passes_and_die_at(argv, fatal_tokens):
    from ulysft.zero.engine import Engine

    forward = Engine.__call__

    def counted(self, **inputs):
        tokens = inputs["batch"]["input_ids"].numel()
        if tokens >= fatal_tokens:
            os.kill(os.getpid(), signal.SIGKILL)
        print(tokens, flush=True)
        return forward(self, **inputs)

    Engine.__call__ = counted
    command(argv)


def test_a_column_takes_one_pass_and_a_kill_keeps_the_shorter_lengths(tiny, tmp_path):
    argv = ["needle", "--lengths=4Ki,1Ki,2Ki", "--depths=20", "--repeats=1", f"model.name={tiny}"]
    ended = Job(1, count_passes_and_die_at, [*argv, f"output_dir={tmp_path}"], 4096).wait().expect(-signal.SIGKILL)
    first_pass, second_pass = map(int, ended.stdout.split())
    assert 1024 < first_pass < 1024 + 20 * 40 and 2048 < second_pass < 2048 + 20 * 40
    result = read(tmp_path / "needle/tiny.json")
    assert [cell["length"] for cell in result["cells"]] == [1024] * 20 + [2048] * 20 and not result["complete"]


def test_the_settings_of_any_run_work_for_its_adapter_and_its_checkpoint(tiny, tmp_path):
    pairs = [{"prompt": f"Is it {number}?", "chosen": "Yes.", "rejected": "No."} for number in range(3)]
    pairs[0] |= {"split": "test", "topic": "numbers"}
    data_path, run, cache = write_jsonl(tmp_path / "pairs.jsonl", pairs), tmp_path / "run", tmp_path / "cache"
    settings = {
        "task": "dpo",
        "output_dir": str(run),
        "dpo": {"beta": 0.2},
        "model": {"name": tiny},
        "lora": {"r": 2},
        "data": {"train": data_path, "seq_len": 64, "cache_dir": str(cache), "share_context": False},
        "train": {"max_steps": 1, "lr": 1.0, "report_to": "none", "eval_group_by": ["topic"]},
    }
    config = tmp_path / "run.yaml"
    config.write_text(json.dumps(settings))
    needle = ["needle", f"--config={config}", *SMALL_GRID]
    Job(1, commands, [needle, ["train", f"--config={config}"]]).wait().expect()
    os.remove(data_path)
    cached = sorted(cache.iterdir())
    ended = Job(1, commands, [[*needle, f"model.name={run / 'final'}"], [*needle, f"model.name={run}"]]).wait().expect()

    before, adapter, checkpoint = (read(run / f"needle/{name}.json")["answers"] for name in ("tiny", "final", "run"))
    assert adapter == checkpoint != before
    assert [answer | {"predicted": ""} for answer in adapter] == [answer | {"predicted": ""} for answer in before]
    assert re.search(r"tokens +200 +400\n +0% +0% +0%\n +50% +0% +0%\n +100% +0% +0%\n +all", ended.stdout)
    assert sorted(cache.iterdir()) == cached and not list(run.glob(".export-*"))


def test_what_cannot_be_measured_is_refused_and_the_suggested_rope_works(tiny, tmp_path):
    short = [f"model.name={tiny}", "model.config={max_position_embeddings: 256}", f"output_dir={tmp_path}"]
    rope = "model.rope={rope_type: yarn, factor: 2}"
    (tmp_path / "taken.json").write_text("mine")
    attempts = [
        ["needle", *SMALL_GRID],
        ["needle", *SMALL_GRID, f"model.name={tiny_model(tmp_path / 'scorer', reward=True)}"],
        ["needle", *SMALL_GRID, f"model.name={tiny}", f"--output={tmp_path / 'taken.json'}"],
        ["needle", *SMALL_GRID, *short],
        ["needle", *SMALL_GRID, *short, rope],
    ]
    ended = Job(1, commands, attempts, [2, 2, 2, 2, 0]).wait().expect()
    for message in ("No model is given", "has a score head", "taken.json already exists", "at most 256", rope):
        assert message in ended.stderr
    assert (tmp_path / "taken.json").read_text() == "mine"
    assert [path.name for path in (tmp_path / "needle").iterdir()] == ["tiny.json"]


def test_the_result_of_a_run_s_export_goes_to_that_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_stand_in(tmp_path / "tuned/final", INSTRUCT)
    (tmp_path / "tuned/run.json").write_text("{}")
    ulysft(1, "needle", *SMALL_GRID, f"model.name={model}").expect()
    assert read(tmp_path / "tuned/needle/final.json")["complete"]
