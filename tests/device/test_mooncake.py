"""Prefill on one server and decode on another, for each layout of the NPU's cache."""

import os
import signal
import time
from dataclasses import replace

import httpx
import psutil
import pytest

from tests.device.kit import mooncake
from tests.device.kit.engine import Setup, hybrid_setup
from tests.device.kit.latent import LatentModels
from tests.device.kit.models import Models
from tests.device.kit.rank_host import FEW_GRAPHS, SHORT_BLOCKS
from tests.device.kit.records import Ask, prompt
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.extended, pytest.mark.only_on("simulator")]
SMALL = FEW_GRAPHS | {"max_model_len": 400}
HYBRID = hybrid_setup(2, **FEW_GRAPHS | SHORT_BLOCKS)
# The engines, their models and the prefill server's ranks.
CASES = {
    "sparse_from_two_ranks": (
        Setup(Recipe("deepseek_v32", "mtp"), 2, SMALL | {"dtype": "float16"}),
        LatentModels,
        2,
    ),
    "hybrid": (replace(HYBRID, recipe=replace(HYBRID.recipe, recurrent_layers=1)), Models, 1),
    "plain": (Setup(Recipe("qwen3", "eagle3", kv_heads=2, draft_heads=4), 2, SMALL), Models, 1),
}
only_plain = pytest.mark.parametrize("pair", ["plain"], indirect=True)


@pytest.fixture(scope="module")
def pair(request, device, log, tmp_path_factory):
    setup, models_class, ranks = CASES[request.param]
    folder, log = tmp_path_factory.mktemp("pair"), log.with_stem(f"{log.stem}_{request.param}")
    pair = mooncake.Pair(setup, models_class, device, folder, log, ranks)
    request.addfinalizer(pair.stop)
    pair.start()
    return pair


def wait_until_free(server):
    deadline = time.monotonic() + 20 * mooncake.PATIENCE_S
    while not server.http.post("/reset_prefix_cache").json()["success"]:
        assert time.monotonic() < deadline, f"Blocks are still held.\n{server.tail()}"
        time.sleep(1)


@pytest.mark.parametrize("pair", CASES, indirect=True)
def test_the_decoder_continues_as_one_server_would(pair):
    asks = [Ask(prompt(pair.decode.block_size + 9), 12), Ask(prompt(21), 10)]
    run = pair.check(asks)
    assert run.acceptance > 0
    # It computes only the last token or so of each prompt.
    hits = pair.decode.metric("vllm:external_prefix_cache_hits_total")
    assert hits >= sum(len(ask.prompt) - 2 for ask in asks)
    alone = pair.decode.check(asks[1:])
    assert alone.replies[0].tokens == run.replies[1].tokens
    wait_until_free(pair.prefill)


@only_plain
def test_nothing_listens_beyond_loopback(pair):
    servers = [pair.prefill.process, pair.decode.process]
    processes = [*servers, *(child for s in servers for child in s.children(recursive=True))]
    sockets = [each for process in processes for each in process.net_connections("tcp")]
    hosts = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@only_plain
def test_a_client_that_leaves_before_the_transfer_frees_both_servers(pair):
    ask = pair.for_decode(Ask(prompt(40)), "left")
    with pytest.raises(httpx.ReadTimeout):
        body = {"prompt": ask.prompt, **ask.sampling}
        pair.decode.http.post("/v1/completions", json=body, timeout=3)
    pair.send_to_prefill(ask, "left")
    wait_until_free(pair.prefill)
    wait_until_free(pair.decode)
    pair.check([Ask(prompt(33, 1), 8)])


@only_plain
def test_a_dead_prefill_server_fails_its_request_and_no_other(pair):
    """This ends the pair, and so the module."""
    ask = pair.for_decode(Ask(prompt(40)), "dead")
    pair.send_to_prefill(ask, "dead")
    os.killpg(pair.prefill.process.pid, signal.SIGKILL)
    response = pair.decode.http.post("/v1/completions", json={"prompt": ask.prompt, **ask.sampling})
    assert response.status_code == httpx.codes.INTERNAL_SERVER_ERROR, response.text
    wait_until_free(pair.decode)
    pair.decode.check([Ask(prompt(40), 8)])
