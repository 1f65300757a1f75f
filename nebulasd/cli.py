"""The `nebulasd` command: runs a subcommand and turns its errors into exit statuses."""

import argparse
import difflib
import io
import os
import re
import sys
from importlib import import_module, metadata

from nebulasd.vllm_names import command_line

COMMANDS = {
    "generate": "answer prompts from the command line, a file or standard input",
    "chat": "hold a conversation in the terminal",
    "serve": "run a server with OpenAI's and Anthropic's APIs",
    "bench": "measure the kernels, the stages, the engine or the server",
    "simulate": "run the real scheduler on profiled times",
    "plan": "find the best split of some GPUs for a workload",
}
_MODULES = {"generate": "terminal.generate", "chat": "terminal.chat", "serve": "server.serve"}


def main(argv: list[str] | None = None) -> int:
    """Return the exit status: 0 on success, 2 for bad input and 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale must not end a run
    try:
        _dispatch(command_line(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except ValueError as error:
        return _fail(error, 2)
    except KeyboardInterrupt:
        return _report("interrupted", 1)
    except BrokenPipeError:
        # The reader has gone (`| head`). Without this the interpreter's last flush would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (RuntimeError, OSError) as error:
        return _fail(error, 1)
    return 0


def _dispatch(argv: list[str]) -> None:
    command = _parser().parse_args(argv[:1]).command
    if command not in _MODULES:
        import_module("nebulasd.bench.cli").main(argv)
        return
    module = import_module(f"nebulasd.{_MODULES[command]}")
    parser = argparse.ArgumentParser(f"nebulasd {command}", description=COMMANDS[command], allow_abbrev=False)
    module.add_arguments(parser)
    known = re.findall(r"--[\w-]+", parser.format_usage())
    parser.usage = f"%(prog)s {module.USAGE}"  # in place of a screen of flags
    args, unknown = parser.parse_known_intermixed_args(argv[1:])
    if unknown:  # print only the flags, since the value of a misspelled one may be an API key
        flags = [argument.partition("=")[0] for argument in unknown if argument.startswith("-")]
        near = difflib.get_close_matches((flags or [""])[0], known, 1)
        hint = f"; the nearest flag is {near[0]}" if near else ""
        parser.error(f"unrecognized arguments: {' '.join(flags or unknown)}{hint}")
    module.run(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="nebulasd", description="Many-for-many speculative decoding.")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _version() -> str:
    try:
        return f"nebulasd {metadata.version('nebulasd')}"
    except metadata.PackageNotFoundError:
        return "nebulasd, run from a source tree"


def _fail(error: Exception, status: int) -> int:
    from nebulasd.scheduler.plugins import UNWRAPPED  # not at the top, since `--help` needs no NumPy

    if UNWRAPPED in getattr(error, "__notes__", ()):
        raise error  # under `--executor inline`, a plug-in's author wants the traceback
    return _report(f"error: {error}", status)


def _report(message: str, status: int) -> int:
    print(f"nebulasd: {message}", file=sys.stderr)
    return status
