"""What the scheduler's part under `auto` makes of vLLM's steps and outputs."""

from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_accel.config.options import SpeculationOptions
from vllm_accel.scheduling import auto_depth
from vllm_accel.scheduling.messages import MeasuredOutput, Measurements, TreeStep
from vllm_accel.scheduling.shape import DraftShape

DEPTH = 3
CHAIN, TREE = DraftShape.chain(DEPTH), DraftShape(DEPTH, 15)


def auto_with_free_trees(
    acceptance="standard", connector=None, host_lengths=False, ranks=1, executor="uni"
):
    config = SimpleNamespace(
        additional_config=SpeculationOptions(auto_depth=True).added_to({}),
        num_speculative_tokens=DEPTH,
        speculative_config=SimpleNamespace(model="drafter", rejection_sample_method=acceptance),
        scheduler_config=SimpleNamespace(max_num_seqs=8),
        parallel_config=SimpleNamespace(
            data_parallel_size=ranks, dp_sync_interval=16, distributed_executor_backend=executor
        ),
        model_config=SimpleNamespace(is_moe=True),
        kv_transfer_config=connector,
    )
    backend = SimpleNamespace(needs_host_lengths=lambda _: host_lengths)
    with patch.object(auto_depth, "current_backend", return_value=backend):
        auto = auto_depth.AutoDepth(config)
    costs = {shape: [(8, 1.0)] for shape in (*map(DraftShape.chain, range(DEPTH + 1)), TREE)}
    auto.observe(SchedulerOutput.make_empty(), output_of(costs=costs))
    return auto


def step_of(*query_lens, shape=CHAIN, **fields):
    step = SchedulerOutput.make_empty()
    step.num_scheduled_tokens = {str(row): tokens for row, tokens in enumerate(query_lens)}
    step.total_num_scheduled_tokens = sum(query_lens)
    step.scheduled_cached_reqs.num_computed_tokens = [100] * len(query_lens)
    step.num_spec_tokens_to_schedule = shape.depth
    vars(step).update(fields)
    return TreeStep(**vars(step), tree=shape) if shape.is_tree else step


def output_of(**measured):
    return MeasuredOutput(
        req_ids=["0"], sampled_token_ids=[[7, 8, 9]], measurements=Measurements(**measured)
    )


def choose(auto):
    auto.before_schedule(trees_fit=True)
    assert auto[1] == auto.choice.depth
    return auto.choice


def timed_rounds(auto, launched=(DEPTH + 1,), **fields):
    """What the cost model is told of the second of two steady steps."""
    auto.policy.costs, auto.speedup = Mock(), Mock()
    auto.observe(step_of(DEPTH + 1, **fields), output_of(waited=0.25))
    auto.after_schedule(step_of(*launched))
    auto.observe(step_of(DEPTH + 1, **fields), output_of(waited=0.25))
    return [call.args for call in auto.policy.costs.observe.call_args_list]


@pytest.mark.parametrize(("launched", "timed"), [((4,), 1), ((4, 900), 0)], ids=["round", "prompt"])
def test_a_round_is_not_charged_for_launching_the_next_steps_prompt(launched, timed):
    assert len(timed_rounds(auto_with_free_trees(), launched)) == timed


@pytest.mark.parametrize(
    ("engine", "step", "waited"),
    [
        ({}, {}, 0.25),
        ({"host_lengths": True}, {}, None),
        ({"executor": "mp"}, {}, None),
        ({"connector": "any"}, {}, None),
        ({}, {"has_structured_output_requests": True}, None),
    ],
)
def test_the_host_has_a_floor_only_where_its_work_does_not_follow_the_drafts(engine, step, waited):
    (observed,) = timed_rounds(auto_with_free_trees(**engine), **step)
    assert observed[-1] == waited


@pytest.mark.parametrize(("rows", "loads"), [(8, [8]), (0, [])], ids=["round", "beside a prompt"])
def test_a_data_parallel_round_is_timed_at_the_widest_ranks_load(rows, loads):
    auto = auto_with_free_trees(ranks=2)
    with patch.object(auto.policy.costs, "observe") as observe:
        for _ in range(2):
            auto.observe(step_of(DEPTH + 1), output_of(rows=rows))
    assert [call.args[0].requests for call in observe.call_args_list] == loads


def test_a_tree_that_the_worker_never_runs_is_given_up_until_a_request_leaves():
    """As with vLLM's eager sampler, which verifies only chains."""
    auto, choices = auto_with_free_trees(), []
    for _ in range(100):
        choices.append(shape := choose(auto))
        auto.observe(step_of(shape.depth + 1, shape=shape), output_of())
    assert choices[0] == TREE and TREE not in choices[auto_depth.MAX_STEPS_WITHOUT_TREE :]

    auto.observe(step_of(finished_req_ids={"1"}), output_of())
    with patch.object(auto.policy, "choose", return_value=CHAIN) as asked:
        choose(auto)
    assert asked.call_args.args[1] is True


def test_a_tree_that_runs_is_kept():
    auto = auto_with_free_trees()
    for step in range(100):
        assert choose(auto) == TREE
        verified = {"tree": TREE, "chain_accepted": [1]} if step % 10 else {}
        with patch.object(auto.policy.costs, "observe"):
            auto.observe(step_of(DEPTH + 1, shape=TREE), output_of(**verified))


def test_imposed_acceptance_spends_no_step_on_trees():
    assert choose(auto_with_free_trees()) == TREE
    assert choose(auto_with_free_trees("synthetic")) == CHAIN
