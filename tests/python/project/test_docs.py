"""The documentation's snippets run, its commands exist and its links lead somewhere.

The C++ snippets are built and run by the CTest test `installed_package`.
"""

import importlib
import multiprocessing
import os
import re
import runpy
import shlex
import textwrap
import warnings

import pytest

from deformkit._cli.main import make_parser
from deformkit._runtime.library import FallbackWarning
from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^( *)```(?P<language>\S*)\n(?P<code>.*?)^\1```$", re.MULTILINE | re.DOTALL)


def for_each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def python_script(page):
    """The page's Python blocks, each on the lines that it has in the page."""
    text, script = page.read_text(), ""
    for block in BLOCK.finditer(text):
        if block["language"] in ("python", "py"):
            script += "\n" * (text.count("\n", 0, block.start("code")) - script.count("\n"))
            script += textwrap.dedent(block["code"])
    return script


def run_script(script, folder):
    os.chdir(folder)
    os.environ["MPLBACKEND"] = "agg"
    warnings.simplefilter("error", FallbackWarning)
    runpy.run_path(str(script), run_name="__main__")


def runs_cleanly(page, tmp_path):
    """Each page gets a process, as some patch other libraries. Forking saves the slow imports."""
    script, folder = tmp_path / f"{page.name}.py", tmp_path / "empty"
    script.write_text(python_script(page))
    folder.mkdir()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["deformkit", "pytest", "torch._dynamo"])
    process = context.Process(target=run_script, args=(script, folder))
    process.start()
    process.join()
    return process.exitcode == 0


@for_each([page for page in PAGES if python_script(page)])
def test_python_snippets_run(page, tmp_path):
    assert runs_cleanly(page, tmp_path)


def test_a_failing_snippet_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n- Then:\n\n  ```python\n  assert x == 2\n  ```\n")
    assert python_script(page) == "\nx = 1\n\n\n\n\n\nassert x == 2\n"
    assert not runs_cleanly(page, tmp_path)


def commands(page):
    text = page.read_text()
    for block in BLOCK.finditer(text):
        if block["language"] in ("sh", "bash"):
            yield from block["code"].replace("\\\n", " ").splitlines()
    yield from re.findall(r"`([^`]+)`", BLOCK.sub("", text))


# The changelog names the commands of earlier releases.
@for_each([page for page in PAGES if page.name != "CHANGELOG.md"])
def test_commands_exist(page):
    makefiles = [ROOT / "Makefile", *ROOT.glob("tools/*.mk"), *ROOT.glob("packages/*/*.mk")]
    rules = "".join(file.read_text() for file in makefiles)
    targets = re.findall(r"^([\w-]+):", rules, re.MULTILINE)
    for command in commands(page):
        for target in re.findall(r"\bmake ([a-z][\w-]*)", command):
            assert target in targets, command
        for path in re.findall(
            r"(?<![\w/])(?:benchmarks|tools|examples|tests|src)/[\w/.-]+", command
        ):
            assert (ROOT / path).exists() or "*" in command, command
        if found := re.search(r"python -m deformkit ([a-z][^|>&;)]*)", command):
            make_parser().parse_args(shlex.split(found[1], comments=True))
        if found := re.search(r"python -m (benchmarks[\w.]*)(.*)", command):
            module = importlib.import_module(found[1] if "." in found[1] else "benchmarks.__main__")
            if hasattr(module, "make_parser"):
                module.make_parser().parse_args(shlex.split(found[2], comments=True))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_each(PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", BLOCK.sub("", page.read_text())):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_sites_menu_has_every_page():
    listed = re.findall(r'"([\w/-]+\.md)"', (ROOT / "zensical.toml").read_text())
    assert sorted(ROOT / "docs" / name for name in listed) == sorted(ROOT.glob("docs/**/*.md"))


@for_each([page for page in PAGES if page.name != "cpp.md"])
def test_no_snippet_escapes_the_tests(page):
    languages = {block["language"] for block in BLOCK.finditer(page.read_text())}
    assert not languages & {"cpp", "c++", "pycon", "python3"}
