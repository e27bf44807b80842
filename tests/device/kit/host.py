"""Runs in an engine's own process: drives it one step at a time, and watches each step.

Watching never waits for the device, or it would hide the races that some tests look for.
"""

import faulthandler
import os
from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import count
from unittest.mock import patch

import torch

from tests.device.kit import doctor
from tests.device.kit.records import Reply, Round, Run, Step

_host = None


def prepare(log, environment):
    os.environ.update(environment, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    import vllm.entrypoints.llm  # noqa: F401  (while the test's process makes the models)


def start(arguments, conditions, host_class=None):
    global _host
    with doctor.consulted() as gains:
        _host = (host_class or Host)(arguments, conditions)
    return _host.facts() | {"gains_by_doctor": gains}


def call(patience_s, function, *args):
    """Call `function`. If it hangs, log where every thread is and end the process."""
    faulthandler.dump_traceback_later(patience_s, exit=True)
    try:
        return function(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()


def run(asks, conditions):
    return _host.run(asks, conditions)


def stop():
    _host.core.model_executor.shutdown()


def engine_prompt(ask):
    if (image := ask.image) is None:
        salt = {"cache_salt": ask.cache_salt} if ask.cache_salt else {}
        return {"prompt_token_ids": ask.prompt, **salt}
    end = image.offset + image.side**2
    # The grid counts patches, and four patches make a token.
    data = {
        "image_embeds": torch.tensor(image.embeddings, dtype=torch.bfloat16),
        "image_grid_thw": torch.tensor([[1, 2 * image.side, 2 * image.side]]),
    }
    if image.pixels:
        data = torch.tensor(image.pixels, dtype=torch.uint8).numpy()
    return {
        "prompt_token_ids": [*ask.prompt[: image.offset], image.placeholder, *ask.prompt[end:]],
        "multi_modal_data": {"image": data},
    }


class Host:
    """A condition is a function that takes a host and returns a context manager."""

    def __init__(self, arguments, conditions):
        from vllm import LLM

        self.notes = {}
        with ExitStack() as stack:
            for condition in conditions:
                stack.enter_context(condition(self))
            self.llm = LLM(**arguments)
        self.engine = self.llm.llm_engine
        self.core = self.engine.engine_core.engine_core
        self.scheduler = self.core.scheduler

    @property
    def runner(self):
        return self.core.model_executor.driver_worker.worker.model_runner

    def report(self):
        return self.llm.collective_rpc("accel_report")[0]

    def facts(self):
        return {
            "report": self.report(),
            "block_size": self.scheduler.block_size,
            "async_scheduling": self.core.async_scheduling,
            "attention": {g.backend.get_name() for row in self.runner.attn_groups for g in row},
            **self.notes,
        }

    def run(self, asks, conditions):
        assert self.llm.reset_prefix_cache(), "the last run left blocks in use"
        run, before = Run([Reply(ask) for ask in asks]), self.report()
        # Conditions add functions of the scheduler's output, which are called around each step.
        self.notes, self.before_step, self.after_step = run.notes, [], []
        watcher = _Watcher(self, run)
        with ExitStack() as stack:
            for condition in conditions:
                stack.enter_context(condition(self))
            stack.enter_context(watcher.watching())
            replies = self._serve(run.replies)
        for request_id, rounds in watcher.rounds().items():
            replies[request_id].rounds = rounds
        after = self.report()
        run.fallbacks = Counter(after["fallbacks"]) - Counter(before["fallbacks"])
        run.host_waits = after["host_waits"] - before["host_waits"]
        return run

    def _serve(self, replies):
        by_request_id = {}
        last_arrival = max(reply.ask.start for reply in replies)
        for tick in count():
            for index, reply in enumerate(replies):
                if reply.ask.start == tick:
                    by_request_id[self._add(str(index), reply.ask)] = reply
                if reply.ask.abort == tick:
                    self.engine.abort_request([str(index)])
            busy = self.scheduler.has_requests() or self.core.batch_queue
            if not busy and tick >= last_arrival:
                return by_request_id
            for output in self.engine.step():
                reply, (completion,) = replies[int(output.request_id)], output.outputs
                reply.tokens = list(completion.token_ids)
                reply.finish_reason = completion.finish_reason
                reply.cached_tokens = output.num_cached_tokens
                reply.logprobs = [
                    {token: entry.logprob for token, entry in entries.items()}
                    for entries in completion.logprobs or ()
                ]

    def _add(self, name, ask):
        from vllm import SamplingParams
        from vllm.sampling_params import StructuredOutputsParams

        settings = {"temperature": 0.0, "ignore_eos": True, **ask.sampling}
        if constraint := settings.get("structured_outputs"):
            settings["structured_outputs"] = StructuredOutputsParams(**constraint)
        (prompt,) = self.engine.renderer.render_cmpl([engine_prompt(ask)])
        sampling = SamplingParams(max_tokens=ask.max_tokens, **settings)
        return self.engine.add_request(name, prompt, sampling)


class _Watcher:
    """Notes how each step ran, and copies the drafts that it verified."""

    def __init__(self, host, run):
        self._host, self._run = host, run
        self._states = host.runner.req_states
        self._verified = []

    def watching(self):
        runner = self._host.runner
        execute, sample = runner.execute_model, runner.sample_tokens
        pending = []

        def execute_model(scheduled, *args, **kwargs):
            self._run.preemptions += len(scheduled.preempted_req_ids or ())
            if scheduled.total_num_scheduled_tokens and not kwargs.get("dummy_run"):
                pending.append((scheduled, self._begin(scheduled)))
                for hook in self._host.before_step:
                    hook(scheduled)
            return execute(scheduled, *args, **kwargs)

        def sample_tokens(*args, **kwargs):
            output = sample(*args, **kwargs)
            scheduled, begun = pending.pop()
            for hook in self._host.after_step:
                hook(scheduled)
            self._end(scheduled, *begun)
            return output

        return patch.multiple(runner, execute_model=execute_model, sample_tokens=sample_tokens)

    def _counts(self):
        steps = self._host.runner.counters.as_dict()["steps"]  # a whole report may wait
        return Counter({(role, mode): n for role in steps for mode, n in steps[role].items()})

    def _begin(self, scheduled):
        states = self._states
        return self._counts(), states.draft_tokens.clone(), states.num_computed_tokens.gpu.clone()

    def _end(self, scheduled, counts, drafts, computed):
        states, running = self._states, scheduled.scheduled_cached_reqs
        # [requests that are past their prompt] of (id, slot, number of drafts)
        decoding = []
        for request_id, done in zip(running.req_ids, running.num_computed_tokens, strict=True):
            slot = states.req_id_to_index[request_id]
            if done >= states.prefill_len.np[slot]:
                decoding.append((request_id, slot, scheduled.num_scheduled_tokens[request_id] - 1))
        depths = [depth for _, _, depth in decoding]
        requests = len(scheduled.num_scheduled_tokens)
        step = Step(
            index=len(self._run.steps),
            requests=requests,
            depth=scheduled.num_spec_tokens_to_schedule,
            steady=depths == [scheduled.num_spec_tokens_to_schedule] * requests,
            paths=dict((self._counts() - counts).keys()),
        )
        self._run.steps.append(step)
        after = states.num_computed_tokens.gpu.clone()
        self._verified.append((step, decoding, drafts, computed, after))

    def rounds(self):
        rounds = defaultdict(list)
        for step, decoding, *tensors in self._verified:
            drafts, before, after = (tensor.tolist() for tensor in tensors)
            for request_id, slot, depth in decoding:
                if depth:
                    accepted = after[slot] - before[slot] - 1
                    known = before[slot] + 1  # the last sampled token is not yet in the cache
                    rounds[request_id].append(Round(known, drafts[slot][:depth], accepted, step))
        return rounds
