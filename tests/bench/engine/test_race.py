"""`bench throughput --peer`, against servers that answer as the test says."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from nebulasd.bench import cli
from nebulasd.bench.engine import race, spec_bench, throughput
from nebulasd.bench.engine.throughput_goals import JudgedRun, judge
from nebulasd.bench.engine.workloads import RequestSet
from nebulasd.runtime.setup.options import Options
from nebulasd.scheduler.sim.scenario import Traffic
from tests.tiny import make_tokenizer, reference

TOKENS = 6


@pytest.fixture
def serve():
    """Starts a server whose `answer(body)` gives a stream's events."""
    servers = []

    def start(answer):
        class Handler(BaseHTTPRequestHandler):
            def reply(self, kind, text):
                self.send_response(200)
                self.send_header("Content-Type", kind)
                self.end_headers()
                self.wfile.write(text.encode())

            def do_GET(self):
                self.reply("application/json", '{"data": [{"id": "theirs"}]}')

            def do_POST(self):
                events = answer(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
                lines = [*map(json.dumps, events), "[DONE]"]
                self.reply("text/event-stream", "".join(f"data: {line}\n\n" for line in lines))

            def log_message(self, *_):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def stream(body, text, **usage):
    usage = dict(prompt_tokens=len(body["prompt"]), completion_tokens=TOKENS) | usage
    return [*(dict(choices=[dict(text=piece)]) for piece in text), dict(choices=[], usage=usage)]


def load(prompts, concurrency):
    traffic = Traffic(requests=len(prompts), concurrency=concurrency)
    return RequestSet(traffic, prompts, [TOKENS] * len(prompts), frozenset(), [None] * len(prompts))


def test_our_server_races_peers_and_one_with_other_texts_fails_the_run(pairs, serve, tmp_path, monkeypatch):
    monkeypatch.setattr(throughput, "isolated", None)
    target, tokenizer, bodies = pairs["qwen3"][0], make_tokenizer(), []

    def honest(body):
        bodies.append(body)
        return stream(
            body, tokenizer.decode(reference(target, body["prompt"], TOKENS), skip_special_tokens=True)
        )

    records = [dict(prompt=[65 + i] * 5, category=category) for i, category in enumerate("aba")]
    (tmp_path / "p.json").write_text(json.dumps(records))
    peers = [f"--peer=honest={serve(honest)}/v1/", f"--peer=liar={serve(lambda body: stream(body, '?!'))}"]
    flags = (
        f"--target {target} --draft none --target-devices cpu --systems engine --concurrency 1 --stop-at-end"
    )
    flags += f" --prompts {tmp_path / 'p.json'} --output-len {TOKENS} --out {tmp_path}"
    with pytest.raises(RuntimeError, match="liar gave other texts"):
        cli.main(["bench", "throughput", *flags.split(), *peers])
    result = json.loads((tmp_path / "throughput.json").read_text())
    assert [(row["system"], row.get("agreement")) for row in result["rows"]] == [
        ("engine", None),
        ("honest", 1),
        ("liar", 0),
    ]
    categories = result["settings"]["by_category"]
    assert [(row["category"], row["requests"]) for row in categories] == [("a", 2), ("b", 1)]
    assert all(row["honest"] > 0 for row in categories) and result["rows"][0]["tokens_per_round"] == 1
    assert throughput._by_category({}, [SimpleNamespace(concurrency=2, categories="ab")]) == []  # they blur
    assert sorted(body["prompt"] for body in bodies[1:]) == [record["prompt"] for record in records]
    assert {(body["model"], body["temperature"], body["ignore_eos"]) for body in bodies} == {
        ("theirs", 0, False)
    }


def test_each_wave_goes_to_every_server_and_starts_with_another(serve):
    order = []
    peers = {
        name: serve(lambda body, name=name: order.append(name) or stream(body, "x")) + "/v1" for name in "abc"
    }
    results = race.race({}, peers, [load([[1]] * 5, 2)])
    assert "".join(order) == "abc" + "aabbcc" + "bbccaa" + "cab"
    assert [timing.tokens for timing in results["b"][0].timings] == [TOKENS] * 5


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda body: stream(body, "x", prompt_tokens=2), "read 2 prompt tokens of 1"),
        (lambda body: stream(body, "x")[:-1], "no usage"),
        (lambda body: [dict(error=dict(message="too long"))], "too long"),
    ],
)
def test_a_peer_that_answers_something_else_is_named(serve, answer, cause):
    with pytest.raises(RuntimeError, match=f"odd failed.*{cause}"):
        race.race({}, dict(odd=serve(answer) + "/v1"), [load([[1]], 1)])


@pytest.mark.parametrize(
    ("quantization", "prompt_tokens", "expected"),
    [
        (None, 512, [(0.8, ">= 1.3"), (0.5, ">= 1.1"), (0.9, ">= 1.5"), (2.25, ">= 1.1")]),
        (None, 40, [(0.9, ">= 1.7"), (2.25, ">= 1.1"), (0.9, ">= 1.5"), (2.25, ">= 1.1")]),
        ("int4", 40, [(0.9, ">= 2"), (2.25, ">= 1.5")] * 2),
    ],
)
def test_the_engine_is_judged_against_the_fastest_peer_of_each_kind(quantization, prompt_tokens, expected):
    figures = dict(engine=(9, 100), slow=(10, 80), quick=(3, 200), ik=(4, 50))
    rows = [
        dict(system=system, concurrency=level, overall_tokens_per_s=overall, ttft_median_ms=ttft)
        for level in (1, 4, 8)
        for system, (overall, ttft) in figures.items()
    ]
    options = Options(quantization=quantization)
    judged = judge(
        rows,
        JudgedRun(options=options, on_gpu=False, peers=("slow", "quick", "ik"), prompt_tokens=prompt_tokens),
    )
    assert [(round(row["measured"], 6), row["target"]) for row in judged] == expected


def test_spec_bench_is_drawn_evenly_from_its_six_tasks():
    tasks = ["translation", "summarization", "qa", "math_reasoning", "rag"]
    categories = ["writing"] * 2 + ["Coding"] * 2 + [task for task in tasks for _ in range(4)]
    questions = [dict(id=i, category=name) for i, name in enumerate(categories)]
    drawn = spec_bench.draw(spec_bench.by_task(questions, lambda question: question["category"]), 2)
    assert [spec_bench.task_of(question["category"]) for question in drawn] == ["mt_bench", *tasks] * 2
    assert [question["id"] for question in drawn] == [*range(0, 24, 4), *range(2, 24, 4)]
