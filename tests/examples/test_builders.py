"""The scripts in examples/, called as a user would call them."""

import json
import re
import shlex
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from examples import build_facts, build_questions, build_trees, plot_eval
from tests.data.support import ulysft

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE = "The café by the harbour opens early because fishermen want coffee before sunrise.\nIt costs €2 a cup."


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(INSTRUCT)


def run(script, out, *flags):
    script.main([*map(str, flags), "--out", str(out)])
    return [json.loads(line) for line in out.read_bytes().splitlines()]


def refusal(script, capsys, *flags):
    with pytest.raises(SystemExit) as stop:
        script.main(list(map(str, flags)))
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_questions_fit_the_row_and_have_one_answer_in_the_prose(tmp_path, tokenizer):
    records = run(build_questions, tmp_path / "out.jsonl", "--pydoc", "--tokens", 2000, "--documents", 5)
    assert len(records) == 5
    for record in records:
        assert len(record["qa"]) == 4
        flat, trunk = " ".join(record["context"].split()), len(tokenizer.encode(record["context"]))
        row = trunk
        for pair in record["qa"]:
            cue = pair["question"].split('"')[1]
            assert pair["answer"] in record["context"]
            assert flat.count(cue) == flat.count(f"{cue} {pair['answer']}") == 1
            turns = [
                {"role": "user", "content": f"{record['context']}\n\n{pair['question']}"},
                {"role": "assistant", "content": pair["answer"]},
            ]
            row += len(tokenizer.encode(tokenizer.apply_chat_template(turns, tokenize=False))) - trunk
        assert 1800 < row <= 2000


@pytest.mark.parametrize("text", [PROSE * 40, "海" * 900, ("=" * 64 + " ") * 400], ids=["prose", "no spaces", "rules"])
def test_cutting_loses_no_text(tokenizer, text):
    documents = list(build_questions.cut([text, text], tokenizer, 100))
    assert "".join("".join(documents).split()) == "".join((text * 2).split())
    assert all(0 < len(tokenizer.encode(document)) <= 100 for document in documents)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_are_read_as_people_save_them(tmp_path, encoding):
    (path := tmp_path / "a.txt").write_bytes(PROSE.replace("\n", "\r\n").encode(encoding))
    assert build_questions.read_text(path, None) == PROSE


