"""A mock of `vllm serve`. It accepts one draft a round for code, and otherwise none."""

import json
import os
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from vllm import DEPTH, FAULT, FLAGS, note, report, start

totals = {"replies": 0, "accepted": 0}


def events(body, tokens):
    text = "reply"
    if "response_format" in body:
        reply = {"title": "", "topic": "code", "answer": "", "confidence": 1, "needs_sources": True}
        text = json.dumps(reply | ({"topic": "none"} if FAULT == "bad-json" else {}))
    yield json.dumps({"choices": [{"delta": {"role": "assistant"}}], "prompt_token_ids": [1]})
    # A chunk may hold several tokens.
    for part, ids, reason in ((text[:2], tokens[:1], None), (text[2:], tokens[1:], "stop")):
        choice = {"delta": {"content": part}, "token_ids": ids, "finish_reason": reason}
        yield json.dumps({"choices": [choice]})
    yield json.dumps({"choices": [], "usage": {"completion_tokens": len(tokens)}})
    yield "[DONE]"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(
            f'vllm:spec_decode_num_drafts_total{{engine="0"}} {4.0 * totals["replies"]}\n'
            f'vllm:spec_decode_num_drafts_created{{engine="0"}} 1.7e9\n'
            f'vllm:spec_decode_num_accepted_tokens_total{{engine="0"}} {totals["accepted"]}\n'
        )

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("method", "").startswith("bench_"):
            note("call", body["method"])
            if FAULT == "no-count":
                return self.answer("no supported MoE router", 500)
            return self.answer(json.dumps({"results": [{"experts": 19.5, "tokens": 1 + DEPTH}]}))
        if self.path == "/collective_rpc":
            counts = report(4 * totals["replies"], totals["replies"])
            return self.answer(json.dumps({"results": [counts]}))
        note("request", body)
        prompt = body["messages"][0]["content"] if "messages" in body else ""
        if FAULT == "no-logprobs" and body.get("logprobs"):
            return self.answer("logprobs are off", 400)
        if FAULT == "die" and "code" in prompt:
            print("(EngineCore pid=7) ERROR [core.py:1] RuntimeError: CUDA error", flush=True)
            os._exit(1)
        if FAULT == "stall" and body.get("repetition_penalty") != 1:
            time.sleep(600)
        if FAULT == "refuse" and "code" in prompt:
            return self.answer("the prompt is too long", 400)
        totals["replies"] += 1
        totals["accepted"] += 4 * ("code" in prompt)
        tokens = [7, 8, 0 if FAULT == "wrong" else 9]
        self.answer("".join(f"data: {event}\n\n" for event in events(body, tokens)))

    def answer(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())


start()
ThreadingHTTPServer((FLAGS["host"], int(FLAGS["port"])), Handler).serve_forever()
