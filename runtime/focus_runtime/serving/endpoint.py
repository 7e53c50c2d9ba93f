"""Greedy answers from a vLLM server."""

import asyncio
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Annotated

from msgspec import Meta, Struct

from focus_runtime.errors import FocusError, ImageError
from focus_runtime.serving.connection import Connection, StatusError, api_url, connect, quoted
from focus_runtime.serving.inputs import Json

log = logging.getLogger(__name__)

# vLLM's words for a prompt that is too long only once the image is in it.
TOO_LONG = re.compile("exceeds model's maximum context length|than the maximum model length")


@dataclass(frozen=True)
class Request:
    chat: Json  # as `chat_request` gives it
    image_tokens: int
    max_tokens: int
    one_sentence: bool = False


@dataclass(frozen=True)
class Completion:
    text: str
    ended: bool  # before its limit
    ids: list[int] | None


class _Model(Struct):
    id: str
    root: str | None = None  # the checkpoint, for which `id` may be any name


class _Models(Struct):
    data: Annotated[list[_Model], Meta(min_length=1)]


class _Message(Struct):
    content: str | None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None
    token_ids: list[int] | None = None


class _Usage(Struct):
    prompt_tokens: int


class _Chat(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    usage: _Usage | None = None
    prompt_token_ids: list[int] | None = None

    @property
    def starts_twice(self) -> bool:
        ids = self.prompt_token_ids or []
        return len(ids) > 1 and ids[0] == ids[1]


class Endpoint:
    def __init__(self, url: str, seconds: float, model: str | None = None) -> None:
        """Asks what the server has. `seconds` bounds each request, from connecting to its end."""
        self.url, self._seconds = api_url(url), seconds
        served = asyncio.run(self._find(model))
        self.model, self.checkpoint = served.id, served.root
        self._overrides: Json = {}

    def __str__(self) -> str:
        return f"{quoted(self.model)} at {self.url}"

    def warn_unless_serving(self, source: str) -> None:
        """Any model of the same width answers. A copy may have another name, so none is refused."""
        if self.checkpoint and PurePath(self.checkpoint).name != PurePath(source).name:
            log.warning(
                "The server has %s, and this engine is from %s. Unless they are one model, the "
                "answers mean nothing.",
                quoted(self.checkpoint),
                source,
            )

    def ask(self, requests: Sequence[Request], at_once: int = 1) -> list[Completion | ImageError]:
        """An image that is too long for the model has an error. Any other fault ends them all."""
        return asyncio.run(self._ask_all(requests, at_once))

    async def _find(self, name: str | None) -> _Model:
        async with connect(self.url, self._seconds) as connection:
            try:
                models = (await connection.exchange("models", _Models)).data
            except StatusError as error:
                if name is not None and error.status == 404:  # a gateway need not list them
                    return _Model(name)
                raise
        fitting = [model for model in models if name in (None, model.id)]
        if len({model.root or model.id for model in fitting}) == 1:
            return fitting[0]
        names = quoted(", ".join(model.id for model in models))
        fault = "several models" if fitting else f"no model {name!r}"
        raise FocusError(f"{self.url} has {fault}. Give --served-model one of: {names}.")

    async def _ask_all(
        self, requests: Sequence[Request], at_once: int
    ) -> list[Completion | ImageError]:
        turns = asyncio.Semaphore(at_once)
        async with connect(self.url, self._seconds) as connection:

            async def in_turn(request: Request) -> Completion | ImageError:
                async with turns:
                    try:
                        return await self._ask(connection, request)
                    except StatusError as error:
                        if TOO_LONG.search(str(error)):
                            return ImageError(str(error))
                        raise

            tasks = [asyncio.create_task(in_turn(request)) for request in requests]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _ask(self, connection: Connection, request: Request) -> Completion:
        body = request.chat | self._overrides
        body |= {"model": self.model, "temperature": 0, "return_token_ids": True}
        body |= {"max_tokens": request.max_tokens}
        body |= {"stop": ["."], "include_stop_str_in_output": True} if request.one_sentence else {}
        chat = await connection.exchange("chat/completions", _Chat, body)
        if body["add_special_tokens"] and chat.starts_twice:
            # The server's template writes the start token, which a published layout cannot know.
            self._overrides = {"add_special_tokens": False}
            return await self._ask(connection, request)
        if chat.usage and chat.usage.prompt_tokens < request.image_tokens:
            raise FocusError(
                f"{self.url} left the image out: it read {chat.usage.prompt_tokens} tokens, and "
                f"the image alone has {request.image_tokens}. Check that it is vLLM."
            )
        choice = chat.choices[0]
        if choice.finish_reason not in (None, "stop", "length"):
            reason = quoted(str(choice.finish_reason))
            raise FocusError(f"{self.url} gave up on an answer: {reason}. See the server's log.")
        text = (choice.message.content or "").strip()
        return Completion(text, choice.finish_reason != "length", choice.token_ids)
