"""Runs the waves: start side by side, measure in turns, stop, write."""

import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from importlib.metadata import distributions
from itertools import groupby
from pathlib import Path

from vllm_accel.bench.device import Device
from vllm_accel.bench.engine import CellFailure, Engine, EngineFailure, Settings
from vllm_accel.bench.memory import GIB
from vllm_accel.bench.pair_engine import PairEngine
from vllm_accel.bench.report import write_report, write_results
from vllm_accel.bench.results import Run, SuiteResult
from vllm_accel.bench.shape_engine import ShapeEngine
from vllm_accel.bench.sides import Side
from vllm_accel.bench.traffic_engine import TrafficEngine
from vllm_accel.bench.workloads import Case

_PACKAGES = ("vllm-accel", "vllm", "torch", "torch-npu", "triton", "transformers")
_HEARTBEAT_SECONDS = 30


class Session:
    def __init__(
        self, sides: Sequence[Side], device: Device, settings: Settings, output: Path, scratch: Path
    ) -> None:
        self._device, self._settings, self._output = device, settings, output
        self._began = time.monotonic()
        self._stopping = False
        self._engines: dict[str, Engine] = {}
        suites: dict[str, SuiteResult] = {}
        for index, side in enumerate(sides):
            suite = side.suite
            traffic = suite.traffic
            kind = TrafficEngine if traffic else ShapeEngine if suite.synthetic else PairEngine
            log = output / "logs" / f"{suite.name}.{side.name}.log"
            engine = self._engines[side.label] = kind(side, settings, log, scratch / str(index))
            if suite.name not in suites:
                suites[suite.name] = SuiteResult(
                    name=suite.name,
                    model=suite.model,
                    method=suite.method,
                    loads=list(suite.loads),
                    traffic=list(traffic.cases) if traffic else [],
                    sampling=dict(traffic.mix.sampling) if traffic else {},
                    prompt_tokens=traffic.prompt_tokens if traffic else 0,
                    acceptance=list(suite.acceptance),
                    prompts=len(suite.prompts),
                    tokens=suite.tokens,
                    sides=[],
                )
            suites[suite.name].sides.append(engine.result)
        versions = {name: d.version for name in _PACKAGES for d in [*distributions(name=name)][:1]}
        self.run = Run(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            command=sys.argv,
            device=device.info,
            cores=len(os.sched_getaffinity(0)),
            versions={**versions, "python": platform.python_version()},
            tie_margin=settings.tie_margin,
            suites=list(suites.values()),
        )

    def run_waves(self, waves: Sequence[Sequence[Side]]) -> None:
        (self._output / "logs").mkdir(exist_ok=True)
        for number, wave in enumerate(waves, start=1):
            if number > 1 and self._is_late(f"wave {number}"):
                continue
            engines = [self._engines[side.label] for side in wave]
            for engine in engines:
                engine.result.wave = number
            self._say(f"Wave {number} of {len(waves)}: {', '.join(s.label for s in wave)}")
            try:
                self._run_wave(engines)
            finally:
                write_report([self.run], self._output)
            if self._check_replies():
                write_report([self.run], self._output)

    def _run_wave(self, engines: Sequence[Engine]) -> None:
        self._stopping = False
        # `auto` times its rounds as it starts and learns from those of the warm-up, so no
        # other engine should be using the device then.
        autos = [engine for engine in engines if engine.side.auto]
        others = [engine for engine in engines if not engine.side.auto]
        with ThreadPoolExecutor(len(engines) + 1) as pool:
            try:
                starts: dict[Future[None], Engine] = {}
                for engine in others + autos:
                    if engine in autos[1:]:
                        time.sleep(self._settings.stagger)
                    self._attempt(engine, engine.launch)
                    starts |= self._submit(pool, [engine], self._start)
                if any(not engine.side.suite.synthetic for engine in engines):
                    pool.submit(import_module, "vllm_accel.bench.reference")  # It takes seconds.
                self._await(starts)
                self._say("Warming up")
                self._await(self._submit(pool, others, lambda engine: engine.warm_up()))
                for engine in _working(autos):
                    self._attempt(engine, engine.warm_up)
                for _, group in groupby(engines, key=lambda engine: engine.side.suite.name):
                    self._measure(list(group))
                for engine in _working(engines):
                    if isinstance(engine, ShapeEngine) and engine.side.swings:
                        self._say(f"{engine.side.label}: swinging load")
                        self._attempt(engine, engine.swing)
                self._measure_memory(_working(engines))
            finally:
                self._stopping = True
                for engine in engines:
                    engine.kill()
                for engine in engines:
                    engine.wait()
        self._device.free_bytes()

    def _start(self, engine: Engine) -> None:
        engine.wait_until_up()
        self._say(f"{engine.side.label} is up after {engine.result.startup_s:.0f} s")

    def _submit(
        self, pool: ThreadPoolExecutor, engines: Sequence[Engine], act: Callable[[Engine], None]
    ) -> dict[Future[None], Engine]:
        return {pool.submit(self._attempt, e, partial(act, e)): e for e in _working(engines)}

    def _await(self, jobs: dict[Future[None], Engine]) -> None:
        while pending := wait(jobs, timeout=_HEARTBEAT_SECONDS).not_done:
            self._say(f"Waiting for {', '.join(sorted(jobs[j].side.label for j in pending))}")

    def _measure(self, engines: Sequence[Engine]) -> None:
        suite, step = engines[0].side.suite, -1
        for case in suite.cases:
            if self._is_late(f"{suite.name}: {case}"):
                continue
            turns = engines[0].turns(case)
            for turn in range(turns):
                # The order reverses at each turn, so that a drift in speed affects all sides alike.
                step = -step
                for engine in _working(engines, case)[::step]:
                    self._attempt(engine, partial(self._take_turn, engine, case, turn))
                if turns > 2 and _working(engines, case):
                    self._say(f"{suite.name}: turn {turn + 1} of {turns}")
            for engine in _working(engines, case):
                self._attempt(engine, partial(self._finish, engine, case))
            write_results([self.run], self._output)

    def _take_turn(self, engine: Engine, case: Case, turn: int) -> None:
        try:
            engine.take_turn(case, turn)
        except CellFailure as error:
            engine.result.cell_errors[str(case)] = str(error)
            self._say(f"{engine.side.label}, {case} FAILED. {error}")

    def _finish(self, engine: Engine, case: Case) -> None:
        speed = f"{engine.finish(case).tokens_per_s:,.0f} tokens/s"
        note = " (simulated: not an NPU's speed)" if self._device.info.simulated else ""
        self._say(f"{engine.side.label}, {case}: {speed}{note}")

    def _is_late(self, what: str) -> bool:
        if late := time.monotonic() - self._began > self._settings.time_limit:
            self._say(f"Past --time-limit, so this is left out: {what}")
        return late

    def _measure_memory(self, engines: Sequence[Engine]) -> None:
        """Stop engines one by one, and note the memory that each gives back.

        No figure from inside an engine will do. vLLM's is the fall in the whole device's free
        memory while the others start too, and torch's misses what the driver holds for graphs.
        """
        if self._device.info.kind != "cuda":
            return
        free = self._device.free_bytes()
        for engine in engines:
            if engine.side.role != "default" and engine.side.variant != "low":
                engine.kill()
                engine.wait()
                before, free = free, self._device.free_bytes()
                engine.result.memory_gib = (free - before) / GIB if free > before else None

    def _check_replies(self) -> bool:
        """Check the replies that are new. The engines are gone, so the fp32 target has room."""
        checked = False
        for suite in self.run.suites:
            replies = [r for side in suite.sides for r in side.replies if r.gap is None]
            if replies and suite.check_error is None:
                self._say(f"Checking {len(replies)} replies against the target in fp32")
                checked = True
                try:
                    from vllm_accel.bench.reference import score_replies

                    on_cuda = self._device.info.kind == "cuda"
                    score_replies(suite.model, "cuda" if on_cuda else "cpu", replies)
                except Exception as error:  # Later waves are worth having all the same.
                    suite.check_error = f"{type(error).__name__}: {error}"
                self._device.release()
        return checked

    def _attempt(self, engine: Engine, act: Callable[[], None]) -> None:
        try:
            act()
        except Exception as error:  # Whatever one engine does, the others are measured.
            if self._stopping:  # We killed it, on Ctrl-C.
                return
            known = isinstance(error, EngineFailure)
            engine.fail(error if known else EngineFailure(f"{type(error).__name__}: {error}"))
            self._say(f"{engine.side.label} FAILED. {engine.result.error}")

    def _say(self, text: str) -> None:
        sys.stderr.write(f"[{time.monotonic() - self._began:4.0f} s] {text}\n")


def _working(engines: Sequence[Engine], case: Case | None = None) -> list[Engine]:
    """The engines that are alive, and that still have `case` to measure."""
    alive = [engine for engine in engines if engine.result.error is None]
    if case is None:
        return alive
    return [e for e in alive if case in e.side.cases and str(case) not in e.result.cell_errors]
