"""A program that takes the trainer's place in a job with a sampling server.

The program samples with the real `ServerSampler`. It writes down what it has seen, and acts on the variable PLAN.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path


def main() -> int:
    from ulysft.config import load_config
    from ulysft.distributed.stop_requests import EXIT_STOPPED, StopRequests
    from ulysft.sampling.base import Policy, Request
    from ulysft.sampling.server import ServerSampler

    config = load_config(None, sys.argv[sys.argv.index("train") + 1 :])
    start = os.environ.get("SLURM_RESTART_COUNT", "0")
    sampler = ServerSampler(config.sampling, [], 120)
    policy = Policy(1, Path("policy").absolute(), is_adapter=bool(config.lora.r))

    def sample() -> list[float]:
        return sampler.sample(policy, [Request([5, 6, 7], 4, 0)])[0].log_probs

    with StopRequests(before_exit=True) as stop:
        seen = {"server": config.sampling.server, "environment": dict(os.environ), "log_probs": sample()}
        steps = ["scontrol", "--oneliner", "show", "step", os.environ["SLURM_JOB_ID"]]
        seen["steps"] = subprocess.run(steps, capture_output=True, text=True, check=True).stdout
        Path("seen.tmp").write_text(json.dumps(seen))
        os.rename("seen.tmp", f"seen-{start}.json")
        if os.environ.get("PLAN") != "wait" or start != "0":
            return 0
        while not stop.reason(300):
            time.sleep(0.05)
        Path("after-signal.json").write_text(json.dumps(sample()))  # A run finishes its step before it saves.
    return EXIT_STOPPED


if __name__ == "__main__":
    sys.exit(main())
