import shutil
import signal
from pathlib import Path

import pytest

from nebulasd import AsyncLLM, jobs
from nebulasd.text.tokenizer import Tokenizer
from tests.nebulasd.helpers import ScriptedClient, serving
from tests.tiny import CHAT_TEMPLATE, make_tokenizer

MARKS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
TOOL_TEMPLATE = (
    "{% if tools %}Call these in <tool_call>: {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}{% for call in m.tool_calls or [] %}{{ call.function.arguments | tojson }}"
    "{% endfor %}{% endfor %}" + CHAT_TEMPLATE + "{% if enable_thinking %}<think>\n"
    "{% elif enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
)


@pytest.fixture(scope="session")
def tokenizer(pairs):
    return Tokenizer("tiny", pairs["qwen3"][0])


@pytest.fixture(scope="session")
def tool_model(pairs, tmp_path_factory):
    """A tiny target whose template knows tools and reasoning, and which has two end tokens."""
    folder = Path(shutil.copytree(pairs["qwen3"][0], tmp_path_factory.mktemp("tools") / "target"))
    (folder / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    (folder / "generation_config.json").write_text('{"eos_token_id": [258, 256], "temperature": 0.6}')
    return str(folder)


@pytest.fixture(scope="session")
def marked(tool_model, tmp_path_factory):
    """Tokenizers with a token for each mark: an ordinary `added` one as in Qwen3, or a `special` one."""
    tokenizers = {}
    for kind in ("added", "special"):
        folder = str(shutil.copytree(tool_model, tmp_path_factory.mktemp(kind) / "target"))
        tokenizer = make_tokenizer()
        tokenizer.add_tokens(list(MARKS), special_tokens=kind == "special")
        tokenizer.chat_template = TOOL_TEMPLATE
        tokenizer.save_pretrained(folder)
        tokenizers[kind] = Tokenizer(folder, folder)
    return tokenizers


@pytest.fixture
def interruptible():
    """A shell starts a background job with SIGINT ignored, and its children inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def engines(monkeypatch):
    """Makes every `LLM` start a scripted engine, and lists those engines."""
    started = []

    def start(*arguments):
        started.append(ScriptedClient(*arguments))
        return started[-1]

    monkeypatch.setattr(jobs, "Client", start)
    return started


@pytest.fixture
def llm(tool_model, engines):
    with AsyncLLM(tool_model, "none") as llm:
        yield llm


@pytest.fixture
def engine(llm, engines):
    """The scripted engine of the module's `llm`."""
    return engines[0]


@pytest.fixture
def scripted(tool_model, engines):
    """The URL of a server over a scripted engine, and that engine."""
    with AsyncLLM(tool_model, "none") as llm, serving(llm) as url:
        yield url, engines[0]
