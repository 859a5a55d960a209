"""Published models pass the start-up check with their real settings, and the plan counts them as others do."""

import pytest

from tests.support.published import save_config
from ulysft import load_config
from ulysft.model.parity_check import check_parity
from ulysft.model.tracing.model_spec import trace_model
from ulysft.planning.parameters import ParameterCounts
from ulysft.pretrained.model_config import Pretrained

pytestmark = pytest.mark.slow

# Of the language model, without a layer that predicts further tokens.
TOTALS = {
    "Qwen/Qwen3.5-9B": 8_953_803_264,
    "Qwen/Qwen3.5-35B-A3B": 34_660_610_688,
    "Qwen/Qwen3-Next-80B-A3B-Thinking": 79_674_391_296,
    "Qwen/Qwen3-30B-A3B-Instruct-2507": 30_532_122_624,
    "openai/gpt-oss-20b": 20_914_757_184,
    "google/gemma-4-31B-it": 30_697_345_280,
    "google/gemma-4-26B-A4B-it": 25_233_141_760,
    "microsoft/phi-4": 14_659_507_200,
    "microsoft/Phi-4-mini-instruct": 3_836_021_760,
    "allenai/Olmo-3.1-32B-Instruct": 32_233_522_176,
    "HuggingFaceTB/SmolLM3-3B": 3_075_098_624,
    "mistralai/Ministral-3-3B": 3_429_006_336,
    "mistralai/Mixtral-8x7B-v0.1": 46_702_792_704,
    "ibm-granite/granite-3.3-2b-instruct": 2_533_539_840,
    "zai-org/GLM-4.5-Air": 106_852_245_504,
    "deepseek-ai/DeepSeek-V3.1": 671_026_404_352,
    "openai/gpt-oss-120b": 116_829_156_672,
}
ACTIVE = {
    "Qwen/Qwen3.5-35B-A3B": 3_454_988_928,
    "Qwen/Qwen3-30B-A3B-Instruct-2507": 3_353_032_704,
    "google/gemma-4-26B-A4B-it": 3_822_530_560,
    "mistralai/Mixtral-8x7B-v0.1": 12_879_925_248,
    "deepseek-ai/DeepSeek-V3.1": 37_552_282_624,
}


def read(name, folder):
    config = load_config(None, {"model.name": save_config(name, folder)})
    return config, Pretrained.read(config.model)


@pytest.mark.parametrize("name", TOTALS)
def test_a_published_model_is_exact_and_has_its_known_size(name, tmp_path):
    config, pretrained = read(name, tmp_path)
    check_parity(pretrained)
    counts = ParameterCounts.of(config, pretrained)
    assert counts.total == TOTALS[name]
    if name in ACTIVE:
        assert counts.active == ACTIVE[name]


def test_the_last_18_layers_of_gemma_4_e4b_read_the_keys_of_two_earlier_ones(tmp_path):
    pretrained = read("google/gemma-4-E4B-it", tmp_path)[1]
    check_parity(pretrained)
    sources = trace_model(pretrained.config).sharing_layers(range(42))
    assert [index for index in sources if sources[index]] == list(range(24, 42))
    assert (sources[24], sources[41]) == ({"sliding_attention": 22}, {"full_attention": 23})
