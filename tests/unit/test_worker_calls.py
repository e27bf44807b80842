"""Any call that is no part of a step drops the round's batch. tests/device has live replies."""

from types import SimpleNamespace
from unittest.mock import Mock, patch

import cloudpickle
import pytest
import torch
from vllm import _custom_ops
from vllm.v1.executor.multiproc_executor import WorkerProc
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import WorkerWrapperBase

from vllm_accel.compat.calls import STEP_CALLS
from vllm_accel.worker.v2 import worker as ours

METHODS = {name for name in dir(Worker) if name[0] != "_" and callable(getattr(Worker, name))}


@pytest.fixture
def wrapper():
    with (
        patch.object(ours, "current_backend"),
        patch.object(ours, "relay"),
        patch.object(Worker, "__init__", return_value=None),
        patch.object(Worker, "execute_model"),
    ):
        wrapper = WorkerWrapperBase()
        wrapper.mm_receiver_cache, wrapper.worker = None, ours.AccelWorker(None, 0, 0, "")
        wrapper.worker.vllm_config = SimpleNamespace(is_mm_encoder_only=False)
        wrapper.worker.model_runner = Mock()
        yield wrapper


def in_this_process(wrapper, method):
    UniProcExecutor.collective_rpc(SimpleNamespace(driver_worker=wrapper), method)


def in_a_worker_process(wrapper, method):
    sent = method if isinstance(method, str) else cloudpickle.dumps(method)
    process = Mock(worker=wrapper)
    WorkerProc._execute_worker_rpc(process, (0, sent, (), {}, None))
    assert not isinstance(process.handle_output.call_args.args[0], Exception)


def through_another_executor(wrapper, method):
    getattr(wrapper, method)()


def next_step_drops_the_batch(wrapper):
    runner = wrapper.worker.model_runner
    assert not runner.release_batch.called, "a round may be in progress"
    wrapper.execute_model(None)
    dropped = runner.release_batch.called
    runner.reset_mock()
    return dropped


@pytest.mark.parametrize("send", [in_this_process, in_a_worker_process])
def test_only_the_calls_of_a_step_keep_the_batch(wrapper, send):
    assert STEP_CALLS < METHODS
    for name in sorted(METHODS - {"execute_model"}):
        with patch.object(wrapper, name, create=True):
            wrapper.worker.called_since_last_step = False  # patching looked the name up
            send(wrapper, name)
        assert next_step_drops_the_batch(wrapper) == (name not in STEP_CALLS), name


@pytest.mark.parametrize("send", [in_this_process, in_a_worker_process, through_another_executor])
def test_a_method_that_is_added_later_drops_it_once(wrapper, send):
    wrapper.worker.swap_experts = Mock()
    send(wrapper, "swap_experts")
    assert next_step_drops_the_batch(wrapper)
    assert not next_step_drops_the_batch(wrapper)


@pytest.mark.parametrize("send", [in_this_process, in_a_worker_process])
def test_a_callable_drops_it(wrapper, send):
    send(wrapper, lambda _worker: None)
    assert next_step_drops_the_batch(wrapper)


def test_a_recorded_pass_of_qwen3_vl_clears_its_image_features(wrapper):
    from torch.fx.experimental.proxy_tensor import make_fx
    from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration as Qwen

    model = Qwen.__new__(Qwen)
    torch.nn.Module.__init__(model)
    model.deepstack_num_level, model.deepstack_input_embeds_num_tokens = 1, 0
    worker = wrapper.worker
    worker.speculative_config, worker.model_runner.get_model.return_value = None, model
    with patch.object(Worker, "load_model"):
        worker.load_model()

    def end_of_pass(features):
        model.deepstack_input_embeds = [features]
        model._clear_deepstack_input_embeds(len(features))

    replay = make_fx(end_of_pass)(torch.zeros(4, 8))  # recorded with no image
    replay(features := torch.ones(4, 8))
    assert not features.any()


@pytest.mark.parametrize(("calls", "slots"), [(0, 65_536), (71_852, 71_852)])
def test_the_custom_all_reduce_has_a_slot_for_each_captured_call(wrapper, calls, slots):
    table = torch.empty(8 << 20, dtype=torch.uint8)
    with (
        patch.object(ours, "max_captured_all_reduces", return_value=calls),
        patch.object(_custom_ops, "init_custom_ar") as create,
        patch.object(Worker, "init_device", lambda _: _custom_ops.init_custom_ar([], table, 0, 1)),
    ):
        wrapper.worker.init_device()
    assert create.call_args.args[1] is table and len(table) == 128 * slots
