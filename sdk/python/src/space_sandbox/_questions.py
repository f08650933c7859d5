"""Puts the requests that wait for an approval or a secret to the callbacks of this process."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from ._wire import Operation
from .errors import NotFoundError, RateLimitedError, SpaceError, UnavailableError
from .types import Answer, Approval, SecretRequest
from .values import Secret

T = TypeVar("T")
Approver: TypeAlias = Callable[[Approval], Answer | Awaitable[Answer]]
Credentials: TypeAlias = Callable[[SecretRequest], str | Secret | None | Awaitable[str | Secret | None]]
Call: TypeAlias = Callable[[Operation, Mapping[str, Any], Mapping[str, str]], Any]

AWAIT = Operation("POST", "/v1/questions", True)
ANSWER = Operation("POST", "/v1/approvals/{approval}", True)
PROVIDE = Operation("POST", "/v1/questions/{question}", True, ("valid_for",))
RETRY_SECONDS = 0.25

log = logging.getLogger("space_sandbox")


@dataclass
class Hooks:
    approver: Approver | None
    credentials: Credentials | None
    loop: asyncio.AbstractEventLoop | None = None
    """Where a callback that is a coroutine runs."""

    def result(self, outcome: T | Awaitable[T]) -> T:
        if not inspect.isawaitable(outcome):
            return outcome

        async def wait() -> Any:
            return await outcome

        result: T
        result = (
            asyncio.run_coroutine_threadsafe(wait(), self.loop).result() if self.loop else asyncio.run(wait())
        )
        return result


class Questions:
    """Each question gets a thread, so that a person who is slow to answer holds up no other."""

    def __init__(self, hooks: Hooks, call: Call, closed: threading.Event) -> None:
        self._hooks = hooks
        self._call = call
        self._closed = closed
        self._wanted = {"approvals": hooks.approver is not None, "secrets": hooks.credentials is not None}
        self._open: set[str] = set()

    def register(self) -> None:
        """Fails if the key's role is too low. From now on, a request for a secret waits for this process."""
        if any(self._wanted.values()):
            self._call(AWAIT, self._wanted, {})

    def start(self) -> None:
        if any(self._wanted.values()):
            threading.Thread(target=self._poll, name="space-questions", daemon=True).start()

    def _poll(self) -> None:
        while not self._closed.is_set():
            try:
                questions = self._call(AWAIT, {**self._wanted, "known": list(self._open)}, {})["items"]
            except (SpaceError, RuntimeError):  # httpx raises the second once it is closed.
                self._closed.wait(RETRY_SECONDS)
                continue
            found = {body["id"]: (kind, body) for it in questions for kind, body in it.items()}
            known, self._open = self._open, set(found)
            for kind, body in (found[id] for id in self._open - known if not self._closed.is_set()):
                target = self._decide if kind == "approval" else self._provide
                threading.Thread(target=target, args=[body], name="space-answer", daemon=True).start()

    def _decide(self, approval: Approval) -> None:
        assert self._hooks.approver
        try:
            answer = self._hooks.result(self._hooks.approver(approval))
            if answer not in ("approve", "always", "deny"):
                raise ValueError(f'an approver returns "approve", "always" or "deny", and not {answer!r}')
        except Exception:
            log.exception("the approver failed, so the request is denied")
            answer = "deny"
        reply = {"approval": approval["id"], "answer": answer}
        self._deliver(approval["id"], ANSWER, reply, {"space-namespace": approval["namespace"]})

    def _provide(self, question: Mapping[str, Any]) -> None:
        assert self._hooks.credentials
        reply = {"question": question["id"]}
        try:
            match self._hooks.result(self._hooks.credentials(question["request"])):
                case Secret(value, valid_for):
                    reply |= {"value": value, "valid_for": valid_for}
                case str() | None as text:
                    reply["value"] = text
                case _:
                    raise TypeError("a provider of credentials returns text, a Secret or None")
        except Exception as error:
            log.exception("the provider of credentials failed")
            # Its text may have a secret in it, and the guest is told why its request failed.
            reply["error"] = {"kind": "unavailable", "message": f"its provider raised {type(error).__name__}"}
        self._deliver(question["id"], PROVIDE, reply, {})

    def _deliver(
        self, id: str, operation: Operation, reply: Mapping[str, Any], headers: dict[str, str]
    ) -> None:
        while id in self._open and not self._closed.is_set():
            try:
                self._call(operation, reply, headers)
            except (UnavailableError, RateLimitedError):
                self._closed.wait(RETRY_SECONDS)
                continue
            except NotFoundError:
                log.debug("%s was answered by another, or given up", id)
            except SpaceError as error:
                log.warning("the answer to %s was not taken: %s", id, error)
            return
