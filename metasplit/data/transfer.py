"""Brings one file from an address: whole, from where an earlier try stopped, and never by a step down from https."""

import contextlib
import http.client
import json
import re
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

from metasplit.files import write_json
from metasplit.progress_bars import progress_bar

TIMEOUT = 60  # seconds of silence
BLOCK = 1 << 16


class CutShort(OSError):
    pass


class _KeepingHttps(urllib.request.HTTPRedirectHandler):
    def redirect_request(
        self, req: urllib.request.Request, fp: Any, code: int, msg: str, headers: Any, newurl: str
    ) -> Any:
        if req.type == "https" and not newurl.lower().startswith("https:"):
            fp.close()
            raise OSError(f"it redirects to {newurl}, which is not https")
        return super().redirect_request(req, fp, code, msg, headers, newurl)


def transfer(url: str, path: Path) -> None:
    """Tries again for as long as each try gets further. After an error, `path` has what has arrived."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        before = _size(path)
        try:
            _append(url, path)
        except (CutShort, http.client.IncompleteRead, ConnectionError, TimeoutError):
            if _size(path) <= before:
                raise
        else:
            _note_of(path).unlink()
            return


def _append(url: str, path: Path) -> None:
    earlier: Any = {}
    with contextlib.suppress(OSError, ValueError):
        earlier = json.loads(_note_of(path).read_bytes())
    start = _size(path) if earlier.get("url") == url else 0
    request = urllib.request.Request(
        url, headers={"User-Agent": "metasplit"} | ({"Range": f"bytes={start}-"} if start else {})
    )
    try:
        response = urllib.request.build_opener(_KeepingHttps).open(request, timeout=TIMEOUT)
    except urllib.error.HTTPError as error:
        error.close()
        if not start or error.code != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        path.unlink()
        return _append(url, path)
    with response:
        part = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        stated = part[2] if part else response.headers.get("Content-Length")
        length = None if stated is None else int(stated)
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        note, offset = {"url": url, "length": length, "version": version}, int(part[1]) if part else 0
        if offset and (offset != start or note != earlier):  # the file has changed, and the two parts do not join
            if not start:
                raise OSError("the server sent only a part of it")
            path.unlink()
            return _append(url, path)
        with (
            path.open("ab" if offset else "wb") as file,
            progress_bar(desc=path.stem, total=length, initial=offset, unit="B", unit_scale=True, leave=False) as bar,
        ):
            write_json(_note_of(path), note)
            while block := response.read1(BLOCK):
                bar.update(file.write(block))
    if length is not None and _size(path) != length:
        raise CutShort(f"it was cut short at {_size(path):,} of {length:,} bytes")


def _note_of(path: Path) -> Path:
    """Says which version of which file `path` is the start of."""
    return path.with_name(path.name + ".json")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
