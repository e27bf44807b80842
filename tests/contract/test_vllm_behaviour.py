"""What we assume that vLLM's methods do. Each runs on a mock, so none needs a device."""

from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends import gdn_attn
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.sample.ops import topk_topp_triton
from vllm.v1.worker.gpu import attn_utils
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.sample import sampler
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar import speculator as eagle

from vllm_accel.compat import worker as worker_compat
from vllm_accel.compilation.manager import RoleGraphManager
from vllm_accel.round.sampling import NUM_BUILT_IN_PROCESSORS
from vllm_accel.worker.v2 import managers
from vllm_accel.worker.v2.spec_decode import prompt_steps
from vllm_accel.worker.v2.spec_decode.graph_modes import choose_graph_modes
from vllm_accel.worker.v2.spec_decode.speculator import AccelARSpeculator


def test_a_step_without_tokens_does_the_bookkeeping_and_no_more():
    runner = MagicMock()
    GPUModelRunner.execute_model(runner, SchedulerOutput.make_empty())
    for step in ("finish_requests", "update_requests", "block_tables.apply_staged_writes"):
        assert step in [call[0] for call in runner.mock_calls]
    runner.gather_batch_req_state.assert_not_called()


def test_the_fused_loop_updates_metadata_before_every_draft_step():
    drafter = MagicMock()
    AutoRegressiveSpeculator._fused_multi_step_decode(
        drafter, 1, 1, {}, {}, None, CUDAGraphMode.NONE, 3
    )
    steps = ["_update_draft_decode_metadata", "_decode"]
    assert [call[0] for call in drafter.mock_calls if call[0] in steps] == steps * 2


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_a_profiling_proposal_launches_kernels_and_only_its_depth(depth):
    drafter = MagicMock(pcp_manager=None, dp_size=1, max_model_len=64, method="eagle")
    drafter._build_drafter_attn_metadata.return_value = ({}, {})
    batch = MagicMock(num_reqs=1, num_tokens=4, num_tokens_after_padding=4)
    batch.num_scheduled_tokens = batch.seq_lens_cpu_upper_bound = torch.tensor([4])
    with patch.object(eagle, "prepare_prefill_inputs"):
        eagle.TargetDependentARSpeculator.propose(
            drafter, batch, *[None] * 10, is_profile=True, num_speculative_tokens=depth
        )
    drafter.prefill_cudagraph_manager.run_fullgraph.assert_not_called()
    assert drafter._prefill.call_args.kwargs["skip_sample"] == (depth == 0)
    assert drafter._run_multi_step_decode.called == (depth > 1)


@pytest.mark.parametrize(
    "manager",
    [
        managers.TargetGraphManager,
        managers.EaglePrefillGraphManager,
        managers.EagleDecodeGraphManager,
    ],
)
def test_our_capture_and_replay_lie_between_a_stock_manager_and_its_base(manager):
    _, stock, ours, base, _ = manager.__mro__
    assert stock.__module__.startswith("vllm.")
    assert (ours, base) == (RoleGraphManager, CudaGraphManager)


def test_the_sampler_has_the_processors_that_the_round_graph_checks():
    names = ["LogitBiasState", "PenaltiesState", "BadWordsState"]
    others = ["SamplingStates", "LogprobTokenIdsState", "ThinkingBudgetState"]
    states = {name: MagicMock() for name in [*names, *others, "flashinfer_sampler_supported"]}
    with patch.multiple(sampler, **states):
        built = sampler.Sampler(MagicMock(), 1, 8, torch.device("cpu"), MagicMock())
    assert built.logits_processors == [states[name].return_value for name in names]
    assert len(names) == NUM_BUILT_IN_PROCESSORS


