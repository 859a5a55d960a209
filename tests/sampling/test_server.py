"""`ServerSampler` against the simulation of vLLM. Plain Transformers says which policy a completion came from."""

import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers

from tests.support.simulated_vllm import SimulatedVllm
from tests.support.tiny import VOCAB, tiny_model
from ulysft.config import load_config
from ulysft.config.loading import to_public_yaml
from ulysft.config.task_settings import SamplingSettings
from ulysft.errors import Failure, UserError
from ulysft.sampling import server as server_module
from ulysft.sampling.base import Policy, Request
from ulysft.sampling.server import ServerSampler

PROMPTS = ([5, 6, 7, 8], [9, 10, 11])
REQUESTS = [Request(PROMPTS[seed % 2], 4, seed) for seed in range(4)]
COMPLETIONS = "/v1/completions"
BOTH_KINDS = pytest.mark.parametrize("is_adapter", [True, False], ids=["adapter", "full"])


@pytest.fixture(autouse=True)
def _no_key_and_short_pauses(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(server_module, "FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model whose generation config would change the sampling in every way that vLLM lets it."""
    folder = tiny_model(tmp_path_factory.mktemp("base"))
    defaults = {"do_sample": True, "temperature": 0.3, "top_k": 2, "top_p": 0.5, "min_p": 0.5}
    defaults |= {"repetition_penalty": 3.0, "eos_token_id": list(range(VOCAB))}
    Path(folder, "generation_config.json").write_text(json.dumps(defaults))
    return folder


@pytest.fixture
def server(base):
    with SimulatedVllm(base) as started:
        yield started


@pytest.fixture
def publish(base, tmp_path):
    """Save a policy whose weights depend on `seed`, and return it with its model."""

    def publish(is_adapter, step=1, seed=None, run="run", **lora):
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        if is_adapter:
            model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | lora))
        torch.manual_seed(step if seed is None else seed)
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter) * 0.1)
        folder = tmp_path / run / "policy" / f"step-{step}"
        shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(folder)
        return Policy(step, folder, is_adapter), model.eval()

    return publish


def sampler_for(server, stop_token_ids=(), timeout=20.0, **settings):
    return ServerSampler(SamplingSettings(**{"server": server.url} | settings), stop_token_ids, timeout)


def assert_sampled_by(model, completions, requests=REQUESTS, temperature=1.0):
    for request, completion in zip(requests, completions, strict=True):
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([[*request.prompt_ids, *completion.token_ids]])).logits[0]
        log_probs = (logits[len(request.prompt_ids) - 1 : -1] / temperature).log_softmax(-1)
        expected = log_probs.gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
        assert completion.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


def is_rollout(call):
    return call.path == COMPLETIONS and "seed" in call.body


def rollout_bodies(server):
    return [call.body for call in server.calls if is_rollout(call)]


def at_nth_call(number, action, matches=lambda call: True):
    """Return a hook for the simulation that acts once, at the call with this number among those that match."""
    seen, lock = [], threading.Lock()

    def hook(call):
        with lock:
            if matches(call):
                seen.append(call)
                if len(seen) == number:
                    action()

    return hook


@BOTH_KINDS
def test_each_step_samples_from_its_policy_with_only_the_runs_settings(server, publish, is_adapter):
    sampler = sampler_for(server, temperature=0.7)
    for step in (1, 2):
        policy, model = publish(is_adapter, step)
        completions = sampler.sample(policy, REQUESTS)
        assert_sampled_by(model, completions, temperature=0.7)
        assert [len(completion.token_ids) for completion in completions] == [4] * 4
        assert completions[0] != completions[2]
    salts = [body["cache_salt"] for body in rollout_bodies(server)]
    assert salts[0] == salts[1] != salts[2] == salts[3]


def test_a_completion_ends_with_its_stop_token(server, publish):
    stop_token_ids = range(0, VOCAB, 3)
    requests = [Request(PROMPTS[0], 60, seed) for seed in range(6)]
    for completion in sampler_for(server, stop_token_ids).sample(publish(True)[0], requests):
        *body, last = completion.token_ids
        assert last in stop_token_ids and not set(body) & set(stop_token_ids)


