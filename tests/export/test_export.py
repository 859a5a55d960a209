"""An export gives the same tokens and logits under Transformers 4.57, which many servers pin, as under 5."""

import copy
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForSequenceClassification

import ulysft as package
from tests.export.support import as_published, read_by_version_4
from tests.support import reference, served
from tests.support.published_tokenizers import VOCAB, save_processor, save_tokenizer
from tests.support.ranks import Job, ulysft
from tests.support.records import with_changed_run
from tests.support.tiny import tiny_model, write_jsonl
from ulysft.checkpoint.format import Checkpoint, list_checkpoints
from ulysft.export.exporter import export

pytestmark = pytest.mark.slow

LORA, REWARD = "lora.r=4", "task=reward"
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA_3 = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 3e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
# name -> family, tokenizer, RoPE. No theta is its family's default, which Transformers 4 would fall back on.
BASES = {
    "llama2": ("llama", "llama2", {"rope_theta": 700.0}),
    "llama3": ("llama", "llama3", LLAMA_3 | {"rope_theta": 5e5, "original_max_position_embeddings": 32}),
    "mistral": ("mistral", "llama2", {"rope_theta": 1e6}),
    "qwen2": ("qwen2", "qwen", {"rope_theta": 1e6}),
    "qwen3": ("qwen3", "qwen", {"rope_theta": 5e6}),
    "gemma3": ("gemma3", "gemma", GEMMA_3),
    "multimodal": ("gemma3_multimodal", "gemma", GEMMA_3),
}
YARN = "model.rope={rope_type: yarn, factor: 16}"
LONGROPE = "model.rope={rope_type: longrope, factor: 2, short_factor: [1, 2, 3, 4], long_factor: [2, 4, 6, 8], "
LONGROPE += "original_max_position_embeddings: 120, max_position_embeddings: 4096}"
TEMPLATE = "{% for m in messages %}{{ m.role }} writes {{ m.content }}{{ eos_token }}{% endfor %}"
# name -> base, settings. An adapter is merged.
RUNS = {
    **{base: (base, []) for base in BASES},
    **{f"{base} yarn merged": (base, [YARN, LORA]) for base in BASES},
    "llama2 longrope": ("llama2", [LONGROPE]),
    "qwen2 linear": ("qwen2", ["model.rope={rope_type: linear, factor: 4}"]),
    "mistral dynamic": ("mistral", ["model.rope={rope_type: dynamic, factor: 4}"]),
    "multimodal untied": ("multimodal", [LORA, "lora.modules_to_save=[embed_tokens]"]),
    "another tokenizer": ("qwen3", ["model.tokenizer={instruct}"]),
    **{f"{base} own template": (base, [f"model.chat_template={TEMPLATE}"]) for base in ("llama2", "multimodal")},
    **{f"{base} reward": (base, [REWARD]) for base in ("llama2", "llama3", "qwen2", "multimodal")},
    "qwen3 reward merged": ("qwen3", [REWARD, LORA]),
}
# name -> run, and whether its base is at hand. Their checkpoints are made to look like those of release 0.1.0.
RELEASED = {
    "released": ("llama3", True),
    "released multimodal": ("multimodal", True),
    "released with another tokenizer": ("another tokenizer", True),
    "released without its base": ("gemma3", False),
    "released reward without its base": ("qwen2 reward", False),
}


def train_all(runs):
    for argv in runs:
        package.train(package.load_config(None, argv))


class Exports:
    def __init__(self, folder):
        self.folder, self.paths = folder, {}
        for name, (family, form, rope) in BASES.items():
            self.base(name).mkdir()
            ids = save_tokenizer(self.base(name), form) | ({} if form == "gemma" else {"pad_token_id": None})
            shape = {"vocab_size": VOCAB, "max_position_embeddings": 256, "rope_parameters": copy.deepcopy(rope)}
            tiny_model(self.base(name), family, **shape, **ids)
        save_processor(self.base("multimodal"))
        as_published(self.base("multimodal"))
        self.base("instruct").mkdir()
        save_tokenizer(self.base("instruct"), "qwen", role_mark=" says")
        Job(1, train_all, [self._argv(name) for name in RUNS]).wait(500).expect(0)
        for name, (_, settings) in RUNS.items():
            self.paths[name] = folder / name / ("merged" if LORA in settings else "final")
            if LORA in settings:
                export(self.checkpoint(name), self.paths[name], merge=True)
        for name, (run, with_base) in RELEASED.items():
            self.paths[name] = self._as_released(name, run, with_base)

        with torch.no_grad():
            self.new = {name: served.read(path) for name, path in self.paths.items()}

    def base(self, name):
        return self.folder / f"base-{name}"

    def tokenizer_of(self, name):
        run = RELEASED.get(name, [name])[0]
        return self.base("instruct" if run == "another tokenizer" else RUNS[run][0])

    def checkpoint(self, name):
        return Checkpoint.read(list_checkpoints(self.folder / name / "checkpoints")[0])

    def _argv(self, name):
        base, settings = RUNS[name]
        record = {"prompt": "who signed it?"}
        record |= (
            {"chosen": " the master", "rejected": " a log"} if REWARD in settings else {"completion": " the master"}
        )
        data = write_jsonl(self.folder / f"{name}.jsonl", [record])
        settings = [arg.replace("{instruct}", str(self.base("instruct"))) for arg in settings]
        given = [f"model.name={self.base(base)}", f"data.train={data}", f"data.cache_dir={self.folder}/cache"]
        return [*given, f"output_dir={self.folder / name}", "ds_config=zero2", "train.lr=1e-2", *settings]

    def _as_released(self, name, run, with_base):
        """That release saved the tokenizer with Transformers 5, and no processor."""
        path = shutil.copytree(self.checkpoint(run).path, self.folder / name / "checkpoint")
        for file in (path / "model").iterdir():
            if file.name not in ("config.json", "generation_config.json"):
                file.unlink()
        transformers.AutoTokenizer.from_pretrained(self.tokenizer_of(name)).save_pretrained(path / "model")
        checkpoint = Checkpoint.read(path)
        checkpoint = with_changed_run(checkpoint, base=str(self.folder / "moved"))
        export(checkpoint, path.with_name("out"), base=str(self.base(RUNS[run][0])) if with_base else None)
        return path.with_name("out")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return Exports(tmp_path_factory.mktemp("exports"))


