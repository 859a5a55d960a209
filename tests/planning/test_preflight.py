"""The checks that `ulysft train`, `plan` and `slurm` share, with each kind of input. No ranks are started."""

from dataclasses import replace

import pytest
import torch

from tests.support.tiny import VOCAB, example, tiny_config, tiny_model, write_jsonl
from ulysft import UserError, load_config
from ulysft.planning import preflight as preflight_module
from ulysft.planning.footprint import Hardware
from ulysft.planning.preflight import Inputs, preflight, preflight_warnings
from ulysft.planning.storage import checkpoint_bytes, estimate_save_seconds
from ulysft.pretrained.adapter import EXPORT_RECORD_FILE
from ulysft.units import GIB

CPU = Hardware(1, 1, None, None)


@pytest.fixture
def settings(tmp_path):
    model = tiny_model(tmp_path / "model")
    data = write_jsonl(tmp_path / "data.jsonl", [example(20, 5, seed) for seed in range(3)])
    common = [f"model.name={model}", f"data.train={data}", f"data.cache_dir={tmp_path}/cache"]
    return lambda *overrides: load_config(None, [*common, *overrides])


@pytest.mark.parametrize("inputs", Inputs)
def test_every_command_refuses_to_discard_trained_weights(settings, tmp_path, inputs):
    (tmp_path / "model" / EXPORT_RECORD_FILE).write_text("{}")
    with pytest.raises(UserError, match="would discard the weights"):
        preflight(settings("model.init=random"), CPU, inputs)


@pytest.mark.parametrize("inputs", [Inputs.DATA_IF_AVAILABLE, Inputs.NONE])
def test_the_reference_vocabulary_is_checked_without_its_weights(settings, tmp_path, inputs):
    reference = tiny_config()
    reference.vocab_size = VOCAB - 1
    reference.save_pretrained(tmp_path / "reference")
    config = settings("task=dpo", f"dpo.reference={tmp_path}/reference")
    with pytest.raises(UserError, match="has a different vocabulary than"):
        preflight(config, CPU, inputs)
    with pytest.raises(UserError, match="has no weights"):
        preflight(config, CPU, Inputs.ALL)


def test_missing_evaluation_data_is_refused_only_once_the_data_is_read(settings):
    config = settings("train.eval_every=1")
    for inputs in (Inputs.ALL, Inputs.DATA_IF_AVAILABLE):
        with pytest.raises(UserError, match="there is no evaluation data"):
            preflight(config, CPU, inputs)
    assert preflight(config, CPU, Inputs.NONE).corpus is None


def test_only_a_plan_can_do_without_its_data(settings):
    config = settings("data.train=lost.jsonl", "data.seq_len=64", "train.max_steps=7")
    run = preflight(config, CPU, Inputs.DATA_IF_AVAILABLE)
    assert (run.corpus, run.seq_len, run.plan.max_steps) == (None, 64, 7) and "lost.jsonl" in str(run.data_error)
    with pytest.raises(UserError, match=r"lost\.jsonl"):
        preflight(config, CPU, Inputs.ALL)


def test_the_warnings_for_a_queued_job_read_no_data(settings, monkeypatch):
    monkeypatch.setattr(preflight_module, "open_corpus", lambda *_, **__: pytest.fail("The data was read."))
    hardware = Hardware(1, 1, 80 * GIB, None)
    assert list(preflight_warnings(settings("train.token_budget=1M"), hardware, trains=True)) == []


def test_the_result_says_whether_it_fits_and_only_a_starting_run_is_refused(settings):
    run = preflight(settings(), CPU, Inputs.ALL)
    assert (run.plan.max_steps, run.dtype, run.fit.model.config.ds_config) == (3, torch.float32, "zero3_no_offload")
    assert run.require_fit().footprint.fits

    cramped = replace(run, hardware=replace(CPU, host_memory=GIB))
    assert not cramped.fit.footprint.fits
    with pytest.raises(UserError, match="does not fit in memory"):
        cramped.require_fit()

    sizes = run.memory_model.param_counts
    assert checkpoint_bytes(sizes) == 12 * sizes.trained
    assert estimate_save_seconds(sizes) == 5 + 12 * sizes.trained / 200e6
