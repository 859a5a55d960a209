"""Fine-tune a model, and export the result to final/ in the run's output_dir.

The settings come from a YAML file, from key=value arguments, or from both:

    ulysft train --config run.yaml train.lr=1e-5
    ulysft train model.name=HuggingFaceTB/SmolLM2-135M-Instruct data.train=chats.jsonl lora.r=16

With neither --config nor data.train, the command trains a small bundled example. It starts one rank for each GPU of
this machine, unless a launcher such as torchrun or srun has started it. To resume a run from its newest checkpoint, run
the same command again.

The exit status is 0 if the run has finished, and 75 if it has saved a checkpoint and stopped early. It is 2 for a
mistake in the settings, the data or the environment, and 1 for any other failure.
"""

import argparse

from ulysft.cli.common import launch, options, paths
from ulysft.distributed.stop_requests import EXIT_STOPPED, StopRequests
from ulysft.topology import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    launch.add_nproc(parser)


def run(args: argparse.Namespace) -> int:
    return launch.launch_or_run(args, lambda: _train_on_this_rank(args), paths.check_for_training)


def _train_on_this_rank(args: argparse.Namespace) -> int:
    # The signal handlers are installed before the slow imports, during which a signal would end the rank unsaved.
    with StopRequests(before_exit=True) as stops:
        config = launch.read_checked_settings(args, paths.check_for_training)
        # The check imports DeepSpeed. Several ranks must claim their GPUs before that import, so they check later.
        if Launch.from_environment().world_size == 1:
            options.check_deepspeed(config)
        from ulysft.training.trainer import train

        result = train(config, stops=stops)
        return 0 if result.final else EXIT_STOPPED
