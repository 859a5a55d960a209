"""Takes the interpreter's place in an sbatch script, for the tests of the script that need no model.

It writes down how it was started, then does what the variable PLAN says.
"""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from ulysft.distributed.stop_requests import EXIT_STOPPED, StopRequests
from ulysft.topology import Launch

launch, plan, status = Launch.from_environment(), os.environ.get("PLAN"), 0

with StopRequests(before_exit=True) as stop:
    seen = {"argv": sys.argv[1:], "environment": dict(os.environ), **dataclasses.asdict(launch)}
    seen["reasons"] = [stop.reason(60), stop.reason(3600)]
    Path(f"rank-{launch.rank}.tmp").write_text(json.dumps(seen))
    os.rename(f"rank-{launch.rank}.tmp", f"rank-{launch.rank}.json")
    if plan == "crash" and launch.rank == 1:
        sys.exit(3)
    while plan == "crash":
        time.sleep(1)  # as in a collective, where no signal is looked at
    if plan == "wait" and "SLURM_RESTART_COUNT" not in os.environ:
        while not (reason := stop.reason(300)):
            time.sleep(0.05)
        print(reason)
        status = EXIT_STOPPED
time.sleep(launch.rank if status else 0)  # ranks take unequal times to free their memory
sys.exit(status)
