"""The checkpoints and random weights that `bench` makes."""

from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from vllm_accel.bench import random_weights, suites
from vllm_accel.bench.expert_counts import ExpertCounts
from vllm_accel.bench.random_weights import rescale_dummy_weights
from vllm_accel.bench.widen import write_widened


@pytest.fixture
def small(tiny, monkeypatch):
    """Three query heads for each KV head and a tied LM head, as SmolLM2 has."""
    for name, size in {"_WIDE_HIDDEN": 192, "_WIDE_MLP": 256, "_WIDE_LAYERS": 3}.items():
        monkeypatch.setattr(suites, name, size)
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16}
    config = AutoConfig.from_pretrained(
        tiny, num_hidden_layers=2, tie_word_embeddings=True, initializer_range=0.2, **sizes
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.save_pretrained(tiny)
    return model


def test_a_widened_model_computes_the_small_one(small, tiny, tmp_path):
    write_widened(str(tiny), suites.widened_config(str(tiny)), tmp_path / "wide", "cpu")
    wide = AutoModelForCausalLM.from_pretrained(tmp_path / "wide", use_kernels=False)
    assert wide.num_parameters() > 4 * small.num_parameters()
    ids = torch.arange(40)[None]
    torch.testing.assert_close(wide(ids).logits, small(ids).logits, atol=1e-3, rtol=1e-3)


def test_a_widened_drafter_reads_both_of_its_inputs(small, tiny, tmp_path):
    fc = torch.randn(96, 192)
    save_file({"fc.weight": fc}, tiny / "model.safetensors")
    config = suites.widened_config(str(tiny), is_drafter=True)
    write_widened(str(tiny), config, tmp_path / "wide", "cpu")
    (wide,) = load_file(tmp_path / "wide" / "model.safetensors").values()
    inputs = torch.randn(2, 96)
    expected = nn.functional.pad(fc @ inputs.flatten(), (0, 96))
    found = wide @ nn.functional.pad(inputs, (0, 96)).flatten()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def layer(**tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    return module


def test_rescaled_fp8_products_have_their_gains_and_layers_route_differently():
    torch.manual_seed(0)

    def codes(*size):
        return (100 * torch.randn(size)).clamp(-448, 448).to(torch.float8_e4m3fn)

    def dummy(*size):
        return torch.empty(size).uniform_(-1e-3, 1e-3)

    def block():
        experts = layer(
            w13_weight=codes(4, 256, 512),
            w13_weight_scale_inv=dummy(4, 2, 4),
            w2_weight=codes(4, 512, 128),
            w2_weight_scale_inv=dummy(4, 4, 1),
        )
        return nn.ModuleDict({"gate": layer(weight=dummy(4, 512)), "experts": experts})

    # Quantised as it loads, a weight is already transposed.
    o_proj = layer(weight=codes(512, 2048).t(), weight_scale=dummy(1))
    o_proj.input_size = 2048
    embedding = layer(weight=dummy(64, 512))
    model = nn.ModuleDict({"embed_tokens": embedding, "o_proj": o_proj, "a": block(), "b": block()})

    rescale_dummy_weights(model, is_tied=True)
    assert embedding.weight.abs().max() <= 1e-3
    rescale_dummy_weights(model, is_tied=False)
    assert embedding.weight.std().item() == pytest.approx(1, rel=0.05)
    experts = model.a.experts
    for matrix, scale, gain in (
        (experts.w13_weight[1], experts.w13_weight_scale_inv, 1),
        (experts.w2_weight[1], experts.w2_weight_scale_inv, 0.05),
        (o_proj.weight.t(), o_proj.weight_scale, 0.05),
    ):
        outputs = matrix.float() @ torch.randn(matrix.shape[1], 16)
        assert scale.unique().tolist() == pytest.approx([gain / outputs.std().item()], rel=0.1)
    assert model.a.gate.weight.std() > 0.03
    assert not torch.equal(model.a.gate.weight, model.b.gate.weight)


def test_experts_are_counted_in_the_fullest_rounds_without_prompts_or_padding():
    counts = ExpertCounts()
    for requests, has_prefill, layers in (
        (3, True, [[[0, 1], [2, 3], [4, 5]]]),
        (2, False, [[[0, 1], [1, 2], [-1, -1]], [[0, 1], [1, 0], [-1, -1]]]),
        (1, False, [[[6, 7]]]),
    ):
        counts.begin_step(SimpleNamespace(num_reqs=requests, has_prefill=has_prefill))
        for index, chosen in enumerate(layers):
            counts.capture(index, torch.tensor(chosen))
    assert counts.take() == {"experts": 2.5, "tokens": 2}
    assert counts.take() is None


def test_layers_take_turns_with_four_copies_of_each_large_weight(monkeypatch):
    monkeypatch.setattr(random_weights, "SHARED_FROM_BYTES", 1024)
    with random_weights.sharing_large_weights():
        layers = [nn.Linear(16, 16) for _ in range(10)]
        table = nn.Embedding(16, 16)
    later = nn.Linear(16, 16)

    places = [each.weight.data_ptr() for each in layers]
    assert len(set(places)) == 4 and places[4:] == places[:-4]
    assert len({each.bias.data_ptr() for each in layers}) == 10
    assert not {table.weight.data_ptr(), later.weight.data_ptr()} & set(places)
