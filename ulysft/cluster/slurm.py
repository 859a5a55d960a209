"""Fills in the sbatch templates of launchers/slurm/, which are working scripts as they stand."""

import contextlib
import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ulysft.config import Config
from ulysft.config.validation import require_inputs
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.pretrained.rope import checked_rope
from ulysft.redaction import has_secret, public_url
from ulysft.runtime import disk
from ulysft.shipped import shipped
from ulysft.units import format_duration, parse_duration, parse_size

_SETUP_LINE = "# Load modules and set variables here.\n"
_LONGEST_WARNING = 65_535  # sbatch's bound on --signal
# An option of sbatch on which the script depends -> ours that sets it.
_OWN_OPTIONS = dict.fromkeys(
    ("nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus", "gpus-per-node", "gpus-per-task"),
    "--nodes and --gpus-per-node",
) | {"time": "--time", "signal": "--warn-before", "cpus-per-gpu": "--cpus-per-task"}


@dataclass(frozen=True)
class SlurmJob:
    """What to ask SLURM for. Each field is the `ulysft slurm` option of the same name."""

    nodes: int = 1
    gpus_per_node: int = 8
    gpu_type: str | None = None
    cpus_per_task: int = 8
    mem: str | None = None
    time: str = "12h"
    warn_before: str | None = None
    partition: str | None = None
    account: str | None = None
    job_name: str | None = None
    log_dir: str | None = None
    interface: str | None = None
    local_cache: str | None = None
    python: str = field(default_factory=lambda: sys.executable)
    sbatch: Sequence[str] = ()
    setup: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("nodes", "gpus_per_node", "cpus_per_task"):
            if getattr(self, name) < 1:
                hint = "Give a whole number above zero."
                raise UserError(f"--{name.replace('_', '-')} is {getattr(self, name)}.", hint)


def check_job(job: SlurmJob, config: Config, *, eval_only: bool = False) -> None:
    """Refuse now what the command would refuse after its wait in the queue."""
    require_inputs(config, eval_only=eval_only)
    if config.model.rope is not None:
        checked_rope(config.model.rope)
    if eval_only:
        config = config.with_(train={"grad_accum": None, "global_batch_size": None})
    ranks = {"world_size": job.nodes * job.gpus_per_node, "gpus_per_node": job.gpus_per_node}
    plan = partial(config.plan, rows=1, max_steps=1, **ranks)  # the run's length is counted from the data
    if config.train.sequence_parallel == "auto" and config.data.seq_len is None:
        for sp in range(2, job.gpus_per_node + 1):  # the data's lengths decide, so any layout that works will do
            with contextlib.suppress(UserError):
                if job.gpus_per_node % sp == 0 and plan(sequence_parallel=sp):
                    return
    if job.gpus_per_node % (sp := plan().sequence_parallel):
        logger.warning(
            f"Groups of train.sequence_parallel={sp} ranks span nodes of {job.gpus_per_node} GPUs, so every layer's "
            "all-to-all crosses the network. If the rows fit, train.sequence_parallel=node is faster."
        )


def fill_template(
    job: SlurmJob, command: Sequence[str], default_name: str = "ulysft", secrets_folder: Path = Path()
) -> str:
    """A script that runs `ulysft COMMAND...` in the present folder.

    An argument with a secret, such as a presigned URL, is saved in `secrets_folder`, where the script reads it.
    """
    script = shipped("launchers", "slurm", "single_node.sbatch" if job.nodes == 1 else "multi_node.sbatch").read_text()
    # The settings are in the script now, so its usage line no longer asks for them.
    script = script.replace("THIS_FILE --config run.yaml", "THIS_FILE")

    directives = _directives(job, default_name)
    script = re.sub(r"^##SBATCH .*\n", "", script, flags=re.MULTILINE)
    if (directives.get("gres") or "").startswith("gpu"):  # some sites give out GPUs only in this form
        del directives["gpus-per-node"]
        script = script.replace("#SBATCH --gpus-per-node=", "#SBATCH --gres=")
    if directives.keys() & {"mem-per-cpu", "mem-per-gpu"} and job.mem is None:  # sbatch takes one of the three
        del directives["mem"]
        script = re.sub(r"^#SBATCH --mem=.*\n", "", script, flags=re.MULTILINE)
    if command[0] != "train":  # only training can save and resume; the others would just die early
        del directives["signal"]
        script = re.sub(r"^#(SBATCH --signal=|   scancel).*\n", "", script, flags=re.MULTILINE)
        script = re.sub(
            r"^# Trains on .*", f"# Runs `ulysft {command[0]}`, one task for each GPU.", script, flags=re.MULTILINE
        )
    for option, value in directives.items():
        line = f"#SBATCH --{option}" + ("" if value is None else f"={_quote_directive(option, value)}")
        script, found = re.subn(rf"^#SBATCH --{option}(=\S*)?(?=\s)", _literal(line), script, flags=re.MULTILINE)
        if not found:
            script = script.replace(f"\n\n{_SETUP_LINE}", f"\n{line}\n\n{_SETUP_LINE}", 1)

    variables: dict[str, str | None] = {"WORK_DIR": os.getcwd(), "PYTHON": job.python}
    variables |= {"INTERFACE": job.interface, "LOCAL_CACHE": job.local_cache}
    quoted = {name: _quote(value) for name, value in variables.items() if value}
    quoted["COMMAND"] = "(\n" + "".join(f"    {_argument(text, secrets_folder)}\n" for text in command) + ")"
    script = re.sub(rf"^({'|'.join(quoted)})=\S*", lambda old: f"{old[1]}={quoted[old[1]]}", script, flags=re.MULTILINE)
    return script.replace(f"\n{_SETUP_LINE}", f"\n{_SETUP_LINE}" + "".join(f"{line}\n" for line in job.setup), 1)


