import json
import re
import resource
from dataclasses import replace
from pathlib import Path

import pytest
import transformers

from tests.support.published import save_config
from tests.support.ranks import Job, command, ulysft
from tests.support.tiny import example, tiny_model, write_jsonl
from ulysft import load_config
from ulysft.planning import plan
from ulysft.planning.advice import Change, apply_changes
from ulysft.planning.duration import step_duration
from ulysft.planning.fastest import find_fastest
from ulysft.planning.footprint import Hardware
from ulysft.planning.gpu_specs import GPU_SPECS
from ulysft.planning.memory import MemoryModel
from ulysft.planning.preflight import Inputs, preflight
from ulysft.planning.storage import estimate_storage
from ulysft.planning.work import Work, step_work
from ulysft.pretrained.model_config import Pretrained
from ulysft.steps import plan_steps
from ulysft.units import GIB, format_size, parse_size

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RECIPES = sorted((ROOT / "examples/recipes").glob("*.yaml"))


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    return save_config("meta-llama/Llama-3.1-8B-Instruct", tmp_path_factory.mktemp("8b"))


def estimate(model, hardware, seq_len, sp, *settings, supervised=1 / 256):
    config = load_config(None, [f"model.name={model}", *settings])
    return replace(MemoryModel.of(config, Pretrained.read(config.model), hardware, seq_len, supervised), sp=sp)


@pytest.mark.parametrize("sp", [1, 8])
def test_a_million_tokens_on_each_rank_take_72_gib_at_most(llama_8b, sp):
    asked = estimate(llama_8b, Hardware(sp, sp, 80 * GIB, None), sp * 2**20, sp)
    assert asked.param_counts.total == 8_030_261_248
    footprint = asked.footprint()
    assert footprint.memory.offload
    hidden_states = 2**20 * 4096 * 2
    assert 4 * hidden_states < sum(footprint.device.values()) <= 72 * GIB
    assert footprint.host["kept activations"] == pytest.approx(sp * 32 * 2 * hidden_states, rel=0.01)


def test_not_keeping_attention_halves_the_host_memory(llama_8b):
    hardware = Hardware(8, 8, 80 * GIB, None)
    kept, recomputed = (
        estimate(llama_8b, hardware, 2**21, 8, f"memory.keep_attention={keep}").footprint().host["kept activations"]
        for keep in (True, False)
    )
    assert recomputed == pytest.approx(kept / 2, rel=0.01)


def test_four_bits_take_a_quarter_of_the_layers_weights(llama_8b):
    plain, packed = (
        estimate(
            llama_8b, Hardware(1, 1, 80 * GIB, None), 4096, 1, "ds_config=zero2", "lora.r=8", f"model.load_in_4bit={on}"
        )
        for on in (False, True)
    )
    saved = plain.footprint().device["weights"] - packed.footprint().device["weights"]
    assert saved == 32 * (2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336) * 1.5


@pytest.mark.parametrize(("gpus", "host", "settings"), [(1, 128, ["lora.r=16"]), (8, 1024, [])])
def test_auto_recomputes_as_few_layers_as_make_it_fit(llama_8b, gpus, host, settings):
    model = estimate(llama_8b, Hardware(gpus, gpus, 80 * GIB, host * GIB), gpus * 2**20, gpus, *settings)
    found = model.footprint()
    assert found.fits and found.memory.offload
    assert not apply_changes(model, [Change("memory.recompute_layers", found.memory.recompute - 1)]).footprint().fits
    assert replace(model, hardware=replace(model.hardware, host_memory=None)).footprint().memory.recompute == 0


def test_with_a_small_host_it_recomputes_on_the_device(llama_8b):
    found = estimate(llama_8b, Hardware(1, 1, 80 * GIB, 20 * GIB), 2**18, 1, "lora.r=16").footprint()
    assert found.fits and not found.memory.offload and 0 < found.memory.recompute < 30


def test_what_does_not_fit_is_told_what_would(llama_8b):
    hardware = ["--gpus-per-node", 8, "--gpu", "a100", "--host-memory", "512GB"]
    settings = ["data.seq_len=1Mi", "memory.recompute_layers=false", "train.max_steps=10", "train.save_every=2"]
    ended = ulysft(1, "plan", *hardware, f"model.name={llama_8b}", *settings, "--json", "--check").expect(2)
    found = json.loads(ended.stdout)
    assert not found["fits"] and "longest row" not in ended.stderr
    assert found["host_bytes"] == sum(found["host"].values()) and "rope_type: yarn" in found["notes"][-1]
    assert found["total_seconds"] == pytest.approx(10 * found["step_seconds"])
    assert (found["checkpoint_bytes"], found["disk_bytes"]) == (12 * 8_030_261_248, 3 * 12 * 8_030_261_248)

    def fits(seq_len, *more):
        return estimate(
            llama_8b, Hardware(8, 8, 80 * GIB, 512 * GIB), seq_len, 8, settings[1], *more
        ).footprint_if_fits()

    assert fits(2**20, *found["remedy"]) and fits(found["longest_row"], *found["longest_row_settings"])
    assert not fits(int(found["longest_row"] * 1.03))


