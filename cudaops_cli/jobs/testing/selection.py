"""Choosing the cases to run, and checking them beforehand."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from cudaops_cli.errors import InputError
from cudaops_cli.jobs.testing.cases import DEFAULT_OP, Case
from cudaops_cli.jobs.testing.template import Template
from cudaops_cli.ops.tensors import show


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


_Named = TypeVar("_Named", bound=_HasName)


def skipped(cases: Sequence[Case], program: Template | None) -> dict[str, str]:
    """The cases that the program cannot be told about, by name, each with the reason."""
    if program is None:
        return {}
    mixed = len({case.op for case in cases}) > 1 and not program.has("op")
    reasons = {}
    for case in cases:
        if mixed and case.op.name != DEFAULT_OP:
            reasons[case.name] = f"needs --op {case.op.name}, or {{op}} in --exec"
        elif case.flags and not program.has("options"):
            reasons[case.name] = f"needs {{options}} in --exec, for {' '.join(case.flags)}"
    if len(reasons) == len(cases):
        name, reason = next(iter(reasons.items()))
        raise InputError(f"every case would be skipped; {name} {reason}")
    return reasons


def named(cases: Sequence[_Named], patterns: Sequence[str]) -> list[_Named]:
    """The cases whose names match any of the patterns; all of them, if there are none."""

    def matches(case: _Named, pattern: str) -> bool:
        return case.name == pattern or fnmatchcase(case.name, pattern)

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            raise InputError(f"--only {pattern} matches no case; the first is {cases[0].name}")
    return [case for case in cases if not patterns or any(matches(case, x) for x in patterns)]


def check(cases: Sequence[Case]) -> None:
    """Refuse a broken case before any is run, so that no program takes the blame for it."""
    for case in cases:
        try:
            with case.opened() as (given, answer):
                for name, tensor in (answer or {}).items():
                    if tensor.shape != (right := given.call.outputs[name].shape):
                        raise InputError(
                            f"the answer's {name} is {show(tensor.shape)}, not {show(right)}"
                        )
        except InputError as error:
            raise InputError(f"case {case.name}: {error}") from None
