"""Plain Transformers in one process, on each example alone: what every gradient is compared with."""

import json
import re
from pathlib import Path

import torch
from transformers import AutoConfig, AutoTokenizer

from ulysft.model.skeleton import model_class


def load(folder, *, base=None, reward=False, dtype=torch.float32, **options):
    """A model, or with `base` an adapter on it, as docs/guides/lora.md says to load them."""
    config = AutoConfig.from_pretrained(folder if Path(folder, "config.json").exists() else base)
    auto = model_class(config, "score" if reward else "lm_head")
    options |= {"dtype": dtype, "attn_implementation": "eager"}
    if base is None:
        model, report = auto.from_pretrained(folder, output_loading_info=True, **options)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        return model
    from peft import PeftModel

    if Path(folder, "head_config.json").exists():
        config = AutoConfig.from_pretrained(base, **json.loads(Path(folder, "head_config.json").read_text()))
        config.id2label = {int(index): label for index, label in config.id2label.items()}
    elif reward:
        config.num_labels = 1
    model = auto.from_pretrained(base, config=config, **options)
    if Path(folder, "tokenizer.json").exists():
        size = len(AutoTokenizer.from_pretrained(folder))
        model.resize_token_embeddings(max(size, config.get_text_config().vocab_size))
    model = PeftModel.from_pretrained(model, folder, is_trainable=True, autocast_adapter_dtype=False)
    # In eval mode, on some CPUs, bitsandbytes turns 4-bit layers into ones that pass no gradient on.
    return model.train() if "quantization_config" in options else model


def token_losses(model, record):
    """The loss of each supervised token, and whether it is the first choice."""
    labels = torch.tensor(record["labels"][1:])
    logits = model(input_ids=torch.tensor([record["input_ids"]])).logits[0, :-1][labels != -100]
    logits, labels = logits.to(torch.promote_types(logits.dtype, torch.float32)), labels[labels != -100]
    return torch.nn.functional.cross_entropy(logits, labels, reduction="none"), logits.argmax(-1) == labels


def answer_loss(model, records):
    return torch.cat([token_losses(model, record)[0] for record in records]).mean()


def loss_with_balance_loss(model, records, weight):
    """Return Transformers' `loss` and `aux_loss` of each example alone, averaged by the examples' supervised tokens."""
    (model.get_base_model() if hasattr(model, "get_base_model") else model).router_aux_loss_coef = weight
    counts = torch.tensor([sum(label != -100 for label in record["labels"][1:]) for record in records])
    outputs = [
        model(**{key: torch.tensor([ids]) for key, ids in record.items()}, output_router_logits=True)
        for record in records
    ]
    losses = torch.stack([torch.stack([output.loss, output.aux_loss]) for output in outputs])
    return counts / counts.sum() @ losses


def score(model, ids):
    return model(input_ids=torch.tensor([ids])).logits[0, 0].float()


def pair_loss(model, pairs):
    margins = torch.stack([score(model, chosen) - score(model, rejected) for chosen, rejected in pairs])
    return -torch.nn.functional.logsigmoid(margins).mean()


def answers_of(records):
    """Of records of ids, each pair's chosen and rejected example."""

    def example(prompt, answer):
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    return [
        [example(one["prompt"], own) for own in (one["chosen"], other)] for one in records for other in one["rejected"]
    ]


def dpo(model, start, records, beta=0.1, loss="sigmoid", sft_weight=0.0):
    """The loss, and each pair's reward margin."""
    losses, margins, chosen = [], [], []
    for pair in answers_of(records):
        own = [token_losses(model, one)[0].double() for one in pair]
        ratios = [token_losses(start, one)[0].detach() - mine for one, mine in zip(pair, own, strict=True)]
        margins.append(beta * (ratios[0].sum() - ratios[1].sum()))
        ipo = (ratios[0].mean() - ratios[1].mean() - 1 / (2 * beta)) ** 2
        losses.append(ipo if loss == "ipo" else -torch.nn.functional.logsigmoid(margins[-1]))
        chosen.append(own[0])
    return torch.stack(losses).mean() + sft_weight * torch.cat(chosen).mean(), torch.stack(margins).detach()


