"""Three adapters over two slots, beside requests with none, under an EAGLE head.

Each adapter's reference is the target with that adapter merged into its weights.
"""

import json
import random
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from tests.device.kit import checks, conditions, host
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.models import Models
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe
from vllm_accel.compat import calls as calls_compat

pytestmark = pytest.mark.extended

ATTENTION, MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
# By id: the rank, and the layers that it changes.
ADAPTERS = {
    1: (8, ATTENTION + MLP),
    2: (4, ("q_proj", "v_proj", "down_proj", "embed_tokens")),
    3: (2, (*MLP, "embed_tokens")),
}
ALPHA = 16
SIZES = {
    "decode_cudagraph_capture_request_sizes": [1, 2, 4],
    "prefill_cudagraph_capture_token_sizes": [32, 128],
}
SETUP = Setup(
    Recipe("llama", "eagle"),
    k=2,
    arguments={
        "enable_lora": True,
        "enable_lora_embedding_modules": True,
        "max_loras": 2,
        "max_cpu_loras": 3,
        "max_lora_rank": 8,
        "max_num_seqs": 4,
        "compilation_config": SIZES,
        "profiler_config": {"profiler": "torch", "torch_profiler_dir": "never written"},
    },
)


@dataclass(frozen=True)
class LoraAsk(Ask):
    adapter: int = 0


class LoraModels(Models):
    def __init__(self, *args):
        super().__init__(*args)
        self.merged, self._tensors = {0: self.target}, {}
        for adapter, (rank, layers) in ADAPTERS.items():
            torch.manual_seed(adapter)
            merged = self.merged[adapter] = deepcopy(self.target)
            tensors = self._tensors[adapter] = {}
            for name, module in merged.named_modules():
                if name.endswith(layers):
                    embeds = isinstance(module, torch.nn.Embedding)
                    weight = module.weight.T if embeds else module.weight
                    outputs, inputs = weight.shape
                    a = (torch.randn(rank, inputs) / rank**0.5).bfloat16()
                    b = (torch.randn(outputs, rank) * weight.std() * rank / 48).bfloat16()
                    weight += ALPHA / rank * b.float() @ a.float()
                    part = "lora_embedding_{}" if embeds else "lora_{}.weight"
                    tensors[f"base_model.model.{name}.{part.format('A')}"] = a
                    tensors[f"base_model.model.{name}.{part.format('B')}"] = b

    def forward(self, reply):
        with patch.object(self, "target", self.merged[reply.ask.adapter]):
            return super().forward(reply)

    def save(self, folder):
        """As PEFT writes an adapter."""
        super().save(folder)
        for adapter, (rank, layers) in ADAPTERS.items():
            (path := folder / f"target/adapter{adapter}").mkdir()
            settings = {"r": rank, "lora_alpha": ALPHA, "target_modules": layers}
            (path / "adapter_config.json").write_text(json.dumps(settings))
            save_file(self._tensors[adapter], path / "adapter_model.safetensors")


class LoraHost(host.Host):
    def lora_request(self, adapter):
        from vllm.lora.request import LoRARequest

        path = f"{self.engine.model_config.model}/adapter{adapter}"
        return LoRARequest(path, adapter, path)

    def _add(self, name, ask):
        request = self.lora_request(ask.adapter) if ask.adapter else None
        add = partial(self.engine.add_request, lora_request=request)
        with patch.object(self.engine, "add_request", add):
            return super()._add(name, ask)


class ENGINE(Engine):
    host_class, models_class = LoraHost, LoraModels


def asks(*adapters, **settings):
    return [LoraAsk(prompt(9), adapter=adapter, **settings) for adapter in adapters]


def test_adapters_share_steady_steps_on_the_fast_path(engine):
    run = engine.check(asks(1, 0, 2, max_tokens=16))
    assert any(s.steady and s.requests == 3 and s.paths == {"round": "full"} for s in run.steps)
    assert len({tuple(reply.tokens) for reply in run.replies}) == 3, "the adapters change nothing"
    assert not [reason for reason in run.fallbacks if "LoRA" in reason]


def test_the_reference_tells_the_adapters_apart(engine):
    (reply,) = engine.check(asks(2, max_tokens=16)).replies
    reply.ask = replace(reply.ask, adapter=0)
    assert any(checks.text_faults(reply, engine.models.forward(reply)[0]))


