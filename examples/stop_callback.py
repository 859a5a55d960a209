"""A callback that evaluates after a spike in the loss, and stops the run once the loss is low enough.

Pass a YAML file of settings, followed by any overrides. The run needs evaluation data. On one GPU, and on eight:

    python examples/stop_callback.py examples/quickstart.yaml
    torchrun --nproc-per-node 8 examples/stop_callback.py run.yaml data.eval_fraction=0.1

docs/guides/python.md explains callbacks.
"""

import sys

import ulysft


class WatchLoss(ulysft.Callback):
    def __init__(self, target_loss):
        self.target_loss = target_loss
        self.previous_loss = None

    def on_step_end(self, trainer, metrics):
        # Every rank calls this method. `metrics` is the step's line of metrics.jsonl, as a dictionary.
        if self.previous_loss is not None and metrics["loss"] > 2 * self.previous_loss:
            trainer.request_evaluation()
        if metrics["loss"] < self.target_loss:
            trainer.request_stop(f"the loss is below {self.target_loss}")  # The trainer saves a checkpoint first.
        self.previous_loss = metrics["loss"]


if __name__ == "__main__":
    config = ulysft.load_config(sys.argv[1], sys.argv[2:])
    outcome = ulysft.Trainer(config, callbacks=[WatchLoss(target_loss=0.01)]).train()
    print(f"Ended after step {outcome.step}.")
