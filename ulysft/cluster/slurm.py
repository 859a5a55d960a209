"""Fills in the sbatch templates of launchers/slurm/, which are working scripts as they stand."""

import math
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ulysft.cluster.quoting import quote_argument, quote_directive, quote_for_shell
from ulysft.config import Config
from ulysft.config.validation import require_inputs
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.pretrained.rope import validate_rope_setting
from ulysft.shipped import shipped
from ulysft.steps import StepPlan
from ulysft.units import format_count, format_duration, parse_duration, parse_size

# The options of sbatch, without their dashes. An option that takes no value has None.
Directives = dict[str, str | None]

# In the templates, this line follows the #SBATCH lines.
_SETUP_LINE = "# Load modules and set variables here.\n"
# The sampling server's part of a script goes before this comment, and the trainer's share of the job after this word.
_SIGNALS_COMMENT = "# The ranks handle these signals"
_TRAINER_SRUN = "\nsrun "

_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
# By default a job is told to stop this share of its time before the limit, but no sooner than this many seconds before.
_DEFAULT_WARNING_SHARE = 1 / 8
_MAX_DEFAULT_WARNING = 15 * _MINUTE
_MAX_WARNING = 65_535  # This is sbatch's limit for the seconds of --signal.
_MIB = 2**20

# The script depends on these options of sbatch, so `--sbatch` may not set them. Each maps to our option that does.
_RESERVED_OPTIONS = {
    "nodes": "--nodes and --gpus-per-node",
    "ntasks": "--nodes and --gpus-per-node",
    "ntasks-per-node": "--nodes and --gpus-per-node",
    "ntasks-per-gpu": "--nodes and --gpus-per-node",
    "gpus": "--nodes and --gpus-per-node",
    "gpus-per-node": "--nodes and --gpus-per-node",
    "gpus-per-task": "--nodes and --gpus-per-node",
    "time": "--time",
    "signal": "--warn-before",
    "cpus-per-gpu": "--cpus-per-task",
}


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
    server_gpus: int | None = None
    server_command: str | None = None
    server_arg: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("nodes", "gpus_per_node", "cpus_per_task"):
            if getattr(self, name) < 1:
                hint = "Pass a whole number above zero."
                raise UserError(f"--{name.replace('_', '-')} is {getattr(self, name)}.", hint)
        self._check_server_options()

    def _check_server_options(self) -> None:
        if self.server_gpus is None:
            if self.server_command is not None or self.server_arg:
                problem = "--server-command and --server-arg have no effect without --server-gpus."
                raise UserError(problem, "Pass the number of GPUs for the sampling server as --server-gpus.")
        elif self.nodes == 1 and not 0 < self.server_gpus < self.gpus_per_node:
            raise UserError(
                f"--server-gpus is {self.server_gpus}, but the server and the trainer each need some of the job's "
                f"{format_count(self.gpus_per_node, 'GPU')}.",
                "Pass a number above zero and below --gpus-per-node, or pass --nodes 2 to give the server a node.",
            )
        elif self.nodes > 1 and self.server_gpus != self.gpus_per_node:
            raise UserError(
                f"--server-gpus is {self.server_gpus}, but in a job with several nodes the server takes a whole node.",
                f"Pass --server-gpus {self.gpus_per_node}.",
            )

    @property
    def trainer_nodes(self) -> int:
        """The nodes that train. In a job with several nodes, a sampling server takes the last one."""
        return self.nodes - 1 if self.server_gpus and self.nodes > 1 else self.nodes

    @property
    def ranks_per_node(self) -> int:
        """The GPUs that train on each of those nodes. In a job with one node, a sampling server takes the others."""
        return self.gpus_per_node - self.server_gpus if self.server_gpus and self.nodes == 1 else self.gpus_per_node

    @property
    def world_size(self) -> int:
        return self.trainer_nodes * self.ranks_per_node

    @property
    def vllm_words(self) -> list[str]:
        """The words of the command that runs vLLM. They are split as a shell splits them, but nothing is expanded."""
        hint = "Pass the command that runs vLLM, such as /opt/vllm/bin/vllm."
        try:
            words = shlex.split("vllm" if self.server_command is None else self.server_command)
        except ValueError as error:
            raise UserError(f"--server-command cannot be split into words: {error}.", hint) from None
        if not words:
            raise UserError("--server-command is empty.", hint)
        return words

    @property
    def host_memory(self) -> int | None:
        """The bytes that the job asks for on each node, or None if it asks for all that the node has."""
        if self.mem is None or self.mem == "0":
            return None
        return parse_size(self.mem, "--mem")


