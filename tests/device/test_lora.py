"""Three adapters over two slots, beside requests with none, under an EAGLE head.

Each adapter's reference is the target with that adapter merged into its weights.
"""

import json
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from tests.device.kit import conditions, host
from tests.device.kit.engine import Engine, Setup
from tests.device.kit.models import Models
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended

ATTENTION, MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
# By id: the rank, and the layers that it changes.
ADAPTERS = {1: (8, ATTENTION + MLP), 2: (4, ("q_proj", "v_proj", "down_proj")), 3: (2, MLP)}
ALPHA = 16
SIZES = {
    "decode_cudagraph_capture_request_sizes": [1, 2, 4],
    "prefill_cudagraph_capture_token_sizes": [32, 128],
}
SETUP = Setup(
    Recipe("llama", "eagle"),
    k=2,
    arguments={"enable_lora": True, "max_loras": 2, "max_cpu_loras": 3, "max_lora_rank": 8}
    | {"max_num_seqs": 4, "compilation_config": SIZES},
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
                    outputs, inputs = module.weight.shape
                    a = (torch.randn(rank, inputs) / rank**0.5).bfloat16()
                    b = (torch.randn(outputs, rank) * module.weight.std() * rank / 48).bfloat16()
                    module.weight += ALPHA / rank * b.float() @ a.float()
                    tensors[f"base_model.model.{name}.lora_A.weight"] = a
                    tensors[f"base_model.model.{name}.lora_B.weight"] = b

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
    def _add(self, name, ask):
        from vllm.lora.request import LoRARequest

        path = f"{self.engine.model_config.model}/adapter{ask.adapter}"
        request = LoRARequest(path, ask.adapter, path) if ask.adapter else None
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
    from tests.device.kit.checks import text_faults

    (reply,) = engine.check(asks(2, max_tokens=16)).replies
    reply.ask = replace(reply.ask, adapter=0)
    assert any(text_faults(reply, engine.models.forward(reply)[0]))


def test_a_third_adapter_takes_a_slot_while_others_decode(engine):
    first = [*asks(1, max_tokens=24), *asks(2, max_tokens=4), *asks(0, max_tokens=36)]
    engine.check([*first, *asks(3, start=2, max_tokens=10)], conditions.lagging_device)


def test_requests_without_an_adapter_get_the_base_model(engine):
    engine.check(asks(0, 0))
