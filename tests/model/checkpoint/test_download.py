"""Fetching from a mirror of our own, which serves files by name and lists nothing."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from nebulasd.model.checkpoint import download
from nebulasd.model.checkpoint.hub import fetch, fetch_tokenizer

NAME, OLD, NEW = "tiny/model", "a" * 40, "b" * 40
SHARDS = {"a.safetensors": b"a", "b.safetensors": b"b"}
INDEX = {download.WEIGHT_INDEX: b'{"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}'}
SMALL = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
]


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        server.asked.append(self.path)
        revision, _, file = self.path.removeprefix(f"/{NAME}/resolve/").partition("/")
        commit = server.refs.get(revision, revision)
        body = server.commits.get(commit, {}).get(file)
        if (self.command, file) == ("GET", "config.json"):
            server.refs |= server.moves
        self.send_response(403 if file in server.broken else 404 if body is None else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        if body is not None:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.commits = {
        OLD: {file: f"old {file}".encode() for file in [*SMALL, download.WEIGHTS]},
        NEW: {file: f"new {file}".encode() for file in SMALL} | SHARDS | INDEX,
    }
    server.refs, server.moves, server.broken, server.asked = dict(main=OLD, v2=NEW), {}, set(), []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    yield server
    server.shutdown()
    server.server_close()
    download.snapshot.cache_clear()


def start(revision=None, name=NAME):
    """Fetch what an engine in a new process would."""
    download.snapshot.cache_clear()
    fetch_tokenizer(name, revision)
    return Path(fetch(name, weights=True, revision=revision))


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_all_files_come_from_one_commit_and_are_asked_for_once(mirror):
    mirror.moves = dict(main=NEW)
    assert contents(start()) == mirror.commits[OLD]
    assert contents(start()) == mirror.commits[NEW]
    mirror.asked.clear()
    start()
    assert mirror.asked == [f"/{NAME}/resolve/main/config.json"]


@pytest.mark.parametrize("file", [*SMALL[1:], download.WEIGHTS])
def test_an_error_is_never_answered_with_a_part_of_the_checkpoint(mirror, file):
    mirror.broken = {file}
    for _ in range(2):
        with pytest.raises(ValueError, match=f"fetching it failed: .*{file}"):
            start()
    mirror.broken = set()
    assert contents(start()) == mirror.commits[OLD]


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("revision", [None, "v2", NEW])
def test_offline_a_whole_copy_works_and_a_partial_one_names_its_missing_file(
    mirror, revision, ours, monkeypatch, tmp_path, caplog
):
    folder = start(revision)
    whole = contents(folder)
    if not ours:  # as if another program had fetched it
        shutil.rmtree(tmp_path / "assets")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert start(revision) == folder and not caplog.records
    for file in whole if ours else whole.keys() - {"chat_template.jinja"}:
        (folder / file).unlink()
        if file == "generation_config.json" and not ours:  # many models have none
            assert start(revision) == folder and file in caplog.text
        else:
            with pytest.raises(ValueError, match=f"{file} is not in the cache"):
                start(revision)
        (folder / file).write_bytes(whole[file])


def test_what_the_hub_lacks_is_named(mirror, tmp_path):
    for name, revision in ("tiny/absent", None), (NAME, "v3"), (str(tmp_path / "absent"), None):
        with pytest.raises(ValueError, match=f"{name} is not a folder"):
            start(revision, name)
    del mirror.commits[OLD][download.WEIGHTS]
    with pytest.raises(ValueError, match=r"has no model\.safetensors; only safetensors"):
        start()


def test_a_tokenizer_needs_no_config_and_a_draft_head_may_be_a_pickle(mirror):
    del mirror.commits[OLD]["config.json"]
    assert Path(fetch_tokenizer(NAME), "tokenizer.json").is_file()
    mirror.commits[NEW] = {"config.json": b"{}", download.PICKLE: b"p"}
    assert contents(Path(fetch(NAME, weights=True, revision="v2", pickled=True))) == mirror.commits[NEW]
