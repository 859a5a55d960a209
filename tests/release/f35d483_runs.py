"""The runs in f35d483/, which that release wrote, and the program that recorded them on its code:

    git archive f35d483 ulysft ds_configs examples pyproject.toml tests/support | tar -x -C /tmp/release
    cp -r tests/release /tmp/release/tests && cd /tmp/release && python -m tests.release.f35d483_runs /tmp/f35d483

Never record them again: they stand for what users have on their disks. Each run took six steps on two ranks, and was
then cut back to its third.
"""

import json
import lzma
import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from tests.support.ranks import metrics, ulysft
from tests.support.tiny import tiny_model, tiny_tokenizer, words, write_jsonl

STORED = Path(__file__).with_name("f35d483")
STEPS, SAVED = 6, 3
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt")
TINY = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
COMMON = [f"train.max_steps={STEPS}", f"train.save_every={SAVED}", "train.global_batch_size=2", "train.lr=0.01"]
# Each run's settings. Most of them read their data, or train, as later releases no longer do for a new run.
RUNS = {
    # It trains on the file that it evaluates, skips license.jsonl, and has a text with two markers.
    "full": ["data.train={folder}/notes", "data.eval={folder}/notes/february.jsonl", "data.packing=false"],
    # Its answers end in a token whose rows it does not train. It has a weight of 0.5, and a file in cp1252.
    "lora": [
        *("data.train=[{folder}/chats.jsonl,{folder}/french.csv]", "model.chat_template={folder}/chat.jinja"),
        *("lora.r=2", "model.rope={{rope_type: linear, factor: 2}}", "train.eval_every=2"),
    ],
    # It continues that run's adapter, and trains on a pair whose answers are the same.
    "dpo": ["task=dpo", "data.train={folder}/pairs.jsonl", "model.adapter={folder}/adapter", "data.packing=false"],
    "tree": [
        *("data.train={folder}/rollouts.jsonl", "data.eval={folder}/rollouts.jsonl", "data.share_context=tree"),
        *("train.eval_every=3", "train.keep_best=loss", "data.seq_len=24"),
    ],
    "stream": ["task=pretrain", "data.train={folder}/documents.jsonl", "data.streaming=true", "data.seq_len=16"],
    # Its tokens are not those of SmolLM2's tokenizer.json, and its held-out documents are trained on too.
    "smollm": [
        *("model.name={folder}/smollm_model", "data.train={folder}/lists.jsonl", "data.eval_fraction=0.25"),
        *("lora.r=2", "data.packing=false"),
    ],
}


def arguments(folder, name):
    places = [f"model.name={folder}/model", f"data.cache_dir={folder}/cache", f"output_dir={folder}/{name}"]
    return [*places, *COMMON, *(setting.format(folder=folder) for setting in RUNS[name])]