def test_a_file_in_a_code_page_is_refused(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(PROSE.encode("cp1252"))
    with pytest.raises(build_questions.Refused, match="pass --encoding"):
        build_questions.read_text(path, None)


def test_any_other_encoding_is_read_when_it_is_named(tmp_path):
    (tmp_path / "a.txt").write_bytes((text := PROSE.replace("café", "Łódź")).encode("cp1250"))
    assert run(build_questions, tmp_path / "out.jsonl", tmp_path, "--encoding", "cp1250")[0]["context"] == text


def test_unreadable_files_are_named_and_one_question_gives_flat_records(tmp_path, capsys):
    (tmp_path / "NOTES.TXT").write_bytes(PROSE.encode("utf-16"))
    (tmp_path / "picture.txt").write_bytes(b"GIF89a\0\0\1\2")
    (tmp_path / "unknown.txt").write_bytes(b"caf\x81")
    [record] = run(build_questions, tmp_path / "out.jsonl", tmp_path, "--questions", 1)
    assert record.keys() == {"context", "question", "answer"}
    assert record["context"] == PROSE
    said = capsys.readouterr().err
    assert "picture.txt: it is not a text file" in said
    assert "unknown.txt: it is not valid utf-8" in said


def test_a_folder_without_prose_is_refused(tmp_path, capsys):
    flags = (tmp_path, "--out", tmp_path / "out.jsonl")
    assert "has no file that matches" in refusal(build_questions, capsys, *flags)
    (tmp_path / "numbers.txt").write_text("1 2 3 " * 50)
    assert "no prose" in refusal(build_questions, capsys, *flags)
    assert "no room" in refusal(build_questions, capsys, *flags, "--tokens", 100)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(("script", "flags"), [(build_questions, ["--pydoc"]), (build_facts, ["--held-out", 1])])
def test_output_follows_the_seed_and_is_not_overwritten_unasked(tmp_path, capsys, script, flags):
    out, flags = tmp_path / "out.jsonl", [*flags, "--documents", 1]
    first = run(script, out, *flags)
    written = out.read_bytes()
    assert "--overwrite" in refusal(script, capsys, *flags, "--seed", 1, "--out", out)
    assert out.read_bytes() == written
    assert run(script, out, *flags, "--overwrite") == first
    assert run(script, out, *flags, "--overwrite", "--seed", 1) != first


def test_facts_lie_anywhere_and_held_out_ones_are_new(tmp_path, tokenizer):
    records = run(build_facts, tmp_path / "out.jsonl", "--min-tokens", 200, "--max-tokens", 800)
    seen, depths = {"train": set(), "test": set()}, []
    for record in records:
        for pair in record["qa"]:
            [name] = re.findall(r"(?<= )[A-Z]\w+ [A-Z]\w+", pair["question"])
            [fact] = [sentence for sentence in record["context"].split(". ") if re.search(rf"{name}\b", sentence)]
            assert pair["answer"] in fact
            seen[record["split"]] |= {name, pair["answer"]}
            depths.append(record["context"].index(fact) / len(record["context"]))
    assert seen["test"] and seen["train"] and not seen["test"] & seen["train"]
    assert {int(depth * 10) for depth in depths} == set(range(10))
    for split in seen:
        lengths = [len(tokenizer.encode(record["context"])) for record in records if record["split"] == split]
        assert 170 < min(lengths) <= 200 and 770 < max(lengths) <= 800


def test_the_documented_command_makes_the_bundled_example(tmp_path):
    command = shlex.split(build_facts.__doc__.split("demo.jsonl:")[1].replace("\\\n", ""))
    run(build_facts, tmp_path / "demo.jsonl", *command[2:])
    assert (tmp_path / "demo.jsonl").read_text() == Path(build_facts.__file__).with_name("demo.jsonl").read_text()


def write_scores(path, matches):
    rows = [
        {"source": "facts.jsonl:1", "part": part, "tokens": tokens, "exact_match": match}
        for part, (tokens, match) in enumerate(zip([300, 512, 513], matches, strict=False))
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_the_plot_compares_the_same_examples_by_length(tmp_path, capsys):
    before = write_scores(tmp_path / "before.jsonl", [False, True, False])
    after = write_scores(tmp_path / "after.jsonl", [True, True, False])
    assert plot_eval.bands(plot_eval.read(before), plot_eval.read(after)) == [(512, 2, 0.5, 1.0), (1024, 1, 0.0, 0.0)]
    plot_eval.main([str(before), str(after), "--out", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")

    write_scores(after, [True])
    assert "same data.eval" in refusal(plot_eval, capsys, before, after, "--out", tmp_path / "other.png")
    after.write_text('{"step": 1, "loss": 2.0}\n')
    assert "after.jsonl:1" in refusal(plot_eval, capsys, before, after, "--out", tmp_path / "other.png")


@pytest.mark.parametrize(
    ("kind", "records", "said"), [("rollouts", 96, "A tree of 8 examples"), ("pairs", 48, "108 pairs")]
)
def test_the_manuals_trees_are_read_by_their_settings(tmp_path, capsys, kind, records, said):
    out = tmp_path / "out.jsonl"
    assert len(run(build_trees, out, kind)) == records
    assert "--overwrite" in refusal(build_trees, capsys, kind, "--out", out)
    settings = Path(build_trees.__file__).with_name(f"{kind}.yaml")
    shown = ulysft("inspect", "--config", settings, f"data.train={out}", f"data.cache_dir={tmp_path}")
    assert said in shown.out and "the tree of shared prefixes saves" in shown.out and not shown.err


def test_pairs_reject_the_twin_fact_and_hold_out_the_same_documents(tmp_path):
    flags = ("--documents", 2, "--held-out", 2, "--questions", 8, "--max-tokens", 300, "--tokenizer", INSTRUCT)
    facts, pairs = run(build_facts, tmp_path / "a", *flags), run(build_facts, tmp_path / "b", *flags, "--pairs")
    assert len(pairs) == 4 * 8
    for pair in pairs:
        (rejected,) = pair["rejected"]
        assert rejected != pair["chosen"] and rejected in pair["context"] and pair["chosen"] in pair["context"]
        assert (pair["context"] in [one["context"] for one in facts]) == (pair["split"] == "test")
