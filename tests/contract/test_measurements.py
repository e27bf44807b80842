"""What the worker adds to vLLM's output for the depth policy."""

import pickle
from functools import partial
from unittest.mock import Mock

import pytest
from vllm.v1.outputs import ModelRunnerOutput

from vllm_accel.scheduling.messages import (
    MeasuredOutput,
    Measurements,
    WithMeasurements,
    measurements_of,
)
from vllm_accel.scheduling.shape import NO_DRAFTS, DraftShape

TREE = {"tree": DraftShape(3, 15), "chain_accepted": [1]}


@pytest.mark.parametrize(
    ("kind", "earlier"),
    [(ModelRunnerOutput, {}), (partial(MeasuredOutput, measurements=Measurements(**TREE)), TREE)],
    ids=["vLLM's step", "a round with trees"],
)
def test_measurements_add_up_and_reach_another_process(kind, earlier):
    pending = Mock(get_output=lambda: kind(req_ids=["a"], sampled_token_ids=[[5, 6]]))
    later = {"tried": [4, 2], "costs": {NO_DRAFTS: [(1, 0.005)]}}
    for name, value in later.items():
        pending = WithMeasurements(pending, lambda to, n=name, v=value: setattr(to, n, v))

    output = pickle.loads(pickle.dumps(pending.get_output()))

    assert (output.req_ids, output.sampled_token_ids) == (["a"], [[5, 6]])
    assert measurements_of(output) == Measurements(**earlier, **later)
