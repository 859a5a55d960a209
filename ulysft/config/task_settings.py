"""The sections of the settings that belong to particular tasks.

As in `schema.py`, the docstrings are Markdown, from which docs/reference/settings.md is generated.
"""

from typing import Annotated, Literal

from pydantic import Field

from ulysft.config import setting_types as types
from ulysft.config.section import Section
from ulysft.config.setting_types import Count, OptionalPath, Proportion, ReadAs


class DpoSettings(Section):
    """The `dpo` section sets the loss and the reference model of direct preference optimization.

    It applies only to `task=dpo` and its subclasses. Changing one of its keys under a different task is an error. See
    [Preference tuning with DPO](../guides/dpo.md).
    """

    beta: float = Field(default=0.1, gt=0)
    """How strongly the model is held to the reference model. A higher value keeps the model closer to the reference."""

    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """The preference loss, where `c` and `r` are the log-probabilities of the chosen and the rejected answer, each
    minus the reference model's. `sigmoid` is the usual DPO loss, `-log sigmoid(beta * (c - r))`. `ipo` is
    `(c - r - 1 / (2 * beta))^2`, with `c` and `r` each divided by the number of tokens in its answer.
    """

    sft_weight: float = Field(default=0.0, ge=0)
    """The weight of a supervised term that is added to the preference loss. The term is the mean cross-entropy over the
    tokens of the chosen answers. A weight of 0 leaves the term out.
    """

    reference: OptionalPath = None
    """The [reference model](../concepts/glossary.md#reference-model), as a Hub id, a model's folder or a LoRA adapter's
    folder. It must have the same tokenizer as the trained model. `null` uses the model that the run starts from, with
    `model.adapter` applied if that is set.
    """


class GrpoSettings(Section):
    """The `grpo` section sets how a model learns from rewards.

    It applies only to `task=grpo`. See [Learning from rewards with GRPO](../guides/grpo.md), and for `grpo.reward` and
    the keys after it, [Online GRPO](../guides/online-grpo.md).
    """

    loss: Literal["dapo", "dr_grpo", "cispo", "gspo"] = "dapo"
    """The policy loss. `dapo` clips each token's probability ratio, and averages over the step's supervised tokens.
    `dr_grpo` divides the same sum by the number of rollouts times `sampling.max_new_tokens`. `cispo` caps the ratio
    instead, so that every token keeps a gradient. `gspo` clips one ratio for each rollout, and averages over rollouts.
    """

    clip: tuple[Proportion, Annotated[float, Field(ge=0)]] = (0.2, 0.28)
    """How far the probability ratio may fall below 1 and rise above 1 before it is clipped. These are TRL's `epsilon`
    and `epsilon_high`. The authors of GSPO recommend `[0.0003, 0.0004]` for it. As in TRL, `cispo` takes the second
    number as the cap on the ratio itself, so there it must be above 1. With the default value, `cispo` caps at 5.
    """

    beta: float = Field(default=0.0, ge=0)
    """The weight of a KL term that holds the model close to the reference model. A weight of 0 leaves the term out."""

    scale_rewards: bool = True
    """An advantage is a rollout's reward minus the mean reward of its group. `true` also divides it by the group's
    standard deviation plus 1e-4. The authors of Dr. GRPO recommend `false`.
    """

    reference: OptionalPath = None
    """The [reference model](../concepts/glossary.md#reference-model), as a Hub id, a model's folder or a LoRA adapter's
    folder. The KL term is measured against it, and it is taken to have sampled the rollouts that have no `logprobs`.
    `null` uses the model that the run starts from, which is the only choice for online training.
    """

    reward: Annotated[types.FunctionName | None, ReadAs.VERBATIM] = None
    """Your reward function, as `file.py:function` or `module:function`. Setting it makes training online: the data then
    holds prompts, and each step samples its own rollouts. With `null`, the data holds rollouts with their rewards.
    """

    rollout: Annotated[types.FunctionName | None, ReadAs.VERBATIM] = None
    """Your function that plays one episode of several turns, such as with tools. It is named as `grpo.reward` is, and
    needs that setting. With `null`, a rollout is a single completion.
    """

    num_generations: int = Field(default=8, ge=2)
    """The number of rollouts that online training samples for each prompt. They are compared with each other."""


class SamplingSettings(Section):
    """The `sampling` section sets how `ulysft generate` writes answers, and how `task=grpo` samples its rollouts.

    Every task accepts it. `ulysft generate` is greedy unless you set `sampling.temperature` or `sampling.top_p`, or ask
    for several samples. See [Generating answers](../guides/generating.md) and [Online GRPO](../guides/online-grpo.md).
    To train on rollouts from files, set `sampling.temperature` and `sampling.max_new_tokens` to the values that they
    were sampled with.
    """

    server: Annotated[types.ServerUrl | None, ReadAs.VERBATIM] = None
    """The URL of a server that samples, such as `http://localhost:8000`. `ulysft generate` takes an OpenAI-compatible
    server, and online training needs [vLLM](sampling-server.md). With `null`, Transformers samples in the command's own
    processes.
    """

    temperature: float = Field(default=1.0, ge=0)
    """The temperature by which the logits are divided, both in sampling and in the loss of `task=grpo`. A value of 0
    means greedy decoding, which `task=grpo` refuses.
    """

    top_p: float = Field(default=1.0, gt=0, le=1)
    """Samples only from the most likely tokens that together have this much probability. A value of 1 allows all."""

    max_new_tokens: Count = 512
    """The most tokens that an answer or a rollout may have after its prompt. In an episode of several turns, this
    covers all of the turns and the tools' results. If it is not set, `ulysft generate`
    [goes by the expected answers](../guides/generating.md#where-an-answer-ends).
    """


class ClassifySettings(Section):
    """The `classify` section says what a classification or regression head predicts.

    It applies only to `task=classify`. See [Classification and regression](../guides/classification.md).
    """

    problem: Literal["auto", "classification", "regression"] = "auto"
    """Whether the model predicts a class or a number. `auto` means regression if all labels are numbers and at least
    one has a decimal point, and otherwise classification. A model that already has such a head keeps its kind.
    """

    labels: types.ClassLabels | None = None
    """The classes, in the order of the head's outputs, such as `[negative, positive]`. `null` uses the classes of a
    model that already is a classifier, and otherwise the labels of the training data in sorted order.
    """


class DistillSettings(Section):
    """The `distill` section names the teacher, and sets the loss by which the model learns from it.

    It applies only to `task=distill`. See [Distillation](../guides/distillation.md).
    """

    teacher: OptionalPath = None
    """The teacher, as a Hub id, a model's folder or a LoRA adapter's folder. It is required. The teacher may have any
    supported architecture, but must have the same tokenizer as the trained model.
    """

    loss: Literal["forward_kl", "reverse_kl"] = "forward_kl"
    """`forward_kl` is KL(teacher || model), which makes the model cover everything that the teacher finds likely.
    `reverse_kl` is KL(model || teacher), which makes it concentrate on what the teacher finds most likely.
    """

    temperature: float = Field(default=1.0, gt=0)
    """The temperature by which the logits of both models are divided."""

    teacher_rope: types.RopeParameters | None = None
    """RoPE parameters for the teacher, in the form of `model.rope`, which applies only to the trained model. Set this
    if the examples are longer than the teacher was trained for.
    """
