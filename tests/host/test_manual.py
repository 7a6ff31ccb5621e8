"""The manual: its examples, run in order in an empty folder, and its links."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)")
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
COMMAND = re.compile(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)


def shell(line):
    """What a terminal would show, but for the notice that there is no GPU."""
    define = f'cudaops() {{ "{sys.executable}" -m cudaops_cli "$@"; }}'
    finished = subprocess.run(
        ["bash", "-o", "pipefail", "-c", f"{define}; {line}"],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    assert finished.returncode == 0, f"$ {line}\n{finished.stdout}"
    return re.sub(r"cudaops: running on the CPU: .*\n", "", finished.stdout)


def blocks(name, *languages):
    return [block for block in BLOCK.findall(PAGES[name].read_text()) if block[0] in languages]


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "console")])
def test_commands_print_what_the_manual_shows(workdir, name):
    (workdir / "testcases").symlink_to(ROOT / "testcases")
    names = {}
    for language, text in blocks(name, "console", "python"):
        if language == "python" and name == "formats.md":  # There it makes and reads the files.
            exec(text, names)
        for line, shown in COMMAND.findall(text):
            printed = shell(line)
            assert doctest.OutputChecker().check_output(shown, printed, FLAGS), (line, printed)


@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name, "pycon")])
def test_python_prints_what_the_manual_shows(workdir, name):
    text = "\n".join(text for _, text in blocks(name, "pycon"))
    examples = doctest.DocTestParser().get_doctest(text, {}, name, name, 0)
    failed, attempted = doctest.DocTestRunner(optionflags=FLAGS).run(examples)
    assert attempted
    assert not failed


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in LINK.findall(BLOCK.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
