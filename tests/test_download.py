import hashlib
import random
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from test_cure_tsr import LAYOUTS

from support import Study
from weatherproof.data import download as download_module
from weatherproof.data.download import download_file
from weatherproof.data.settings import DatasetConfig
from weatherproof.data.sources.cure_tsr import MD5 as PUBLISHED_MD5
from weatherproof.data.sources.cure_tsr import CureTsr
from weatherproof.data.sources.gtsrb import Gtsrb
from weatherproof.errors import UserError

CONTENT = random.Random(0).randbytes(300_000)
MD5 = hashlib.md5(CONTENT).hexdigest()


class Handler(BaseHTTPRequestHandler):
    """Responds with each of the server's `faults` in turn, and then correctly."""

    def do_GET(self):
        server, offset = self.server, int(self.headers["Range"].removeprefix("bytes=").rstrip("-"))
        server.offsets.append(offset)
        fault = server.faults.pop(0) if server.faults else None
        body = server.content[offset:] if server.ranges else server.content
        status, headers = 416 if not body else 206 if server.ranges else 200, {}
        if "python" in self.headers["User-Agent"].lower():
            status, body = 403, b""
        elif isinstance(fault, int):
            status, body, headers = fault, b"", {"Retry-After": "3"} if fault == 429 else {}
        elif fault in ("text/html", "text/plain"):
            status, body, headers = 200, b"Back soon", {"Content-Type": fault}
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[: 2 * len(body) // 3] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.offsets = []
        http_server.ranges = True
        http_server.faults = []
        http_server.content = CONTENT
        http_server.url = f"http://127.0.0.1:{http_server.server_port}/data.zip"
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        yield http_server
        http_server.shutdown()


@pytest.fixture
def delays(monkeypatch):
    recorded = []
    monkeypatch.setattr(download_module.time, "sleep", recorded.append)
    return recorded


@pytest.mark.parametrize("ranges", [True, False])
def test_download_retries_transient_errors(ranges, server, delays, tmp_path):
    server.ranges, server.faults = ranges, [429, "cut", 504, "text/html", "text/plain"]
    download_file(server.url, MD5, tmp_path / "data.zip")
    assert (tmp_path / "data.zip").read_bytes() == CONTENT
    assert delays == [3, 1, 2, 4, 8]
    assert min(server.offsets[2:]) > 100_000


def test_exhausted_retries_keep_the_partial_file(server, delays, tmp_path):
    server.faults = ["cut", *["text/html"] * 6]
    with pytest.raises(UserError, match=r"(?s)web page.*dataset\.path.*make demo"):
        download_file(server.url, MD5, tmp_path / "data.zip")
    assert not (tmp_path / "data.zip").exists()
    download_file(server.url, MD5, tmp_path / "data.zip")
    assert (tmp_path / "data.zip").read_bytes() == CONTENT
    assert server.offsets[-1] > 100_000


def test_404_is_not_retried(server, delays, tmp_path):
    server.faults = [404]
    with pytest.raises(UserError, match="404"):
        download_file(server.url, MD5, tmp_path / "data.zip")
    assert not delays


def test_complete_partial_file_is_verified_and_renamed(server, tmp_path):
    (tmp_path / "data.zip.part").write_bytes(CONTENT)
    download_file(server.url, MD5, tmp_path / "data.zip")
    assert (tmp_path / "data.zip").read_bytes() == CONTENT


def test_a_wrong_checksum_leaves_no_archive(server, tmp_path):
    with pytest.raises(UserError, match=r"data\.zip has the checksum"):
        download_file(server.url, "0" * 32, tmp_path / "data.zip")
    assert not {"data.zip", "data.zip.part"} & {path.name for path in tmp_path.iterdir()}


def test_mirror_defaults_to_the_published_checksum():
    mirror = "http://127.0.0.1/m"
    (default,), (custom,) = (
        CureTsr(DatasetConfig(url=mirror, checksum=checksum)).list_downloads([])
        for checksum in (None, MD5)
    )
    assert (default.url, default.md5, custom.md5) == (mirror, PUBLISHED_MD5, MD5)
    assert default.file != custom.file
    assert (
        Gtsrb(DatasetConfig(url=mirror)).list_downloads([])[2].url
        == f"{mirror}/GTSRB_Final_Test_GT.zip"
    )


def test_a_study_runs_from_a_flaky_mirror_to_its_report(server, tmp_path):
    server.content, server.faults = LAYOUTS["published"]["CURE-TSR.zip"], ["text/html", "cut"]
    checksum = hashlib.md5(server.content).hexdigest()
    study = Study(tmp_path, dataset={"kind": "cure-tsr", "url": server.url, "checksum": checksum})
    study.run()
    assert set(study.read_table("datasets").images) == {3}
    assert "not presented as a reproduction" in (study.results / "report.html").read_text()
