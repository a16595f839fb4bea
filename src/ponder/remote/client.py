"""HTTP with retries. The key goes into one header, and is struck from everything that comes back."""

import json
import os
import random
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx

from ponder.core.errors import PonderError, Unanswered

T = TypeVar("T")

TRANSIENT = {408, 409, 425, 429, 500, 502, 503, 504, 529}
FIRST_WAIT, LONGEST_WAIT, LONGEST_RETRY_AFTER = 0.5, 30, 600  # seconds
# OpenAI's variable may hold a key for OpenAI, which no other service should see.
OPENAI_KEY_HOSTS = {"api.openai.com", "localhost", "127.0.0.1", "::1"}
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class Client:
    def __init__(self, url: str, retries: int, timeout: float) -> None:
        self.url, self.retries = url, retries
        usual = os.environ.get("OPENAI_API_KEY", "") if urlsplit(url).hostname in OPENAI_KEY_HOSTS else ""
        self._key = (os.environ.get("PONDER_API_KEY") or usual).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise PonderError("The API key in the environment has characters that no key has.")
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            limits=httpx.Limits(max_connections=None),  # the callers' threads bound them
        )
        self._resume_at = 0.0

    def close(self) -> None:
        self._http.close()

    def call(self, path: str, body: Any, read: Callable[[Any], T]) -> Generator[T, None, None]:
        """What `read` makes of the response, or of each event of a stream. It may raise on what is malformed."""
        for attempt in range(self.retries + 1):
            time.sleep(max(0, self._resume_at - time.monotonic()))
            started = False
            try:
                with closing(self._once(path, body)) as events:
                    for value in map(read, events):
                        started = True
                        yield value
                return
            except Unanswered as error:
                failure = error
            except httpx.HTTPError as error:
                failure = self._failure(path, f"cannot be reached ({error or type(error).__name__})")
            except _MALFORMED as error:
                failure = self._failure(path, f"sent a reply that cannot be used ({error!r:.200})")
            if started or attempt == self.retries or failure.status not in (None, *TRANSIENT):
                raise failure
            time.sleep(min(FIRST_WAIT * 2**attempt, LONGEST_WAIT) * random.uniform(0.5, 1))

    def _once(self, path: str, body: Any) -> Generator[Any, None, None]:
        with self._http.stream("GET" if body is None else "POST", self.url + path, json=body) as response:
            if not response.is_success:
                # The server speaks for all requests, so all threads wait.
                self._resume_at = max(self._resume_at, time.monotonic() + _retry_after(response))
                response.read()
                status, said = response.status_code, self._strike(response.text).strip()[:300]
                cure = " Set PONDER_API_KEY to its key." if status in (401, 403) else ""
                raise self._failure(path, f"answered {status}: {said}{cure}", status)
            if "event-stream" not in response.headers.get("content-type", ""):
                yield json.loads(self._clean(response.read().decode()))
                return
            # httpx would also split at characters such as U+2028, which JSON may hold as they are.
            rest = b""
            for chunk in response.iter_bytes():
                *lines, rest = (rest + chunk).split(b"\n")
                for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    if data != b"[DONE]":
                        yield json.loads(self._clean(data.decode()))

    def _failure(self, path: str, what: str, status: int | None = None) -> Unanswered:
        return Unanswered(f"{self.url}{path} {self._strike(what)}", status)

    def _clean(self, text: str) -> str:
        # A placeholder such as "anything" is no secret, and striking it would change replies.
        return self._strike(text) if len(self._key) >= 16 else text

    def _strike(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) > 3 else text


def _retry_after(response: httpx.Response) -> float:
    value = response.headers.get("retry-after", "")
    with suppress(ValueError):
        seconds = float(value) if value[:1].isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
        return min(seconds, LONGEST_RETRY_AFTER)
    return 0
