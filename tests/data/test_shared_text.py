"""The text that examples share is tokenized once, and their tokens are those of each tokenized whole."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

from tests.data.support import PROSE, Desk
from tests.data.templates import chat, talk, template, use_any_template
from ulysft.data.raw_examples import RawTextExample
from ulysft.data.tokenization import long_texts, splicing
from ulysft.data.tokenization.splicing import SharedText

# Runs whose tokens depend on where they begin or end, special tokens and their parts, and multi-byte characters.
PIECES = [PROSE, " the", "a", "aa", "1", "123", " ", "\n", " \n", "\t", "=", "'s", "e\u0301", "\u6771", "\U0001f600"]
PIECES += ["</s>", "<|im_", "end|>", "<|im_end|>", "<mask>"]
_WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
runs = st.builds(str.__mul__, st.sampled_from(PIECES), st.sampled_from([1, 1, 1, 2, 3, 7, 70, 301]))
texts = st.lists(runs, max_size=12).map("".join)


@cache
def backend(kind):
    if kind == "smollm2":
        return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").backend_tokenizer
    found = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE(ignore_merges=kind == "llama3"))
    if kind == "llama3":
        found.normalizer, split = normalizers.NFC(), pre_tokenizers.Split(Regex(_WORDS), "isolated")
        found.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    elif kind == "llama2":
        found.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    elif kind == "bytes":
        found.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    else:
        found.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "unigram")
    options = {"vocab_size": 400, "show_progress": False}
    trainer = trainers.UnigramTrainer(**options, unk_token="?") if kind == "unigram" else trainers.BpeTrainer(**options)
    found.train_from_iterator(
        [piece * times + other for piece in PIECES for times in (1, 9) for other in PIECES], trainer
    )
    found.add_special_tokens([AddedToken("</s>", rstrip=True), AddedToken("<mask>", lstrip=True), "<|im_end|>"])
    return found


@pytest.mark.parametrize("kind", ["smollm2", "llama3", "llama2", "mistral", "bytes", "unigram"])
@settings(max_examples=150, derandomize=True, deadline=None)
@given(shared=texts, after=texts, own=texts)
def test_the_tokens_are_those_of_the_whole(kind, shared, after, own):
    base, kept = PROSE * 6 + shared + after, len(PROSE * 6 + shared)
    raw = RawTextExample(own + ".", None, base=base, shared_length=kept)
    found = SharedText(backend(kind), base).tokenize(raw)
    whole = backend(kind).encode(raw.text, add_special_tokens=False)
    assert [*found.shared_ids, *found.ids] == whole.ids
    for start, stop in ((kept, len(raw.text)), (len(PROSE), kept)):
        inside = [at for at, (low, high) in enumerate(whole.offsets) if high > start and low < stop]
        assert found.tokens_overlapping((start, stop)) == (inside[0], inside[-1] + 1)


@pytest.mark.parametrize("kind", ["smollm2", "llama3", "llama2", "mistral", "bytes", "unigram"])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(parts=st.lists(texts, min_size=1, max_size=5))
def test_a_text_in_windows_has_the_tokens_and_offsets_of_the_whole(kind, parts):
    text = (PROSE * 9).join(["", *parts, ""])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(long_texts, "WINDOW_CHARACTERS", 500)
        found = long_texts.LongEncoding(backend(kind), text, with_offsets=True)
    whole = backend(kind).encode(text, add_special_tokens=False)
    assert found.ids.tolist() == whole.ids
    assert [found.token_to_chars(token) for token in range(len(found))] == whole.offsets
    assert [found.token_to_word(token) for token in range(len(found))] == whole.word_ids


@pytest.mark.parametrize(
    "settings", [{}, {"overlong": "trim_context", "seq_len": 400}, {"task": "pretrain", "seq_len": 99}]
)
def test_long_records_give_the_same_examples_in_windows(desk, monkeypatch, settings):
    document, questions = PROSE * 40, [{"question": f"{n}?", "answer": "yes"} for n in range(2)]
    records = [{"text": f"{document} ### Answer: yes"}]
    if "task" not in settings:
        records += [{"context": document, "qa": questions}, talk(document, "yes", PROSE, "no")]
    expected = desk.examples(records, **template("qwen3"), **settings)
    monkeypatch.setattr(long_texts, "LONG_TEXT_CHARACTERS", 1000)
    monkeypatch.setattr(long_texts, "WINDOW_CHARACTERS", 700)
    assert desk.examples(records, **template("qwen3"), **settings) == expected


@pytest.fixture(scope="module")
def desk(tmp_path_factory):
    return use_any_template(Desk(tmp_path_factory.mktemp("shared")))


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that is tokenized for examples that share some."""
    lengths, encode = [], splicing.encode
    monkeypatch.setattr(splicing, "encode", lambda backend, text: lengths.append(len(text)) or encode(backend, text))
    return lengths


@pytest.mark.parametrize("name", [None, "llama3_1", "qwen3", "gemma3"])
@settings(max_examples=8, derandomize=True, deadline=None)
@given(ending=texts, questions=st.lists(texts, min_size=2, max_size=3))
def test_a_records_questions_are_the_examples_that_each_is_alone(desk, name, ending, questions):
    context, more = PROSE * 30 + ending, template(name) if name else {}
    pairs = [{"question": question, "answer": f"yes {n}"} for n, question in enumerate(questions)]
    alone = [desk.examples([{"context": context, **pair}], **more)[0] for pair in pairs]
    assert desk.examples([{"context": context, "qa": pairs}], **more) == alone


PAIRS = [{"question": f"Lit at {hour}?", "answer": "No."} for hour in range(20)]
DOCUMENT = PROSE * 400
TALK = {"messages": [{"role": "system", "content": DOCUMENT}, *chat(20, "field")["messages"]]}


@pytest.mark.parametrize(
    ("records", "task"),
    [
        ([{"context": DOCUMENT, "qa": PAIRS}], "sft"),
        ([{"context": DOCUMENT, **pair} for pair in PAIRS[:12]], "sft"),
        ([TALK], "sft"),
        ([{"prompt": DOCUMENT, "chosen": "a", "rejected": list("bcdefgh")}], "reward"),
    ],
    ids=["questions", "records", "turns", "pairs"],
)
def test_a_document_is_tokenized_once(desk, tokenized, records, task):
    found = desk.examples(records, task=task, **template("qwen3"))
    assert len(found) > 7 and len(DOCUMENT) < sum(tokenized) < 1.4 * len(DOCUMENT)
    for ids, _ in found[-2:]:
        text = desk.tokenizer.decode(ids)
        assert np.array_equal(ids, desk.tokenizer.encode(text, add_special_tokens=False))
