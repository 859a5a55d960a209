"""The loop of online training: publish the policy, sample a group for each prompt, score it, and train on it."""

import contextlib
import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch

from ulysft.batch import MicroBatch
from ulysft.data.cache.annotations import field_at, id_path
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.chat.adapters.messages import without_final_answer
from ulysft.data.field_usage import FieldUsage
from ulysft.data.formats.prompts import PromptBuilder
from ulysft.data.packing.order import Step
from ulysft.data.sources.records import EVAL
from ulysft.errors import Failure, UserError
from ulysft.log import logger
from ulysft.model.forward.heads import HeadAtTargets
from ulysft.planning.storage import estimate_save_seconds
from ulysft.runtime import disk
from ulysft.runtime.stalls import expecting_to_block
from ulysft.runtime.user_function import UserFunction
from ulysft.sampling.base import Policy, Sampler
from ulysft.sampling.episodes import Episode, EpisodeSettings, Prompt, Rollout, play, seed_of
from ulysft.sampling.in_job import TransformersSampler
from ulysft.sampling.server import ServerSampler
from ulysft.tasks.base import Result
from ulysft.tasks.grpo import REFERENCE_LOG_PROBS
from ulysft.tasks.online.batches import make_micro_batches, rollout_records, write_records
from ulysft.tasks.online.policies import Policies
from ulysft.tasks.online.rewards import Group, RewardFunction, prompt_in
from ulysft.training.run import Run, StoppedWhileWaiting
from ulysft.units import format_count, parse_duration

# An evaluation plays the episodes of this many prompts at a time, unless a step has more.
_EVALUATION_PROMPTS = 32
# Rounding in bf16 gives a mean gap of about 0.03, and lagging by one large update about 0.15. At this gap, most tokens
# would be clipped.
_MAX_SERVER_GAP = 0.5
# A run that waits for the server stops when SLURM's time limit is this many saves away.
_SAVES_BEFORE_TIME_LIMIT = 2


class _PendingGroups(NamedTuple):
    """The groups of some prompts, which may still be being sampled."""

    groups: list[Group]  # They have no rollouts yet.
    policy: Policy
    wait: Callable[[], list[Rollout]]  # Returns this rank's share of the rollouts, in the order of the groups.


