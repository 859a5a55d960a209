"""The tests in this folder check that default settings give a right result or a refusal.

They go through the commands and the public names alone, so they can be run against an earlier release too.
"""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.ranks import ulysft
from tests.support.tiny import tiny_model, tiny_tokenizer, words, write_jsonl

IDS = torch.arange(3, 43)[None]
LORA = "lora.r=4"
END_OF_TURN = 1  # The template below ends each turn with <s>, which the tiny models do not stop at.
CHAT_TEMPLATE = (
    "model.chat_template={% for m in messages %}{{ ' w3 ' if m.role == 'user' else ' w4 ' }}{{ m.content }}<s>"
    "{% endfor %}{% if add_generation_prompt %} w4 {% endif %}"
)


class Workshop:
    """A folder with a tiny model and some data, in which a test runs commands on one rank."""

    def __init__(self, folder):
        self.folder = folder
        self.base = self.model("base")
        questions = [{"question": words(6, n), "answer": words(2, -n)} for n in range(1, 5)]
        self.questions = write_jsonl(folder / "questions.jsonl", questions)
        pairs = [{"prompt": words(5, n), "chosen": words(2, 10 + n), "rejected": words(3, 20 + n)} for n in range(4)]
        self.pairs = write_jsonl(folder / "pairs.jsonl", pairs)

    def model(self, name, family="llama", **changes):
        tiny_tokenizer(path := tiny_model(self.folder / name, family, **changes))
        return path

    def run(self, command, *settings):
        common = [f"data.cache_dir={self.folder}/cache", f"output_dir={self.folder}/scratch", "ds_config=zero2"]
        return ulysft(1, command, *common, *settings)

    def try_training(self, name, *settings):
        model = [] if any(str(one).startswith("model.adapter=") for one in settings) else [f"model.name={self.base}"]
        usual = [f"data.train={self.questions}", "train.max_steps=2", "train.lr=1e-2", "train.report_to=none"]
        return self.run("train", *model, *usual, f"output_dir={self.folder / name}", *settings)

    def train(self, name, *settings):
        """Returns the run's final folder."""
        self.try_training(name, *settings).expect(0)
        return self.folder / name / "final"

    def evaluate(self, model, *settings):
        return self.run("eval", "--json", f"model.name={model}", f"data.eval={self.questions}", *settings)

    def merged(self, final):
        ulysft(1, "export", final.parent, out := final.with_name("merged"), "--merge").expect(0)
        return out


def refusal(ended):
    assert "Traceback" not in ended.expect(2).stderr
    return ended.stderr.partition("error: ")[2]


def printed(ended):
    return json.loads(ended.expect(0).stdout)


def rewrite_weights(folder, change):
    path = f"{folder}/model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


@torch.no_grad()
def assert_same_logits(found, expected, ids=IDS):
    torch.testing.assert_close(found(input_ids=ids).logits, expected(input_ids=ids).logits, rtol=1e-4, atol=1e-4)
