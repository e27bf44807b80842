"""ModelSlim's layers on several ranks, and checkpoints that are wrong."""

import json

import pytest
import torch
from vllm import EngineArgs
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import MergedColumnParallelLinear
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.device.kit import modelslim
from tests.device.kit.modelslim import DYNAMIC, INT4, MIXED, STATIC, Plan
from tests.npu import configs, test_experts
from tests.npu.test_experts import HIDDEN, PREFIX, assert_close, batch, expected_of_experts
from vllm_accel.backends.npu import int8_experts
from vllm_accel.backends.npu.modelslim.config import ModelSlimConfig
from vllm_accel.backends.npu.modelslim.model import NormBiasMethod, choose_norms
from vllm_accel.config.modelslim import FILE_NAME, Description, select_method
from vllm_accel.errors import AccelError

config, load_experts = test_experts.config, test_experts.load_experts
GATE, UP = f"{PREFIX}.gate_proj", f"{PREFIX}.up_proj"


class Checkpoint:
    schemes, dtype = True, torch.bfloat16

    def __init__(self, weights, types):
        plan = Plan(types)
        # Rows of unlike sizes, so that each has its own scale.
        weights = {n: w * (2 * torch.rand(len(w), 1) - 1).exp2() for n, w in weights.items()}
        self.weights = {
            name: torch.mul(*modelslim.to_codes(weight, plan.type_of(name)))
            for name, weight in weights.items()
        }
        self.tensors, self.description = modelslim.quantise(self.weights, plan)

    def quant_config(self):
        return ModelSlimConfig(Description.parse(self.description))

    def apply(self, name, x):
        return x.float() @ self.weights[f"{name}.weight"].T


@pytest.mark.parametrize("kind", [STATIC, DYNAMIC, MIXED, INT4])
@pytest.mark.parametrize(("split", "fused"), [("tp", True), ("ep", True), ("tp", False)])
def test_the_experts_of_all_ranks_add_up(load_experts, monkeypatch, kind, split, fused):
    if not fused:
        monkeypatch.setattr(int8_experts, "MAX_FUSED_OUTPUTS", 0)
    checkpoint = Checkpoint(test_experts.expert_checkpoint({}).weights, {"_proj": kind})
    shared = {f"{split}_size": 2, "use_ep": split == "ep"}
    ranks = [load_experts(checkpoint, **shared, **{f"{split}_rank": rank}) for rank in range(2)]
    x, logits = batch(9)
    total = sum(layer(x.npu(), logits.npu()) for layer in ranks)
    assert_close(total, expected_of_experts(checkpoint, x, logits), 0.04)  # with int8's rounding


def fused_checkpoint(types):
    torch.manual_seed(0)
    return Checkpoint({f"{name}.weight": torch.randn(32, HIDDEN) / 8 for name in (GATE, UP)}, types)


def load_fused(checkpoint):
    with torch.device("npu"), set_default_torch_dtype(torch.bfloat16):
        layer = MergedColumnParallelLinear(
            HIDDEN,
            [32, 32],
            bias=False,
            quant_config=checkpoint.quant_config(),
            prefix=f"{PREFIX}.gate_up_proj",
        )
    for name, tensor in checkpoint.tensors.items():
        owner, _, kind = name.rpartition(".")
        parameter = getattr(layer, kind)
        parameter.weight_loader(parameter, tensor, (GATE, UP).index(owner))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


@pytest.mark.parametrize("kind", [STATIC, DYNAMIC, MIXED, INT4])
def test_a_fused_linear_layer(config, kind):
    checkpoint, (x, _) = fused_checkpoint({"_proj": kind}), batch(3)
    expected = torch.cat([checkpoint.apply(name, x) for name in (GATE, UP)], 1)
    assert_close(load_fused(checkpoint)(x.npu())[0], expected)


