"""Runs on several kinds of data at once, and on reasoning chats, through the real command on two ranks."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.data.support import ulysft as ulysft_in_process
from tests.support import reference
from tests.support.ranks import Job, metrics
from tests.support.runs import in_small_windows
from tests.support.tiny import tiny_model, tiny_tokenizer, words, write_jsonl
from tests.support.trained import LORA, Trained, commands, train_together

pytestmark = pytest.mark.slow

# Like the templates of reasoning models, this one keeps only the thinking of the last turn.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %} w3 {{ m.content }} w4 {% else %}"
    "{% if loop.last and m.reasoning_content %} w5 {{ m.reasoning_content }} w6 {% endif %}{{ m.content }} </s>"
    "{% endif %}{% endfor %}"
)
TRANSFORM = """
def keep_verified(record):
    return record if record.pop("verified") else None
"""
STEPS = 10


def chat_model(folder, name="llama"):
    model = tiny_model(folder / "model", name)
    tiny_tokenizer(model)
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    return model


def reasoning_chat(turns, seed):
    messages = []
    for turn in range(100 * seed, 100 * seed + turns):
        messages.append({"role": "user", "content": words(4, turn).strip()})
        answer, thinking = words(2, -turn - 1).strip(), words(3, turn + 50).strip()
        messages.append({"role": "assistant", "content": answer, "reasoning_content": thinking})
    return {"messages": messages}


def train_each(argvs):
    return Job(2, in_small_windows, commands, [["train", *argv] for argv in argvs]).wait(240).expect(0)


def cut_back(run, copy, step):
    """Copy a finished run as it was soon after it had saved `step`."""
    shutil.copytree(run, copy)
    shutil.rmtree(copy / "final")
    for checkpoint in (copy / "checkpoints").glob("step-*"):
        if int(checkpoint.name.removeprefix("step-")) > step:
            shutil.rmtree(checkpoint)


def assert_same_run(resumed, whole):
    for key in ("step", "examples", "tokens", "loss"):
        assert [line[key] for line in metrics(resumed)] == [line[key] for line in metrics(whole)]
    weights, expected = (load_file(run / "final/model.safetensors") for run in (resumed, whole))
    torch.testing.assert_close(weights, expected, rtol=0, atol=0)


def write_mixture(folder):
    (folder / "code/src").mkdir(parents=True)
    for number, name in enumerate(["Makefile", "src/main.c", "src/lamp.rs", "src/tide.py"]):
        (folder / "code" / name).write_text(words(20 + 25 * number, number))
    (folder / "code/logo.png").write_bytes(b"\x89PNG\0")
    (folder / "prepare.py").write_text(TRANSFORM)
    nested = [
        {"task": {"text": words(6, n)}, "tries": [{"text": words(3, -n)}], "verified": n % 3 > 0} for n in range(15)
    ]
    texts = [{"text": words(9, n)} for n in range(9)]
    sources = [
        {"path": str(write_jsonl(folder / "chats.jsonl", [reasoning_chat(3, n) for n in range(5)])), "weight": 2},
        {"path": str(write_jsonl(folder / "texts.jsonl", texts)), "marker": None, "weight": 0.5},
        {
            "path": str(write_jsonl(folder / "nested.jsonl", nested)),
            "columns": {"question": "task.text", "answer": "tries.0.text"},
            "transform": f"{folder}/prepare.py:keep_verified",
        },
        {"path": str(folder / "code"), "documents": "files"},
    ]
    settings = {
        "model": {"name": str(chat_model(folder))},
        "data": {"train": sources, "seq_len": 48, "cache_dir": str(folder / "cache")},
        "train": {"max_steps": STEPS, "global_batch_size": 4, "save_every": 1, "keep_checkpoints": STEPS, "lr": 0.01},
    }
    (folder / "mixture.yaml").write_text(yaml.safe_dump(settings))
    return folder / "mixture.yaml"


def test_a_mixture_from_one_file_resumes_exactly_cached_and_streamed(tmp_path):
    config = write_mixture(tmp_path)
    kinds = {"cached": ["data.streaming=false"], "streamed": ["data.streaming=true", "train.epochs=3"]}

    def argv(kind, name):
        return [f"--config={config}", *kinds[kind], f"output_dir={tmp_path / name}"]

    started = train_each([argv(kind, kind) for kind in kinds])
    assert started.stderr.count("Source: ") == 8 and started.stderr.count("1 binary file") == 2
    resumes = [(kind, step) for kind in kinds for step in (3, 8)]
    for kind, step in resumes:
        assert len(metrics(tmp_path / kind)) == STEPS
        cut_back(tmp_path / kind, tmp_path / f"{kind}-{step}", step)
    resumed = train_each([argv(kind, f"{kind}-{step}") for kind, step in resumes])
    assert resumed.stderr.count("Resuming from") == len(resumes)
    for kind, step in resumes:
        assert_same_run(tmp_path / f"{kind}-{step}", tmp_path / kind)


def test_a_run_that_was_saved_without_trees_resumes_with_its_own_rows(tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [reasoning_chat(4, n) for n in range(4)])
    common = [f"model.name={chat_model(tmp_path)}", f"data.train={data}", f"data.cache_dir={tmp_path}/cache"]
    common += ["train.max_steps=3", "train.save_every=1", "train.keep_checkpoints=3", "train.global_batch_size=2"]
    train_each([[*common, f"output_dir={tmp_path}/whole", "data.share_context=false"]])
    cut_back(tmp_path / "whole", tmp_path / "resumed", 1)
    train_each([[*common, f"output_dir={tmp_path}/{name}"] for name in ("resumed", "new")])
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert metrics(tmp_path / "new")[0]["tokens"] < metrics(tmp_path / "whole")[0]["tokens"]


def test_dpo_scores_the_later_epochs_of_a_stream_with_a_fractional_weight(tmp_path):
    pairs = [{"prompt": [3, 4, 10 + n], "chosen": [5], "rejected": [6]} for n in range(8)]
    argv = ["task=dpo", f"model.name={tiny_model(tmp_path / 'model')}", f"output_dir={tmp_path}/run"]
    argv += [f"data.train={write_jsonl(tmp_path / 'pairs.jsonl', pairs)}", "data.weights=[0.5]", "data.streaming=true"]
    argv += [
        "data.seq_len=16",
        "data.packing=false",
        "train.global_batch_size=2",
        "train.epochs=2",
        "train.max_steps=4",
    ]
    train_each([[*argv, "train.lr=1e-9"]])
    # The model has hardly moved, so a pair has a margin of 0 only if the reference has scored it.
    assert [line["reward_margin"] for line in metrics(tmp_path / "run")] == pytest.approx([0] * 4, abs=1e-5)


def test_reasoning_chats_have_the_gradients_of_each_turn_alone(tmp_path):
    chats = [reasoning_chat(5, 1), reasoning_chat(1, 2), reasoning_chat(3, 3)]
    runs = []
    for name, settings in {"llama": ["data.seq_len=56"], "qwen3_5": [LORA]}.items():
        folder = tmp_path / name
        runs.append(Trained(folder, chat_model(folder, name), chats, 1, 2, "zero3_ulysses", *settings, main=None))
    train_together(2, runs)
    for run in runs:
        run.read()
        examples = [json.loads(line) for line in ulysft_in_process("inspect", "--json", *run.argv).out.splitlines()]
        model = run.before()
        run.assert_exact(model, reference.answer_loss(model, examples))
        assert run.record["examples"] == len(examples) == 9
        without_trees = ulysft_in_process("prepare", "--json", *run.argv, "data.share_context=false")
        assert run.record["tokens"] < json.loads(without_trees.out)["train"]["tokens"]
