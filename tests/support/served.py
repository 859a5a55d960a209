"""Reads model folders as a server does, with whichever Transformers is first on the path. It imports nothing of ours.

python served.py OUT FOLDER...
"""

import sys
from pathlib import Path

import torch
import transformers

TEXTS = [" the harbour master signed 12345 logs.\n\nThe caf\u00e9 closed" * 3, "a  short one"]
CHAT = [{"role": "user", "content": "who signed it?"}, {"role": "assistant", "content": "the master"}]


def tokens(folder, template=None, loader=transformers.AutoTokenizer):
    tokenizer = loader.from_pretrained(folder)
    chat = tokenizer.apply_chat_template(CHAT, chat_template=template, tokenize=False)
    ended = [text + tokenizer.eos_token for text in TEXTS]
    return tokenizer, [*tokenizer(ended)["input_ids"], tokenizer(chat, add_special_tokens=False)["input_ids"]]


def read(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    reward = config.architectures[0].endswith("Classification")
    auto = transformers.AutoModelForSequenceClassification if reward else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"], (folder, report)
    tokenizer, ids = tokens(folder)
    found = {"tokens": ids, "logits": [model(input_ids=torch.tensor([one])).logits[0] for one in ids]}
    if reward:
        for side in ("left", "right"):
            batch = tokenizer.pad({"input_ids": ids}, padding_side=side, return_tensors="pt")
            found[side] = list(model(**batch).logits)
    else:
        prompt = tokenizer(TEXTS[1], return_tensors="pt")
        found["written"] = model.generate(**prompt, max_new_tokens=3, do_sample=False)[0].tolist()
    if (Path(folder) / "preprocessor_config.json").exists():
        processor = transformers.AutoProcessor.from_pretrained(folder)
        found["processor"] = [type(processor).__name__, processor.image_processor.size["height"]]
    return found


if __name__ == "__main__":
    with torch.no_grad():
        torch.save((transformers.__version__, {folder: read(folder) for folder in sys.argv[2:]}), sys.argv[1])
