"""A Ray cluster of one node that talks to nothing but loopback."""

import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.device.kit.engine import START_PATIENCE_S
from tests.device.kit.server import ROOT
from vllm_accel.bench.server_engine import free_port

LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray would still tell its makers' server that they are off. An empty URL opens no socket.
    "RAY_USAGE_STATS_REPORT_URL": "",
    # Despite its name, on any system. Ray would otherwise swap 127.0.0.1 for the address that it
    # finds by connecting a socket to a public name server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@contextmanager
def ray_cluster(environment, resources, log):
    """Yields the variables that lead a process to it. Its workers get `environment`."""
    port = free_port()
    shared = LOCAL | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # Not pytest's folder, which is too deep for the paths of Ray's sockets.
    with TemporaryDirectory(ignore_cleanup_errors=True) as home, log.open("w") as output:
        # Even with usage statistics off, Ray asks the clouds' metadata services where it is,
        # unless it finds a cluster's configuration in the home folder.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        paths = os.pathsep.join(filter(None, (os.getenv("PYTHONPATH"), str(ROOT))))
        variables = os.environ | environment | shared | {"HOME": home, "PYTHONPATH": paths}
        command = [
            *(sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"),
            *("--node-ip-address=127.0.0.1", f"--port={port}", f"--temp-dir={home}/ray"),
            *("--include-dashboard=false", "--disable-usage-stats", "--num-cpus=0"),
            *("--object-store-memory=100000000", f"--resources={json.dumps(resources)}"),
        ]
        head = psutil.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + START_PATIENCE_S
            while "Ray runtime started" not in log.read_text():
                assert head.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.5)
            yield shared | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in [*head.children(recursive=True), head]:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(signal.SIGKILL)
            head.wait()
