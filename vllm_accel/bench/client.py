"""Sends a turn of streaming requests, holding a fixed number in flight.

`vllm bench serve` does not fit: it drops the token ids and logprobs that the reply check needs,
and gives every request the same settings.
"""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import aiohttp

from vllm_accel.bench.traffic import Request, Turn


class RequestFailure(Exception):
    """A request was refused or cut off. The server may still be alive."""


@dataclass
class Answer:
    request: Request
    # Seconds from sending the request until its first and its last chunk.
    first_s: float
    last_s: float
    tokens: int = 0
    text: str = ""
    finish_reason: str | None = None
    token_ids: list[int] = field(default_factory=list)
    prompt_token_ids: list[int] = field(default_factory=list)
    # For each token of a chat reply: its logprob, and the best one at its position.
    logprobs: list[tuple[float, float]] = field(default_factory=list)


def send(url: str, turn: Turn, load: int, timeout: float) -> list[Answer]:
    """The answers to the measured requests, in their order. Others in flight are aborted.

    Raises TimeoutError if a stream is silent for `timeout` seconds.
    """
    streams = asyncio.run(_send(url, turn, load, timeout))
    # Parsing waits until now, so that the client's work does not delay any chunk.
    return [_parse(request, *streams[i]) for i, request in enumerate(turn.measured)]


_Stream = tuple[float, float, bytes]


async def _send(url: str, turn: Turn, load: int, timeout: float) -> dict[int, _Stream]:
    lead_in_begun = 0

    def note_lead_in() -> None:
        nonlocal lead_in_begun
        lead_in_begun += 1

    def in_order() -> Iterator[tuple[int | None, Request, Callable[[], None] | None]]:
        yield from ((None, request, note_lead_in) for request in turn.lead_in)
        # A server that cannot run them all has a queue. Behind the lead-in's short replies, a
        # measured request would leave that queue too soon, and the server would look faster.
        while lead_in_begun < len(turn.lead_in):
            yield None, next(turn.lead_out), None
        yield from ((index, request, None) for index, request in enumerate(turn.measured))
        yield from ((None, request, None) for request in turn.lead_out)

    queue = in_order()
    streams: dict[int, _Stream] = {}

    async def work(session: aiohttp.ClientSession) -> None:
        for index, request, on_first_chunk in queue:
            stream = await _stream(session, url, request, on_first_chunk)
            if index is not None:
                streams[index] = stream
            if len(streams) == len(turn.measured):
                return

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_read=timeout)
    ) as session:
        workers = [asyncio.create_task(work(session)) for _ in range(load)]
        try:
            for worker in asyncio.as_completed(workers):
                await worker
                if len(streams) == len(turn.measured):
                    break
        finally:
            for task in workers:
                task.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
    return streams


async def _stream(
    session: aiohttp.ClientSession,
    url: str,
    request: Request,
    on_first_chunk: Callable[[], None] | None,
) -> _Stream:
    chunks, times = [], []
    sent = time.perf_counter()
    try:
        async with session.post(url, json=request.body) as response:
            async for chunk in response.content.iter_any():
                times.append(time.perf_counter())
                chunks.append(chunk)
                if on_first_chunk and len(chunks) == 1:
                    on_first_chunk()
    except TimeoutError:
        raise
    except aiohttp.ClientError as error:
        raise _failure(request, f"it dropped the connection ({error})") from error
    data = b"".join(chunks)
    if not response.ok:
        reason = data[:300].decode(errors="replace")
        raise _failure(request, f"it answered {response.status}: {reason}")
    if (at := data.find(b'data: {"error"')) >= 0 or not data.rstrip().endswith(b"[DONE]"):
        reason = data[at if at >= 0 else -300 :][:300].decode(errors="replace").strip()
        raise _failure(request, f"the stream ended with {reason or 'no data'}")
    return times[0] - sent, times[-1] - sent, data


def _parse(request: Request, first_s: float, last_s: float, data: bytes) -> Answer:
    answer = Answer(request, first_s, last_s)
    for line in data.splitlines():
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        answer.prompt_token_ids = event.get("prompt_token_ids") or answer.prompt_token_ids
        if usage := event.get("usage"):
            answer.tokens = usage["completion_tokens"]
        for choice in event["choices"]:
            answer.text += choice.get("delta", {}).get("content") or ""
            answer.token_ids += choice.get("token_ids") or []
            answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
            for token in (choice.get("logprobs") or {}).get("content") or []:
                best = max(other["logprob"] for other in [token, *token["top_logprobs"]])
                answer.logprobs.append((token["logprob"], best))
    return answer


def _failure(request: Request, reason: str) -> RequestFailure:
    which = f"the prompt on line {request.line}" if request.line else "a generated prompt"
    return RequestFailure(f"For {which}, {reason}")
