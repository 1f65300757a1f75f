"""What `LLM` and `AsyncLLM` share: starting and stopping the engine, and turning prompts into requests."""

import difflib
import itertools
import logging
import random
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from numbers import Integral
from reprlib import repr as brief
from typing import Any, Self

from nebulasd import checks, vllm_names
from nebulasd.jobs import Router
from nebulasd.model.checkpoint.hub import fetch_tokenizer, has_tokenizer
from nebulasd.model.step.grammar import with_stop_ids
from nebulasd.output import Continuation, Output
from nebulasd.params import SamplingParams, model_defaults, tenant_of, to_sampling
from nebulasd.results import Result
from nebulasd.runtime.client import EngineError
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.messages import Request
from nebulasd.scheduler.records.stats import Stats, WorkerInfo
from nebulasd.structured.grammars import GrammarCompiler
from nebulasd.structured.params import FIELD, read_structured, thinking_rules
from nebulasd.text.chat import read_messages
from nebulasd.text.template import read_template
from nebulasd.text.tokenizer import ChatPrompt, Tokenizer

Prompts = str | Sequence[int] | Iterable[str | Sequence[int]]
Params = SamplingParams | Sequence[SamplingParams] | None
Messages = Sequence[Mapping[str, Any]]

log = logging.getLogger("nebulasd")