def check_job(job: SlurmJob, config: Config, *, eval_only: bool = False) -> None:
    """Refuse settings that cannot work on the job's ranks, before the job waits in the queue. No model is read."""
    require_inputs(config, eval_only=eval_only)
    if config.model.rope is not None:
        validate_rope_setting(config.model.rope)
    if eval_only:
        config = config.with_(train={"grad_accum": None, "global_batch_size": None})
    data_decides_layout = config.train.sequence_parallel == "auto" and config.data.seq_len is None
    if data_decides_layout and _works_with_groups_in_a_node(job, config):
        return
    sp = _plan_one_step(job, config).sequence_parallel
    if job.ranks_per_node % sp:
        logger.warning(
            f"train.sequence_parallel is {sp}, but each node has {format_count(job.ranks_per_node, 'GPU')}, so "
            "sequence-parallel groups span nodes. Every layer's all-to-all then crosses the network, which is slow. "
            "If the rows fit in the memory of one node, set train.sequence_parallel=node."
        )


def _plan_one_step(job: SlurmJob, config: Config, **overrides: Any) -> StepPlan:
    """Check the batch sizes against the job's ranks. The run's real length is not known until its data is read."""
    return config.plan(rows=1, max_steps=1, world_size=job.world_size, gpus_per_node=job.ranks_per_node, **overrides)


def _works_with_groups_in_a_node(job: SlurmJob, config: Config) -> bool:
    """Whether the batch sizes suit any of the sequence-parallel sizes that `auto` may choose for long rows."""
    for sp in range(2, job.ranks_per_node + 1):
        if job.ranks_per_node % sp:
            continue
        try:
            _plan_one_step(job, config, sequence_parallel=sp)
        except UserError:
            continue
        return True
    return False


def fill_template(
    job: SlurmJob, command: Sequence[str], default_name: str, secrets_folder: Path, server_command: Sequence[str] = ()
) -> str:
    """Return an sbatch script that runs `ulysft COMMAND...` in the current directory.

    An argument with a secret, such as a presigned URL, is saved in `secrets_folder`, where the script reads it.
    `server_command` starts the sampling server of a job that has `server_gpus`.
    """
    template = "single_node.sbatch" if job.nodes == 1 else "multi_node.sbatch"
    script = shipped("launchers", "slurm", template).read_text()
    # The settings are in the script now, so its usage line no longer asks for them.
    script = script.replace("THIS_FILE --config run.yaml", "THIS_FILE")
    script = _remove_lines(script, "##SBATCH ")

    directives = _directives(job, default_name)
    if (directives.get("gres") or "").startswith("gpu"):  # Some sites give out GPUs only in this form.
        del directives["gpus-per-node"]
        script = script.replace("#SBATCH --gpus-per-node=", "#SBATCH --gres=")
    if directives.keys() & {"mem-per-cpu", "mem-per-gpu"} and job.mem is None:  # sbatch takes only one of the three.
        del directives["mem"]
        script = _remove_lines(script, "#SBATCH --mem=")
    if command[0] != "train":  # Only training can save and resume. The early signal would just kill any other command.
        del directives["signal"]
        script = _remove_lines(script, "#SBATCH --signal=")
        script = _remove_lines(script, "#   scancel")
        description = f"# Runs `ulysft {command[0]}`, with one task for each GPU."
        script = _remove_lines(script, "# Shortly before the time limit")
        script = re.sub(r"^# Trains on .*", description, script, flags=re.MULTILINE)

    for option, value in directives.items():
        script = _set_directive(script, option, value)
    variables = _shell_variables(job, command, secrets_folder)
    if job.server_gpus:
        script = _add_server_part(script)
        variables |= _server_variables(job, directives, server_command, secrets_folder)
    script = _set_variables(script, variables)
    setup_lines = "".join(f"{line}\n" for line in job.setup)
    return script.replace(f"\n{_SETUP_LINE}", f"\n{_SETUP_LINE}{setup_lines}", 1)


def _remove_lines(script: str, prefix: str) -> str:
    return re.sub(rf"^{re.escape(prefix)}.*\n", "", script, flags=re.MULTILINE)


