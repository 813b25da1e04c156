"""The README, the docs, the examples and the notebooks all run, and the manual is complete."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from matplotlib import pyplot
from nbclient import NotebookClient
from sphinx.util.inventory import InventoryFile

import torchparzen as tp

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
MOVING = DOCS / "moving.md"
NEEDS_RANKS = DOCS / "distributed.md"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TWO_RANKS = [*TORCHRUN, "--nproc-per-node=2"]


def read(page):
    return page.read_text(encoding="utf-8")


def code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", read(page), re.DOTALL))


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def name(path):
    return path.name


def run_python(*arguments, folder):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.check_output(
        [sys.executable, *arguments], cwd=folder, env=environment, text=True
    )


def public_names():
    for package in ("", ".nn", ".sklearn", ".plot", ".distributed"):
        module = importlib.import_module(f"torchparzen{package}")
        yield from (f"{module.__name__}.{name}" for name in module.__all__)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if code(page) and page != NEEDS_RANKS], ids=name
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch, request):
    """`make pictures` stores what this leaves in its folder."""
    monkeypatch.chdir(tmp_path)
    request.addfinalizer(lambda: pyplot.close("all"))
    exec(compile(code(page), f"the code of {page.name}", "exec"), {})
    shown = re.findall(r"!\[.*?\]\((.*?)\)", prose(page), re.DOTALL)
    assert {picture.name for picture in tmp_path.glob("*.png")} <= set(shown)


def test_the_code_for_several_processes_runs(tmp_path):
    (tmp_path / "program.py").write_text(code(NEEDS_RANKS), encoding="utf-8")
    assert "rank 1: Bandwidth" in run_python(*TWO_RANKS, "program.py", folder=tmp_path)


@pytest.mark.parametrize("shape", [(60,), (60, 1)], ids=str)
def test_the_recipes_for_moving_hold_in_one_dimension(shape):
    """Each recipe asserts that it agrees with the other library."""
    namespace = {}
    exec(code(MOVING).replace("size=(60, 2)", f"size={shape}"), namespace)
    assert namespace["rows"].shape == shape


def kdepy_kernels():
    rows = re.findall(r"^\| `(\w+)` \| `(\w+)` \| .*?([\d.]+) \|$", read(MOVING), re.MULTILINE)
    return [(theirs, ours, float(factor)) for theirs, ours, factor in rows]


def test_the_factors_for_kdepy_give_unit_variance():
    variances = [tp.Parzen([0.0], h, kernel=ours).variance for _, ours, h in kdepy_kernels()]
    np.testing.assert_allclose(variances, np.ones(9), rtol=1e-3)  # the page gives four digits


@pytest.mark.parametrize("shape", [(60,), (60, 1), (60, 2)], ids=str)
def test_the_recipes_for_kdepy(shape):
    kdepy = pytest.importorskip("KDEpy", reason="it needs a C compiler, so only `bench` has it")
    random = np.random.default_rng(0)
    rows, widths = random.normal(size=shape), random.uniform(0.3, 1, 60)
    for theirs, ours, factor in kdepy_kernels():
        expected = kdepy.NaiveKDE(theirs, bw=0.7).fit(rows).evaluate(rows)
        actual = tp.density(rows, rows, 0.7 * factor, kernel=ours)
        np.testing.assert_allclose(actual, expected, rtol=1e-3, err_msg=theirs)

    expected = kdepy.NaiveKDE(bw=widths).fit(rows).evaluate(rows)
    np.testing.assert_allclose(tp.density(rows, rows, tp.Bandwidth(per_sample=widths)), expected)

    grid, expected = kdepy.FFTKDE(bw=0.5).fit(rows).evaluate(256)
    actual = tp.density(grid.reshape(-1, *rows.shape[1:]), rows, 0.5, backend="torch")
    np.testing.assert_allclose(actual, expected, atol=1e-3)  # KDEpy bins the rows

    inside = np.abs(rows).reshape(60, -1)
    mirrored = np.concatenate([inside, inside * [-1, 1][: inside.shape[1]]])
    expected = 2 * kdepy.NaiveKDE(bw=0.5).fit(mirrored).evaluate(inside)
    low = [0, -np.inf][: inside.shape[1]]
    np.testing.assert_allclose(tp.density(inside, inside, 0.5, bounds=(low, np.inf)), expected)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^):]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link)] == []


def test_the_reference_has_every_public_name(tmp_path):
    run_python("-m", "sphinx", "--quiet", DOCS, tmp_path, folder=ROOT)
    inventory = InventoryFile.loads((tmp_path / "objects.inv").read_bytes(), uri="").data
    documented = {name for kind in inventory.values() for name in kind}
    assert set(public_names()) - documented == set()
    overview = read(DOCS / "reference.md")
    assert [x for x in public_names() if f"{x.rpartition('.')[2]}`" not in overview] == []


@pytest.mark.parametrize(
    ("script", "launcher", "expected"),
    [
        ("demo.py", [], "saved density.png"),
        ("register_images.py", [], "found motion"),
        ("sharded.py", TWO_RANKS, "rank 1: Bandwidth"),
    ],
)
def test_examples(script, launcher, expected, tmp_path):
    assert expected in run_python(*launcher, ROOT / "examples" / script, folder=tmp_path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=name)
def test_notebooks(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    notebook = nbformat.read(path, 4)
    assert "image/png" in str(notebook), "it is stored without its pictures; run `make notebooks`"
    assert "image/png" in str(NotebookClient(notebook).execute())
