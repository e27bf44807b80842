"""Sleep, wake and reload as an RL trainer uses them, while the metrics are being polled."""

import json
import time

import pytest

from tests.device.kit import checks
from tests.device.kit.models import Models
from tests.device.kit.records import Ask, Reply, prompt
from tests.device.kit.server import Limits, Server
from tests.device.kit.targets import Recipe

pytestmark = [pytest.mark.only_on("cuda"), pytest.mark.extended]
LIMITS = Limits(2, max_model_len=256, max_num_batched_tokens=64, cache_tokens=1024, ceiling=3)


@pytest.fixture(scope="module")
def models():
    return Models(Recipe("llama", "eagle"))


@pytest.fixture(scope="module")
def server(device, log, models, tmp_path_factory):
    models.save(folder := tmp_path_factory.mktemp("models"))
    flags = ("--enable-sleep-mode", "--no-enable-prefix-caching", "-cc.mode=0")
    flags += ("-cc.cudagraph_mode=FULL_DECODE_ONLY",)
    server = Server(device, log, folder / "target", folder / "head", LIMITS, *flags, warm_up=False)
    with server.running() as live:
        live.call("probe_depths", LIMITS.ceiling)
        yield live


def generate(server):
    """A greedy reply, and how many of the drafter's own drafts were accepted in it."""

    def accepted():
        return server.call("accel_report")["draft_sources"]["head"]["accepted"]

    before = accepted()
    ask = {"prompt": prompt(12), "max_tokens": 120, "temperature": 0, "ignore_eos": True}
    answer = server.post("/v1/completions", **ask, return_token_ids=True)
    return answer["choices"][0]["token_ids"], accepted() - before


def let_the_metrics_poll(server):
    """The server polls every second. One poll is also made by hand, to see its answer."""
    time.sleep(2.5)
    assert server.call("accel_report")["depths"]
    assert server.call("accel_metrics")[1] == []


@pytest.mark.parametrize("level", [1, 2])
def test_the_drafter_is_whole_after_sleep_and_no_poll_fails(server, level):
    tokens, accepted = generate(server)
    assert accepted >= 10

    server.post(f"/sleep?level={level}")
    let_the_metrics_poll(server)
    server.post("/wake_up?tags=weights")
    let_the_metrics_poll(server)
    if level == 2:
        server.call("reload_weights")
    server.post("/wake_up?tags=kv_cache")

    tokens_after, accepted_after = generate(server)
    assert tokens_after == tokens
    assert accepted_after >= 0.8 * accepted
    assert "metrics were not updated" not in server.logged()
    assert not server.errors()


@pytest.mark.parametrize("level", [1, 2])
def test_a_reply_goes_on_after_a_sleep_in_its_middle(server, models, level):
    ask = Ask(prompt(12), max_tokens=240)
    body = {"prompt": ask.prompt, "max_tokens": ask.max_tokens, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True, "stream": True}
    reply = Reply(ask)
    with server.http.stream("POST", "/v1/completions", json=body) as answer:
        chunks = (line for line in answer.iter_lines() if line.startswith("data: {"))
        for index, chunk in enumerate(chunks):
            reply.tokens += json.loads(chunk.removeprefix("data: "))["choices"][0]["token_ids"]
            if index == 0:
                server.post(f"/sleep?level={level}&mode=keep")
                server.post("/wake_up?tags=weights")
                if level == 2:
                    server.call("reload_weights")
                server.post("/wake_up?tags=kv_cache")
    assert len(reply.tokens) == ask.max_tokens
    assert not list(checks.text_faults(reply, models.forward(reply)[0]))
