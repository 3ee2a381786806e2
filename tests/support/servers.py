"""A web server and a stand-in for the hub, on 127.0.0.1, and a remote store for fsspec."""

import contextlib
import hashlib
import json
import re
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # hang up after this many bytes of the body


@dataclass
class Asked:
    method: str
    path: str
    range: range | None
    query: str = ""


@contextlib.contextmanager
def answering(answer):
    """Yield the address of a server that replies to each request with `answer(asked)`."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            ends = [int(each) for each in re.findall(r"\d+", self.headers.get("Range", ""))]
            wanted = range(ends[0], ends[1] + 1) if len(ends) == 2 else None
            url = urlsplit(self.path)
            reply = answer(Asked(self.command, url.path, wanted, url.query))
            self.send_response(reply.status)
            for name, value in {"Content-Length": len(reply.body), **reply.headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(reply.body[: reply.cut_at])
            self.close_connection |= reply.cut_at is not None

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

        def handle_error(self, *arguments):
            if not isinstance(sys.exception(), ConnectionError):  # a client may hang up
                super().handle_error(*arguments)

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def part_of(data, asked):
    """Answer as a server of the one file `data` does."""
    if asked.range is None:
        return Answer(200, data)
    return Answer(206, memoryview(data)[asked.range.start : asked.range.stop])


class Hub:
    """Has repositories of `{file name: bytes}`. Their `main` moves on each time it is asked for."""

    def __init__(self, repositories):
        self.repositories, self.asked, self.revisions = repositories, [], Counter()

    def __call__(self, asked):
        self.asked.append(asked)
        name = re.search(r"someone/[\w-]+", asked.path)
        if not name:
            return Answer(404)
        if name[0].endswith("throttled"):
            return Answer(429, headers={"RateLimit": '"api";r=0;t=900'})
        files = self.repositories[name[0]]
        if "/tree/" in asked.path:
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
            return Answer(200, json.dumps(tree).encode())
        if asked.path.startswith("/api/"):
            self.revisions[name[0]] += 1
            siblings = [{"rfilename": each} for each in files]
            info = {"id": name[0], "sha": f"{self.revisions[name[0]]:040x}", "siblings": siblings}
            return Answer(200, json.dumps(info).encode())
        if name[0].endswith("gated"):
            return Answer(403, headers={"X-Error-Code": "GatedRepo"})
        commit, _, file = asked.path.partition("/resolve/")[2].partition("/")
        headers = {"X-Repo-Commit": commit}
        if file not in files:
            return Answer(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        return Answer(200, files[file], headers | {"ETag": hashlib.sha256(files[file]).hexdigest()})


def use_hub(address, cache, set_attribute=setattr):
    """Point the hub's library at `address`, with its cache in the folder `cache`."""
    from huggingface_hub import constants, hf_api

    settings = {
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "ENDPOINT": address,
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        set_attribute(constants, name, value)
    set_attribute(hf_api.api, "endpoint", address)


class Store(AbstractFileSystem):
    """Has no `cat_file` of its own, as the hub's and SFTP's have none."""

    protocol, cachable, root_marker, sent, faults = "store", False, "/", [], []
    info, ls = LocalFileSystem().info, LocalFileSystem().ls

    def _open(self, path, mode="rb", block_size=None, **options):
        return Ranged(self, path, mode, block_size)


class Ranged(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        data = LocalFileSystem().cat_file(self.path, start, end)
        Store.sent.append(len(data))
        return Store.faults.pop()(data) if Store.faults else data
