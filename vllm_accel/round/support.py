"""What keeps a whole engine off the fast path."""

from collections.abc import Iterator

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.utils import groups_with_metadata_builders

from vllm_accel.backends.base import DeviceBackend
from vllm_accel.config.gains import Gain, Settings, obstacles
from vllm_accel.round.target_pass import TargetPass
from vllm_accel.worker.v2.spec_decode.base import AccelSpeculator


def engine_fallback_reason(
    runner: GPUModelRunner, target: TargetPass, backend: DeviceBackend
) -> str | None:
    return next((reason for reason, holds in _checks(runner, target, backend) if holds), None)


def _checks(
    runner: GPUModelRunner, target: TargetPass, backend: DeviceBackend
) -> Iterator[tuple[str, bool]]:
    """Each feature here does host work in every step. A check may rely on those before it."""
    for feature in obstacles(Gain.FAST_PATH, Settings.of(runner.vllm_config)):
        yield feature.name, True
    yield "micro-batching", runner.ubatch_runner is not None
    yield "expert fault detection", runner.check_ep_fault
    yield "batch-sharded sampling", runner.batch_sharder is not None
    yield "adaptive verification", runner.adaptive_verification is not None
    state = type(runner.model_state)
    yield f"model state {state.__name__}", state not in (DefaultModelState, MambaHybridModelState)
    yield f"sampler {type(runner.sampler).__name__}", type(runner.sampler) is not Sampler

    yield "no full decode graphs for the target", not target.shapes()
    groups = list(runner.attn_groups)
    if (drafter := runner.speculator) is not None:
        yield f"speculator {type(drafter).__name__}", not isinstance(drafter, AccelSpeculator)
        assert isinstance(drafter, AccelSpeculator)
        yield str(reason := drafter.fallback_reason()), reason is not None
        groups += drafter.attention_groups()
    for row in groups:
        for group in groups_with_metadata_builders(row):
            capturable = backend.can_capture_metadata(group.get_metadata_builder())
            yield f"attention backend {group.backend.get_name()}", not capturable
