"""What the plan chooses where the settings say `auto`, and what it tells about speed."""

import argparse
import json
import re
import shlex
import shutil
from dataclasses import replace

import pytest

from tests.planning.test_plan import estimate, llama_8b  # noqa: F401
from tests.support.ranks import ulysft
from tests.support.tiny import tiny_model
from ulysft import load_config
from ulysft.cli import plan as plan_command
from ulysft.config.deepspeed.json_file import DeepSpeedJson
from ulysft.planning.advice import find_remedy, out_of_memory
from ulysft.planning.ds_choice import (
    FasterJson,
    advice_to_switch_json,
    choose_ds_config,
    choose_for_evaluation,
    much_faster_json,
)
from ulysft.planning.duration import step_duration
from ulysft.planning.footprint import Hardware
from ulysft.planning.gpu_specs import GPU_SPECS
from ulysft.planning.plan import longest_row
from ulysft.planning.work import Work
from ulysft.shipped import shipped
from ulysft.units import GIB

H100 = GPU_SPECS["h100"].rates(bf16=True)
NODE = Hardware(8, 8, 80 * GIB, 1024 * GIB)


@pytest.fixture
def model(llama_8b):  # noqa: F811
    return lambda hardware, tokens, *settings: estimate(llama_8b, hardware, tokens, hardware.world_size, *settings)


def row(tokens, example_length=None):
    return Work(1, tokens, tokens * (example_length or tokens) / 2, 128, 128, tokens)


@pytest.mark.parametrize(
    ("hardware", "tokens", "settings", "expected"),
    [
        (NODE, 2**17, [], "zero3_no_offload"),
        (NODE, 2**13, [], "zero3_no_offload"),
        (NODE, 2**13, ["lora.r=16"], "zero2"),  # So short a row cannot hide ZeRO-3's gathers.
        (Hardware(1, 1, 80 * GIB, 256 * GIB), 2**15, [], "zero3_ulysses"),
        (Hardware(1, 1, 80 * GIB, 256 * GIB), 2**15, ["lora.r=16"], "zero3_no_offload"),
        (Hardware(1, 1, 16 * GIB, 256 * GIB), 2**15, ["lora.r=16"], "zero3_ulysses"),
        (NODE, 2**17, ["ds_config=zero3_ulysses"], "zero3_ulysses"),
    ],
)
def test_auto_is_the_fastest_json_that_fits(model, hardware, tokens, settings, expected):
    chosen = choose_ds_config(model(hardware, tokens, *settings), row(tokens), H100)
    assert chosen.config.ds_config == expected and chosen.footprint().fits


def test_cpu_ranks_offload_nothing(model):
    chosen = choose_ds_config(model(Hardware(2, 2, None, None), 1024), row(1024), None)
    assert chosen.config.ds_config == "zero3_no_offload"


@pytest.mark.parametrize(("gib", "expected"), [(24, "zero3_no_offload"), (16, "zero3_ulysses")])
def test_an_evaluation_needs_no_room_for_an_optimizer(model, gib, expected):
    assert choose_for_evaluation(model(Hardware(1, 1, gib * GIB, None), 2**13)).config.ds_config == expected


def test_the_advice_to_drop_a_json_names_the_settings_that_it_holds(tmp_path):
    values = {"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW", "params": {"lr": 1e-6}}}
    (path := tmp_path / "mine.json").write_text(json.dumps(values))
    faster = FasterJson("zero2", 2.0)
    assert "first move train.lr from" in advice_to_switch_json(faster, DeepSpeedJson.read(str(path)))
    assert "move" not in advice_to_switch_json(faster, DeepSpeedJson.read("zero3_ulysses"))


def test_a_faster_json_is_mentioned_only_if_it_fits_and_gains_much(model):
    def faster(hardware, tokens):
        return much_faster_json(model(hardware, tokens, "ds_config=zero3_ulysses"), row(tokens), H100)

    assert faster(NODE, 2**17).name == "zero3_no_offload" and faster(NODE, 2**17).speed_up > 1.4
    assert faster(NODE, 2**20) is None and faster(Hardware(1, 1, 80 * GIB, None), 2**15) is None


def test_auto_keeps_the_activations_of_as_many_layers_as_leave_a_reserve(model):
    def footprint(tokens, *settings):
        return model(NODE, tokens, "ds_config=zero3_no_offload", *settings).footprint()

    count = footprint(2**17).memory.keep_activations
    assert 0 < count < 32 and footprint(2**17).has_room_to_spare
    assert not footprint(2**17, f"memory.keep_activations={count + 1}").has_room_to_spare
    assert footprint(2**15).memory.keep_activations == 32
    for saving in ("keep_activations=false", "offload_activations=true", "recompute_layers=3", "keep_attention=false"):
        assert footprint(2**15, f"memory.{saving}").memory.keep_activations == 0
    assert footprint(2**15, "memory.keep_activations=true", "memory.recompute_layers=30").memory.keep_activations == 2


