"""A real SLURM of two nodes on this machine, in namespaces of its own: it meets no other, and leaves nothing."""

import contextlib
import os
import re
import shutil
import socket
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "unshare", "nsenter", "ip")
_ENDED = ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT")

_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
# A requeued job waits until its old credential has expired.
AuthInfo=socket={folder}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
KillWait=5
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
GresTypes=gpu
NodeName=n[1-2] NodeHostname={host} NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=64 RealMemory=500000 Gres=gpu:card:8
PartitionName=debug Nodes=ALL Default=YES State=UP
"""

# This shell is the namespace's first process: when its input closes, the kernel ends every daemon and job with it.
_START = """\
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # with 127.0.0.1 alone, getaddrinfo finds no IPv4 address
munged --force --key-file=munge.key --socket="$PWD/munge.sock" --pid-file="$PWD/munge.pid" \
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -D &
slurmd -D -N n1 &
slurmd -D -N n2 &
echo started
read -r || true
"""


class CannotStart(Exception):
    """This machine lacks the programs or the privileges."""


@dataclass(frozen=True)
class Slurm:
    folder: Path
    holder: int  # a process whose children are born in the namespaces

    def run(self, *command: str | Path, cwd: Path | None = None, check: bool = True) -> str:
        """A command's output, as on the cluster's login node."""
        spaces = f"/proc/{self.holder}/ns"
        enter = [f"--net={spaces}/net", f"--mount={spaces}/mnt", f"--pid={spaces}/pid_for_children"]
        done = subprocess.run(
            ["nsenter", *enter, "env", f"--chdir={cwd or self.folder}", *map(str, command)],
            env=_environment(self.folder),
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.returncode == 0 or not check, f"{command} failed: {done.stderr}"
        return done.stdout

    def submit(self, *argv: str | Path, cwd: Path) -> str:
        return self.run("sbatch", "--parsable", *argv, cwd=cwd).strip()

    def show(self, job: str) -> dict[str, str]:
        fields = re.split(r"\s+(?=[A-Z][\w/:]*=)", self.run("scontrol", "--oneliner", "show", "job", job).strip())
        return dict(field.split("=", 1) for field in fields)

    def wait_for_end(self, job: str, seconds: float = 60) -> dict[str, str]:
        return wait_for(lambda: (shown := self.show(job))["JobState"] in _ENDED and shown, f"job {job}'s end", seconds)

    def has_ended(self, job: str) -> bool:
        return self.show(job)["JobState"] in _ENDED


def wait_for(condition: Callable[[], T], what: str, seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(0.1)
    return result


@contextlib.contextmanager
def private_slurm() -> Iterator[Slurm]:
    # Not under pytest's folder: a socket's path has at most 107 bytes.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as name:
        folder = Path(name)
        environment = _environment(folder)
        if missing := [program for program in _PROGRAMS if not shutil.which(program, path=environment["PATH"])]:
            raise CannotStart(f"{', '.join(missing)} not found (Debian: slurmctld slurmd slurm-client munge iproute2)")
        if os.geteuid() != 0:
            raise CannotStart("slurmd needs root")
        _write_configuration(folder)
        unshare = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child", "bash", "-c", _START]
        with (
            (folder / "start.log").open("w") as log,
            subprocess.Popen(
                unshare, cwd=folder, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log
            ) as holder,
        ):
            if holder.stdout.readline() != b"started\n":
                raise CannotStart((folder / "start.log").read_text().strip())
            slurm = Slurm(folder, holder.pid)
            try:
                wait_for(lambda: slurm.run("sinfo", "-h", "-o", "%D %t", check=False) == "2 idle\n", "two idle nodes")
            except (TimeoutError, subprocess.TimeoutExpired):
                raise CannotStart((folder / "start.log").read_text()[-1000:]) from None
            yield slurm


def _write_configuration(folder: Path) -> None:
    folder.chmod(0o755)  # munged wants its socket in reach of all
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    (folder / "slurm.conf").write_text(_CONF.format(folder=folder, host=socket.gethostname().split(".")[0]))
    # SLURM hands out a GPU only if a device file stands for it. These are copies of /dev/null.
    (folder / "gres.conf").write_text(f"Name=gpu Type=card File={folder}/gpu[0-7] Flags=no_gpu_env\n")
    try:
        for number in range(8):
            os.mknod(folder / f"gpu{number}", stat.S_IFCHR | 0o600, os.stat(os.devnull).st_rdev)
    except PermissionError as error:
        raise CannotStart(f"no device file can be made: {error}") from None


def _environment(folder: Path) -> dict[str, str]:
    """Without the variables of a real job in which the tests may run."""
    theirs = ("SLURM", "SBATCH_", "SQUEUE_", "SRUN_", "MASTER_", "GLOO_", "NCCL_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(theirs)}
    return kept | {
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": f"{os.path.dirname(sys.executable)}:{kept.get('PATH', os.defpath)}:/usr/sbin",
        "CUDA_VISIBLE_DEVICES": "",  # both nodes would take the machine's first GPU
    }
