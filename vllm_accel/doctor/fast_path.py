"""Says whether an engine would get the fast path, as far as its configuration tells."""

from vllm.config import VllmConfig

from vllm_accel.config.gains import Gain, Settings, obstacles
from vllm_accel.doctor.report import Check, Plan


def check_fast_path(config: VllmConfig, plan: Plan) -> Check:
    if reasons := [feature.name for feature in obstacles(Gain.FAST_PATH, Settings.of(config))]:
        message = (
            f"This engine would get no fast path, because of: {'; '.join(reasons)}. It would "
            "serve, with more host work in every step. Do without those to get it."
        )
        return Check("fast path", "warning", message)
    message = "No setting rules it out. The model and its attention backend are judged at start-up."
    return Check("fast path", "ok", message)