def test_activations_that_are_asked_for_are_kept_or_the_run_is_told_to_drop_them(model):
    asked = model(NODE, 2**18, "memory.keep_activations=true")
    memory = asked.footprint().memory
    assert (memory.keep_activations, memory.recompute) == (32, 0) and not asked.footprint().fits
    assert find_remedy(asked).overrides == ["memory.keep_activations=false"]
    assert "order: memory.keep_activations=false" in str(out_of_memory(asked, memory, on_gpu=True))


def test_the_longest_row_is_found_beyond_lengths_that_do_not_fit_on_fewer_ranks(model):
    """With `auto`, a GPU holds 16K tokens of a row of 16K, 32K or 64K, but only 12K of a row of 96K."""
    planned = model(NODE, 96 * 1024, "memory.keep_activations=true")
    assert planned.footprint_if_fits() and not replace(planned, seq_len=2**15, sp=2).footprint_if_fits()
    longest, settings = longest_row(planned)
    assert longest >= 96 * 1024 and "train.sequence_parallel=8" in settings


def test_kept_activations_save_the_products_of_a_forward_pass_but_for_the_last_projection(model):
    planned, work = model(NODE, 2**15), row(2**15)._replace(targets=1)
    kept, recomputed = (
        step_duration(planned, replace(planned.memory_config(), keep_activations=count), work, H100)
        for count in (32, 0)
    )
    down_projection = 4096 * 14_336 / planned.param_counts.layers[0].total
    ratio = recomputed.parts["matrix products"] / kept.parts["matrix products"]
    assert ratio == pytest.approx((4 - down_projection) / 3, rel=0.01)


def test_short_examples_get_the_slower_attention_rate(model):
    planned = model(NODE, 2**17)

    def seconds_per_pair(example_length):
        work = row(2**17, example_length)
        return step_duration(planned, planned.memory_config(), work, H100).parts["attention"] / work.attended_pairs

    assert seconds_per_pair(1024) / seconds_per_pair(8192) == pytest.approx(H100.attention / H100.short_attention)


def test_offloaded_gradients_count_three_trips_over_pcie(model):
    planned = model(Hardware(1, 1, 80 * GIB, None), 256, "ds_config=zero3_ulysses")
    only_pcie = H100._replace(host_link=1.0)
    seconds = step_duration(planned, planned.memory_config(), row(256), only_pcie).parts["ZeRO's traffic"]
    assert seconds == pytest.approx((2 * 2 + 3 * 4) * planned.param_counts.total)


@pytest.mark.slow
def test_the_plan_takes_another_gpus_rates_and_gives_tokens_per_second(tmp_path):
    given = ["plan", f"model.name={tiny_model(tmp_path)}", "data.seq_len=2048", "train.max_steps=1", "lora.r=2"]
    known = json.loads(ulysft(1, *given, "--gpu=rtx4090", "--json").expect(0).stdout)
    slower = json.loads(ulysft(1, *given, "--gpu=rtx4090", "--gpu-tflops=82.5", "--json").expect(0).stdout)
    assert slower["step"]["matrix products"] == pytest.approx(2 * known["step"]["matrix products"])
    assert known["tokens_per_second"] == pytest.approx(2048 / known["step_seconds"])
    widths = (36 + 72) * 2 + (36 + 24) * 2 + (36 + 50) * 3  # the inputs and outputs of a layer's projections
    assert known["trained_parameters"] == 2 * 2 * widths < known["parameters"]
    assert "exceeds the model's 4,096 positions" in known["notes"][-1]
    for wrong_unit in ("--gpu-link=64GB", "--gpu-tflops=71e12"):
        assert "a positive number" in ulysft(1, *given, wrong_unit).expect(2).stderr


@pytest.mark.parametrize(
    ("options", "link"),
    [(["--gpu=rtx4090"], 4e9), (["--gpu=rtx4090", "--gpu-link=50"], 50e9), (["--gpu=h100"], 450e9)],
)
def test_slower_pcie_slows_the_link_between_gpus_that_have_no_other(options, link):
    plan_command.add_arguments(parser := argparse.ArgumentParser())
    gpu_spec = plan_command._gpu_spec(parser.parse_args([*options, "--gpu-pcie=8"]))
    assert (gpu_spec.pcie, gpu_spec.link) == (8e9, link)


@pytest.mark.slow
def test_the_plans_settings_load_again_from_a_program_and_from_a_shell(tmp_path):
    path = shutil.copy(shipped("ds_configs", "zero2.json"), tmp_path / "My JSON.json")
    given = ["plan", f"model.name={tiny_model(tmp_path)}", "data.seq_len=64", "--gpu-memory=none", f"ds_config={path}"]
    settings = json.loads(ulysft(1, *given, "--json").expect(0).stdout)["settings"]
    assert load_config(None, settings).deepspeed.path == path
    assert shlex.split(re.search("^Settings .*\n(.*)", ulysft(1, *given).expect(0).stdout, re.MULTILINE)[1]) == settings
