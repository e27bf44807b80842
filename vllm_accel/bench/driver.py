"""The process that holds one shape's engine: `python -m` this, with vLLM's engine flags.

It drives the engine of `vllm.LLM`, whose core is a process of its own as under `vllm serve`.
Calls come over the socket whose descriptor is in BENCH_SOCKET.
"""

import os
import random
import time
from multiprocessing.connection import Connection
from typing import Any

from vllm import EngineArgs, LLMEngine
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.metrics.loggers import StatLoggerBase

from vllm_accel.bench.rounds import Step
from vllm_accel.bench.suites import PROMPT_TOKENS


class DraftCounter(StatLoggerBase):
    """Notes how many drafts the last step verified. Outputs show only the accepted ones."""

    def __init__(self) -> None:
        self.drafts = 0

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        stats = scheduler_stats.spec_decoding_stats
        self.drafts = stats.num_draft_tokens if stats else 0

    def log_engine_initialized(self) -> None:
        pass


class Driver:
    def __init__(self, arguments: EngineArgs) -> None:
        self._counter = DraftCounter()
        self._engine = LLMEngine.from_engine_args(
            arguments, UsageContext.LLM_CLASS, stat_loggers=[lambda *_: self._counter]
        )

    def report(self) -> dict[str, Any]:
        reports: list[dict[str, Any]] = self._engine.collective_rpc("accel_report")
        return reports[0]

    def run(self, load: int, seed: str, tokens: int, seconds: float) -> list[list[Step]]:
        """The steps of whole passes that last at least `seconds`, timed from their start."""
        # Every engine draws the same prompts and seeds, and none meets a prompt twice.
        draws = random.Random(f"{load} {seed}")
        began = time.perf_counter()
        passes = [self._run_pass(load, tokens, draws, began)]
        while time.perf_counter() - began < seconds:
            passes.append(self._run_pass(load, tokens, draws, began))
        return passes

    def _run_pass(self, load: int, tokens: int, draws: random.Random, began: float) -> list[Step]:
        """Decode until the mean reply has `tokens`, so that every k sees the same contexts."""
        engine, model = self._engine, self._engine.model_config
        vocabulary = range(model.get_vocab_size())
        names = [f"{draws.getrandbits(64):x}" for _ in range(load)]
        for name in names:
            params = SamplingParams(
                temperature=0,
                # Synthetic acceptance draws from the seed, even for a greedy request.
                seed=draws.getrandbits(31),
                max_tokens=model.max_model_len - PROMPT_TOKENS,
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
            )
            prompt = draws.choices(vocabulary, k=PROMPT_TOKENS)
            engine.add_request(name, {"prompt_token_ids": prompt}, params)

        steps, remaining = [], load * tokens
        while remaining > 0 and engine.get_num_unfinished_requests() == load:
            outputs: list[Any] = engine.step()
            ended = time.perf_counter() - began
            # The last pass's final steps arrive empty.
            if outputs:
                new = sum(len(output.outputs[0].token_ids) for output in outputs)
                steps.append(Step(ended, len(outputs), new, self._counter.drafts))
                remaining -= new
        engine.abort_request(names)
        return steps


def main() -> None:
    connection = Connection(int(os.environ["BENCH_SOCKET"]))
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm"))
    driver = Driver(EngineArgs.from_cli_args(parser.parse_args()))
    connection.send(None)
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(driver, method)(*arguments))


if __name__ == "__main__":
    main()
