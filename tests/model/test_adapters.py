"""`model.adapter`, `model.add_tokens`, `model.freeze` and yarn's trained length, in one process."""

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.export.support import Trained
from tests.support import reference
from tests.support.tiny import VOCAB, tiny_config, tiny_model, tiny_tokenizer
from ulysft import UserError, load_config
from ulysft.model.hf.frozen_model import frozen_model
from ulysft.model.hf.loading import check_model, empty_model, load_model
from ulysft.planning.parameters import ParameterCounts
from ulysft.pretrained.model_config import Pretrained

IDS = torch.arange(3, 23)[None]
NEW = "model.add_tokens=[<a>,<b>]"


def read(*settings):
    pretrained = Pretrained.read((config := load_config(None, list(settings))).model)
    return pretrained.with_adapter_settings(config), pretrained


def loaded(*settings):
    return load_model(*read(*settings), torch.float32).eval()


def base_in(folder, family="llama", **changes):
    tiny_tokenizer(base := tiny_model(folder / "model", family, **changes))
    return base


def by_peft(folder, **options):
    settings = LoraConfig(r=3, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **options)
    model = get_peft_model(reference.load(base_in(folder)), settings)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    model.save_pretrained(folder / "adapter")
    return model.eval(), f"model.adapter={folder}/adapter"


def assert_same(one, other, ids=IDS):
    torch.testing.assert_close(one(input_ids=ids).logits, other(input_ids=ids).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["norm"]}, {"trainable_token_indices": [9, 4]}])
def test_an_adapter_that_peft_made_is_trained_as_it_is(tmp_path, options):
    theirs, setting = by_peft(tmp_path, lora_dropout=0.5, **options)
    assert_same(ours := loaded(setting).train(), theirs)
    config, pretrained = read(setting)
    assert (config.lora.r, config.lora.alpha, config.schedule(1).peak) == (3, 8, 2e-4)
    assert ParameterCounts.of(config, pretrained).trained == ours.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("options", [{}, {"trainable_token_indices": [VOCAB], "ensure_weight_tying": True}])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_one_that_peft_saved_with_grown_embeddings_is_too(tmp_path, tied, options):
    (base := reference.load(base_in(tmp_path, tie_word_embeddings=tied))).resize_token_embeddings(VOCAB + 2)
    for weight in (base.lm_head.weight, base.model.embed_tokens.weight):
        weight.data[VOCAB:] = torch.randn(2, 36)
    theirs = get_peft_model(base, LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=True, **options))
    theirs.save_pretrained(tmp_path / "adapter")
    assert_same(loaded(setting := f"model.adapter={tmp_path}/adapter"), theirs, IDS + 76)
    next(one for name, one in theirs.named_parameters() if "embed_tokens" in name and len(one) > 2).data[5] += 1
    theirs.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="differs from the base model's"):
        loaded(setting)


def test_a_variant_is_scored_but_not_trained(tmp_path):
    theirs, setting = by_peft(tmp_path, use_dora=True)
    assert_same(load_model(*frozen_model(load_config(None, [setting])), torch.float32).eval(), theirs)
    with pytest.raises(UserError, match="use_dora=true, but ulysft can train only plain LoRA"):
        read(setting)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", ["lora.target_modules=[all-linear,experts]"]),
        ("deepseek_v3", ["lora.modules_to_save=[gate]"]),
        ("qwen3_5_multimodal", [NEW]),
        ("llama", ["model.rope={rope_type: yarn, factor: 4}", NEW]),
        ("llama", ["task=reward", NEW]),
    ],
)
def test_our_own_adapters_go_on_and_export_again(tmp_path, family, settings):
    base = base_in(tmp_path, family)
    first = Trained(base, "lora.r=2", *settings)
    task, setting = [one for one in settings if one.startswith("task")], f"model.adapter={first.export()}"
    assert_same(loaded(setting, *task), first.model)
    first.checkpoint.path.rename(tmp_path / "earlier")
    second = Trained(base, setting, *task, *["model.add_tokens=[<c>]"] * (NEW in settings))
    second.assert_same_logits(reference.load(second.export("second"), base=base, reward=bool(task)))
    second.assert_same_logits(merged := second.load(second.export("merged", merge=True)))
    assert merged.get_input_embeddings().num_embeddings == VOCAB + 3 * (NEW in settings)


def test_a_reward_model_begins_from_a_language_models_adapter(tmp_path):
    theirs, setting = by_peft(tmp_path)
    ours = loaded(setting, "task=reward").get_base_model()
    torch.testing.assert_close(*(one.model(IDS).last_hidden_state for one in (ours, theirs.get_base_model())))
    assert ours.score.weight.requires_grad


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.popitem(), "it lacks the tensor base_model"),
        (lambda tensors: tensors.update({"base_model.model.model.norm.weight": torch.ones(36)}), "neither train nor"),
        (lambda tensors: tensors.update({next(iter(tensors)): torch.ones(3, 5)}), "size mismatch"),
    ],
)
def test_no_weight_of_an_adapter_is_passed_over(tmp_path, change, message):
    setting, path = by_peft(tmp_path)[1], tmp_path / "adapter/adapter_model.safetensors"
    change(tensors := {name: tensor.clone() for name, tensor in load_file(path).items()})
    save_file(tensors, path)
    with pytest.raises(UserError, match=message):
        loaded(setting)


