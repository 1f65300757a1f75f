"""One request's output: the engine's updates go in, chunks of text and a result come out."""

import numpy as np

from nebulasd.params import SamplingParams
from nebulasd.results import Chunk, Logprob, RequestStats, Result
from nebulasd.scheduler.request import Request, Update
from nebulasd.text import StopScanner
from nebulasd.tokenizer import Tokenizer, Utf8Decoder

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks


class Output:
    def __init__(self, index: int, request: Request, params: SamplingParams, tokenizer: Tokenizer | None):
        self.index = index
        self.request = request
        self.params = params
        self.prompt_logprobs: list[Logprob | None] = [None]
        self.result: Result | None = None
        self._tokenizer = tokenizer
        self._decoder = Utf8Decoder("replace")
        self._scanner = StopScanner(params.stop or (), params.include_stop_str_in_output)
        self._stats = RequestStats()
        self._tokens: list[int] = []
        self._pieces: list[str] = []  # the text that each token released
        self._logprobs: list[Logprob] = []
        self._taken = 0

    def feed(self, update: Update) -> None:
        before = len(self._tokens)
        stopped = self._append(update)
        kept = len(self._tokens) - before
        self._score(update, kept)

        cut_in_run = stopped and kept <= update.accepted
        stats = self._stats
        stats.rounds += bool(before and kept)
        stats.drafted += kept if cut_in_run else update.drafted
        stats.accepted += kept if cut_in_run else update.accepted
        stats.migrations += update.migrations
        stats.cached_tokens += update.cached_tokens
        if stopped:
            self._finish("stop", "", None)
        elif update.finish:
            self._finish(update.finish, self._scanner.held + self._decoder.decode(b"", True), update.error)

    def take(self) -> Chunk:
        """Everything since the last call, so a slow reader gets fewer chunks rather than a queue of them."""
        start, self._taken = self._taken, len(self._tokens)
        logprobs = None if self.params.logprobs is None else self._logprobs[start:]
        return Chunk(self.index, "".join(self._pieces[start:]), self._tokens[start:], logprobs, self.result)

    def _append(self, update: Update) -> bool:
        """Adds the update's tokens, up to the one that completes a stop string. Says whether one did."""
        params = self.params
        hide_last = update.finish == "stop" and not params.include_stop_str_in_output
        for place, token in enumerate(update.tokens, 1):
            piece = ""
            if self._tokenizer and not (hide_last and place == len(update.tokens)):
                piece = self._decoder.decode(self._tokenizer.token_bytes(token, params.skip_special_tokens))
            piece, stopped = self._scanner.feed(piece, may_stop=len(self._tokens) >= params.min_tokens)
            self._tokens.append(token)
            self._pieces.append(piece)
            if stopped:
                return True
        return False

    def _score(self, update: Update, kept: int) -> None:
        if update.logprobs is None or update.logprob_ids is None:
            return
        rows = list(zip(update.logprob_ids.tolist(), np.fmax(update.logprobs, LOWEST_LOGPROB).tolist()))
        of_prompt = len(rows) - len(update.tokens)
        if (top := self.params.prompt_logprobs) is not None:
            self.prompt_logprobs += [_logprob(*row, top) for row in rows[:of_prompt]]
        if (top := self.params.logprobs) is not None:
            self._logprobs += [_logprob(*row, top) for row in rows[of_prompt : of_prompt + kept]]

    def _finish(self, reason: str, last_text: str, error: str | None) -> None:
        self._pieces.append(last_text)
        self.result = Result(
            text="".join(self._pieces),
            token_ids=self._tokens,
            prompt_token_ids=list(self.request.prompt),
            finish_reason=reason,
            stats=self._stats,
            logprobs=None if self.params.logprobs is None else self._logprobs,
            prompt_logprobs=None if self.params.prompt_logprobs is None else self.prompt_logprobs,
            error=error,
        )


def _logprob(ids: list[int], values: list[float], top: int) -> Logprob:
    return Logprob(ids[0], values[0], dict(zip(ids[1 : top + 1], values[1 : top + 1])))
