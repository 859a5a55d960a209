"""Programs written against a release keep working, and what it stored opens whole. record.py made format_1/."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import ulysft as package
from tests.data.support import ulysft as run_command
from tests.release import observe, program, record
from tests.support import reference
from tests.support.ranks import Job, metrics, ulysft
from tests.support.tiny import tiny_model
from ulysft.shipped import shipped

pytestmark = pytest.mark.slow

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())
EARLIER_DEFAULT = "ds_config=zero3_ulysses"  # The upgrade step in CHANGELOG.md.


def assert_nothing_lost(found, expected):
    lost = {key: [item for item in items if item not in found.get(key, ())] for key, items in expected.items()}
    assert not {key: items for key, items in lost.items() if items}


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED, tmp_path / "stored")


def test_a_program_that_uses_each_public_name(tmp_path):
    Job(1, program.main, STORED / "model", STORED / "questions.jsonl", tmp_path).wait().expect(0)


def test_every_flag_setting_default_and_argument_is_still_there():
    """Two defaults have changed, and CHANGELOG.md gives the upgrade step for each."""
    earlier_defaults = {
        'ds_config="auto"': 'ds_config="zero3_ulysses"',
        'data.share_context="auto"': "data.share_context=false",
    }
    interface = observe.interface()
    interface["settings"] = [earlier_defaults.get(setting, setting) for setting in interface["settings"]]
    # The release was also observed under the paths of its internal modules, which its docs do not show.
    internal = ("ulysft.config.", "ulysft.steps.", "ulysft.errors.", "ulysft.data.", "ulysft.training.")
    documented = {name: items for name, items in EXPECTED["interface"].items() if not name.startswith(internal)}
    assert_nothing_lost(interface, documented)
    for path in ("train.py", "slurm/single_node.sbatch", "slurm/multi_node.sbatch"):
        assert shipped("launchers", path).is_file()
    for name in ("zero2", "zero3_no_offload", "zero3_ulysses"):
        assert shipped("ds_configs", f"{name}.json").is_file()


def test_commands_print_every_json_key_that_they_did(stored):
    assert_nothing_lost(observe.outputs(stored / "model", stored / "questions.jsonl", stored), EXPECTED["outputs"])
    assert set(record.plan_keys(stored, EARLIER_DEFAULT)) >= set(EXPECTED["plan"])


@pytest.mark.parametrize("name", observe.ROW_CASES)
def test_data_makes_the_same_rows_and_resumes_from_the_same_positions(tmp_path, name):
    settings, expected = observe.row_settings(name, tmp_path, STORED / "model"), EXPECTED["rows"][name]
    if name == "cp1252.csv":
        settings["data.encoding"] = "cp1252"  # The upgrade step in CHANGELOG.md.
    assert observe.rows(settings) == expected
    done = max(2, len(expected) - 2)  # a step has two micro-batches
    position = expected[done - 1][1]
    assert position.get("offset", 1) > 0  # a stream is past its first window
    assert observe.rows(settings, position) == expected[done:]


def resume_all(folder):
    for name in record.RUNS:
        *overrides, _, file = record.arguments(folder, name)
        # This run's ds_config.json is compared with the release's. The others resume under today's default.
        package.train(package.load_config(file, [*overrides, EARLIER_DEFAULT] if name == "shared" else overrides))
    with pytest.raises(package.UserError, match=r"reads a field, row or flag.*data.ignore_fields.*ulysft export"):
        package.train(package.load_config(None, record.chat_arguments(folder)))
    for _ in range(2):  # the second time, it is known to be finished
        package.train(package.load_config(None, [*record.chat_arguments(folder), "data.ignore_fields=[history]"]))


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = shutil.copytree(STORED, tmp_path_factory.mktemp("resumed") / "stored")
    return folder, Job(2, resume_all, folder).wait().expect(0).stderr


@pytest.mark.parametrize("name", record.RUNS)
def test_a_stored_run_resumes_with_the_same_losses(resumed, name):
    folder, said = resumed
    assert f"{folder / name}/checkpoints/step-{record.SAVED}" in said and "step 1/" not in said
    assert [line["loss"] for line in metrics(folder / name)] == pytest.approx(EXPECTED["losses"][name], rel=1e-4)
    if name in EXPECTED["files"]:
        assert_nothing_lost(observe.run_files(folder / name), EXPECTED["files"][name])


def test_a_stored_run_of_chats_resumes_with_its_single_rendering(resumed):
    chats, said = resumed[0] / "chats", resumed[1]
    expected = json.loads((chats / "losses.json").read_text())
    assert [line["loss"] for line in metrics(chats / "run")] == pytest.approx(expected, rel=1e-4)
    assert "loses the thinking of 12 turns" in said and "finished already" in said
    assert package.load_config(chats / "run/config.yaml").data.turns == "whole"


def test_a_stored_run_resumes_on_other_ranks(stored):
    run = stored / "token_ids"
    given = [f"model.name={run}/model", f"data.train={run}/data.jsonl", f"output_dir={run}/run"]
    said = ulysft(1, "train", "--config", run / "run.yaml", *given, f"data.cache_dir={stored}/cache").expect(0).stderr
    assert "step 3/6" in said and "step 2/6" not in said
    expected = json.loads((run / "losses.json").read_text())
    assert [line["loss"] for line in metrics(run / "run")] == pytest.approx(expected, rel=1e-4)


def test_the_resolved_files_of_a_stored_run_describe_it_again(stored):
    run = stored / "reward"
    config = package.load_config(run / "config.yaml", ds_config=run / "ds_config.json")
    plan = config.plan(rows=9, world_size=2)
    assert (plan.max_steps, plan.rows_per_step, plan.sequence_parallel) == (record.STEPS, 2, 2)


def test_a_stored_adapter_scores_as_it_did(stored):
    settings = stored / "adapter/adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"base_model_name_or_path": f"{stored}/model"}))
    found = record.score_adapter(stored)
    assert found["loss"] == pytest.approx(EXPECTED["adapter"]["loss"], rel=1e-4)
    assert set(observe.json_keys(found)) >= set(observe.json_keys(EXPECTED["adapter"]))


def test_export_takes_the_base_from_where_it_has_moved_and_no_other(stored, tmp_path):
    manifest = stored / f"lora/checkpoints/step-{record.SAVED}/checkpoint.json"
    values = json.loads(manifest.read_text())
    values["run"]["base"] = str(tmp_path / "gone")
    manifest.write_text(json.dumps(values))

    def export(name, *flags):
        return run_command("export", stored / "lora", tmp_path / name, *flags)

    lost, wrong = export("a", "--merge"), export("b", "--merge", "--base", tiny_model(tmp_path / "other"))
    assert lost.status == 2 and "pass its new location to" in lost.err and not (tmp_path / "a").exists()
    assert wrong.status == 2 and "weights that the run began with" in wrong.err and not (tmp_path / "b").exists()

    base = str(stored / "model")
    assert export("merged", "--merge", "--base", base).status == export("adapter", "--base", base).status == 0
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == base
    ids = torch.arange(3, 30)[None]
    merged, adapter = reference.load(tmp_path / "merged"), reference.load(tmp_path / "adapter", base=base)
    torch.testing.assert_close(merged(ids).logits, adapter(ids).logits, rtol=1e-4, atol=1e-4)
    assert not torch.allclose(merged(ids).logits, reference.load(base)(ids).logits, atol=1e-3)


def test_a_cache_folder_of_the_release_gives_the_examples_of_an_empty_one(stored, tmp_path):
    shutil.copy(stored / "model/config.json", tmp_path)
    cache, given = stored / "stores/synthetic", ["inspect", "--json", f"model.name={tmp_path}", *record.SYNTHETIC]
    found = run_command(*given, f"data.cache_dir={cache}")
    assert found.out == run_command(*given, f"data.cache_dir={tmp_path}/new").out and found.out.count("\n") == 3


def test_a_token_cache_of_the_release_is_rebuilt(stored):
    """Its name depends on where the data lay, so it is put in the new one's place."""
    *overrides, _, file = record.arguments(stored, "shared")

    def rows():
        stream = package.RowStream(package.load_config(file, overrides), rank=0, world_size=2)
        return [{key: repr(value) for key, value in batch.items()} for batch in stream], stream.corpus.fingerprint

    expected = rows()
    (new,), (old,) = (
        [path for path in (stored / name).iterdir() if path.is_dir()] for name in ("cache", "stores/text")
    )
    shutil.rmtree(new)
    old.rename(new)
    assert rows() == expected
