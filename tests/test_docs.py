"""The manual's examples and the notebooks run."""

import inspect
import operator
import re
import runpy
from pathlib import Path

import nbclient
import nbformat
import pytest
from matplotlib import pyplot as plt

import jaxrl as rl
from jaxrl.cli import study_files

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.slow
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    runpy.run_path("example.py")
    plt.close("all")
    assert capsys.readouterr().out


def test_the_readmes_sweep_prints_the_table_shown(jaxrl):
    command = re.search(r"bin/jaxrl (sweep .*)", PAGES[0].read_text(encoding="utf-8"))[1]
    table = jaxrl(command).split("\n\n")[0]
    printed = [line.split() for line in table.splitlines() if line.strip("─ ")]
    assert printed == [line.split() for line in blocks(PAGES[0], "text")[0].splitlines()]


def test_the_example_files(tmp_path):
    grid, table = blocks(ROOT / "docs/formats.md", "text")
    (tmp_path / "table.csv").write_text(table)
    (tmp_path / "study.toml").write_text(blocks(ROOT / "docs/formats.md", "toml")[0])
    assert rl.env(grid) == rl.env("4x3") and rl.solve(tmp_path / "table.csv").start_value == pytest.approx(-1 / 0.9)
    assert study_files.read(tmp_path / "study.toml")["axes"].shape == (2, 2, 16)


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.parametrize("name", ["fields", "api"])
def test_a_reference_is_current(name):
    page = runpy.run_path(str(ROOT / f"docs/{name}.py"))["page"]()
    assert page == (ROOT / f"docs/{name}.md").read_text(encoding="utf-8")


def test_the_reference_explains_every_argument_of_every_function():
    reference = runpy.run_path(str(ROOT / "docs/api.py"))
    listed = " ".join(reference["FUNCTIONS"].values()).split()
    assert {name for name in rl.__all__ if inspect.isfunction(getattr(rl, name))} <= set(listed)
    for name in listed:
        function = operator.attrgetter(name)(rl)
        arguments = set(inspect.signature(function).parameters)
        explained = set(re.findall(r"\w+", " ".join(reference["entries"](function))))
        assert explained <= arguments, name
        if "Other arguments are as for `sweep`" in function.__doc__:
            explained |= set(inspect.signature(rl.sweep).parameters)
        assert arguments <= explained | {"agent", "env"}, name


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_notebooks_at_a_small_size(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    assert "QUICK = False" in first.source
    first.source = first.source.replace("QUICK = False", "QUICK = True")
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