class Frontend:
    _blocking = False  # whether a call occupies its thread until the results are in

    def __init__(self, target: str | None = None, draft: str | type | None = None, **options: Any) -> None:
        """Start an engine and wait until it is ready. The keywords are fields of `Options`, or vLLM's."""
        options = vllm_names.engine_keywords({"target": target, "draft": draft, **options})
        _check_names(options)
        self._router = Router(Options(**options), self._blocking)
        self._closing = ExitStack()
        self._closing.callback(self._router.close)
        self._finalizer = weakref.finalize(self, self._closing.close)
        self._client = self._router.client
        self._ids = itertools.count()
        self.options = self._client.options
        self._seeds = random.Random(str(self.options.seed))
        try:
            self._config = self.options.target_config()
            self._defaults = model_defaults(self._config.generation)
            self.tokenizer = _load_tokenizer(self.options)
            self._client.wait_ready()
        except BaseException:
            self.close()
            raise
        self.max_model_len = self._client.max_len
        self._end_ids = self._config.eos_ids
        if self.tokenizer:
            self._end_ids = self.tokenizer.end_ids(self._end_ids, self._config.vocab_size)
        size = max(self._config.vocab_size, self.tokenizer.size if self.tokenizer else 0)
        self._grammars = GrammarCompiler(self.options.tokenizer_source, size, self._end_ids)
        self._closing.callback(self._grammars.close)

    def close(self) -> None:
        """Stop every process of the engine. Calls still in progress raise `EngineError`."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def error(self) -> EngineError | None:
        """Why the engine died, if it has."""
        return self._client.error

    def stats(self) -> Stats:
        """Return the engine's totals since it started, and the current state of its queue."""
        return self._client.stats()

    def workers(self) -> list[WorkerInfo]:
        return self._client.workers()

    def get_tokenizer(self) -> Any:
        """Return the tokenizer in use, as transformers loads it."""
        return self._need_tokenizer("get_tokenizer").for_users

    def encode(self, prompt: str | Sequence[int], *, add_special_tokens: bool = True) -> list[int]:
        """Return the validated token ids of a raw prompt."""
        self._router.check_process()
        if isinstance(prompt, ChatPrompt):
            return self._check_ids("messages", prompt, "at least ")
        if not isinstance(prompt, str):
            ids = _plain(prompt)
            if not isinstance(ids, list | tuple | range):
                raise checks.bad("prompt", f"must be a string or a list of token ids, not {brief(prompt)}")
            return self._check_ids("prompt", ids)
        if not checks.text("prompt", prompt):
            raise checks.bad("prompt", "is empty")
        ids = self._need_tokenizer("a text prompt").encode(prompt, self.max_model_len, add_special_tokens)
        return self._check_ids("prompt", ids, "at least ")

    def encode_chat(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """Return the validated token ids of a conversation, ready for the assistant's turn."""
        self._router.check_process()
        tokenizer = self._need_tokenizer("chat")
        limit = self.max_model_len
        ids = tokenizer.encode_chat(read_messages(messages, limit), tools, chat_template_kwargs, limit)
        self._check_ids("messages", ids, "at least ")
        return ids

    def prepare(
        self, prompts: Prompts, params: Params, add_special_tokens: bool = True, *, account: int = 0
    ) -> list[Output]:
        """Validate the prompts and return `n` outputs for each, without submitting any to the engine.

        Under load, each `account` gets an equal share of the engine.
        """
        checks.boolean("add_special_tokens", add_special_tokens)
        batch = _as_batch(prompts)
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(batch)
        if not isinstance(params, Sequence) or not all(isinstance(each, SamplingParams) for each in params):
            raise ValueError(f"params must be a SamplingParams or a list of them, not {brief(params)}")
        if len(params) != len(batch):
            raise ValueError(f"there are {len(batch)} prompts but {len(params)} SamplingParams")
        outputs: list[Output] = []
        for place, (prompt, each) in enumerate(zip(batch, params)):
            try:
                ids = self.encode(prompt, add_special_tokens=add_special_tokens)
                outputs += self._outputs(len(outputs), prompt, ids, each, account)
            except checks.BadField as error:
                where = f" (at index {place})" if len(batch) > 1 else ""
                raise type(error)(error.field, f"{error}{where}") from None
        return outputs

    def _encode_chats(self, conversations: Any, **template: Any) -> list[list[int]]:
        batch = checks.items("conversations", conversations)
        if batch and isinstance(batch[0], Mapping):
            batch = [batch]
        return [self.encode_chat(messages, **template) for messages in batch]

    def _with_prompts(self, results: list[Result]) -> list[Result]:
        """Set each chat result's `prompt` to the text that the chat template rendered."""
        return [
            replace(result, prompt=self._need_tokenizer("chat").decode(result.prompt_token_ids))
            for result in results
        ]

    def _outputs(
        self, first: int, prompt: object, ids: list[int], params: SamplingParams, account: int
    ) -> Iterator[Output]:
        chat = prompt if isinstance(prompt, ChatPrompt) else None
        if grammar := self._grammar(params, chat):  # a stop string could only cut a valid output short
            params = replace(params, stop=None)
        if chat:
            starts_text = not chat.continues
        else:
            starts_text = self.tokenizer is not None and all(id in self.tokenizer.special for id in ids)
        for choice in range(params.n):
            request = replace(self._request(ids, params, choice, grammar), account=account)
            yield Output(
                first + choice,
                request,
                params,
                self.tokenizer,
                thinking=chat.thinking if chat else None,
                prompt=prompt if isinstance(prompt, str) else None,
                verifier=self.options.custom_verifier,
                starts_text=starts_text and not grammar,
                continuation=self._continuation(request, params, chat),
            )

    def _continuation(
        self, request: Request, params: SamplingParams, chat: ChatPrompt | None
    ) -> Continuation | None:
        """Prepare the request that writes the answer if the reasoning uses up its token budget."""
        if params.thinking_token_budget is None:
            return None
        if chat is None:
            raise checks.bad("thinking_token_budget", "is for a chat, since a raw prompt has no reasoning")
        tokenizer = self._need_tokenizer("chat")
        closing = tokenizer.encode(
            f"\n{tokenizer.reasoning_format.closings[0]}\n\n", self.max_model_len, False
        )
        return Continuation(
            closing, replace(request, id=self._next_id(), grammar=self._grammar(params, None))
        )

    def _next_id(self) -> int:
        return next(self._ids) % 2**31

    def _grammar(self, params: SamplingParams, chat: ChatPrompt | None) -> str:
        """Compile a request's grammar, if any. If `chat` allows reasoning, that may precede the answer."""
        if params.structured_outputs is None:
            return ""
        with checks.blaming(FIELD):
            thinking = thinking_rules(self._need_tokenizer(FIELD), chat)
        return self._grammars.compile(read_structured(params.structured_outputs), thinking, tenant_of(params))

    def _request(self, ids: list[int], params: SamplingParams, choice: int, grammar: str) -> Request:
        if params.stop:
            self._need_tokenizer("stop")
        room = self.max_model_len - len(ids)
        wanted = [count for count in (params.logprobs, params.prompt_logprobs) if count is not None]
        stop_ids = set(self._end_ids if grammar or not params.ignore_eos else ())
        if not grammar:  # a grammar carries its own stop ids, which count only where it may end
            stop_ids.update(params.stop_token_ids or ())
        sampling = to_sampling(params, self._defaults, choice, self._config.vocab_size, self.max_model_len)
        if params.seed is None and self.options.seed is not None:
            sampling = replace(sampling, seed=self._seeds.getrandbits(64))
        if params.ignore_eos and grammar:  # generate for as long as the grammar allows
            sampling = replace(sampling, min_tokens=room)
        max_tokens = params.max_tokens or max(self._defaults.max_tokens or room, params.min_tokens)
        return Request(
            id=self._next_id(),
            prompt=ids,
            max_tokens=min(max_tokens, room),
            stop_ids=frozenset(stop_ids),
            sampling=sampling,
            speculate=params.speculate,
            logprobs=max(wanted, default=None),
            prompt_logprobs=params.prompt_logprobs is not None,
            grammar=with_stop_ids(grammar, params.stop_token_ids, params.min_tokens),
            explain=params.explain,
            tenant=tenant_of(params),
        )

    def _check_ids(self, field: str, ids: Sequence[Any], qualifier: str = "") -> list[int]:
        if not ids:
            raise checks.BadField(field, "prompt is empty")
        if len(ids) >= self.max_model_len:
            raise checks.TooLong(
                field,
                f"prompt has {qualifier}{len(ids)} tokens, but prompt plus output must fit in "
                f"{self.max_model_len}; that limit is {self._client.max_len_reason}",
            )
        last = self._config.vocab_size - 1
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= last:
            return list(ids)
        with checks.blaming(field):
            return [checks.integer("prompt token id", id, 0, last) for id in ids]

    def _need_tokenizer(self, purpose: str) -> Tokenizer:
        if self.tokenizer is None:
            raise ValueError(
                f"{purpose} needs a tokenizer, and no tokenizer.json was found for {self.options.target}"
            )
        return self.tokenizer


def _check_names(options: dict[str, Any]) -> None:
    known = [spec.name for spec in fields(Options)]
    for name in options:
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {near[0]}?" if near else f"the options are {', '.join(sorted(known))}"
            raise ValueError(f"unknown option {name}; {hint}")


def _load_tokenizer(options: Options) -> Tokenizer | None:
    name, revision = options.tokenizer_source
    template = options.chat_template and read_template(options.chat_template)
    try:
        folder = fetch_tokenizer(name, revision)
    except ValueError:
        if options.load_format != "dummy" or options.tokenizer:
            raise
        return None
    if has_tokenizer(folder):
        return Tokenizer(name, folder, template)
    if options.tokenizer:
        raise ValueError(f"tokenizer {name} has no tokenizer.json")
    if options.load_format != "dummy":
        log.warning("%s has no tokenizer: prompts must be token ids, and results have no text", name)
    return None


def _plain(value: Any) -> Any:
    """Convert an array or a tensor to lists, and return any other value unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def _as_batch(prompts: Any) -> list[Any]:
    prompts = _plain(prompts)
    if (inner := vllm_names.plain_prompt(prompts)) is not prompts:
        return [inner]
    if isinstance(prompts, str | ChatPrompt):
        return [prompts]
    if not isinstance(prompts, Iterable) or isinstance(prompts, bytes | Mapping):
        raise ValueError(f"prompts must be strings or lists of token ids, not {brief(prompts)}")
    batch = [vllm_names.plain_prompt(prompt) for prompt in prompts]
    return [batch] if batch and isinstance(batch[0], Integral) else batch
