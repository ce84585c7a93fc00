"""Copying a prefix with the real boto3, from a stand-in for S3 on loopback that can misbehave."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

import numpy as np
import pytest

from headstart import LLM
from headstart.deployment.s3 import download
from headstart.errors import ModelError

URL = "s3://bucket/m"


def etag(body):
    return f'"{sha256(body).hexdigest()[:32]}"'


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        objects, url = self.server.objects, urlsplit(self.path)
        if "list-type" in url.query:
            return self.list_one(dict(parse_qsl(url.query)))
        key = unquote(url.path).removeprefix("/bucket/m/")
        if self.command == "GET":
            self.server.fetched.append(key)
            objects |= self.server.replacements
        if self.headers["If-Match"] not in (None, etag(objects[key])):
            return self.reply(b"<Error><Code>PreconditionFailed</Code></Error>", 412)
        first, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
        body = objects[key][int(first) : int(last) + 1 if last else None]
        return self.reply(body, sent=self.server.bytes_before_a_drop)

    do_HEAD = do_GET  # noqa: N815

    def list_one(self, query):
        """One object on each page. The last belongs to a model whose name only starts alike."""
        objects = {f"m/{key}": body for key, body in self.server.objects.items()} | {"m-2/a": b""}
        page = int(query.get("continuation-token", 0))
        keys = [key for key in objects if key.startswith(query["prefix"])][page:]
        listing = "".join(
            f"<Contents><Key>{key}</Key><Size>{len(objects[key])}</Size>"
            f"<ETag>{etag(objects[key])}</ETag>"
            "<LastModified>2024-01-01T00:00:00Z</LastModified></Contents>"
            for key in keys[:1]
        )
        if keys[1:]:
            listing += "<IsTruncated>true</IsTruncated>"
            listing += f"<NextContinuationToken>{page + 1}</NextContinuationToken>"
        return self.reply(f"<ListBucketResult>{listing}</ListBucketResult>".encode())

    def reply(self, body, status=200, sent=None):
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", etag(body))
        self.end_headers()
        self.wfile.write(body[:sent] if self.command == "GET" else b"")


@pytest.fixture
def s3(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched, server.replacements, server.bytes_before_a_drop = [], {}, None
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("boto3.DEFAULT_SESSION", None)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def contents(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


def test_a_deployments_model_is_fetched_once(s3, tiny, tmp_path, llm, caplog, monkeypatch):
    monkeypatch.setenv("SERVING_DOWNLOAD_DIR", str(tmp_path / "downloads"))
    s3.objects = contents(tiny)
    (tmp_path / "serving.properties").write_text(f"option.model_id={URL}")
    for _ in range(2):
        with caplog.at_level("INFO", "headstart"), LLM(tmp_path) as loaded:
            assert np.array_equal(loaded.logits("a"), llm.logits("a"))
        assert sorted(s3.fetched) == sorted(s3.objects)
    assert f"Using the packed weights in {tmp_path / 'downloads'}" in caplog.text


def test_a_key_that_leaves_the_folder_an_empty_prefix_and_no_boto3(s3, tmp_path, monkeypatch):
    s3.objects = {"../../outside": b""}
    with pytest.raises(ModelError, match="outside its folder"):
        download(URL, tmp_path)
    with pytest.raises(ModelError, match="holds no files"):
        download("s3://bucket/absent/", tmp_path)
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ModelError, match=r"pip install .\.\[s3\]"):
        download(URL, tmp_path)


def test_folders_markers_and_files_may_trade_places(s3, tmp_path):
    s3.objects = {
        "original": b"",
        "original/params.json": b"{}",
        "b/": b"",
        "b/c/d": b"1",
        "e": b"",
    }
    expected = {"original/params.json": b"{}", "b/c/d": b"1", "e": b""}
    assert contents(download(URL, tmp_path)) == expected
    s3.objects = {"b": b"now a file", "e/f": b"now in a folder"}
    assert contents(download(URL, tmp_path)) == s3.objects


@pytest.mark.parametrize("keys", [("a", "a/b/c"), ("a/b", "a//b")])
def test_keys_that_form_no_tree_are_named(s3, tmp_path, keys):
    s3.objects = dict.fromkeys(keys, b"data")
    with pytest.raises(ModelError, match=f"'m/{keys[0]}' and 'm/{keys[1]}' cannot both be files"):
        download(URL, tmp_path)


def test_a_connection_that_keeps_dropping(s3, tmp_path):
    s3.objects, s3.bytes_before_a_drop = {"weights": b"0123456789"}, 3
    with pytest.raises(ModelError, match=f"Cannot read {URL}: the download kept breaking off"):
        download(URL, tmp_path)
    assert not contents(tmp_path)
    s3.bytes_before_a_drop = None
    assert contents(download(URL, tmp_path)) == s3.objects


@pytest.mark.parametrize("size", [4, 9 * 2**20], ids=["in one request", "in ranges"])
def test_a_model_that_is_replaced_meanwhile_is_never_mixed(s3, tmp_path, size):
    s3.objects, s3.replacements = {"weights": b"a" * size}, {"weights": b"b" * size}
    with pytest.raises(ModelError, match=r"(changed while|did not match).*[sS]tart again"):
        download(URL, tmp_path)
    assert contents(download(URL, tmp_path)) == s3.replacements


def test_replicas_that_share_a_folder_fetch_each_file_once(s3, tmp_path):
    s3.objects = {name: name.encode() * 1000 for name in "abc"}
    with ThreadPoolExecutor(3) as pool:
        copies = list(pool.map(lambda _: contents(download(URL, tmp_path)), range(3)))
    assert copies == [s3.objects] * 3 and s3.fetched == list("abc")


def test_an_endpoint_that_is_no_url(s3, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "no url")
    with pytest.raises(ModelError, match="Invalid endpoint"):
        download(URL, tmp_path)
