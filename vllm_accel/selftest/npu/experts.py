"""Expert layers and W8A8 layers, built and loaded by vLLM from a checkpoint's tensors."""

from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.utils.torch_utils import set_default_torch_dtype

from vllm_accel.selftest.compare import DTYPES, capture, case, expect_rows_close, normal
from vllm_accel.selftest.registry import check

_EXPERTS, _CHOICES, _HIDDEN, _INNER = 8, 2, 256, 128
_STATIC_SCALE = 1 / 32
_SIXTEEN_BITS = "serve a checkpoint that is not quantised"


class Checkpoint:
    """Random matrices of unlike sizes. `activations` is None for 16 bits, or else W8A8's kind."""

    def __init__(
        self, shapes: dict[str, tuple[int, int]], dtype: torch.dtype, activations: str | None
    ) -> None:
        self.dtype, self.activations = dtype, activations
        self.tensors: dict[str, Tensor] = {}
        self._weights = {}
        for name, shape in shapes.items():
            codes = torch.randint(-127, 128, shape)
            scales = ((0.5 + torch.rand(shape[0], 1)) / 1024).bfloat16().float()
            self._weights[name] = codes * scales
            if activations is None:
                self.tensors[f"{name}.weight"] = self._weights[name].to(dtype)
                continue
            self.tensors |= {f"{name}.weight": codes.to(torch.int8), f"{name}.weight_scale": scales}
            if activations == "static":
                self.tensors[f"{name}.input_scale"] = torch.tensor([_STATIC_SCALE])

    def quant_config(self) -> Any:
        if self.activations is None:
            return None
        int8, dynamic = {"num_bits": 8, "type": "int"}, self.activations == "dynamic"
        inputs = {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic}
        group = {
            "targets": ["Linear"],
            "weights": {**int8, "strategy": "channel"},
            "input_activations": {**int8, **inputs},
        }
        settings = {"format": "int-quantized", "config_groups": {"group_0": group}}
        return get_quantization_config("compressed-tensors").from_config(settings)

    def apply(self, name: str, x: Tensor) -> Tensor:
        x = x.to(self.dtype).float()
        if self.activations is not None:
            dynamic = self.activations == "dynamic"
            scale = x.abs().amax(-1, True) / 127 if dynamic else _STATIC_SCALE
            x = (x / scale).round().clamp(-128, 127) * scale
        # Rounded as the layer's result is, or the next int8 codes would differ now and then.
        return functional.linear(x, self._weights[name]).to(self.dtype).float()


def _expert_layer(
    checkpoint: Checkpoint, device: torch.device
) -> Callable[[Tensor, Tensor], Tensor]:
    get_current_vllm_config().compilation_config.static_forward_context.clear()
    with device, set_default_torch_dtype(checkpoint.dtype):
        runner = FusedMoEFactory(
            _EXPERTS,
            _CHOICES,
            _HIDDEN,
            _INNER,
            quant_config=checkpoint.quant_config(),
            prefix="model.layers.0.mlp.experts",
        )
    list(runner.load_weights(checkpoint.tensors.items()))
    layer = runner.routed_experts
    layer.quant_method.process_weights_after_loading(layer)

    def forward(x: Tensor, logits: Tensor) -> Tensor:
        output = layer.forward_modular(x, *runner.router.select_experts(x, logits))
        assert isinstance(output, Tensor)
        return output

    return forward


def _expected(checkpoint: Checkpoint, x: Tensor, logits: Tensor) -> Tensor:
    weights, chosen = logits.float().softmax(1).topk(_CHOICES)
    total = torch.zeros(x.shape)
    for expert in range(_EXPERTS):
        gate, up = (checkpoint.apply(f"{expert}.{kind}_proj", x) for kind in ("gate", "up"))
        share = (weights * (chosen == expert)).sum(1, True) / weights.sum(1, True)
        total += share * checkpoint.apply(f"{expert}.down_proj", functional.silu(gate) * up)
    return total


def _batch(tokens: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Hidden states, and router logits with no ties."""
    logits = torch.rand(tokens, _EXPERTS).argsort(1) / 2
    return normal(tokens, _HIDDEN, dtype=dtype), logits.to(dtype)


def check_experts(
    device: torch.device,
    dtype: torch.dtype,
    activations: str | None,
    format_: type[Checkpoint] = Checkpoint,
) -> None:
    kinds = {"gate": (_INNER, _HIDDEN), "up": (_INNER, _HIDDEN), "down": (_HIDDEN, _INNER)}
    shapes = {f"{e}.{kind}_proj": kinds[kind] for e, kind in product(range(_EXPERTS), kinds)}
    checkpoint = format_(shapes, dtype, activations)
    layer = _expert_layer(checkpoint, device)
    for tokens in (1, 33):  # one token leaves experts idle
        x, logits = _batch(tokens, dtype)
        with case(f"{tokens} tokens"):
            actual = layer(x.to(device), logits.to(device))
            expect_rows_close(actual, _expected(checkpoint, x, logits), 0.03)

    with case("a graph with new routes, and pad tokens that hold NaN and infinity"):
        inputs = [tensor.to(device) for tensor in _batch(6, dtype)]
        graph, output = capture(lambda: layer(*inputs))
        x, logits = _batch(4, dtype)
        for held, new in zip(inputs, (x, logits), strict=True):
            held[:4], held[4], held[5] = new.to(device), torch.nan, torch.inf
        graph.replay()
        expect_rows_close(output[:4], _expected(checkpoint, x, logits), 0.03)


@check("mixture-of-experts models")
def sixteen_bits(device: torch.device) -> None:
    for dtype in DTYPES:
        with case(dtype):
            check_experts(device, dtype, None)


@check("mixture-of-experts models in compressed-tensors W8A8", _SIXTEEN_BITS)
def w8a8(device: torch.device) -> None:
    for dtype, activations in product(DTYPES, ("dynamic", "static")):
        with case(f"{dtype}, {activations} activation scales"):
            check_experts(device, dtype, activations)


@check("checkpoints in compressed-tensors W8A8", _SIXTEEN_BITS)
def w8a8_linear(device: torch.device) -> None:
    for dtype, activations in product(DTYPES, ("dynamic", "static")):
        checkpoint = Checkpoint({"proj": (_INNER, _HIDDEN)}, dtype, activations)
        with device, set_default_torch_dtype(dtype):
            layer = ReplicatedLinear(
                _HIDDEN, _INNER, quant_config=checkpoint.quant_config(), prefix="proj"
            )
        bias, x = normal(_INNER, dtype=dtype), normal(2, 3, _HIDDEN, dtype=dtype)
        for name, tensor in (checkpoint.tensors | {"proj.bias": bias}).items():
            getattr(layer, name.removeprefix("proj.")).data.copy_(tensor)
        layer.quant_method.process_weights_after_loading(layer)
        with case(f"{dtype}, {activations} activation scales"):
            expect_rows_close(layer(x.to(device))[0], checkpoint.apply("proj", x) + bias)
