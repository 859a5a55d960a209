"""What we ask of DeepSpeed and bitsandbytes beyond the gradients, on real ranks."""

import copy
import os
import re
import time

import pytest
import torch

import ulysft as package
from tests.support.ranks import Job, command, metrics
from tests.support.tiny import example, small_buckets, tiny_model, write_jsonl
from ulysft.checkpoint.format import Checkpoint, list_checkpoints

pytestmark = pytest.mark.slow

QLORA = ["lora.r=4", "model.load_in_4bit=true"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8, "num_key_value_heads": 4}
    return tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=6, **shape)


@pytest.fixture
def settings(tmp_path, model):
    data = write_jsonl(tmp_path / "data.jsonl", [example(30, 4, seed) for seed in range(4)])
    given = [f"model.name={model}", f"data.train={data}", f"data.cache_dir={tmp_path}/cache"]
    return [*given, f"output_dir={tmp_path}/run", "train.sequence_parallel=node", "train.max_steps=4"]


def with_avx512_bf16(argv):
    """bitsandbytes repacks in plain PyTorch, so any CPU can be sent down that path."""
    from bitsandbytes.nn import Linear4bit, modules

    modules.has_avx512bf16 = lambda: True
    assert Linear4bit(64, 64).support_avx512bf16_for_cpu
    command(argv)


@pytest.mark.parametrize("zero", ["zero2", "zero3_ulysses"])
def test_evaluation_changes_nothing_in_training_on_a_cpu_that_repacks_4_bit_weights(tmp_path, settings, zero):
    given = ["train", *settings, *QLORA, "lora.dropout=0.1", "train.lr=1e-2", f"ds_config={zero}"]
    evaluating = [f"data.eval={tmp_path}/data.jsonl", "train.eval_every=1", f"output_dir={tmp_path}/evaluating"]
    runs = []
    for name, more in (("run", []), ("evaluating", evaluating)):
        Job(1, with_avx512_bf16, [*given, *more]).wait().expect(0)
        last = Checkpoint.read(list_checkpoints(tmp_path / name / "checkpoints")[0])
        figures = [[line["loss"], line["grad_norm"]] for line in metrics(tmp_path / name)]
        runs.append((figures, {key: last.tensor(key) for key in last.shapes}))
    assert len(metrics(tmp_path / "evaluating", "eval_loss")) == 4
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def loading_4_bit_weights(given):
    from bitsandbytes.nn import Params4bit
    from transformers import modeling_utils

    from ulysft.training.run import Run

    quantize, made, whole = Params4bit._quantize, [], []

    def counted(self, device):
        made.append(quantize(self, device))
        whole.append(sum(one.numel() > 0 for one in made))
        return made[-1]

    Params4bit._quantize = counted
    modeling_utils.caching_allocator_warmup = lambda *_: pytest.fail("room for the whole model was reserved")
    with Run(package.load_config(None, given)):
        assert whole == [1] * 6 * 7
        assert all(one.ds_tensor.numel() * 2 == one.ds_numel for one in made)


def test_no_rank_holds_more_than_one_whole_4_bit_matrix_while_it_loads(settings):
    Job(2, loading_4_bit_weights, [*settings, *QLORA]).wait().expect(0)


def layers_at_hand(given, check_order=True):
    """As attention begins in each layer, both ways: how much of each layer is gathered or on its way."""
    from ulysft.mixers.attention.ulysses import AttentionPlan
    from ulysft.training.run import Run
    from ulysft.training.trainer import train_steps

    seen = []

    def watched(method):
        def call(*args):
            large = [[p for p in layer.parameters() if not p.ds_persist] for layer in layers]
            here = [sum(p.ds_numel for p in own if p.ds_status.name != "NOT_AVAILABLE") for own in large]
            seen.append([n / sum(p.ds_numel for p in own) for n, own in zip(here, large, strict=True)])
            return method(*args)

        return call

    AttentionPlan.forward, AttentionPlan.backward = watched(AttentionPlan.forward), watched(AttentionPlan.backward)
    layers = []
    with Run(package.load_config(None, given)) as run:
        layers += run.engine.model.submodules.decoder.layers
        for _ in train_steps(run):
            last, seen[:] = seen[:], []
    order = [*range(6), *reversed(range(6))]
    for shares, now, coming in zip(last, order, order[1:], strict=False) if check_order else ():
        assert shares[now] == 1 and shares[coming] == 1, (now, last)
    assert max(map(sum, last)) < 2.5, last  # the plan counts two


@pytest.mark.parametrize("more", [[], QLORA])
def test_zero_3_fetches_all_of_the_next_layer_ahead_and_little_more(tmp_path, settings, more):
    Job(2, layers_at_hand, [*settings, f"ds_config={small_buckets(tmp_path, 'zero3_ulysses')}", *more]).wait().expect(0)


def test_recomputed_layers_with_frozen_weights_do_not_stay_gathered(tmp_path, settings):
    given = [*settings, f"ds_config={small_buckets(tmp_path, 'zero3_no_offload')}", "lora.r=4"]
    Job(2, layers_at_hand, [*given, "memory.recompute_layers=true"], False).wait().expect(0)


