"""Every gradient of GRPO on trees, against plain Transformers on each rollout alone, and its losses against TRL's."""

import pytest
import torch

from tests.support import reference
from tests.support.ranks import metrics
from tests.support.tiny import tiny_model, tiny_tokenizer
from tests.support.trained import LORA, Trained, train_together
from tests.tasks.rollouts import IGNORE, branching_rollouts, with_log_probs

pytestmark = pytest.mark.slow

# For each loss: the options of the reference, and the rollouts that lack the sampler's log-probabilities.
LOSSES = {
    "dapo": ({}, (0, 3, 11)),
    "dr_grpo": ({"beta": 0.3, "max_new_tokens": 16}, ()),
    "cispo": ({"clip": (0.2, 1.3), "temperature": 0.7}, ()),
    "gspo": ({"clip": (0.1, 0.15), "beta": 0.1, "temperature": 1.5}, (1,)),
}
LAYOUTS = {2: (1, 2), 3: (1, 3)}
CASES = [(loss, ranks, is_lora) for loss in LOSSES for ranks in LAYOUTS for is_lora in (False, True)]


def settings_of(loss):
    options = LOSSES[loss][0]
    sections = {"clip": "grpo", "beta": "grpo", "temperature": "sampling", "max_new_tokens": "sampling"}
    values = {name: list(value) if isinstance(value, tuple) else value for name, value in options.items()}
    return ["task=grpo", f"grpo.loss={loss}", *(f"{sections[name]}.{name}={values[name]}" for name in values)]


def rollouts_for(loss, model):
    options, missing = LOSSES[loss]
    return with_log_probs(branching_rollouts(), reference.load(model), options.get("temperature", 1.0), missing)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model"))
    tiny_tokenizer(model)
    runs = {}
    for loss, ranks, is_lora in CASES:
        settings = [*settings_of(loss), *([LORA] if is_lora else [])]
        dp, sp = LAYOUTS[ranks]
        if ranks == 2 and is_lora:  # Here a group is also split over several rows, and those over the ranks.
            dp, sp = 2, 1
            settings.append("data.seq_len=36")
        zero = "zero2" if loss == "cispo" and is_lora else "zero3_ulysses"
        folder = tmp_path_factory.mktemp(loss)
        runs[loss, ranks, is_lora] = Trained(
            folder, model, rollouts_for(loss, model), dp, sp, zero, *settings, main=None
        )
    for ranks in LAYOUTS:
        train_together(ranks, [run for case, run in runs.items() if case[1] == ranks])
    return runs


@pytest.mark.parametrize(("loss", "ranks", "is_lora"), CASES)
def test_gradients_equal_those_of_each_rollout_alone(runs, loss, ranks, is_lora):
    run = runs[loss, ranks, is_lora]
    run.read()
    records, model, options = rollouts_for(loss, run.model), run.before(), LOSSES[loss][0]
    expected_loss, expected = reference.grpo(model, reference.load(run.model), records, loss, **options)
    run.assert_exact(model, expected_loss)

    assert 0 < expected["clip_fraction"] < 1
    assert run.record["examples"] == len(records)
    assert run.record["tokens"] < 0.8 * sum(len(record["input_ids"]) for record in records)
    assert run.record["reward"] == pytest.approx(0.1)
    for name in ("clip_fraction", "logprob_gap", *(["kl"] if "beta" in options else [])):
        assert run.record[name] == pytest.approx(expected[name], rel=1e-4)


def test_without_sampled_log_probs_or_a_kl_term_no_reference_pass_is_made(runs):
    assert not list(runs["cispo", 2, False].out.glob("reference-*"))
    assert list(runs["dapo", 2, False].out.glob("reference-*"))


