"""A server that decodes real prompts greedily, with acceptance counted by category."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from vllm_accel.bench.engine import EngineFailure
from vllm_accel.bench.prompts import Prompt, by_category
from vllm_accel.bench.results import Cell, Reply
from vllm_accel.bench.server_engine import ServerEngine, acceptance_length
from vllm_accel.bench.workloads import Case

_TURN_PROMPTS = 10
_WARM_UP = (
    Prompt("Name four rivers and say where each one flows.", "warm-up", 0),
    Prompt("Continue this list: " + ", ".join(map(str, range(130))), "warm-up", 0),
)


def batches(prompts: Sequence[Prompt], load: int) -> list[list[Prompt]]:
    """The prompts of each turn. One at a time, a turn keeps to a category."""
    if load > 1:
        # Short turns would spend much of their time below the load.
        return [list(prompts)]
    return [
        group[start : start + _TURN_PROMPTS]
        for group in by_category(prompts).values()
        for start in range(0, len(group), _TURN_PROMPTS)
    ]


class PairEngine(ServerEngine):
    def launch(self) -> None:
        # By load and category: microseconds, tokens, drafts and accepted drafts.
        self._totals: dict[int, dict[str, Counter[str]]] = {}
        super().launch()

    def _warm_up(self, case: Case) -> None:
        self._chat_all(_WARM_UP * case.load, case.load)

    def turns(self, case: Case) -> int:
        return len(batches(self.side.suite.prompts, case.load))

    def _measure(self, case: Case, turn: int) -> None:
        load = case.load
        prompts = batches(self.side.suite.prompts, load)[turn]
        before = self._read_counters()
        started = time.perf_counter()
        replies = self._chat_all(prompts, load)
        seconds = time.perf_counter() - started
        category = prompts[0].category if load == 1 else "all"
        totals = self._totals.setdefault(load, {}).setdefault(category, Counter())
        totals.update(self._read_counters() - before)
        totals.update(microseconds=round(1e6 * seconds), tokens=sum(r.tokens for r in replies))
        self.result.replies += replies

    def _summarise(self, case: Case) -> Cell:
        categories = self._totals[case.load]
        total = sum(categories.values(), Counter())
        return Cell(
            load=case.load,
            tokens_per_s=1e6 * total["tokens"] / total["microseconds"],
            acceptance=acceptance_length(total),
            acceptance_by_category={name: acceptance_length(c) for name, c in categories.items()},
        )

    def _chat_all(self, prompts: Sequence[Prompt], load: int) -> list[Reply]:
        pool = ThreadPoolExecutor(load)
        try:
            return list(pool.map(lambda prompt: self._chat(prompt, load), prompts))
        finally:
            # After a failure or Ctrl-C, the requests in flight end when the server is killed.
            pool.shutdown(wait=False, cancel_futures=True)

    def _chat(self, prompt: Prompt, load: int) -> Reply:
        body = {
            "messages": [{"role": "user", "content": prompt.text}],
            "max_tokens": self.side.suite.tokens,
            "temperature": 0,
            # A model's own default would make the reply differ from its plain argmax.
            "repetition_penalty": 1,
            "return_token_ids": True,
            # The prefix cache stays on, as users have it, and never hits.
            "cache_salt": uuid.uuid4().hex,
        }
        try:
            answer = self._request("POST", "/v1/chat/completions", body).json()
        except EngineFailure as error:
            which = f"the prompt on line {prompt.line}" if prompt.line else "a warm-up prompt"
            raise EngineFailure(f"For {which}: {error}") from error
        (choice,) = answer["choices"]
        return Reply(
            load=load,
            line=prompt.line,
            text=choice["message"]["content"] or "",
            tokens=answer["usage"]["completion_tokens"],
            token_ids=choice["token_ids"],
            prompt_token_ids=answer["prompt_token_ids"],
        )
