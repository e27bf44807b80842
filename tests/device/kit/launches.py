"""Launches of the drafters' kernels at real sizes, for a compiler to check. None may be run."""

from functools import partial

import torch


def _zeros(device, *shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype, device=device)


def launch_lookup_kernels(device):
    from vllm_accel.drafters.lookup.branches import Branches
    from vllm_accel.drafters.lookup.inputs import Drafted, History
    from vllm_accel.drafters.lookup.lookup import Lookup
    from vllm_accel.drafters.lookup.store import ReplyStore

    ints, longs = partial(_zeros, device), partial(_zeros, device, dtype=torch.int64)
    for k, branches in ((1, None), (7, Branches(ints(2, 8, 8), ints(2, 8)))):
        history = History(ints(2, 4096), ints(2), 151_936)
        lookup = Lookup(history, k, ReplyStore(history))
        step = Drafted(longs(2), ints(2), ints(2), longs(2, k), k)
        lookup.draft(step)
        lookup.store.recall(step, lookup._keys, 1, lookup._chooser, branches=branches)
        lookup.store.keep_reply(1, 1)


def launch_successor_kernels(device):
    from vllm_accel.drafters.lookup.inputs import Drafted, History
    from vllm_accel.drafters.lookup.search import new_keys
    from vllm_accel.drafters.successors.branches import grow_around
    from vllm_accel.drafters.successors.table import SuccessorTable
    from vllm_accel.drafters.tree.pool import NodePool
    from vllm_accel.drafters.tree.storage import TreeStorage

    ints, longs = partial(_zeros, device), partial(_zeros, device, dtype=torch.int64)
    table = SuccessorTable(History(ints(2, 4096), ints(2), 151_936))
    for k, guesses, nodes in ((1, 2, 2), (7, 8, 63), (32, 64, 63)):
        step = Drafted(longs(2), ints(2), ints(2), longs(2, k), k)
        table.follow(step, new_keys(2, k, device), 1, ints(2, guesses))
        pool = NodePool(TreeStorage(2, 128, device), 2, k, nodes)
        grow_around(step.drafts, step.idx_mapping, table, pool)
    for dtype in (torch.bfloat16, torch.float32):
        table.own.learn(_zeros(device, 4, 151_936, dtype=dtype), ints(4), longs(2))


def launch_block_kernels(device):
    from vllm_accel.drafters.lean import block_kernels as kernels

    ints, halves = partial(_zeros, device), partial(_zeros, device, dtype=torch.bfloat16)
    base, markov = (
        kernels.Term(halves(2, 75 * 2032), halves(2, width), halves(2, width))
        for width in (4096, 256)
    )
    kernels.block_candidates(ints(75, 2032), ints(2), base, None)
    candidates = kernels.block_candidates(ints(75, 2032), ints(2), base, markov)
    kernels.advance_markov(candidates, ints(2, 7).long(), 3, markov.weight, markov.inputs)
