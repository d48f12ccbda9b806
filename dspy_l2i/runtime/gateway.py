"""The single path of paid calls: reserve budget, send or replay, and record."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from threading import Condition, Event, Lock
from typing import Any
from weakref import WeakValueDictionary

import dspy
from pydantic import TypeAdapter

from dspy_l2i.dspy_compat import CallResult, LMCall, load_result
from dspy_l2i.program.credentials import CredentialRedactor
from dspy_l2i.runtime import pricing
from dspy_l2i.runtime.budget import Spend
from dspy_l2i.runtime.cost import Cost
from dspy_l2i.runtime.interception import CallAborted
from dspy_l2i.runtime.model_client import ModelClient, compute_endpoint_hash
from dspy_l2i.runtime.response_store import ResponseStore
from dspy_l2i.runtime.retry import InputError, OutageError, RetryPolicy, Timing, is_timeout

MAX_PROMPT_SHARE = 0.1  # of a cap on tokens or dollars
_USAGE_ADAPTER = TypeAdapter(pricing.CallUsage)

type CallOutcome = tuple[CallResult | dspy.LMError, Cost]  # an error here concerns one input, and not the run


class OversizedPromptError(dspy.ContextWindowExceededError):  # type: ignore[misc]
    """The cap refused this prompt, although the model might have answered it."""


@dataclass
class _ModelState:
    client: ModelClient
    retry_policy: RetryPolicy
    price: pricing.Price | None
    max_cost: Cost = Cost()  # of one sample
    max_reply_tokens: float | None = None


class LMGateway:
    """Enforces `limits`. `spent` counts each distinct request once, whether it is paid for, cached or replayed.

    A rerun therefore takes the same path as the first run, and a request that two candidates share is paid for once.
    """

    def __init__(self, limits: Cost, store: ResponseStore, timing: Timing, start_time: float) -> None:
        self.limits, self.store = limits, store
        self.spend_by_model: dict[str, Spend] = defaultdict(Spend)
        self.redactor = CredentialRedactor()
        self.failure: BaseException | None = None
        self.counted_keys: set[str] = set()
        self._timing, self._start_time = timing, start_time
        self._spent = self._reserved_total = Cost()
        self._reservation_count = 0
        self._models: dict[tuple[str, ...], _ModelState] = {}  # by model name, endpoint hash and an engine's own price
        self._first_endpoints: dict[str, str] = {}  # by model name
        self._request_locks: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._closed = Event()
        self._condition = Condition()

    @property
    def spent(self) -> Cost:
        return replace(self._spent, seconds=self._timing.clock() - self._start_time)

    @property
    def margin(self) -> Cost:
        """The amount that must remain for the last call of a batch to be admitted."""
        costs = [replace(each.max_cost, calls=0, seconds=each.client.latency) for each in list(self._models.values())]
        return Cost().combine(max, Cost(), *costs)

    def close(self, failure: BaseException | None = None) -> None:
        """Refuse all further calls. The first `failure` is the one that the compile raises."""
        with self._condition:
            self.failure = self.failure or failure
            self._closed.set()
            self._condition.notify_all()

    def wait_until_idle(self) -> None:
        """Wait until the replies to the calls in flight are stored."""
        with self._condition:
            self._condition.wait_for(lambda: not self._reservation_count)

    def compute_key(self, owner: str, call: LMCall) -> str:
        """Return the hash under which replies to `call` are stored."""
        endpoint = compute_endpoint_hash(call)
        if self.store.format == 1 and self._first_endpoints.setdefault(call.lm.model, endpoint) == endpoint:
            endpoint = ""  # the keys of format 1 do not include the server
        parts = [owner, *call.get_key_parts(), *filter(None, [endpoint])]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]

    def execute_call(self, key: str, owner: str, call: LMCall, reserved: Cost) -> CallOutcome:
        """Return the reply to `call` and its cost, leaving `reserved` of the budget unspent.

        Raises:
            CallAborted: The budget is exhausted, or the gateway is closed.
        """
        try:
            with self._condition:
                request_lock, model = self._request_locks.setdefault(key, Lock()), self._get_model(call)
            with request_lock:
                if (record := self.store.get(key)) is not None:
                    return self._replay(key, record, model, call, reserved)
                send = partial(self._send, model, reserved)
                return model.retry_policy.run(call, owner, partial(send, call, key), send)
        except InputError as error:
            return error.args[0], Cost()
        except Exception as error:
            self.close(failure := error.args[0] if isinstance(error, OutageError) else error)
            raise CallAborted from failure

    def get_usage(self, key: str) -> pricing.CallUsage:
        """Return the usage of the reply that is stored under `key`."""
        return _USAGE_ADAPTER.validate_python(self.store.get(key)["bill"])

    def _get_model(self, call: LMCall) -> _ModelState:
        self.redactor.add_settings(call.settings)
        endpoint, deadline = compute_endpoint_hash(call), self._start_time + self.limits.seconds

        def check_open() -> None:
            if self._closed.is_set() or self._timing.clock() > deadline:
                raise CallAborted

        if (key := (call.lm.model, endpoint, str(pricing.get_engine_price(call.lm)))) not in self._models:
            client = ModelClient(endpoint, self._timing.clock, check_open)
            policy = RetryPolicy(self._timing, self._closed, lambda: deadline - client.latency)
            self._models[key] = _ModelState(client, policy, pricing.get_price(call.lm, self.limits))
        return self._models[key]

    def _replay(
        self, key: str, record: dict[str, Any], model: _ModelState, call: LMCall, reserved: Cost
    ) -> CallOutcome:
        with self.store.translate_decode_errors(key):
            usage = _USAGE_ADAPTER.validate_python(record["bill"])
            result = dspy.LMInvalidRequestError(record["blocked"]) if "blocked" in record else load_result(record)
            if "blocked" not in record and len(result.responses) != call.sample_count:
                raise ValueError(f"it has {len(result.responses)} replies")
        if key not in self.counted_keys:
            with self._reserve(model, call, reserved):
                self._charge(key, model, call, usage, is_paid=False)
        if "blocked" not in record:
            model.retry_policy.probe = model.retry_policy.probe or call.disable_cache()
        return result, usage.to_cost(call.sample_count)

    def _send(self, model: _ModelState, reserved: Cost, call: LMCall, key: str | None = None) -> CallOutcome:
        """Make one attempt, and store its reply under `key` if there is one."""
        with self._reserve(model, call, reserved):
            try:
                result = model.client.send(call)
                usage, record = pricing.compute_usage(call, result, model.price), _dump_result(result)
                is_paid, model.retry_policy.probe = not result.cache_hit, call.disable_cache()
            except dspy.LMError as error:
                if is_timeout(error):
                    with self._condition:
                        self.spend_by_model[call.lm.model].timed_out_attempts += 1
                if not _is_blocked_reply(error):
                    raise
                result, is_paid, record = error, True, {"blocked": self.redactor.redact(str(error))}
                usage = pricing.compute_usage(call, None, model.price)
            self._charge(key, model, call, usage, is_paid=is_paid)
            if key:
                self.store.put(key, record | {"bill": asdict(usage)})
        return result, usage.to_cost(call.sample_count)

    @contextmanager
    def _reserve(self, model: _ModelState, call: LMCall, reserved: Cost) -> Iterator[None]:
        """Reserve the expected cost of `call`. If only other reservations prevent that, wait for their actual cost."""
        prompt_tokens = pricing.estimate_prompt_tokens(call.request)
        # One very large example would use up the cap, or abort every batch that contains it.
        max_cost = replace(self.limits * MAX_PROMPT_SHARE, calls=1)
        if pricing.compute_cost(model.price, prompt_tokens, 0).exceeds(max_cost):
            message = (
                f"A prompt of about {prompt_tokens:,} tokens would take over {MAX_PROMPT_SHARE:.0%} of the budget."
            )
            raise InputError(OversizedPromptError(model=call.lm.model, message=message))
        with self._condition:
            while True:
                reply_tokens = model.max_reply_tokens or pricing.estimate_reply_tokens(call.request)
                cost = pricing.compute_cost(model.price, prompt_tokens, reply_tokens).combine(max, model.max_cost)
                cost, available = cost * call.sample_count, self.limits - reserved - self.spent
                if self._closed.is_set() or replace(cost, seconds=model.client.latency).exceeds(available):
                    raise CallAborted
                if not self._reservation_count or not (self._reserved_total + cost).exceeds(available):
                    break
                self._condition.wait()
            self._reservation_count, self._reserved_total = self._reservation_count + 1, self._reserved_total + cost
        try:
            yield
        finally:
            with self._condition:
                self._reservation_count, self._reserved_total = self._reservation_count - 1, self._reserved_total - cost
                self._condition.notify_all()

    def _charge(
        self, key: str | None, model: _ModelState, call: LMCall, usage: pricing.CallUsage, *, is_paid: bool
    ) -> None:
        cost = usage.to_cost(call.sample_count)
        with self._condition:
            self._spent += cost
            if key:
                self.counted_keys.add(key)
            model.max_cost = model.max_cost.combine(max, cost / call.sample_count)
            model.max_reply_tokens = max(model.max_reply_tokens or 0, usage.received / call.sample_count)
            spend = self.spend_by_model[call.lm.model]
            if not is_paid:
                spend.cached_calls += call.sample_count
                return
            spend.calls += call.sample_count
            spend.input_tokens += usage.sent
            spend.output_tokens += usage.received
            spend.usd = None if spend.usd is None or usage.usd is None else spend.usd + usage.usd
            spend.tokens_estimated |= usage.estimated


def _is_blocked_reply(error: dspy.LMError) -> bool:
    """Return whether the provider processed and billed the request, and then withheld the reply, as Gemini does."""
    return isinstance(error, dspy.LMInvalidRequestError) and bool(error.provider_code) and (error.status or 200) < 400


def _dump_result(result: CallResult) -> dict[str, Any]:
    """Serialize `result` without the provider's raw data, which can echo request headers."""
    record: dict[str, Any] = result.dump()
    for response in record["responses"]:
        response.pop("provider_data", None)
    return record
