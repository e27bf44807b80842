"""Conditions for a run or a start. Each is entered in the engine's process, with its host."""

from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle, pairwise
from unittest.mock import patch

import torch

from vllm_accel.simulator import control

TORCH_NPU_STREAMS = 40  # its pool of 32, and a few of its own


def managers_only(host):
    """Steady steps go through the three managers, as those that the fast path refuses do."""
    host.runner.release_batch()
    return patch.object(host.runner, "round", None)


@contextmanager
def eager_drafter(host):
    speculator = host.runner.speculator
    with ExitStack() as stack:
        stack.enter_context(managers_only(host))
        for manager in (speculator.prefill_cudagraph_manager, speculator.decode_cudagraph_manager):
            stack.enter_context(patch.object(manager, "_graphs_captured", False))
        yield


@contextmanager
def lagging_device(host):
    """Keep the device as far behind the host as the engine lets it fall."""
    if control.is_active():
        with control.configured(lazy=True):
            yield
            torch.accelerator.synchronize()
        return
    square = torch.zeros(8192, 8192, dtype=torch.bfloat16, device=host.runner.device)
    host.before_step.append(lambda _step: [square @ square for _ in range(10)].clear())
    yield


def two_pass_prompts(host):
    """Treat a tiny model's prompts as a large one's."""
    return patch("vllm_accel.worker.v2.spec_decode.prompt_steps.MIN_WORK", 1)


def chunks_of(tokens, host):
    return patch.object(host.scheduler, "max_num_scheduled_tokens", tokens)


class _DepthScript:
    def __init__(self, depths):
        self._depths = cycle(depths)

    def __getitem__(self, _num_requests):
        return next(self._depths)


def scripted_depths(depths, host):
    """Under `method: auto`, take each step's depth from `depths`, and not from the clock."""
    return patch.object(host.scheduler, "dynamic_sd_lookup", _DepthScript(depths))


def depth_policy(host):
    """Give the choice back to `method: auto`."""
    return patch.object(host.scheduler, "dynamic_sd_lookup", host.scheduler.auto)


@contextmanager
def free_blocks(count, host):
    """Take all but `count` blocks out of the KV cache."""
    pool = host.scheduler.kv_cache_manager.block_pool
    held = pool.get_new_blocks(pool.get_num_free_blocks() - count)
    yield
    pool.free_blocks(held)


@contextmanager
def guarded_cache(host):
    """Poison what pad rows could read, and note each KV slot that changes without being scheduled.

    For a model with one cache group. Block 0 is vLLM's null block, which anyone may write.
    """
    runner, manager = host.runner, host.scheduler.kv_cache_manager
    tables, size = runner.block_tables, host.scheduler.block_size
    layers = runner.compilation_config.static_forward_context
    (group,) = runner.kv_cache_config.kv_cache_groups
    (victim,) = manager.block_pool.get_new_blocks(1)
    strays, state = host.notes.setdefault("stray_writes", []), {}
    silent = set(group.layer_names)
    lookahead = max(runner.num_speculative_steps, runner.vllm_config.num_lookahead_tokens)

    def read_caches():
        # Compared as bits, since free memory may hold NaNs. [blocks, heads, block size, content]
        return {name: layers[name].kv_cache.cpu().view(torch.int16) for name in group.layer_names}

    @torch.inference_mode()
    def poison(_step):
        for slot in runner.req_states.free_indices:
            tables.block_tables[0].gpu[slot] = victim.block_id
        tables.slot_mappings.fill_(victim.block_id * size)
        state["caches"] = read_caches()
        state["computed"] = runner.req_states.num_computed_tokens.gpu.tolist()

    def compare(step):
        begun = {new.req_id: new.num_computed_tokens for new in step.scheduled_new_reqs}
        allowed = set()
        for request_id, tokens in step.num_scheduled_tokens.items():
            (blocks,) = manager.get_block_ids(request_id)
            slot = runner.req_states.req_id_to_index[request_id]
            first = begun.get(request_id, state["computed"][slot])
            end = min(first + tokens + lookahead, len(blocks) * size)
            allowed |= {(blocks[i // size], i % size) for i in range(first, end)}
        for name, cache in read_caches().items():
            changed = (cache != state["caches"][name]).any(3).any(1).nonzero().tolist()
            if changed:  # a step may write just what an earlier run left in its blocks
                silent.discard(name)
            if outside := [(b, i) for b, i in changed if b and (b, i) not in allowed]:
                strays.append(f"{name}, {step.num_scheduled_tokens}: (block, offset) {outside}")

    host.before_step.append(poison)
    host.after_step.append(compare)
    yield
    manager.block_pool.free_blocks([victim])
    assert not silent, f"{silent} wrote nothing, so this guard is not looking at their caches"


@contextmanager
def counted_steps(host):
    """Note what the simulator counts in each step. The output's copy is awaited outside it."""
    counts, readings = host.notes.setdefault("counts", []), []
    host.before_step.append(lambda _step: readings.append(control.counters()))
    host.after_step.append(lambda _step: counts.append(control.counters() - readings.pop()))
    yield


@contextmanager
def few_streams(max_graphs, host):
    """At start-up, on the simulator: a device with streams for `max_graphs` graphs and no more."""
    if not control.is_active():
        yield
        return
    from vllm_accel.backends.npu.backend import NpuBackend

    control.configure(stream_quota=max_graphs + TORCH_NPU_STREAMS)
    capabilities = replace(NpuBackend.capabilities, max_graphs=max_graphs)
    with patch.object(NpuBackend, "capabilities", capabilities):
        yield
    host.notes["live_graphs"] = control.counters().live_graphs


def small_logits_chunks(host):
    """At start-up: verify four requests at a time, as a wide batch over a real vocabulary is."""
    return patch("vllm_accel.round.verify.LOGITS_BUDGET_BYTES", 1)


@contextmanager
def graph_memory_noted(host):
    """At start-up: note the bytes of live tensors that each full graph of each role adds."""
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    warm_up, readings = CudaGraphManager._warmup_for_capture, defaultdict(dict)

    def note_and_warm_up(manager, forward):
        # By the number of full graphs so far, so piecewise ones leave no reading.
        live = readings[manager.role, id(manager)]
        live[len(manager.graphs)] = torch.accelerator.memory_allocated()
        warm_up(manager, forward)

    with patch.object(CudaGraphManager, "_warmup_for_capture", note_and_warm_up):
        yield
    host.notes["kept_bytes"] = {
        role: [after - before for before, after in pairwise(live.values())]
        for (role, _), live in readings.items()
    }


@contextmanager
def graph_memory_profiled(host):
    """At start-up: make sure of the pass that captures throw-away graphs, and note its coverage.

    A given cache size skips all profiling. Only the graphs' part is put back, since the rest
    fails when a neighbour on the GPU frees memory.
    """
    from vllm_accel.worker.v2.model_runner import AccelModelRunner
    from vllm_accel.worker.v2.worker import AccelWorker

    determine, capture = AccelWorker.determine_available_memory, AccelModelRunner.capture_model

    def determine_and_profile(worker):
        available = determine(worker)
        if worker.cache_config.kv_cache_memory_bytes:
            worker.model_runner.profile_cudagraph_memory()
        return available

    def capture_and_note(runner, *, profile_only=False):
        if profile_only:
            host.notes["profiled_graphs"] = runner.report()["graphs"]
        return capture(runner, profile_only=profile_only)

    with (
        patch.object(AccelWorker, "determine_available_memory", determine_and_profile),
        patch.object(AccelModelRunner, "capture_model", capture_and_note),
    ):
        yield
