"""Expert and W8A8 layers, loaded by vLLM from a checkpoint's tensors, against plain arithmetic."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import linear, silu
from vllm import EngineArgs
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe import layer as factory
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

from tests.device.kit import w8a8
from tests.device.kit.models import Models
from tests.device.kit.targets import Recipe
from tests.device.kit.w8a8 import Scheme
from tests.npu.configs import make_config, qwen3_moe
from vllm_accel.backends.npu.weight_limits import MAX_SIDE
from vllm_accel.errors import AccelError

EXPERTS, CHOICES, HIDDEN, INNER = 5, 2, 64, 96
PREFIX = "model.layers.0.mlp"
SCHEMES = [Scheme(weights, static) for weights in ("channel", "tensor") for static in (False, True)]
both_types = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    config = make_config(folder, **qwen3_moe())
    with pytest.MonkeyPatch.context() as patch, set_current_vllm_config(config):
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        init_worker_distributed_environment(config, 0, f"file://{folder}/store", 0, "gloo")
        yield config
        destroy_model_parallel()
        destroy_distributed_environment()


class Checkpoint:
    """Random matrices of unlike sizes, each with its own scales, and what they should compute."""

    def __init__(self, shapes, schemes, dtype):
        torch.manual_seed(0)
        self.dtype, self.schemes = dtype, schemes
        self.weights = {
            f"{name}.weight": (torch.randn(shape) * (0.5 + torch.rand(())) / 8).to(dtype).float()
            for name, shape in shapes.items()
        }
        self.tensors = w8a8.quantise(self.weights, schemes)
        for name in self.tensors:
            if name.endswith("input_scale"):  # gate and up see one input, so they share a scale
                self.tensors[name] = torch.tensor([1 / 64 + name.count("down") / 128])
                self.tensors[name] *= 1 + sum(int(c) for c in name if c.isdigit())

    def quant_config(self):
        settings = w8a8.settings(self.schemes)
        return get_quantization_config("compressed-tensors").from_config(settings)

    def apply(self, name, x):
        x = x.to(self.dtype).float()
        if f"{name}.weight_scale" in self.tensors:
            scale = self.tensors.get(f"{name}.input_scale", x.abs().amax(-1, True) / 127)
            x = (x / scale).round().clamp(-128, 127) * scale
        # Rounded as the layer's result is, or the next int8 codes would differ now and then.
        return linear(x, self.weights[f"{name}.weight"]).to(self.dtype).float()


def assert_close(actual, expected, limit=0.025):
    """Within the rounding of 16 bits. One wrong scale, expert or row is off by far more."""
    error = (actual.cpu().float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < limit


def expert_checkpoint(schemes, dtype=torch.bfloat16):
    kinds = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}
    shapes = {
        f"{PREFIX}.experts.{expert}.{kind}_proj": shape
        for expert in range(EXPERTS)
        for kind, shape in kinds.items()
    }
    return Checkpoint(shapes, schemes, dtype)


def expected_of_experts(checkpoint, x, logits):
    weights, chosen = logits.float().softmax(1).topk(CHOICES)
    weights /= weights.sum(1, True)
    total = torch.zeros(x.shape)
    for expert in range(EXPERTS):
        name = f"{PREFIX}.experts.{expert}"
        gate, up = (checkpoint.apply(f"{name}.{kind}_proj", x) for kind in ("gate", "up"))
        share = (weights * (chosen == expert)).sum(1, True)
        total += share * checkpoint.apply(f"{name}.down_proj", silu(gate) * up)
    return total


@pytest.fixture
def load_experts(config, monkeypatch):
    whole = factory.make_parallel_config

    def load(checkpoint, settings=(), **rank):
        monkeypatch.setattr(
            factory, "make_parallel_config", lambda **k: replace(whole(**k), **rank)
        )
        monkeypatch.setattr(config.model_config, "dtype", checkpoint.dtype)
        config.compilation_config.static_forward_context.clear()
        with torch.device("npu"), set_default_torch_dtype(checkpoint.dtype):
            runner = FusedMoEFactory(
                EXPERTS,
                CHOICES,
                HIDDEN,
                INNER,
                quant_config=checkpoint.quant_config() if checkpoint.schemes else None,
                prefix=f"{PREFIX}.experts",
                **dict(settings),
            )
        tensors = checkpoint.tensors.items()
        list(runner.load_weights((name.partition("experts.")[2], t) for name, t in tensors))
        layer = runner.routed_experts
        layer.quant_method.process_weights_after_loading(layer)
        return lambda x, logits: layer.forward_modular(x, *runner.router.select_experts(x, logits))

    return load


def batch(tokens, dtype=torch.bfloat16):
    """Hidden states, and router logits with no ties."""
    return torch.randn(tokens, HIDDEN).to(dtype), (torch.rand(tokens, EXPERTS).argsort(1) / 2).to(
        dtype
    )


@both_types
@pytest.mark.parametrize("scheme", [None, *SCHEMES], ids=str)
def test_experts(load_experts, scheme, dtype):
    checkpoint = expert_checkpoint({".*_proj": scheme} if scheme else {}, dtype)
    layer = load_experts(checkpoint)
    for tokens in (1, 9):  # one token leaves experts idle
        x, logits = batch(tokens, dtype)
        assert_close(layer(x.npu(), logits.npu()), expected_of_experts(checkpoint, x, logits))


UNSUPPORTED = {
    "the activation gelu": {"activation": "gelu"},
    "a clamped or shifted SwiGLU": {"swiglu_limit": 7.0},
    "a bias": {"has_bias": True},
    "routing weights on its inputs": {"apply_router_weight_on_input": True},
    "sqrtsoftplus scores": {"scoring_func": "sqrtsoftplus"},
    "a router of its own": {"custom_routing_function": print},
}


@pytest.mark.parametrize("need", UNSUPPORTED)
def test_experts_that_would_be_computed_wrongly_are_refused(load_experts, need):
    with pytest.raises(AccelError, match=rf"{PREFIX}.experts needs {need}\)"):
        load_experts(expert_checkpoint({}), UNSUPPORTED[need])


def test_ignored_experts_keep_their_16_bits(load_experts):
    checkpoint = expert_checkpoint({".*experts.*": None, ".*_proj": Scheme()})
    x, logits = batch(4)
    actual = load_experts(checkpoint)(x.npu(), logits.npu())
    assert_close(actual, expected_of_experts(checkpoint, x, logits))


def test_an_expert_that_is_partly_ignored_is_refused(load_experts):
    with pytest.raises(AccelError, match="quantised in different ways"):
        load_experts(expert_checkpoint({".*down_proj": None, ".*_proj": Scheme()}))


@pytest.mark.parametrize("scheme", [None, SCHEMES[0], SCHEMES[3]], ids=str)
@pytest.mark.parametrize(("kind", "size"), [("tp", 2), ("ep", 2), ("ep", 4)])
def test_the_shares_of_all_ranks_add_up(load_experts, kind, size, scheme):
    """Five experts do not divide evenly, and a lone token misses some ranks altogether."""
    checkpoint = expert_checkpoint({".*_proj": scheme} if scheme else {})
    shared = {f"{kind}_size": size, "use_ep": kind == "ep"}
    ranks = [load_experts(checkpoint, **shared, **{f"{kind}_rank": rank}) for rank in range(size)]
    for x, logits in (batch(1), batch(9)):
        total = sum(layer(x.npu(), logits.npu()) for layer in ranks)
        assert_close(total, expected_of_experts(checkpoint, x, logits))


@pytest.mark.parametrize("scheme", [None, SCHEMES[0], SCHEMES[3]], ids=str)
def test_a_graph_follows_new_routes_and_ignores_what_pad_tokens_hold(load_experts, scheme):
    checkpoint = expert_checkpoint({".*_proj": scheme} if scheme else {})
    layer, graph = load_experts(checkpoint), torch.npu.NPUGraph()
    inputs = [tensor.npu() for tensor in batch(6)]
    with torch.npu.graph(graph):
        output = layer(*inputs)
    x, logits = batch(4)
    for held, new in zip(inputs, (x, logits), strict=True):
        held[:4], held[4], held[5] = new.npu(), torch.nan, torch.inf
    graph.replay()
    assert_close(output[:4], expected_of_experts(checkpoint, x, logits))


def check_linear(scheme, dtype, widths):
    names = [f"{PREFIX}.gate_proj", f"{PREFIX}.up_proj"]
    shapes = {name: (width, HIDDEN) for name, width in zip(names, widths, strict=True)}
    checkpoint = Checkpoint(shapes, {".*_proj": scheme}, dtype)
    with torch.device("npu"), set_default_torch_dtype(dtype):
        layer = MergedColumnParallelLinear(
            HIDDEN, widths, quant_config=checkpoint.quant_config(), prefix=f"{PREFIX}.gate_up_proj"
        )
    for name, tensor in checkpoint.tensors.items():
        owner, _, kind = name.rpartition(".")
        parameter = getattr(layer, kind)
        parameter.weight_loader(parameter, tensor, names.index(owner))
    bias, x = torch.randn(sum(widths)).to(dtype), torch.randn(2, 3, HIDDEN).to(dtype)
    layer.bias.data.copy_(bias)
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.weight.dtype == torch.int8
    expected = torch.cat([checkpoint.apply(name, x) for name in names], -1) + bias
    assert_close(layer(x.npu())[0], expected)


@both_types
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_linear(config, scheme, dtype):
    check_linear(scheme, dtype, [96, 32])


def test_a_linear_layer_with_more_outputs_than_one_call_takes(config):
    check_linear(Scheme(), torch.bfloat16, [MAX_SIDE + 1, 4096])


def test_a_quantised_head(config):
    checkpoint = Checkpoint({"lm_head": (100, HIDDEN)}, {"lm_head": Scheme()}, torch.bfloat16)
    with torch.device("npu"), set_default_torch_dtype(torch.bfloat16):
        head = ParallelLMHead(100, HIDDEN, quant_config=checkpoint.quant_config(), prefix="lm_head")
    for name, tensor in checkpoint.tensors.items():
        head.weight_loader(getattr(head, name.removeprefix("lm_head.")), tensor)
    head.quant_method.process_weights_after_loading(head)
    x, _ = batch(3)
    assert head.weight.dtype == torch.int8
    assert_close(LogitsProcessor(100)(head, x.npu()), checkpoint.apply("lm_head", x))


@torch.no_grad()
def test_a_graph_of_int8_layers_sees_reloaded_weights(config, tmp_path):
    """vLLM reloads in the checkpoint's shapes, and copies the result to where the graph reads."""
    models = Models(Recipe("qwen3_moe", w8a8=True))
    models.save(tmp_path)
    served = EngineArgs(str(tmp_path / "target")).create_engine_config()
    with set_current_vllm_config(served), set_forward_context(None, served):
        model, graph = get_model(vllm_config=served), torch.npu.NPUGraph()
        layer, x = model.model.layers[0], torch.randn(4, 128).bfloat16().npu()
        with torch.npu.graph(graph):
            outputs = layer.mlp(x), layer.self_attn.o_proj(x.repeat(1, 2))[0]
        graph.replay()
        before = [output.cpu().float() for output in outputs]

        tensors = load_file(tmp_path / "target" / "model.safetensors")
        for name in tensors:
            if name.endswith(("down_proj.weight_scale", "o_proj.weight_scale")):
                tensors[name] = 2 * tensors[name]
        initialize_layerwise_reload(model)
        model.load_weights(tensors.items())
        finalize_layerwise_reload(model, served.model_config)
    graph.replay()
    for output, earlier in zip(outputs, before, strict=True):
        assert_close(output, 2 * earlier)
