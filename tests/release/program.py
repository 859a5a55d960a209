"""A user's program, written against release 0.1.0. It uses each public name, and must run unchanged on later ones."""

import dataclasses
import pickle

import torch
import yaml
from torch.utils.data import DataLoader

import ulysft
from ulysft import Config, RowStream, StepPlan, UserError, load_config, plan_steps, train
from ulysft.batch import IGNORE, ExampleInfo, MicroBatch, Segment, StepInfo


def main(model, data, folder):
    for one in (Config, RowStream, StepPlan, UserError, load_config, plan_steps, train):
        assert getattr(ulysft, one.__name__) is one and one.__name__ in ulysft.__all__

    counted = plan_steps(tokens="10M", seq_len=2048, micro_batch_size=64, world_size=8, sequence_parallel=2)
    assert isinstance(counted, StepPlan) and (counted.max_steps, counted.world_size) == (20, 8)
    assert dataclasses.asdict(counted)["tokens_per_step"] == 524_288

    try:
        load_config(overrides=["train.epoch=2"])
    except UserError as error:
        copy = pickle.loads(pickle.dumps(error))
        assert isinstance(error, ValueError) and error.status == 2
        assert "Did you mean train.epochs?" in str(error) and str(copy) == str(error) == error.args[0]
    else:
        raise AssertionError("A misspelt setting was accepted.")
    assert str(UserError("Mine.")) == "Mine."

    overrides = {"model.name": model, "data": {"train": data, "cache_dir": folder / "cache"}, "train.grad_accum": 2}
    config = load_config(None, overrides, ds_config="ds_configs/zero2.json")
    config = config.with_(output_dir=str(folder / "run"), data={"seq_len": 64}, train={"lr": 0.01})
    (folder / "run.yaml").write_text(yaml.safe_dump(config.model_dump(mode="json", exclude={"lora"})))
    assert load_config(folder / "run.yaml").model_dump() == config.model_dump()
    assert config.plan(rows=10).max_steps == 5 and config.schedule(100).rate(3) == 0.01
    config = Config(**pickle.loads(pickle.dumps(config)).model_dump())

    stream = RowStream(config, rank=0, world_size=1)
    batches = list(DataLoader(stream, batch_size=None, collate_fn=lambda batch: batch))
    assert len(batches) == stream.plan.max_steps * stream.plan.grad_accum and stream.topology.sp == 1
    for batch in batches:
        assert batch.keys() >= MicroBatch.__annotations__.keys() and isinstance(batch["step"], StepInfo)
        assert all(isinstance(one, ExampleInfo) and one.source.startswith(str(data)) for one in batch["examples"])
        assert all(one == Segment(one.start, one.stop - one.start, one.trunk) for one in batch["segments"])
        assert torch.equal(torch.nonzero(batch["shift_labels"][0] != IGNORE)[:, 0], batch["targets"])
    rest = list(RowStream(config, position=batches[0]["step"].position))
    assert [one["input_ids"].tolist() for one in rest] == [one["input_ids"].tolist() for one in batches[2:]]
    assert list(RowStream(config, split="eval")) == []

    outcome = train(config)
    assert (outcome.step, outcome.final) == (stream.plan.max_steps, folder / "run" / "final")
    assert (outcome.final / "model.safetensors").is_file()
