"""s3fs and gcsfs themselves read a saved folder, from a stand-in for a bucket on 127.0.0.1."""

import importlib.util
import json
import os
import sys
from urllib.parse import parse_qs, unquote

import fsspec
import pytest
from torch import nn

import shardinit
from tests.support.bits import model_bytes
from tests.support.needs import missing
from tests.support.ranks import run_alone
from tests.support.servers import Answer, answering, part_of

pytestmark = pytest.mark.integration


def listing(files, asked):
    """Return the files and the folders directly under the request's prefix."""
    prefix = parse_qs(asked.query).get("prefix", [""])[0]
    rests = [name.removeprefix(prefix) for name in files if name.startswith(prefix)]
    folders = {f"{prefix}{rest.partition('/')[0]}/" for rest in rests if "/" in rest}
    return [prefix + rest for rest in rests if "/" not in rest], sorted(folders)


def as_s3(files, asked):
    if name := unquote(asked.path).removeprefix("/bucket").lstrip("/"):
        return part_of(files[name], asked) if name in files else Answer(404)
    names, folders = listing(files, asked)
    items = [f"<Contents><Key>{n}</Key><Size>{len(files[n])}</Size></Contents>" for n in names]
    items += [f"<CommonPrefixes><Prefix>{folder}</Prefix></CommonPrefixes>" for folder in folders]
    body = f"<KeyCount>{len(items)}</KeyCount>{''.join(items)}"
    return Answer(200, f"<ListBucketResult>{body}</ListBucketResult>".encode())


def as_gcs(files, asked):
    def described(name):
        return {"name": name, "size": str(len(files[name])), "generation": "1"}

    if not (name := unquote(asked.path).partition("/b/bucket/o")[2].lstrip("/")):
        names, folders = listing(files, asked)
        found = {"items": list(map(described, names)), "prefixes": folders}
        return Answer(200, json.dumps(found | {"kind": "storage#objects"}).encode())
    if name not in files:
        return Answer(404)
    if asked.path.startswith("/download/"):
        return part_of(files[name], asked)
    return Answer(200, json.dumps(described(name)).encode())


def only_loopback(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        host = arguments[1][0] if event == "socket.connect" else arguments[0]
        assert host == "127.0.0.1", f"the client wants to reach {host}"


def load_from(scheme, address):
    """In a process of its own, since both clients read their environment on import."""
    # By default they would ask a cloud's metadata service, and gcsfs also Google's own API.
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        GCE_METADATA_HOST=address.removeprefix("http://"),
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
        GCSFS_NO_TELEMETRY="1",
        NO_GCE_CHECK="true",
        no_proxy="*",
    )
    sys.addaudithook(only_loopback)
    fsspec.config.conf["s3"] = {"anon": True, "endpoint_url": address}
    fsspec.config.conf["gs"] = fsspec.config.conf["gcs"] = {
        "token": "anon",
        "endpoint_url": address,
    }
    with pytest.raises(shardinit.CheckpointError, match="does not exist"):
        shardinit.load(nn.Linear(300, 300), f"{scheme}://bucket/other")
    return model_bytes(shardinit.load(nn.Linear(300, 300), f"{scheme}://bucket/run"))


@pytest.mark.parametrize(
    ("scheme", "library", "answer"), [("s3", "s3fs", as_s3), ("gs", "gcsfs", as_gcs)]
)
def test_a_folder_in_a_bucket_loads(scheme, library, answer, tmp_path):
    if importlib.util.find_spec(library) is None:
        missing(f"needs {library}, which is not installed")
    shardinit.save(model := nn.Linear(300, 300), tmp_path, max_file_mb=0.1)
    files = {f"run/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    with answering(lambda asked: answer(files, asked)) as address:
        assert run_alone(load_from, scheme, address) == model_bytes(model)
