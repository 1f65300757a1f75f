"""What generation returns."""

from dataclasses import dataclass, field

from nebulasd.scheduler.records.speculation import Speculation


@dataclass
class RequestStats(Speculation):
    migrations: int = 0
    cached_tokens: int = 0  # prompt tokens whose KV was reused


@dataclass(frozen=True)
class Round:
    """One step of the target that produced tokens."""

    proposed: list[int]  # the proposed tokens that the target verified
    sources: list[str]  # who proposed each token: draft, lookup or grammar
    confidence: list[float | None]  # the proposer's confidence in each token, if it gave one
    accepted: int  # how many of the proposed tokens were accepted
    token_ids: list[int]  # the accepted tokens, then the bonus token unless the output had ended
    # For each proposed token, the index of the one before it, or -1. A tree lists its accepted path first.
    parents: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Logprob:
    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest tokens at this position, likeliest first


@dataclass(frozen=True)
class CompletionOutput:
    """A `Result` in the shape of vLLM's `CompletionOutput`."""

    text: str
    token_ids: list[int]
    finish_reason: str
    stop_reason: str | int | None
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # at each position, the sampled token, then the likeliest
    index: int = 0


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]  # ends in the token that stopped it, if one did
    prompt_token_ids: list[int]
    finish_reason: str  # `stop` or `length`; `error` if this request alone failed
    stats: RequestStats
    logprobs: list[Logprob] | None = None
    prompt_logprobs: list[Logprob | None] | None = None  # nothing predicts the first token
    error: str | None = None
    stop_reason: str | int | None = field(default=None, compare=False)  # the stop string or stop token id
    prompt: str | None = field(default=None, compare=False)  # None if it was given as token ids
    rounds: list[Round] | None = field(default=None, compare=False)  # with `explain`
    verifier: str | None = None  # the custom verifier's class, if any; the output may then not be exact

    @property
    def outputs(self) -> list[CompletionOutput]:
        scored = self.logprobs
        output = CompletionOutput(
            text=self.text,
            token_ids=self.token_ids,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
            cumulative_logprob=None if scored is None else sum(each.logprob for each in scored),
            logprobs=None if scored is None else [_by_id(each) for each in scored],
        )
        return [output]


def _by_id(scored: Logprob) -> dict[int, Logprob]:
    values = {scored.token_id: scored.logprob} | scored.top
    return {id: Logprob(id, value, {}) for id, value in values.items()}


@dataclass(frozen=True)
class Chunk:
    """What one output has gained since its previous chunk."""

    index: int  # the output's position in the list that `generate` would return
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    result: Result | None  # on an output's last chunk
    rounds: list[Round] | None = None  # with `explain`, the rounds that produced `token_ids`
