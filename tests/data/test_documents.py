"""Folders of source code, or of any text files, as documents."""

import pytest

from tests.data.support import POSITIONS, PROSE, Sources, run_ranks, ulysft
from ulysft.data import report

PRETRAIN = {"task": "pretrain", "seq_len": 64}
FILES = {"Makefile": "all:\n\tcc main.c", "src/main.c": "int main() {}", "src/ünï.py": "print('é')"}


@pytest.fixture
def repository(desk):
    desk.use_model()
    for name, text in FILES.items():
        desk.write(text, f"code/lamp/{name}")
    desk.write(b"\x89PNG\r\n\x1a\n\0\0", "code/lamp/logo.png")
    desk.write("", "code/lamp/src/__init__.py")
    return desk.folder / "code/lamp"


def texts(desk, data, **settings):
    return [desk.tokenizer.decode(ids, skip_special_tokens=True) for ids, _ in desk.examples(data, **settings)]


@pytest.mark.parametrize("streaming", [False, True])
def test_each_text_file_is_a_document(desk, repository, streaming):
    assert texts(desk, str(repository), streaming=streaming, **PRETRAIN) == list(FILES.values())


@pytest.mark.parametrize("documents", ["auto", "repository"])
def test_binary_files_are_skipped_and_counted(desk, repository, documents):
    argv = desk.argv(str(repository), documents=documents, **PRETRAIN)
    prepared = ulysft("prepare", *argv)
    assert "1 binary file, 1 empty file" in prepared.out and "logo.png" in prepared.out and not prepared.err
    assert "1 binary file, 1 empty file" in ulysft("inspect", *argv, "data.streaming=true").err


@pytest.mark.parametrize("streaming", [False, True])
def test_a_repository_is_joined_into_one_document(desk, repository, streaming):
    desk.write("fn main() {}", "code/tide/main.rs")
    joined = texts(desk, str(desk.folder / "code/*"), documents="repository", streaming=streaming, **PRETRAIN)
    lamp = "\n\n".join(f"File: {name}\n{text}" for name, text in FILES.items())
    assert joined == [lamp, "File: main.rs\nfn main() {}"]


def test_a_repository_s_tests_are_a_part_of_it(desk):
    desk.use_model()
    for name in ("train.py", "test/a.py", "test/b.py"):
        desk.write("pass", f"code/{name}")
    desk.write(b"\xff\xfe\x00\xd8\x00\xd8\x01", "code/weights.dat")  # It begins like UTF-16.
    corpus = desk.corpus(str(desk.folder / "code"), documents="repository", **PRETRAIN)
    assert not corpus.has_eval and report.corpus_statistics(corpus)["left_out"] == {"binary file": 1}


def test_private_and_ignored_files_are_not_read(desk, repository):
    desk.write("TOKEN=secret", "code/lamp/.env")
    desk.write("[remote]", "code/lamp/.git/config")
    desk.write("build/\n*.key\n", "code/lamp/.gitignore")
    desk.write("generated", "code/lamp/build/out.c")
    desk.write("secret", "code/lamp/src/server.key")
    (repository / "link.c").symlink_to(desk.write("outside of the repository", "private.txt"))
    assert texts(desk, str(repository), **PRETRAIN) == list(FILES.values())
    assert "outside of the repository" not in texts(desk, f"{repository}/**/*.c", documents="files", **PRETRAIN)


def test_json_among_source_files_is_not_guessed_at(desk, repository):
    desk.write('{"name": "lamp"}', "code/lamp/package.json")
    assert "set data.documents=files" in desk.refusal(str(repository), **PRETRAIN)
    assert '{"name": "lamp"}' in texts(desk, str(repository), documents="files", **PRETRAIN)


def test_a_transform_sees_each_file_s_path(desk, repository):
    code = "def only_c(file):\n    return {'text': file['text']} if file['path'].endswith('.c') else None\n"
    name = desk.write(code, "select_files.py") + ":only_c"
    assert texts(desk, str(repository), transform=name, **PRETRAIN) == ["int main() {}"]


@pytest.mark.parametrize("documents", ["files", "repository"])
def test_an_edit_to_a_file_rebuilds_the_cache(desk, repository, documents):
    for text in ("int one;", "int two;"):
        desk.write(text, "code/lamp/src/main.c")
        assert text in "".join(texts(desk, str(repository), documents=documents, **PRETRAIN))


@pytest.mark.parametrize("seq_len", [None, 50])
def test_beside_chats_a_long_file_is_cut_and_each_token_is_learned_once(desk, seq_len):
    desk.use_model()
    text = " ".join([PROSE.strip()] * 40)
    desk.write(text, "code/long.c")
    sources = Sources(
        {"path": str(desk.folder / "code"), "documents": "files"}, desk.write([{"question": "Lit?", "answer": "No."}])
    )
    *pieces, answer = desk.learned(sources, seq_len=seq_len)
    assert len(pieces) > 1 and "".join(piece for (piece,) in pieces) == f"{text}</s>" and answer == [" No.</s>"]
    corpus = desk.corpus(sources, seq_len=seq_len)
    assert report.corpus_statistics(corpus)["train"]["longest"] == (seq_len or POSITIONS)
    assert sum(len(step.examples) for step in run_ranks(corpus.config)) == len(pieces) + 1
