"""How the user's reward function is called, and what it may return."""

from contextlib import closing

import pytest

from ulysft import UserError
from ulysft.runtime.user_function import UserFunction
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
    with closing(RewardFunction(f"{tmp_path}/rewards.py:reward")) as function:
        return function.score(groups)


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


def test_an_async_function_may_keep_a_semaphore_from_step_to_step(tmp_path):
    source = "import asyncio\nslot = asyncio.Semaphore(1)\nasync def reward(completions):\n"
    (tmp_path / "judge.py").write_text(source + "    async with slot:\n        return await asyncio.sleep(0, [1, 0])")
    with closing(RewardFunction(f"{tmp_path}/judge.py:reward")) as function:
        assert [function.score([group(), group()]) for _ in range(2)] == [[[1, 0]] * 2] * 2


def test_the_functions_of_one_file_share_its_globals(tmp_path):
    (tmp_path / "agent.py").write_text("seen = []\nplay = seen.append\ndef reward(completions):\n    return seen")
    UserFunction(f"{tmp_path}/agent.py:play", "rollout function").function(7)
    assert RewardFunction(f"{tmp_path}/agent.py:reward").score([group(texts=["3"])]) == [[7]]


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
