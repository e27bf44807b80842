"""What the NPU backend assumes of torch_npu. Needs an Ascend host or `vllm-accel simulate`."""

import gc
import inspect

import pytest
import torch

torch_npu = pytest.importorskip("torch_npu")
npu = torch_npu.npu

ATTENTION_ARGUMENTS = {
    *("atten_mask", "actual_seq_lengths", "actual_seq_lengths_kv", "block_table", "block_size"),
    *("num_heads", "num_key_value_heads", "scale", "input_layout"),
    *("sparse_mode", "pre_tokens", "next_tokens"),
}


def arguments_of(operator):
    return {argument.name: argument for argument in operator._schema.arguments}


def test_attention_and_its_workspace_query_take_our_arguments():
    operators = torch.ops.npu
    out_form = arguments_of(operators.npu_fused_infer_attention_score.out)
    query = arguments_of(operators._npu_fused_infer_attention_score_get_max_workspace.default)
    assert out_form.keys() >= ATTENTION_ARGUMENTS | {"workspace", "out"}
    assert query.keys() >= ATTENTION_ARGUMENTS


def test_attention_still_takes_its_lengths_from_the_host():
    # Once it takes a tensor, graph parameters and host lengths can go.
    arguments = arguments_of(torch.ops.npu.npu_fused_infer_attention_score.out)
    assert str(arguments["actual_seq_lengths_kv"].type) == "Optional[List[int]]"


def test_the_kv_write_needs_its_layout_named():
    assert arguments_of(torch.ops.npu.npu_scatter_pa_kv_cache.default)["cache_mode"].kwarg_only


def test_graph_context_differs_from_cudas_after_its_third_argument():
    names = list(inspect.signature(npu.graph).parameters)
    assert names[1:4] == ["pool", "stream", "auto_dispatch_capture"]


def test_a_weak_reference_shares_memory_and_does_not_own_it():
    gc.collect()
    before = npu.memory_allocated()
    tensor = torch.zeros(4, 1024, device="npu")[1:, ::2]
    weak = torch_npu._C._weak_ref_tensor(tensor)
    assert (weak.data_ptr(), weak.stride()) == (tensor.data_ptr(), tensor.stride())
    del tensor
    assert npu.memory_allocated() == before


def test_the_default_stream_is_not_in_the_pool():
    # Updates on the stream that replays would wait behind the graph that waits for them.
    assert npu.default_stream() not in [npu.Stream() for _ in range(64)]


def test_a_site_keeps_its_lengths_until_it_is_updated():
    def attend(seq_len):
        torch_npu.npu_fused_infer_attention_score.out(
            query,
            keys,
            values,
            block_table=table,
            block_size=128,
            input_layout="BSND",
            actual_seq_lengths_kv=[seq_len],
            out=out,
        )

    query = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device="npu")
    keys = torch.zeros(1, 128, 64, dtype=torch.float16, device="npu")
    # Equal weights on the values 0, 2, 4, ..., whose mean is the length less one.
    values = (2 * torch.arange(128.0)).view(1, 128, 1).repeat(1, 1, 64).half().npu()
    table = torch.zeros(1, 1, dtype=torch.int32, device="npu")
    out = [torch.empty_like(query), torch.empty(1, device="npu")]
    graph, updated, side = npu.NPUGraph(), npu.ExternalEvent(), npu.Stream()
    with npu.graph(graph):
        stream = npu.current_stream()
        updated.wait(stream)
        updated.reset(stream)
        npu.graph_task_group_begin(stream)
        attend(4)
        site = npu.graph_task_group_end(stream)

    seen = []
    for seq_len in (None, 8, None):
        graph.replay()
        with npu.stream(side):
            if seq_len:
                npu.graph_task_update_begin(side, site)
                attend(seq_len)
                npu.graph_task_update_end(side)
            updated.record(side)
        seen.append(out[0].cpu().flatten()[0].item() + 1)
    assert seen == [4, 8, 8]
