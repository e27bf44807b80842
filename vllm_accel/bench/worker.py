"""Worker extensions for experts, FP8 shapes and shared weights. Stock's sides load them too."""

from typing import Any

from torch import nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.fused_moe.routed_experts_capturer import (
    bind_routed_experts_capturer,
)
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm_accel.bench.expert_counts import ExpertCounts
from vllm_accel.bench.random_weights import rescale_dummy_weights, sharing_large_weights
from vllm_accel.compat import worker as worker_compat


class RescalingLoader(DummyModelLoader):
    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
        rescale_dummy_weights(model, is_tied)


class SharingLoader(RescalingLoader):
    def create_model(
        self, vllm_config: VllmConfig, model_config: ModelConfig, prefix: str = ""
    ) -> nn.Module:
        with sharing_large_weights():
            return super().create_model(vllm_config, model_config, prefix)


class BenchExtension:
    model_runner: Any
    _expert_counts: Any

    def init_worker_extension(self) -> None:
        # The format keeps its name, which tells vLLM's models and our checks that no file is read.
        register_model_loader("dummy")(RescalingLoader)

    def bench_count_experts(self) -> None:
        """The engine is slow from here on, so call it after the last timed turn."""
        self._expert_counts = ExpertCounts()
        bind_routed_experts_capturer(self.model_runner.model, self._expert_counts)
        worker_compat.watch_eagerly(self.model_runner, self._expert_counts.begin_step)

    def bench_take_experts(self) -> dict[str, float] | None:
        means: dict[str, float] | None = self._expert_counts.take()
        return means


class SharingExtension(BenchExtension):
    def init_worker_extension(self) -> None:
        register_model_loader("dummy")(SharingLoader)
