"""Gives the attention calls inside an ACL graph their lengths, before each replay.

An ACL graph freezes host arguments, and Ascend's attention takes its lengths from the host.
So each call is captured as a *site*: a wait for an event, then a task group that can be
rewritten. A replay rewrites each site on a side stream and then records its event.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Protocol

import torch
from torch_npu import npu

from vllm_accel.backends.base import GraphParameters, Lengths, LengthSource


class UpdatableCall(Protocol):
    """One operator call over a uniform batch, in which only the sequence lengths change."""

    @property
    def batch_shape(self) -> tuple[int, int]:
        """The number of requests, and of tokens in each."""

    @property
    def workspace_key(self) -> Hashable:
        """Equal for calls that need the same workspace."""

    def new_workspace(self) -> torch.Tensor:
        """Scratch memory that is enough for any lengths."""

    def run(self, seq_lens: list[int], workspace: torch.Tensor | None = None) -> None:
        """Enqueue the operator on the current stream."""

    def release_activations(self) -> None:
        """Keep only the addresses of what a graph's pool may own."""


class AclGraphResources:
    """What all graphs of a device share. They replay one at a time, so one of each will do."""

    def __init__(self) -> None:
        # Only sites keep a workspace alive, so it goes when the profiling pass drops its graphs.
        self._workspace: Callable[[], torch.Tensor | None] = lambda: None

    @cached_property
    def update_stream(self) -> npu.Stream:
        return npu.Stream()

    def workspace_for(self, call: UpdatableCall) -> torch.Tensor:
        """The largest workspace so far. Captures go from large to small, so it seldom grows."""
        shared, needed = self._workspace(), call.new_workspace()
        if shared is not None and shared.nbytes >= needed.nbytes:
            return shared
        self._workspace = weakref.ref(needed)
        return needed


class _Site(NamedTuple):
    step: int
    call: UpdatableCall
    workspace: torch.Tensor
    task_group: Any
    updated: npu.ExternalEvent


class Recorder:
    """Collects the sites of the graph that is being captured."""

    def __init__(self, resources: AclGraphResources) -> None:
        self.sites: list[_Site] = []
        self._resources = resources
        self._workspaces: dict[Hashable, torch.Tensor] = {}

    def capture(self, call: UpdatableCall, step: int, seq_lens: list[int]) -> None:
        """Capture `call` so that each replay gives it the lengths of draft step `step`."""
        call.release_activations()
        if call.workspace_key not in self._workspaces:
            self._workspaces[call.workspace_key] = self._resources.workspace_for(call)
        workspace = self._workspaces[call.workspace_key]

        stream = npu.current_stream()
        updated = npu.ExternalEvent()
        updated.wait(stream)
        updated.reset(stream)
        npu.graph_task_group_begin(stream)
        call.run(seq_lens, workspace)
        self.sites.append(_Site(step, call, workspace, npu.graph_task_group_end(stream), updated))


_recorder: ContextVar[Recorder | None] = ContextVar("acl_recorder", default=None)


def run_or_capture(call: UpdatableCall, step: int, seq_lens: list[int]) -> None:
    """Run `call` now, or make it a site of the full graph that is being captured."""
    if (recorder := _recorder.get()) is not None:
        recorder.capture(call, step, seq_lens)
    elif npu.is_current_stream_capturing():
        raise RuntimeError(
            "Attention is being captured outside GraphParameters.recording, so every replay "
            "would use the lengths of the capture."
        )
    else:
        call.run(seq_lens)


class AclGraphParameters(GraphParameters):
    def __init__(self, resources: AclGraphResources) -> None:
        self._resources = resources
        self._sites: dict[Hashable, list[_Site]] = {}

    @contextmanager
    def recording(self, key: Hashable) -> Iterator[None]:
        recorder = Recorder(self._resources)
        token = _recorder.set(recorder)
        try:
            yield
        finally:
            _recorder.reset(token)
        self._sites[key] = recorder.sites

    def replay(self, key: Hashable, launch: Callable[[], None], lengths: LengthSource) -> None:
        sites = self._sites[key]
        if not sites:
            launch()
            return
        stream = self._resources.update_stream
        # A host that is ahead would otherwise rewrite sites that the last replay has yet to run.
        stream.wait_stream(npu.current_stream())
        # The graph goes first, so that the device works while the host writes the updates.
        launch()
        done = 0
        try:
            # Sites are in the order of the graph. So the device already has work when a later
            # step's lengths make the host wait.
            for step, step_sites in groupby(sites, key=lambda site: site.step):
                exact = lengths(step)
                seq_lens = None
                with npu.stream(stream):
                    for site in step_sites:
                        seq_lens = seq_lens or _padded_seq_lens(exact, *site.call.batch_shape)
                        npu.graph_task_update_begin(stream, site.task_group)
                        site.call.run(seq_lens, site.workspace)
                        npu.graph_task_update_end(stream)
                        site.updated.record(stream)
                        done += 1
        finally:
            # After an error the graph must still end, or the process hangs on its way out.
            for site in sites[done:]:
                site.updated.record(stream)


def _padded_seq_lens(exact: Lengths, num_reqs: int, query_len: int) -> list[int]:
    """Pad requests attend to their own tokens' worth of the null block."""
    num_pads = num_reqs - len(exact.seq_lens)
    if num_pads < 0 or (exact.query_lens != query_len).any():
        raise RuntimeError(
            f"A graph for {num_reqs} requests of {query_len} tokens cannot run a batch with "
            f"query lengths {exact.query_lens.tolist()}."
        )
    seq_lens: list[int] = exact.seq_lens.tolist()
    return seq_lens + [query_len] * num_pads