def test_a_group_is_one_request_and_the_groups_are_sent_together(server, publish):
    policy, model = publish(True)
    requests = [Request(PROMPTS[index % 2], 2, 2**63 - 1 - index) for index in range(6)] + [Request(PROMPTS[0], 3, 0)]
    all_arrived = threading.Barrier(3, timeout=10)
    server.before_call = lambda call: is_rollout(call) and all_arrived.wait()
    sampler = sampler_for(server)
    completions = sampler.sample(policy, requests)
    assert_sampled_by(model, completions, requests)
    assert sorted(body["n"] for body in rollout_bodies(server)) == [1, 3, 3]
    assert len(completions[-1].token_ids) == 3

    assert sampler.sample(policy, requests) == completions and sampler.sample(policy, []) == []
    assert len(server.bodies("/v1/load_lora_adapter")) == 1


@BOTH_KINDS
def test_a_path_that_is_published_again_is_loaded_again(server, publish, is_adapter):
    first_process = sampler_for(server)
    for seed, sampler in enumerate([first_process, first_process, sampler_for(server)]):
        policy, model = publish(is_adapter, step=3, seed=seed)
        assert_sampled_by(model, sampler.sample(policy, REQUESTS))


def test_a_run_unloads_its_old_adapters_and_no_others(server, publish):
    sampler_for(server).sample(publish(True, run="other")[0], REQUESTS)
    others = set(server.engine.adapters)
    sampler_for(server).sample(publish(True, 7)[0], REQUESTS)  # This process is killed, and so is never closed.
    resumed = sampler_for(server)
    for step in (5, 6):
        resumed.sample(publish(True, step)[0], REQUESTS)
    (name,) = set(server.engine.adapters) - others
    assert "step-6" in name
    resumed.close()
    assert set(server.engine.adapters) == others


@pytest.mark.parametrize("hook", ["before_call", "after_call"])
@BOTH_KINDS
def test_a_restart_at_any_call_never_gives_completions_of_another_policy(server, publish, is_adapter, hook):
    policy, model = publish(is_adapter)
    requests = REQUESTS[:1]
    sampler_for(server).sample(policy, requests)
    call_count = len(server.calls)
    assert call_count >= 7
    for number in range(1, call_count + 1):
        server.restart()
        first_engine = server.engine
        setattr(server, hook, at_nth_call(number, server.restart))
        assert_sampled_by(model, sampler_for(server).sample(policy, requests), requests)
        assert server.engine is not first_engine


@BOTH_KINDS
def test_a_server_that_is_down_between_calls_is_awaited_and_given_the_policy(server, publish, is_adapter, capsys):
    policy, model = publish(is_adapter)
    sampler = sampler_for(server)
    expected = sampler.sample(policy, REQUESTS)
    server.restart()
    assert sampler.sample(policy, REQUESTS) == expected
    server.stop()
    threading.Timer(0.3, server.start).start()
    assert sampler.sample(policy, REQUESTS) == expected
    assert_sampled_by(model, expected)
    assert "Retrying for up to" in capsys.readouterr().err


def test_finished_groups_are_not_sampled_again_after_a_restart(server, publish):
    def restart_after_the_other_group():
        time.sleep(0.5)
        server.restart()

    policy, model = publish(False)
    hook = at_nth_call(1, restart_after_the_other_group)
    server.before_call = lambda call: is_rollout(call) and call.body["prompt"] == PROMPTS[1] and hook(call)
    assert_sampled_by(model, sampler_for(server).sample(policy, REQUESTS))
    assert sorted(body["prompt"] for body in rollout_bodies(server)) == [PROMPTS[0], PROMPTS[1], PROMPTS[1]]


def test_a_dead_engine_is_awaited_although_it_answers_with_status_500(server, publish):
    def crash():
        server.engine.is_dead = True
        threading.Timer(0.3, server.restart).start()

    policy, model = publish(True)
    server.before_call = at_nth_call(1, crash, is_rollout)
    assert_sampled_by(model, sampler_for(server).sample(policy, REQUESTS))


