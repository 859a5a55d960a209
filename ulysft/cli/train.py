"""Fine-tune a model. The same command resumes from the last checkpoint.

Exit status: 0 finished, 75 saved and stopped early, 2 a mistake in the settings or data, 1 anything else.
"""

import argparse

from ulysft.cli import launch, options
from ulysft.distributed.stop_requests import EXIT_STOPPED, StopRequests
from ulysft.topology import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    launch.add_nproc(parser)


def run(args: argparse.Namespace) -> int:
    return launch.launch_or_run(args, lambda: _train_on_this_rank(args))


def _train_on_this_rank(args: argparse.Namespace) -> int:
    # The signal handlers are installed before the slow imports, during which a signal would end the rank unsaved.
    with StopRequests(before_exit=True) as stops:
        with launch.report_failure_once():
            config = options.read_settings(args)
        # The check imports DeepSpeed. Several ranks must claim their GPUs before that import, so they check later.
        if Launch.from_environment().world_size == 1:
            options.check_deepspeed(config)
        from ulysft.training.trainer import train

        result = train(config, stops=stops)
        return 0 if result.final else EXIT_STOPPED
