"""The sampler that runs in the job, against plain Transformers on each sequence alone."""

import weakref
from collections import Counter

import pytest
import torch

from tests.support import reference
from tests.support.tiny import example, tiny_model
from ulysft import load_config
from ulysft.config.task_settings import SamplingSettings
from ulysft.model.hf.frozen_model import frozen_model
from ulysft.sampling import in_job
from ulysft.sampling.base import Policy, Request

STOP_IDS = list(range(3, 12))


CHANGES = {"lfm2": {"conv_bias": True}}


def sampler_for(**settings):
    def describe(policy):
        return frozen_model(load_config(None, [f"model.name={policy.folder}"]))

    return in_job.TransformersSampler(SamplingSettings(**settings), STOP_IDS, describe, torch.float32)


def requests():
    prompts = [example(length, 1, length)["input_ids"] for length in (23, 1, 9, 14)]
    return [Request(prompt, 12 - seed, 10 * len(prompt) + seed) for prompt in prompts for seed in range(3)]


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "gemma3",
        "qwen3_5",
        "deepseek_v3",
        "gemma2",
        "llama4",
        "qwen4",
        "minimax_m3",
        "lfm2",
        "nemotron_h",
        "qwen3_5_multimodal",
    ],
)
def test_log_probs_are_those_of_each_sequence_alone_whatever_it_is_batched_with(tmp_path, monkeypatch, family):
    policy = Policy(0, tiny_model(tmp_path / "model", family, **CHANGES.get(family, {})), is_adapter=False)
    monkeypatch.setattr(in_job, "PREFILL_TOKENS", 20)  # Some chunks then hold nothing but padding for a short prompt.
    sampler = sampler_for(temperature=0.7, top_p=0.9)
    completions, model = sampler.sample(policy, requests()), reference.load(policy.folder)
    for request, (token_ids, log_probs) in zip(requests(), completions, strict=True):
        record = {"input_ids": request.prompt_ids + token_ids, "labels": [-100] * len(request.prompt_ids) + token_ids}
        assert log_probs == pytest.approx(reference.token_log_probs(model, record, 0.7).tolist(), abs=1e-4)
        assert not set(token_ids[:-1]) & set(STOP_IDS)
        assert token_ids[-1] in STOP_IDS or len(token_ids) == request.max_new_tokens
    assert {token_ids[-1] in STOP_IDS for token_ids, _ in completions} == {True, False}

    monkeypatch.setattr(in_job, "MAX_BATCH_SEQUENCES", 1)
    assert [alone.token_ids for alone in sampler.sample(policy, requests())] == [one.token_ids for one in completions]


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.3, 0.6)])
def test_tokens_are_drawn_from_the_models_distribution_and_not_by_its_generation_config(tmp_path, temperature, top_p):
    folder = tiny_model(tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text('{"do_sample": true, "top_k": 1, "repetition_penalty": 9.0}')
    logits = reference.load(folder)(input_ids=torch.tensor([[20, 21]])).logits[0, -1].detach()
    probs = (logits / temperature).softmax(0)
    in_order = probs.sort(descending=True)
    probs[in_order.indices[in_order.values.cumsum(0) - in_order.values >= top_p]] = 0
    draws = 6000
    completions = sampler_for(temperature=temperature, top_p=top_p).sample(
        Policy(0, folder, False), [Request([20, 21], 1, seed) for seed in range(draws)]
    )
    counts = Counter(completion.token_ids[0] for completion in completions)
    expected = draws * probs / probs.sum()
    for token, mean in enumerate(expected.tolist()):
        assert abs(counts[token] - mean) <= 5 * mean**0.5 + (2 if mean else 0)


def test_a_new_policy_replaces_the_model_and_release_frees_it(tmp_path):
    sampler = sampler_for()
    first, second = (
        Policy(step, tiny_model(tmp_path / family, family), False) for step, family in enumerate(["llama", "qwen3"])
    )
    before = sampler.sample(first, requests())
    weight = weakref.ref(next(sampler._model.parameters()))
    assert sampler.sample(second, requests()) != before and weight() is None
    weight = weakref.ref(next(sampler._model.parameters()))
    sampler.release()
    assert weight() is None and sampler.sample(first, requests()) == before
