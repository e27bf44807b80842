"""A worker extension for shapes with FP8 weights or experts. Stock's sides load it too."""

from torch import nn
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from vllm_accel.bench.random_weights import rescale_dummy_weights


class RescalingLoader(DummyModelLoader):
    def load_weights(self, model: nn.Module, model_config: ModelConfig) -> None:
        super().load_weights(model, model_config)
        is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
        rescale_dummy_weights(model, is_tied)


class OrdinaryActivations:
    def init_worker_extension(self) -> None:
        # The format keeps its name, which tells vLLM's models and our checks that no file is read.
        register_model_loader("dummy")(RescalingLoader)
