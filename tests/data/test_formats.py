"""One data set gives the same examples in every format, and however it was saved."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from pyarrow import feather

from tests.data.support import BOS, EOS, PROSE, VOCABULARY, answered, run_ranks, stock_template, write_megatron
from ulysft.data.sources import records as limits
from ulysft.data.sources.find import find_files
from ulysft.data.sources.readers import read_records

RECORDS = [
    {"context": 'The café\u2019s log, "day 1";\n\n\tcalm', "question": "Code?", "answer": "007"},
    {"context": PROSE, "question": " Missing?", "answer": "NA"},
    {"context": "=1+1 ${x} {{ y }} à", "question": "Price?", "answer": "1.50"},
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2, ensure_ascii=False)


def table(separator=",", header=("context", "question", "answer"), before=()):
    out = io.StringIO()
    rows = [header, *([*before, *record.values()] for record in RECORDS)]
    csv.writer(out, delimiter=separator, lineterminator="\n").writerows(rows)
    return out.getvalue()


def written(write):
    write(pa.Table.from_pylist(RECORDS), out := io.BytesIO())
    return out.getvalue()


def long_window(data):
    """As `zstd --long=31` writes from a pipe, and as several public corpora are compressed."""
    options = zstandard.ZstdCompressionParameters(window_log=31)
    packer = zstandard.ZstdCompressor(compression_params=options).compressobj()
    packed = packer.compress(data) + packer.flush()
    assert zstandard.get_frame_parameters(packed).window_size == 2**31
    return packed


FILES = {
    "plain.jsonl": JSONL,
    "bom.jsonl": "\ufeff" + JSONL,
    "crlf-blank.jsonl": "\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "unended.jsonl": JSONL.strip(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-bare.jsonl": JSONL.encode("utf-16-be"),
    "keys.jsonl": JSONL.replace('"context"', '"extra": null, " Context "'),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "frames.jsonl.zst": b"".join(zstandard.compress(line.encode()) for line in JSONL.splitlines(True)),
    "long-window.jsonl.zst": long_window(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": ARRAY,
    "one-line.json": json.dumps(RECORDS),
    "utf16.json": ARRAY.replace("\n", "\r\n").encode("utf-16"),
    "indented.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "plain.csv": table(),
    "plain.tsv": table("\t"),
    "a.csv.gz": gzip.compress(table().encode()),
    "EXCEL.CSV": ("\ufeff" + table().replace("\n", "\r\n") + ",,\r\n").encode(),
    "mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": ("sep=;\n" + table(";")).encode("utf-8-sig"),
    "unicode.tsv": table("\t").encode("utf-16"),
    "title.csv": "Harbour log,,\nExported,today,by me\n\n" + table(),
    "one-word-title.csv": "Text\n" + table(),
    "headers.csv": table(header=(" Context", " QUESTION ", " Answer")),
    "index.csv": table(header=("", "context", "question", "answer"), before=("0",)),
    "groups.parquet": written(lambda data, out: pq.write_table(data, out, row_group_size=2)),
    "a.feather": written(feather.write_feather),
    "feather.arrow": written(feather.write_feather),
}


@pytest.fixture(autouse=True)
def _with_tokenizer(desk):
    desk.use_model()


@pytest.mark.parametrize("name", FILES)
def test_every_file_reads_like_the_clean_one(desk, name):
    path = desk.write(FILES[name], name)
    found = desk.examples(path)
    assert [desk.runs(labels) for _, labels in found] == [[" 007</s>"], [" NA</s>"], [" 1.50</s>"]]
    assert found == desk.examples(RECORDS) == desk.examples(path, streaming=True, seq_len=200)


@pytest.mark.parametrize("name", FILES)
def test_every_reader_resumes_from_any_record(desk, name):
    files = find_files(desk.config(desk.write(FILES[name], name)), None, "train")
    whole = list(read_records(files))
    for at, record in enumerate(whole):
        assert list(read_records(files, None, record.line, record.offset)) == whole[at:]


def test_files_written_by_datasets_and_pandas(desk):
    rows, expected = datasets.Dataset.from_list(RECORDS), desk.examples(RECORDS)
    rows.save_to_disk(desk.folder / "saved", num_shards=2)
    rows.to_parquet(desk.folder / "d.parquet")
    rows.to_json(desk.folder / "d.jsonl")
    pd.DataFrame(RECORDS).to_csv(desk.folder / "p.csv")
    pd.DataFrame(RECORDS).astype("category").to_parquet(desk.folder / "p.parquet")
    for name in ("saved", "d.parquet", "d.jsonl", "p.csv", "p.parquet"):
        assert desk.examples(str(desk.folder / name)) == expected


def test_typed_cells_read_as_they_were_written(desk):
    words = datasets.Dataset.from_list([{"prompt": "a", "completion": "yes"}]).class_encode_column("completion")
    words.save_to_disk(desk.folder / "classes")
    pq.write_table(pa.table({"prompt": [b"a"], "completion": pa.array([0.1], pa.float32())}), desk.folder / "f.parquet")
    assert desk.learned([str(desk.folder / name) for name in ("classes", "f.parquet")]) == [["yes</s>"], ["0.1</s>"]]


@pytest.mark.parametrize("as_json", [False, True])
def test_conversations_in_arrow_keep_their_own_keys(desk, as_json):
    desk.use_model(template=stock_template("qwen2_5"))
    calls = ([{"function": {"name": "f", "arguments": {key: 1}}}] for key in "ab")
    asked = {"role": "user", "content": "q"}
    records = [{"messages": [asked, {"role": "assistant", "content": "", "tool_calls": call}]} for call in calls]
    features = datasets.Features(messages=datasets.List(datasets.Json())) if as_json else None
    datasets.Dataset.from_list(records, features).save_to_disk(desk.folder / "saved")
    assert desk.examples(str(desk.folder / "saved")) == desk.examples(records)


def test_a_pretokenized_set_is_read_in_place(desk):
    records = [answered(range(2, 5 + n), [9, n]) | {"split": "train" if n else "evaluation"} for n in range(7)]
    datasets.Dataset.from_list(records[::-1]).save_to_disk(desk.folder / "set", num_shards=4)  # leaves stale shards
    datasets.Dataset.from_list(records).save_to_disk(desk.folder / "set", num_shards=3, max_shard_size=None)
    corpus = desk.corpus(str(desk.folder / "set"))
    assert len(corpus.training.cache.tokens) == 0 and corpus.has_eval
    assert desk.examples(str(desk.folder / "set")) == [(one["input_ids"], one["labels"]) for one in records]
    steps = run_ranks(desk.config(str(desk.folder / "set"), train__sequence_parallel=2, share_context=True), 2)
    assert {seen.ids for step in steps for seen in step.examples} == {tuple(one["input_ids"]) for one in records[1:]}


@pytest.mark.parametrize("dtype", ["<u2", "<i4"])
@pytest.mark.parametrize("ending", ["", ".bin", ".idx"])
def test_megatron_sentences_are_joined_and_read_in_place(desk, dtype, ending):
    prefix = write_megatron(desk.folder / "a.b_text", [[[5, 6], [7, EOS]], [[BOS, 8]], [[9], [10], [11]]], dtype)
    documents = [[BOS, 5, 6, 7, EOS], [BOS, 8, EOS], [BOS, 9, 10, 11, EOS]]
    settings = {"task": "pretrain", "seq_len": 4, "train__sequence_parallel": 2}
    assert desk.examples(prefix + ending, **settings) == [(ids, ids) for ids in documents]
    assert len(desk.corpus(prefix, **settings).training.cache.tokens) == 0
    sources = (prefix, [{"token_ids": ids} for ids in documents])
    steps = (run_ranks(desk.config(source, **settings), 2) for source in sources)
    in_place, copied = ([seen[:2] for step in some for seen in step.examples] for some in steps)
    assert in_place == copied


def test_the_megatron_fixture_is_what_megatron_writes(desk):
    # From megatron-core's IndexedDatasetBuilder: add_document([5, 6, 7], [2, 1]), add_document([8], [1]), uint16.
    index = "4d4d4944494458 0000 0100000000000000 08 0300000000000000 0300000000000000 02000000 01000000 01000000"
    index += "0000000000000000 0400000000000000 0600000000000000 0000000000000000 0200000000000000 0300000000000000"
    prefix = write_megatron(desk.folder / "m", [[[5, 6], [7]], [[8]]])
    assert Path(f"{prefix}.idx").read_bytes() == bytes.fromhex(index)
    assert Path(f"{prefix}.bin").read_bytes() == bytes.fromhex("0500 0600 0700 0800")


@pytest.mark.parametrize(
    ("ending", "change", "said"),
    [
        (".bin", lambda raw: raw[:-2], "describes 8 bytes"),
        (".idx", lambda raw: raw[:-8], "incomplete"),
        (".idx", lambda raw: b"", "not a Megatron index"),
        (".idx", lambda raw: raw[:34] + b"\x09" + raw[35:], "damaged at document 1"),
        (".bin", lambda raw: np.array([5, 6, 7, VOCABULARY], "<u2").tobytes(), "m.bin:2: The token id 600"),
    ],
)
def test_damaged_megatron_files_are_refused(desk, ending, change, said):
    path = Path(write_megatron(desk.folder / "m", [[[5, 6], [7]], [[8]]]) + ending)
    path.write_bytes(change(path.read_bytes()))
    assert said in desk.refusal(str(path), task="pretrain", seq_len=4)


def test_text_files_are_documents(desk):
    desk.write("Déjà vu.\r\nCalm.\r\n\r\n".encode("utf-16"), "books/2.txt")
    desk.write("\ufeffSecond", "books/10.md")
    desk.write("About these books", "books/README.rst")
    learned = desk.learned(str(desk.folder / "books"), task="pretrain", seq_len=8)
    assert learned == [["<s>Déjà vu.\nCalm.</s>"], ["<s>Second</s>"]]


def test_each_line_is_read_alone(desk):
    records = [{"prompt": "a", "completion": "b", "system": None, "note": None}] * 3000
    records += [{"prompt": "a", "completion": 7, "note": {"x": [1]}, "extra": "x" * 20_000_000}, {"input_ids": [3, 4]}]
    found = desk.examples(records)
    assert len(found) == 3002 and desk.runs(found[-2][1]) == ["7</s>"] and found[-1][0] == [3, 4]


def test_a_cell_may_hold_megabytes(desk):
    text = 'a, "b"\n' * 1_000_000
    path = desk.write('text,id\n"{}",1\n'.format(text.replace('"', '""')), "big.csv")
    (record,) = read_records(find_files(desk.config(path), None, "train"))
    assert record.data["text"] == text


def test_tables_as_people_type_and_join_them(desk):
    typed = desk.write('prompt, completion\n"a\nb", "b, c"\n', "typed.csv")
    joined = desk.write("\ufeffprompt,completion\na, b\n" * 2, "joined.csv")
    assert desk.learned([typed, joined]) == [["b, c</s>"], [" b</s>"], [" b</s>"]]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "a.csv:4: The row has 3 cells"),
        ("a.csv", "prompt,completion\na\n", "a.csv:2: The row has 1 cell,"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "a.csv:2: A quote in this row is never closed"),
        ("a.tsv", 'prompt\tcompletion\n"No" he said\tb\n', "a.tsv:2: A quote in this row closes before"),
        ("a.csv", "prompt,completion,completion\na,b,c\n", "a.csv:1: Two columns"),
        (
            "a.csv",
            "Log\nbody;kind\nhello;text\nbye;code\n",
            "a.csv:3: The record does not fit any format of task=sft. Its fields are: 'body', 'kind'",
        ),
        ("a.csv", "prompt,completion\n", "no records"),
        ("a.csv", b"PK\x03\x04...", "Excel workbook"),
        ("a.jsonl", "", "no records"),
        ("a.jsonl", JSONL.encode() + JSONL.encode("cp1252"), "a.jsonl:4: The text is not valid utf-8"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.json", ARRAY[:-2], "ends before its closing"),
        ("a.json", ARRAY.replace('"NA"', "NA"), "a.json:10: This is not valid JSON"),
        ("a.jsonl.gz", FILES["a.jsonl.gz"][:-10], "incomplete"),
        ("a.jsonl.zst", FILES["frames.jsonl.zst"][:-10], "incomplete"),
        ("a.parquet", FILES["groups.parquet"][:-10], "incomplete"),
        ("a.arrow", "not arrow at all", "not in the format that its extension says"),
        ("a.xlsx", "", "does not have the file extension of a supported format"),
        ("a.bin", "", "a.idx is missing"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_a_file_that_cannot_be_read_rightly_is_refused(desk, name, content, said):
    assert said in desk.refusal(desk.write(content, name))


@pytest.mark.parametrize("name", ["plain.jsonl", "array.json", "plain.csv", "groups.parquet", "a.txt"])
def test_a_record_over_the_limit_is_refused(desk, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 80)
    content = json.dumps([{"text": "a" * 10**5}]) if name == "array.json" else FILES.get(name, PROSE)
    assert "over the limit" in desk.refusal(desk.write(content, name), bad_records="skip")


@pytest.mark.parametrize(
    ("content", "clean"),
    [
        (b"prompt,completion\nQ1,A1\nPrompt,Completion\nQ2,A2\n", "prompt,completion\nQ1,A1\nQ2,A2\n"),
        (b'prompt,completion\nQ1,A1\n\xef\xbb\xbf"prompt","completion"\nQ2,A2\n', "prompt,completion\nQ1,A1\nQ2,A2\n"),
        (b"Question, answer pairs\ncontext,question,answer\nA,B,C\n", "context,question,answer\nA,B,C\n"),
    ],
    ids=["header again", "header again with a mark", "title with a comma"],
)
def test_headers_and_titles_are_not_trained_on(desk, content, clean):
    path, expected = desk.write(content, "a.csv"), desk.examples(desk.write(clean, "clean.csv"))
    assert desk.examples(path) == expected == desk.examples(path, streaming=True, seq_len=99)
