"""One request's output: the engine's updates go in, chunks of text and a result come out."""

import math
from collections import Counter

from nebulasd.params import SamplingParams
from nebulasd.results import Chunk, Logprob, RequestStats, Result, Round
from nebulasd.scheduler.messages import Request, Update
from nebulasd.scheduler.records.speculation import Verdict, source_names
from nebulasd.scores import Scores
from nebulasd.text.pieces import MarkFinder, Piece, Sections, StopScanner
from nebulasd.text.tokenizer import Tokenizer, Utf8Decoder


class Output:
    def __init__(
        self,
        index: int,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer | None,
        thinking: bool | None = None,
        prompt: str | None = None,
        verifier: str | None = None,
    ) -> None:
        """`thinking` is None for a raw prompt. For a chat it says whether the prompt left reasoning open."""
        self.index = index
        self.request = request
        self.params = params
        self.verifier = verifier
        self._prompt = prompt
        self.scores = Scores(params.logprobs or 0)
        self.prompt_scores = Scores(params.prompt_logprobs or 0)  # from the second token on
        self.lists_logprobs = True  # in chunks and the result; a reader of the arrays turns this off
        self.taken: list[Piece] = []  # the latest chunk's text, with its hidden tokens and its sections
        self.result: Result | None = None
        self._tokenizer = tokenizer
        self._decoder = Utf8Decoder("replace")
        self._chat_steps: list[MarkFinder | Sections] = []
        if tokenizer and thinking is not None:
            self._chat_steps = [MarkFinder(tokenizer.spelled_marks), Sections(thinking)]
        self.scanner = StopScanner(params.stop or (), params.include_stop_str_in_output)
        self._stats = RequestStats()
        self._verdicts = Counter[Verdict]()
        self._rounds: list[Round] = []
        self._rounds_taken = 0
        self._tokens: list[int] = []
        self._tokens_taken = 0
        self._texts: list[str] = []  # of the chunks so far
        self._pieces: list[Piece] = []  # since the latest chunk

    def feed(self, update: Update) -> None:
        before = len(self._tokens)
        self._append(update)
        kept = len(self._tokens) - before
        self._score(update, kept)

        cut_in_run = self.scanner.stopped and kept <= update.accepted
        stats = self._stats
        stats.rounds += bool(before and kept)
        drafted, accepted = (kept, kept) if cut_in_run else (update.drafted, update.accepted)
        self._verdicts[drafted, accepted, update.sources] += 1
        if self.params.explain and kept:
            self._rounds.append(_round(update, drafted, accepted, kept))
        stats.migrations += update.migrations
        stats.cached_tokens += update.cached_tokens
        if self.scanner.stopped:
            self._finish("stop", None)
        elif update.finish:
            self._pass_on([Piece(self._decoder.decode(b"", True))], last=True)
            stopped = self.scanner.stopped and update.finish != "error"
            self._finish("stop" if stopped else update.finish, update.error)

    def take(self) -> Chunk:
        """Everything since the last call, so a slow reader gets fewer chunks rather than a queue of them."""
        start, self._tokens_taken = self._tokens_taken, len(self._tokens)
        self.taken, self._pieces = self._pieces, []
        self._texts.append(_shown(self.taken))
        rounds = self._rounds[self._rounds_taken :] if self.params.explain else None
        self._rounds_taken = len(self._rounds)
        tokens = self._tokens[start:]
        return Chunk(self.index, self._texts[-1], tokens, self._logprobs(start), self.result, rounds)

    def _append(self, update: Update) -> None:
        """Adds the update's tokens, up to the one that completes a stop string."""
        shows_stop = self.params.include_stop_str_in_output and not self.request.grammar
        hide_last = update.finish == "stop" and not shows_stop
        for place, token in enumerate(update.tokens, 1):
            self._tokens.append(token)
            if self._tokenizer and not (hide_last and place == len(update.tokens)):
                self._pass_on(self._decode(self._tokenizer, token), last=False)
            if self.scanner.stopped:
                return

    def _decode(self, tokenizer: Tokenizer, token: int) -> list[Piece]:
        data, is_mark = tokenizer.token_bytes(token), token in tokenizer.marks
        if self.params.skip_special_tokens and token in tokenizer.special:
            return [Piece(data.decode(), hidden=True, is_mark=is_mark)]
        if is_mark:
            return [Piece(self._decoder.decode(b"", True)), Piece(data.decode(), is_mark=True)]
        return [Piece(self._decoder.decode(data))]

    def _pass_on(self, pieces: list[Piece], last: bool) -> None:
        for step in self._chat_steps:
            pieces = step.feed(pieces, last)
        self._pieces += self.scanner.feed(pieces, len(self._tokens) > self.params.min_tokens, last)

    def _score(self, update: Update, kept: int) -> None:
        ids, values = update.logprob_ids, update.logprobs
        if ids is None or values is None:
            return
        of_prompt = len(ids) - len(update.tokens)
        if self.params.prompt_logprobs is not None:
            self.prompt_scores.add(ids[:of_prompt], values[:of_prompt])
        if self.params.logprobs is not None:
            self.scores.add(ids[of_prompt : of_prompt + kept], values[of_prompt : of_prompt + kept])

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
            text="".join(self._texts) + _shown(self._pieces),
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
    )


def _shown(pieces: list[Piece]) -> str:
    return "".join([piece.text for piece in pieces if not piece.hidden])
