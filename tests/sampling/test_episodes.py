"""Episodes of several turns, played against a scripted model."""

import threading
import time

import pytest

from tests.data import templates
from tests.data.support import Desk
from ulysft import UserError
from ulysft.runtime.user_function import UserFunction
from ulysft.sampling.base import Completion
from ulysft.sampling.episodes import Episode, EpisodeSettings, Prompt, play

QUESTION = {"role": "user", "content": "How high is the tide?"}


class Stage:
    """Plays episodes in which the model answers each request with `reply` and the template's stop token."""

    def __init__(self, folder, template="qwen2_5"):
        self.desk, self.template, self.batches = templates.use_any_template(Desk(folder)), template, []
        self.vocabulary = self.desk.corpus([{"input_ids": [5, 6]}], **templates.template(template)).vocabulary
        self.stop_id = self.encode(self.vocabulary.chat_template.stop_token)[0]
        self.prompt_ids = self.encode(templates.render(self.desk, template, [QUESTION], prompt=True))

    def encode(self, text):
        return self.desk.tokenizer.encode(text, add_special_tokens=False)

    def play(self, body, *, episodes=1, max_new_tokens=500, reply="Reply"):
        def sample(requests):
            self.batches.append(requests)
            ids = [*self.encode(reply), self.stop_id]
            cut = [ids[: request.max_new_tokens] for request in requests]
            return [Completion(token_ids, [-1.0] * len(token_ids)) for token_ids in cut]

        source = self.desk.write("def play(episode):\n" + "".join(f"    {line}\n" for line in body), "agent.py")
        settings = EpisodeSettings(self.vocabulary, [self.stop_id], max_new_tokens)
        prompts = [
            Prompt(f"data.jsonl:{index + 1}", self.prompt_ids, {"turns": index + 1}, {}) for index in range(episodes)
        ]
        function = UserFunction(f"{source}:play", "rollout function")
        return play([Episode(prompt, index, settings) for index, prompt in enumerate(prompts)], function, sample)


@pytest.mark.parametrize("template", ["qwen2_5", "llama3", "gemma3", "phi3"])
def test_after_the_users_reply_the_tokens_are_those_of_the_rendered_conversation(tmp_path, template):
    stage = Stage(tmp_path, template)
    (rollout,) = stage.play(
        ["episode.generate()", "episode.add_message('And now?', role='user')", "episode.generate()"]
    )
    turns = [{"role": "assistant", "content": "Reply"}, {"role": "user", "content": "And now?"}]
    expected = templates.render(stage.desk, template, [QUESTION, *turns], prompt=True)
    assert stage.desk.tokenizer.decode(stage.batches[1][0].prompt_ids) == expected
    assert rollout.messages == [*turns, turns[0]] and not rollout.is_truncated
    sampled = [token for token, is_sampled in zip(rollout.token_ids, rollout.is_sampled, strict=True) if is_sampled]
    assert sampled == 2 * [*stage.encode("Reply"), stage.stop_id] and len(rollout.log_probs) == len(sampled)


def test_what_is_added_after_the_last_turn_is_not_taken_for_the_answer(tmp_path):
    (rollout,) = Stage(tmp_path, "qwen2_5").play(["episode.generate()", "episode.add_message('42')"])
    assert (rollout.messages, rollout.text) == ([{"role": "assistant", "content": "Reply"}], "Reply")


def test_extras_that_cannot_reach_the_other_ranks_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"data\.jsonl:1: The episode's extras cannot be sent"):
        Stage(tmp_path, "qwen2_5").play(["episode.generate()", "episode.extras['check'] = lambda: 1"])


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "gptoss", "glm4moe"])
def test_a_tools_result_is_written_as_the_template_writes_it_after_a_call(tmp_path, template):
    stage = Stage(tmp_path, template)
    stage.play(["episode.generate()", "episode.add_message('3 m', name='tide')", "episode.generate()"])
    call = {"type": "function", "function": {"name": "tide", "arguments": {"pier": "Last argument"}}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "tide", "content": "3 m"},
    ]
    rendered = templates.render(stage.desk, template, [QUESTION, *turns], prompt=True)
    added = stage.desk.tokenizer.decode(
        stage.batches[1][0].prompt_ids[len(stage.prompt_ids + stage.encode("Reply")) + 1 :]
    )
    assert "3 m" in added and "Last argument" not in added and rendered.endswith(added)
    end_of_call = rendered.removesuffix(added)
    assert stage.vocabulary.chat_template.trailing_special_token(end_of_call)
    assert not end_of_call.endswith(("<|start|>", "<|im_start|>", "<|start_header_id|>"))


def test_sampled_tokens_are_kept_even_if_their_text_would_be_tokenized_differently(tmp_path):
    stage = Stage(tmp_path)
    letters = [stage.encode(letter)[0] for letter in "keeper"]
    assert stage.encode("keeper") != letters
    stage.encode = lambda text: letters
    (rollout,) = stage.play(["episode.generate()", "episode.add_text('!')", "episode.generate()"])
    assert rollout.token_ids[: len(letters)] == letters and rollout.text == "keeper<|im_end|>!keeper"


def test_turns_are_sampled_in_batches_and_each_episode_ends_when_it_likes(tmp_path):
    stage = Stage(tmp_path)
    body = [
        "for turn in range(episode.record['turns']):",
        "    episode.generate()",
        "    episode.extras['turn'] = turn",
    ]
    rollouts = stage.play([*body, "    episode.add_message('ok')"], episodes=3)
    assert [len(batch) for batch in stage.batches] == [3, 2, 1]
    assert len({request.seed for batch in stage.batches for request in batch}) == 6
    assert [rollout.extras for rollout in rollouts] == [{"turn": 0}, {"turn": 1}, {"turn": 2}]
    assert all(rollout.is_sampled[-1] for rollout in rollouts)


@pytest.mark.parametrize("budget", [3, 8, 50, 70])
def test_an_endless_episode_ends_within_its_budget_even_if_it_catches_exceptions(tmp_path, budget):
    body = ["while True:", "    try: episode.generate()", "    except Exception: pass", "    episode.add_message('ok')"]
    (rollout,) = Stage(tmp_path).play(body, max_new_tokens=budget)
    assert rollout.is_truncated and 0 < len(rollout.token_ids) <= budget and rollout.is_sampled[-1]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (["episode.generate()", "1 / (episode.record['turns'] - 2)", "episode.generate()"], r"jsonl:2.*agent\.py:3"),
        (["pass"], "before the model had written anything"),
        (["episode.generate()", "episode.add_message({'a': 1})"], "add_message takes text"),
    ],
)
def test_a_failing_function_is_named_with_its_record_and_leaves_no_thread_waiting(tmp_path, body, expected):
    stage = Stage(tmp_path)
    threads = set(threading.enumerate())
    with pytest.raises(UserError, match=expected):
        stage.play(body, episodes=3)
    deadline = time.monotonic() + 10
    while set(threading.enumerate()) - threads:
        assert time.monotonic() < deadline
        time.sleep(0.01)
