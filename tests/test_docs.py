"""The manual's examples run, its links lead somewhere, and its reference is complete."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import perflab
from perflab.cli import _COMMANDS, main

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(examples, PAGES)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    source = "\n".join(examples(page))
    if "import triton" in source and sys.platform != "linux":
        pytest.skip("Triton is for Linux only")
    (tmp_path / "example.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_lists_every_public_name_and_flag(capsys):
    reference = (CHECKOUT / "docs/reference.md").read_text()
    modules = (perflab, perflab.alarms, perflab.bench, perflab.gpu, perflab.hlo, perflab.suite)
    public = {name for module in modules for name in module.__all__}
    for command in _COMMANDS:
        assert main([command, "--help"]) == 0
        public |= set(re.findall(r"--[a-z][a-z-]*", capsys.readouterr().out)) - {"--help"}
    assert {name for name in public if name not in reference} == set()
