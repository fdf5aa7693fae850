"""Downloads from a server of the test's own, on the loopback address, that breaks off."""

import contextlib
import hashlib
import http.server
import pickle
import shutil
import ssl
import subprocess
import threading
from pathlib import Path

import pytest

from metasplit import MetasplitError
from metasplit.data import download

CONTENT, FOLDER = pickle.dumps(list(range(2000))), Path("downloads/set")


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, start = self.server, int(self.headers.get("Range", "bytes=0-")[6:-1])
        server.starts.append(start)
        if server.redirect or start >= len(server.content):
            self.send_response(302 if server.redirect else 416)
            self.send_header("Location", server.redirect)
            return self.end_headers()
        start, size = start * server.resumes, len(server.content)
        self.send_response(206 if start else 200)
        self.send_header("ETag", hashlib.md5(server.content).hexdigest())
        if start:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        if server.states_length:
            self.send_header("Content-Length", size - start)
        self.end_headers()
        self.wfile.write(server.content[: server.ends_at][start:][: server.at_once])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(context=None):
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        vars(server).update(content=CONTENT, starts=[], ends_at=None, at_once=None, redirect=None)
        vars(server).update(resumes=True, states_length=True, address=f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving() as running:
        source = download.Source(f"http://{running.address}", {"labels.pkl": None})
        monkeypatch.setattr(download, "SOURCES", {"set": source})
        yield running


def fetched(mirror=None):
    download.download("set", FOLDER, mirror)
    assert [path.name for path in FOLDER.iterdir()] == ["labels.pkl"]
    return (FOLDER / "labels.pkl").read_bytes()


def test_a_connection_that_keeps_breaking_off_is_resumed(server):
    server.at_once = 2000
    assert fetched() == CONTENT and server.starts == [0, 2000, 4000]


@pytest.mark.parametrize(
    "later",
    [{}, {"resumes": False}, {"content": pickle.dumps(list(range(2000))[::-1])}, {"content": pickle.dumps([])}],
    ids=["resumed", "from the start", "changed", "shorter"],
)
def test_a_file_that_is_cut_short_is_refused_and_then_fetched_whole(server, later):
    server.ends_at = 1000
    with pytest.raises(MetasplitError, match=f"cut short at 1,000 of {len(CONTENT):,} bytes"):
        fetched()
    assert not FOLDER.exists()
    vars(server).update(later, ends_at=None, starts=[])
    assert fetched() == server.content and server.starts[0] == 1000


def test_so_is_one_of_no_stated_length(server):
    server.ends_at, server.states_length = 1000, False
    with pytest.raises(MetasplitError, match="cut short"):
        fetched()
    server.ends_at = None
    assert fetched() == CONTENT


def test_a_short_file_that_was_once_accepted_is_fetched_again(server):
    FOLDER.mkdir(parents=True)
    (FOLDER / "labels.pkl").write_bytes(CONTENT[:1000])
    assert fetched() == fetched() == CONTENT and server.starts == [0]


def test_https_that_fails_is_not_tried_as_http(server):
    with pytest.raises(MetasplitError, match="Cannot download"):
        fetched(f"https://{server.address}")
    assert not server.starts


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl for a certificate")
def test_a_redirect_from_https_to_http_is_refused(server, monkeypatch):
    request = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test -addext"
    subprocess.run(["openssl", *request.split(), "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    with serving(context) as secure, serving(context) as other:
        secure.redirect = f"http://{server.address}/labels.pkl"
        with pytest.raises(MetasplitError, match="which is not https"):
            fetched(f"https://{secure.address}")
        assert not server.starts
        secure.redirect = f"https://{other.address}/labels.pkl"
        assert fetched(f"https://{secure.address}") == CONTENT
