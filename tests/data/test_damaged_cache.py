"""A token cache is checked as it is read, is shared with jobs on other nodes, and is pruned only when unused."""

import errno
import fcntl
import gc
import json
import os
import shutil
import time
from pathlib import Path

import pytest

from tests.data.support import answered, run_ranks, ulysft
from tests.support.runs import flip
from ulysft import UserError
from ulysft.data.cache import checked_array, folders
from ulysft.data.corpus import open_corpus
from ulysft.errors import Failure
from ulysft.runtime import disk

RECORDS = [{"input_ids": [2, 3, 4 + n, 5, 6, 7], "labels": [-100, -100, 4 + n, -100, 6, 7]} for n in range(6)]


@pytest.mark.parametrize("sharing", [False, "tree"])
def test_a_changed_bit_or_zeros_in_any_file_give_the_same_rows(desk, sharing):
    config = desk.config(RECORDS, share_context=sharing, eval_fraction=0 if sharing else 0.3)

    def read_everything():
        cache = open_corpus(config).training.cache
        return [cache.records.fields_of(example) for example in range(len(RECORDS))], run_ranks(config)

    expected = read_everything()
    files = [path for path in (desk.folder / "cache").rglob("*") if path.is_file() and path.stat().st_size]
    assert {"tokens.bin", "tokens.sums", "examples.bin", "meta.json", "train-rows.bin"} <= {one.name for one in files}
    for path in files:
        whole = path.read_bytes()
        for at in (0, len(whole) // 3, len(whole) - 2, None):
            path.write_bytes(bytes(len(whole))) if at is None else flip(path, at)
            is_verified_as_it_is_read = path.stem in ("tokens", "labels", "records")
            if is_verified_as_it_is_read and path.read_bytes() != whole:
                with pytest.raises(Failure, match="is damaged"):
                    read_everything()
            assert read_everything() == expected, (path, at)
            assert path.read_bytes() == whole or path.name == "meta.json"


def test_damaged_tokens_stop_the_job_that_reads_them_and_are_rebuilt_at_the_next_start(desk, monkeypatch, capsys):
    monkeypatch.setattr(checked_array, "BLOCK", 8)
    path = desk.write([answered([2 + n] * 15, [9]) for n in range(4)])
    expected, folder = desk.examples(path), desk.corpus(path).training.folder
    read, checksum = [], disk.checksum
    monkeypatch.setattr(disk, "checksum", lambda file: read.append(file.name) or checksum(file))
    ours, theirs = (desk.corpus(path).training.cache for _ in range(2))
    assert "examples.bin" in read and not {"tokens.bin", "tokens.sums"} & set(read)

    with (folder / "tokens.bin").open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    assert ours.ids(0).tolist() == expected[0][0] and "damaged" not in capsys.readouterr().err
    for cache in (ours, theirs):
        with pytest.raises(
            Failure, match=r"is damaged: tokens.bin has changed since it was written. Run the same command again"
        ):
            cache.ids(3)
    assert desk.examples(path) == desk.examples(path) == expected
    assert capsys.readouterr().err.count("is damaged: tokens.bin") == 1


def test_a_damaged_cache_that_cannot_be_marked_is_named(desk, monkeypatch):
    def read_only(path):
        raise OSError(errno.EROFS, "Read-only file system")

    prepared = desk.corpus(RECORDS).training
    flip(prepared.folder / "tokens.bin", 0)
    monkeypatch.setattr(Path, "touch", read_only)
    with pytest.raises(Failure, match="Remove that folder"):
        prepared.cache.ids(0)


def test_a_cache_without_checksums_is_rebuilt(desk):
    path = desk.write(RECORDS)
    expected, folder = desk.examples(path), desk.corpus(path).training.folder
    meta = {key: value for key, value in json.loads((folder / "meta.json").read_text()).items() if key != "crc32"}
    del meta["checksums"], meta["sizes"]["tokens.sums"], meta["sizes"]["labels.sums"]
    (folder / "meta.json").write_text(json.dumps(meta))
    assert desk.examples(path) == expected
    assert "checksums" in json.loads((folder / "meta.json").read_text())


def build(folder):
    (folder / "tokens.bin").write_text("tokens")
    return {}


@pytest.mark.parametrize("listing_helps", [True, False])
def test_a_cached_not_found_does_not_cost_another_node_its_store(tmp_path, monkeypatch, listing_helps):
    """Simulated NFS: this node has looked before the store was there, and remembers that for some look-ups."""
    store = tmp_path / "store"
    folders.ensure_built(store, build)
    inode, denials, read, listdir = (store / "tokens.bin").stat().st_ino, [None] * 3, Path.read_bytes, os.listdir

    def stale(path):
        if path.parent == store and denials:
            denials.pop()
            raise FileNotFoundError(errno.ENOENT, "No such file", str(path))
        return read(path)

    monkeypatch.setattr(Path, "read_bytes", stale)
    if not listing_helps:
        monkeypatch.setattr(os, "listdir", lambda path: [] if path == tmp_path else listdir(path))
    built_again = []
    assert folders.ensure_built(store, lambda folder: built_again.append(folder) or build(folder))["sizes"]
    assert (store / "tokens.bin").stat().st_ino == inode and not denials and bool(built_again) != listing_helps
    assert not list(tmp_path.glob("*.partial*"))


def test_a_read_error_is_not_taken_for_damage(tmp_path, monkeypatch):
    folders.ensure_built(tmp_path / "store", build)

    def failing(path):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(Path, "read_bytes", failing)
    with pytest.raises(UserError, match="Input/output error"):
        folders.ensure_built(tmp_path / "store", build)
    assert (tmp_path / "store/tokens.bin").exists()


def age(folder, seconds):
    os.utime(folder, (time.time() - seconds,) * 2)


def test_cache_lists_stores_and_prunes_old_ones_that_no_run_holds(desk):
    root, paths = desk.folder / "cache", [desk.write([answered([n], [9])]) for n in range(2, 6)]
    old, recent, used_again = (desk.corpus(path).training.folder for path in paths[:3])
    running = desk.corpus(paths[3])
    killed = shutil.copytree(old, root / f"{'a' * 32}.partial-1")
    mine = [Path(desk.write("mine", f"cache/{name}/notes.txt")) for name in ("results", "b" * 32)]
    for folder in (old, used_again, running.training.folder, killed, *(file.parent for file in mine)):
        age(folder, 40 * 86400)
    desk.corpus(paths[2])
    gc.collect()

    listed = ulysft("cache", f"data.cache_dir={root}").out
    assert all(path in listed for path in paths) and "holds 5 token caches" in listed and "(unfinished)" in listed
    found = json.loads(ulysft("cache", "--prune", "30d", "--json", f"data.cache_dir={root}").out)
    states = {Path(store["path"]): store["state"] for store in found["stores"]}
    kept = {recent: "kept", used_again: "kept", running.training.folder: "in use"}
    assert states == {old: "removed", killed: "removed", **kept}
    assert {path for path in root.iterdir() if path.is_dir()} == {*kept, *(file.parent for file in mine)}
    assert found["bytes"] == sum(file.stat().st_size for one in kept for file in one.rglob("*") if file.is_file())
    assert "--prune is '30'" in ulysft("cache", "--prune", "30", f"data.cache_dir={root}").err
    assert ulysft("cache", f"data.cache_dir={root}/nowhere").status == 2


def test_without_flock_a_store_that_was_just_touched_counts_as_held(desk, monkeypatch):
    def missing(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", missing)
    folder = desk.corpus([answered([2], [9])]).training.folder
    for seconds, stays in ((70, True), (600, False)):
        age(folder, seconds)
        ulysft("cache", "--prune", "1m", f"data.cache_dir={folder.parent}")
        assert folder.exists() == stays
