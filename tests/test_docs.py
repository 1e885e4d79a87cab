"""The examples in the docstrings, the README and docs/ run, and the reference lists every public name."""

import doctest
import importlib.metadata
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import ftcheck

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(ftcheck.__path__, "ftcheck.")]
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def test_docstrings():
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch}, optionflags=FLAGS)
        for name in MODULES
    ]
    assert sum(result.attempted for result in results) > 0 and not any(result.failed for result in results)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if ">>>" in page.read_text()], ids=lambda page: page.name
)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text().replace("```", "\n")  # a fence ends the expected output
    test = doctest.DocTestParser().get_doctest(text, {"__name__": "docs"}, page.name, str(page), 0)
    assert doctest.DocTestRunner(optionflags=FLAGS).run(test).failed == 0


def test_the_reference_is_complete():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in ftcheck.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize(
    "fn",
    [
        fn
        for package in (ftcheck, ftcheck.optim)
        for name in package.__all__
        if inspect.isfunction(fn := getattr(package, name))
    ],
)
def test_a_public_function_has_args_returns_and_an_example(fn):
    expected = ["Args:", "Returns:", ">>>", *(f"{each}: " for each in inspect.signature(fn).parameters)]
    assert [words for words in expected if words not in fn.__doc__] == []


def test_the_version_is_the_installed_one():
    assert ftcheck.__version__ == importlib.metadata.version("ftcheck")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
