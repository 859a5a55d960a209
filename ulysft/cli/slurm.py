"""Print a SLURM batch script that trains with the given settings.

The script starts one rank for each GPU, in the current directory. Shortly before the time limit, the job saves a
checkpoint and requeues itself, and it then resumes from that checkpoint. The script refers to the settings file by its
path, so the job reads the file again each time it starts.

After printing the script, the command checks the model, the data files and the memory, and warns if the job would fail.
The memory check needs --gpu-type and --mem. Without them, it assumes the largest GPU on sale and unlimited host memory,
so almost any run passes.

The command does not submit the job. To submit it, pass the script to sbatch:

    ulysft slurm --nodes 2 --config run.yaml > run.sbatch
    sbatch run.sbatch
"""

import argparse
import dataclasses
from pathlib import Path

from ulysft.cli.common import options
from ulysft.cluster.slurm import SlurmJob, check_job, fill_template
from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.planning.gpu_specs import GPU_SPECS, LARGEST_MEMORY, gpu_spec_named
from ulysft.runtime.environment import import_deepspeed
from ulysft.units import format_size
from ulysft.versions import require_supported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    add = parser.add_argument
    add("--nodes", type=int, metavar="N", help=f"the number of nodes (default: {SlurmJob.nodes})")
    add(
        "--gpus-per-node",
        type=int,
        metavar="N",
        help=f"the number of GPUs on each node; each GPU gets one rank (default: {SlurmJob.gpus_per_node})",
    )
    add(
        "--gpu-type",
        metavar="NAME",
        help="the type of GPU, as your cluster names it, such as h100; the memory check uses it too (default: any)",
    )
    add(
        "--cpus-per-task",
        type=int,
        metavar="N",
        help="the number of CPU cores for each GPU; an offloaded optimizer runs on them (default: "
        f"{SlurmJob.cpus_per_task})",
    )
    add(
        "--mem",
        metavar="SIZE",
        help="the host memory to request on each node, such as 512GB; the memory check uses it too (default: all "
        "of it)",
    )
    add(
        "--time",
        metavar="DURATION",
        help="the time limit of one allocation, such as 4h or 1-00:00:00; a number without a unit means minutes "
        f"(default: {SlurmJob.time})",
    )
    add(
        "--warn-before",
        metavar="DURATION",
        help="how long before the time limit the job is told to save and stop; it must be longer than one step plus "
        "one save (default: an eighth of the time limit, but at most 15m)",
    )
    add("--partition", metavar="NAME", help="the SLURM partition to submit to (default: the cluster's default)")
    add("--account", metavar="NAME", help="the SLURM account to charge (default: your default account)")
    add(
        "--job-name",
        metavar="NAME",
        help="the name of the job and of its log file (default: the last part of output_dir for training, and "
        "otherwise the name of the command)",
    )
    add(
        "--log-dir",
        metavar="FOLDER",
        help="an existing folder for the job's log file (default: the directory in which you call sbatch)",
    )
    add(
        "--interface",
        metavar="NAME",
        help="the network interface through which NCCL and Gloo connect the nodes, such as ib0 (default: chosen "
        "automatically)",
    )
    add(
        "--local-cache",
        metavar="FOLDER",
        help="a folder on each node's local disk in which to cache compiled code (default: chosen automatically)",
    )
    add(
        "--python",
        metavar="PATH",
        help="the Python interpreter to run on the compute nodes (default: the one that runs this command)",
    )
    add(
        "--sbatch",
        action="append",
        metavar="OPTION",
        help="add any other long option of sbatch to the script, such as qos=high; can be repeated",
    )
    add(
        "--setup",
        action="append",
        metavar="LINE",
        help="add a shell command that runs before the ranks start, such as 'module load cuda'; can be repeated",
    )
    add(
        "--server-gpus",
        type=int,
        metavar="N",
        help="start a vLLM server on N of the job's GPUs, for a task that samples rollouts; in a job with several "
        "nodes it takes the last node, so N must equal --gpus-per-node (default: start no server)",
    )
    add(
        "--server-command",
        metavar="COMMAND",
        help="the command that runs vLLM on the compute nodes, such as /opt/vllm/bin/vllm (default: vllm)",
    )
    add(
        "--server-arg",
        action="append",
        metavar="ARGUMENT",
        help="add an argument to `vllm serve`; write it after an equals sign if it begins with a dash; can be repeated",
    )
    add(
        "--run",
        choices=["train", "eval", "score", "doctor"],
        default="train",
        help="the ulysft command that the job runs; only train saves and requeues itself (default: train)",
    )
    add("--no-check", action="store_true", help="skip the checks of the model, the data files and the memory")


