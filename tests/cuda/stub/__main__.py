"""Run a command on the CUDA stub. No GPU is used, so nothing that the command reports is a GPU's result."""

import argparse
import os
import sys

from tests.cuda.stub.build import stub_environment

parser = argparse.ArgumentParser("python -m tests.cuda.stub", description=__doc__)
parser.add_argument("--values", action="store_true", help="compute every operation on the CPU")
parser.add_argument("--gpus", type=int, default=1, help="the number of simulated GPUs (default: %(default)s)")
parser.add_argument("--torch", default=f"{sys.prefix}/cuda_torch", help="the folder that `make test-cuda` has set up")
parser.add_argument("--torchao", action="store_true", help="make torchao available, for train.precision=fp8")
parser.add_argument("command", nargs=argparse.REMAINDER)
args = parser.parse_args()
if not args.command:
    parser.error("Give a command to run.")
if not os.path.isdir(f"{args.torch}/torch"):
    parser.error(f"{args.torch} holds no CUDA build of torch. Run `make cuda-stub` first.")
print("Running on the CUDA stub, a simulated GPU.", file=sys.stderr, flush=True)
os.execvpe(
    args.command[0],
    args.command,
    stub_environment(args.torch, values=args.values, gpus=args.gpus, with_torchao=args.torchao),
)
