"""The kernels that copy drafts from a request's own text."""

import torch

from vllm_accel.drafters.lookup.branches import Branches, find_branches
from vllm_accel.drafters.lookup.choice import Chooser
from vllm_accel.drafters.lookup.copying import Copier
from vllm_accel.drafters.lookup.inputs import Drafted, History
from vllm_accel.drafters.lookup.proposals import set_one_hot
from vllm_accel.drafters.lookup.search import new_keys, search
from vllm_accel.drafters.lookup.store import ReplyStore
from vllm_accel.drafters.successors.branches import grow_around
from vllm_accel.drafters.successors.entries import NUM_SUCCESSORS, Entries
from vllm_accel.drafters.successors.table import SuccessorTable
from vllm_accel.drafters.tree.pool import NodePool
from vllm_accel.drafters.tree.storage import TreeStorage
from vllm_accel.selftest.compare import expect_equal, ints, stand_in
from vllm_accel.selftest.registry import check

_AVOID = 'set "lookup": false in --speculative-config'
_VOCAB, _LENGTH, _K = 5000, 1500, 3


def _repeating(device: torch.device) -> tuple[Drafted, History]:
    """Request 1 ends in a repeat of 1020 to 1027, which spans two blocks of the search.

    Its drafter is right once. Request 0 repeats nothing, and the third row is padding.
    """
    tokens = torch.arange(2048, dtype=torch.int32).repeat(2, 1)
    tokens[1, _LENGTH - 8 : _LENGTH] = tokens[1, 1020:1028]
    step = Drafted(
        idx_mapping=ints([1, 0, -1], device, torch.int64),
        num_sampled=ints([1, 1, 0], device),
        num_rejected=ints([0, 0, 0], device),
        drafts=ints([[1028, 4000, 4001], [4007, 4008, 4009], [1, 2, 3]], device, torch.int64),
        depth=_K,
    )
    return step, History(tokens.to(device), ints([_LENGTH] * 2, device), _VOCAB)


@check("lookup", _AVOID)
def chains(device: torch.device) -> None:
    (step, history), keys = _repeating(device), new_keys(3, _K, device)
    chooser = Chooser(3, _K, device)
    chooser(step, history, keys, search(step, history, keys))
    expect_equal(step.drafts, [[1028, 1029, 1030], [4007, 4008, 4009], [1, 2, 3]])

    logits = torch.ones(2, _K, _VOCAB, dtype=torch.bfloat16, device=device)
    cache = stand_in(values=logits, row_mapping=ints([1, 0], device))
    set_one_hot(step, chooser.copied, torch.ones(2, device=device), cache)
    expected = torch.ones(logits.shape)
    expected[0] = torch.where(torch.arange(_VOCAB) == step.drafts[0, :, None].cpu(), 0, -torch.inf)
    expect_equal(logits, expected)


@check("lookup in draft trees", _AVOID)
def branches(device: torch.device) -> None:
    (step, history), keys = _repeating(device), new_keys(3, _K, device)
    zeros = torch.zeros(3, 4, 4, dtype=torch.int32, device=device)
    found = Branches(zeros, zeros[:, 0].clone())
    find_branches(step, history, keys, search(step, history, keys), found)
    expect_equal(found.scores.cpu()[0] > 0, [False, True, False, False])
    expect_equal(found.tokens[0, 1, 1:_K], [1029, 1030])


@check("lookup with no drafter", """pass --speculative-config '{"method": "none"}'""")
def alone(device: torch.device) -> None:
    (step, history), keys = _repeating(device), new_keys(3, _K, device)
    Copier(Chooser(3, _K, device), _K)(step, history, keys, search(step, history, keys))
    expect_equal(step.drafts[0], [1028, 1029, 1030])


@check("the table of successors", 'set "successors": false in --speculative-config')
def successors(device: torch.device) -> None:
    """Token t is followed by t + 10, t + 20 and so on, ever less often."""
    (step, history), keys = _repeating(device), new_keys(3, _K, device)
    table, ranks = SuccessorTable(history), torch.arange(1, NUM_SUCCESSORS + 1)
    tokens = (torch.arange(_VOCAB)[:, None] + 10 * ranks) % _VOCAB
    table.fill(Entries(tokens.numpy(), (0.5**ranks).repeat(_VOCAB, 1).numpy(), _VOCAB))
    step = step._replace(idx_mapping=step.idx_mapping[:2], drafts=step.drafts[:2])
    splits = search(step._replace(depth=1), history, keys)
    table.follow(step, keys, splits, Copier(Chooser(3, _K, device), _K).guesses)
    expect_equal(step.drafts, [[1028, 4000, 4001], [1509, 1519, 1529]])

    pool = NodePool(TreeStorage(2, 16, device), rows=2, depth=_K, max_nodes=7)
    grow_around(step.drafts, step.idx_mapping, table, pool)
    expect_equal(pool.tokens[1, 0, :4], [1509, 1519, 1529, 1539])

    # The request's own entry takes the place of the table's, except on the chain.
    logits = -(torch.arange(_VOCAB, device=device)[None] - 2000.25).abs()
    table.own.learn(logits, table.roots[1:2], step.idx_mapping[1:])
    grow_around(step.drafts, step.idx_mapping, table, pool)
    expect_equal(pool.tokens[1, 0, :4], [1509, 2000, 2001, 1999])


@check("server-wide lookup", 'leave "lookup_scope" out of --speculative-config')
def earlier_replies(device: torch.device) -> None:
    """Requests 1 and 2 end in a part of request 0's reply. Only the first has the same salt."""
    tokens = torch.arange(3 * 128, dtype=torch.int32).view(3, -1)
    tokens[1:, 92:100] = tokens[0, 70:78]
    history = History(tokens.to(device), ints([100] * 3, device), _VOCAB)
    store, keys = ReplyStore(history, capacity=1024), new_keys(3, _K, device)
    for request, salt in enumerate((b"one", b"one", b"other")):
        store.add_request(request, salt)
    store.keep_reply(0, prompt_len=10)
    counts = ints([1, 1], device), ints([0, 0], device)
    drafts = ints([[4000] * _K] * 2, device, torch.int64)
    step = Drafted(ints([1, 2], device, torch.int64), *counts, drafts, _K)
    store.recall(step, keys, search(step, history, keys), Chooser(3, _K, device))
    expect_equal(drafts, [[78, 79, 80], [4000] * _K])
