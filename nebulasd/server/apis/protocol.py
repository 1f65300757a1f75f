"""Parses OpenAI's completion and chat completion requests. Every error is a ValueError naming its field."""

import json
from dataclasses import fields
from reprlib import repr as brief
from typing import Any

from nebulasd import checks
from nebulasd.params import SamplingParams
from nebulasd.scheduler.messages import MAX_LOGPROBS
from nebulasd.server.calls.body import Json, model_name, one_of, refuse_the_rest, switch, top_fields
from nebulasd.server.calls.call import Call, Chat
from nebulasd.server.calls.formats import read_format
from nebulasd.server.calls.tools import Tools, read_tools

COMPLETION_MAX_TOKENS = 16  # OpenAI's default
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

SAMPLING = [
    spec.name
    for spec in fields(SamplingParams)
    if spec.name not in ("logprobs", "prompt_logprobs", "structured_outputs")
]


def read_chat_completion(given: Json) -> Call:
    body = top_fields(given)
    sampling = read_sampling(body)
    top = checks.integer("top_logprobs", body.pop("top_logprobs", 0), 0, MAX_LOGPROBS)
    if switch(body, "logprobs", False):
        sampling["logprobs"] = top
    elif top:
        raise checks.bad("top_logprobs", "needs logprobs to be true")
    chat = read_chat(body, read_tools(body))
    return _call(body, sampling, chat=chat)


def read_completion(given: Json) -> Call:
    body = top_fields(given)
    sampling = read_sampling(body)
    if "max_tokens" not in given:
        sampling.setdefault("max_tokens", COMPLETION_MAX_TOKENS)
    if (logprobs := body.pop("logprobs", False)) is not False:  # false is how a chat spells "none"
        sampling["logprobs"] = checks.integer("logprobs", logprobs, 0, MAX_LOGPROBS)
    if echo := switch(body, "echo", False):
        sampling["prompt_logprobs"] = sampling.get("logprobs")
    prompt = body.pop("prompt", None)
    if not isinstance(prompt, str | list):
        raise checks.bad("prompt", f"must be a string, token ids or a list of either, not {brief(prompt)}")
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return _call(
        body,
        sampling,
        prompts=prompt if is_batch else [prompt],
        add_special_tokens=switch(body, "add_special_tokens", True),
        echo=echo,
    )


def _call(body: Json, sampling: Json, **specific: Any) -> Call:
    """Build the `Call`, reading the fields that the two completion routes share."""
    stream = switch(body, "stream", False)
    if (top := body.pop("prompt_logprobs", None)) is not None:
        checks.integer("prompt_logprobs", top, 0, MAX_LOGPROBS)
        if stream:
            raise checks.bad("prompt_logprobs", "cannot be streamed; leave out `stream`")
        sampling["prompt_logprobs"] = max(top, sampling.get("prompt_logprobs") or 0)
    options = checks.mapping("stream_options", body.pop("stream_options", {}))
    call = Call(
        model=model_name(body),
        **to_params(sampling),
        stream=stream,
        format=read_format(body, "response_format", body.pop("response_format", None)),
        include_usage=checks.boolean("stream_options.include_usage", options.get("include_usage") or False),
        include_reasoning=switch(body, "include_reasoning", True),
        return_token_ids=switch(body, "return_token_ids", False),
        prompt_logprobs=top,
        **_truncation(body),
        **specific,
    )
    refuse_the_rest(body, {})
    return call


def _truncation(body: Json) -> Json:
    keep = body.pop("truncate_prompt_tokens", None)
    if keep is not None and (type(keep) is not int or (keep < 1 and keep != -1)):
        problem = f"must be an integer of at least 1, or -1 for as many as fit, not {brief(keep)}"
        raise checks.bad("truncate_prompt_tokens", problem)
    side = one_of("truncation_side", body.pop("truncation_side", "left"), "left", "right")
    return {"truncate": keep, "truncation_side": side}


def read_sampling(body: Json) -> Json:
    sampling = {name: body.pop(name) for name in SAMPLING if name in body}
    if "max_completion_tokens" in body:
        sampling["max_tokens"] = checks.integer("max_completion_tokens", body.pop("max_completion_tokens"), 0)
    if sampling.get("stop") == "":
        del sampling["stop"]
    if isinstance(bias := sampling.get("logit_bias"), dict):  # JSON's keys are strings
        sampling["logit_bias"] = {int(id) if id.isdecimal() and len(id) < 20 else id: bias[id] for id in bias}
    return sampling


def to_params(sampling: Json) -> Json:
    """Return the `params` and `score_only` fields of a `Call`.

    A `max_tokens` of 0 only prefills the prompt, to score it or to cache it.
    """
    score_only = type(sampling.get("max_tokens")) is int and sampling["max_tokens"] == 0
    params = SamplingParams(**sampling | {"max_tokens": 1} if score_only else sampling)
    return {"params": params, "score_only": score_only}


def read_one_sampling(body: Json) -> Json:
    """Like `read_sampling`, but refuse `n` and `explain`: the API's reply has one output and no rounds."""
    sampling = read_sampling(body)
    for name, only in dict(n=1, explain=False).items():
        if sampling.get(name, only) != only:
            raise checks.bad(
                name, f"is supported only as {json.dumps(only)}: this API has one output, as text"
            )
    return sampling


def read_chat(body: Json, tools: Tools) -> Chat:
    template_kwargs = checks.mapping("chat_template_kwargs", body.pop("chat_template_kwargs", {}))
    for name in ("add_generation_prompt", "continue_final_message"):
        if name in body:
            template_kwargs[name] = switch(body, name, False)
    effort = body.pop("reasoning_effort", None)
    return Chat(
        messages=body.pop("messages", None),
        tools=tools,
        template_kwargs=template_kwargs,
        effort=None if effort is None else one_of("reasoning_effort", effort, *EFFORTS),
        add_special_tokens=switch(body, "add_special_tokens", False),
    )
