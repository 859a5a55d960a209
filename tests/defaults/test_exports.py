"""An export behaves as it did in training, under the loaders that people use, or it fails to load."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard, hf_hub_download
from peft import AutoPeftModelForCausalLM, AutoPeftModelForSequenceClassification
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from tests.data.templates import case, template, use_any_template
from tests.defaults.support import CHAT_TEMPLATE, END_OF_TURN, IDS, LORA, assert_same_logits, printed, refusal
from tests.support import reference
from tests.support.published_tokenizers import VOCAB, save_tokenizer
from tests.support.ranks import metrics
from tests.support.tiny import example, tiny_model, write_jsonl

pytestmark = pytest.mark.slow

ROPE = "model.rope={rope_type: linear, factor: 8}"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def loaded_as_its_card_says(folder):
    (program,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    exec(program.replace("path/to/this/folder", str(folder)), names := {})
    return names["model"].eval()


def test_an_adapter_with_extended_rope_loads_with_its_scaling_or_not_at_all(shop):
    final = shop.train("run", LORA, ROPE)
    trained = AutoModelForCausalLM.from_pretrained(shop.merged(final))
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(final), trained)
    assert_same_logits(loaded_as_its_card_says(final), trained)
    with pytest.raises(OSError):
        AutoModelForCausalLM.from_pretrained(final)
    assert not any(path.is_symlink() for path in final.rglob("*"))

    # A copy needs nothing of the run to be evaluated or continued.
    loss = printed(shop.evaluate(final))["loss"]
    copy = shutil.copytree(final, shop.folder / "copy")
    shutil.rmtree(final.parent)
    assert printed(shop.evaluate(copy))["loss"] == loss
    assert_same_logits(loaded_as_its_card_says(copy), trained)
    assert str(final.parent) not in (copy / "README.md").read_text()
    continued = shop.train("next", f"model.adapter={copy}", "train.lr=0")
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(continued), trained)


@pytest.mark.parametrize("tied", [False, True])
def test_lora_on_a_base_model_learns_to_end_its_turn_and_stops_there(shop, tied):
    base = shop.model("plain", tie_word_embeddings=tied, bos_token_id=1, eos_token_id=2)
    ended = shop.try_training("run", LORA, CHAT_TEMPLATE, f"model.name={base}").expect(0)
    assert "warning" not in ended.stderr
    final = shop.folder / "run/final"
    trained, before = (AutoModelForCausalLM.from_pretrained(path) for path in (shop.merged(final), base))
    changed = (trained.lm_head.weight != before.lm_head.weight).any(dim=1)
    assert changed.nonzero().flatten().tolist() == [END_OF_TURN]
    by_auto_classes = [loader.from_pretrained(final) for loader in (AutoPeftModelForCausalLM, AutoModelForCausalLM)]
    for model in (*by_auto_classes, loaded_as_its_card_says(final)):
        assert END_OF_TURN in model.generation_config.eos_token_id
        assert_same_logits(model, trained, torch.cat([IDS, torch.tensor([[END_OF_TURN]]), IDS], dim=1))
    assert "vLLM cannot serve this adapter directly" in (final / "README.md").read_text()
    # llama.cpp's converter takes the stop token from the tokenizer.
    assert AutoTokenizer.from_pretrained(final.with_name("merged")).eos_token_id == END_OF_TURN


def test_an_adapter_that_grew_the_vocabulary_loads_whole_or_not_at_all(shop):
    final = shop.train("run", LORA, "model.add_tokens=[<a>]")
    trained, ids = AutoModelForCausalLM.from_pretrained(shop.merged(final)), torch.tensor([[3, 97, 4]])
    assert_same_logits(AutoPeftModelForCausalLM.from_pretrained(final), trained, ids)
    assert_same_logits(loaded_as_its_card_says(final), trained, ids)
    with pytest.raises((IndexError, RuntimeError, OSError, ValueError)):
        AutoModelForCausalLM.from_pretrained(final)


def test_a_reward_adapter_scores_a_padded_batch_with_no_arguments(shop):
    final = shop.train("run", LORA, "task=reward", f"data.train={shop.pairs}")
    trained = AutoModelForSequenceClassification.from_pretrained(shop.merged(final))
    texts = ["w5 w6 w7 w8 </s>", "w9 </s>"]
    tokenizer = AutoTokenizer.from_pretrained(final)
    expected = torch.cat([trained(**tokenizer(text, return_tensors="pt")).logits for text in texts])
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    for model in (AutoPeftModelForSequenceClassification.from_pretrained(final), loaded_as_its_card_says(final)):
        torch.testing.assert_close(model(**batch).logits, expected, rtol=1e-4, atol=1e-4)


def test_a_multimodal_adapter_loads_whole_or_not_at_all(shop):
    final = shop.train("run", LORA, f"model.name={shop.model('hybrid', 'qwen3_5_multimodal')}")
    assert_same_logits(loaded_as_its_card_says(final), loaded_as_its_card_says(shop.merged(final)))
    for loader in (AutoPeftModelForCausalLM, AutoModelForCausalLM):
        with pytest.raises(ValueError, match="not found"):
            loader.from_pretrained(final)


def test_the_card_says_how_the_model_was_trained_and_names_no_data(shop):
    final = shop.train("run", LORA)
    card = ModelCard.load(final / "README.md")
    assert card.data.library_name == "peft" and card.data.base_model is None
    for fact in ("LoRA of rank 4", "supervised fine-tuning", "Steps: 2 of 2", shop.base, "--enable-lora"):
        assert fact in card.text
    assert "questions.jsonl" not in card.text
    assert json.loads((final / "adapter_config.json").read_text())["base_model_name_or_path"] == shop.base


def test_tokens_are_those_of_the_models_own_tokenizer_json(shop):
    base = Path(tiny_model(shop.folder / "smollm", vocab_size=49_152))
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt"):
        shutil.copyfile(hf_hub_download(SMOLLM, name), base / name)
    text = "The cargo:\n\n1. rope"
    expected = Tokenizer.from_file(str(base / "tokenizer.json")).encode(text).ids
    data = write_jsonl(shop.folder / "list.jsonl", [{"prompt": text, "completion": " and oil"}])
    settings = [f"model.name={base}", f"data.train={data}"]
    assert printed(shop.run("inspect", "--json", *settings))["input_ids"][: len(expected)] == expected
    final = shop.train("run", LORA, *settings)
    assert AutoTokenizer.from_pretrained(final).encode(text) == expected
    assert Tokenizer.from_file(str(final / "tokenizer.json")).encode(text).ids == expected


def test_added_tokens_are_where_llama_cpp_looks_for_those_of_a_sentencepiece_model(shop):
    (base := shop.folder / "pieces").mkdir()
    tiny_model(base, vocab_size=VOCAB, **save_tokenizer(base, "llama2"))
    (base / "tokenizer.model").write_bytes(b"Only the converter reads this file.")
    (base / "added_tokens.json").write_text("{}")
    final = shop.train("run", f"model.name={base}", "model.add_tokens=[<cite>]")
    new = AutoTokenizer.from_pretrained(final).convert_tokens_to_ids("<cite>")
    assert json.loads((final / "added_tokens.json").read_text()) == {"<cite>": new}
    listed = json.loads((final / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert (listed[str(new)]["content"], listed[str(new)]["special"]) == ("<cite>", False)
    assert (listed["2"]["content"], listed["2"]["special"]) == ("</s>", True)


TWO_ENDINGS = (  # As in OLMo 3's template, earlier turns end with another token than the last, and no reply holds it.
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{{ '</s>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.mark.parametrize(
    ("settings", "stops"),
    [(template("gptoss"), {"<|return|>"}), ({"model__chat_template": TWO_ENDINGS}, {"</s>", "<|im_end|>"})],
    ids=["gpt-oss", "two endings"],
)
def test_only_tokens_that_end_a_reply_become_stop_tokens(desk, settings, stops):
    use_any_template(desk)
    corpus = desk.corpus(case("gptoss_end_stop"), turns="whole", **settings)
    assert set(desk.tokenizer.convert_ids_to_tokens(corpus.stop_token_ids)) == stops


def test_eval_takes_the_task_from_a_reward_model_and_scores_no_random_head(shop):
    pairs = f"data.eval={shop.pairs}"
    assert "needs a trained score head" in refusal(shop.evaluate(shop.base, "task=reward", pairs))
    tied = shop.model("tied", tie_word_embeddings=True)
    final = shop.train("run", f"model.name={tied}", "task=reward", f"data.train={shop.pairs}", pairs)
    assert "is a reward model" in refusal(shop.evaluate(final, "task=sft"))
    assert "is a reward model" in refusal(shop.run("generate", f"model.name={final}", f"data.eval={shop.questions}"))
    assert "is a reward model" in refusal(shop.try_training("next", f"model.name={final}"))
    expected = metrics(final.parent, "eval_loss")[-1]["eval_loss"]
    assert printed(shop.evaluate(final, pairs))["loss"] == pytest.approx(expected, rel=1e-5)


def made_by_peft(shop, base, settings):
    """Saves an adapter, and returns the arguments that evaluate it on token ids, and PEFT's own loss on those."""
    torch.manual_seed(0)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(shop.folder / "adapter")
    records = [example(20, 5, 0), example(12, 3, 1)]
    data = write_jsonl(shop.folder / "ids.jsonl", records)
    return (shop.folder / "adapter", f"data.eval={data}"), lambda: reference.answer_loss(model, records).item()


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **options)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (lora(use_dora=True), "use_dora"),
        (lora(init_lora_weights="pissa"), "pissa"),
        (lora(init_lora_weights="olora"), "olora"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), "PROMPT_TUNING"),
    ],
    ids=["DoRA", "PiSSA", "OLoRA", "prompt tuning"],
)
def test_eval_refuses_other_kinds_of_adapter_with_one_message(shop, settings, named):
    arguments, _ = made_by_peft(shop, shop.base, settings)
    message = refusal(shop.evaluate(*arguments))
    assert named in message and "into its base model with PEFT" in message and message.count("\n") == 1


