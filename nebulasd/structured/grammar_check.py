"""The process that compiles users' grammars before any worker sees them.

llguidance can overflow its stack, or hold the interpreter for seconds. So each grammar is tried in a fork
of this process, which has the tokenizer loaded, under limits on time and memory. Only the fork can die.
"""

import json
import os
import re
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import NoReturn

from llguidance import regex_to_lark

from nebulasd.model.step.grammar import NO_FORCING, Matcher, load_tokenizer, shortened
from nebulasd.structured import gbnf
from nebulasd.structured.schema_rules import with_exact_schemas

COMPILE_S = 1.0  # the CPU time that one compilation may take
TOO_DEEP = "it is too complex: its rules or `$ref`s go too deep, or take too much memory"
LIMITS = {
    resource.RLIMIT_STACK: 2**20,  # half of what llguidance's own threads have
    resource.RLIMIT_DATA: 2**31,
    resource.RLIMIT_CORE: 0,
}


def build(heading: str, kind: str, text: str, thinking: str | None, tenant: bytes) -> str:
    """Build and try out a grammar, and return it as workers take it. Raises ValueError with the cause.

    `heading` identifies the tokenizer (`Vocabulary.heading`). `kind` and `text` are from
    `StructuredOutputsParams.source`, and `thinking` is from `thinking_rules`.
    """
    if kind == "regex":
        lark = f"start: /{regex_to_lark(text, 'dw')}/"
    elif kind == "grammar" and gbnf.is_gbnf(text):
        lark = gbnf.to_lark(text)
    else:
        lark = with_exact_schemas(text)
    lark += f"\n// {tenant.hex()}"  # so that tenants share no entry in a worker's grammar cache
    # If a grammar spells a control token, such as the end token, jump-forward would emit that token for
    # the text. So such a grammar forces no tokens.
    tokenizer = load_tokenizer(heading)
    spelled = tokenizer.tokenize_str(text.replace("\\", ""))
    options = NO_FORCING if any(map(tokenizer.is_special_token, set(spelled))) else ""
    parts = [{"name": "answer", "lark_grammar": lark + options}]
    # The answer's grammar is tried without the reasoning's, so that the token tried is the answer's first.
    _trial_run(f"{heading}\n{json.dumps({'grammars': parts})}")
    if thinking:
        parts.insert(0, {"lark_grammar": thinking + options})
    return f"{heading}\n{json.dumps({'grammars': parts})}"


def _trial_run(grammar: str) -> None:
    """Compile a grammar, consume one allowed token and roll it back. Raise ValueError if a step fails."""
    matcher = Matcher(grammar)
    matcher.extend([])
    if matcher.ready:
        allowed = int.from_bytes(matcher.parser.compute_bitmask(), "little")
        allowed &= ~sum(1 << end for end in matcher.vocabulary.ends)
        if allowed:
            matcher.extend([allowed.bit_length() - 1])
    if matcher.ready:
        matcher.follow(0, [])  # roll back, as a rejected proposal will
    if matcher.fault or not matcher.ready:
        cause = re.sub(r"^at \S+ failed to compile JSON schema: ", "", matcher.fault)
        remote = re.match(r"Resource '(?:json-schema:///)?(.*?)' is not present", cause)
        raise ValueError(
            f"$ref {remote[1]!r} is outside the schema, and nothing is fetched" if remote else cause
        )


def _compile(caller: Connection, heading: str, asked: tuple[str, str, str | None, bytes]) -> None:
    os.nice(5)
    for limit, most in LIMITS.items():
        if not 0 <= resource.getrlimit(limit)[0] <= most:
            resource.setrlimit(limit, (most, most))
    signal.setitimer(signal.ITIMER_PROF, COMPILE_S)  # kills the process, even inside native code
    reply: str | ValueError
    try:
        reply = build(heading, *asked)
    except ValueError as error:
        reply = ValueError(shortened(str(error)))
    except (TypeError, AttributeError, LookupError) as error:
        reply = ValueError(shortened(f"a keyword of the schema has a value of the wrong type: {error}"))
    except (RecursionError, MemoryError):
        reply = ValueError(TOO_DEEP)
    signal.setitimer(signal.ITIMER_PROF, 0)
    caller.send(reply)


def _serve(caller: Connection, heading: str, failure: ValueError | None) -> None:
    """Compile one caller's grammar in a further fork, so that a crash or timeout can be reported."""
    asked = caller.recv()
    if not failure:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not os.fork():
            _run_and_exit(_compile, caller, heading, asked)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        if status == -signal.SIGPROF:
            failure = ValueError(f"it is too complex: compiling it takes more than {COMPILE_S:g} s")
        elif status in (-signal.SIGSEGV, -signal.SIGABRT):
            failure = ValueError(TOO_DEEP)
    if failure:
        caller.send(failure)


def _run_and_exit(task: Callable[..., None], *arguments: object) -> NoReturn:
    """Run `task` in a forked child, and end the child whatever happens."""
    try:
        task(*arguments)
    except (EOFError, ConnectionError):  # the caller has gone
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)


def main(control_socket: socket.socket, heading: str) -> None:
    """Serve callers until the control socket closes. Each message on it carries one caller's socket."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    failure = None
    try:
        load_tokenizer(heading)
    except (OSError, ValueError) as error:
        failure = ValueError(f"llguidance cannot read the tokenizer: {error}")
    while descriptors := socket.recv_fds(control_socket, 1, 1)[1]:
        with Connection(descriptors[0]) as caller:
            if not os.fork():
                _run_and_exit(_serve, caller, heading, failure)


if __name__ == "__main__":
    main(socket.socket(fileno=0), sys.argv[1])
