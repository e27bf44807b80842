"""An engine with a KV connector stays on the fast path, and the connector misses no call."""

import pytest

from tests.device.kit import conditions, connector
from tests.device.kit.checks import MANAGERS
from tests.device.kit.engine import Setup
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.extended, pytest.mark.only_on("cuda")]
CONNECTOR = {
    "kv_connector": "NotingConnector",
    "kv_connector_module_path": connector.__name__,
    "kv_role": "kv_both",
}
SETUP = Setup(
    Recipe("llama", "eagle"), k=3, arguments={"max_num_seqs": 3, "kv_transfer_config": CONNECTOR}
)


def steps(engine, *during, **how):
    asks = [Ask(prompt(5), 6), Ask(prompt(8), 40)]
    return engine.check(asks, connector.calls_noted, *during, **how).notes["connector"][1:]


def test_each_step_makes_the_calls_that_vllm_makes(engine):
    theirs = {
        tuple(calls) for calls, _ in steps(engine, conditions.managers_only, steady=[MANAGERS])
    }
    ours = {tuple(calls) for calls, _ in steps(engine)}
    assert ours <= theirs and ("load", "finished", "save") in ours


def test_a_finished_transfer_reaches_the_scheduler_from_the_fast_path(engine):
    held = [requests for _, requests in steps(engine)]
    assert 2 in held and held[-3] == 1