def test_a_third_adapter_takes_a_slot_while_others_decode(engine):
    first = [*asks(1, max_tokens=24), *asks(2, max_tokens=4), *asks(0, max_tokens=36)]
    engine.check([*first, *asks(3, start=2, max_tokens=10)], conditions.lagging_device)


def test_requests_without_an_adapter_get_the_base_model(engine):
    engine.check(asks(0, 0))


def test_each_request_reads_its_own_embedding_adapter(engine):
    engine.check(asks(3, 2, 0))


def worker_calls(host):
    """By name, what a user can do to an engine in the middle of its replies."""
    engine = host.engine

    def load_spare_adapter():
        engine.add_lora(host.lora_request(3))

    def pin_and_remove():
        load_spare_adapter()
        engine.pin_lora(3)
        engine.remove_lora(3)

    def evict_through_a_callable():
        """It touches nothing of the worker that it is given."""
        adapters = host.runner.lora_manager
        engine.collective_rpc(lambda _worker: adapters.add_adapter(host.lora_request(3)))

    switches = iter([engine.start_profile, engine.stop_profile])

    def switch_profiling():
        next(switches)()

    def pause():
        engine.sleep(level=0, mode="keep")
        engine.wake_up(["scheduling"])

    return {
        "load an adapter": load_spare_adapter,
        "remove an adapter in use": partial(engine.remove_lora, 1),
        "pin an adapter": pin_and_remove,
        "list the adapters": engine.list_loras,
        "a callable": evict_through_a_callable,
        "reset the prefix cache": partial(engine.reset_prefix_cache, reset_running_requests=True),
        "reset the encoder cache": engine.reset_encoder_cache,
        "reset the multimodal cache": engine.reset_mm_cache,
        "reload the weights": partial(engine.collective_rpc, "reload_weights"),
        "pause": pause,
        "probe the health": partial(engine.collective_rpc, "probe_forward"),
        "switch profiling": switch_profiling,
        "switch profiling again": switch_profiling,
    }


def idle_profiler(host):
    """A real one needs the NPU's driver, or the whole GPU."""
    from vllm.profiler.wrapper import WorkerProfiler

    class IdleProfiler(WorkerProfiler):
        def _start(self):
            pass

        def _stop(self):
            pass

    worker = host.core.model_executor.driver_worker.worker
    return patch.object(worker, "profiler", IdleProfiler(worker.profiler_config))


@contextmanager
def calls_between_steps(seed, host):
    """Make each call once, in an order drawn from `seed`. The batch repeats between two."""
    calls, rng = worker_calls(host), random.Random(seed)
    names = rng.sample(sorted(calls), len(calls))
    turns = iter([turn for name in names for turn in (None, None, name)])
    step, host.notes["calls left"] = host.engine.step, names

    def call_and_step():
        if name := next(turns, None):
            calls[name]()
            names.remove(name)
        return step()

    with idle_profiler(host), patch.object(host.engine, "step", call_and_step):
        yield


def test_no_call_on_the_worker_changes_a_running_reply(engine):
    requests, calls = asks(1, 2, max_tokens=110), partial(calls_between_steps, 0)
    fast = engine.check(requests, calls)
    plain = engine.check(requests, calls, conditions.managers_only, steady=[checks.MANAGERS])
    assert not fast.notes["calls left"] and not plain.notes["calls left"]
    checks.check_same_rounds(fast, plain)


def batch_kept_after(method, _host):
    return patch.object(calls_compat, "STEP_CALLS", calls_compat.STEP_CALLS | {method})


def test_a_batch_that_outlives_the_load_of_an_adapter_is_noticed(engine):
    during = partial(calls_between_steps, 0), partial(batch_kept_after, "add_lora")
    with pytest.raises(AssertionError, match="wrong text"):
        engine.check(asks(1, 2, max_tokens=110), *during)


@contextmanager
def releases_counted(host):
    with patch.object(host.runner, "release_batch", wraps=host.runner.release_batch) as release:
        yield
    host.notes["releases"] = release.call_count


def test_no_call_of_a_steady_step_drops_the_batch(engine):
    run = engine.check(asks(1, max_tokens=36), releases_counted)
    assert run.notes["releases"] <= 4 < len(run.steps) / 2
