"""The process that holds one shape's `vllm.LLM`: `python -m` this, with vLLM's engine flags.

It answers calls on the socket that BENCH_SOCKET names.
"""

import os
import random
import time
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from vllm_accel.bench.rounds import Round, Step, steady_rounds
from vllm_accel.bench.suites import PROMPT_TOKENS

if TYPE_CHECKING:
    from vllm import LLM

SOCKET_VARIABLE = "BENCH_SOCKET"


class Driver:
    def __init__(self, llm: "LLM") -> None:
        self._llm = llm

    def report(self) -> dict[str, Any]:
        report: dict[str, Any] = self._llm.collective_rpc("accel_report")[0]
        return report

    def measure(self, load: int, turn: int, tokens: int, seconds: float) -> list[Round]:
        """Run whole passes for at least `seconds`, and return their steady rounds."""
        # Every engine draws the same prompts and seeds, and none meets a prompt twice.
        draws = random.Random(f"{load} {turn}")
        deadline = time.perf_counter() + seconds
        rounds = steady_rounds(self._run_pass(load, tokens, draws), load)
        while time.perf_counter() < deadline:
            rounds += steady_rounds(self._run_pass(load, tokens, draws), load)
        return rounds

    def _run_pass(self, load: int, tokens: int, draws: random.Random) -> list[Step]:
        """Decode until the mean reply has `tokens`, so that every k sees the same contexts."""
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine, model = self._llm.llm_engine, self._llm.model_config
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
            ended = time.perf_counter()
            # The last pass's final steps arrive empty.
            if outputs:
                new = sum(len(output.outputs[0].token_ids) for output in outputs)
                steps.append(Step(ended, len(outputs), new))
                remaining -= new
        engine.abort_request(names)
        return steps


def main() -> None:
    from vllm import LLM, EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    connection = Connection(int(os.environ[SOCKET_VARIABLE]))
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser(prog="vllm"))
    driver = Driver(LLM.from_engine_args(EngineArgs.from_cli_args(parser.parse_args())))
    connection.send(None)
    while True:
        method, arguments = connection.recv()
        connection.send(getattr(driver, method)(*arguments))


if __name__ == "__main__":
    main()
