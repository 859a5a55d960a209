"""Stores what a release writes and shows. Run it once for each new format, on that release's code:

    git archive COMMIT ulysft ds_configs examples pyproject.toml | tar -x -C /tmp/release
    cp -r tests /tmp/release && cd /tmp/release && python -m tests.release.record /tmp/format_N

format_1/ is from commit d349bf3. Never record it again: it stands for what users have on their disks.
"""

import json
import lzma
import shutil
import sys
from pathlib import Path

from tests.release import observe, program
from tests.support.ranks import Job, metrics, ulysft
from tests.support.tiny import tiny_model, tiny_tokenizer, write_jsonl

STEPS, SAVED = 6, 3
_TRAIN = {"max_steps": STEPS, "global_batch_size": 2, "save_every": SAVED, "lr": 0.01, "weight_decay": 0.1}
# name -> its data, and settings
RUNS = {
    "shared": ("questions.jsonl", {"data": {"share_context": True, "eval_fraction": 0.3}}),
    "lora": ("questions.jsonl", {"lora": {"r": 2, "modules_to_save": ["norm"]}}),
    "streamed": ("documents.jsonl.xz", {"task": "pretrain", "data": {"streaming": True, "seq_len": 24}}),
    "reward": ("pairs.jsonl", {"task": "reward", "ds_config": "zero2", "data": {"eval_fraction": 0.3}}),
}
# A store's name holds its files' paths and times. These rows have neither, and their model no tokenizer.
SYNTHETIC = ["data.train=mock:3", "data.seq_len=16"]


def arguments(folder, name):
    places = {"model.name": "model", "data.train": RUNS[name][0], "data.cache_dir": "cache", "output_dir": name}
    return [*(f"{key}={folder / place}" for key, place in places.items()), "--config", folder / f"{name}.yaml"]


def plan_keys(folder, *settings):
    ended = ulysft(1, "plan", "--json", "--gpus-per-node=2", *settings, *arguments(folder, "lora")).expect(0)
    return observe.json_keys(json.loads(ended.stdout))


def score_adapter(folder):
    data = [f"data.eval={folder}/questions.jsonl", f"data.cache_dir={folder}/cache", f"output_dir={folder}/scored"]
    return json.loads(ulysft(1, "eval", "--json", f"model.name={folder}/adapter", *data).expect(0).stdout)


def chat_arguments(folder):
    places = {
        "model.tokenizer": "tokenizer",
        "data.train": "data.jsonl",
        "data.cache_dir": "cache",
        "output_dir": "run",
    }
    given = [f"{key}={folder / 'chats' / place}" for key, place in places.items()]
    return [*given, f"model.name={folder}/model", *(f"train.{key}={value}" for key, value in _TRAIN.items())]


def record_chats(folder):
    """The template drops earlier thinking, and one record has a field that the release did not read."""
    (chats := folder / "chats").mkdir()
    tiny_tokenizer(chats / "tokenizer")
    (chats / "tokenizer/chat_template.jinja").write_text(
        "{% for m in messages %}{{ ' w3 ' if m.role == 'user' else ' w4 ' }}"
        "{{ m.content if loop.last else m.content.split('</think>')[-1] }}</s>{% endfor %}"
        "{% if add_generation_prompt %} w4 {% endif %}"
    )

    def turns(seed):
        answer = f"<think> w{seed} w9 </think> w{seed + 1} w8"
        return [{"role": "user", "content": f"w7 w{seed + 2}"}, {"role": "assistant", "content": answer}]

    talks = [{"messages": turns(seed) + turns(seed + 30)} for seed in range(10, 22)]
    write_jsonl(chats / "data.jsonl", [*talks, {"instruction": "w5", "output": "w6", "history": [["w7", "w8"]]}])
    ulysft(2, "train", *chat_arguments(folder)).expect(0)
    (chats / "losses.json").write_text(json.dumps([line["loss"] for line in metrics(chats / "run")]))
    for made_later in ("cache", "run/final", "run/tensorboard", f"run/checkpoints/step-{STEPS}"):
        shutil.rmtree(chats / made_later)


def record(folder):
    shape = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1}
    tiny_tokenizer(model := tiny_model(folder / "model", head_dim=4, tie_word_embeddings=True, **shape))
    write_jsonl(folder / "questions.jsonl", observe.questions())
    write_jsonl(folder / "pairs.jsonl", observe.pairs())
    lines = "".join(json.dumps(one, ensure_ascii=False) + "\n" for one in observe.documents())
    (folder / "documents.jsonl.xz").write_bytes(lzma.compress(lines.encode()))
    (scratch := folder / "scratch").mkdir()
    Job(1, program.main, model, folder / "questions.jsonl", scratch).wait().expect(0)

    expected = {"interface": observe.interface(), "losses": {}, "files": {}}
    expected["outputs"] = observe.outputs(model, folder / "questions.jsonl", scratch)
    expected["rows"] = {name: observe.rows(observe.row_settings(name, scratch, model)) for name in observe.ROW_CASES}
    for name, (_, settings) in RUNS.items():
        (folder / f"{name}.yaml").write_text(json.dumps(settings | {"train": _TRAIN | {"sequence_parallel": 2}}))
        ulysft(2, "train", *arguments(folder, name)).expect(0)
        run = folder / name
        expected["losses"][name] = [line["loss"] for line in metrics(run)]
        if (run / "eval").exists():
            expected["files"][name] = observe.run_files(run)
        if name == "lora":
            shutil.copytree(run / "final", folder / "adapter")
        for made_later in ("final", "eval", "tensorboard", f"checkpoints/step-{STEPS}"):
            shutil.rmtree(run / made_later, ignore_errors=True)
    record_chats(folder)
    expected["adapter"], expected["plan"] = score_adapter(folder), plan_keys(folder)

    shutil.copy(Path(model, "config.json"), scratch)
    for name, given in (("synthetic", [f"model.name={scratch}", *SYNTHETIC]), ("text", arguments(folder, "shared"))):
        ulysft(1, "prepare", *given, f"data.cache_dir={folder}/stores/{name}").expect(0)
    for name in ("scratch", "cache", "scored"):
        shutil.rmtree(folder / name)
    for lock in [*folder.rglob("*.lock")]:
        lock.unlink()
    sections = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (folder / "expected.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
