"""Online GRPO on real ranks: its gradients, its files, a kill, and a simulated vLLM server that restarts."""

import json
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import reference
from tests.support.ranks import Job, command, metrics
from tests.support.simulated_vllm import SimulatedVllm
from tests.support.tiny import tiny_model, tiny_tokenizer, words
from tests.support.trained import LORA, Trained, commands, train_together
from ulysft.checkpoint.format import Checkpoint
from ulysft.export.exporter import export

pytestmark = pytest.mark.slow

# The rewards of the last prompt's rollouts are all equal.
PROMPTS = [
    {"id": f"prompt-{number}", "prompt": words(6 + 3 * number, number), "modulus": modulus}
    for number, modulus in enumerate([3, 5, 4, 1])
]
FUNCTIONS = """
def reward(completion_ids, modulus):
    return [sum(ids) % divisor for ids, divisor in zip(completion_ids, modulus)]

def nothing(completions):
    return [0] * len(completions)

calls = []

def fails_in_the_second_step(prompts):
    calls.append(prompts)
    if len(calls) > 4:
        raise TimeoutError("The judge is down.")
    return list(range(len(prompts)))

def two_turns(episode):
    episode.generate()
    episode.add_text(" w50 w51")
    episode.generate()
"""
# The ranks as (dp, sp), the DeepSpeed JSON, further settings, and the options of the reference.
CASES = {
    "full": ((1, 2), "zero3_ulysses", ["grpo.beta=0.2", "sampling.temperature=0.8"], {"beta": 0.2, "temperature": 0.8}),
    "lora": ((2, 1), "zero2", [LORA, "grpo.beta=0.5", "grpo.loss=gspo"], {"beta": 0.5, "loss": "gspo"}),
    "episodes": ((1, 3), "zero3_no_offload", [LORA, "grpo.rollout={functions}:two_turns", "data.seq_len=40"], {}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Many tokens end its answers, so that they have different lengths."""
    model = Path(tiny_model(tmp_path_factory.mktemp("model")))
    tiny_tokenizer(model)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(2, 14))}))
    return model


def online_run(folder, model, layout, zero, *settings):
    functions = folder / "functions.py"
    functions.write_text(FUNCTIONS)
    common = ["task=grpo", f"grpo.reward={functions}:reward", "grpo.num_generations=4", "sampling.max_new_tokens=12"]
    common += ["train.global_batch_size=4", "train.keep_checkpoints=9"]
    settings = [setting.format(functions=functions) for setting in settings]
    return Trained(folder, model, PROMPTS, *layout, zero, *common, *settings, main=None)


def saved_rollouts(out, step):
    records = [json.loads(line) for line in (out / f"rollouts/step-{step:06}.jsonl").read_text().splitlines()]
    for record in records:
        assert record["id"] == f"prompt-{int(record['prompt_source'].rpartition(':')[2]) - 1}"
        tokens = zip(record["input_ids"], record["completion_mask"], strict=True)
        record["labels"] = [token if is_sampled else -100 for token, is_sampled in tokens]
    return records


def assert_sampled_by(model, records, temperature=1.0):
    for record in records:
        assert record["logprobs"] == pytest.approx(
            reference.token_log_probs(model, record, temperature).tolist(), abs=1e-4
        )


@pytest.fixture(scope="module")
def runs(tmp_path_factory, model):
    runs = {
        name: online_run(tmp_path_factory.mktemp(name), model, layout, zero, *settings)
        for name, (layout, zero, settings, _) in CASES.items()
    }
    train_together(2, [runs["full"], runs["lora"]])
    train_together(3, [runs["episodes"]])
    return runs


@pytest.mark.parametrize("name", CASES)
def test_a_step_samples_with_the_latest_weights_and_has_the_gradients_of_its_saved_rollouts(runs, name):
    run, options = runs[name], CASES[name][3]
    run.read()
    records, model = saved_rollouts(run.out, 2), run.before()
    assert_sampled_by(model, records, options.get("temperature", 1.0))
    loss, expected = reference.grpo(model, reference.load(run.model), records, **options)
    run.assert_exact(model, loss)

    assert len(records) == run.record["examples"] == 16 and len({len(record["logprobs"]) for record in records}) > 2
    assert run.record["reward"] == pytest.approx(sum(record["reward"] for record in records) / 16)
    assert run.record["policy_lag"] == 0 and run.record["logprob_gap"] < 1e-5 and run.record["uniform_fraction"] >= 0.25
    if "beta" in options:
        assert run.record["kl"] == pytest.approx(expected["kl"], rel=1e-3) and expected["kl"] > 1e-4


def test_what_the_episode_adds_is_context_and_is_not_learned(runs):
    records = saved_rollouts(runs["episodes"].out, 1)
    with_two_turns = [record for record in records if "w50 w51" in record["completion_text"]]
    assert with_two_turns
    for record in with_two_turns:
        start = record["completion_mask"].index(1)
        assert [token for token, label in zip(record["input_ids"], record["labels"]) if label < 0][start:] == [50, 51]  # noqa: B905


def test_the_published_policy_is_the_final_model(runs):
    for name, file in (("full", "model.safetensors"), ("lora", "adapter_model.safetensors")):
        out = runs[name].out
        assert [path.name for path in (out / "policy").iterdir()] == ["step-2"]
        torch.testing.assert_close(
            load_file(out / "policy/step-2" / file), load_file(out / "final" / file), rtol=0, atol=0
        )


def test_the_offline_task_reads_the_saved_rollouts_and_takes_the_same_first_step(runs, tmp_path):
    run = runs["full"]
    argv = [argument for argument in run.argv if not argument.startswith(("grpo.reward", "grpo.num_generations"))]
    argv += [f"output_dir={tmp_path / 'offline'}", "train.max_steps=1", "train.global_batch_size=16"]
    argvs = [
        ["train", *argv, f"data.train={run.out}/rollouts/step-000001.jsonl"],
        ["steps", *argv, f"data.train={run.out}/rollouts"],
    ]
    ended = Job(1, commands, [[*one, "train.sequence_parallel=1"] for one in argvs]).wait().expect(0)
    assert "warning" not in ended.stderr and "32 rollouts" in ended.stdout
    for name in ("loss", "grad_norm", "reward"):
        assert metrics(tmp_path / "offline")[0][name] == pytest.approx(metrics(run.out)[0][name], rel=1e-4)


def killed_in_step(argv, step):
    from ulysft.zero.engine import Engine

    update, taken = Engine.update, []

    def dying(self, lr):
        taken.append(lr)
        if len(taken) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        return update(self, lr)

    Engine.update = dying
    command(argv)


def test_a_killed_run_resumes_to_the_same_weights_and_evaluations(model, tmp_path):
    settings = ["grpo.beta=0.2", "train.max_steps=5", "train.save_every=2", "train.global_batch_size=2"]
    settings += [f"data.eval={tmp_path / 'data.jsonl'}", "train.eval_on_start=true", "train.keep_best=reward"]
    run = online_run(tmp_path, model, (1, 2), "zero3_ulysses", *settings)
    cut = tmp_path / "cut"
    argv = ["train", *run.argv, f"output_dir={cut}"]
    Job(2, killed_in_step, argv, 4).wait().expect(-signal.SIGKILL)
    evaluation = ["eval", *run.argv, "--json", f"model.name={cut / 'final'}"]
    ended = Job(2, commands, [["train", *run.argv], argv, evaluation]).wait().expect(0)

    assert "Resuming from" in ended.stderr
    assert [line["tokens"] for line in metrics(cut)] == [line["tokens"] for line in metrics(run.out)]
    found, expected = (load_file(out / "final/model.safetensors") for out in (cut, run.out))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [saved_rollouts(cut, step) for step in range(1, 6)] == [
        saved_rollouts(run.out, step) for step in range(1, 6)
    ]
    assert len(list((cut / "abandoned-rollouts-1").iterdir())) == 2
    evaluations = metrics(cut, "eval_reward")
    assert evaluations == metrics(run.out, "eval_reward") and [line["step"] for line in evaluations] == [0, 5]
    assert json.loads(ended.stdout)["reward"] == evaluations[-1]["eval_reward"] == -evaluations[-1]["eval_loss"]
    results = [json.loads(line) for line in (cut / "eval/step-5.jsonl").read_text().splitlines()]
    assert [len(result["completions"]) for result in results] == [4] * 4


def test_a_step_in_which_no_group_differs_changes_nothing(model, tmp_path):
    run = online_run(tmp_path, model, (1, 2), "zero3_ulysses", "grpo.reward={functions}:nothing")
    train_together(2, [run])
    assert [(line["loss"], line["grad_norm"], line["tokens"]) for line in metrics(run.out)] == [(0, 0, 0)] * 2
    torch.testing.assert_close(load_file(run.out / "final/model.safetensors"), load_file(model / "model.safetensors"))


def test_the_finished_steps_are_saved_when_the_reward_function_fails(model, tmp_path):
    settings = ["grpo.reward={functions}:fails_in_the_second_step", "train.save_every=30m"]
    run = online_run(tmp_path, model, (1, 2), "zero3_ulysses", *settings)
    assert "The judge is down." in Job(2, command, ["train", *run.argv]).wait().expect(2).stderr
    assert Checkpoint.read(run.out / "checkpoints/step-1").step == 1


def policy_after(run, step):
    if step == 0:
        return reference.load(run.model)
    folder = run.out.parent / f"after-step-{step}"
    if not folder.exists():
        export(Checkpoint.read(run.out / f"checkpoints/step-{step}"), folder)
    return reference.load(folder, base=run.model if run.lora else None)


@pytest.mark.parametrize("settings", [[], [LORA]], ids=["full", "lora"])
def test_a_server_samples_one_step_ahead_and_gets_the_policy_again_after_a_restart(model, tmp_path, settings):
    with SimulatedVllm(model) as server:
        groups_sampled = []

        def restart_in_the_third_step(call):
            if call.path == "/v1/completions" and call.body.get("n", 1) > 1:
                groups_sampled.append(call)
                if len(groups_sampled) == 10:
                    server.restart()

        server.before_call = restart_in_the_third_step
        more = [
            f"sampling.server={server.url}",
            "train.max_steps=4",
            "train.lr=2e-3",
            f"data.eval={tmp_path}/data.jsonl",
        ]
        run = online_run(tmp_path, model, (1, 2), "zero3_ulysses", *more, *settings)
        ended = train_together(2, [run])
    assert "has the current policy" in ended.stderr
    assert [line["policy_lag"] for line in metrics(run.out)] == [0, 1, 1, 1] and metrics(run.out, "eval_reward")
    for step in range(1, 5):
        records = saved_rollouts(run.out, step)
        assert {record["policy_step"] for record in records} == {max(0, step - 2)}
        assert_sampled_by(policy_after(run, max(0, step - 2)), records)
    run.read(4)
    trained = run.before()
    run.assert_exact(trained, reference.grpo(trained, reference.load(model), records)[0])
    assert run.record["logprob_gap"] > 1e-3


def hold_back_the_second_step(server):
    """Return the list of the groups that the server is asked for, and an event that lets it answer after step 1."""
    groups_sampled, may_answer = [], threading.Event()

    def before_call(call):
        if call.path == "/v1/completions" and call.body.get("n", 1) > 1:
            groups_sampled.append(call)
            if len(groups_sampled) > len(PROMPTS):
                may_answer.wait(120)

    server.before_call = before_call
    return groups_sampled, may_answer


def test_a_step_trains_while_the_server_is_still_sampling_the_next(model, tmp_path):
    with SimulatedVllm(model) as server:
        run = online_run(tmp_path, model, (1, 1), "zero3_ulysses", f"sampling.server={server.url}", LORA)
        groups_sampled, may_answer = hold_back_the_second_step(server)
        job = Job(1, command, ["train", *run.argv])
        job.wait_until(lambda: len(groups_sampled) > len(PROMPTS) and (run.out / "checkpoints/step-1").exists(), 100)
        assert not (run.out / "rollouts/step-000002.jsonl").exists()
        may_answer.set()
        job.wait().expect(0)


def test_a_run_that_waits_for_its_server_saves_and_stops_on_sigterm(model, tmp_path):
    with SimulatedVllm(model) as server:
        settings = [f"sampling.server={server.url}", LORA, "train.save_every=30m"]
        run = online_run(tmp_path, model, (1, 2), "zero3_ulysses", *settings)
        _, may_answer = hold_back_the_second_step(server)
        job = Job(2, command, ["train", *run.argv])
        job.wait_until(lambda: (run.out / "metrics.jsonl").exists() and metrics(run.out), 100)
        time.sleep(1)  # By then, the run has looked for a signal after the step, and waits.
        for process in job.processes:
            os.kill(process.pid, signal.SIGTERM)
        ended = job.wait()
        may_answer.set()
    assert "Stopped after step 1 (SIGTERM)" in ended.expect(75).stderr
    assert Checkpoint.read(run.out / "checkpoints/step-1").step == 1


def test_a_server_that_computes_with_other_weights_is_refused_before_the_update(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    changed = reference.load(model)
    changed.lm_head.weight.data *= -5
    changed.save_pretrained(other)
    with SimulatedVllm(other, served_model_name=str(model)) as server:
        run = online_run(tmp_path, model, (1, 2), "zero3_ulysses", f"sampling.server={server.url}", LORA)
        said = Job(2, command, ["train", *run.argv]).wait().expect(2).stderr
    assert "is not computing the policy that it was given" in said and not metrics(run.out)