@pytest.mark.parametrize("loss", LOSSES)
def test_the_loss_and_its_gradients_are_trls(runs, loss, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer

    run = runs[loss, 2, False]
    run.read()
    records, options = rollouts_for(loss, run.model), LOSSES[loss][0]
    clip, temperature = options.get("clip", (0.2, 0.28)), options.get("temperature", 1.0)
    arguments = trl.GRPOConfig(
        tmp_path,
        loss_type="grpo" if loss == "gspo" else loss,
        importance_sampling_level="sequence" if loss == "gspo" else "token",
        epsilon=clip[0],
        epsilon_high=clip[1],
        beta=options.get("beta", 0.0),
        temperature=temperature,
        max_completion_length=options.get("max_new_tokens", 512),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )
    model = run.before()
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=arguments,
        train_dataset=Dataset.from_list([{"prompt": "w3"}]),
        processing_class=AutoTokenizer.from_pretrained(run.model),
    )
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    run.assert_exact(
        model, trainer._compute_loss(model, as_trl_inputs(records, reference.load(run.model), temperature))
    )


def as_trl_inputs(records, start, temperature):
    """Pad the rollouts as `GRPOTrainer` does. Everything after a rollout's first token counts as its completion."""

    def padded(rows):
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

    def at_supervised_tokens(values_of_records):
        values = torch.zeros(is_supervised.shape)
        values[is_supervised] = torch.cat(values_of_records).float()
        return values

    is_supervised = padded([torch.tensor(record["labels"][1:]) != IGNORE for record in records])
    ids = padded([torch.tensor(record["input_ids"]) for record in records])
    mask = padded([torch.ones(len(record["input_ids"]), dtype=torch.int64) for record in records])
    at_start = [reference.token_log_probs(start, record, temperature).detach() for record in records]
    sampled = [
        torch.tensor(record.get("logprobs", own.tolist())) for record, own in zip(records, at_start, strict=True)
    ]
    advantages = [value.expand(len(own)) for value, own in zip(reference.advantages(records), at_start, strict=True)]
    return {
        "prompt_ids": ids[:, :1],
        "prompt_mask": mask[:, :1],
        "completion_ids": ids[:, 1:],
        "completion_mask": mask[:, 1:],
        "tool_mask": is_supervised.long(),
        "advantages": at_supervised_tokens(advantages),
        "old_per_token_logps": at_supervised_tokens(sampled),
        "ref_per_token_logps": at_supervised_tokens(at_start),
        "num_items_in_batch": is_supervised.sum(),
    }


def test_a_whole_step_of_trls_trainer_has_our_loss(tmp_path):
    """Here TRL samples the rollouts, and computes their advantages itself."""
    trl = pytest.importorskip("trl")
    from datasets import Dataset
    from transformers import AutoTokenizer

    model, records = tiny_model(tmp_path / "model"), []
    tokenizer = (tiny_tokenizer(model), AutoTokenizer.from_pretrained(model))[1]

    def reward(prompts, completion_ids, **_):
        rewards = [float(sum(ids) % 5) for ids in completion_ids]
        for prompt, ids, value in zip(prompts, completion_ids, rewards, strict=True):
            prompt_ids = tokenizer(prompt)["input_ids"]
            records.append({"input_ids": prompt_ids + ids, "labels": [IGNORE] * len(prompt_ids) + ids, "reward": value})
        return rewards

    arguments = trl.GRPOConfig(
        tmp_path / "trl",
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=60,
        max_steps=1,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        report_to="none",
    )
    prompts = Dataset.from_list([{"prompt": "w5 w6 w7 w8 w9 w10"}, {"prompt": "w11 w12 w13"}])
    trainer = trl.GRPOTrainer(
        reference.load(model), reward, args=arguments, train_dataset=prompts, processing_class=tokenizer
    )
    trainer.train()
    run = Trained(tmp_path, model, records, 1, 2, "zero3_ulysses", "task=grpo")
    theirs, ours = trainer.state.log_history[0], metrics(run.out)[0]
    assert len({len(record["input_ids"]) for record in records}) > 2 and abs(theirs["loss"]) > 1e-3
    for name in ("loss", "grad_norm", "reward"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)
