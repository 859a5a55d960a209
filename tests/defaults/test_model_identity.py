"""Weights are combined only with those that they were trained on, and a damaged export is never used."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.defaults.support import LORA, printed, refusal, rewrite_weights
from tests.support.ranks import ulysft
from tests.support.tiny import tiny_model

pytestmark = pytest.mark.slow


def test_an_adapter_is_refused_on_a_base_that_was_trained_further(shop):
    constant = "train.lr_schedule=constant"
    base = shop.train("a", constant)
    adapter = shop.train("b", LORA, f"model.name={base}")
    loss = printed(shop.evaluate(adapter))["loss"]
    shop.train("a", constant, "train.max_steps=4")

    changed = f"The weights of {base} have changed"
    assert changed in refusal(shop.evaluate(adapter))
    assert changed in refusal(shop.try_training("c", f"model.adapter={adapter}"))
    assert changed in refusal(shop.run("generate", f"model.name={adapter}", f"data.eval={shop.questions}"))
    as_reference = ["task=dpo", f"data.train={shop.pairs}", f"dpo.reference={adapter}"]
    assert changed in refusal(shop.try_training("d", *as_reference))
    assert str(base) in refusal(ulysft(1, "export", adapter.parent, shop.folder / "again"))

    moved = shop.evaluate(f"{base}.earlier-1", f"model.adapter={adapter}")
    assert printed(moved)["loss"] == loss and "warning" not in moved.stderr


def test_an_export_names_no_other_model_as_its_base(shop):
    run, other = shop.train("run", LORA).parent, shop.model("other", hidden_size=72)
    assert "weights that the run began with" in refusal(ulysft(1, "export", run, run / "out", "--base", other))
    assert not (run / "out").exists()


def test_an_adapter_whose_base_has_moved_is_exported_whole_or_not_at_all(shop):
    base = shop.model("moving")
    plain = shop.train("plain", LORA, f"model.name={base}")
    longer = shop.train("longer", LORA, f"model.name={base}", "model.rope={rope_type: linear, factor: 8}")
    moved, out = shutil.move(base, shop.folder / "moved"), shop.folder / "out"

    assert "pass its new location to" in refusal(ulysft(1, "export", longer.parent, out)) and not out.exists()
    assert "set model.name to its new location" in refusal(shop.evaluate(longer))
    shop.evaluate(moved, f"model.adapter={longer.parent}/checkpoints/step-2").expect(0)
    assert "warning" not in ulysft(1, "export", plain.parent, out).expect(0).stderr
    assert (out / "adapter_config.json").read_text() == (plain / "adapter_config.json").read_text()


def test_a_merge_notices_any_one_changed_weight(shop):
    base = shop.model("large", vocab_size=40_000)  # It is large enough for samples of the file to miss most of it.
    run = shop.train("run", LORA, f"model.name={base}").parent

    def change_one_value(tensors):
        tensors["lm_head.weight"][800, 0] += 1

    rewrite_weights(base, change_one_value)
    assert "weights that the run began with" in refusal(ulysft(1, "export", run, run / "out", "--merge"))


@pytest.mark.parametrize("settings", [[], [LORA]], ids=["whole", "adapter"])
def test_a_damaged_copy_of_an_export_is_refused(shop, settings):
    copy = shutil.copytree(shop.train("run", *settings), shop.folder / "copy")
    with next(copy.glob("*.safetensors")).open("r+b") as file:
        file.seek(-2048, os.SEEK_END)
        file.write(bytes(1024))
    starts_from = f"model.adapter={copy}" if settings else f"model.name={copy}"
    generating = shop.run("generate", f"model.name={copy}", f"data.eval={shop.questions}")
    for ended in (shop.evaluate(copy), shop.try_training("next", starts_from), generating):
        assert f"{copy} is damaged" in refusal(ended)
    (copy / "ulysft.json").unlink()  # As the message says, for weights that were changed on purpose.
    shop.evaluate(copy).expect(0)


def test_an_edited_generation_config_is_no_damage(shop):
    path = shop.train("run") / "generation_config.json"
    path.write_text(edited := json.dumps(json.loads(path.read_text()) | {"max_new_tokens": 7}))
    said = shop.try_training("run").expect(0).stderr
    assert "finished already" in said and "warning" not in said and path.read_text() == edited
    shop.evaluate(path.parent).expect(0)


def test_unchanged_weights_are_read_once_and_the_hubs_never(tmp_path, monkeypatch):
    from huggingface_hub import constants

    from ulysft.pretrained.weights import weights_digest
    from ulysft.runtime import checksums

    monkeypatch.setattr(constants, "HF_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(checksums, "MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(checksums, "SETTLING_SECONDS", -1)
    read, compute = [], checksums._compute_checksums
    monkeypatch.setattr(checksums, "_compute_checksums", lambda file: read.append(file) or compute(file))
    path = Path(tiny_model(tmp_path / "model"), "model.safetensors")
    digest = weights_digest([path])
    assert weights_digest([path]) == digest and read == [path]

    (tmp_path / "blobs").mkdir()
    (link := tmp_path / "in-the-hub-cache").symlink_to(shutil.copy(path, tmp_path / "blobs" / compute(path).sha256))
    assert weights_digest([link]) == digest and read == [path]

    before = path.stat()
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights_digest([path]) != digest


@pytest.mark.parametrize("settings", [[], [LORA]], ids=["whole", "merged"])
def test_layers_that_a_setting_leaves_out_are_not_exported(shop, settings):
    base = shop.model("three", num_hidden_layers=3)
    final = shop.train("run", f"model.name={base}", "model.config={num_hidden_layers: 2}", *settings)
    exported = load_file((shop.merged(final) if settings else final) / "model.safetensors")
    assert exported.keys() == {key for key in load_file(f"{base}/model.safetensors") if ".layers.2." not in key}


def test_weights_that_the_models_own_config_leaves_out_are_refused(shop):
    base = shop.model("three", num_hidden_layers=3)
    config = Path(base, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 2}))
    for ended in (shop.try_training("run", f"model.name={base}"), shop.evaluate(base)):
        assert "does not use: model.layers.2." in refusal(ended)


def test_float32_weights_start_from_their_exact_values_in_bf16(shop):
    base = shop.model("hybrid", "qwen3_5")

    def as_published(tensors):
        tensors.update({key: tensor.bfloat16() for key, tensor in tensors.items() if not key.endswith("A_log")})

    rewrite_weights(base, as_published)
    settings = [f"model.name={base}", "train.precision=bf16", "train.lr=1e-7", "ds_config=zero3_no_offload"]
    before, after = (
        load_file(f"{base}/model.safetensors"),
        load_file(shop.train("run", *settings) / "model.safetensors"),
    )
    decays = [key for key in before if key.endswith("A_log")]
    assert decays
    for key in decays:
        torch.testing.assert_close(after[key], before[key], rtol=0, atol=1e-6)


def test_a_continued_adapter_starts_from_its_exact_values_in_bf16(shop):
    first = shop.train("first", LORA, "model.add_tokens=[<a>]")
    second = shop.train("second", f"model.adapter={first}", "train.precision=bf16", "train.lr=0")
    before, after = (load_file(folder / "adapter_model.safetensors") for folder in (first, second))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_random_weights_never_replace_an_earlier_stages_result(shop):
    ended = shop.try_training("second", f"model.name={shop.train('first')}", "model.init=random")
    assert "Set model.init=pretrained" in refusal(ended)
