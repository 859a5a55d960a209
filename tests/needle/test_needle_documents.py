"""The documents are what the grid says they are. Each check counts or renders again with Transformers' tokenizer."""

import json
import random
import re

import pytest
from transformers import AutoTokenizer, LlamaConfig

from tests.data.templates import FOLDER, use_any_template
from tests.needle.support import build, document_text, make_grid, prompt_ids
from tests.support.published_tokenizers import VOCAB, save_tokenizer
from ulysft.errors import UserError
from ulysft.needle.needles import KINDS
from ulysft.needle.prose import generate_prose
from ulysft.needle.topics import TOPICS

ALL_KINDS = "single,multi,chain"


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


@pytest.mark.parametrize("length", [300, 4096])
def test_each_prompt_is_the_chat_templates_and_has_the_length_and_depth_of_its_cell(tiny, tokenizer, length):
    documents, vocabulary = build(tiny, lengths=str(length), kinds=ALL_KINDS)
    cells = []
    for document in documents:
        text = document_text(document, vocabulary)
        for question in document.questions:
            needle = question.needle
            messages = [{"role": "user", "content": f"{text}\n\n{needle.question}"}]
            prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
            ids = tokenizer.encode(prompt + needle.answer_opening + needle.value)
            assert prompt_ids(document, question) + question.value_ids == ids
            assert length - 32 <= len(ids) <= length

            before, after = (len(tokenizer.encode(part.rstrip())) for part in text.split(needle.fact))
            assert question.actual_depth == pytest.approx(before / (before + after), abs=1 / (before + after))
            assert abs(before - question.depth * (before + after)) <= 24
            cells.append((document.kind, question.depth))
    assert sorted(cells) == sorted((kind, depth) for kind in KINDS for depth in (0, 0.25, 0.5, 0.75, 1))


def test_a_column_is_one_document_unless_its_needles_would_crowd_it(tiny):
    (document,), _ = build(tiny, lengths="2Ki", depths="20")
    assert len(document.questions) == 20 and max(len(question.branch_ids) for question in document.questions) < 40
    assert len(build(tiny, lengths="400", depths="20")[0]) == 2
    many_documents, _ = build(tiny, lengths="4Ki", depths="30")  # There are fewer topics than depths.
    assert [len(document.questions) for document in many_documents] == [15, 15]
    with pytest.raises(UserError, match="length 64 is too short"):
        build(tiny, lengths="64")


@pytest.mark.parametrize("form", ["llama2", "llama3", "qwen", "gemma"])
@pytest.mark.parametrize("has_template", [True, False])
def test_other_tokenizers_get_their_own_tokens_with_one_bos(tmp_path, form, has_template):
    LlamaConfig(vocab_size=VOCAB, **save_tokenizer(tmp_path, form)).save_pretrained(tmp_path)
    settings_file = tmp_path / "tokenizer_config.json"
    if not has_template:
        settings_file.write_text(json.dumps(json.loads(settings_file.read_text()) | {"chat_template": None}))
    (document,), vocabulary = build(tmp_path, "data.marker=Reply:", lengths="2000", depths="0,0.5,1")
    for question in document.questions:
        ids = prompt_ids(document, question) + question.value_ids
        text = vocabulary.decode(ids)
        assert text.endswith(f"{'assistant' if has_template else 'Reply'}: {question.needle.fact[:-1]}")
        assert ids.count(vocabulary.bos_id) == (form != "qwen") and 1900 < len(ids) <= 2000
        # Llama 2 adds a space at the start of the text, and after each special token.
        words = text.removeprefix(vocabulary.decode(vocabulary.leading_ids)).lstrip().replace("</s> ", "</s>")
        assert ids[len(vocabulary.leading_ids) :] == vocabulary.backend.encode(words).ids
        assert question.actual_depth == pytest.approx(question.depth, abs=0.02)


@pytest.mark.parametrize(
    ("template", "before_answer"), [("qwen3", "<think>\n\n</think>\n\n"), ("gptoss", "<|channel|>final<|message|>")]
)
def test_a_reasoning_model_answers_without_thinking(tmp_path, template, before_answer):
    class Desk:
        folder = tmp_path

    model = use_any_template(Desk).model
    (document,), vocabulary = build(model, f"model.chat_template={FOLDER / template}.jinja", lengths="2Ki")
    question = document.questions[0]
    assert vocabulary.decode(question.branch_ids).endswith(before_answer + question.needle.answer_opening.rstrip())


def test_the_seed_alone_decides_the_documents_of_a_length(tiny):
    def tokens(**options):
        return [document.shared_ids.tolist() for document in build(tiny, **options)[0]]

    first, second = tokens(repeats=2)
    assert first != second and tokens(seed=1) != [first]
    assert tokens(lengths="512,1024", kinds="single,multi")[0] == first


def test_nothing_but_its_own_fact_could_answer_a_single_needle():
    prose = generate_prose(random.Random(0), 200_000).lower()
    sentences = prose.split(". ")
    assert len(set(sentences)) > 0.8 * len(sentences) and not re.search(r'[\d"{}]', prose)
    values = [value for topic in TOPICS for value in topic.values.lower().split()]
    other_text = " ".join([prose, *(f"{topic.opening} {topic.question}".lower() for topic in TOPICS)])
    assert len(set(values)) == len(values) and not set(values) & set(re.findall(r"\w+", other_text))
    words_before_values = [needle.answer_opening.split()[-1] for needle in KINDS["single"](random.Random(0))]
    assert len(set(words_before_values)) == len(TOPICS)


@pytest.mark.parametrize(("kind", "links"), [("multi", 0), ("chain", 2)])
def test_a_reader_who_follows_the_references_finds_each_code_among_look_alikes(tiny, kind, links):
    (document,), vocabulary = build(tiny, lengths="4Ki", depths="11", kinds=kind)
    text = document_text(document, vocabulary)
    codes = dict(re.findall(r'The code of locker (\S+) is "(\d+)"\.', text))
    references = dict(re.findall(r"Locker (\S+) has the same code as locker (\S+)\.", text))
    assert len(set(codes.values())) == 33 and len(references) == 11 * links and not codes.keys() & references.keys()
    for question in document.questions:
        name = question.needle.question.split()[-1].removesuffix("?")
        for _ in range(links):
            name = references[name]
        assert codes[name] == question.needle.value
        assert all(sum(word in other.split("-") for other in codes) >= 2 for word in name.split("-"))


@pytest.mark.parametrize(
    ("text", "depths"), [("3", (0, 0.5, 1)), ("1", (1,)), ("0.5", (0.5,)), ("1, 0,0.25,1", (0, 0.25, 1))]
)
def test_depths_are_a_count_or_a_list(text, depths):
    assert make_grid(depths=text).depths == depths


@pytest.mark.parametrize(
    "mistake",
    [
        *({"depths": text} for text in ("0,50,100", "2.5", "nan", "", "102", "half")),
        *({"lengths": text} for text in ("", "32KB", "0")),
        {"kinds": "singel"},
        {"repeats": 0},
        {"haystack": ""},
    ],
    ids=str,
)
def test_a_wrong_option_is_named(mistake):
    with pytest.raises(UserError, match=f"--{next(iter(mistake))}"):
        make_grid(**mistake)
