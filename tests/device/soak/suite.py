"""The soak and its tests. It runs once, and each test reads one side of what it left."""

import json
import os
import re
import time
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median_low

import jsonschema
import pytest

from tests.device.kit.checks import Z_LIMIT
from tests.device.soak.clients import Clients, Outcome
from tests.device.soak.judge import Judge
from tests.device.soak.traffic import Traffic, Wave

SEED = int(os.getenv("VLLM_ACCEL_TEST_SOAK_SEED", "0"))
MIB = 1 << 20
AS_SERVED = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
# What each may grow by after the warm phase: in a typical phase, which a leak would show in, and
# in all, which leaves room for buffers that a rare batch is the first to need.
GROWTH = {
    "device bytes in tensors": (MIB // 8, 128 * MIB),
    "device bytes reserved": (128 * MIB, 1024 * MIB),
    "engine Python objects": (10_000, 100_000),
    "engine resident bytes": (32 * MIB, 256 * MIB),
    "API server resident bytes": (32 * MIB, 256 * MIB),
}
STRAY_SHARE = 0.0005
# Rounded logits are a slightly hotter distribution. This much log-probability a draw is let pass.
DRAW_BIAS = 0.005


@dataclass(frozen=True)
class Scale:
    phases: tuple[int, ...]  # requests in each; the first is the warm one
    longest_reply: int
    crowd_reply: int  # so long that a crowd's requests overlap, however they arrive
    patience_s: float  # for the next piece of an answer
    tie_margin: float


@dataclass
class Record:
    outcomes: list[Outcome] = field(default_factory=list)
    memory: list[dict[str, int]] = field(default_factory=list)  # after each phase
    broken: str | None = None


def note(server, text):
    """Beside the server's log, so that a run which passes or is cut short leaves its figures."""
    with server.log.with_suffix(".soak.txt").open("a") as notes:
        print(text, file=notes)


def run_soak(server, tokenizer, scale):
    traffic = Traffic(SEED, server, tokenizer, scale.longest_reply, scale.crowd_reply)
    record, clients = Record(), Clients(server, scale.patience_s)
    # The last step's tensors are still alive at a reading, so each follows the same request.
    settle = traffic.request("plain")
    settle.body = {"prompt": [5, 6], "max_tokens": 1, "temperature": 0, "stream": False}
    start = time.monotonic()
    try:
        for size in scale.phases:
            for wave in (*traffic.phase(size), Wave(1, [settle], [0])):
                server.call("probe_depths", *wave.depths)
                record.outcomes += clients.send(wave)
                if clients.broken:
                    raise ConnectionError(clients.broken)
            record.memory.append(read_memory(server))
            took = time.monotonic() - start
            note(
                server, f"{len(record.outcomes)} requests, after {took:.0f} s: {record.memory[-1]}"
            )
    except Exception as error:  # what was answered until then is still judged
        server.log_stacks()
        record.broken = f"After {len(record.outcomes)} requests of seed {SEED}: {error}"
    return record


def read_memory(server):
    return server.call("probe_memory") | {
        "engine resident bytes": server.engine_process.memory_info().rss,
        "API server resident bytes": server.process.memory_info().rss,
    }


def form_faults(outcome, tokenizer):
    """What is wrong with a well-formed request's answer, apart from its choice of tokens."""
    body = outcome.request.body
    if outcome.error:
        yield f"status {outcome.status}: {outcome.error}"
        return
    if outcome.left:
        return
    if sorted(outcome.choices) != [*range(body.get("n", 1))]:
        yield f"choices {sorted(outcome.choices)}"
    if outcome.prompt != body.get("prompt", outcome.prompt):
        yield f"an answer to the prompt {outcome.prompt}"
    ends = {*body.get("stop_token_ids", ())}
    ends |= set() if body.get("ignore_eos") else {tokenizer.eos_token_id}
    for choice in outcome.choices.values():
        tokens, stops = choice.tokens, body.get("stop", ())
        text = tokenizer.decode(tokens, **AS_SERVED) if stops else ""
        stopped = ends & {*tokens[-1:]} or any(stop in text for stop in stops)
        full = len(tokens) == body["max_tokens"]
        if not {"stop": stopped, "length": full}.get(choice.finish_reason):
            yield f"a wrong end: {choice}"
        if len(tokens) > body["max_tokens"] or ends & {*tokens[:-1]}:
            yield f"tokens after the end: {choice}"
        # Text that ends inside a character is held back, and not searched.
        if any(stop in choice.text for stop in stops) and not choice.text.endswith("\ufffd"):
            yield f"text after a stop string: {choice}"
        scored = len(tokens) if "logprobs" in body else 0
        scored_prompt = len(outcome.prompt) - 1 if "prompt_logprobs" in body else 0
        if (len(choice.logprobs), len(choice.prompt_logprobs)) != (scored, scored_prompt):
            yield f"a wrong number of logprobs: {choice}"


def check_none(faults, what, most=12):
    if faults := list(faults):
        shown = "\n".join(str(fault)[:1500] for fault in faults[:most])
        pytest.fail(f"{len(faults)} {what}, with seed {SEED}:\n{shown}", pytrace=False)


@pytest.fixture(scope="module")
def record(server, tokenizer, scale):
    return run_soak(server, tokenizer, scale)


@pytest.fixture(scope="module")
def verdict(server, record, target, tokenizer, scale, device):
    start = time.monotonic()
    target.to("cpu" if device.simulated else device.kind)
    try:
        verdict = Judge(target, tokenizer, scale.tie_margin).judge(record.outcomes)
    finally:
        target.cpu()
    note(
        server,
        f"Judged {verdict.tokens} tokens and {verdict.logprobs} logprobs in "
        f"{time.monotonic() - start:.0f} s. {len(verdict.strays)} tokens are beyond the margin. "
        f"The worst, in deviations of the logits: {dict(verdict.worst)}. Draws: {verdict.draws}",
    )
    for excused in verdict.excused:
        note(server, f"Put down to rounding: {excused}")
    return verdict


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the completions route
class Soak:
    """A module imports `record` and `verdict` with this, and gives the fixtures that they take."""

    def test_nothing_hangs_and_the_server_stays_healthy(self, server, record, scale):
        if record.broken or not server.is_healthy() or server.errors():
            pytest.fail(f"{record.broken or 'Unhealthy.'}\n{server.tail()}", pytrace=False)
        assert len(record.outcomes) >= sum(scale.phases)

    def test_every_answer_ends_as_it_should(self, record, tokenizer):
        sound = [o for o in record.outcomes if o.request.kind != "malformed"]
        faults = (f"{f}, for {o.request}" for o in sound for f in form_faults(o, tokenizer))
        check_none(faults, "faulty answers")

    def test_no_token_is_wrong(self, verdict):
        check_none(verdict.wrong, f"of {verdict.tokens} tokens are wrong")
        if len(verdict.strays) > STRAY_SHARE * verdict.tokens:
            check_none(verdict.strays, f"of {verdict.tokens} tokens are beyond the tie margin")
        assert verdict.tokens

    def test_sampled_tokens_follow_the_target(self, verdict):
        excess, variance, draws = verdict.draws.tolist()
        assert abs(excess) < Z_LIMIT * variance**0.5 + DRAW_BIAS * draws, verdict.draws

    def test_logprobs_are_the_targets(self, verdict):
        check_none(verdict.wrong_logprobs, "answers have wrong logprobs")
        assert verdict.logprobs

    def test_every_schema_reply_parses(self, record):
        def faults(outcome):
            schema = outcome.request.body["response_format"]["json_schema"]["schema"]
            for choice in outcome.choices.values():
                try:
                    jsonschema.Draft202012Validator(schema).validate(json.loads(choice.text))
                except (ValueError, jsonschema.ValidationError) as error:
                    yield f"{choice}: {str(error)[:100]}, for {outcome.request}"

        asked = [o for o in record.outcomes if "schema" in o.request.kind and o.choices]
        check_none((fault for outcome in asked for fault in faults(outcome)), "bad JSON replies")
        assert asked

    def test_malformed_requests_are_refused(self, record):
        asked = [o for o in record.outcomes if o.request.kind == "malformed"]
        wrong = (o for o in asked if not 400 <= o.status < 500)
        check_none((f"{o.status} {o.error} for {o.request}" for o in wrong), "were not refused")
        assert asked

    def test_memory_does_not_grow_after_the_warm_phase(self, record, scale):
        assert len(record.memory) == len(scale.phases), "the soak was cut short"

        def faults():
            for name, (typical, in_all) in GROWTH.items():
                readings = [reading[name] for reading in record.memory]
                steps = [after - before for before, after in pairwise(readings)]
                if sum(steps) > in_all or (len(steps) > 2 and median_low(steps) > typical):
                    yield f"{name}: {readings[0]} after the warm phase, then {steps} more"

        check_none(faults(), "kinds of memory grew")

    def test_clients_that_left_hold_nothing(self, server, record):
        assert any(outcome.left for outcome in record.outcomes)
        names = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        deadline = time.monotonic() + 30
        while any((held := {name: server.metric(f"vllm:{name}") for name in names}).values()):
            assert time.monotonic() < deadline, held
            time.sleep(0.5)

    def test_no_request_made_a_kernel_compile(self, server, record):
        if not server.monitored:
            pytest.skip("this server runs without vLLM's JIT monitor")
        _, activated, served = server.logged().partition("Kernel JIT monitor activated")
        assert activated
        late = re.findall(r".*(?:during inference:|autotuning for).*", served)
        check_none(dict.fromkeys(late), "kernels were compiled after the warm-up", most=100)

    def test_the_soak_reached_every_path(self, server, record):
        report = server.call("accel_report")
        counted = ("num_preemptions", "prefix_cache_hits", "spec_decode_num_accepted_tokens")
        reached = {name: server.metric(f"vllm:{name}_total") for name in counted}
        reached |= {f"depth {d}": report["depths"].get(str(d)) for d in (0, server.limits.ceiling)}
        reached |= {f"{s} drafts": n["drafts"] for s, n in report["draft_sources"].items()}
        reached["the fast path"] = report["steps"].get("round")
        reached |= {f"trees of {n}": report["trees"].get(str(n)) for n in server.tree_sizes}
        del report["round_costs"]
        note(server, f"{reached}\n{report}")
        check_none((name for name, count in reached.items() if not count), "paths were not reached")
        assert not any("eager" in modes for modes in report["steps"].values()), report["steps"]

    def test_decode_steps_take_the_fast_path_with_any_settings(self, server, record):
        report = server.call("accel_report")
        expected = ("prefill", "a request at the length limit")  # The soak sends many of those.
        others = sum(count for why, count in report["fallbacks"].items() if why not in expected)
        assert others <= 0.01 * report["steps"]["round"]["full"], report["fallbacks"]
