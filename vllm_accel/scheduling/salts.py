"""Tells the worker each request's `cache_salt`, for `"lookup_scope": "server"`."""

from dataclasses import dataclass, fields
from hashlib import sha256

from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_accel.config.options import SpeculationOptions
from vllm_accel.scheduling.short_prompts import ShortPromptScheduler


@dataclass
class SaltedRequest(NewRequestData):
    salt: bytes = b""  # a digest. Requests with no `cache_salt` have the same one


def salt_of(request: NewRequestData) -> bytes | None:
    """None for a request that no scheduler of ours sent, such as the warm-up's."""
    return request.salt if isinstance(request, SaltedRequest) else None


class SaltScheduler(ShortPromptScheduler):
    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        step = super().schedule(throttle_prefills)
        new = step.scheduled_new_reqs
        if new and SpeculationOptions.of(self.vllm_config).lookup_scope == "server":
            step.scheduled_new_reqs = [self._salted(request) for request in new]
        return step

    def _salted(self, request: NewRequestData) -> SaltedRequest:
        # As for the prefix cache, an empty salt is none.
        salt = self.requests[request.req_id].cache_salt or ""
        values = {item.name: getattr(request, item.name) for item in fields(request)}
        return SaltedRequest(**values, salt=sha256(salt.encode(errors="surrogatepass")).digest())
