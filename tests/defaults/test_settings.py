"""A setting is honoured or refused, and a run's saved settings are those that its user gave."""

import json

import pytest

from tests.defaults.support import LORA, refusal
from tests.support.ranks import metrics
from tests.support.tiny import words, write_jsonl
from ulysft import UserError, load_config


@pytest.mark.parametrize("setting", ["lora.alpha=32", "lora.target_modules=[q_proj]", "lora.dropout=0.1"])
def test_lora_settings_need_a_rank(setting):
    with pytest.raises(UserError, match=r"lora\.r is not"):
        load_config(None, [setting])
    assert load_config(None, [setting, "lora.r=0"]).lora.r == 0


def test_the_saved_settings_of_full_tuning_give_no_rank(shop):
    with pytest.raises(UserError, match=r"lora\.r is not"):
        load_config(shop.train("run").with_name("config.yaml"), ["lora.alpha=64"])


def test_a_runs_saved_settings_count_their_steps_anew(shop):
    by_epochs = ["train.max_steps=null", "train.lr=auto", "data.packing=false", "ds_config=auto"]
    saved = shop.train("first", *by_epochs).with_name("config.yaml")
    config = load_config(saved)
    assert (config.train.max_steps, config.train.global_batch_size, config.train.lr) == (None, None, "auto")
    assert (config.ds_config, config.train.precision, config.memory.tile) == ("auto", "auto", "auto")
    more = write_jsonl(shop.folder / "more.jsonl", [{"question": words(4, n), "answer": "w5"} for n in range(2)])
    shop.run("train", "--config", saved, f"data.train={more}", "train.epochs=3").expect(0)
    assert len(metrics(shop.folder / "scratch")) == 6
    assert load_config(saved.with_name("config.resolved.yaml")).train.max_steps == 4


def test_the_saved_settings_of_a_later_stage_resume_it(shop):
    first = shop.train("first", LORA, "lora.alpha=8", "lora.target_modules=q_proj,v_proj")
    second = shop.train("second", f"model.adapter={first}", "lora.target_modules=[v_proj,q_proj]").parent
    again = shop.run("train", "--config", second / "config.yaml", f"output_dir={second}")
    assert "finished already" in again.expect(0).stderr
    other_modules = shop.try_training("third", f"model.adapter={first}", "lora.target_modules=[up_proj]")
    assert "Remove lora.target_modules" in refusal(other_modules)


def test_the_summary_states_the_learning_rate_that_is_reached(shop):
    said = shop.try_training("run", "train.max_steps=6", "train.warmup_steps=100").expect(0).stderr
    assert "rises only to 0.0006" in said
    assert max(line["lr"] for line in metrics(shop.folder / "run")) == pytest.approx(0.0006)


def test_eval_every_needs_evaluation_data(shop):
    assert "train.eval_every needs evaluations" in refusal(shop.try_training("run", "train.eval_every=1"))


def test_a_balance_loss_that_the_config_asks_for_is_not_dropped(shop):
    model = f"model.name={shop.model('experts', 'mixtral', output_router_logits=True)}"
    shop.train("run", model)
    assert all(record["router_aux_loss"] >= 1 for record in metrics(shop.folder / "run"))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("model:\u00a0\n  name: a\n", 1),
        ("model:\n  name:\u00a0a\n", 2),
        ("model:\u00a0{name: a}\ndata: {train: b}\n", 1),
        ("model:\n\u00a0\u00a0name: a\n", 2),
        ("model\u00a0:\n  name: a\n", 1),
        ("model: {name: a\u00a0}\n", 1),
    ],
)
def test_a_no_break_space_is_named(tmp_path, text, line):
    (path := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=rf"run\.yaml:{line}: .*no-break space \(U\+00A0\)"):
        load_config(path)


def test_a_no_break_space_may_be_meant(tmp_path):
    (path := tmp_path / "run.yaml").write_text("data:\n  marker: 'R\u00a0:'  # a\u00a0 b\n  train: my\u00a0file.csv\n")
    assert (load_config(path).data.marker, load_config(path).data.train) == ("R\u00a0:", "my\u00a0file.csv")


def test_a_misspelt_key_of_the_deepspeed_json_is_refused(tmp_path):
    (path := tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "gradient_cliping": 0.3}))
    with pytest.raises(UserError, match="Did you mean gradient_clipping"):
        load_config(ds_config=path)
