"""The examples of the command line in the manual, run in order in an empty folder."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^```(console|python)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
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


@pytest.mark.parametrize("page", ["commands.md", "formats.md"])
def test_examples_print_what_the_manual_shows(workdir, page):
    blocks = BLOCK.findall((ROOT / "docs" / page).read_text())
    assert blocks
    names = {}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for language, text in blocks:
        if language == "python":
            exec(text, names)
            continue
        for line, shown in COMMAND.findall(text):
            printed = shell(line)
            assert doctest.OutputChecker().check_output(shown, printed, flags), (line, printed)