@pytest.mark.parametrize("options", [{"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"up_proj": 2}}, {"bias": "all"}])
def test_eval_gives_pefts_loss_for_the_variants_that_it_takes(shop, options):
    arguments, loss = made_by_peft(shop, shop.model("biased", attention_bias=True), lora(**options))
    assert printed(shop.evaluate(*arguments))["loss"] == pytest.approx(loss(), rel=1e-5)


def test_a_qwen3_5_adapter_made_for_its_text_model_evaluates_and_trains(shop):
    base = shop.model("hybrid", "qwen3_5_multimodal")
    arguments, loss = made_by_peft(shop, base, lora(modules_to_save=["model.norm"]))
    assert printed(shop.evaluate(*arguments))["loss"] == pytest.approx(loss(), rel=1e-4)
    final = shop.train("run", f"model.adapter={arguments[0]}", "train.lr=0")
    for exported in (final, shop.merged(final)):
        assert printed(shop.evaluate(exported, arguments[1]))["loss"] == pytest.approx(loss(), rel=1e-4)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(base)
    assert_same_logits(
        peft.PeftModel.from_pretrained(whole, final), AutoPeftModelForCausalLM.from_pretrained(arguments[0])
    )
    with pytest.raises(ValueError, match="not found"):  # Rather than loading the base with no adapter on it.
        AutoPeftModelForCausalLM.from_pretrained(final)
