"""Builds the CUDA stub, and gives the environment in which a new process runs on it."""

import hashlib
import os
import re
import subprocess
from pathlib import Path

from filelock import FileLock

TOP = Path(__file__).parents[3]
DRIVER = Path(__file__).with_name("driver")
_TORCH_LIBRARIES = ("libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so", "libcaffe2_nvrtc.so")
_NVIDIA_FUNCTION = re.compile(
    r"__cuda|cuda[A-Z]|cu[A-Z]|cublas|nccl|cudnnBackend|cudnn(SetStream|GetStream|Destroy)$",
)
# These return a text, a version or a pointer and not a status, so NVIDIA's own libraries keep answering them.
_LEFT_TO_NVIDIA = re.compile(r"cuFile|ncclGet\w*Error|cublasLtGetVersion|cuGetProcAddress|cuGetExportTable")


def stub_environment(packages, *, values, gpus=1, with_torchao=False):
    """Return the variables for a process on the stub. `packages` is the folder that holds a CUDA build of torch.

    With `values`, every operation is also computed on the CPU. Without them, a model of any size can run.
    """
    packages = Path(packages).absolute()
    library, caches = build(packages), packages / "caches"
    # The kernels of flash-linear-attention have no CPU forms, so only a process without values gets that package.
    paths = [Path(__file__).with_name("startup") if values else packages.with_name("fla_core"), packages, TOP]
    if with_torchao:
        paths.append(packages.with_name("torchao"))
    environment = {key: value for key, value in os.environ.items() if key != "DS_ACCELERATOR"} | {
        "LD_PRELOAD": library,
        "LD_LIBRARY_PATH": library.parent,
        "TRITON_LIBCUDA_PATH": library.parent,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "CUDA_STUB_GPUS": gpus,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        # What was compiled and tuned on the stub must never reach the caches of a real run.
        "TORCHINDUCTOR_CACHE_DIR": caches / "inductor",
        "TRITON_CACHE_DIR": caches / "triton",
        "TORCH_EXTENSIONS_DIR": caches / "extensions",
        # Expandable segments need NVML, which the stub does not have.
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False",
    }
    if values:
        environment["CUDA_STUB_VALUES"] = 1
    return {key: str(value) for key, value in environment.items()}


def build(packages):
    """Return the path of the stub's library, which is compiled again whenever its source has changed."""
    sources = [*sorted(DRIVER.iterdir()), Path(__file__)]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]
    folder = packages / f"stub-{digest}"
    library = folder / "libcuda.so.1"
    with FileLock(packages / "stub.lock"):
        if not (folder / "libcuda.so").exists():
            _compile(packages, library)
    return library


def _compile(packages, library):
    folder = library.parent
    folder.mkdir(exist_ok=True)
    includes = [f"-I{packages}/nvidia/{name}/include" for name in ("cu13", "cudnn", "nccl")]
    compile_flags = ["-c", "-O1", "-std=c++17", "-fPIC", "-Wall", *includes]
    subprocess.run(["g++", *compile_flags, *DRIVER.glob("*.cpp")], cwd=folder, check=True)
    objects = sorted(folder.glob("*.o"))
    missing = _wanted_functions(packages) - _symbols("--defined-only", *objects)
    definitions = "".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in sorted(missing))
    (folder / "succeed.cpp").write_text(f"// Every other function succeeds and does nothing.\n{definitions}")
    link_flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run(["g++", *link_flags, *objects, "succeed.cpp", "-ldl"], cwd=folder, check=True)
    (folder / "libcuda.so").symlink_to(library.name)  # Triton links against this name.


def _wanted_functions(packages):
    """Return the names of NVIDIA's functions that torch links against, and of the driver's, which Triton looks up."""
    imported = _symbols("--dynamic", "--undefined-only", *(packages / "torch/lib" / name for name in _TORCH_LIBRARIES))
    in_driver = re.findall(r"CUDAAPI (cu\w+)", (packages / "nvidia/cu13/include/cuda.h").read_text())
    names = {*imported, *in_driver, "cudnnGetStream"}
    return {name for name in names if _NVIDIA_FUNCTION.match(name) and not _LEFT_TO_NVIDIA.match(name)}


def _symbols(*arguments):
    listing = subprocess.run(["nm", "--format=posix", *arguments], capture_output=True, text=True, check=True).stdout
    return {re.split("[ @]", line)[0] for line in listing.splitlines()}