@pytest.fixture(scope="module")
def old(exports):
    return dict(zip(exports.paths, read_by_version_4(exports.paths.values(), exports.folder / "4.pt"), strict=True))


@pytest.mark.parametrize("name", [*RUNS, *RELEASED])
def test_transformers_4_and_5_give_the_same_tokens_and_logits(exports, old, name):
    found, expected, template = old[name], exports.new[name], TEMPLATE if "own template" in name else None
    as_tokenizer_json = served.tokens(exports.tokenizer_of(name), template, transformers.PreTrainedTokenizerFast)[1]
    assert found["tokens"] == expected["tokens"] == as_tokenizer_json
    torch.testing.assert_close(found["logits"], expected["logits"], rtol=1e-4, atol=1e-4)
    assert found.get("written") == expected.get("written")
    assert found.get("processor") == expected.get("processor")
    assert found.get("processor") == (["Gemma3Processor", 8] if "multimodal" in name else None)


@pytest.mark.parametrize("name", [name for name in RUNS if "reward" not in name])
def test_the_keys_for_transformers_4_change_nothing_under_5(exports, name):
    config = transformers.AutoConfig.from_pretrained(exports.checkpoint(name).path / "model")
    if name == "multimodal untied":
        config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    model = reference.load(exports.paths[name], config=config)
    logits = model(input_ids=torch.tensor(exports.new[name]["tokens"][:1])).logits[0]
    torch.testing.assert_close(logits, exports.new[name]["logits"][0])


@pytest.mark.parametrize("name", ["llama3", "qwen2", "gemma3", "multimodal", "released", "released multimodal"])
def test_the_bases_own_files_are_carried_over(exports, name):
    own = [file for file in exports.tokenizer_of(name).glob("*.json") if "token" in file.name or "proc" in file.name]
    assert len(own) == (5 if "multimodal" in name else 3)
    assert all((exports.paths[name] / file.name).read_bytes() == file.read_bytes() for file in own)


@pytest.mark.parametrize(
    ("name", "pad"),
    [
        ("llama2 reward", "<unk>"),
        ("llama3 reward", "<|reserved_special_token_0|>"),
        ("qwen2 reward", "<|fim_pad|>"),  # the tokenizer's own is the EOS, which is what training scored
        ("multimodal reward", "<pad>"),
        ("qwen3 reward merged", "<|fim_pad|>"),
        ("released reward without its base", "<|fim_pad|>"),
    ],
)
def test_a_reward_model_scores_a_padded_batch_as_training_scored_each_text(exports, old, name, pad):
    assert transformers.AutoTokenizer.from_pretrained(exports.paths[name]).pad_token == pad
    trained = transformers.AutoConfig.from_pretrained(exports.checkpoint(RELEASED.get(name, [name])[0]).path / "model")
    model = reference.load(exports.paths[name], reward=True, config=trained)
    alone = [reference.score(model, ids)[None] for ids in exports.new[name]["tokens"]]
    assert len({len(ids) for ids in exports.new[name]["tokens"]}) == 3
    for found in (exports.new[name], old[name]):
        for side in ("left", "right"):
            torch.testing.assert_close(found[side], alone, rtol=1e-4, atol=1e-4)


def test_a_reward_adapter_scores_a_padded_batch_when_it_is_given_the_pad_token(exports):
    final, merged = exports.folder / "qwen3 reward merged/final", exports.new["qwen3 reward merged"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    model = AutoPeftModelForSequenceClassification.from_pretrained(
        final, num_labels=1, pad_token_id=tokenizer.pad_token_id
    )
    scores = model(**tokenizer.pad({"input_ids": merged["tokens"]}, return_tensors="pt")).logits
    torch.testing.assert_close(list(scores), merged["logits"], rtol=1e-4, atol=1e-4)


def test_a_checkpoint_that_the_release_saved_gets_the_keys_too(tmp_path):
    stored = Path(__file__).parents[1] / "release/format_1/token_ids"
    ulysft(1, "export", stored / "run", tmp_path / "out").expect(0)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (config["rope_parameters"]["rope_theta"], None)


class Gated(BaseHTTPRequestHandler):
    """A simulated hub, for a job that has no token."""

    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD


def test_a_gated_models_files_come_from_the_cache(tmp_path):
    repository, commit = tmp_path / "models--org--gated", "0" * 40
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    save_tokenizer(snapshot, "llama3")
    program = "from ulysft.export.tokenizer_files import *; print(*fetch_files('org/gated', TOKENIZER_FILES))"
    with HTTPServer(("127.0.0.1", 0), Gated) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_CACHE": str(tmp_path)}
        found = subprocess.check_output([sys.executable, "-c", program], env=env, text=True, timeout=120)
        hub.shutdown()
    assert set(found.split()) == {file.name for file in snapshot.iterdir()}
