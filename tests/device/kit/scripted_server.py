"""The `vllm` command, with the choices of `auto` read from a file in every engine core."""

import json
import os
import sys
from itertools import count
from pathlib import Path

from vllm_accel.scheduling.policy import DepthPolicy
from vllm_accel.scheduling.shape import DraftShape

# Names a JSON file: for a number of requests, the depths to choose in turn.
SCRIPT = "VLLM_ACCEL_TEST_DEPTH_SCRIPT"


def follow(script):
    stock, turns = DepthPolicy.choose, count()

    def choose(policy, load, trees=False):
        if depths := json.loads(script.read_text()).get(str(load.requests)):
            return DraftShape.chain(depths[next(turns) % len(depths)])
        return stock(policy, load, trees)

    DepthPolicy.choose = choose


# A spawned process imports this module anew.
if SCRIPT in os.environ:
    follow(Path(os.environ[SCRIPT]))

if __name__ == "__main__":
    sys.argv[0] = "vllm"  # Only vLLM's own command takes --device.
    from vllm.entrypoints.cli.main import main

    main()
