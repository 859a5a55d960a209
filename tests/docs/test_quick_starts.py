"""Runs the commands and programs of the README, the getting-started pages and each guide's quick start.

A `bash` block is run by bash, and a `python` block as a program. A block with `title="FILE"` is written to that file. A
block that cannot run in a test has the comment `<!-- Not tested here: REASON -->` above it.

The commands run as they are written. They are quick because a model's name finds a local folder with a tiny stand-in.
"""

import json
import re
import shutil
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
from huggingface_hub import snapshot_download

from tests.docs.shell import Shell
from tests.support.published import save_config
from tests.support.tiny import tiny_model

TOP = Path(__file__).parents[2]
WALKTHROUGH = "docs/getting-started/walkthrough.md"
GUIDES = sorted(f"docs/guides/{page.name}" for page in TOP.glob("docs/guides/*.md") if page.stem != "troubleshooting")
_BLOCK = re.compile(
    r"^(?P<untested> *<!-- Not tested here: \w.* -->\n+)?"
    r'(?P<indent> *)```(?P<language>\w*)(?: title="(?P<title>.+)")?\n(?P<code>(?s:.*?))^(?P=indent)```$',
    re.MULTILINE,
)


class Block(NamedTuple):
    language: str
    title: str | None
    code: str


def blocks_to_test(page):
    text = (TOP / page).read_text()
    if page in GUIDES:
        text = re.split(r"^## ", text, flags=re.MULTILINE)[1]
        assert text.startswith("Quick start\n"), f"The first section of {page} must be its quick start."
    matches = [match for match in _BLOCK.finditer(text) if not match["untested"]]
    assert all(match["language"] for match in matches), f"A code block in {page} names no language."
    blocks = [Block(match["language"], match["title"], textwrap.dedent(match["code"])) for match in matches]
    return [block for block in blocks if block.title or block.language in ("bash", "python")]


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell = Shell(tmp_path_factory.mktemp("venv"))
    yield shell
    shell.close()


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Tiny models with SmolLM2's real tokenizers, and Llama's real configs without weights, under their hub names."""
    folder = tmp_path_factory.mktemp("models")
    base, instruct = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
    for name, family, source in [
        (base, "llama", base),
        (instruct, "llama", instruct),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "qwen3_moe", instruct),
    ]:
        real = Path(snapshot_download(source, allow_patterns=["config.json", "generation_config.json", "*token*.json"]))
        real_config = json.loads((real / "config.json").read_text())
        kept = re.compile(r"vocab_size|max_position_embeddings|tie_word_embeddings|.*_token_id")
        tiny_model(folder / name, family, **{key: value for key, value in real_config.items() if kept.fullmatch(key)})
        for file in [real / "generation_config.json", *real.glob("*token*.json")]:
            shutil.copyfile(file, folder / name / file.name)
    for name in ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-70B"):
        save_config(f"{name}-Instruct", folder / name)
        save_config(f"{name}-Instruct", folder / f"{name}-Instruct")
    return folder


@pytest.fixture
def checkout(tmp_path, shell, stand_ins):
    """A folder with what a reader has after `make install`."""
    shell.run("ulysft examples", tmp_path)
    for source in [TOP / "Makefile", TOP / "constraints.txt", *stand_ins.iterdir()]:
        (tmp_path / source.name).symlink_to(source)
    (tmp_path / ".venv").symlink_to(shell.environment_folder)
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/getting-started/installation.md", *GUIDES])
def test_the_commands_and_programs_of_a_page_succeed(page, shell, checkout):
    blocks = blocks_to_test(page)
    assert any(not block.title for block in blocks), f"{page} has nothing to run."
    for block in blocks:
        if block.title:
            (checkout / block.title).parent.mkdir(parents=True, exist_ok=True)
            (checkout / block.title).write_text(block.code)
        elif block.language == "python":
            (checkout / "program.py").write_text(block.code)
            print(shell.run("python program.py", checkout))
        else:
            print(shell.run(block.code, checkout))


@pytest.mark.slow
def test_the_walkthrough_script_runs_to_its_end(shell, checkout):
    shell.run(blocks_to_test(WALKTHROUGH)[0].code, checkout)
    answer_files = [checkout / f"runs/answers/{name}.jsonl" for name in ("before", "after-sft", "after-dpo")]
    assert [len(path.read_text().splitlines()) for path in answer_files] == [96, 96, 96]
    assert (checkout / "runs/facts.png").exists()


def test_the_walkthrough_page_shows_the_commands_of_its_script():
    script = (TOP / "examples/walkthrough.sh").read_text().replace("\\\n", "")
    page = "".join(block.code for block in blocks_to_test(WALKTHROUGH)[1:]).replace("\\\n", "")
    in_script = [line.split() for line in script.splitlines() if re.match(r" *(ulysft|python examples/)", line)]
    assert in_script and [line.split() for line in page.splitlines()] == in_script


@pytest.mark.slow
def test_a_command_that_fails_is_noticed(shell, tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)ended with 2.*train\.lrr"):
        shell.run("ulysft steps train.lrr=1\ntrue", tmp_path)
