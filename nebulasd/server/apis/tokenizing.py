"""`/tokenize` and `/detokenize`, with vLLM's bodies and replies."""

from nebulasd import checks
from nebulasd.server.apis.protocol import read_chat
from nebulasd.server.calls.body import Json, refuse_the_rest, switch
from nebulasd.server.calls.preparing import Preparer
from nebulasd.server.calls.tools import read_tools

# The limit is this or the model's length, whichever is larger: clients tokenize a text that is too long to
# learn how much to cut.
MAX_TOKENS = 2**18


def tokenize(preparer: Preparer, body: Json) -> Json:
    tokenizer, max_model_len = preparer.tokenizer(), preparer.llm.max_model_len
    most = max(MAX_TOKENS, max_model_len)
    spelled = switch(body, "return_token_strs", False)
    field = "messages" if "messages" in body else "prompt"
    if field == "messages":
        chat = read_chat(body, read_tools(body))
        refuse_the_rest(body, {})
        ids: list[int] = preparer.encode_chat(chat, most + 1)
    else:
        prompt = checks.text("prompt", body.pop("prompt", None))
        add_special_tokens = switch(body, "add_special_tokens", True)
        refuse_the_rest(body, {})
        ids = tokenizer.encode(prompt, most + 1, add_special_tokens)
    if len(ids) > most:
        raise checks.bad(field, f"has at least {len(ids)} tokens; the limit of /tokenize is {most}")
    names = map(tokenizer.token_name, ids) if spelled else None
    return {"count": len(ids), "max_model_len": max_model_len, "tokens": iter(ids), "token_strs": names}


def detokenize(preparer: Preparer, body: Json) -> Json:
    tokenizer = preparer.tokenizer()
    tokens = checks.items("tokens", body.pop("tokens", None), max(MAX_TOKENS, preparer.llm.max_model_len))
    refuse_the_rest(body, {})
    with checks.blaming("tokens"):
        ids = [checks.integer("each of tokens", id, 0, 2**31 - 1) for id in tokens]
    return {"prompt": tokenizer.decode(ids)}
