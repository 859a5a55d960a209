"""`make gpu-report`. Tests hide the GPUs, so here its parts run at toy sizes."""

import json
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from benchmarks import bundle, gpu_report
from benchmarks.gpu_report import Part, run_parts

pytestmark = pytest.mark.slow

SHORTER_LAYERS = ("layers-32k", "layers-50k")


@pytest.mark.timeout(1900)
def test_every_part_runs_and_ends_in_one_file(tmp_path):
    """The `layers` parts differ only in their settings, so one stands for all. The time limit only stops a hang."""
    out, names = tmp_path / "report.json", [name for name in gpu_report.PARTS if name not in SHORTER_LAYERS]
    make = ["make", "gpu-report", f"VENV={tmp_path}/none", f"PYTHON={sys.executable}"]
    options = f"ARGS={' '.join(names)} --out {out} --time-limit 30m"
    done = subprocess.run([*make, options], cwd=Path(__file__).parents[2], capture_output=True, text=True)
    parts = json.loads(out.read_text())["parts"]
    assert done.returncode == 0, json.dumps({name: part for name, part in parts.items() if "output" in part}, indent=1)
    assert list(tmp_path.iterdir()) == [out] and "toy size" in done.stdout and list(parts) == names

    assert parts["machine"]["gpus"] == [] and parts["machine"]["versions"]["torch"]
    (ranks,) = (one for one in parts["doctor"]["findings"] if one["check"] == "ranks")
    assert ranks["figures"] == {"ranks": 2, "nodes": 1}  # as torchrun has placed them
    (training,) = (one for one in parts["doctor"]["findings"] if one["check"] == "training")
    assert training["level"] == "ok" and "sequence-parallel size of 2" in training["text"]
    assert set(parts["tests"]["tests"].values()) == {"skipped"} and "test_on_gpus[bf16]" in parts["tests"]["tests"]
    (kernel,) = parts["kernels"]["kernels"].values()
    assert len(kernel["speed"]) == 8 and all(one["flops_per_second"] > 0 for one in kernel["speed"].values())
    assert all(rate > 0 for rate in parts["rates"]["rates"].values())
    layers = parts["layers-128k"]
    assert layers["tokens"] == 2048 and layers["agreement"]["agree"] and layers["speed_against_trl"] > 0
    assert layers["memory"]["step"]["planned"] > 0 and layers["memory"]["step"]["measured"] > 0
    assert [len(steps) for steps in layers["steps"].values()] == [4, 4]


def test_it_continues_past_a_part_that_crashes_or_hangs_and_keeps_what_they_had(tmp_path):
    def part(code, share):
        start = "import json, os, subprocess, sys, time; save = lambda **k: json.dump(k, open(sys.argv[1], 'w')); "
        return Part([sys.executable, "-c", start + code], share)

    parts = {
        "crash": part("save(first=1); print('last words'); os.abort()", 0.1),
        "hang": part(
            "save(child=subprocess.Popen(['sleep', '600'], start_new_session=True).pid); time.sleep(600)", 0.1
        ),
        "fine": part("save(summary=['done'])", 0.7),
    }
    run_parts(parts, tmp_path / "report.json", 20)
    found = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert [part["status"] for part in found.values()] == ["failed", "out of time", "ok"]
    assert found["crash"]["first"] == 1 and "last words" in found["crash"]["output"]
    child = found["hang"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_an_earlier_report_is_not_overwritten(tmp_path, capsys):
    (out := tmp_path / "report.json").write_text("mine")
    with pytest.raises(SystemExit):
        gpu_report.main(["--out", str(out)])
    assert "exists" in capsys.readouterr().err and out.read_text() == "mine"


def test_the_report_runs_with_a_bundles_wheels_and_installs_nothing(tmp_path):
    with zipfile.ZipFile(tmp_path / "trl-99.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("trl-99.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: trl\nVersion: 99.0\n")
        wheel.writestr("trl-99.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("trl-99.0.dist-info/RECORD", "")
    assert bundle.main(["report", "machine", f"--wheels={tmp_path}", f"--out={tmp_path}/report.json"]) == 0
    parts = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert list(parts) == ["machine"] and parts["machine"]["versions"]["trl"] == "99.0" != version("trl")


def test_a_missing_bundle_is_reported_with_the_command_that_makes_it(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        bundle.main(["report", f"--wheels={tmp_path}"])
    assert "benchmarks.bundle download" in capsys.readouterr().err