def run(args: argparse.Namespace) -> None:
    job_options = {field.name: getattr(args, field.name) for field in dataclasses.fields(SlurmJob)}
    job = SlurmJob(**{name: value for name, value in job_options.items() if value is not None})
    trains = args.run == "train"
    runs_model = args.run != "doctor"

    # An evaluation and the doctor may get their settings later, as arguments of the script.
    config = None
    if trains or options.has_settings(args):
        config = options.read_settings(args, or_example=runs_model)
    if config and runs_model:
        check_job(job, config, eval_only=not trains)
        options.check_deepspeed(config)

    server_command = _server_command(job, config if trains else None)
    output_dir = Path(config.output_dir if config else ".")
    default_name = output_dir.name if trains else args.run
    args.stdout.write(fill_template(job, _command(args), default_name, output_dir, server_command))
    if config and runs_model and not args.no_check:
        args.stdout.flush()
        _warn_if_job_would_fail(job, config, trains=trains)


def _command(args: argparse.Namespace) -> list[str]:
    """Return the arguments with which the job calls ulysft."""
    files = {"--config": args.config, "--ds_config": args.ds_config}
    file_options = [f"{flag}={path}" for flag, path in files.items() if path]
    return [args.run, *file_options, *args.overrides]


def _server_command(job: SlurmJob, config: Config | None) -> list[str]:
    """Return the command of the job's sampling server, which is empty if it has none. `config` is that of training."""
    if not job.server_gpus:
        return []
    if config is None or not config.get_task().samples_rollouts:
        raise UserError("--server-gpus is set, but this job samples no rollouts.", "Remove --server-gpus.")
    if config.sampling.server:
        raise UserError(
            "--server-gpus starts a server in the job, but sampling.server is set too.",
            "Remove one of the two.",
        )
    vllm_words = job.vllm_words
    import_deepspeed()  # This imports it quietly, before Transformers would do so loudly.
    from ulysft.sampling.vllm_command import serve_command

    return serve_command(config, vllm_words, job.server_gpus)


def _warn_if_job_would_fail(job: SlurmJob, config: Config, *, trains: bool) -> None:
    """Run the preflight checks, and log what fails.

    These are only warnings: the compute nodes may see other files, and a file may be there by the time the job starts.
    """
    logger.info("Checking the model, the data files and the memory. To skip these checks, pass --no-check.")
    gpu_spec = gpu_spec_named(job.gpu_type or "")
    # Unless the GPU is known, only a run that fits on no GPU is ruled out.
    device_memory = gpu_spec.memory if gpu_spec else LARGEST_MEMORY
    try:
        require_supported()
    except UserError as error:  # The job may still work, since --python can select a different environment.
        logger.warning(f"The job could not be checked in this Python environment. {error}")
        return
    import_deepspeed()  # This imports it quietly, before Transformers would do so loudly.
    from ulysft.planning.footprint import Hardware
    from ulysft.planning.preflight import preflight_warnings

    hardware = Hardware(job.world_size, job.ranks_per_node, device_memory, job.host_memory)
    for warning in preflight_warnings(config, hardware, trains=trains):
        logger.warning(f"This job would fail. {warning}")
    if trains and config.memory.check:
        _log_memory_assumptions(job, config, knows_gpu=gpu_spec is not None)


def _log_memory_assumptions(job: SlurmJob, config: Config, *, knows_gpu: bool) -> None:
    """Say what the memory check had to assume. Each assumption lets a run pass that may not fit."""
    assumed = "The memory check assumed"
    if not knows_gpu:
        fix = (
            f"It knows only these GPUs: {', '.join(GPU_SPECS)}." if job.gpu_type else "To check yours, pass --gpu-type."
        )
        logger.info(f"{assumed} GPUs with {format_size(LARGEST_MEMORY)}, the largest on sale. {fix}")
    if job.host_memory is None:
        logger.info(f"{assumed} unlimited host memory. To check yours, pass --mem.")
    if config.data.seq_len is None:
        logger.info(f"{assumed} short rows, because it reads no data. To check longer rows, set data.seq_len.")
