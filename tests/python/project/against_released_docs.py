"""What the last release's manual shows still works. `make test-released-docs` runs this."""

import re
import shlex

from deformkit._cli.main import make_parser
from support import ROOT
from test_docs import commands, for_each, python_script, runs_cleanly

PAGES = sorted((ROOT / "build/released-docs").rglob("*.md"))


def test_the_manual_is_there():
    assert any(map(python_script, PAGES))


@for_each([page for page in PAGES if python_script(page)])
def test_python_snippets_run(page, tmp_path):
    assert runs_cleanly(page, tmp_path)


@for_each(PAGES)
def test_the_changelog_names_each_flag_that_is_gone(page):
    newest = (ROOT / "CHANGELOG.md").read_text().split("\n## ")[1]
    for command in commands(page):
        if found := re.search(r"python -m deformkit ([a-z][^|>&;)]*)", command):
            _, unknown = make_parser().parse_known_args(shlex.split(found[1], comments=True))
            assert all(f"`{word}`" in newest for word in unknown if word.startswith("--")), command