def test_a_restart_is_noticed_although_the_old_connection_stays_open(server, publish):
    finished = threading.Event()

    def restart_and_hang(call):
        if is_rollout(call) and len(rollout_bodies(server)) == 1:
            server.restart()
            finished.wait(60)

    policy, model = publish(False)
    server.before_call = restart_and_hang
    assert_sampled_by(model, sampler_for(server, timeout=2).sample(policy, REQUESTS[:1]), REQUESTS[:1])
    assert len(rollout_bodies(server)) == 2
    finished.set()


def test_a_request_may_take_longer_than_the_timeout(server, publish):
    server.before_call = lambda call: is_rollout(call) and time.sleep(1.5)
    assert sampler_for(server, timeout=0.8).sample(publish(True)[0], REQUESTS[:1])
    assert len(rollout_bodies(server)) == 1


def test_a_server_that_stays_down_or_frozen_ends_the_run(server, publish):
    policy, _ = publish(True)
    thawed = threading.Event()
    server.before_call = lambda call: thawed.wait(60)
    with pytest.raises(Failure, match="has not answered for"):
        sampler_for(server, timeout=0.3).sample(policy, REQUESTS)
    server.stop()
    thawed.set()
    with pytest.raises(UserError, match=r"has been unavailable for .* raise train\.timeout"):
        sampler_for(server, timeout=0.3).sample(policy, REQUESTS)


def test_a_request_that_always_kills_the_server_ends_the_run(server, publish):
    server.after_call = lambda call: is_rollout(call) and server.restart()
    with pytest.raises(Failure, match="5 times in a row"):
        sampler_for(server).sample(publish(True)[0], REQUESTS[:1])


def test_closing_ends_a_call_in_another_thread(server, publish):
    policy, _ = publish(True)
    sampler = sampler_for(server, timeout=600)
    arrived, finished = threading.Event(), threading.Event()
    server.before_call = lambda call: is_rollout(call) and (arrived.set(), finished.wait(60))
    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(sampler.sample, policy, REQUESTS)
        assert arrived.wait(20)
        sampler.close()
        with pytest.raises(Failure, match="closed"):
            sampling.result(5)
    assert not server.engine.adapters
    finished.set()


