"""The lean drafter's matmul, layers, heads and kernels, with no engine."""

from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from vllm_accel.backends.low_precision import round_weight

WIDTH, VOCAB_SIZE = 256, 1000


@pytest.fixture(scope="module")
def where(device):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.platforms import current_platform

    current_platform.register_triton_kernel_overrides()
    backend = current_platform.device_backend()
    backend.set_up_process()
    where = torch.device("cuda", 0) if device.kind == "cuda" else backend.open_device(0)
    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        yield where


@pytest.fixture
def matmul(where):
    from vllm_accel.backends.base import current_backend

    torch.manual_seed(0)
    return current_backend().low_precision_matmul()


@pytest.fixture
def heads(where, monkeypatch):
    """The module, with blocks so small that a tiny vocabulary has several."""
    from vllm_accel.drafters.lean import greedy_head
    from vllm_accel.drafters.lean import lm_head as head

    monkeypatch.setattr(greedy_head, "BLOCK", 128)
    monkeypatch.setattr(greedy_head, "_ROWS_AT_ONCE", 192)
    return head


def normal(where, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(where, dtype)


def error(result, expected):
    expected = expected.cpu().float()
    return ((result.cpu().float() - expected).norm() / expected.norm()).item()


def on_rank(rank=0, ranks=1):
    """vLLM builds layers as this rank of a tensor-parallel group would."""
    from vllm.distributed import parallel_state

    return patch.object(
        parallel_state, "_TP", SimpleNamespace(rank_in_group=rank, world_size=ranks)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("outputs", "inputs"), [(208, 576), (576, 1536), (80, 5888)])
def test_the_matmul_is_that_of_the_rounded_weight(device, where, matmul, outputs, inputs, dtype):
    weight = normal(where, outputs, inputs, dtype=dtype)
    plain, sensitive = matmul(weight), matmul(weight, sensitive=True)
    group = inputs if device.kind == "npu" else 128
    padded = nn.functional.pad(weight.cpu(), (0, -inputs % group))
    codes, scales = round_weight(padded, plain.bits, group)
    rounded = (codes * scales.float().repeat_interleave(group, 1))[:, :inputs]
    for rows in (1, 7, 16, 17, 33, 130):
        x = normal(where, rows, 2 * inputs, dtype=dtype)[:, :inputs]
        assert error(plain(x), x.cpu().float() @ rounded.T) < 0.006, rows
        assert error(sensitive(x), x.cpu().float() @ weight.cpu().float().T) < 0.02, rows
        assert torch.equal(plain(x), plain(x))


def test_a_head_may_have_more_rows_than_one_npu_call_takes(where, matmul):
    weight, x = normal(where, 640, 128).repeat(104, 1), normal(where, 2, 128)
    assert error(matmul(weight)(x), (x @ weight[:640].T).repeat(1, 104)) < 0.15


def test_only_wide_passes_take_the_original(where, matmul):
    weight = normal(where, 128, WIDTH)
    copy = matmul(weight)
    for rows, sign in ((4, 1), (500, -1)):
        x = normal(where, rows, WIDTH)
        assert error(copy(x, -weight), sign * x @ weight.T) < 0.15


@pytest.mark.only_on("cuda")
def test_the_original_serves_from_the_width_at_which_it_was_faster(where, matmul, monkeypatch):
    from vllm_accel.backends import timing

    weight, verdicts, measure = normal(where, 2048, 2048), [(1, 2), (2, 1)], timing.time_from_graphs
    monkeypatch.setattr(
        timing, "time_from_graphs", lambda *both: measure(*both) and verdicts.pop(0)
    )
    copy = matmul(weight)
    assert copy.choose_row_limit(weight) == copy.choose_row_limit(weight) == 8
    for rows, sign in ((8, 1), (9, -1)):
        x = normal(where, rows, 2048)
        assert error(copy(x, -weight), sign * x @ weight.T) < 0.15


@pytest.mark.only_on("cuda")
def test_one_compiled_trace_serves_narrow_and_wide_passes(where, matmul):
    weight = normal(where, 128, WIDTH)
    copy = matmul(weight)
    compiled = torch.compile(lambda x: copy(x, weight), dynamic=True, fullgraph=True)
    for rows in (500, 4):
        x = normal(where, rows, WIDTH)
        assert torch.equal(compiled(x), copy(x, weight))


def linear(where, dtype=torch.bfloat16, bias=False):
    from vllm.model_executor.layers.linear import ReplicatedLinear

    with on_rank():
        layer = ReplicatedLinear(WIDTH, 128, bias, params_dtype=dtype, return_bias=False)
    for weight in layer.parameters():
        weight.data = normal(where, *weight.shape, dtype=dtype) * (16 if weight.dim() == 1 else 1)
    return layer


def test_which_layers_are_quantised_and_that_they_follow_their_weights(where, matmul):
    from vllm_accel.drafters.lean.layers import quantise_layers, refresh_layers

    target = nn.ModuleDict({"module": linear(where), "weight": linear(where)})
    drafter = nn.ModuleDict(
        {name: linear(where, bias=True) for name in ("up", "fc", "gate", "tied")}
    )
    drafter.update({"shared": target["module"], "wide": linear(where, torch.float32)})
    drafter["tied"].weight = target["weight"].weight
    assert quantise_layers(drafter, target, matmul) == {
        "up": None,
        "fc": None,
        "gate": "a router",
        "tied": "shared with the target",
        "shared": "shared with the target",
        "wide": "torch.float32 is not a 16-bit type",
    }
    x = normal(where, 2, 3, WIDTH)
    assert torch.equal(target["module"](x), nn.functional.linear(x, target["module"].weight))
    for name, limit in (("up", 0.15), ("fc", 0.02)):
        layer = drafter[name]
        layer.weight.neg_()
        expected = nn.functional.linear(x, layer.weight, layer.bias)
        assert error(layer(x), expected) > 1
        refresh_layers(drafter)
        assert error(layer(x), expected) < limit


def test_a_quantised_drafter_is_left_alone(where, matmul):
    from vllm_accel.drafters.lean.layers import quantise_layers

    drafter = nn.ModuleDict({"spared": linear(where), "quantised": linear(where)})
    drafter["quantised"].quant_method = object()
    assert all(quantise_layers(drafter, nn.Module(), matmul).values())


class Drafter(nn.Module):
    """One rank's share of the head `weight`, whose rows stand for `tokens`."""

    def __init__(self, weight, tokens=None, rank=0, ranks=1):
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        super().__init__()
        with on_rank(rank, ranks):
            head = self.lm_head = ParallelLMHead(len(weight), WIDTH, params_dtype=weight.dtype)
        head.weight_loader(head.weight, weight.cpu())
        head.weight.data = head.weight.data.to(weight.device)
        self.weight, self.tokens = weight, tokens
        if tokens is not None:
            self.draft_id_to_target_id = (tokens - torch.arange(len(tokens))).to(weight.device)

    def compute_logits(self, hidden):
        logits = hidden.cpu().float() @ self.weight.cpu().float().T
        if self.tokens is None:
            return logits
        return torch.full((len(hidden), VOCAB_SIZE), -torch.inf).index_copy(1, self.tokens, logits)


def some_tokens(count):
    return None if count == VOCAB_SIZE else torch.randperm(VOCAB_SIZE)[:count].sort().values


@pytest.mark.parametrize("rows", [VOCAB_SIZE, 300])
def test_a_head_is_left_alone_if_its_logits_are_more_than_a_matmul(where, matmul, heads, rows):
    drafter = Drafter(normal(where, rows, WIDTH) / 16, some_tokens(rows))
    plain = drafter.compute_logits
    assert heads.unsupported_reason(drafter, WIDTH, VOCAB_SIZE, matmul) is None
    for compute_logits in (
        lambda x: plain(nn.functional.rms_norm(x.cpu(), [WIDTH])),
        lambda x: plain(x) + torch.randn(VOCAB_SIZE) / 10,
        lambda x: plain(x) * 0.9,
        lambda x: (plain(x) / 50).tanh() * 50,
        lambda x: plain(x).index_fill(1, torch.arange(50), -torch.inf),
        lambda x: plain(x)[:, :-8],
    ):
        drafter.compute_logits = compute_logits
        assert "its logits" in heads.unsupported_reason(drafter, WIDTH, VOCAB_SIZE, matmul)


def together(heads, calls):
    """The first rank's result, where each call is one rank's and makes at most one collective."""
    parts = []

    def gather(local):
        parts.append(local)
        return torch.cat((parts[::-1] * len(calls))[: len(calls)], 1)

    with patch.object(heads, "tensor_model_parallel_all_gather", gather):
        return [call() for call in calls[::-1]][-1]


@pytest.mark.parametrize(("rows", "ranks"), [(VOCAB_SIZE, 1), (VOCAB_SIZE, 2), (300, 1), (300, 2)])
def test_the_sampling_head_gives_every_logit(where, matmul, heads, rows, ranks):
    weight, tokens, hidden = normal(where, rows, WIDTH), some_tokens(rows), normal(where, 3, WIDTH)
    drafters = [Drafter(weight, tokens, rank, ranks) for rank in range(ranks)]
    ours = [heads.SamplingHead(heads.Shard(d, VOCAB_SIZE), matmul) for d in drafters]
    for sign in (1, -1):
        logits = together(heads, [lambda h=h: h.logits(hidden) for h in ours]).cpu()
        expected = drafters[0].compute_logits(sign * hidden)
        known = expected.isfinite()
        assert torch.equal(logits == -torch.inf, ~known)
        assert error(logits[known], expected[known]) < 0.15
        for drafter, head in zip(drafters, ours, strict=True):
            drafter.lm_head.weight.neg_()
            head.refresh()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("rows", [VOCAB_SIZE, 800, 300])
def test_the_greedy_head_finds_any_token_before_and_after_a_reload(
    where, matmul, heads, rows, ranks
):
    from vllm_accel.drafters.lean.greedy_head import GreedyHead
    from vllm_accel.drafters.lean.kernels import argmax_candidates

    weight, tokens = normal(where, rows, WIDTH), some_tokens(rows)
    token_of = list(range(rows)) if tokens is None else tokens.tolist()
    drafters = [Drafter(weight, tokens, rank, ranks) for rank in range(ranks)]
    ours = [GreedyHead(heads.Shard(drafter, VOCAB_SIZE), matmul) for drafter in drafters]
    wanted = [*range(0, rows, 97), rows - 1]
    for sign in (1, -1):
        hidden = sign * torch.stack([*(weight[row] for row in wanted), weight[0] * torch.nan])
        candidates = together(heads, [partial(head.block_bests, hidden) for head in ours])
        *drafts, from_nan = argmax_candidates(candidates).tolist()
        assert drafts == [token_of[row] for row in wanted] and from_nan in token_of
        for drafter, head in zip(drafters, ours, strict=True):
            drafter.lm_head.weight.neg_()
            head._rows.zero_()  # as after a sleep that discarded the weights
            head.refresh()


def test_exact_scores_decide_between_blocks(where, matmul, heads):
    """Neighbours that differ by less than rounding does."""
    from vllm_accel.drafters.lean.greedy_head import GreedyHead

    weight = normal(where, 256, WIDTH)
    weight[1::2] = weight[::2] + normal(where, 128, WIDTH) / 50
    drafter, hidden = Drafter(weight), weight[:48:2].contiguous()
    drafts = GreedyHead(heads.Shard(drafter, VOCAB_SIZE), matmul).best_tokens(hidden)
    assert torch.equal(drafts.cpu(), drafter.compute_logits(hidden).argmax(1))


def test_a_rank_takes_the_lowest_row_limit_that_any_rank_timed(where, matmul, heads):
    from vllm_accel.drafters.lean.greedy_head import GreedyHead

    weight = normal(where, VOCAB_SIZE, WIDTH)
    shards = [heads.Shard(Drafter(weight, None, rank, 2), VOCAB_SIZE) for rank in range(2)]
    ours = [GreedyHead(shard, matmul) for shard in shards]
    with patch.object(matmul, "choose_row_limit", side_effect=[8, 32]):  # the last rank's first
        together(heads, [head.choose_row_limit for head in ours])
    assert ours[0].max_drafts == 8


def test_advance_writes_what_vllms_kernels_write(where):
    from vllm.v1.worker.gpu.block_table import BlockTables
    from vllm.v1.worker.gpu.input_batch import InputBuffers
    from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import update_draft_inputs

    from vllm_accel.drafters.lean.advance import advance

    def tensor(values, dtype=torch.int64):
        return torch.tensor(values, dtype=dtype, device=where)

    def speculator():
        buffers, tables = InputBuffers(4, 8, where), BlockTables([8, 16], 4, 8, [8, 4], where)
        tables.block_tables[1].gpu.copy_(torch.arange(16).view(4, 4) * 3)
        # Within a page, at its edge, at the model's limit, and a pad row.
        buffers.positions[:4], buffers.seq_lens[:4] = (
            tensor([3, 15, 63, 40]),
            tensor([4, 16, 64, 0]),
        )
        return SimpleNamespace(
            input_buffers=buffers,
            block_tables=tables,
            idx_mapping=tensor([2, 0, 3, -1]),
            draft_tokens=tensor([[0] * 3] * 4),
            hidden_states=torch.zeros(8, 4200, dtype=torch.bfloat16, device=where),
            max_model_len_gpu=tensor(64, torch.int32),
        )

    def written(s):
        buffers, slots = s.input_buffers, s.block_tables.slot_mappings[1, :4]
        inputs = buffers.input_ids, buffers.positions, buffers.seq_lens, s.hidden_states
        return [part.tolist() for part in (s.draft_tokens, slots, *inputs)]

    ours, theirs, output = speculator(), speculator(), normal(where, 4, 4200)
    candidates = tensor([[1, 5, 2, 200_001 + row, -1, 7] for row in range(4)], torch.float32)
    advance(ours, 1, 1, candidates, output)
    buffers, tokens = theirs.input_buffers, 200_001 + tensor(range(4))
    update_draft_inputs(
        tokens, tensor(1), output, theirs.draft_tokens, theirs.hidden_states, buffers,
        tensor([0] * 4), 4, theirs.max_model_len_gpu, 3,
    )  # fmt: skip
    theirs.block_tables.compute_slot_mappings(
        theirs.idx_mapping, tensor(range(5), torch.int32), buffers.positions, 4
    )
    assert written(ours) == written(theirs)
