"""The Python API: one engine, driven by blocking calls or from an event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing, closing
from queue import SimpleQueue
from typing import Any, Self

from tqdm import tqdm

from nebulasd.frontend import Frontend, Messages, Params, Prompts, log
from nebulasd.jobs import PendingCall
from nebulasd.output import Output
from nebulasd.results import Chunk, Result
from nebulasd.runtime.client import Client
from nebulasd.vllm_names import call_keywords


class LLM(Frontend):
    """An engine behind blocking calls. Several threads may call it at once."""

    _blocking = True

    def generate(
        self,
        prompts: Prompts,
        params: Params = None,
        *,
        add_special_tokens: bool = True,
        use_tqdm: bool = False,
        **vllm: Any,
    ) -> list[Result]:
        """Return `n` results for each prompt, in the order of the prompts. No chat template is applied."""
        params = call_keywords({"params": params}, vllm)["params"]
        outputs = self.prepare(prompts, params, add_special_tokens)
        with closing(self._run(outputs)) as chunks:
            last: Iterable[Chunk] = (chunk for chunk in chunks if chunk.result)
            return _in_order(list(tqdm(last, total=len(outputs), unit="request") if use_tqdm else last))

    def chat(
        self,
        conversations: Messages | Sequence[Messages] | None = None,
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = False,
        **vllm: Any,
    ) -> list[Result]:
        """Like `generate`, but apply the chat template to one list of messages, or to several lists."""
        ours = dict(conversations=conversations, params=params, chat_template_kwargs=chat_template_kwargs)
        given = call_keywords(ours, vllm)
        params = given.pop("params")
        results = self.generate(self._encode_chats(tools=tools, **given), params, use_tqdm=use_tqdm)
        return self._with_prompts(results)

    def stream(
        self, prompts: Prompts, params: Params = None, *, add_special_tokens: bool = True
    ) -> Generator[Chunk, None, None]:
        """Yield chunks of all the outputs as they grow. Closing the iterator cancels unfinished requests."""
        return self._run(self.prepare(prompts, params, add_special_tokens))

    def resize(self, *, draft_workers: int | None = None, target_workers: int | None = None) -> None:
        """Add or drain workers, even under load, and return once the worker pools have these sizes."""
        self._client.resize(draft_workers, target_workers)

    def _run(self, outputs: list[Output]) -> Generator[Chunk, None, None]:
        inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        job = PendingCall(outputs, inbox.put)
        with self._router.running(job):
            while not job.done:
                self._router.check_process()
                self._router.run_inline(lambda: not inbox.empty())
                inbox.get()()
                yield from job.chunks()


class AsyncLLM(Frontend):
    """`LLM` for asyncio. Cancelling a task cancels its requests. The constructor blocks while models load."""

    _client: Client  # never the inline one

    async def generate(
        self, prompts: Prompts, params: Params = None, *, add_special_tokens: bool = True
    ) -> list[Result]:
        async with aclosing(self.stream(prompts, params, add_special_tokens=add_special_tokens)) as chunks:
            return _in_order([chunk async for chunk in chunks if chunk.result])

    async def chat(
        self,
        conversations: Messages | Sequence[Messages],
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Result]:
        prompts = await self._in_thread(
            self._encode_chats, conversations, tools=tools, chat_template_kwargs=chat_template_kwargs
        )
        return self._with_prompts(await self.generate(prompts, params))

    async def stream(
        self, prompts: Prompts, params: Params = None, *, add_special_tokens: bool = True
    ) -> AsyncGenerator[Chunk, None]:
        outputs = await self._in_thread(self.prepare, prompts, params, add_special_tokens)
        async with aclosing(self.run(outputs)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def run(self, outputs: list[Output]) -> AsyncGenerator[Chunk, None]:
        """Like `stream`, for outputs that `prepare` has already built."""
        arrived = asyncio.Event()
        job = PendingCall(outputs, asyncio.get_running_loop().call_soon_threadsafe, arrived.set)
        with self._router.running(job):
            while not job.done:
                self._router.check_process()
                await arrived.wait()
                arrived.clear()
                for chunk in job.chunks():
                    yield chunk

    async def resize(self, *, draft_workers: int | None = None, target_workers: int | None = None) -> None:
        await self._in_thread(self._client.resize, draft_workers, target_workers)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._in_thread(self.close)

    async def _in_thread(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._router.check_process()
        return await asyncio.to_thread(function, *arguments, **keywords)


def _in_order(last_chunks: list[Chunk]) -> list[Result]:
    results = [chunk.result for chunk in sorted(last_chunks, key=lambda chunk: chunk.index) if chunk.result]
    for index, result in enumerate(results):
        if result.finish_reason == "error":
            log.warning("the request at index %d failed: %s", index, result.error)
    return results
