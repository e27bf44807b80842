"""Tells the worker each request's `cache_salt`, for `"lookup_scope": "server"`."""

from dataclasses import dataclass, fields
from hashlib import sha256

from vllm.v1.core.sched.output import NewRequestData


@dataclass
class SaltedRequest(NewRequestData):
    salt: bytes = b""  # a digest. Requests with no `cache_salt` have the same one


def salt_of(request: NewRequestData) -> bytes | None:
    """None for a request that no scheduler of ours sent, such as the warm-up's."""
    return request.salt if isinstance(request, SaltedRequest) else None


def with_salt(request: NewRequestData, cache_salt: str | None) -> SaltedRequest:
    # As for the prefix cache, an empty salt is none.
    digest = sha256((cache_salt or "").encode(errors="surrogatepass")).digest()
    values = {item.name: getattr(request, item.name) for item in fields(request)}
    return SaltedRequest(**values, salt=digest)
