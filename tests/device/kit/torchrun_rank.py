"""One rank of an offline engine under torchrun. Its own policy would choose unlike its peer's."""

import json
import os
import sys
from itertools import cycle
from pathlib import Path
from unittest.mock import patch

DEPTHS_BY_RANK = ([2, 2, 2, 0, 0, 0, 1, 1, 1], [1])


def main(folder):
    from vllm import LLM, SamplingParams

    from vllm_accel.scheduling.policy import DepthPolicy
    from vllm_accel.scheduling.shape import DraftShape

    rank, job = int(os.environ["RANK"]), json.loads((folder / "job.json").read_text())
    llm = LLM(**job["arguments"])
    prompts = [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
    greedy = SamplingParams(temperature=0, max_tokens=job["max_tokens"], ignore_eos=True)
    script = cycle(map(DraftShape.chain, DEPTHS_BY_RANK[rank]))
    with patch.object(DepthPolicy, "choose", lambda *_: next(script)):
        outputs = llm.generate(prompts, greedy)
    (report,) = llm.collective_rpc("accel_report")
    outputs += llm.generate(prompts, greedy)  # by the clocks
    seen = {"depths": report["depths"], "rounds": report["steps"]["round"]}
    seen["tokens"] = [list(output.outputs[0].token_ids) for output in outputs]
    (folder / f"rank-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
