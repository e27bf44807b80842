"""Servers with published drafters and odd limits, and how they end when a process is killed."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.device.kit.models import Models
from tests.device.kit.records import prompt
from tests.device.kit.server import FORK, Limits, Server
from tests.device.kit.targets import Recipe

pytestmark = pytest.mark.extended
# A step of the ceiling's five tokens fits this budget, and vLLM's warm-up prompt does not.
LIMITS = Limits(2, max_model_len=128, max_num_batched_tokens=5, cache_tokens=512, ceiling=4)
ALLOWED = [7, 60, 61, 300]


def edit_config(folder, change):
    file = folder / "config.json"
    file.write_text(json.dumps(change(json.loads(file.read_text()))))


def complete(server, **ask):
    ask = {"prompt": prompt(4), "max_tokens": 24, "temperature": 0, "ignore_eos": True} | ask
    return server.post("/v1/completions", **ask, return_token_ids=True)["choices"]


def acceptance_of_first_drafts(server):
    server.call("probe_depths", 1)
    complete(server)
    counts = server.call("accel_report")["draft_sources"]["head"]
    return counts["accepted"] / counts["drafts"]


class TestEagleWithABias:
    @pytest.fixture(scope="class")
    @classmethod
    def models(cls):
        return Models(Recipe("llama", "eagle"))

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, device, log, models, tmp_path_factory):
        models.save(folder := tmp_path_factory.mktemp("models"))
        # The same function as the kit's drafter: the bias undoes a shift of the embeddings.
        file, shift = folder / "head" / "model.safetensors", torch.full((128,), 4.0)
        embeddings = models.target.model.embed_tokens.weight.detach() - shift
        added = {"embed_tokens.weight": embeddings.bfloat16(), "fc.bias": shift.bfloat16()}
        save_file(load_file(file) | added, file)
        edit_config(folder / "head", lambda config: config | {"bias": True})
        flags = ("-cc.cudagraph_mode=FULL_DECODE_ONLY",)
        server = Server(device, log, folder / "target", folder / "head", LIMITS, *flags)
        with server.running(**FORK if device.simulated else {}) as live:
            yield live

    def test_the_ceiling_was_lowered_to_fit_the_token_budget(self, server):
        assert "the ceiling is 3 drafts" in server.logged()

    def test_its_drafts_are_accepted(self, server):
        assert acceptance_of_first_drafts(server) > 0.25

    def test_the_log_gives_the_speedup_and_no_fault(self, server):
        server.call("probe_depths", 1)
        complete(server, max_tokens=60)
        said = r"Estimated speed-up: \d+\.\d\dx, Fast path: 100.0% of decode steps"
        deadline = time.monotonic() + 60
        while not re.search(said, server.logged()):
            assert time.monotonic() < deadline, server.tail()
            time.sleep(0.5)
        assert "Reason: prefill" not in server.logged()

    @torch.no_grad()
    def test_beam_search_keeps_to_an_allow_list_beside_a_request_that_drafts(self, server, models):
        server.call("probe_depths", 1)
        start = prompt(3, 1)
        with ThreadPoolExecutor() as clients:
            clients.submit(complete, server, max_tokens=40)
            beam = {"use_beam_search": True, "n": 2, "allowed_token_ids": ALLOWED}
            beams = complete(server, prompt=start, max_tokens=1, **beam)
        logits = models.target(torch.tensor([start])).logits[0, -1, ALLOWED]
        best = [[ALLOWED[index]] for index in logits.topk(2).indices]
        assert [choice["token_ids"] for choice in beams] == best

    def test_a_killed_engine_ends_the_server_with_a_failure(self, server):
        server.engine_process.kill()
        assert server.process.wait(120) == 1
        assert "vllm_accel: The engine died" in server.logged()


class TestSpeculatorsWithTwoTaps:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, device, log, tmp_path_factory):
        folder = tmp_path_factory.mktemp("models")
        Models(Recipe("qwen3", "eagle3", draft_heads=4)).save(folder)

        def as_speculators(layer):
            del layer["num_aux_hidden_states"]  # the format has no such key
            proposals = [{"speculative_tokens": 3}]
            return {
                "architectures": ["Eagle3DraftModel"],
                "speculators_model_type": "eagle3",
                "speculators_config": {"proposal_methods": proposals},
                "draft_vocab_size": layer["draft_vocab_size"],
                "eagle_aux_hidden_state_layer_ids": layer.pop("eagle_aux_hidden_state_layer_ids"),
                "transformer_layer_config": layer,
            }

        edit_config(folder / "head", as_speculators)
        pair = (folder / "target", folder / "head")
        log = log.with_suffix(".speculators.log")
        server = Server(device, log, *pair, LIMITS, "--enforce-eager", warm_up=False)
        with server.running(VLLM_WORKER_MULTIPROC_METHOD="spawn") as live:
            yield live

    def test_its_drafts_are_accepted(self, server):
        assert acceptance_of_first_drafts(server) > 0.2

    def test_a_killed_front_end_takes_its_engine_with_it(self, server):
        children = server.process.children(recursive=True)
        assert server.engine_process in children
        server.process.kill()
        _, left = psutil.wait_procs(children, timeout=60)
        assert not [child for child in left if child.status() != psutil.STATUS_ZOMBIE]


def test_a_killed_rank_ends_the_server_with_a_failure(device, log, tmp_path):
    Models(Recipe("llama", "eagle")).save(tmp_path)
    pair, log = (tmp_path / "target", tmp_path / "head"), log.with_suffix(".rank.log")
    flags = ("--enforce-eager", "--distributed-executor-backend=mp")
    server = Server(device, log, *pair, LIMITS, *flags, warm_up=False)
    with server.running(**FORK if device.simulated else {}):
        rank = server.engine_process  # the process that answered the probe
        assert rank.ppid() != server.process.pid
        rank.kill()
        assert server.process.wait(120) == 1, server.tail()
