"""The stored records: what is written reads back, and what earlier releases wrote is upgraded."""

import json
from pathlib import Path

import pytest

from tests.support.records import IDENTITY, identity, run_record
from ulysft.checkpoint.records import ExportRecord, Manifest, RunRecord, read_record, record_text
from ulysft.runtime import checksummed_json

KINDS = {"run.json": RunRecord, "checkpoint.json": Manifest, "ulysft.json": ExportRecord}
RELEASES = Path(__file__).parents[1] / "release"
STORED = [path for path in sorted(RELEASES.rglob("*.json")) if path.name in KINDS]


def test_a_record_reads_back(tmp_path):
    record = run_record(commits={"org/model@main": "abc"}, limits=[None, None, False])
    (tmp_path / "run.json").write_text(record_text(record))
    assert read_record(tmp_path / "run.json", RunRecord) == record


def test_every_record_of_a_release_is_upgraded_and_loses_no_value():
    def assert_contains(upgraded, stored):
        for key, value in stored.items():
            if isinstance(value, dict):
                assert_contains(upgraded[key], value)
            elif key != "evaluated":  # One checkpoint has this key, which no release reads.
                assert upgraded[key] == value

    assert {path.name for path in STORED} == KINDS.keys()
    for path in STORED:
        stored = checksummed_json.read(path, 1)
        del stored["format"]
        record = read_record(path, KINDS[path.name])
        assert_contains(record.as_json(), stored)
        assert (record.run if path.name == "checkpoint.json" else record).began_in_format_1


def test_a_setting_that_format_1_did_not_record_counts_as_its_default(tmp_path):
    values = run_record().as_json() | {"format": 1}
    values["identity"] = IDENTITY | {"model": {"weights": "w", "load_in_4bit": False}, "lora": {"r": 4}}
    values["identity"]["optimizer"] = {"weight_decay": 0.0}
    (tmp_path / "run.json").write_text(json.dumps(values))
    before = read_record(tmp_path / "run.json", RunRecord).identity
    assert not before.differences(identity(lora={"r": 4, "use_rslora": False}, model={"added_later": 1}))
    changed = identity(model={"freeze": "x"}, lora={"r": 4, "use_rslora": True}, data={"data.weights": [[1, 2]]})
    assert {difference.key for difference in before.differences(changed)} == {"freeze", "use_rslora", "data.weights"}


def test_todays_format_may_lack_no_key(tmp_path):
    values = run_record().as_json() | {"format": 2}
    del values["exports_base_keys"]
    (tmp_path / "run.json").write_text(checksummed_json.dumps(values))
    with pytest.raises(checksummed_json.Damaged):
        read_record(tmp_path / "run.json", RunRecord)