class OnlineRollouts:
    """Implements `training.run.Rollouts`. Every rank makes one, before a checkpoint has been restored.

    Without a server, all ranks share the sampling. With one, rank 0 has the next step sampled while this one trains, so
    that a step's rollouts come from the weights before the previous update. Rank 0 alone calls the reward function.
    """

    def __init__(self, run: Run, folder: Path | None, should_stop: Callable[[float], str | None]) -> None:
        """`folder` is the run's `output_dir`, or None if the run only evaluates."""
        config, spec, ranks = run.config, run.spec, run.ranks
        self._run = run
        self._should_stop = should_stop
        self._has_taken_a_step = False
        self._files = folder and folder / "rollouts"
        self._policies = Policies(run, folder)
        self._generations = config.grpo.num_generations
        self._has_server = config.sampling.server is not None
        stop_ids = spec.pretrained.generation_stop_ids(spec.corpus.stop_token_ids)
        self._episode_settings = EpisodeSettings(spec.corpus.vocabulary, stop_ids, config.sampling.max_new_tokens)
        self._step_metrics: dict[str, Any] = {}

        ranks.run_on_all_ranks(self._load_user_functions)
        self._sampler = ranks.run_on_all_ranks(self._make_sampler)
        self._background = ThreadPoolExecutor(1, "sampling")  # One thread, so the server has one policy at a time.
        run.on_close(self._close)

        self._starting_weights = None
        if config.grpo.beta and spec.trains:
            run.load_model()
            self._starting_weights = run.engine.copy_trained_weights()

    def micro_batches(self) -> Iterator[MicroBatch]:
        run, ranks = self._run, self._run.ranks
        assert self._files is not None
        ranks.run_on_rank0(partial(_set_aside_later_files, self._files, run.step))
        steps = run.spec.corpus.steps("train", run.plan, run.position)
        step = next(steps, None)
        sampled_ahead = None
        while step is not None:
            started = time.monotonic()
            sampling = sampled_ahead or self._start_step(step)
            groups = self._collect(sampling)
            next_step = next(steps, None)
            sampled_ahead = self._start_step(next_step) if next_step and self._has_server else None
            rewards = self._score(groups)
            self._step_metrics = _describe_rollouts(groups, rewards) | {
                "policy_lag": run.step - sampling.policy.step,
                "sampling_seconds": max(ranks.gather(time.monotonic() - started)),
            }
            self._release_sampler(sampling.policy)
            yield from self._save_and_pack(step, groups, rewards, sampling.policy)
            step = next_step

    def check_step(self, metrics: dict[str, float]) -> None:
        gap = metrics.get("logprob_gap", 0.0)
        if not self._has_server or gap <= _MAX_SERVER_GAP:
            return
        problem = (
            f"The server's log-probabilities for step {self._run.step + 1} differ from the trainer's by {gap:.2f} on "
            "average, so the server is not computing the policy that it was given. The run stopped before the update."
        )
        hint = "Start the server with the model's revision and config changes, and without quantization."
        if self._step_metrics["policy_lag"]:
            hint += " A very large update has the same effect, so if the gap was small before, lower train.lr."
        raise self._run.ranks.shared_failure(UserError(problem, hint))

    def end_step(self) -> dict[str, Any]:
        self._has_taken_a_step = True
        self._policies.current()
        return self._step_metrics

    def evaluate(self) -> list[Result]:
        source = self._run.spec.corpus.evaluation
        assert source is not None
        examples = (source.row_plan.splits == EVAL).nonzero()[0].tolist()
        prompts_at_once = max(_EVALUATION_PROMPTS, self._run.plan.rows_per_step)
        results = []
        for start in range(0, len(examples), prompts_at_once):
            prompts = [(source.cache, example) for example in examples[start : start + prompts_at_once]]
            # The seeds do not depend on the step, so that two evaluations differ less by chance.
            groups = self._collect(self._start(prompts, "evaluation", start))
            for group, rewards in zip(groups, self._score(groups), strict=True):
                results.append(
                    {
                        "source": group.prompt.source,
                        "tokens": len(group.prompt.ids),
                        "part": 0,
                        **_describe_rollouts([group], [rewards]),
                        "rewards": rewards,
                        "completions": [rollout.text for rollout in group.rollouts],
                    }
                )
        self._release_sampler(self._policies.current())
        return results

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        names = ("reward", "reward_std", "uniform_fraction", "completion_tokens", "truncated_fraction")
        metrics = {name: fmean(result[name] for result in results) for name in names}
        return {"loss": -metrics["reward"], **metrics}

    def _load_user_functions(self) -> None:
        settings = self._run.config.grpo
        assert settings.reward is not None
        self._reward_function = RewardFunction(settings.reward) if self._run.ranks.is_rank0 else None
        self._rollout_function = UserFunction(settings.rollout, "rollout function") if settings.rollout else None

    def _make_sampler(self) -> Sampler | None:
        """Return this rank's sampler, or None if it does not sample."""
        config, stop_ids = self._run.config, self._episode_settings.stop_token_ids
        if not self._has_server:
            return TransformersSampler(config.sampling, stop_ids, self._policies.as_frozen_model, self._run.setup.dtype)
        if not self._run.ranks.is_rank0:
            return None
        return ServerSampler(config.sampling, stop_ids, parse_duration(config.train.timeout, "train.timeout"))

    def _start_step(self, step: Step) -> _PendingGroups:
        prompts = [(row.cache, int(row.examples[0])) for row in step.rows]
        return self._start(prompts, "training", step.position["step"])

    def _start(self, prompts: list[tuple[TokenCache, int]], *seed_parts: object) -> _PendingGroups:
        """Begin to sample a group for each of these cached examples, with the current weights."""
        run, launch, sampler = self._run, self._run.ranks.launch, self._sampler
        policy = self._policies.current()
        groups = run.ranks.run_on_all_ranks(lambda: [self._read_group(*prompt) for prompt in prompts])
        if sampler is None:
            return _PendingGroups(groups, policy, wait=list)

        indexes = range(len(groups) * self._generations)
        if not self._has_server:
            start, stop = (len(indexes) * rank // launch.world_size for rank in (launch.rank, launch.rank + 1))
            indexes = indexes[start:stop]
        episodes = [
            Episode(
                groups[index // self._generations].prompt,
                seed_of(run.config.train.seed, *seed_parts, index),
                self._episode_settings,
            )
            for index in indexes
        ]
        play_episodes = partial(play, episodes, self._rollout_function, partial(sampler.sample, policy))
        if not self._has_server:
            return _PendingGroups(groups, policy, play_episodes)
        return _PendingGroups(groups, policy, partial(self._wait_for_server, self._background.submit(play_episodes)))

    def _wait_for_server(self, rollouts: Future[list[Rollout]]) -> list[Rollout]:
        """Return the rollouts, unless the run is asked to stop first. The server may be down for a long time."""
        seconds_needed = _SAVES_BEFORE_TIME_LIMIT * estimate_save_seconds(self._run.setup.param_counts)
        while not wait([rollouts], timeout=1).done:
            reason = self._should_stop(seconds_needed)
            # A job that requeues itself at its time limit is to take at least one step each time.
            if reason in ("Ctrl-C", "SIGTERM") or (reason and self._has_taken_a_step):
                raise StoppedWhileWaiting(reason)
        return rollouts.result()

    def _read_group(self, cache: TokenCache, example: int) -> Group:
        assert cache.records is not None
        record, entry = cache.records.fields_of(example), cache.table[example]
        options = cache.files[entry["file"]].options
        vocabulary = self._episode_settings.vocabulary
        ids = cache.ids(example, 0, int(entry["first"])).tolist()
        fields = options.columns.pick(record)
        given = prompt_in(fields)
        if isinstance(given, list):
            given = without_final_answer(given)
        template_options = {}
        if self._rollout_function and vocabulary.template_source:
            builder = PromptBuilder(options.data, vocabulary, find_context=False)
            template_options = builder.pop_template_options(fields, FieldUsage())
        record_id = field_at(record, id_path(options.columns))
        prompt = Prompt(cache.source(example), ids, record, template_options)
        return Group(prompt, given if isinstance(given, str | list) else vocabulary.decode(ids), (), record_id)

    def _collect(self, sampling: _PendingGroups) -> list[Group]:
        """Wait for the rollouts, and give them to all ranks."""
        ranks, size = self._run.ranks, self._generations
        with self._waiting_between_steps():
            local_rollouts = ranks.run_on_all_ranks(sampling.wait)
        rollouts = [rollout for share in ranks.gather(local_rollouts) for rollout in share]
        return [
            group._replace(rollouts=rollouts[index * size : (index + 1) * size])
            for index, group in enumerate(sampling.groups)
        ]

    def _score(self, groups: list[Group]) -> list[list[float]]:
        function = self._reward_function
        with self._waiting_between_steps():
            return self._run.ranks.run_on_rank0(lambda: function.score(groups) if function else [])

    @contextlib.contextmanager
    def _waiting_between_steps(self) -> Iterator[None]:
        """Wait for a server, a tool or a judge. If all ranks fail in the block, save the steps that are done."""
        try:
            with expecting_to_block(math.inf):
                yield
        except Failure:
            if self._has_taken_a_step:
                if self._sampler is not None:
                    self._sampler.release()
                self._run.save_checkpoint()
            raise

    def _release_sampler(self, used_policy: Policy) -> None:
        if self._sampler is not None:
            self._sampler.release()
        self._run.ranks.run_on_rank0(partial(self._policies.delete_older, used_policy))

    def _save_and_pack(
        self, step: Step, groups: list[Group], rewards: list[list[float]], policy: Policy
    ) -> list[MicroBatch]:
        run, number = self._run, step.position["step"]
        assert self._files is not None
        path = self._files / f"step-{number:06}.jsonl"
        records = list(rollout_records(groups, rewards, number, policy.step))
        run.ranks.run_on_rank0(partial(write_records, path, records))
        batches = run.ranks.run_on_all_ranks(partial(make_micro_batches, run, records, path, step.position))
        if self._starting_weights is not None:
            run.engine.train(False)
            with run.engine.using_weights(self._starting_weights), torch.no_grad(), run.explaining_out_of_memory():
                for batch in batches:
                    log_probs, _ = run.engine(batch=batch, scale=1.0, read_head=_log_probs_by_example_token)
                    batch["columns"][REFERENCE_LOG_PROBS.name] = log_probs.to("cpu", torch.float64)
            run.engine.train(True)
        return batches

    def _close(self) -> None:
        if self._sampler is not None:
            self._sampler.close()
        if self._reward_function is not None:
            self._reward_function.close()
        self._background.shutdown(wait=False, cancel_futures=True)
        if self._run.ranks.is_rank0:
            self._policies.delete_older()


def _log_probs_by_example_token(head: HeadAtTargets) -> torch.Tensor:
    return -head.by_example_token(head.gather(head.token_losses()))


def _describe_rollouts(groups: Sequence[Group], rewards: Sequence[Sequence[float]]) -> dict[str, float]:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    return {
        "reward": fmean(map(fmean, rewards)),
        "reward_std": fmean(map(stdev, rewards)),
        "uniform_fraction": fmean(len(set(group_rewards)) == 1 for group_rewards in rewards),
        "completion_tokens": fmean(len(rollout.token_ids) for rollout in rollouts),
        "truncated_fraction": fmean(rollout.is_truncated for rollout in rollouts),
    }


def _set_aside_later_files(folder: Path, last_step: int) -> None:
    """Move away the files of steps that this job repeats, so that the folder holds only what the weights learned."""
    matches = (re.fullmatch(r"step-(\d+)\.jsonl", path.name) for path in folder.glob("step-*.jsonl"))
    later_files = [folder / match[0] for match in matches if match and int(match[1]) > last_step]
    if not later_files:
        return
    abandoned = disk.unused_path(folder.with_name("abandoned-rollouts"))
    with disk.writing(abandoned):
        abandoned.mkdir()
        for path in later_files:
            path.rename(abandoned / path.name)
    steps = format_count(len(later_files), "step")
    logger.info(f"An earlier job had sampled {steps} that no checkpoint covers. Those rollouts are now in {abandoned}.")