def _directives(job: SlurmJob, default_name: str) -> dict[str, str | None]:
    limit = _parse_time(job.time)
    warning = parse_duration(job.warn_before, "--warn-before") if job.warn_before else min(900, limit / 8)
    # SLURM may send the signal up to a minute early, and one that comes at once would end every start of the job.
    if warning + 60 >= limit:
        raise UserError(
            f"--time is {format_duration(limit)}, and the job is told to stop {format_duration(warning)} before that, "
            "or up to a minute sooner: no time is left to train.",
            "Raise --time, or lower --warn-before.",
        )
    if warning > _LONGEST_WARNING:
        raise UserError(f"--warn-before is {job.warn_before}, more than SLURM takes.", "Give 18h or less.")
    name = job.job_name or re.sub(r"[^\w.-]+", "-", default_name).strip("-.") or "ulysft"
    minutes = math.ceil(limit / 60)
    values = {
        "job-name": name,
        "nodes": str(job.nodes),
        "gpus-per-node": f"{job.gpu_type}:{job.gpus_per_node}" if job.gpu_type else str(job.gpus_per_node),
        "ntasks-per-node": str(job.gpus_per_node),
        "cpus-per-task": str(job.cpus_per_task),
        "mem": "0" if job.mem in (None, "0") else f"{math.ceil(parse_size(str(job.mem), '--mem') / 2**20)}M",
        "time": f"{minutes // 60:02}:{minutes % 60:02}:00",
        "signal": f"USR1@{math.ceil(warning)}",
        "output": _log_pattern(job.log_dir, name),
        "partition": job.partition,
        "account": job.account,
    }
    directives: dict[str, str | None] = {option: value for option, value in values.items() if value}
    for extra in job.sbatch:
        if not (found := re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.+))?", extra, re.DOTALL)):
            raise UserError(f"--sbatch is {extra!r}.", "Give one long option of sbatch, as in --sbatch qos=high.")
        if instead := _OWN_OPTIONS.get(found[1]):
            raise UserError(f"--sbatch {extra} would contradict the script.", f"Use {instead}.")
        if found[1].startswith("mem-per-") and job.mem:
            raise UserError(f"Both --mem and --sbatch {extra} are given, and sbatch takes one.", "Leave one out.")
        directives[found[1]] = found[2]
    return directives


def _parse_time(text: str) -> float:
    """Seconds in `12h`, or in one of SLURM's forms: M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    found = re.fullmatch(r"(?:(\d{1,5})-)?(\d{1,7}(?::\d{1,2}){0,2})", text)
    if not found:
        return parse_duration(text, "--time")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _log_pattern(log_dir: str | None, job_name: str) -> str:
    name = "%x-%j.log" if "/" not in job_name else "ulysft-%j.log"
    if log_dir is None:
        return name
    folder = os.path.abspath(os.path.expanduser(log_dir))
    if "\\" in folder:
        raise UserError(f"--log-dir is {log_dir!r}, and SLURM drops the backslashes of a log's path.", "Give another.")
    if not Path(folder).is_dir():
        raise UserError(f"--log-dir {log_dir} is not a folder, and SLURM would fail the job silently.", "Make it.")
    return f"{folder.replace('%', '%%')}/{name}"


def _quote_directive(option: str, value: str) -> str:
    """sbatch reads these lines itself: it expands no `$`, and a backslash escapes inside any quotes."""
    if not value.isprintable():
        raise UserError(f"--{option} is {value!r}, and an #SBATCH line cannot hold such characters.", "Leave them out.")
    if re.fullmatch(r"[\w@%+=:,./-]+", value):
        return value
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'


def _argument(text: str, secrets_folder: Path) -> str:
    if not has_secret(text):
        return _quote(text)
    path = secrets_folder.absolute() / f".secret-{os.urandom(4).hex()}"
    with disk.writing(secrets_folder):
        secrets_folder.mkdir(parents=True, exist_ok=True)
        if not disk.write_private_text(path, text):
            problem = f"{public_url(text)} has a secret, and others can read all files in {secrets_folder}."
            raise UserError(problem, "Put that setting in a file that only you can read, and give it with --config.")
    logger.info(f"The script reads {public_url(text)} with its secret from {path}, which only you can read.")
    return f'"$(cat {_quote(str(path))})"'


def _quote(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    # Written out, since sbatch refuses a script with a carriage return at a line's end.
    named = {"\n": r"\n", "\t": r"\t", "\r": r"\r", "'": r"\'", "\\": r"\\"}
    escaped = (
        named.get(char) or (char if char.isprintable() else "".join(rf"\x{byte:02x}" for byte in os.fsencode(char)))
        for char in text
    )
    return f"$'{''.join(escaped)}'"


def _literal(text: str) -> str:
    """`text` as a replacement for `re.sub`."""
    return text.replace("\\", r"\\")
