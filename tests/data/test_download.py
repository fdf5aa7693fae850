import functools
import hashlib
import http.server
import shutil
import threading
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from metasplit.data import download
from metasplit.errors import MetasplitError
from tests.data import forms


@pytest.fixture(scope="module")
def published(tmp_path_factory, pictures):
    served, source = tmp_path_factory.mktemp("served"), tmp_path_factory.mktemp("source")
    forms.cache_pickles(served, pictures)
    forms.tiered(served, pictures, prefix="tiered-imagenet-")
    forms.omniglot(source, pictures)
    forms.class_lists(source / "cifar100", pictures)
    for folder in source.iterdir():
        shutil.make_archive(served / folder.name, "zip", source, folder.name)
    return served


@pytest.fixture
def server(tmp_path, monkeypatch, published):
    """Serves small files under the published names, on the loopback address, in place of the real addresses."""
    served = shutil.copytree(published, tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name, real in list(download.SOURCES.items()):
            sums = {
                file: md5 and hashlib.md5((served / file).read_bytes()).hexdigest() for file, md5 in real.md5.items()
            }
            monkeypatch.setitem(
                download.SOURCES, name, download.Source(f"http://127.0.0.1:{running.server_port}", sums)
            )
        yield served
        running.shutdown()


@pytest.mark.parametrize("name", sorted(download.SOURCES))
def test_only_download_true_downloads_and_later_commands_find_it(server, cli, name):
    assert "download=true" in cli("prepare_data", f"data={name}", fails=True)
    assert not Path("data").exists()
    printed = cli("prepare_data", f"data={name}", "download=true", "data.size=16")
    assert "test      4 classes      35 examples" in printed and "non-standard" in printed
    assert Image.open(printed.split("contact sheet: ")[1].strip()).height > 200
    shutil.rmtree(server)
    assert cli("prepare_data", f"data={name}", "data.size=16") in printed


@pytest.mark.parametrize(("content", "message"), [(b"<html>quota", "web page"), (b"\x80\x02}", "MD5"), (None, "404")])
def test_a_failed_download_is_named_and_can_be_retried(server, cli, content, message):
    file = server / "mini-imagenet-cache-test.pkl"
    good = file.rename(server / "good")
    if content:
        file.write_bytes(content)
    error = cli("prepare_data", "data=mini-imagenet", "download=true", fails=True)
    assert message in error and file.name in error
    assert "needs its files" in cli("prepare_data", "data=mini-imagenet", fails=True)
    good.replace(file)
    (server / "mini-imagenet-cache-train.pkl").unlink()  # already fetched
    assert "cache pickles" in cli("prepare_data", "data=mini-imagenet", "download=true")


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    (tmp_path / "inside").mkdir()
    with zipfile.ZipFile(tmp_path / "inside" / "bad.zip", "w") as archive:
        archive.writestr("../escaped.txt", "")
    with pytest.raises(MetasplitError, match=r"bad\.zip.*outside"):
        download.extract(tmp_path / "inside" / "bad.zip")
    assert not list(tmp_path.rglob("escaped.txt"))
