"""Watches the steps of every rank from inside its worker, as `host` does for a lone one.

Conditions and findings travel in files, since a server returns only its first engine's answers.
"""

import os
import pickle
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tests.device.kit.host import _Watcher
from tests.device.kit.probe import Probe
from tests.device.kit.records import Round, Run

EXTENSION = "tests.device.kit.rank_watch.RankWatch"


@dataclass
class Seen:
    """By one rank, in one run."""

    engine: int  # its data-parallel index
    rank: int  # within that engine
    pid: int
    device: int
    run: Run  # without replies
    rounds: dict[str, list[Round]]
    passes: Counter[tuple[str, str]]  # by role and mode, those of an idle rank's drafter included
    report: dict


def watch(call, folder, conditions, serve):
    """Returns the result of `serve()`, and what each rank saw. `call` reaches every worker."""
    (folder / "conditions.pickle").write_bytes(pickle.dumps(conditions))
    call("watch_begin", str(folder))
    result = serve()
    call("watch_end", str(folder))
    ranks = []
    for path in sorted(folder.glob("seen-*.pickle")):
        ranks.append(pickle.loads(path.read_bytes()))
        path.unlink()
    return result, ranks


def merge(run, ranks, index_of):
    """Adds to `run` what its ranks saw. `index_of` gives a request's place among the replies."""
    run.notes["ranks"] = ranks
    for seen in ranks:
        if seen.rank == 0:
            first = seen
            run.steps += seen.run.steps
            run.fallbacks += seen.run.fallbacks
            run.host_waits += seen.run.host_waits
            run.notes |= seen.run.notes
            for request_id, rounds in seen.rounds.items():
                run.replies[index_of(request_id)].rounds = rounds
        # Each tensor-parallel rank drafts and verifies for itself, and only the first is heard.
        assert seen.run.steps == first.run.steps, f"rank {seen.rank} ran other graphs"
        assert seen.rounds == first.rounds, f"rank {seen.rank} drafted or accepted otherwise"
    return run


class RankWatch(Probe):
    def watch_block_size(self):
        return self.cache_config.block_size

    def watch_begin(self, folder):
        self._watched = _Rank(self, pickle.loads(Path(folder, "conditions.pickle").read_bytes()))

    def watch_end(self, folder):
        seen = self._watched.finish()
        Path(folder, f"seen-{seen.engine}-{seen.rank}.pickle").write_bytes(pickle.dumps(seen))


class _Rank:
    """What conditions take for a host."""

    def __init__(self, worker, conditions):
        self._worker, self.runner, self.report = worker, worker.model_runner, worker.accel_report
        self._run, self._before, self._stack = Run([]), self.report(), ExitStack()
        self.notes, self.before_step, self.after_step = self._run.notes, [], []
        self._watcher = _Watcher(self, self._run)
        for condition in conditions:
            self._stack.enter_context(condition(self))
        self._stack.enter_context(self._watcher.watching())

    def finish(self):
        from vllm.distributed import get_tp_group

        self._stack.close()
        assert get_tp_group().device == self._worker.device
        worker, run, before, after = self._worker, self._run, self._before, self.report()
        run.fallbacks = Counter(after["fallbacks"]) - Counter(before["fallbacks"])
        run.host_waits = after["host_waits"] - before["host_waits"]
        return Seen(
            worker.parallel_config.data_parallel_index,
            worker.rank,
            os.getpid(),
            worker.device.index,
            run,
            dict(self._watcher.rounds()),
            _passes(after) - _passes(before),
            after,
        )


def _passes(report):
    steps = report["steps"]
    return Counter({(role, mode): n for role in steps for mode, n in steps[role].items()})
