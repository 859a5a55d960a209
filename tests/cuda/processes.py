"""CUDA is chosen when torch is imported, so each of these tests computes in a new process."""

import subprocess
import sys

from tests.cuda.stub.build import TOP


def run_python(environment, *arguments, timeout, status=0):
    """Run Python at the top of the checkout, check its exit status, and return the finished process."""
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=TOP, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == status, done.stderr[-5000:]
    return done
