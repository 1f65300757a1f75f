"""One request's output: the engine's updates go in, chunks of text and a result come out."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from nebulasd.model.step.grammar import with_stop_ids
from nebulasd.params import SamplingParams
from nebulasd.results import Chunk, Logprob, RequestStats, Result, Round
from nebulasd.scheduler.messages import Finish, Request, Update
from nebulasd.scheduler.records.speculation import Verdict, source_names
from nebulasd.scores import Scores
from nebulasd.text.detokenizer import Detokenizer
from nebulasd.text.pieces import MarkFinder, Piece, Sections, StopScanner
from nebulasd.text.tokenizer import Tokenizer


class Continuation(NamedTuple):
    """What an output needs to move on to its answer once reasoning has used up `thinking_token_budget`."""

    closing: list[int]  # tokens that end the reasoning
    request: Request  # for the answer; `Output._end_reasoning` sets its prompt, lengths and stop ids


class Output:
    def __init__(
        self,
        index: int,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        thinking: bool | None = None,
        prompt: str | None = None,
        *,
        verifier: str | None = None,
        starts_text: bool = False,
        continuation: Continuation | None = None,
    ) -> None:
        """`thinking` is None for a raw prompt. For a chat it says whether the prompt left reasoning open."""
        self.index = index
        self.request = request
        self.running = request  # the request in the engine: the first one, or its continuation
        self.continuation = continuation
        self.params = params
        self.verifier = verifier
        self._prompt = prompt
        self.scores = Scores(params.logprobs or 0)
        self.prompt_scores = Scores(params.prompt_logprobs or 0)  # from the second token on
        self.lists_logprobs = True  # false if the caller reads `scores`, and needs no `Logprob` lists
        self.taken: list[Piece] = []  # the latest chunk's text, with its hidden tokens and its sections
        self.result: Result | None = None
        self._detokenizer = tokenizer and Detokenizer(tokenizer, params.skip_special_tokens, starts_text)
        self._chat_steps: tuple[MarkFinder, Sections] | None = None
        if tokenizer and thinking is not None:
            self._chat_steps = (
                MarkFinder(tokenizer.spelled_marks),
                Sections(tokenizer.reasoning_format, thinking),
            )
        reasoning_marks = tokenizer.reasoning_format.marks if tokenizer else ()
        self.scanner = StopScanner(params.stop or (), params.include_stop_str_in_output, reasoning_marks)
        self._stats = RequestStats()
        self._verdicts = Counter[Verdict]()
        self._rounds: list[Round] = []
        self._rounds_taken = 0
        self._tokens: list[int] = []
        self._tokens_taken = 0
        self._texts: list[str] = []  # the text of each chunk so far
        self._pieces: list[Piece] = []  # the text since the latest chunk

    def feed(self, update: Update) -> None:
        before = len(self._tokens)
        self._append(update)
        kept = len(self._tokens) - before
        self._score(update, kept)

        cut_within_accepted = (self.scanner.stopped or self._is_over_budget()) and kept <= update.accepted
        stats = self._stats
        if before and kept:  # the prefill, which gives the first token, does not count as a round
            stats.rounds += 1
        if cut_within_accepted:  # proposed tokens after the cut count as neither drafted nor accepted
            drafted = accepted = kept
        else:
            drafted, accepted = update.drafted, update.accepted
        self._verdicts[drafted, accepted, update.sources, tuple(update.parents)] += 1
        if self.params.explain and kept:
            self._rounds.append(_round(update, drafted, accepted, kept))
        stats.migrations += update.migrations
        if self.running is self.request:
            stats.cached_tokens += update.cached_tokens
        finish = update.finish
        if self._is_over_budget() and not (finish and kept == len(update.tokens)):
            finish = self._end_reasoning()
        if self.scanner.stopped:
            self._finish("stop", None)
        elif finish:
            self._push_pieces(self._detokenizer.flush() if self._detokenizer else [], last=True)
            stopped = self.scanner.stopped and finish != "error"
            self._finish("stop" if stopped else finish, update.error)

    def take(self) -> Chunk:
        """Return one chunk with all that is new since the last call, so a slow reader builds no queue."""
        start = self._tokens_taken
        self._tokens_taken = len(self._tokens)
        self.taken, self._pieces = self._pieces, []
        self._texts.append(_visible_text(self.taken))
        rounds = self._rounds[self._rounds_taken :] if self.params.explain else None
        self._rounds_taken = len(self._rounds)
        tokens = self._tokens[start:]
        return Chunk(self.index, self._texts[-1], tokens, self._logprobs(start), self.result, rounds)

    def _append(self, update: Update) -> None:
        """Append the update's tokens, up to one that completes a stop string or the reasoning budget."""
        shows_stop = self.params.include_stop_str_in_output and not self.request.grammar
        hide_last = update.finish == "stop" and not shows_stop
        for place, token in enumerate(update.tokens, 1):
            self._tokens.append(token)
            if not (hide_last and place == len(update.tokens)):
                self._decode(token)
            if self.scanner.stopped or self._is_over_budget():
                return

    def _decode(self, token: int) -> None:
        if detokenizer := self._detokenizer:
            self._push_pieces(detokenizer.feed(token), last=False)
            if detokenizer.waiting and self.scanner.would_complete(detokenizer.waiting):
                self._push_pieces(detokenizer.flush(), last=False)

    def _is_over_budget(self) -> bool:
        if not self.continuation or not self._chat_steps or not self._chat_steps[1].is_reasoning:
            return False
        return len(self._tokens) >= (self.params.thinking_token_budget or 0)

    def _end_reasoning(self) -> Finish | None:
        """Force the tokens that close the reasoning, and set `running` to the request for the answer.

        Returns "length" instead if `max_tokens` leaves no room for an answer.
        """
        assert self.continuation
        closing, request = self.continuation
        self.continuation = None
        for token in closing[: request.max_tokens - len(self._tokens)]:
            if not self.scanner.stopped:
                self._tokens.append(token)
                self._decode(token)
        used = len(self._tokens)
        if used == request.max_tokens:
            return "length"
        # This is the user's minimum. Under `ignore_eos`, the request's own is higher.
        before_stop_ids = max(self.params.min_tokens - used, 0)
        self.running = replace(
            request,
            prompt=[*request.prompt, *self._tokens],
            earlier_output=used,
            max_tokens=request.max_tokens - used,
            grammar=with_stop_ids(request.grammar, self.params.stop_token_ids, before_stop_ids),
            sampling=replace(request.sampling, min_tokens=max(request.sampling.min_tokens - used, 0)),
        )
        return None

    def _push_pieces(self, pieces: list[Piece], last: bool) -> None:
        """Pass decoded text through the chat's steps and the stop scanner, and keep it for the next chunk."""
        for step in self._chat_steps or ():
            pieces = step.feed(pieces, last)
        self._pieces += self.scanner.feed(pieces, len(self._tokens) > self.params.min_tokens, last)

    def _score(self, update: Update, kept: int) -> None:
        ids, values = update.logprob_ids, update.logprobs
        if ids is None or values is None:
            return
        num_prompt_rows = len(ids) - len(update.tokens)
        if self.params.prompt_logprobs is not None:
            self.prompt_scores.add(ids[:num_prompt_rows], values[:num_prompt_rows])
        if self.params.logprobs is not None:
            self.scores.add(
                ids[num_prompt_rows : num_prompt_rows + kept],
                values[num_prompt_rows : num_prompt_rows + kept],
            )

    def _logprobs(self, start: int) -> list[Logprob] | None:
        if self.params.logprobs is None or not self.lists_logprobs:
            return None
        return list(self.scores.read(range(start, len(self._tokens))))

    def _prompt_logprobs(self) -> list[Logprob | None] | None:
        if self.params.prompt_logprobs is None or not self.lists_logprobs:
            return None
        return [None, *self.prompt_scores.read(range(len(self.prompt_scores)))]

    def _finish(self, reason: str, error: str | None) -> None:
        self._stats.count(self._verdicts)
        self._stats.tokens_per_round = len(self._tokens[1:]) / max(self._stats.rounds, 1)
        self.result = Result(
            text="".join(self._texts) + _visible_text(self._pieces),
            token_ids=self._tokens,
            prompt_token_ids=list(self.request.prompt),
            finish_reason=reason,
            stats=self._stats,
            logprobs=self._logprobs(0),
            prompt_logprobs=self._prompt_logprobs(),
            error=error,
            stop_reason=self._stop_reason() if reason == "stop" else None,
            prompt=self._prompt,
            rounds=self._rounds if self.params.explain else None,
            verifier=self.verifier,
        )

    def _stop_reason(self) -> str | int | None:
        if self.scanner.stopped or not self._tokens:
            return self.scanner.found
        return self._tokens[-1] if self._tokens[-1] in (self.params.stop_token_ids or ()) else None


def _round(update: Update, drafted: int, accepted: int, kept: int) -> Round:
    return Round(
        proposed=list(update.proposed[:drafted]),
        sources=source_names(update.sources, drafted),
        confidence=[value if math.isfinite(value) else None for value in update.confidence[:drafted]],
        accepted=accepted,
        token_ids=update.tokens[:kept],
        parents=list(update.parents[:drafted] or range(-1, drafted - 1)),
    )


def _visible_text(pieces: list[Piece]) -> str:
    return "".join([piece.text for piece in pieces if not piece.hidden])
