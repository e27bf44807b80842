"""Drives a run, wave by wave: start side by side, warm up, measure in turns, stop, check."""

import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from importlib import import_module
from importlib.metadata import distributions
from itertools import groupby
from pathlib import Path

from vllm_accel.bench.device import Device
from vllm_accel.bench.memory import GIB
from vllm_accel.bench.pauses import Pauses
from vllm_accel.bench.report import write_report, write_results
from vllm_accel.bench.results import Run, SuiteResult
from vllm_accel.bench.server_engine import EngineFailure, Settings
from vllm_accel.bench.sides import Side
from vllm_accel.bench.suites import Suite
from vllm_accel.bench.traffic_engine import CellFailure, TrafficEngine
from vllm_accel.bench.workloads import Case

_PACKAGES = ("vllm-accel", "vllm", "torch", "torch-npu", "triton", "transformers")
_HEARTBEAT_SECONDS = 30


class Driver:
    def __init__(
        self, sides: Sequence[Side], device: Device, settings: Settings, output: Path, scratch: Path
    ) -> None:
        self._device, self._settings, self._output = device, settings, output
        self._began = time.monotonic()
        self._stopping = False
        self._engines: dict[str, TrafficEngine] = {}
        suites: dict[str, SuiteResult] = {}
        for index, side in enumerate(sides):
            suite = side.suite
            log = output / "logs" / f"{suite.name}.{side.name}.log"
            self._engines[side.label] = TrafficEngine(side, settings, log, scratch / str(index))
            result = suites.setdefault(suite.name, _empty_result(suite))
            result.sides.append(self._engines[side.label].result)
        versions = {name: d.version for name in _PACKAGES for d in [*distributions(name=name)][:1]}
        self.run = Run(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            command=sys.argv,
            device=device.info,
            cores=len(os.sched_getaffinity(0)),
            host=device.host_speed(),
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
                self._check_replies()
            finally:
                write_report([self.run], self._output)

    def _run_wave(self, engines: Sequence[TrafficEngine]) -> None:
        self._stopping = False
        with ThreadPoolExecutor(len(engines) + 1) as pool:
            try:
                self._start(pool, engines)
                self._warm_up(pool, engines)
                for _, group in groupby(engines, key=lambda engine: engine.side.suite.name):
                    self._measure(list(group))
                self._stop_in_turn(_working(engines))
            finally:
                self._stopping = True
                for engine in engines:
                    engine.kill()
                for engine in engines:
                    engine.wait()
        self._save()
        self._device.free_bytes()

    def _start(self, pool: ThreadPoolExecutor, engines: Sequence[TrafficEngine]) -> None:
        """Returns once each engine is up or lost, so none times itself during another's turn."""

        def wait_until_up(engine: TrafficEngine) -> None:
            engine.wait_until_up()
            self._say(f"{engine.side.label} is up after {engine.result.startup_s:.0f} s")

        with closing(Pauses(engines)) as pauses:
            for engine in engines:
                self._attempt(engine, engine.launch)
            self._save()
            if any(not engine.side.suite.synthetic for engine in engines):
                pool.submit(import_module, "vllm_accel.bench.reference")  # It takes seconds.
            self._side_by_side(pool, engines, wait_until_up, idle=pauses.grant)

    def _warm_up(self, pool: ThreadPoolExecutor, engines: Sequence[TrafficEngine]) -> None:
        self._say("Warming up")
        fixed = [engine for engine in engines if not engine.side.auto]
        self._side_by_side(pool, fixed, TrafficEngine.warm_up)
        # `auto` learns its costs from these rounds, so it has the device to itself.
        for engine in _working(engines):
            if engine.side.auto:
                self._attempt(engine, engine.warm_up)

    def _side_by_side(
        self,
        pool: ThreadPoolExecutor,
        engines: Sequence[TrafficEngine],
        act: Callable[[TrafficEngine], None],
        idle: Callable[[float], None] = time.sleep,
    ) -> None:
        jobs = {
            e.side.label: pool.submit(self._attempt, e, partial(act, e)) for e in _working(engines)
        }
        said = time.monotonic()
        while pending := [label for label, job in jobs.items() if not job.done()]:
            idle(0.1)
            if time.monotonic() - said > _HEARTBEAT_SECONDS:
                said = time.monotonic()
                self._say(f"Waiting for {', '.join(pending)}")
                self._save()
        self._save()

    def _measure(self, engines: Sequence[TrafficEngine]) -> None:
        suite, step = engines[0].side.suite, -1
        for case in suite.traffic.cases:
            if self._is_late(f"{suite.name}: {case}"):
                continue
            for turn in range(suite.traffic.turns):
                # The order reverses at each turn, so that a drift in speed affects all sides alike.
                step = -step
                for engine in _working(engines, case)[::step]:
                    self._attempt(engine, partial(self._take_turn, engine, case, turn))
                    self._save()

    def _take_turn(self, engine: TrafficEngine, case: Case, turn: int) -> None:
        try:
            engine.take_turn(case, turn)
            if turn + 1 == engine.side.suite.traffic.turns:
                speed = f"{engine.finish(case).tokens_per_s:,.0f} tokens/s"
                note = " (simulated: not an NPU's speed)" if self._device.info.simulated else ""
                self._say(f"{engine.side.label}, {case}: {speed}{note}")
        except CellFailure as error:
            engine.result.cell_errors[str(case)] = str(error)
            self._say(f"{engine.side.label}, {case} FAILED. {error}")

    def _save(self) -> None:
        write_results([self.run], self._output)

    def _is_late(self, what: str) -> bool:
        if late := time.monotonic() - self._began > self._settings.time_limit:
            self._say(f"Past --time-limit, so this is left out: {what}")
        return late

    def _stop_in_turn(self, engines: Sequence[TrafficEngine]) -> None:
        """Count each engine's experts, stop it, and note the memory that it held before both.

        No figure from inside an engine will do. vLLM's is the fall in the whole device's free
        memory while the others start too, and torch's misses what the driver holds for graphs.
        """
        on_cuda = self._device.info.kind == "cuda"
        free = self._device.free_bytes() if on_cuda else 0
        for engine in engines:
            counting = f"Counting the experts of {engine.side.label}"
            if engine.side.suite.shape.has_experts and not self._is_late(counting):
                self._say(counting)
                self._attempt(engine, engine.count_experts)
            engine.kill()
            engine.wait()
            if on_cuda:
                before, free = free, self._device.free_bytes()
                engine.result.memory_gib = (free - before) / GIB if free > before else None

    def _check_replies(self) -> None:
        """Check the replies that are new. The engines are gone, so the fp32 target has room."""
        for suite in self.run.suites:
            replies = [r for side in suite.sides for r in side.replies if r.gap is None]
            if replies and suite.check_error is None:
                self._say(f"Checking {len(replies)} replies against the target in fp32")
                try:
                    from vllm_accel.bench.reference import score_replies

                    on_cuda = self._device.info.kind == "cuda"
                    score_replies(suite.model, "cuda" if on_cuda else "cpu", replies)
                except Exception as error:  # Later waves are worth having all the same.
                    suite.check_error = f"{type(error).__name__}: {error}"
                self._device.release()

    def _attempt(self, engine: TrafficEngine, act: Callable[[], None]) -> None:
        try:
            act()
        except Exception as error:  # Whatever one engine does, the others are measured.
            if self._stopping:  # We killed it, on Ctrl-C.
                return
            known = isinstance(error, EngineFailure)
            engine.fail(str(error) if known else f"{type(error).__name__}: {error}")
            self._say(f"{engine.side.label} FAILED. {engine.result.error}")

    def _say(self, text: str) -> None:
        sys.stderr.write(f"[{time.monotonic() - self._began:4.0f} s] {text}\n")


def _empty_result(suite: Suite) -> SuiteResult:
    traffic = suite.traffic
    return SuiteResult(
        name=suite.name,
        model=suite.widened_from or suite.model,
        method=suite.method,
        loads=traffic.loads,
        traffic=list(traffic.cases),
        sampling=dict(traffic.mix.sampling),
        prompt_tokens=traffic.prompt_tokens,
        acceptance=list(suite.acceptance),
        widened=suite.widened_from is not None,
        prompts=len(traffic.prompts),
        tokens=traffic.tokens,
        sides=[],
    )


def _working(engines: Sequence[TrafficEngine], case: Case | None = None) -> list[TrafficEngine]:
    """The engines that are alive, and that still have `case` to measure."""
    alive = [engine for engine in engines if engine.result.error is None]
    if case is None:
        return alive
    return [e for e in alive if case in e.side.cases and str(case) not in e.result.cell_errors]