def weights_alive_after_the_forward_pass(given):
    from torch.multiprocessing.reductions import StorageWeakRef

    from ulysft.training.run import Run
    from ulysft.training.trainer import train_steps

    gathered, alive = [], []

    def note(layer, *_):
        gathered.append(StorageWeakRef(layer.mlp.up_proj.weight.untyped_storage()))

    with Run(package.load_config(None, given)) as run:
        for layer in run.engine.model.submodules.layers:
            layer.register_forward_pre_hook(note)
        run.engine.model.register_forward_hook(lambda *_: alive.append([not ref.expired() for ref in gathered]))
        next(train_steps(run))
    assert run.setup.memory.keep_activations == 6 and alive == [[False] * 6]


@pytest.mark.parametrize("more", [[], ["lora.r=4"]])
def test_kept_activations_do_not_hold_on_to_gathered_weights(tmp_path, settings, more):
    given = [*settings, f"ds_config={small_buckets(tmp_path, 'zero3_no_offload')}", *more]
    Job(2, weights_alive_after_the_forward_pass, given).wait().expect(0)


def with_and_without_overlap(given):
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    from ulysft.config.deepspeed.json_file import DeepSpeedJson
    from ulysft.training.run import Run, join_ranks
    from ulysft.training.trainer import train_steps

    config, events, adam_step = package.load_config(None, given), [], DeepSpeedCPUAdam.step
    DeepSpeedCPUAdam.step = lambda *args, **options: events.append("u") or adam_step(*args, **options)

    def train(ranks):
        events.clear()
        with Run(config, ranks) as run:
            for layer in run.engine.model.submodules.layers:
                layer.register_forward_hook(lambda *_: events.append("f"))
            records = [(record["loss"], record["grad_norm"]) for record in train_steps(run)]
            state = {fragment.name: copy.deepcopy(fragment.tensors) for fragment in run.engine.param_shards()}
        return records, state, "".join(events)

    with join_ranks(config) as ranks:
        *overlapped, overlapped_order = train(ranks)
        DeepSpeedJson.overlaps_update = False
        *plain, plain_order = train(ranks)
    assert "fufu" in re.sub("u+", "u", overlapped_order) and "ufu" not in plain_order, overlapped_order
    assert all(norm > config.train.max_grad_norm for _, norm in plain[0])
    torch.testing.assert_close(overlapped, plain, rtol=0, atol=0)


def test_an_offloaded_update_runs_between_the_next_layers_and_changes_no_bit(tmp_path, settings):
    """With clipping, and with small weights that ZeRO-3 keeps gathered."""
    path = small_buckets(tmp_path, "zero3_ulysses")
    path.write_text(path.read_text().replace('persistence_threshold": 0', 'persistence_threshold": 100'))
    given = [*settings, f"ds_config={path}", "train.lr=1e-2", "train.max_grad_norm=0.1", "train.weight_decay=0.1"]
    Job(2, with_and_without_overlap, given).wait().expect(0)


def frozen_in_the_backward_pass(argv):
    from ulysft.zero.engine import Engine

    if os.environ["RANK"] == "1":
        Engine.backward = lambda self, loss: time.sleep(600)
    command(argv)


def test_zero_2_waits_for_the_runs_time_out_and_not_the_backends(settings):
    argv = ["train", *settings, "ds_config=zero2", "train.sequence_parallel=1", "train.timeout=8s"]
    ended = Job(2, frozen_in_the_backward_pass, argv).wait()
    assert ended.statuses == [1, 1] and ended.stderr.count("error:") == 1 and "Traceback" not in ended.stderr
    assert re.search("Rank 1 on .* kept the other ranks waiting for train.timeout=8s", ended.stderr), ended.stderr


def renamed(argv, name):
    """As in a release of DeepSpeed that calls it something else."""
    from ulysft.runtime.environment import import_deepspeed

    deepspeed = import_deepspeed()
    initialize = deepspeed.initialize

    def changed(**options):
        engine, *rest = initialize(**options)
        zero = engine.optimizer
        if name == "state":
            type(zero).state = {}
        else:
            delattr(zero if name in vars(zero) else type(zero), name)
        return engine, *rest

    deepspeed.initialize = changed
    command(argv)


@pytest.mark.parametrize(
    ("zero", "name"),
    [
        ("zero3_ulysses", "grad_position"),
        ("zero3_ulysses", "_optimizer_step"),
        ("zero3_ulysses", "_reassign_or_swap_out_partitioned_parameters"),
        ("zero2", "update_lp_params"),
        ("zero2", "state"),  # there is none before the first update
    ],
)
def test_a_name_that_deepspeed_has_changed_is_found_before_a_step_is_logged(tmp_path, settings, zero, name):
    said = Job(2, renamed, ["train", *settings, f"ds_config={zero}"], name).wait().expect(2).stderr
    assert said.count("are not what ulysft expects") == 1 and "Traceback" not in said and "step 1/" not in said
    assert name in said


def counting_calls(given):
    from ulysft.training.run import Run
    from ulysft.training.trainer import train_steps

    with Run(package.load_config(None, given)) as run:
        calls, layers = [], run.engine.model.submodules.layers
        run.engine.model.register_forward_hook(lambda *_: calls.append(None))
        assert [record["examples"] for record in train_steps(run)] == [4, 4, 4, 4] and len(calls) == 4 * 2
        # Recomputing leaves no weight gathered.
        assert all(weight.numel() == 0 for weight in layers.parameters() if not weight.ds_persist)


def test_micro_batches_that_are_empty_on_all_ranks_are_not_run(tmp_path, settings):
    given = [*settings, "train.sequence_parallel=1", "train.grad_accum=500", "memory.recompute_layers=true"]
    Job(2, counting_calls, [*given, f"ds_config={small_buckets(tmp_path, 'zero3_ulysses')}"]).wait().expect(0)