def test_new_tokens_take_spare_rows_first(tmp_path):
    base = base_in(tmp_path, vocab_size=VOCAB + 7)
    trained = Trained(base, "lora.r=2", NEW)
    tokenizer = AutoTokenizer.from_pretrained(out := trained.export())
    assert tokenizer.encode("<b>") == [VOCAB + 1]
    model = AutoPeftModelForCausalLM.from_pretrained(out)
    assert model.config.vocab_size == VOCAB + 7 and tokenizer.decode([VOCAB], skip_special_tokens=True) == "<a>"
    assert_same(model, trained.model, IDS + 78)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["{adapter}", "lora.r=16"], "lora.r is 16, but model.adapter=.* was trained with 3"),
        (["{adapter}", "lora.alpha=32"], "lora.alpha is 32.0, but model.adapter=.* was trained with 8"),
        (["model.adapter={model}"], "has no adapter_config.json"),
        (["model.adapter=/no/such"], "does not exist"),
        (["model.name={folder}/adapter"], "set model.adapter to this folder"),
        (["{adapter}", "model.freeze=norm"], "model.freeze cannot be used with LoRA"),
        (["model.freeze=layer\\.0"], "matches no parameter.*model.embed_tokens.weight"),
        (["model.freeze=weight"], "leaves nothing to train"),
        (["model.freeze=layers.[0"], "regular expression"),
        (["model.freeze=embed", NEW], "would not be learned"),
        (["model.freeze=score", "task=reward"], "score head must be trained"),
        ([NEW, "lora.r=2", "lora.modules_to_save=[lm_head]"], "or neither"),
        (["train.keep_best=[loss]"], "the name of an evaluation metric"),
        (["train.report_to=[wand]"], "'tensorboard', 'wandb' or 'mlflow'"),
    ],
)
def test_mistakes_are_found_from_the_configs(tmp_path, settings, message):
    names = {"adapter": by_peft(tmp_path)[1], "model": tmp_path / "model", "folder": tmp_path}
    with pytest.raises(UserError, match=message):
        check_model(*read(f"model.name={tmp_path}/model", *(one.format(**names) for one in settings)), torch.float32)


def test_a_word_that_is_named_splits_no_other_and_no_added_token_is_lost(tmp_path):
    base = base_in(tmp_path)
    config, pretrained = read(f"model.name={base}", "model.add_tokens=[w7]")
    assert pretrained.added_token_ids == (7,) and pretrained.load_tokenizer(config.model).encode("w77") == [77]
    given = [f"model.adapter={Trained(base, 'lora.r=2', NEW).export()}", f"model.tokenizer={base}"]
    assert read(*given, NEW)[1].added_token_ids == (VOCAB, VOCAB + 1)
    with pytest.raises(UserError, match="lacks the adapter's added tokens, such as <a>"):
        read(*given, "model.add_tokens=[<y>]")


def test_an_adapter_on_another_model_gets_a_warning(tmp_path, capsys):
    setting = by_peft(tmp_path)[1]
    read(setting, f"model.name={tmp_path}/model")
    assert "warning" not in capsys.readouterr().err
    read(setting, f"model.name={tiny_model(tmp_path / 'merged')}")
    assert "set model.adapter=null" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "positions", "trained"),
    [("qwen3", 40_960, 32_768), ("qwen3_moe", 40_960, 32_768), ("qwen3", 262_144, 262_144), ("llama", 40_960, 40_960)],
)
def test_yarn_multiplies_the_length_that_qwen3_was_trained_on(tmp_path, family, positions, trained):
    tiny_config(family, max_position_embeddings=positions).save_pretrained(tmp_path)
    text = read(f"model.name={tmp_path}", "model.rope={rope_type: yarn, factor: 4}")[1].text_config
    assert (text.rope_parameters["original_max_position_embeddings"], text.max_position_embeddings) == (
        trained,
        4 * trained,
    )
    assert "factor: 5}" in read(f"model.name={tmp_path}")[1].hint_for_length(4 * trained + 1)


def test_a_module_to_save_that_also_matches_its_parent_is_refused():
    with pytest.raises(UserError, match=r"matches both .*conv\.conv and the module around it") as refusal:
        empty_model(load_config(None, ["lora.r=4", "lora.modules_to_save=[conv]"]), tiny_config("lfm2"), torch.float32)
    assert refusal.value.hint.endswith("as conv.conv.")