def _set_directive(script: str, option: str, value: str | None) -> str:
    """Replace the template's #SBATCH line for this option, or add one after the last."""
    line = f"#SBATCH --{option}" if value is None else f"#SBATCH --{option}={quote_directive(option, value)}"
    # With a function as the replacement, `re` leaves the backslashes in the line alone.
    script, replaced = re.subn(rf"^#SBATCH --{option}(=\S*)?(?=\s)", lambda match: line, script, flags=re.MULTILINE)
    if replaced:
        return script
    return script.replace(f"\n\n{_SETUP_LINE}", f"\n{line}\n\n{_SETUP_LINE}", 1)


def _shell_variables(job: SlurmJob, command: Sequence[str], secrets_folder: Path) -> dict[str, str]:
    """Return the quoted value of each variable of the template that the job sets."""
    values = {
        "WORK_DIR": os.getcwd(),
        "PYTHON": job.python,
        "INTERFACE": job.interface,
        "LOCAL_CACHE": job.local_cache,
    }
    variables = {name: quote_for_shell(value) for name, value in values.items() if value}
    variables["COMMAND"] = _command_array(command, secrets_folder)
    return variables


def _command_array(command: Sequence[str], secrets_folder: Path) -> str:
    argument_lines = "".join(f"    {quote_argument(argument, secrets_folder)}\n" for argument in command)
    return f"(\n{argument_lines})"


def _add_server_part(script: str) -> str:
    """Start the sampling server before the ranks, and limit the ranks to their share of the job."""
    server_part = shipped("launchers", "slurm", "sampling_server.sh").read_text()
    script = script.replace(_TRAINER_SRUN, f'{_TRAINER_SRUN}"${{TRAINER_RESOURCES[@]}}" \\\n    ', 1)
    return script.replace(f"\n{_SIGNALS_COMMENT}", f"\n{server_part}\n{_SIGNALS_COMMENT}", 1)


def _server_variables(
    job: SlurmJob, directives: Directives, server_command: Sequence[str], secrets_folder: Path
) -> dict[str, str]:
    """Return the quoted value of each variable of the sampling server's part of the script."""
    assert job.server_gpus
    server_options = _step_options(directives, nodes=1, tasks_per_node=1, gpus_per_node=job.server_gpus)
    server_options.append(f"--cpus-per-task={job.cpus_per_task * job.server_gpus}")
    trainer_options = _step_options(directives, job.trainer_nodes, job.ranks_per_node, job.ranks_per_node)
    return {
        "SERVER_COMMAND": _command_array([*server_command, *job.server_arg], secrets_folder),
        "SERVER_RESOURCES": f"({' '.join(map(quote_for_shell, server_options))})",
        "TRAINER_RESOURCES": f"({' '.join(map(quote_for_shell, trainer_options))})",
    }


def _step_options(directives: Directives, nodes: int, tasks_per_node: int, gpus_per_node: int) -> list[str]:
    """Return the options of srun for a job step that leaves the rest of the job to another step."""
    gpu_option = "gpus-per-node" if "gpus-per-node" in directives else "gres"
    job_gpus = (directives[gpu_option] or "").partition(",")[0]  # This is the GPUs' type, if any, and their number.
    step_gpus = re.sub(r"(^|:)\d+$", "", job_gpus) + f":{gpus_per_node}"
    options = [f"--nodes={nodes}", f"--ntasks={nodes * tasks_per_node}", f"--ntasks-per-node={tasks_per_node}"]
    options += [f"--{gpu_option}={step_gpus.removeprefix(':')}", "--exact"]
    if "mem" in directives:  # By default the first step would reserve all of the memory. With 0, the steps share it.
        options.append("--mem=0")
    return options


def _set_variables(script: str, variables: dict[str, str]) -> str:
    """Replace the values in the template's assignments to these variables."""
    assignment = re.compile(rf"^(?P<name>{'|'.join(variables)})=\S*", re.MULTILINE)
    return assignment.sub(lambda match: f"{match['name']}={variables[match['name']]}", script)