def unpack(folder):
    """Copies the stored runs to `folder`, and restores the large files. SmolLM2's own come from the hub."""
    shutil.copytree(STORED, folder)
    for packed in folder.rglob("*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    _fetch_smollm_tokenizer(folder / "smollm_model")
    saved = folder / f"smollm/checkpoints/step-{SAVED}/model"
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(folder / "smollm_model" / name, saved)
    rules = json.loads((saved / "tokenizer.json").read_text())
    vocabulary = json.loads((folder / "smollm_model/tokenizer.json").read_text())["model"]
    rules["model"] |= {key: vocabulary[key] for key in ("vocab", "merges")}
    Tokenizer.from_str(json.dumps(rules)).save(str(saved / "tokenizer.json"))
    return folder


def _fetch_smollm_tokenizer(folder):
    for name in SMOLLM_FILES:
        shutil.copyfile(hf_hub_download(SMOLLM, name), folder / name)


def _write_models(folder):
    tiny_tokenizer(tiny_model(folder / "model", tie_word_embeddings=True, **TINY))
    shape = TINY | {"vocab_size": 49_152, "bos_token_id": 1, "eos_token_id": 2}
    path = Path(tiny_model(folder / "smollm_model", tie_word_embeddings=True, **shape), "model.safetensors")
    weights = load_file(path)
    embeddings = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = embeddings[torch.arange(len(embeddings)) % 251]  # This compresses well.
    save_file(weights, path, metadata={"format": "pt"})
    _fetch_smollm_tokenizer(path.parent)


def _write_data(folder):
    (folder / "notes").mkdir()
    for number, name in enumerate(("january", "february", "license")):
        texts = [f"{words(5 + n, 9 * number + n)} ### Answer:{words(2, n)}" for n in range(4)]
        texts[0] += f"{words(3, number)} ### Answer:{words(2, number)}"
        write_jsonl(folder / f"notes/{name}.jsonl", [{"text": text} for text in texts])

    def chat(seed):
        answer = {"role": "assistant", "content": words(3, -seed), "weight": 0.5 if seed == 3 else 1}
        return {"messages": [{"role": "user", "content": words(4 + seed, seed)}, answer]}

    write_jsonl(folder / "chats.jsonl", [chat(seed) for seed in range(1, 9)])
    (folder / "french.csv").write_bytes("question,answer\nw5 café w6,w7 déjà\nw8,w9\n".encode("cp1252"))
    (folder / "chat.jinja").write_text(
        "{% for m in messages %}{{ ' w3 ' if m.role == 'user' else ' w4 ' }}{{ m.content }}<s>{% endfor %}"
        "{% if add_generation_prompt %} w4 {% endif %}"
    )
    pairs = [{"prompt": words(6, n), "chosen": words(2, 10 + n), "rejected": words(2, 10 + 2 * n)} for n in range(5)]
    write_jsonl(folder / "pairs.jsonl", pairs)
    rollouts = [{"prompt": words(8, n // 3), "completion": words(2, n // 2) + words(3, n)} for n in range(12)]
    write_jsonl(folder / "rollouts.jsonl", rollouts)
    write_jsonl(folder / "documents.jsonl", [{"text": words(9 + 7 * n % 23, n)} for n in range(14)])
    lists = [f"The {name} left the harbour with this cargo:\n\n1. rope\n\n2. {name} oil" for name in ("Gull", "Tern")]
    lists += [f"On pier {pier} they found:\n\n1. a lamp\n\n2. {pier} empty barrels" for pier in (12, 47)]
    asked = [(f"{word}?", text) for word in ("First", "Second", "Count") for text in lists]
    write_jsonl(folder / "lists.jsonl", [{"instruction": q, "input": text, "output": text[-12:]} for q, text in asked])


def _leave_out_smollm_files(folder):
    saved = folder / f"smollm/checkpoints/step-{SAVED}/model"
    rules = json.loads((saved / "tokenizer.json").read_text())
    rules["model"] |= {"vocab": {}, "merges": []}
    (saved / "tokenizer.json").write_text(json.dumps(rules))
    for path in (saved / "vocab.json", saved / "merges.txt", *(folder / "smollm_model" / n for n in SMOLLM_FILES)):
        path.unlink()
    weights = folder / "smollm_model/model.safetensors"
    weights.with_name(f"{weights.name}.xz").write_bytes(lzma.compress(weights.read_bytes()))
    weights.unlink()


def record(folder):
    folder.mkdir()
    _write_models(folder)
    _write_data(folder)
    expected = {}
    for name in RUNS:
        ulysft(2, "train", *arguments(folder, name)).expect(0)
        run = folder / name
        expected[name] = {key: [line[key] for line in metrics(run, key)] for key in ("loss", "eval_loss")}
        if name == "lora":
            shutil.copytree(run / "final", folder / "adapter")
        for made_later in ("final", "eval", "tensorboard", f"checkpoints/step-{STEPS}"):
            shutil.rmtree(run / made_later, ignore_errors=True)
        (run / ".lock").unlink()
    _leave_out_smollm_files(folder)
    shutil.rmtree(folder / "cache")
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