def test_the_top_k_scratch_buffers_are_where_the_round_graph_holds_them():
    """vLLM replaces them for a wider batch, which would free what an earlier graph uses."""
    with patch.dict(topk_topp_triton._BUFFERS, clear=True), patch.dict(topk_topp_triton._SYNC):
        scratch = topk_topp_triton.buffers(torch.device("cpu"), rows=1, vocab=256)
        (held,) = topk_topp_triton._BUFFERS.values()
    assert held is scratch
    assert all(isinstance(each, torch.Tensor) for each in held.values())


def test_the_gated_delta_net_builder_uploads_through_the_name_we_patch():
    assert "async_tensor_h2d" in gdn_attn.GDNAttentionMetadataBuilder.build.__code__.co_names
    with worker_compat.capturable_gdn_metadata():
        assert gdn_attn.async_tensor_h2d(torch.tensor([True]), device="meta").is_meta
        with pytest.raises(AssertionError, match="uniform"):
            gdn_attn.async_tensor_h2d(torch.tensor([True, False]), device="meta")


def group(layer, kv_heads):
    """Its backend has full graphs only where the query heads divide by the KV heads."""

    def support(config, _spec):
        divides = config.model_config.query_heads % kv_heads == 0
        return AttentionCGSupport.UNIFORM_BATCH if divides else AttentionCGSupport.NEVER

    made = MagicMock(layer_names=[layer], backend=SimpleNamespace(__name__="Picky"))
    made.get_metadata_builder.return_value.get_cudagraph_support = support
    return made


TARGET_CONFIG = SimpleNamespace(model_config=SimpleNamespace(query_heads=24))


def test_a_draft_layer_does_not_cost_the_target_its_full_graphs():
    assert "get_attn_cg_support" in attn_utils.init_attn_backend.__code__.co_names

    def judged():
        groups = [[group("target", 8), group("draft", 40)]]
        return attn_utils.get_attn_cg_support(groups, TARGET_CONFIG).min_cg_support

    assert judged() == AttentionCGSupport.NEVER
    with worker_compat.graph_support_ignoring({"draft"}):
        assert judged() == AttentionCGSupport.UNIFORM_BATCH


@pytest.mark.parametrize(
    ("query_heads", "enforce_eager", "modes"),
    [
        (40, None, ("FULL_AND_PIECEWISE", "FULL_DECODE_ONLY")),
        (41, None, ("PIECEWISE", "NONE")),
        (40, True, ("NONE", "NONE")),
    ],
)
def test_the_drafter_is_judged_by_its_own_shapes(query_heads, enforce_eager, modes):
    drafter = SimpleNamespace(
        speculative_config=SimpleNamespace(enforce_eager=enforce_eager),
        attn_vllm_config=TARGET_CONFIG,
        draft_model_config=SimpleNamespace(query_heads=query_heads),
        attn_groups=[[group("draft", 40)]],
        draft_attn_layer_names={"draft"},
    )
    with worker_compat.graph_support_ignoring({"draft"}):
        chosen = choose_graph_modes(drafter, CUDAGraphMode.FULL_AND_PIECEWISE)
    assert tuple(mode.name for mode in chosen) == modes


@pytest.mark.parametrize(("dispatched", "counted"), [("FULL", "FULL"), ("PIECEWISE", "NONE")])
def test_a_wide_prompt_step_is_counted_as_it_runs(dispatched, counted):
    """Two eager passes take the place of `_prefill`, which vLLM skips when it has a full graph."""
    drafter = MagicMock(spec=AccelARSpeculator, counters=MagicMock())
    with (
        patch.object(prompt_steps, "takes_two_passes"),
        patch.object(
            eagle.TargetDependentARSpeculator, "_build_drafter_attn_metadata", return_value=({}, {})
        ),
    ):
        metadata, _ = AccelARSpeculator._build_drafter_attn_metadata(
            drafter, None, {}, {}, CUDAGraphMode[dispatched]
        )
    assert isinstance(metadata, prompt_steps.TwoPasses) == (counted == "NONE")
    drafter.counters.step.assert_called_once_with("draft_prefill", CUDAGraphMode[counted])
