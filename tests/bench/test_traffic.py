"""The requests of serving traffic, and the client that holds them in flight."""

import asyncio
import json
import threading
from dataclasses import replace
from itertools import islice, repeat

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_accel.bench.client import RequestFailure, send
from vllm_accel.bench.prompts import Prompt
from vllm_accel.bench.traffic import Request, Traffic, Turn
from vllm_accel.bench.workloads import Case, Mix

CASES = (Case("sampled", 1), Case("sampled", 9), Case("mixed", 4), Case("history", 2))


def traffic_of(prompts=0, requests=4, turns=1):
    prompts = [Prompt(f"prompt {line}", "all", line) for line in range(1, prompts + 1)]
    mix = Mix({}, 1, 500, has_tokenizer=bool(prompts))
    return Traffic(mix, CASES, turns, requests, 10, prompts, prompt_tokens=100, history_tokens=300)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.integers(1, 150), st.integers(1, 6), st.integers(1, 3))
def test_a_prompt_is_sent_again_only_when_all_are_used_and_that_is_said(prompts, requests, turns):
    traffic, sent = traffic_of(prompts, requests, turns), []
    for case in CASES:
        for turn in range(turns):
            sent += [(r.line, r.body["cache_salt"]) for r in traffic.turn(case, turn).measured]
        lines = {line for line, _ in sent}
        assert len(lines) == min(prompts, len(sent)) and len(set(sent)) == len(sent)
        assert traffic.repeats(case) == (len(lines) < len(sent))


def test_a_shape_has_the_stated_lengths_and_shares_only_its_history():
    traffic = traffic_of()
    bodies = [request.body for request in traffic.turn(CASES[1], 0).measured]
    prompts, replies = [len(b["prompt"]) for b in bodies], [b["max_tokens"] for b in bodies]
    assert len(bodies) == 12 and sum(replies) == 12 * 20 and 10 < min(replies) < max(replies) < 30
    assert sum(prompts) / 12 == pytest.approx(100, abs=1) and 50 < min(prompts) < max(prompts) < 150
    assert len({tuple(body["prompt"][:16]) for body in bodies}) == 12
    history = [*traffic.turn(CASES[3], 0).measured, *traffic.priming().measured]
    assert len({tuple(request.body["prompt"][:300]) for request in history}) == 1
    assert len({tuple(request.body["prompt"][:316]) for request in history}) == len(history)


def test_warm_up_meets_every_setting_and_no_request_asks_the_impossible():
    traffic = traffic_of(prompts=20)
    turn, warm = traffic.turn(Case("mixed", 4), 0), traffic.warm_up(Case("mixed", 4)).measured
    keys = {key for request in warm for key in request.body}
    assert {"min_p", "logit_bias", "bad_words", "logprobs", "response_format"} <= keys
    for request in (*warm, *turn.lead_in, *turn.measured, *islice(turn.lead_out, 9)):
        assert request.body.get("min_tokens", 1) <= request.body["max_tokens"]


def test_a_wide_warm_up_fills_the_batch_with_short_prompts_and_ends_with_whole_ones():
    warm = replace(traffic_of(), prompt_tokens=1000).warm_up(Case("sampled", 200)).measured
    lengths = [len(request.body["prompt"]) for request in warm]
    assert len(lengths) == 300 and set(lengths[:204]) == {128} and min(lengths[204:]) >= 500


@given(st.floats(0.01, 1), st.integers(1, 50))
@settings(derandomize=True, deadline=None)
def test_json_share_holds_in_every_stretch(share, count):
    mix = Mix({}, share, 500, True)
    found = sum("response_format" in mix.settings("json", index) for index in range(count))
    assert 0 <= found - share * count < 1


@pytest.fixture
def arrivals():
    return []


@pytest.fixture
def server(arrivals):
    """Answers a request only while three are in flight, the oldest first."""
    loop, flying = asyncio.new_event_loop(), []

    async def handle(request):
        body = await request.json()
        arrivals.append(body["n"])
        flying.append(turn := asyncio.Event())
        if len(flying) == 3:
            flying.pop(0).set()
        await turn.wait()
        last = body.get("last") or {"choices": [], "usage": {"completion_tokens": body["n"]}}
        return web.Response(text=f"data: {json.dumps(last)}\n\ndata: [DONE]\n\n")

    app = web.Application()
    app.router.add_post("/", handle)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/"
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()


def test_the_load_holds_until_the_last_measured_request_ends(server):
    filler = Request({"n": 99}, {})
    turn = Turn([filler] * 3, [Request({"n": n}, {}) for n in range(5)], repeat(filler))
    assert [answer.tokens for answer in send(server, turn, 3, timeout=30)] == list(range(5))


def test_nothing_is_measured_while_some_of_the_lead_in_still_queues(server, arrivals):
    turn = Turn([Request({"n": 1}, {})] * 3, [Request({"n": 3}, {})], repeat(Request({"n": 2}, {})))
    send(server, turn, 3, timeout=30)
    assert arrivals[:6] == [1, 1, 1, 2, 2, 3]


def test_an_error_inside_a_stream_is_a_failure(server):
    broken = Request({"n": 0, "last": {"error": {"message": "it broke"}}}, {}, line=7)
    with pytest.raises(RequestFailure, match="line 7.*it broke"):
        send(server, Turn([], [broken], repeat(Request({"n": 1}, {}))), 3, timeout=30)
