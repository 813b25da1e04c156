"""The README, the docs, the examples and the notebooks all run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def name(path):
    return path.name


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=name)
def test_the_code_on_a_page_runs(page):
    exec("\n".join(blocks(page)), {})


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize(
    ("script", "launcher", "expected"),
    [
        ("demo.py", [], "saved density.png"),
        ("register_images.py", [], "found motion"),
        (
            "sharded.py",
            [
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                "--nproc-per-node=2",
            ],
            "rank 1: Bandwidth",
        ),
    ],
)
def test_examples(script, launcher, expected, tmp_path):
    command = [sys.executable, *launcher, str(ROOT / "examples" / script)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    assert expected in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=name)
def test_notebooks(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    notebook = nbformat.read(path, 4)
    assert "image/png" in str(notebook), "it is stored without its pictures; run `make notebooks`"
    assert "image/png" in str(NotebookClient(notebook).execute())
