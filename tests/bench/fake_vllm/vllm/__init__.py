"""Stands in for vLLM in an engine's process, so that bench can run where there is no device.

Its clock is exact: a round takes 2 ms with the plugin and 4 ms without, and a prefill 50 ms.
FAKE_FAULTS maps a side, such as `accel-3`, to how it should go wrong.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

OURS = os.environ["VLLM_PLUGINS"] == "accel"
FLAGS = dict(flag[2:].partition("=")[::2] for flag in sys.argv[1:] if flag.startswith("--"))
SPECULATION = json.loads(FLAGS.get("speculative-config", '{"method": "none"}'))
DEPTH = SPECULATION.get("num_speculative_tokens", 0)
NAME = f"{os.environ['VLLM_PLUGINS']}-{DEPTH}"
FAULT = json.loads(os.getenv("FAKE_FAULTS", "{}")).get(NAME)


def note(kind, value):
    with Path(os.environ["FAKE_NOTES"]).open("a") as notes:
        notes.write(json.dumps([NAME, kind, value]) + "\n")


def start():
    core = subprocess.Popen(["sleep", "600"])
    note("pids", [os.getpid(), core.pid])
    print("WARNING [image.py:1] RuntimeError: could not load a codec")
    if FAULT == "crash":
        print("(EngineCore pid=7) ERROR [core.py:1] torch.OutOfMemoryError: CUDA out of memory")
        raise RuntimeError("Engine core initialization failed. See root cause above.")
    if FAULT == "hang":
        time.sleep(600)
    print("INFO Graph capturing finished in 3 secs, took 0.50 GiB")
    if OURS:
        print("INFO vllm_accel: the fast path took 0.25 GiB")


def report(rounds, prefills):
    assert OURS
    steps = {"round": {"full": rounds}, "target": {"piecewise": prefills}}
    return {"steps": steps, "fallbacks": {"prefill": prefills}, "depths": {str(DEPTH): rounds}}


class EngineArgs:
    add_cli_args = from_cli_args = staticmethod(lambda value: value)


class LLMEngine:
    model_config = SimpleNamespace(get_vocab_size=lambda: 1000, max_model_len=512)

    @classmethod
    def from_engine_args(cls, arguments, usage, stat_loggers):
        start()
        engine = cls(stat_loggers[0](None, 0))
        time.perf_counter = lambda: engine.now
        return engine

    def __init__(self, logger):
        self.logger, self.waiting, self.running = logger, [], []
        self.now = self.rounds = self.prefills = 0

    def add_request(self, name, prompt, params):
        note("request", [params.seed, prompt["prompt_token_ids"]])
        self.waiting.append(name)

    def get_num_unfinished_requests(self):
        return len(self.waiting + self.running)

    def abort_request(self, names):
        assert names == self.running
        self.running = []

    def step(self):
        if FAULT == "stall" and len(self.running) > 1 and self.rounds > 100:
            time.sleep(600)
        depth = (5 if len(self.running) == 1 else 1) if SPECULATION["method"] == "auto" else DEPTH
        stats = SimpleNamespace(num_draft_tokens=depth * len(self.running))
        self.logger.record(SimpleNamespace(spec_decoding_stats=stats if depth else None))
        counts = [1 + depth // 2] * len(self.running)
        if self.waiting:
            self.running += self.waiting[:4]
            self.waiting = self.waiting[4:]
            counts += [1] * (len(self.running) - len(counts))
            self.now, self.prefills = self.now + 0.05, self.prefills + 1
        else:
            self.now, self.rounds = self.now + (0.002 if OURS else 0.004), self.rounds + 1
        return [SimpleNamespace(outputs=[SimpleNamespace(token_ids=[0] * n)]) for n in counts]

    def collective_rpc(self, method):
        return [report(self.rounds, self.prefills)]
