"""JSON over HTTP, within a time limit, with a message for each way that it fails."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

import httpx2
import msgspec

from focus_runtime.decoding.display import printable
from focus_runtime.errors import FocusError

KEY = "VLLM_API_KEY"
MAX_REPLY = 1 << 24  # bytes: several times the token ids of the longest prompt
MAX_QUOTED = 300  # characters, as a refusal may repeat the whole request
ADDRESS = "Check the address of --endpoint."

Reply = TypeVar("Reply")


class StatusError(FocusError):
    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class _Reason(msgspec.Struct):
    message: str


class _Refusal(msgspec.Struct):
    error: _Reason | str


@dataclass(frozen=True)
class Connection:
    url: str
    seconds: float
    client: httpx2.AsyncClient

    async def exchange(self, path: str, reply: type[Reply], body: object = None) -> Reply:
        """GET, or with a body POST."""
        url = f"{self.url}/{path}"
        try:
            # The library's own limits are for each read, which a server that trickles never meets.
            response, data = await asyncio.wait_for(self._send(url, body), self.seconds)
        except asyncio.TimeoutError:
            raise FocusError(
                f"{url} gave no whole reply within {self.seconds:g} s. Raise --timeout, or check "
                "the server."
            ) from None
        except httpx2.ConnectError as error:
            raise FocusError(
                f"Cannot connect to {self.url}: {quoted(str(error))}. Start the server, or check "
                "the address of --endpoint."
            ) from None
        except httpx2.HTTPError as error:
            reason = quoted(str(error) or type(error).__name__)
            raise FocusError(f"The reply of {url} broke off: {reason}. See its log.") from None
        if not response.is_success:
            raise StatusError(f"{url} {_explained(response, data)}", response.status_code)
        try:
            return msgspec.json.decode(data, type=reply)
        except (ValueError, RecursionError) as error:
            raise FocusError(
                f"The reply of {url} is not the JSON that vLLM gives: {quoted(str(error))}. "
                + ADDRESS
            ) from None

    async def _send(self, url: str, body: object) -> tuple[httpx2.Response, bytes]:
        method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        data = bytearray()
        async with self.client.stream(method, url, content=content) as response:
            async for chunk in response.aiter_raw():
                data += chunk
                if len(data) > MAX_REPLY:
                    raise FocusError(f"The reply of {url} is over {MAX_REPLY >> 20} MB. {ADDRESS}")
        return response, bytes(data)


@asynccontextmanager
async def connect(url: str, seconds: float) -> AsyncIterator[Connection]:
    """No redirect or proxy is followed, so the key goes to `url` alone."""
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if key := _key():
        if not re.fullmatch(r"[!-~]+", key):
            raise FocusError(f"{KEY} has a space, or a character that HTTP cannot carry.")
        headers["Authorization"] = f"Bearer {key}"
    async with httpx2.AsyncClient(
        headers=headers,
        timeout=None,
        follow_redirects=False,
        trust_env=False,
        limits=httpx2.Limits(max_connections=None),
    ) as client:
        yield Connection(url, seconds, client)


def api_url(given: str) -> str:
    """Ending in /v1. A bad one is not repeated, as it may hold a password."""
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(given)
        if url.userinfo or url.query or url.fragment:
            raise FocusError(f"--endpoint takes no user, password or query. Put a key in {KEY}.")
        is_host = re.fullmatch(rb"[\w.:-]+", url.raw_host)
        if url.scheme in ("http", "https") and is_host and 0 <= (url.port or 0) < 1 << 16:
            base = str(url).rstrip("/?#").removesuffix("/chat/completions")
            return base.removesuffix("/v1") + "/v1"
    raise FocusError("--endpoint is an address such as http://localhost:8000.")


def quoted(text: str) -> str:
    """What a server said, as one short line without the key."""
    text = printable(text)
    line = " ".join((text.replace(key, "***") if (key := _key()) else text).split())
    return line.rstrip(".") if len(line) <= MAX_QUOTED else f"{line[:MAX_QUOTED]} [...]"


def _key() -> str:
    return os.environ.get(KEY, "").strip()


def _explained(response: httpx2.Response, data: bytes) -> str:
    status = response.status_code
    if status in (401, 403):
        fault = f"refuses the key in {KEY}" if _key() else "wants an API key"
        return f"{fault} ({status}). Set {KEY} to the server's."
    if 300 <= status < 400:
        target = quoted(response.headers.get("location", "nowhere"))
        return f"redirects to {target}, which is not followed. Give --endpoint the final address."
    try:
        error = msgspec.json.decode(data, type=_Refusal).error
        said = error if isinstance(error, str) else error.message
    except (ValueError, RecursionError):
        said = data.decode(errors="replace")
    reason = quoted(said) or "it gives no reason"
    if "--enable-mm-embeds" in said:
        return (
            "takes no embeddings. Start vLLM with --enable-mm-embeds, if you trust all its clients."
        )
    if status == 404:
        return f"was not found (404): {reason}. Check --endpoint and --served-model."
    if status >= 500:
        return f"failed ({status}): {reason}. See the server's log."
    return f"refuses the request ({status}): {reason}."
