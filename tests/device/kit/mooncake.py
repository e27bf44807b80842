"""A prefill server and a decode server, joined by the real Mooncake library over TCP."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes.util import find_library
from dataclasses import replace
from unittest.mock import patch
from uuid import uuid4

from tests.device.kit import loopback
from tests.device.kit.rank_server import RanksServer
from tests.device.kit.server import ROOT
from vllm_accel.bench.server_engine import free_port

PACKAGE = "mooncake-transfer-engine-non-cuda==0.3.13.post1"
HOME = ROOT / "build" / PACKAGE.replace("==", "-")
PATIENCE_S = 20  # of a transfer whose other side never comes


def install():
    """Into a folder of its own, with the one system library that the wheel lacks."""
    if not (done := HOME / "installed").exists():
        uv = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
        subprocess.run([*uv, "--quiet", "--no-deps", "--target", HOME, PACKAGE], check=True)
        if not find_library("ibverbs"):
            _unpack_debian("libibverbs1", "libnl-3-200", "libnl-route-3-200")
        done.touch()
    folders = {str(library.parent) for library in (HOME / "debian").rglob("*.so.*")}
    paths = [os.getenv("PYTHONPATH"), str(HOME)]
    libraries = [*folders, os.getenv("LD_LIBRARY_PATH")]
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, libraries)),
    }


def _unpack_debian(*packages):
    (lists := HOME / "debian" / "lists" / "partial").mkdir(parents=True, exist_ok=True)
    apt = [
        "apt-get",
        "-qq",
        "-o",
        f"Dir::State::Lists={lists.parent}",
        "-o",
        "Dir::Cache=/dev/null",
    ]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "download", *packages], cwd=HOME / "debian", check=True)
    for package in (HOME / "debian").glob("*.deb"):
        subprocess.run(["dpkg", "--extract", package, HOME / "debian"], check=True)


class Pair:
    def __init__(self, setup, models_class, device, folder, log, prefill_ranks=1):
        self._bootstrap_port = free_port()
        self._environment = install() | loopback.environment(folder)
        self._environment |= {
            "MC_FORCE_TCP": "1",
            "VLLM_MOONCAKE_BOOTSTRAP_PORT": str(self._bootstrap_port),
            "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(PATIENCE_S),
        }

        def server(name, role, **arguments):
            transfer = {"kv_connector": "MooncakeConnector", "kv_role": role, "engine_id": name}
            transfer["kv_connector_extra_config"] = {"mooncake_protocol": "tcp"}
            arguments |= setup.arguments | {"kv_transfer_config": transfer}
            own_log = log.with_stem(f"{log.stem}_{name}")
            made = RanksServer(replace(setup, arguments=arguments), device, folder / name, own_log)
            made.models_class = models_class
            made.environment |= self._environment
            return made

        self.prefill = server("prefill", "kv_producer", tensor_parallel_size=prefill_ranks)
        self.decode = server("decode", "kv_consumer")

    def start(self):
        with patch.dict(os.environ, PYTHONPATH=self._environment["PYTHONPATH"]):
            self.prefill.start()
            self.decode.start()

    def stop(self):
        self.prefill.stop()
        self.decode.stop()

    def for_decode(self, ask, transfer_id):
        remote = {
            "do_remote_prefill": True,
            "transfer_id": transfer_id,
            "remote_engine_id": "prefill",
            "remote_bootstrap_addr": f"http://127.0.0.1:{self._bootstrap_port}",
        }
        return replace(ask, sampling=ask.sampling | {"kv_transfer_params": remote})

    def send_to_prefill(self, ask, transfer_id):
        remote = {"do_remote_decode": True, "transfer_id": transfer_id}
        # For a hybrid, vLLM leaves the prompt's last token to the decoder, and the drafter's last
        # key is made from this server's sample. The reference has the prompt's token there.
        self.prefill.post(
            "/v1/completions",
            prompt=ask.prompt,
            max_tokens=1,
            allowed_token_ids=ask.prompt[-1:],
            kv_transfer_params=remote,
        )

    def check(self, asks):
        """As a router does, give each request to both servers at once. Judge the decoder's."""
        ids = [uuid4().hex for _ in asks]
        with ThreadPoolExecutor(len(asks)) as router:
            prefilled = router.map(self.send_to_prefill, asks, ids)
            run = self.decode.check(list(map(self.for_decode, asks, ids)))
            list(prefilled)
        return run
