import json
import re
from pathlib import Path

import pytest
import torch

from tests.support.published import save_config
from tests.support.ranks import ulysft
from ulysft import load_config
from ulysft.planning import plan
from ulysft.planning.memory import Hardware, MemoryModel
from ulysft.planning.parameters import ParameterCounts
from ulysft.pretrained import Pretrained
from ulysft.units import GIB, format_size, parse_size

ROOT = Path(__file__).parents[2]
RECIPES = sorted((ROOT / "examples/recipes").glob("*.yaml"))


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    return save_config("meta-llama/Llama-3.1-8B-Instruct", tmp_path_factory.mktemp("8b"))


def estimate(model, hardware, seq_len, sp, *settings, supervised=1 / 256):
    config = load_config(None, [f"model.name={model}", *settings])
    return MemoryModel(config, Pretrained.read(config.model), hardware, seq_len, sp, torch.bfloat16, supervised)


@pytest.mark.parametrize("sp", [1, 8])
def test_a_million_tokens_on_each_rank_take_72_gib_at_most(llama_8b, sp):
    asked = estimate(llama_8b, Hardware(sp, sp, 80 * GIB, None), sp * 2**20, sp)
    assert ParameterCounts.of(asked.config, asked.pretrained).total == 8_030_261_248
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


def test_what_does_not_fit_is_told_what_would(llama_8b):
    hardware = ["--gpus-per-node", 8, "--gpu-memory", "80GB", "--host-memory", "512GB"]
    argv = ["plan", *hardware, f"model.name={llama_8b}", "data.seq_len=1Mi"]
    found = json.loads(ulysft(1, *argv, "--json").expect(0).stdout)
    assert not found["fits"] and found["remedy"] == ["memory.keep_attention=false"]
    assert found["host_bytes"] == sum(found["host"].values()) and "rope_type: yarn" in found["notes"][-1]

    def fits(seq_len, *settings):
        return estimate(llama_8b, Hardware(8, 8, 80 * GIB, 512 * GIB), seq_len, 8, *settings).footprint().fits

    assert fits(2**20, *found["remedy"])
    assert fits(found["longest_row"]) and not fits(int(found["longest_row"] * 1.03))


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_each_recipe_fits_as_the_table_says(recipe, tmp_path):
    flags = {"nodes": "1"} | dict(re.findall(r"--([a-z-]+) (\S+)", recipe.read_text().splitlines()[1]))
    config, per_node = load_config(recipe), int(flags["gpus-per-node"])
    config = config.with_(model={"name": save_config(config.model.name, tmp_path)})
    memory = (parse_size(flags[name], name) for name in ("gpu-memory", "host-memory"))
    pretrained = Pretrained.read(config.model)
    footprint = plan.model_for(config, pretrained, Hardware(int(flags["nodes"]) * per_node, per_node, *memory))[
        0
    ].footprint()
    assert footprint.fits and config.data.seq_len <= pretrained.max_positions
    row = next(line for line in (ROOT / "examples/README.md").read_text().splitlines() if f"{recipe.name})" in line)
    assert f"| {format_size(sum(footprint.device.values()))} | {format_size(sum(footprint.host.values()))} |" in row