def _directives(job: SlurmJob, default_name: str) -> Directives:
    """Translate the job into options of sbatch."""
    time_limit = _parse_time(job.time)
    warning_seconds = _warning_seconds(job, time_limit)
    hours, minutes = divmod(math.ceil(time_limit / _MINUTE), 60)
    name = job.job_name or re.sub(r"[^\w.-]+", "-", default_name).strip("-.") or "ulysft"
    directives: Directives = {
        "job-name": name,
        "nodes": str(job.nodes),
        "gpus-per-node": f"{job.gpu_type}:{job.gpus_per_node}" if job.gpu_type else str(job.gpus_per_node),
        "ntasks-per-node": str(job.gpus_per_node),
        "cpus-per-task": str(job.cpus_per_task),
        "mem": "0" if job.host_memory is None else f"{math.ceil(job.host_memory / _MIB)}M",
        "time": f"{hours:02}:{minutes:02}:00",
        "signal": f"USR1@{math.ceil(warning_seconds)}",
        "output": _log_pattern(job.log_dir, name),
    }
    if job.partition:
        directives["partition"] = job.partition
    if job.account:
        directives["account"] = job.account
    return directives | _extra_directives(job)


def _extra_directives(job: SlurmJob) -> Directives:
    """Parse the `--sbatch` options, and refuse those that contradict ours."""
    directives: Directives = {}
    for text in job.sbatch:
        match = re.fullmatch(r"(?:--)?([a-z][a-z-]*)(?:=(.+))?", text, re.DOTALL)
        if not match:
            raise UserError(
                f"--sbatch is {text!r}, which is not a long option of sbatch.",
                "Pass one option as NAME or NAME=VALUE, such as --sbatch qos=high.",
            )
        option, value = match.groups()
        if option in _RESERVED_OPTIONS:
            raise UserError(
                f"--sbatch {text} conflicts with an option that the script sets itself.",
                f"Use {_RESERVED_OPTIONS[option]} instead.",
            )
        if option.startswith("mem-per-") and job.mem:
            raise UserError(
                f"Both --mem and --sbatch {text} are set, but sbatch accepts only one memory option.",
                "Remove one of the two.",
            )
        directives[option] = value
    return directives


def _warning_seconds(job: SlurmJob, time_limit: float) -> float:
    """Return how long before its time limit the job gets the signal to save and stop."""
    if job.warn_before:
        seconds = parse_duration(job.warn_before, "--warn-before")
    else:
        seconds = min(_MAX_DEFAULT_WARNING, time_limit * _DEFAULT_WARNING_SHARE)
    # SLURM may send the signal up to a minute early, and one that comes immediately would end every start of the job.
    if seconds + _MINUTE >= time_limit:
        raise UserError(
            f"--time is {format_duration(time_limit)}, so no time is left to train: the job is told to stop "
            f"{format_duration(seconds)} before the limit, and SLURM may send that signal up to a minute early.",
            "Raise --time, or lower --warn-before.",
        )
    if seconds > _MAX_WARNING:
        raise UserError(
            f"--warn-before is {job.warn_before}, which is more than SLURM allows.", "Set it to 18h or less."
        )
    return seconds


def _parse_time(text: str) -> float:
    """Return the seconds in a time such as `12h`, or in one of SLURM's forms: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
    match = re.fullmatch(r"(?:(\d{1,5})-)?(\d{1,7}(?::\d{1,2}){0,2})", text)
    if not match:
        return parse_duration(text, "--time")
    days, clock = match.groups()
    numbers = [int(number) for number in clock.split(":")]
    starts_with_hours = days is not None or len(numbers) == 3
    units = (_HOUR, _MINUTE, 1) if starts_with_hours else (_MINUTE, 1)
    return int(days or 0) * _DAY + sum(number * unit for number, unit in zip(numbers, units, strict=False))


def _log_pattern(log_dir: str | None, job_name: str) -> str:
    """Return the value of sbatch's --output, in which %x stands for the job's name and %j for its number."""
    file_name = "ulysft-%j.log" if "/" in job_name else "%x-%j.log"
    if log_dir is None:
        return file_name
    folder = os.path.abspath(os.path.expanduser(log_dir))
    if "\\" in folder:
        raise UserError(
            f"--log-dir is {log_dir!r}, but SLURM removes backslashes from the path of a log file.",
            "Choose a folder whose path has no backslash.",
        )
    if not Path(folder).is_dir():
        raise UserError(
            f"--log-dir {log_dir} is not an existing folder, so the job would fail without writing any log.",
            "Create the folder first.",
        )
    return f"{folder.replace('%', '%%')}/{file_name}"
