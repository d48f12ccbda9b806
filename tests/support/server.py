"""A mock provider on loopback that serves five wire formats, counts tokens and injects faults."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar

import dspy

from tests.support import fakes

API_KEY = "sk-loopback-0123456789abcdef"
WIRE_FORMATS = {  # model name, api_base path, other LM settings
    "chat": ("openai/gpt-4o-mini", "/v1", {"model_type": "chat"}),
    "responses": ("openai/gpt-4o-mini", "/v1", {"model_type": "responses"}),
    "anthropic": ("anthropic/claude-haiku-4-5", "", {}),
    "gemini": ("gemini/gemini-2.5-flash", "/v1beta", {}),
    "ollama": ("ollama_chat/fake", "", {}),
}


@dataclass(frozen=True)
class Fault:
    status: int = 0  # 0 closes the connection with no reply
    code: str = ""
    message: str = "Something went wrong."
    retry_after: float | None = None
    stall: bool = False  # wait for the client's timeout first


RATE_LIMIT = Fault(429, "rate_limit_exceeded", "Rate limit reached.", retry_after=0.01)
SERVER_ERROR = Fault(500, "server_error")
OVERLOADED = Fault(503, "overloaded")
DISCONNECT = Fault()
TIMEOUT = Fault(stall=True)
INVALID_KEY = Fault(401, "invalid_api_key", f"Incorrect API key provided: {API_KEY}")
QUOTA_EXCEEDED = Fault(429, "insufficient_quota", "You exceeded your current quota.")
PAYMENT_REQUIRED = Fault(402, "payment_required")
MODEL_NOT_FOUND = Fault(404, "model_not_found", "The model does not exist.")
CONTEXT_OVERFLOW = Fault(400, "context_length_exceeded", "This model's maximum context length is 8192 tokens.")
UNCODED_CONTEXT_OVERFLOW = Fault(400, "", "This model's maximum context length is 8192 tokens.")
REFUSED = Fault(400, "", f"The account of {API_KEY} may not send this.")


class MockServer(ThreadingHTTPServer):
    """`fault(request_number, prompt)` may return a Fault to inject. `answered` lists the billed prompts."""

    request_queue_size = 256
    addresses: ClassVar[set] = set()  # of every server started

    def __init__(self, script=fakes.solve_or_write, *, delay=0.0, usage=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.addresses.add(self.server_address)
        self.script, self.delay, self.usage = script, delay, usage
        self.fault = lambda request_number, prompt: None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.answered = [], []
        self.tokens = [0, 0]
        self.in_flight = 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        with suppress(ConnectionError):  # some tests kill the client process
            raise

    def make_lm(self, engine="lm15", wire="chat", **options):
        return dspy.LM(**self.get_lm_settings(engine, wire) | options)

    def get_lm_settings(self, engine="lm15", wire="chat"):
        model, path, settings = WIRE_FORMATS[wire]
        if engine == "lm15" and wire in ("anthropic", "ollama"):
            path = "/v1"
        return {
            "model": model,
            "engine": engine,
            "api_base": self.url + path,
            "api_key": API_KEY,
            "cache": False,
        } | settings


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.endswith("/api/show"):  # LiteLLM asks Ollama about the model
            return self._send_json(200, {"template": "", "model_info": {}})
        prompt = "\n".join(text for part in _PROMPT_PARTS for text in _extract_texts(body.get(part)))
        with server.lock:
            server.requests.append((self.path, body))
            server.in_flight += 1
            fault = server.fault(len(server.requests), prompt)
        time.sleep(server.delay)
        with server.lock:
            server.in_flight -= 1
        return self._send_fault(fault) if fault else self._send_completion(body.get("model", "fake"), prompt)

    def _send_completion(self, model, prompt):
        server, text = self.server, self.server.script(prompt)
        input_tokens, output_tokens = len(prompt) // 3, len(text) // 3 + 1  # differs from the package's estimate
        with server.lock:
            server.answered.append(prompt)
            server.tokens = [server.tokens[0] + input_tokens, server.tokens[1] + output_tokens]
        format_response = next(
            formatter for suffix, formatter in _FORMATTERS_BY_PATH.items() if self.path.split("?")[0].endswith(suffix)
        )
        reply, usage = format_response(text, input_tokens, output_tokens)
        self._send_json(200, {"id": "1", "model": model, **reply, **(usage if server.usage else {})})

    def _send_fault(self, fault):
        if fault.stall:
            self.rfile.read(1)
        if not fault.status:
            self.close_connection = True
            return
        error = {"message": fault.message, "type": fault.code or "invalid_request_error", "code": fault.code or None}
        self._send_json(fault.status, {"error": error}, fault.retry_after)

    def _send_json(self, status, body, retry_after=None):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if retry_after is not None:
            self.send_header("Retry-After", str(retry_after))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def _extract_texts(value):
    if isinstance(value, dict):
        value = [value.get(name) for name in ("content", "parts", "text")]
    if isinstance(value, list):
        return [text for item in value for text in _extract_texts(item)]
    return [value] if value else []


def _format_chat(text, input_tokens, output_tokens):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    return {"object": "chat.completion", "created": 1, "choices": [choice]}, {"usage": usage}


def _format_responses(text, input_tokens, output_tokens):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed", "content": content}
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens, "total_tokens": input_tokens + output_tokens}
    return {"object": "response", "created_at": 1, "status": "completed", "output": [message]}, {"usage": usage}


def _format_anthropic(text, input_tokens, output_tokens):
    reply = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    cached = {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    return reply | {"stop_reason": "end_turn"}, {"usage": usage | cached}


def _format_gemini(text, input_tokens, output_tokens):
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "finishReason": "STOP"}
    usage = {
        "promptTokenCount": input_tokens,
        "candidatesTokenCount": output_tokens,
        "totalTokenCount": input_tokens + output_tokens,
    }
    return {"candidates": [candidate]}, {"usageMetadata": usage}


def _format_ollama(text, input_tokens, output_tokens):
    reply = {"message": {"role": "assistant", "content": text}, "done": True, "done_reason": "stop"}
    return reply, {"prompt_eval_count": input_tokens, "eval_count": output_tokens}


_PROMPT_PARTS = ("system", "instructions", "systemInstruction", "system_instruction", "messages", "input", "contents")
_FORMATTERS_BY_PATH = {
    "/chat/completions": _format_chat,
    "/responses": _format_responses,
    "/messages": _format_anthropic,
    ":generateContent": _format_gemini,
    "/api/chat": _format_ollama,
}