@pytest.mark.parametrize(
    ("is_adapter", "flags", "settings", "fix"),
    [
        (True, {"enable_lora": False}, {}, "--enable-lora"),
        (True, {"max_lora_rank": 1}, {}, "--max-lora-rank 8"),
        (True, {"runtime_lora_updating": False}, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        (False, {"dev_mode": False}, {}, "VLLM_SERVER_DEV_MODE=1"),
        (True, {"max_model_len": 7}, {}, "--max-model-len 8"),
        (True, {"max_new_tokens": 2}, {}, "--override-generation-config"),
        (True, {"api_key": "secret"}, {}, "VLLM_API_KEY"),
        (True, {"logprobs_mode": "raw_logprobs"}, {"temperature": 0.7}, "--logprobs-mode processed_logprobs"),
        (True, {"logprobs_mode": "processed_logprobs"}, {"top_p": 0.9}, "--logprobs-mode raw_logprobs"),
        (True, {"logprobs_mode": "raw_logits"}, {}, "--logprobs-mode processed_logprobs"),
        (False, {"logprobs_mode": "processed_logits"}, {}, "--logprobs-mode processed_logprobs"),
    ],
)
def test_wrong_flags_are_refused_at_once_with_the_fix(server, publish, is_adapter, flags, settings, fix):
    server.restart(**flags)
    with pytest.raises(UserError, match=fix):
        sampler_for(server, **settings).sample(publish(is_adapter)[0], REQUESTS)
    assert len(server.bodies("/v1/load_lora_adapter") + server.bodies("/pause")) <= 1


def test_a_temperature_together_with_top_p_is_refused_because_no_mode_is_exact(server):
    with pytest.raises(UserError, match="Set one of the two to 1"):
        sampler_for(server, temperature=0.7, top_p=0.9)


def test_flags_are_checked_again_after_a_restart(server, publish):
    policy, _ = publish(True)
    sampler = sampler_for(server, temperature=0.7)
    sampler.sample(policy, REQUESTS)
    server.restart(logprobs_mode="raw_logprobs")
    with pytest.raises(UserError, match="--logprobs-mode"):
        sampler.sample(policy, REQUESTS)


def test_an_adapter_needs_no_development_routes_and_top_p_leaves_raw_log_probs_alone(server, publish):
    server.restart(dev_mode=False, logprobs_mode="raw_logprobs")
    policy, model = publish(True)
    assert_sampled_by(model, sampler_for(server, top_p=0.5).sample(policy, REQUESTS))
    assert {body["top_p"] for body in rollout_bodies(server)} == {0.5}


def test_a_different_base_model_is_refused_unless_it_is_served_under_the_right_name(base, publish, tmp_path):
    policy, model = publish(True)
    with SimulatedVllm(shutil.copytree(base, tmp_path / "copy")) as server:
        with pytest.raises(UserError, match="--served-model-name"):
            sampler_for(server).sample(policy, REQUESTS)
        server.restart(served_model_name=base)
        assert_sampled_by(model, sampler_for(server).sample(policy, REQUESTS))


def test_full_weights_are_refused_by_a_server_with_more_layers(publish, tmp_path):
    deeper = tiny_model(tmp_path / "deeper", num_hidden_layers=5)
    with SimulatedVllm(deeper) as server, pytest.raises(UserError, match="num_hidden_layers=5"):
        sampler_for(server).sample(publish(False)[0], REQUESTS)


def test_weights_that_another_run_has_loaded_are_never_sampled_from(server, publish):
    policy, _ = publish(False)
    sampler = sampler_for(server)
    sampler.sample(policy, REQUESTS)
    sampler_for(server).sample(publish(False, seed=9, run="other")[0], REQUESTS)
    with pytest.raises(UserError, match="separate server"):
        sampler.sample(policy, REQUESTS)
    with pytest.raises(UserError, match="no longer has the weights"):
        sampler_for(server).sample(publish(True, run="third")[0], REQUESTS)


def test_what_vllm_cannot_do_is_refused(server, publish):
    with pytest.raises(UserError, match=r"lora\.modules_to_save"):
        sampler_for(server).sample(publish(True, modules_to_save=["lm_head"])[0], REQUESTS)
    with pytest.raises(UserError, match=r"from 0\.01 to 2"):
        sampler_for(server, temperature=0.001)


def test_a_url_with_another_path_is_refused_but_may_end_in_v1(server, publish):
    policy, _ = publish(True)
    assert ServerSampler(SamplingSettings(server=f"{server.url}/v1/"), [], 20).sample(policy, REQUESTS)
    with pytest.raises(UserError, match="URL of a vLLM server"):
        ServerSampler(SamplingSettings(server=f"{server.url}/docs"), [], 20).sample(policy, REQUESTS)


def test_credentials_reach_the_server_and_no_message_or_saved_setting(server, publish, monkeypatch, capsys):
    policy, _ = publish(True)
    url = server.url.replace("://", "://me:hunter2@")
    with_password = ServerSampler(SamplingSettings(server=url), [], 0.2)
    with_password.sample(policy, REQUESTS)
    assert {call.authorization for call in server.calls} == {"Basic bWU6aHVudGVyMg=="}

    server.restart(api_key="hunter3")
    monkeypatch.setenv("VLLM_API_KEY", "hunter3")
    assert sampler_for(server).sample(policy, REQUESTS)
    monkeypatch.setenv("VLLM_API_KEY", "hunter4")
    with pytest.raises(UserError, match="rejects") as wrong_key:
        sampler_for(server).sample(policy, REQUESTS)
    server.stop()
    with pytest.raises(UserError, match="unavailable") as down:
        with_password.sample(policy, REQUESTS)

    saved = to_public_yaml(load_config(None, []).with_(sampling={"server": url}))
    assert server.url in saved
    assert "hunter" not in f"{wrong_key.value} {down.value} {capsys.readouterr().err} {saved}"


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://host", "http://", "http://host:x", "http://host?key=hunter2"])
def test_the_setting_must_be_a_url(url):
    with pytest.raises(UserError, match=r"sampling\.server is .* such as http://localhost:8000") as error:
        load_config(None, [f"sampling.server={url}"])
    assert "hunter2" not in str(error.value)
