"""The examples run, the links lead somewhere, and the reference matches the code."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import jax.numpy as jnp
import optax
import pytest
from sklearn.datasets import load_wine

import proxjax as pj

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    load_wine(as_frame=True).frame.to_csv("table.csv", index=False)
    exec(compile("\n".join(examples(page)), page.name, "exec"), {})


@pytest.mark.parametrize("name", ["hyper", "networks.modules", "prox.update"])
def test_docstring_examples_run(name):
    failed, attempted = doctest.testmod(importlib.import_module(f"proxjax.{name}"))
    assert attempted > 0 == failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(
                r"^#+ (.+)", path.read_text(encoding="utf-8").lower(), re.MULTILINE
            )
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("suffix", ["", ".deep", ".plot", ".sklearn", ".experiments"])
def test_reference_matches_the_code(suffix):
    module = importlib.import_module(f"proxjax{suffix}")
    section = (
        (ROOT / "docs/api.md")
        .read_text(encoding="utf-8")
        .split(f"## `proxjax{suffix}`")[1]
        .split("\n## ")[0]
    )
    entries = dict(re.findall(r"^\| `(\w+)(?:\((.*?)\))?` \|", section, re.MULTILINE))
    assert entries.keys() == set(module.__all__) - {"deep"}
    names = {name: getattr(pj, name) for name in pj.__all__} | {"jnp": jnp, "optax": optax}
    for name, arguments in entries.items():
        if arguments:
            documented = eval(f"lambda {arguments}: 0", names)
            assert parameters(documented) == parameters(getattr(module, name)), name
