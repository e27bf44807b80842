"""The exchanges between ranks, through vLLM's tensor-parallel group."""

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.distributed.parallel_state import graph_capture

from vllm_accel.selftest.compare import case, expect, expect_close, expect_equal, normal
from vllm_accel.selftest.registry import check

_ONE_DEVICE = "serve one replica on each device"


def _inputs(rows: int) -> Tensor:
    """[ranks, rows * ranks, 256]. All ranks have the same seed, so each knows every rank's part."""
    ranks = get_tp_group().world_size
    return normal(ranks, rows * ranks, 256)


def _exchange(part: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    group = get_tp_group()
    return group.all_reduce(part.clone()), group.all_gather(part, -1), group.reduce_scatter(part, 0)


def _expect_exchanged(results: tuple[Tensor, Tensor, Tensor], parts: Tensor) -> None:
    total, rounding = parts.float().sum(0), 0.03 * len(parts)
    with case("all-reduce"):
        expect_close(results[0], total, atol=rounding)
    with case("all-gather"):
        expect_equal(results[1], torch.cat(list(parts), -1))
    with case("reduce-scatter"):
        share = total.chunk(len(parts))[get_tp_group().rank_in_group]
        expect_close(results[2], share, atol=rounding)


@check("tensor, expert and data parallelism", _ONE_DEVICE, all_ranks=True)
def eager(device: torch.device) -> str:
    parts, free = _inputs(3), torch.accelerator.get_memory_info(device)[0]
    _expect_exchanged(_exchange(parts[get_tp_group().rank_in_group].to(device)), parts)
    taken = (free - torch.accelerator.get_memory_info(device)[0]) >> 20
    return f"The first exchange took {taken} MiB of the device's memory."


@check("graphs on several devices", "pass --enforce-eager", all_ranks=True)
def in_graphs(device: torch.device) -> None:
    part = _inputs(3)[0].to(device)
    graphs = [torch.cuda.CUDAGraph() for _ in range(3)]
    results = []
    with graph_capture(device) as context:
        _exchange(part)
        for graph in graphs:
            with torch.cuda.graph(graph, stream=context.stream):
                results.append(_exchange(part))
    for index in (0, 2, 1, 0):
        parts = _inputs(3)
        part.copy_(parts[get_tp_group().rank_in_group])
        graphs[index].replay()
        _expect_exchanged(results[index], parts)


@check(
    "tensor parallelism, and silently: each rank samples for itself", _ONE_DEVICE, all_ranks=True
)
def same_logits_on_every_rank(device: torch.device) -> None:
    """An all-reduce may round differently on each rank. Tokens are chosen from gathered logits."""
    group = get_tp_group()
    head = normal(group.world_size, 64, 256)[group.rank_in_group].to(device)
    for rows in (1, 33, 1024):  # the library picks its algorithm by the size
        hidden_states = group.all_reduce(_inputs(rows)[group.rank_in_group].to(device))
        logits = group.all_gather(hidden_states @ head.T, -1)
        first, *others = group.all_gather(logits, 0).cpu().chunk(group.world_size)
        expect(
            all(torch.equal(first, other) for other in others),
            f"An all-gather of {logits.numel()} logits gave the ranks different values.",
        )
