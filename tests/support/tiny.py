"""Tiny random models, and records for them."""

import json
import random
from pathlib import Path

import torch
import transformers

VOCAB = 97

_CONFIGS = {
    "llama": ("LlamaConfig", {}),
    "mistral": ("MistralConfig", {"sliding_window": 6}),
    "qwen2": ("Qwen2Config", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("Qwen3Config", {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}),
    "gemma3": (
        "Gemma3TextConfig",
        {
            "sliding_window": 6,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "query_pre_attn_scalar": 12,
            "final_logit_softcapping": 3.0,
        },
    ),
}
FAMILIES = tuple(_CONFIGS)


def tiny_config(family="llama", **changes):
    if family == "gemma3_multimodal":
        vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.Gemma3Config(
            text_config=tiny_config("gemma3", **changes).to_dict(),
            vision_config=vision | {"image_size": 8, "patch_size": 4},
            mm_tokens_per_image=4,
        )
    name, own = _CONFIGS[family]
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 36,
        "intermediate_size": 50,
        "num_hidden_layers": 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 8,
        "max_position_embeddings": 4096,
    }
    return getattr(transformers, name)(**shape | own | changes)


def tiny_model(folder, family="llama", *, reward=False, **changes):
    """Save a model without a tokenizer. Every weight is random, norms and biases too, so that each one matters."""
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    if reward:
        config.num_labels = 1
    auto = transformers.AutoModelForSequenceClassification if reward else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    return str(folder)


def example(length, supervised, seed, prefix=()):
    """A record of `length` tokens. `supervised` is how many of the last ones have labels, or a list of places."""
    rng = random.Random(seed)
    ids = [*prefix, *(rng.randrange(3, VOCAB) for _ in range(length - len(prefix)))]
    places = range(length - supervised, length) if isinstance(supervised, int) else supervised
    return {"input_ids": ids, "labels": [token if at in places else -100 for at, token in enumerate(ids)]}


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def tiny_tokenizer(folder):
    """Save a tokenizer whose words are w3 to w96, with those ids. As in many models, its padding is its EOS."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {"<unk>": 0, "<s>": 1, "</s>": 2} | {f"w{n}": n for n in range(3, VOCAB)}
    core = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


def words(count, seed):
    rng = random.Random(seed)
    return "".join(f" w{rng.randrange(3, VOCAB)}" for _ in range(count))


def varied_examples():
    """Three that share a document; answers of 1 to 7 tokens; turns far apart; a label on the second token."""
    document = example(23, 0, 100)["input_ids"]
    shared = [example(23 + length, answer, length, document) for length, answer in ((4, 1), (9, 3), (14, 7))]
    return [*shared, example(53, [1, 2, 30, 51, 52], 1), example(8, 1, 2), example(17, 5, 3), example(2, 1, 4)]


def small_buckets(folder, name):
    """A shipped DeepSpeed config, changed so that a tiny model is partitioned and flushed as a real one is."""
    values = json.loads((Path(__file__).parents[2] / "ds_configs" / f"{name}.json").read_text())
    values["zero_optimization"]["reduce_bucket_size"] = 1000
    if values["zero_optimization"]["stage"] == 3:
        values["zero_optimization"].update(stage3_param_persistence_threshold=0, sub_group_size=4000)
    path = Path(folder, f"{name}.json")
    path.write_text(json.dumps(values))
    return path
