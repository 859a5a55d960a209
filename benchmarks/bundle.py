"""Run the GPU report on a node that has PyTorch and Transformers, but no network and perhaps no `make`.

python3 -m benchmarks.bundle download     where there is a network: fetch the wheels that such a node lacks
python3 -m benchmarks.bundle report       on the node, in a copy of this checkout: run the report with them
"""

# This file imports only the standard library, because it runs before the wheels are installed.
import argparse
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOP = Path(__file__).parents[1]
# What the report needs beyond the packages that come with PyTorch's and Hugging Face's usual images.
PACKAGES = (
    *("hjson", "einops", "msgpack", "py-cpuinfo", "ninja"),  # for DeepSpeed
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("omegaconf", "loky", "tenacity", "backports.zstd", "xxhash", "peft", "fla-core"),
    *("datasets", "dill", "multiprocess", "trl", "pytest-timeout"),
)
# pip takes only wheels with exactly these tags, so every version of glibc from 2.17 to 2.28 is named.
_PLATFORMS = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        "python3 -m benchmarks.bundle",
        description=__doc__,
        epilog="`report` also takes --out FILE, --time-limit DURATION, and the names of the parts to run:\n"
        "doctor, tests, rates, kernels, layers-32k, layers-50k and layers-128k (default: all).",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", choices=["download", "report"])
    add("--wheels", type=Path, default=TOP / "dist/gpu-bundle", help="the bundle's folder (default: dist/gpu-bundle)")
    add("--python-version", default=platform.python_version(), help="the node's, such as 3.12 (default: this one)")
    add("--machine", default=platform.machine(), help="the node's processor, x86_64 or aarch64 (default: this one)")
    args, report_arguments = parser.parse_known_args(argv)
    try:
        if args.command == "report":
            return run_report(args.wheels, report_arguments)
        if report_arguments:
            parser.error(f"unrecognized arguments: {' '.join(report_arguments)}")
        download(args.wheels, args.python_version, args.machine)
    except subprocess.CalledProcessError:
        fix = "Download the bundle again, with this node's --python-version and --machine."
        parser.exit(2, f"error: pip failed, as it says above. {fix if args.command == 'report' else ''}\n")
    except OSError as error:
        parser.exit(2, f"error: {error}\n")
    return 0


def download(folder: Path, python_version: str, machine: str) -> None:
    """Fill `folder` with the pinned versions of the wheels, in place of those of an earlier download."""
    pinned = ["--no-deps", "--constraint", TOP / "constraints.txt"]
    target = [f"--python-version={python_version}", *(f"--platform={tag}_{machine}" for tag in _PLATFORMS)]
    with tempfile.TemporaryDirectory() as scratch:
        _pip("download", *pinned, *target, "--only-binary=:all:", "--dest", scratch, *PACKAGES)
        # DeepSpeed publishes only its source, from which pip builds a wheel that suits any machine.
        _pip("wheel", *pinned, "--wheel-dir", scratch, "deepspeed")
        wheels = sorted(Path(scratch).glob("*.whl"))
        folder.mkdir(parents=True, exist_ok=True)
        for wheel in wheels:
            for earlier in folder.glob(f"{wheel.name.partition('-')[0]}-*.whl"):
                earlier.unlink()
            shutil.copy(wheel, folder)
        megabytes = sum(wheel.stat().st_size for wheel in wheels) / 1e6
    print(f"Wrote {len(wheels)} wheels for Python {python_version} ({megabytes:.0f} MB) to {folder}.")
    print("Copy them to the node with this checkout, and there run: python3 -m benchmarks.bundle report")


def run_report(folder: Path, arguments: list[str]) -> int:
    """Install the wheels into a temporary directory, so that the node's own packages stay as they are."""
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        raise FileNotFoundError(f"{folder} holds no wheels. Run `python3 -m benchmarks.bundle download` first.")
    with tempfile.TemporaryDirectory(prefix="gpu-bundle-") as packages:
        _pip("install", "--no-index", "--no-deps", "--no-compile", "--target", packages, *wheels)
        environment = dict(os.environ)
        for name, paths in {"PYTHONPATH": [packages, str(TOP)], "PATH": [f"{packages}/bin"]}.items():
            environment[name] = os.pathsep.join(filter(None, [*paths, os.environ.get(name)]))
        return subprocess.run([sys.executable, "-m", "benchmarks.gpu_report", *arguments], env=environment).returncode


def _pip(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments], check=True)


if __name__ == "__main__":
    sys.exit(main())
