"""The routing, grouped and int8 operators, on cases small enough to read, and their rules."""

import pytest
import torch
import torch_npu

BF16, INT8 = torch.bfloat16, torch.int8


def npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype).npu()


def route(experts=((2, 0), (1, 2)), dtype=torch.int32, **settings):
    settings = {
        "expert_num": 3,
        "expert_tokens_num_flag": True,
        "expert_tokens_num_type": 1,
    } | settings
    return torch_npu.npu_moe_init_routing_v2(npu([[10], [20]]), npu(experts, dtype), **settings)


def grouped(ends=(1, 3), x=None, weight=None, **settings):
    return torch_npu.npu_grouped_matmul(
        [ones(3, 2) if x is None else x],
        [ones(len(ends), 2, 4) if weight is None else weight],
        group_list=npu(ends, torch.int64),
        **{"group_type": 0, "split_item": 2} | settings,
    )[0]


def grouped_int8(scale):
    x, weight = ones(3, 2, dtype=INT8), ones(2, 2, 4, dtype=INT8)
    scales = {"scale": [scale], "per_token_scale": [npu([1, 2, 4])]}
    return grouped(x=x, weight=weight, output_dtype=BF16, **scales)


def combine(places, probs=((1, 2), (3, 4))):
    rows = npu([[1], [10], [100], [torch.nan]])
    return torch_npu.npu_moe_token_unpermute(rows, npu(places, torch.int32), npu(probs))


def nz(tensor):
    torch.npu.config.allow_internal_format = True
    return torch_npu.npu_format_cast(tensor, 29)


def swiglu(weight, scales=None, **settings):
    x, counts = npu([[9, 10]], INT8), npu([1], torch.int64)
    scales = ones(1, weight.shape[2]) if scales is None else scales
    return torch_npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [weight], [scales], npu([2]), counts, **settings
    )


def norm_quant(dtype=BF16):
    x, gamma, scales, zeros = (npu(v, dtype) for v in ([[1, -1]], [2, 4], [0.5, 0.25], [3, 3]))
    return torch_npu.npu_add_rms_norm_quant(x, x, gamma, scales, zeros, ones(2, dtype=dtype))


def gate(scores=((0.1, 0.8, 0.5, 0.6),), k=2, **settings):
    return torch_npu.npu_moe_gating_top_k(npu(scores).logit(), k, norm_type=1, **settings)


def quant_matmul(inputs=2, outputs=2, dtype=BF16, **settings):
    x, weight = ones(2, inputs, dtype=INT8), ones(inputs, outputs, dtype=INT8)
    settings = {"pertoken_scale": npu([1, 2]), "output_dtype": dtype} | settings
    return torch_npu.npu_quant_matmul(x, weight, ones(outputs) / 4, **settings)


def test_gating_takes_the_softmax_over_all_experts():
    logits = npu([[1, 5, 2], [4, 1, 3]]).log()
    weights, experts, _ = torch_npu.npu_moe_gating_top_k(logits, 2)
    torch.testing.assert_close(weights.cpu(), torch.tensor([[5, 2], [4, 3]]) / 8)
    assert experts.tolist() == [[1, 2], [0, 2]]


def test_a_bias_and_groups_choose_the_experts_but_do_not_weigh_them():
    assert gate(group_count=2)[1].tolist() == [[1, 0]]
    assert gate(group_count=2, group_select_mode=1)[1].tolist() == [[3, 2]]
    weights, experts, _ = gate(bias=npu([1, 0, 0, 0]), routed_scaling_factor=9.0)
    assert experts.tolist() == [[0, 1]] and weights[0].tolist() == pytest.approx([1, 8])


def test_routing_sorts_by_expert_and_leaves_out_those_beyond_its_range():
    rows, places, counts, _ = (result.flatten().tolist() for result in route())
    assert (rows, places, counts) == ([10, 20, 10, 20], [2, 0, 1, 3], [1, 1, 2])
    rows, places, counts, _ = route(active_expert_range=[1, 2])
    assert (rows[0].item(), places.tolist(), counts.tolist()) == (20, [-1, -1, 0, -1], [1])
    assert rows[1:].isnan().all()


def test_each_group_has_its_own_weight_and_rows_beyond_them_hold_garbage():
    products = grouped((1, 1, 2), weight=npu([1, 2, 3]).view(3, 1, 1).repeat(1, 2, 4))[:, 0]
    assert products[:2].tolist() == [2, 6] and products[2].isnan()
    assert grouped((1, 2), group_list_type=1)[:, 0].tolist() == [2, 2, 2]
    assert grouped_int8(npu([[1] * 4, [3] * 4], BF16))[:, 0].tolist() == [2, 12, 24]


def test_rows_of_no_weight_and_places_beyond_the_rows_are_not_read():
    assert combine([0, 1, 2, 4]).flatten().tolist() == [21, 300]
    with torch.inference_mode():  # torch_npu then takes another way to the kernel
        assert combine([0, 3, 2, 1], [[1, 0], [3, 4]]).flatten().tolist() == [1, 340]


