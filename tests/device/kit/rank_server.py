"""A live `vllm serve` of several ranks, which takes the same scenarios as an `Engine`."""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count

import httpx
import psutil

from tests.device.kit import checks, conditions, rank_watch
from tests.device.kit.engine import RUN_PATIENCE_S, Engine
from tests.device.kit.models import Models
from tests.device.kit.rank_host import rank_environment
from tests.device.kit.records import Ask, Reply, Run, prompt
from tests.device.kit.server import Server
from vllm_accel.bench.server_engine import free_port

# With every other one visible, a rank that ignored the list would take the wrong device.
SIMULATED_HOST = {"VLLM_ACCEL_SIM_DEVICES": "8", "ASCEND_RT_VISIBLE_DEVICES": "1,3,5,7"}
EXIT_PATIENCE_S = 180


class RanksServer(Server):
    models_class = Models
    main_module = "vllm.entrypoints.cli.main"

    def __init__(self, setup, device, folder, log):
        self.setup, self.device, self.log, self._folder = setup, device, log, folder
        arguments = Engine._arguments(self, folder)
        self.model = arguments.pop("model")
        self.max_num_seqs = arguments["max_num_seqs"]
        self.max_model_len = arguments["max_model_len"]
        self._chunk = arguments["max_num_batched_tokens"]
        self.engines = arguments.get("data_parallel_size", 1)
        self.environment = rank_environment() | (SIMULATED_HOST if device.simulated else {})
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=RUN_PATIENCE_S, trust_env=False)
        arguments |= {"device": device.kind, "host": "127.0.0.1", "port": port}
        arguments |= {"api_server_count": 1, "worker_extension_cls": rank_watch.EXTENSION}
        arguments |= {"enable_prompt_tokens_details": True, "disable_uvicorn_access_log": True}
        self._command = [sys.executable, "-m", self.main_module]
        self._command += ["serve", self.model, *map(_flag, arguments.items())]
        self._turns, self.stack = count(), ExitStack()

    def start(self):
        self.models = self.models_class(self.setup.recipe)
        self.models.save(self._folder)
        self.stack.enter_context(self.running(**self.environment))
        self.block_size = int(self.call("watch_block_size"))

    def stop(self):
        self.stack.close()

    def call(self, method, *args):
        return self.post("/collective_rpc", method=method, args=args)["results"][0]

    def check(self, asks, *during, steady=None, places=None):
        """As `Engine.check`. `places` gives each request's engine, or else all but one are idle."""
        places = places or [next(self._turns) % self.engines] * len(asks)
        # The schedulers are out of reach, so they are started with the scenarios' chunk size.
        chunked = [each for each in during if getattr(each, "func", None) is conditions.chunks_of]
        assert all(each.args == (self._chunk,) for each in chunked)
        during = [each for each in during if each not in chunked]
        self.http.post("/reset_prefix_cache").raise_for_status()
        run = Run([Reply(ask) for ask in asks])
        _, ranks = rank_watch.watch(
            self.call, self._folder, during, lambda: self._serve(run.replies, places)
        )
        rank_watch.merge(run, ranks, lambda name: int(re.search(r"ask(\d+)", name)[1]))
        checks.check_run(self.models, run, steady or [self.setup.steady], self.setup.mixed)
        late = [line for line in self.logged().splitlines() if "JIT compilation during" in line]
        assert not late, "\n".join(["The warm-up missed a kernel:", *late])
        return run

    def _serve(self, replies, places):
        """The engine's steps cannot be seen from here. A streamed chunk stands for one."""
        ticks, changed = {}, threading.Condition()  # of the requests in flight

        def receive(index):
            try:
                for _ in self._stream(replies[index], f"ask{index}", places[index]):
                    with changed:
                        ticks[index] += 1
                        changed.notify()
            finally:
                with changed:
                    del ticks[index]
                    changed.notify()

        with ThreadPoolExecutor(len(replies)) as clients:
            sent = []
            for start, index in sorted((reply.ask.start, i) for i, reply in enumerate(replies)):
                with changed:
                    while max(ticks.values(), default=start) < start:
                        changed.wait()
                    ticks[index] = start
                sent.append(clients.submit(receive, index))
        for request in sent:
            request.result()

    def _stream(self, reply, name, place):
        ask = reply.ask
        assert ask.abort is None and ask.image is None
        body = {"prompt": ask.prompt, "max_tokens": ask.max_tokens, "request_id": name}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        body |= {"return_token_ids": True, "temperature": 0, "ignore_eos": True, **ask.sampling}
        headers = {"X-data-parallel-rank": str(place)}
        with self.http.stream("POST", "/v1/completions", json=body, headers=headers) as response:
            assert response.is_success, f"{response.read()}\n{self.tail()}"
            for line in response.iter_lines():
                if not line.startswith("data: {"):
                    continue
                chunk = json.loads(line.removeprefix("data: "))
                assert "error" not in chunk, f"{chunk}\n{self.tail()}"
                if details := (chunk.get("usage") or {}).get("prompt_tokens_details"):
                    reply.cached_tokens = details["cached_tokens"]
                for choice in chunk["choices"]:
                    reply.tokens += choice["token_ids"]
                    reply.finish_reason = choice["finish_reason"]
                    yield

    def kill_the_last_rank_mid_reply(self, others_hang=False):
        """The reply must break off, and every process end. Returns what was logged meanwhile.

        The simulator tells the other ranks at once. On a chip they may wait for half an hour,
        and `others_hang` stops them to the same effect.
        """
        ranks = self.check([Ask(prompt(4), 12)]).notes["ranks"]
        workers = [psutil.Process(seen.pid) for seen in ranks]
        others, before = self.process.children(recursive=True), len(self.logged())
        reply = Reply(Ask(prompt(4), self.max_model_len - 4))
        chunks = self._stream(reply, "ask0", 0)
        next(chunks), next(chunks)
        for worker in workers[:-1] if others_hang else ():
            worker.suspend()
        workers[-1].kill()
        with suppress(AssertionError, httpx.RemoteProtocolError, httpx.ReadError):
            list(chunks)
        assert reply.finish_reason in (None, "abort", "error"), reply.finish_reason
        _, left = psutil.wait_procs([self.process, *workers, *others], EXIT_PATIENCE_S)
        assert not [each for each in left if each.status() != psutil.STATUS_ZOMBIE], self.tail()
        return self.logged()[before:]


def _flag(argument):
    name, value = argument[0].replace("_", "-"), argument[1]
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name}={json.dumps(value) if isinstance(value, dict) else value}"