def supervised_logits(model, record):
    labels = torch.tensor(record["labels"][1:])
    return model(input_ids=torch.tensor([record["input_ids"]])).logits[0, :-1][labels != -100].double()


def token_log_probs(model, record, temperature=1.0):
    labels = torch.tensor([label for label in record["labels"][1:] if label != -100])
    return (supervised_logits(model, record) / temperature).log_softmax(1).gather(1, labels[:, None])[:, 0]


def advantages(records, scale=True):
    """Each rollout's own advantage, or else its reward relative to those of its `group`."""
    found = []
    for record in records:
        if "advantage" in record:
            found.append(torch.tensor(record["advantage"], dtype=torch.float64))
            continue
        rewards = torch.tensor([other["reward"] for other in records if other.get("group") == record["group"]]).double()
        found.append((record["reward"] - rewards.mean()) / (rewards.std() + 1e-4 if scale else 1))
    return found


def grpo(model, start, records, loss="dapo", clip=(0.2, 0.28), beta=0.0, temperature=1.0, max_new_tokens=512):
    """Return the loss of the rollouts, each computed alone, and the metrics that a step logs."""
    token_losses, clipped, kls, gaps = [], [], [], []
    for record, advantage in zip(records, advantages(records), strict=True):
        log_probs = token_log_probs(model, record, temperature)
        at_start = token_log_probs(start, record, temperature).detach()
        sampled = torch.tensor(record["logprobs"], dtype=torch.float64) if "logprobs" in record else at_start
        log_ratios = log_probs - sampled
        ratios = log_ratios.mean().exp().expand_as(log_ratios) if loss == "gspo" else log_ratios.exp()
        if loss == "cispo":
            objective = ratios.clamp(max=clip[1]).detach() * advantage * log_probs
            clipped.append((ratios > clip[1]) & (advantage > 0))
        else:
            unclipped, bounded = ratios * advantage, ratios.clamp(1 - clip[0], 1 + clip[1]) * advantage
            objective = torch.min(unclipped, bounded)
            clipped.append(bounded < unclipped)
        kls.append(((at_start - log_probs).exp() - (at_start - log_probs) - 1) * log_ratios.exp())
        gaps.append(log_ratios.abs())
        token_losses.append(beta * kls[-1] - objective)
    if loss == "gspo":
        total = torch.stack([losses.mean() for losses in token_losses]).mean()
    elif loss == "dr_grpo":
        total = torch.cat(token_losses).sum() / (len(records) * max_new_tokens)
    else:
        total = torch.cat(token_losses).mean()
    metrics = {"clip_fraction": clipped, "kl": kls, "logprob_gap": gaps}
    return total, {name: torch.cat(values).double().mean().item() for name, values in metrics.items()}


def distillation(model, teacher, records, reverse=False, temperature=1.0):
    """Return the mean KL divergence at the supervised tokens, over the part of the vocabulary that both models have."""
    ours = torch.cat([supervised_logits(model, record) for record in records])
    theirs = torch.cat([supervised_logits(teacher, record) for record in records]).detach()
    size = min(ours.shape[1], theirs.shape[1])
    ours, theirs = ((logits[:, :size] / temperature).log_softmax(1) for logits in (ours, theirs))
    first, second = (ours, theirs) if reverse else (theirs, ours)
    return (first.exp() * (first - second)).sum(1).mean()


def gradients(model, loss):
    """By the names that the weights have in files."""
    model.zero_grad()
    loss.backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return {re.sub(r"(\.modules_to_save)?\.default\b", "", name): grad.float() for name, grad in found.items()}


def relative(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_same_gradients(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    errors = {name: relative(found[name], grad) for name, grad in expected.items()}
    wrong = {name: error for name, error in errors.items() if not error < tolerance}
    assert not wrong, wrong