def test_rounding_to_int8_and_back():
    x = npu([[254, -3.5], [-1, 0.25]], BF16)
    codes, scales = torch_npu.npu_dynamic_quant(x)
    assert codes.tolist() == [[127, -2], [-127, 32]]
    assert scales.tolist() == pytest.approx([2, 1 / 127])
    codes = torch_npu.npu_quantize(x, npu([1, 0.25]), None, torch.qint8, axis=0)
    assert codes.tolist() == [[127, -4], [-4, 1]]
    assert quant_matmul(bias=npu([0, 8])).tolist() == [[0.5, 8.5], [1, 9]]


def test_static_int8_with_an_offset():
    x, scales, offsets = npu([[1, -2]], BF16), npu([4, 4], BF16), npu([3, 3], BF16)
    assert torch_npu.npu_quantize(x, scales, offsets, torch.qint8, -1, False).tolist() == [[7, -5]]
    product = quant_matmul(pertoken_scale=None, bias=npu([2, 6], torch.int32))
    assert product[0].tolist() == [1, 2]
    codes, _, total = norm_quant()
    assert (codes.tolist(), total.tolist()) == ([[9, -9]], [[2, -2]])


def test_only_the_matmuls_can_read_nz():
    weight = nz(npu([[1, 2], [3, 4]], INT8))
    assert torch_npu.get_npu_format(weight) == 29 and (weight + 0).tolist() != [[1, 2], [3, 4]]
    product = torch_npu.npu_quant_matmul(ones(1, 2, dtype=INT8), weight, ones(2), output_dtype=BF16)
    assert product.tolist() == [[4, 6]]


def test_swiglu_gates_with_the_first_half():
    codes, scales = swiglu(nz(npu([[[1, 1, 0, 0], [0, 0, 1, -4]]], INT8)))
    assert codes.tolist() == [[32, -127]] and scales.item() == pytest.approx(18 * 80 / 127)


def test_int4_reads_low_halves_first_and_takes_eight_from_each_activation():
    weight, one = npu([[[0xF2], [0]]], torch.int32), 0x3F80_0000
    scaling = {"scale": [npu([[[one] * 8]], torch.int64)], "per_token_scale": [npu([2])]}
    x, bias = npu([[11, 0]], INT8), [ones(1, 8)]
    product = grouped((1,), x, weight, bias=bias, output_dtype=BF16, **scaling)
    assert product[0, :3].tolist() == [14, -4, 2]


BROKEN = {
    "must be in the NZ format": lambda: swiglu(ones(1, 2, 4, dtype=INT8)),
    "must not be sliced": lambda: swiglu(nz(ones(1, 2, 8, dtype=INT8))[..., :4]),
    "at most 10240": lambda: swiglu(nz(ones(1, 2, 10_272, dtype=INT8))),
    "must not be a view of int8": lambda: swiglu(
        nz(ones(1, 2, 4, dtype=INT8)).view(torch.int32), ones(1, 8, dtype=torch.int64)
    ),
    "`scales1` must be torch.float32": lambda: norm_quant(torch.float16),
    "`k` must be positive": lambda: gate(k=3, group_count=2),
    "`bias` must be torch.float32, not": lambda: gate(bias=ones(4, dtype=BF16)),
    "must divide the experts": lambda: gate(group_count=3),
    "`renorm` must be 0": lambda: gate(renorm=1),
    "`expert_idx` must be torch.int32": lambda: route(dtype=torch.int64),
    "one of the 3 experts": lambda: route([[0, 1], [2, -1]]),
    "`active_expert_range` must": lambda: route(active_expert_range=[2, 4]),
    "`split_item` 2 or 3": lambda: grouped(split_item=0),
    "running sum": lambda: grouped((2, 1)),
    "within the rows": lambda: grouped((2, 4)),
    "at most 1024 groups": lambda: grouped([3] * 1025),
    "under 65536": lambda: grouped(weight=ones(2, 2, 65_536)),
    "`x` must be contiguous": lambda: grouped(x=ones(2, 3).t()),
    "`scale` must be torch.bfloat16": lambda: grouped_int8(ones(2, 4)),
    "`scale` must be .groups, N": lambda: grouped_int8(ones(2, 4, 1, dtype=BF16)),
    "must not be negative": lambda: combine([0, 1, 2, -1]),
    "`x` must be torch.float16": lambda: torch_npu.npu_dynamic_quant(ones(2, 2)),
    "as long as `axis`": lambda: torch_npu.npu_quantize(ones(2, 3), ones(2), None, torch.qint8),
    "at most 65535": lambda: quant_matmul(inputs=65_536),
    "16-bit `output_dtype`": lambda: quant_matmul(dtype=None),
    "`bias` must be torch.int32 or torch.float32": lambda: quant_matmul(
        dtype=torch.float16, bias=ones(2, dtype=torch.float16)
    ),
}


@pytest.mark.parametrize("rule", BROKEN)
def test_a_broken_rule_is_named_with_its_page(rule):
    with pytest.raises(RuntimeError, match=rf"{rule}.*See github.com/(Ascend|hicann)/"):
        BROKEN[rule]()
        torch.npu.synchronize()


def test_a_documented_argument_that_is_not_simulated_says_so():
    with pytest.raises(RuntimeError, match="`row_idx_type` is not simulated"):
        route(row_idx_type=1)
