"""Outputs appear whole or not at all, and pipes, devices and links are written through."""

import os
import signal
import stat
from pathlib import Path

import pytest

from cudaops_cli.errors import MachineError
from cudaops_cli.files import output

RUN = "softmax --backend cpu in.bin"


@pytest.fixture
def result(cli):
    """Writes in.bin, and gives the bytes of its result."""
    cli("gen softmax in.bin --shape 4,32,100")
    cli(f"{RUN} first.bin")
    content = Path("first.bin").read_bytes()
    Path("first.bin").unlink()
    return content


def names():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("alias", ["same", "spelling", "symlink", "hardlink"])
@pytest.mark.parametrize("command", [RUN, "convert softmax in.bin"])
def test_out_is_in(cli, result, command, alias):
    before = Path("in.bin").read_bytes()
    Path("symlink").symlink_to("in.bin")
    Path("hardlink").hardlink_to("in.bin")
    out = {"same": "in.bin", "spelling": Path("in.bin").absolute()}.get(alias, alias)
    assert "same file as the input" in cli(command, out, code=2).err
    assert Path("in.bin").read_bytes() == before


def test_out_is_the_file_on_standard_input(spawn, result):
    with Path("in.bin").open("rb") as file:
        assert "same file" in spawn("softmax - in.bin", stdin=file, code=2).err


def test_out_is_the_expected_file(cli, result):
    Path("want.bin").write_bytes(bytes(len(result)))
    assert "same file" in cli(f"{RUN} want.bin --expect want.bin", code=2).err
    assert not any(Path("want.bin").read_bytes())


@pytest.mark.parametrize(
    ("out", "phrase"),
    [
        ("absent/out.bin", "absent does not exist"),
        (".", "it is a folder"),
        ("absent/", "not the name of a file"),
        ("", "cannot write"),
        ("in.bin/out.bin", "not a directory"),
        ("x" * 300, "too long"),
    ],
)
def test_a_place_that_cannot_be_written(cli, result, out, phrase):
    assert phrase in cli(RUN, out, code=2).err
    assert names() == ["in.bin"]


def test_the_null_device_is_not_replaced(cli, result):
    cli(f"{RUN} /dev/null")
    assert "PASS" in cli(f"{RUN} /dev/null --check").err
    assert Path("/dev/null").is_char_device()
    assert names() == ["in.bin"]


@pytest.mark.parametrize("exists", [True, False])
def test_a_symbolic_link_is_written_through(cli, result, exists):
    Path("elsewhere").mkdir()
    if exists:
        Path("elsewhere/real").write_bytes(b"old")
    Path("link").symlink_to("elsewhere/real")
    cli(f"{RUN} link")
    assert Path("link").is_symlink()
    assert Path("elsewhere/real").read_bytes() == result


def test_named_pipes_on_both_sides(launch, result):
    os.mkfifo("source")
    os.mkfifo("sink")
    process = launch("softmax source sink")
    Path("source").write_bytes(Path("in.bin").read_bytes())
    assert Path("sink").read_bytes() == result
    process.communicate()
    assert process.returncode == 0
    assert Path("sink").is_fifo()


def test_standard_input_and_output(spawn, result):
    finished = spawn("softmax - - --check", input=Path("in.bin").read_bytes())
    assert finished.out == result
    assert "PASS" in finished.err


@pytest.mark.parametrize("out", ["-", "/dev/stdout"])
def test_a_redirection_that_appends(spawn, result, out):
    Path("log").write_bytes(b"earlier")
    with Path("log").open("ab") as file:
        spawn(f"{RUN} {out}", stdout=file)
    assert Path("log").read_bytes() == b"earlier" + result


def test_a_reader_that_has_left(launch, result):
    process = launch(f"{RUN} -")
    process.stdout.close()
    assert "broken pipe" in process.stderr.read().decode()
    assert process.wait() == 3


def test_binary_data_is_kept_from_a_terminal(spawn, result):
    keyboard, terminal = os.openpty()
    assert "terminal" in spawn(f"{RUN} -", stdout=terminal, code=2).err
    assert "terminal" in spawn("softmax - out.bin", stdin=terminal, code=2).err
    os.close(keyboard)
    os.close(terminal)


def test_permissions_are_those_of_a_plain_write(cli, result):
    Path("plain").touch()
    Path("private").touch(0o600)
    cli(f"{RUN} new")
    cli(f"{RUN} private")
    assert Path("new").stat().st_mode == Path("plain").stat().st_mode
    assert stat.S_IMODE(Path("private").stat().st_mode) == 0o600


@pytest.mark.parametrize("out", ["out.bin", "out.npy", "out.npz", "out.safetensors"])
def test_a_disk_that_fills(spawn, result, out):
    Path(out).write_bytes(b"precious")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    finished = spawn(f"{RUN} {out}", prelude=limit, env={"PYTHONDONTWRITEBYTECODE": "1"}, code=3)
    assert f"cannot write {out}" in finished.err
    assert Path(out).read_bytes() == b"precious"
    assert names() == ["in.bin", out]


@pytest.mark.skipif(not Path("/dev/full").is_char_device(), reason="there is no /dev/full")
def test_a_device_that_is_full(cli, result):
    assert "no space left" in cli(f"{RUN} /dev/full", code=3).err


def test_an_output_larger_than_the_disk_fails_before_the_work(workdir):
    with pytest.raises(MachineError, match="free"), output.create("out.bin") as draft:
        draft.reserve(2**62)
    assert names() == []


def test_gen_writes_both_files_or_neither(cli):
    cli("gen softmax in.bin absent/want.bin --shape 1,2,3", code=2)
    assert "both" in cli("gen softmax in.bin ./in.bin --shape 1,2,3", code=2).err
    assert names() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_leaves_everything_as_it_was(spawn, result, number):
    Path("out.bin").write_bytes(b"precious")
    after_the_first_write = f"""
import os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
write = os.pwrite
os.pwrite = lambda *arguments: (write(*arguments), signal.raise_signal({int(number)}))[0]
"""
    finished = spawn(f"{RUN} out.bin", prelude=after_the_first_write, code=128 + number)
    assert "interrupted" in finished.err
    assert Path("out.bin").read_bytes() == b"precious"
    assert names() == ["in.bin", "out.bin"]
