"""How a server ends, and what a sleeping worker answers. tests/device has both on real ones."""

import asyncio
import multiprocessing
import sys
from contextlib import nullcontext
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock, patch

import pytest
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.worker.gpu_worker import Worker

from vllm_accel.compat import processes
from vllm_accel.errors import AccelError
from vllm_accel.worker.v2.worker import AccelWorker


@pytest.mark.parametrize(("signalled", "fails"), [(False, True), (True, False)])
def test_an_engine_that_was_told_to_stop_has_not_died(signalled, fails):
    engine, closed = SimpleNamespace(errored=True, shutdown=Mock()), []

    async def close():
        closed.append(True)

    async def serve_http(app):
        if signalled:
            app.state.engine_client.shutdown(timeout=0)
        return close()

    async def run():
        await (await entry.serve_http(SimpleNamespace(state=SimpleNamespace(engine_client=engine))))

    entry = ModuleType("entry")
    entry.serve_http = serve_http
    processes._fail_http_server(entry)
    with pytest.raises(AccelError, match="engine died") if fails else nullcontext():
        asyncio.run(run())
    assert closed and engine.shutdown.called == signalled


@pytest.mark.parametrize("status", [0, 1])  # vLLM ends a rank that raised with 0
def test_a_headless_node_fails_when_its_rank_ends(status):
    processes.fail_when_the_engine_dies()
    rank = multiprocessing.get_context("fork").Process(target=sys.exit, args=[status])
    rank.start()
    executor = MultiprocExecutor.__new__(MultiprocExecutor)
    executor.workers, executor.failure_callback = [SimpleNamespace(proc=rank)], None
    executor.is_failed, executor.shutdown = False, Mock(side_effect=rank.join)
    with pytest.raises(AccelError, match="A rank died"):
        executor.start_worker_monitor(inline=True)
    executor.shutdown.assert_called_once()


def test_no_poll_reaches_the_runner_until_all_memory_is_back():
    worker = AccelWorker.__new__(AccelWorker)
    worker.vllm_config = SimpleNamespace(is_mm_encoder_only=False)
    worker.parallel_config = SimpleNamespace(data_parallel_index=0)
    worker.model_runner, worker._sleeping_tags = Mock(), set()
    report = worker.accel_report()
    with patch.object(Worker, "sleep"), patch.object(Worker, "wake_up"):
        worker.sleep(2)
        worker.model_runner.reset_mock()
        for tags in (["weights"], ["kv_cache"]):
            assert (worker.accel_metrics()[1], worker.accel_report()) == ([], report)
            assert {name for name, *_ in worker.model_runner.mock_calls} == {
                "counters.decode_steps"
            }
            worker.wake_up(tags)
    worker.accel_metrics()
    worker.model_runner.take_metrics.assert_called_once()