@pytest.mark.parametrize(
    ("types", "changed", "message"),
    [
        ({"gate": STATIC, "up": DYNAMIC}, None, "mixes W8A8 and W8A8_DYNAMIC"),
        ({"_proj": DYNAMIC}, "weight_offset", "asymmetric weights"),
        ({"_proj": STATIC}, "input_scale", "gives each another input_scale"),
    ],
)
def test_a_layer_that_would_be_computed_wrongly_is_refused(config, types, changed, message):
    checkpoint = fused_checkpoint(types)
    if changed:
        checkpoint.tensors[f"{UP}.{changed}"] += 1
    with pytest.raises(AccelError, match=message):
        load_fused(checkpoint)


def test_a_norm_inside_attention_may_only_have_a_bias_of_zero(config):
    norm, method = RMSNorm(8), NormBiasMethod("self_attn.q_norm")
    method.create_weights(norm)
    method.process_weights_after_loading(norm)
    norm.bias[3] = 1
    with pytest.raises(AccelError, match=r"a bias in self_attn\.q_norm"):
        method.process_weights_after_loading(norm)


def test_a_smoothed_norm_is_used_only_before_quantised_layers():
    before, after = "layers.0.input_layernorm", "layers.0.post_attention_layernorm"
    entries = {"layers.0.self_attn.q_proj.weight": STATIC, "layers.0.mlp.gate_proj.weight": "FLOAT"}
    for norm in (before, after):
        entries |= {f"{norm}.weight": "FLOAT", f"{norm}.module.weight": STATIC}
    description = Description.parse(entries)
    chosen = dict(choose_norms(((name, name) for name in entries), description.smoothed_norms))
    assert chosen[f"{before}.weight"] == f"{before}.module.weight"
    assert chosen[f"{after}.weight"] == f"{after}.weight"
    assert len(chosen) == 4 and not description.unsupported

    del entries["layers.0.mlp.gate_proj.weight"]  # as before experts, whose router is 16-bit
    assert Description.parse(entries).unsupported == (f"a smoothed copy of {after}",)
    assert not Description.parse(entries | {f"{after}.bias": "FLOAT"}).unsupported


GOOD = json.dumps({"a.weight": DYNAMIC})
OLDER = "quant_model_description_{}.json".format


def select(folder, files, flag=None):
    for name, text in files.items():
        (folder / name).write_text(text)
    select_method(args := EngineArgs(str(folder), quantization=flag))
    return args.quantization


@pytest.mark.parametrize(
    ("files", "method"),
    [
        ({}, None),
        ({FILE_NAME: "\ufeff" + GOOD}, "ascend"),
        ({OLDER("w8a8"): GOOD}, "ascend"),
        ({FILE_NAME: GOOD, OLDER("w8a8"): "not read"}, "ascend"),
    ],
)
def test_the_description_chooses_the_method(tmp_path, files, method):
    assert select(tmp_path, files) == method


@pytest.mark.parametrize(
    ("files", "flag", "message"),
    [
        ({}, "ascend", f"has no {FILE_NAME}"),
        ({FILE_NAME: GOOD}, "fp8", "--quantization fp8 cannot apply"),
        ({FILE_NAME: GOOD[:-3]}, None, "cannot be read"),
        ({FILE_NAME: "[]"}, None, "gives no weight a type"),
        ({FILE_NAME: GOOD[:-1] + ', "optional": {"quarot": 1}}'}, None, "quarot in .* no JSON"),
        ({OLDER("w8a8"): GOOD, OLDER("w8a16"): GOOD}, None, "a folder of its own"),
    ],
)
def test_a_wrong_description_is_named(tmp_path, files, flag, message):
    with pytest.raises(AccelError, match=message):
        select(tmp_path, files, flag)


def test_a_device_that_lacks_the_format_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "QUANTIZATION_METHODS", ["fp8"])
    with pytest.raises(AccelError, match="Serve it with --device npu"):
        select(tmp_path, {FILE_NAME: GOOD})


def test_a_folder_that_does_not_exist_is_left_to_vllm(tmp_path):
    assert select(tmp_path / "missing", {}) is None


def test_a_quantised_model_is_not_reloaded(tmp_path, backend):
    with pytest.raises(AccelError, match="cannot reload a quantised model"):
        backend.check_reload(configs.make_config(tmp_path, **configs.modelslim()))
