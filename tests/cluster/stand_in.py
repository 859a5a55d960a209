"""Takes the interpreter's place in an sbatch script, for the tests of the script that need no model.

It writes down how it was started, then does what the variable PLAN says.
"""

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

from ulysft.topology import Launch
from ulysft.training.stopping import STOPPED, StopRequests

launch, plan = Launch.from_environment(), os.environ.get("PLAN")

with StopRequests() as stop:
    seen = {"argv": sys.argv[1:], "environment": dict(os.environ), **dataclasses.asdict(launch)}
    seen["reasons"] = [stop.reason(60), stop.reason(3600)]
    Path(f"rank-{launch.rank}.tmp").write_text(json.dumps(seen))
    os.rename(f"rank-{launch.rank}.tmp", f"rank-{launch.rank}.json")
    if plan == "crash" and launch.rank == 1:
        sys.exit(3)
    while plan == "crash":
        time.sleep(1)  # as in a collective, where no signal is looked at
    while plan == "wait":
        if reason := stop.reason(300):
            print(reason)
            sys.exit(STOPPED)
        time.sleep(0.05)