def test_the_fastest_settings_keep_the_steps_and_undo_only_what_costs_time(llama_8b):
    settings = ("train.grad_accum=8", "memory.keep_attention=false", "memory.offload_activations=false")
    model = estimate(llama_8b, Hardware(8, 8, 80 * GIB, None), 2**16, 8, "ds_config=zero3_ulysses", *settings)
    rates = GPU_SPECS["h100"].rates(bf16=True)

    def timing(one, memory):
        layout = one.step_layout()
        assert layout.rows_per_step == 8
        return step_duration(one, memory, step_work(one.config, None, layout, one.supervised_share), rates).step

    best = find_fastest(model, model.step_layout(), timing)
    advised = {str(one) for one in best.changes}
    assert advised == {"ds_config=zero3_no_offload", "memory.keep_attention=true"}
    assert best.seconds < 0.9 * timing(model, model.footprint().memory)


def test_indexed_attention_with_few_heads_takes_the_time_to_fetch_its_keys(tmp_path):
    transformers.Qwen4TextConfig(num_hidden_layers=4).save_pretrained(tmp_path)
    model, rates = estimate(tmp_path, Hardware(1, 1, 80 * GIB, None), 2**15, 1), GPU_SPECS["h100"].rates(bf16=True)
    work = Work(1, 2**15, 2**29, 2**15, 0, 2**15)
    # A query fetches 2,052 keys and values of 256 elements for each of 2 heads. The backward pass counts four times.
    fetching = 5 * 2**15 * 2052 * 2 * 2 * 256 * 2 / rates.memory_bandwidth
    assert fetching < step_duration(model, model.memory_config(), work, rates).parts["attention"] < 1.5 * fetching


def test_attention_takes_its_operations_over_the_rate_and_recomputing_adds_a_forward_pass(llama_8b):
    model, rates = estimate(llama_8b, Hardware(8, 8, 80 * GIB, None), 2**20, 8), GPU_SPECS["h100"].rates(bf16=True)
    forward, work = 4 * 2**39 * 4096 / 8 / rates.attention, Work(3, 2**20, 2**39, 2**20, 0, 3 * 2**20)
    for count in (0, 10):
        found = step_duration(model, replace(model.memory_config(), recompute=count), work, rates)
        assert found.parts["attention"] == pytest.approx(3 * (32 * 3.5 + count) * forward)


def test_the_disk_holds_only_as_many_checkpoints_as_are_saved(llama_8b):
    model = estimate(llama_8b, Hardware(1, 1, 80 * GIB, None), 4096, 1)
    short, long = (plan_steps(rows=10, epochs=epochs) for epochs in (1, 10))
    assert estimate_storage(model, short, 60) == (12 * model.param_counts.total, 14 * model.param_counts.total)
    assert estimate_storage(model, long, 60).peak == 36 * model.param_counts.total

    def peak(plan, **train):
        return (
            estimate_storage(replace(model, config=model.config.with_(train=train)), plan, 60).peak
            / model.param_counts.total
        )

    assert [peak(plan, save_every="epoch") for plan in (short, long)] == [14, 36]
    assert peak(long, keep_best="loss") == 36 + 14  # its checkpoint and its export


def test_the_longest_row_s_settings_can_be_pasted_beside_both_batch_sizes(tmp_path):
    batch = ("train.global_batch_size=4", "train.grad_accum=1")
    model = estimate(tiny_model(tmp_path), Hardware(4, 4, 80 * GIB, None), 64, 1, *batch)
    longest, settings = plan.longest_row(model)
    steps = load_config(None, [*batch, *settings]).plan(rows=4, seq_len=longest, world_size=4)
    assert (steps.sequence_parallel, steps.rows_per_step) == (4, 4)


def plans_with_batches(argv):
    """In a process of its own, whose peak is ours alone."""
    peaks = []
    for size in (1, 10**6):
        with pytest.raises(SystemExit, match=r"^0$"):
            command([*argv, f"train.micro_batch_size={size}"])
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    assert peaks[1] - peaks[0] < GIB / 8


def test_few_supervised_tokens_are_warned_of_and_a_million_rows_take_no_memory(tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [example(200, 5, seed) for seed in range(30)])
    argv = ["plan", f"model.name={tiny_model(tmp_path / 'model')}", f"data.train={data}", f"data.cache_dir={tmp_path}"]
    ended = Job(1, plans_with_batches, argv).wait().expect(0)
    assert "fits: none" not in ended.stdout
    assert re.findall(r"only about (\d+) supervised", ended.stderr) == ["5"]
    assert "GPU hours (without start-up" in ended.stdout


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_fits_as_the_table_says(recipe, tmp_path):
    flags = {"nodes": "1"} | dict(re.findall(r"--([a-z-]+) (\S+)", recipe.read_text().splitlines()[1]))
    config, per_node = load_config(recipe), int(flags["gpus-per-node"])
    config = config.with_(model={"name": save_config(config.model.name, tmp_path)})
    memory = (parse_size(flags[name], name) for name in ("gpu-memory", "host-memory"))
    hardware = Hardware(int(flags["nodes"]) * per_node, per_node, *memory, gpu_spec=GPU_SPECS["h100"])
    run = preflight(config, hardware, Inputs.DATA_IF_AVAILABLE)
    footprint = run.fit.footprint
    assert footprint.fits and config.data.seq_len <= run.pretrained.max_positions
    row = next(line for line in (ROOT / "examples/README.md").read_text().splitlines() if f"{recipe.name})" in line)
    sizes = " | ".join(format_size(sum(parts.values())) for parts in (footprint.device, footprint.host))
    assert row.endswith(f"| `{footprint.ds_config}` | {footprint.memory.keep_activations} | {sizes} |")
