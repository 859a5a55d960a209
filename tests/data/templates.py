"""TRL's chat templates on one tokenizer, and a check of each learned turn against `apply_chat_template`."""

import json
import re
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path

import jinja2
from transformers import AutoTokenizer, LlamaConfig

from tests.data.support import BOS, EOS, make_tokenizer, stock_template, stock_templates
from ulysft.batch import IGNORE
from ulysft.data.chat.renderer import with_fixed_date

FOLDER = stock_templates()
CASES, END = Path(__file__).with_name("cases"), "<|im_end|>"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_SPECIAL = re.compile(r"<[|｜][^\s<>]+>|<[\w]+\|>|\[/?[A-Z_]{4,}\]|</?think>|</assistant>|<\w+_of_\w+>")  # noqa: RUF001
_TAGS = [("<think>", "</think>"), ("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")]
_OWN = r"(?:Thought|Reply)\d+"
PIER = {"type": "object", "properties": {"pier": {"type": "string", "description": "Its name."}}, "required": ["pier"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": PIER}}]


@cache
def _source(name, comments=False):
    source = stock_template(name)
    return source if comments else re.sub(r"(?s)\{#.*?#\}", "", source)


@cache
def _tokenizer():
    tokenizer = make_tokenizer("bytes")
    found = {token for name in NAMES for token in _SPECIAL.findall(_source(name))}
    tokenizer.add_tokens(sorted(found), special_tokens=True)
    return tokenizer


def use_any_template(desk):
    """Gives the desk a model whose tokenizer has the special tokens of all the templates."""
    desk.model = desk.folder / "any-template"
    shape = {"hidden_size": 16, "num_attention_heads": 8, "max_position_embeddings": 2**20}
    LlamaConfig(vocab_size=len(_tokenizer()), bos_token_id=BOS, eos_token_id=EOS, **shape).save_pretrained(desk.model)
    _tokenizer().save_pretrained(desk.model)
    desk.tokenizer = AutoTokenizer.from_pretrained(desk.model)
    return desk


def template(name):
    """As a setting of a desk."""
    return {"model__chat_template": str(FOLDER / f"{name}.jinja")}


def render(desk, name, messages, prompt=False, **options):
    return desk.tokenizer.apply_chat_template(
        messages,
        chat_template=with_fixed_date(_source(name, comments=True)),
        tokenize=False,
        add_generation_prompt=prompt,
        **options,
    )


def case(name):
    return str(CASES / f"{name}.jsonl")


def talk(*said, system=None):
    turns = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(said)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def answer(number, thinking=None, call=False):
    turn = {"role": "assistant", "content": "" if call else f"Reply{number}."}
    if call:
        function = {"name": "tide", "arguments": {"pier": f"Reply{number}."}}
        turn["tool_calls"] = [{"id": f"call{number:05}", "type": "function", "function": function}]
    if thinking == "inline":
        turn["content"] = f"<think>\nThought{number}.\n</think>\n\n{turn['content']}"
    return turn | ({"reasoning_content": f"Thought{number}."} if thinking == "field" else {})


def chat(rounds, thinking=None, calls=0):
    """Each round is a question, so many calls with their results, and an answer."""
    messages = []
    for _ in range(rounds):
        messages.append({"role": "user", "content": f"Ask{len(messages)}?"})
        for _ in range(calls):
            messages.append(answer(number := len(messages), thinking, call=True))
            link = {"name": "tide", "tool_call_id": f"call{number:05}"}
            messages.append({"role": "tool", "content": f"Result{number}", **link})
        messages.append(answer(len(messages), thinking))
    return {"messages": messages} | ({"tools": TOOLS} if calls else {})


def learned_turns(desk, examples):
    """The text before each learned run, and the run's own."""
    for ids, labels in examples:
        at = 0
        for learned, run in groupby(labels, lambda label: label != IGNORE):
            length = len([*run])
            if learned:
                yield desk.tokenizer.decode(ids[:at]), desk.tokenizer.decode(ids[at : at + length])
            at += length


def _forms(record):
    """The ways in which a server may be given the conversation: a template takes only some of them."""
    written, options = record["messages"], {"tools": record.get("tools")} | record.get("chat_template_kwargs", {})

    def as_field(turn):
        found = re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", turn["content"])
        return turn | {"reasoning_content": found[1], "content": found[2]} if found else turn

    def aliased(turn):
        return turn | (
            dict.fromkeys(("thinking", "reasoning"), said) if (said := turn.get("reasoning_content")) else {}
        )

    def as_text(turn):
        functions = [(call, call["function"]) for call in turn.get("tool_calls", ())]
        calls = [call | {"function": one | {"arguments": json.dumps(one["arguments"])}} for call, one in functions]
        return turn | {"tool_calls": calls} if calls else turn

    switches = [{}, {"enable_thinking": True}, {"thinking": True}] if "Thought" in str(written) else [{}]
    for switch in switches:
        for messages in (written, [*map(as_field, written)], [*map(as_text, written)]):
            yield [*map(aliased, messages)], switch | options


def check_turns(desk, name, record, examples):
    """Each of the assistant's turns is learned once, in order, as inference sees it."""
    places = [at for at, turn in enumerate(record["messages"]) if turn["role"] == "assistant"]
    turns = [*learned_turns(desk, examples)]
    assert len(turns) == len(places)
    for at, (context, learned) in zip(places, turns, strict=True):
        words, text = sorted(set(re.findall(_OWN, str(record["messages"][at]))), reverse=True), context + learned
        stop, prompted, written = desk.tokenizer.tokenize(learned)[-1], False, []
        assert _is_whole_turn(name, text, words) and re.findall(_OWN, learned) == words
        assert stop in desk.tokenizer.added_tokens_encoder and learned.count(stop) == 1
        for messages, options in _forms(record):
            with suppress(TypeError, jinja2.TemplateError):
                prompt = render(desk, name, messages[:at], True, **options)
                # One token may hold the white space on both sides of the prompt's end.
                if text.startswith(prompt) and prompt.startswith(context) and not prompt[len(context) :].strip():
                    prompted, whole = True, render(desk, name, messages[: at + 1], **options)
                    written += [whole] * (whole.startswith(prompt) and _is_whole_turn(name, whole, words))
            if any((whole + stop).startswith(text) for whole in written):
                break
        else:
            # Only where the template itself cannot write the turn after that prompt may the text be another.
            assert prompted and not written


def _is_whole_turn(name, text, words):
    """Whether the text ends in the turn's thinking, set apart as the template's own, and its answer."""
    turn, source = re.split(r"(?:Ask|Result)\d+", text)[-1], _source(name)
    if re.findall(_OWN, turn) != words:
        return False
    if "<think>" in turn and "think>" not in source and re.search("reasoning_content|message.thinking|channel", source):
        return False
    for opening, closing in _TAGS:
        found = re.findall(rf"{re.escape(opening)}|{re.escape(closing)}|Thought|Reply", turn)
        right = [[opening, "Thought", closing]] if words[1:] else [[opening, closing], [closing]]
        if {opening, closing} & set(found) and found[:-1] not in right:
            return False
    return True
