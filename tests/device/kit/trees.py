"""Checks for an engine that drafts trees. The usual checks judge only the chain inside each."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from unittest.mock import patch

import torch

from tests.device.kit import checks, conditions, lean


@dataclass(frozen=True)
class Tree:
    """Lists over the nodes, with the root at 0."""

    tokens: list[int]
    parents: list[int]
    depths: list[int]
    from_drafter: list[int]

    def path(self, node):
        return self.path(self.parents[node]) + [self.tokens[node]] if node else []

    def nodes(self):
        return [node for node, token in enumerate(self.tokens) if node and token >= 0]

    def from_lookup(self, node):
        return self.depths[node] > self.from_drafter[node]


@contextmanager
def trees_noted(host):
    """Note each tree that a step verified, by request and by the tokens known before it."""
    runner, steps = host.runner, []
    states, storage = runner.req_states, runner.trees.storage

    def before(_step):
        tensors = (storage.nodes.clone(), states.total_len.gpu.clone())
        steps.append([runner.counters.as_dict()["trees"], *tensors])

    def after(step):
        earlier, now = steps[-1][0], runner.counters.as_dict()["trees"]
        size = next((int(size) for size in now if now[size] != earlier.get(size)), 0)
        rows = {name: states.req_id_to_index[name] for name in step.num_scheduled_tokens}
        steps[-1][0] = (size, rows if size else {})

    host.before_step.append(before)
    host.after_step.append(after)
    yield
    noted = host.notes["trees"] = defaultdict(dict)
    for (size, rows), nodes, lengths in steps:
        for name, row in rows.items():
            tree = Tree(*nodes[row, :, : size + 1].tolist())
            noted[int(name.partition("-")[0])][int(lengths[row])] = tree


def check(engine, asks, *during, judge_nodes=True, **how):
    """`engine.check`, and each tree's nodes and accepted path. Notes the paths off the chain."""
    with patch.object(checks, "_acceptance_faults", lambda _: []):
        run = engine.check(asks, trees_noted, *during, **how)
    run.notes["side_paths"] = []
    for index, reply in enumerate(run.replies):
        trees, sequence = run.notes["trees"][index], reply.sequence
        rounds = [r for r in reply.rounds if r.known in trees and r.known < len(sequence)]
        for round_ in rounds:
            tree, following = trees[round_.known], sequence[round_.known :]
            right = [n for n in tree.nodes() if tree.path(n) == following[: tree.depths[n]]]
            last = max(right, key=tree.depths.__getitem__, default=0)
            assert min(round_.accepted, len(following)) == tree.depths[last], f"{round_}: {tree}"
            if last > len(round_.drafts):
                run.notes["side_paths"].append((round_.known, tree.from_lookup(last)))
        if judge_nodes and rounds:
            _check_nodes(engine.models, reply, rounds, trees)
    return run


def _check_nodes(models, reply, rounds, trees):
    """A node's n children from the drafter are the fp32 drafter's n best, after the path to it."""
    probes = []
    for round_ in rounds:
        tree, children = trees[round_.known], defaultdict(list)
        assert tree.parents[1 : len(round_.drafts) + 1] == list(range(len(round_.drafts)))
        for node in tree.nodes():
            assert tree.parents[node] < node and tree.depths[node] == len(tree.path(node)), tree
            if not tree.from_lookup(node):
                children[tree.parents[node]].append(tree.tokens[node])
        for node, tokens in children.items():
            assert len(set(tokens)) == len(tokens), tree
            probes.append((replace(round_, drafts=[*tree.path(node), 0]), tokens))
    paths = [round_ for round_, _ in probes]
    judge = models.drafter.draft_logits
    if isinstance(models.drafter, lean.LeanReference):
        judge = partial(judge, picks=[len(tokens) for _, tokens in probes])
    logits = judge(reply.sequence, models.forward(reply)[1], paths)
    for (round_, tokens), rows in zip(probes, logits, strict=True):
        row = rows[len(round_.drafts) - 1]
        shortfall = (row.topk(len(tokens)).values[-1] - row[tokens].min()) / row[
            row.isfinite()
        ].std()
        assert shortfall <= checks.TIE_MARGIN, f"wrong nodes {tokens} after {round_}"


@contextmanager
def wrong_mask_bit(host):
    """Every node also sees node 1."""
    ancestors = host.runner.trees.storage.ancestors
    bit = torch.full_like(ancestors, 2)
    host.before_step.append(torch.inference_mode()(lambda _step: ancestors.bitwise_or_(bit)))
    yield


@contextmanager
def missed_move(host):
    """The first layer's keys and values stay where they were written."""
    layers = host.runner.trees.verifier._layers
    with torch.inference_mode():
        first = layers[0].clone()
        layers[0] = layers[1]
    yield
    with torch.inference_mode():
        layers[0] = first


@contextmanager
def scripted_choices(choices, host):
    """Under `method: auto`, take each step's depth, or its tree's size, from `choices`."""
    from vllm_accel.scheduling.shape import DraftShape

    policy = host.scheduler.auto.policy
    script = cycle([DraftShape(min(nodes, policy.max_depth), nodes) for nodes in choices])
    choose = patch.object(policy, "choose", lambda *_: next(script))
    with conditions.depth_policy(host), choose:
        yield
