"""Runs all that is in examples/, and the Python blocks of the pages under docs/.

Nothing is skipped for a missing package, so pytest takes this file only when it is named, and its
folder is not. The README's blocks are run by check_install.py.
"""

import re
import shutil
import socket
import socketserver
import threading

import numpy as np
import pytest

import asyncio_tensors.ingest  # noqa: F401  a block that awaits would import it on its loop

from ..support.children import ROOT, python
from .pages import PAGES, README, compiled, evaluate, fences, name_of

EXAMPLES = sorted(ROOT.glob("examples/[!._]*"))
PRINTS = {
    "batched_inference.py": ["100 requests were answered"],
    "busy_service.py": [r"[1-9]\d* busy requests.*\n.* and right: True"],
    "image_workers.py": ["300 images in .*\nThe results are right: True"],
    "ingest_service.py": ["again: duplicate", "{'sequence': 19}", "200 rows are restored"],
    "load_model.py": [r"under \d+ requests; 0 torn", "does not fit the module"],
    "quickstart.py": ["Checkpoint to .*: 32 tensors.*\n.*right", "Live feed: 64 .*\n.*right"],
    "ray_statistics.py": [r"4,000 images: red 31\.[2-8], green 63\.[2-8], blue 127\.[2-8]"],
    "replay_buffer.py": [r"rows, from offset [1-9].*\nthe weights are learnt: True"],
    "resume_training.py": [
        r"killed\nresumed after step 20\n.*unbroken run: True",
        r"the best step is ([123]0); kept are \[\1, 40\]\nthe export gives its loss: True",
    ],
    "test_suite": [r"(?m)^([7-9]|\d\d+) passed(, \d+ warnings?)? in"],
    "train_from_raw_files.py": [r"untrained: accuracy 0\.[0-3]", r"epoch 2: accuracy 0\.9"],
    "train_language_model.py": [r"loss 0\.\d+ after 60 steps\nthe same global batches: True"],
    "valkey_sink.py": ["1,000 rows; each once, in order: True"],
}
PLUGINS = ["-p", "anyio", "-p", "_asyncio_tensors_pytest"]
PYTEST = ["-m", "pytest", "--disable-plugin-autoload", *PLUGINS]  # installed or not, the same
WITH_PYTHON = [
    page
    for page in PAGES
    if page != README and any(language.startswith("python") for language, _ in fences(page))
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_example(example, tmp_path):
    if example.name == "valkey_sink.py" and not shutil.which("valkey-server"):
        pytest.skip("valkey-server is not installed")
    if example.is_dir():
        shutil.copytree(example, tmp_path / example.name)
        result = python(*PYTEST, "-q", example.name, cwd=tmp_path, text=True)
    else:
        result = python(example, cwd=tmp_path, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not result.stderr or example.name == "ray_statistics.py"  # Ray logs there
    assert example.name in PRINTS, "say in PRINTS what this example should print"
    for pattern in PRINTS[example.name]:
        assert re.search(pattern, result.stdout), result.stdout


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)


@pytest.fixture
def given():
    """Names that a block may use without defining them: a client needs a server."""
    with socketserver.TCPServer(("127.0.0.1", 0), Echo) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        host, port = server.server_address
        yield {"socket": socket, "host": host, "port": port, "array": np.ones(3)}
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("page", WITH_PYTHON, ids=name_of)
def test_page(page, given, tmp_path, monkeypatch):
    """A page's blocks run in order, in one namespace. One that defines a test also goes to pytest.

    One marked `python not-run`, since it needs a GPU, a model or the internet, is only compiled.
    """
    monkeypatch.chdir(tmp_path)
    for language, text in fences(page):
        if not language.startswith("python"):
            continue
        code = compiled(text, page)
        if language == "python not-run":
            continue
        evaluate(code, given)
        if "def test_" in text:
            (tmp_path / "test_block.py").write_text(text, "utf-8")
            result = python(*PYTEST, "test_block.py", text=True)
            assert result.returncode == 0, result.stdout + result.stderr
