"""How the user's reward function is called, and what it may return."""

import pytest

from ulysft import UserError
from ulysft.sampling.episodes import Prompt, Rollout
from ulysft.tasks.online.rewards import Group, RewardFunction


def group(given_prompt="Sum?", texts=("3", "four"), **fields):
    rollouts = [
        Rollout([7], [True], [-1.0], text, [{"role": "assistant", "content": text}], False, {"calls": index})
        for index, text in enumerate(texts)
    ]
    return Group(Prompt("prompts.jsonl:4", [5], fields, {}), given_prompt, rollouts)


def score(tmp_path, source, *groups):
    (tmp_path / "rewards.py").write_text(source)
    return RewardFunction(f"{tmp_path}/rewards.py:reward").score(groups)


def test_the_function_gets_the_arguments_that_it_names(tmp_path):
    source = "def reward(completions, answer, extras, weight=10):\n"
    source += "    return [weight * (c == a) + e['calls'] for c, a, e in zip(completions, answer, extras)]"
    assert score(tmp_path, source, group(answer="3", other=1), group(answer="four")) == [[10, 1], [0, 11]]


def test_a_reward_function_of_trls_works_as_it_is():
    pytest.importorskip("trl")
    chat = group([{"role": "user", "content": "Sum?"}], texts=("<think>\nhm\n</think>\n3", "3"), answer="3")
    assert RewardFunction("trl.rewards:think_format_reward").score([chat]) == [[1.0, 0.0]]


def test_an_async_function_scores_all_groups_at_once(tmp_path):
    source = "import asyncio\nbarrier = asyncio.Barrier(2)\nasync def reward(prompts):\n"
    source += "    await asyncio.wait_for(barrier.wait(), 10)\n    return [len(prompt) for prompt in prompts]"
    assert score(tmp_path, source, group("a"), group("abc")) == [[1, 1], [3, 3]]


def test_the_function_cannot_change_the_tokens_that_are_trained_on(tmp_path):
    scored = group()
    score(tmp_path, "def reward(completion_ids):\n    return [ids.pop() for ids in completion_ids]", scored)
    assert [rollout.token_ids for rollout in scored.rollouts] == [[7], [7]]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def reward(completions): return [1.0, float('nan')]", "a list of 2 finite numbers"),
        ("def reward(completions): return [1.0, None]", "a list of 2 finite numbers"),
        ("def reward(completions): return [1.0]", "a list of 2 finite numbers"),
        ("def reward(completions): return 1.0", "a list of 2 finite numbers"),
        ("def reward(completions): return '01'", "a list of 2 finite numbers"),
        ("def reward(completions, solution): return []", "argument solution.* are answer, prompts, completions"),
        ("def reward(completions):\n    return [int(text) for text in completions]", r"ValueError.*rewards\.py:2"),
    ],
)
def test_a_mistake_is_named_with_the_prompts_file_and_line(tmp_path, source, expected):
    with pytest.raises(UserError, match=f"(?s)prompts.jsonl:4: .*{expected}"):
        score(tmp_path, source, group(answer="3"))
