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
from ulysft.units import parse_size
from ulysft.versions import require_supported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    add = parser.add_argument
    add("--nodes", type=int, metavar="N", help=f"default: {SlurmJob.nodes}")
    add("--gpus-per-node", type=int, metavar="N", help=f"default: {SlurmJob.gpus_per_node}")
    add("--gpu-type", metavar="NAME", help="the site's name for the card, such as h100")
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
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(SlurmJob)}
    job = SlurmJob(**{name: value for name, value in given.items() if value is not None})
    name, checked, config = args.run, None, None
    if args.run == "train":
        checked = config = options.read_settings(args)
        name = Path(config.output_dir).name
        check_job(job, config)
        options.check_deepspeed(config)
    elif options.has_settings(args):
        config = options.read_settings(args, or_example=args.run == "eval")
        if args.run == "eval":
            check_job(job, checked := config, eval_only=True)
            options.check_deepspeed(config)

    files = {"--config": args.config, "--ds_config": args.ds_config}
    command = [args.run, *(f"{flag}={path}" for flag, path in files.items() if path), *args.overrides]
    sys.stdout.write(fill_template(job, command, name, Path(config.output_dir if config else ".")))
    if checked and not args.no_check:
        sys.stdout.flush()
        _warn_of_objections(job, checked, trains=args.run == "train")


def _warn_of_objections(job: SlurmJob, config: Config, *, trains: bool) -> None:
    """Only warnings: the compute nodes may see other files, and a file may be there by the time the job starts."""
    logger.info("Checking the model, the data's files and the memory; --no-check skips this.")
    # Unless the card is known, only what fits on none is ruled out.
    device = card.memory if (card := gpu_spec_named(job.gpu_type or "")) else LARGEST_MEMORY
    host = None if job.mem in (None, "0") else parse_size(str(job.mem), "--mem")
    try:
        require_supported()
    except UserError as error:  # --python may name another environment
        logger.warning(f"The job is not checked. {error}")
        return
    import_deepspeed()  # quietly, before Transformers does
    from ulysft.planning.memory import Hardware
    from ulysft.planning.objections import objections

    hardware = Hardware(job.nodes * job.gpus_per_node, job.gpus_per_node, device, host)
    for objection in objections(config, hardware, trains=trains):
        logger.warning(f"This job would fail. {objection}")
