"""Print an sbatch script for a run: `ulysft slurm --nodes 2 --config run.yaml > run.sbatch`."""

import argparse
import dataclasses
import sys
from pathlib import Path

from ulysft.cli import options
from ulysft.cluster.slurm import SlurmJob, check_job, fill_template
from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.planning.gpu_specs import LARGEST_MEMORY, gpu_spec_named
from ulysft.runtime.environment import import_deepspeed
from ulysft.versions import require_supported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    add = parser.add_argument
    add("--nodes", type=int, metavar="N", help=f"default: {SlurmJob.nodes}")
    add("--gpus-per-node", type=int, metavar="N", help=f"default: {SlurmJob.gpus_per_node}")
    add("--gpu-type", metavar="NAME", help="the site's name for the GPU, such as h100")
    add("--cpus-per-task", type=int, metavar="N", help=f"cores for each GPU (default: {SlurmJob.cpus_per_task})")
    add("--mem", metavar="SIZE", help="host memory of each node, such as 512GB (default: all of it)")
    add("--time", help=f"the limit of one allocation, as 4h or 1-00:00:00 (default: {SlurmJob.time})")
    add("--warn-before", metavar="TIME", help="stop and save this long before the limit (default: 1/8, up to 15m)")
    add("--partition", metavar="NAME")
    add("--account", metavar="NAME")
    add("--job-name", metavar="NAME", help="default: the last part of output_dir")
    add("--log-dir", metavar="FOLDER", help="default: the folder where sbatch is called")
    add("--interface", metavar="NAME", help="the network between the nodes, for NCCL and Gloo, such as ib0")
    add("--local-cache", metavar="FOLDER", help="a folder on each node's own disk for compiled code")
    add("--python", metavar="PATH", help="the interpreter on the compute nodes (default: this one)")
    add("--sbatch", action="append", metavar="OPTION", help="any other option of sbatch, as qos=high; repeatable")
    add("--setup", action="append", metavar="LINE", help="a shell line to run first: 'module load cuda'; repeatable")
    add("--run", choices=["train", "eval", "doctor"], default="train", help="the command to run (default: train)")
    add("--no-check", action="store_true", help="do not look at the model, the data's files and the memory")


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

    output_dir = Path(config.output_dir if config else ".")
    default_name = output_dir.name if trains else args.run
    sys.stdout.write(fill_template(job, _command(args), default_name, output_dir))
    if config and runs_model and not args.no_check:
        sys.stdout.flush()
        _warn_if_job_would_fail(job, config, trains=trains)


def _command(args: argparse.Namespace) -> list[str]:
    """Return the arguments with which the job calls ulysft."""
    files = {"--config": args.config, "--ds_config": args.ds_config}
    file_options = [f"{flag}={path}" for flag, path in files.items() if path]
    return [args.run, *file_options, *args.overrides]


def _warn_if_job_would_fail(job: SlurmJob, config: Config, *, trains: bool) -> None:
    """Run the preflight checks, and log what fails.

    These are only warnings: the compute nodes may see other files, and a file may be there by the time the job starts.
    """
    logger.info("Checking the model, the data's files and the memory; --no-check skips this.")
    gpu_spec = gpu_spec_named(job.gpu_type or "")
    # Unless the GPU is known, only a run that fits on no GPU is ruled out.
    device_memory = gpu_spec.memory if gpu_spec else LARGEST_MEMORY
    try:
        require_supported()
    except UserError as error:  # The job may still work, since --python can name another environment.
        logger.warning(f"The job is not checked. {error}")
        return
    import_deepspeed()  # This imports it quietly, before Transformers would do so loudly.
    from ulysft.planning.footprint import Hardware
    from ulysft.planning.preflight import preflight_warnings

    hardware = Hardware(job.world_size, job.gpus_per_node, device_memory, job.host_memory)
    for warning in preflight_warnings(config, hardware, trains=trains):
        logger.warning(f"This job would fail. {warning}")
