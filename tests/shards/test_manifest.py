import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from trainflow.errors import InputError, TransientError
from trainflow.shards.manifest import read_manifest

A, B = '{"shard": "a", "num_sequences": 3}', '{"shard": "b", "num_sequences": 4}'
WIDS = {
    "__kind__": "wids-shard-index-v1",
    "wids_version": 1,
    "shardlist": [{"url": "a.tar", "nsamples": 3, "filesize": 10240}, {"url": "b.tar", "nsamples": 4}],
}


def shards(location):
    manifest = read_manifest(str(location))
    return dict(zip(manifest.urls(np.arange(len(manifest))), manifest.sizes.tolist(), strict=True))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "manifest.jsonl"


SPELLINGS = {
    "no final newline": f"{A}\n{B}".encode(),
    "blank lines": f"\n{A}\n \t\n{B}\n\n".encode(),
    "BOM and CRLF": f"{A}\r\n{B}\r\n".encode("utf-8-sig"),
    "CR": f"{A}\r{B}\r".encode(),
    "UTF-16": f"{A}\r\n{B}\r\n".encode("utf-16"),
    "with .tar": f"{A}\n{B}\n".replace('"a"', '"a.tar"').encode(),
    "with ./": f"{A}\n{B}\n".replace('"a"', '"./a"').encode(),
    "num_chunks": f"{A}\n{B}\n".replace("num_sequences", "num_chunks").encode(),
    "num_sequences wins": f"{A}\n{B}\n".replace("{", '{"num_chunks": 99, ').encode(),
    "whole floats": f"{A}\n{B}\n".replace("3", "3.0").encode(),
    "wids": json.dumps(WIDS).encode(),
    "indented wids with BOM": json.dumps(WIDS, indent=2).encode("utf-8-sig"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_shards(path, spelling):
    path.write_bytes(SPELLINGS[spelling])
    assert shards(path) == {f"{path.parent}/a.tar": 3, f"{path.parent}/b.tar": 4}


def test_compressed_manifest_at_a_file_url_with_glob_characters_is_read(tmp_path):
    (tmp_path / "[v1]*.jsonl.gz").write_bytes(gzip.compress(A.encode()))
    assert shards(f"file://{tmp_path}/[v1]*.jsonl.gz") == {f"{tmp_path}/a.tar": 3}


@pytest.mark.parametrize(("base", "root"), [("gs://bucket/v1", "gs://bucket/v1"), ("tars/", "{folder}/tars")])
def test_wids_base_applies_to_relative_names_only(path, base, root):
    entries = [{"url": url, "nsamples": 1} for url in ("a.tgz", "/elsewhere/a.tgz", "s3://other/a.tgz")]
    path.write_text(json.dumps({"base": base, "shardlist": entries}))
    assert list(shards(path)) == [f"{root.format(folder=path.parent)}/a.tgz", "/elsewhere/a.tgz", "s3://other/a.tgz"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"shard": "c", "num_seq', "not a JSON object"),
        ("17", "not a JSON object"),
        (B + B, "not a JSON object"),
        ('{"num_sequences": 3}', "`shard` is missing"),
        ('{"shard": 7, "num_sequences": 3}', "`shard` is 7"),
        ('{"shard": "", "num_sequences": 3}', '`shard` is ""'),
        ('{"shard": ["c"], "num_sequences": [3]}', r'`shard` is \["c"\]'),
        ('{"shard": "pipe:cat c", "num_sequences": 3}', "no command"),
        ('{"shard": "./pipe:cat c", "num_sequences": 3}', "no command"),
        ('{"shard": "c\\nd", "num_sequences": 3}', "control character"),
        ('{"shard": "c"}', "`num_sequences` is missing"),
        *((f'{{"shard": "c", "num_sequences": {n}}}', f"is {n}") for n in ("-1", "1.5", "true", "null", '"3"', "NaN")),
        (f'{{"shard": "c", "num_chunks": {10**30}}}', "`num_chunks` is 1000"),
        (A, "a.tar is already on line 2"),
        (A.replace('"a"', '"./a.tar"'), "a.tar is already on line 2"),
        ('{"shard": "\xe9", "num_sequences": 3}', "not UTF-8"),
    ],
)
def test_bad_row_is_refused_with_its_line(path, row, message):
    path.write_bytes(f"\r\n{A}\r\n\r\n{row}\r\n{B}\r\n".encode("latin-1"))
    with pytest.raises(InputError, match=f"manifest.jsonl:4: .*{message}"):
        read_manifest(str(path))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ('{"url": "b.tar", "nsamples": -4}', "`nsamples` is -4"),
        ('{"url": "a.tar", "nsamples": 4}', "already on line 2"),
        ('"b.tar"', "not an object"),
        ("{url}", "not valid JSON"),
    ],
)
def test_bad_wids_entry_is_refused_with_its_line(path, entry, message):
    path.write_text(f'{{"shardlist": [\n{{"url": "a.tar",\n"nsamples": 3}},\n{entry}\n]}}')
    with pytest.raises(InputError, match=f"manifest.jsonl:4: .*{message}"):
        read_manifest(str(path))


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "no shards"), ("\n\n", "no shards"), ('{"shardlist": [], "datasets": [{}]}', "each data set as a source")],
)
def test_manifest_without_its_own_shards_is_refused(path, content, message):
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        read_manifest(str(path))


@pytest.mark.parametrize(
    ("location", "message"), [("{}/missing", "does not exist"), ("{}", "is a folder"), ("nosuch://x", "not known")]
)
def test_wrong_location_is_bad_input(tmp_path, location, message):
    with pytest.raises(InputError, match=message):
        read_manifest(location.format(tmp_path))


@pytest.fixture
def web():
    """Serves a manifest with the status that the path names."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(int(self.path.split("/")[1]))
            self.send_header("Content-Length", str(len(A)))
            self.end_headers()
            self.wfile.write(A.encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_manifest_is_read_over_http(web):
    assert shards(f"{web}/200/manifest.jsonl?signature=se/cret") == {f"{web}/200/a.tar": 3}


@pytest.mark.parametrize(("status", "kind"), [(404, InputError), (403, InputError), (503, TransientError)])
def test_only_a_failure_that_can_pass_is_retried_and_none_shows_a_signature(web, status, kind):
    with pytest.raises(kind) as raised:
        read_manifest(f"{web}/{status}/manifest.jsonl?signature=a%2Fsecret")
    assert "secret" not in str(raised.value)


def test_manifest_is_read_from_s3(moto):
    bucket = moto.new_bucket()
    moto.client().put_object(Bucket=bucket, Key="web/manifest.jsonl", Body=A.encode())
    assert shards(f"s3://{bucket}/web/manifest.jsonl") == {f"s3://{bucket}/web/a.tar": 3}
    with pytest.raises(InputError, match="does not exist"):
        read_manifest(f"s3://{bucket}/code/manifest.jsonl")
