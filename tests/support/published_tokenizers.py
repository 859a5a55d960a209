"""Tiny tokenizers in the forms in which the families publish theirs: written by Transformers 4, or by hand."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.served import CHAT, TEXTS

VOCAB = 320
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_IMAGE = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
# form -> its class, its named tokens, and its other special ones, of which the first ends a turn
_FORMS = {
    "llama2": ("LlamaTokenizer", {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}, ["</s>"]),
    "llama3": (
        "PreTrainedTokenizerFast",
        {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"},
        ["<|eot_id|>", "<|reserved_special_token_0|>"],
    ),
    "qwen": (
        "Qwen2Tokenizer",
        {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"},
        ["<|im_end|>", "<|fim_pad|>"],
    ),
    "gemma": (
        "GemmaTokenizer",
        {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>", "unk_token": "<unk>"},
        ["<end_of_turn>", "<mask>", *_IMAGE.values()],
    ),
}


def save_tokenizer(folder, form, role_mark=":"):
    """Gives the ids of its named tokens, as a config.json has them."""
    kind, named, others = _FORMS[form]
    special = list(dict.fromkeys([*named.values(), *others]))
    pieces = form in ("llama2", "gemma")
    core = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True) if pieces else models.BPE())
    if pieces:
        start = [normalizers.Prepend("\u2581")] * (form == "llama2")
        core.normalizer = normalizers.Sequence([*start, normalizers.Replace(" ", "\u2581")])
        core.decoder = decoders.Replace("\u2581", " ")
    else:
        core.normalizer = normalizers.NFC() if form == "qwen" else None
        split = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
        core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
        core.decoder = decoders.ByteLevel()
    alphabet = [chr(n) for n in range(33, 127)] if pieces else pre_tokenizers.ByteLevel.alphabet()
    words = [word for text in (*TEXTS, *(turn["content"] for turn in CHAT)) for word in text.split(" ")]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([f" {word}" for word in words], trainer)
    if bos := named.get("bos_token"):
        core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    core.save(str(Path(folder, "tokenizer.json")))

    turn = "{{ m.role }}" + role_mark + " {{ m.content }}" + others[0]
    settings = {"tokenizer_class": kind, **named, "model_input_names": ["input_ids", "attention_mask"]}
    settings["chat_template"] = (bos or "") + "{% for m in messages %}" + turn + "{% endfor %}"
    settings |= {"extra_special_tokens": _IMAGE} if form == "gemma" else {"additional_special_tokens": others}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    Path(folder, "special_tokens_map.json").write_text(json.dumps(named))
    return {f"{name}_token_id": core.token_to_id(named.get(f"{name}_token", "")) for name in ("bos", "eos", "pad")}


def save_processor(folder):
    image = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 8, "width": 8}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(image | {"processor_class": "Gemma3Processor"}))
    Path(folder, "processor_config.json").write_text(json.dumps({"image_seq_length": 4}))
