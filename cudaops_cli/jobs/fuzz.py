"""`ops.fuzz`: a Python function run on generated cases, and its first failure shrunk."""

import hashlib
import inspect
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

from cudaops_cli import ops
from cudaops_cli.api.on_host import as_array
from cudaops_cli.api.request import by_name
from cudaops_cli.arrays import Array
from cudaops_cli.errors import InputError
from cudaops_cli.jobs.suites.drawing import Draw, Space
from cudaops_cli.jobs.testing.constraints import Constraints
from cudaops_cli.jobs.testing.outcome import Outcome
from cudaops_cli.jobs.testing.samples import Sample, spelled
from cudaops_cli.jobs.testing.shrink import Shrinker
from cudaops_cli.judge.report import Report
from cudaops_cli.judge.rule import Rule
from cudaops_cli.judge.verdict import verify
from cudaops_cli.ops.options import count, integers
from cudaops_cli.ops.placement import Placement
from cudaops_cli.reference.values import generate
from cudaops_cli.text import counted


@dataclass(frozen=True, repr=False, kw_only=True)
class FuzzReport(Report):
    """A Report on the smallest input that fails, if any does."""

    status: str = "pass"
    cases: int  # How many generated cases were run.
    sizes: Mapping[str, int] = field(default_factory=dict)
    inputs: Mapping[str, Array] = field(default_factory=dict)
    text: str

    @property
    def ok(self) -> bool:
        return self.status == "pass"

    @property
    def summary(self) -> str:
        return self.text.partition("\n")[0]

    def as_json(self) -> dict[str, Any]:
        own = {"status": self.status, "cases": self.cases, "sizes": dict(self.sizes)}
        return super().as_json() | own

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__


@dataclass
class OnArrays:
    """An Attempt that calls a function on copies of a sample's arrays."""

    function: Callable[..., Any]
    keywords: Mapping[str, Any]
    torch_device: Any
    rule: Rule
    place: Placement
    _right: set[bytes] = field(default_factory=set)  # The hashes of the results that have passed.

    def __call__(self, sample: Sample, explain: bool) -> Outcome:
        call = sample.call
        arguments = {name: self._argument(array) for name, array in sample.arrays.items()}
        try:
            returned = self.function(*arguments.values(), **self.keywords)
        except Exception as error:
            frames = traceback.format_tb(error.__traceback__)[1:]
            message = f"it raised {type(error).__name__}: {error}"
            return Outcome("crash", "\n".join([message, "".join(frames)]).rstrip())
        try:
            got = self._results(sample, returned)
            after = {name: as_array(name, argument) for name, argument in arguments.items()}
        except InputError as error:
            return Outcome("malformed", str(error))
        if changed := [x for x, array in sample.arrays.items() if _hash(array) != _hash(after[x])]:
            return Outcome("changed-input", f"it changed its input {' and '.join(changed)}")
        report = verify(
            call,
            sample.arrays,
            got,
            rule=self.rule,
            backend=self.place.backend,
            device=self.place.device,
            explain=explain,
        )
        digest = _hash(*got.values())
        if not report.ok and digest in self._right:
            return Outcome("stale", "it returned the result of an earlier call, on other inputs")
        # Zeros are right for many inputs, and are also what a kernel that never ran leaves.
        if report.ok and any(array.any() for array in got.values()):
            self._right.add(digest)
        return Outcome.judged(report)._replace(digest=digest)

    def _argument(self, array: Array) -> Any:
        if self.torch_device is None:
            return array.copy()
        torch = import_module("torch")
        dtype = getattr(torch, array.dtype.name)
        return torch.tensor(array.astype(np.float32), dtype=dtype, device=self.torch_device)

    def _results(self, sample: Sample, returned: Any) -> dict[str, Array]:
        op, outputs = sample.call.op, tuple(sample.call.outputs)
        named = by_name("the result", returned, op.name, outputs)
        needed = [name for name in op.raw.outputs if name in outputs] or outputs
        if not named.keys() >= set(needed):
            found = ", ".join(map(str, named)) or "nothing"
            raise InputError(f"it must return {', '.join(needed)}, and returned {found}")
        got = {name: as_array(name, named[name]) for name in outputs if name in named}
        for name, array in got.items():
            if "float" not in array.dtype.name:
                raise InputError(f"its {name} holds {array.dtype.name}, not floating-point numbers")
        return got


def _accepted(function: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the options that the function has a keyword for."""
    if not callable(function):
        raise InputError(f"fuzz needs a function to call, and found {type(function).__name__}")
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # A function written in C may have no signature.
        return {}
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    return {name: value for name, value in options.items() if takes_any or name in parameters}


def space(
    shape: Any, dtype: Any, kinds: Collection[str] | None, multiple: Any, allow: Any, *counts: Any
) -> Space:
    """Check the caller's description of the cases. `counts` are their number and the seed."""
    try:
        steps = {name: count(step) for name, step in (multiple or {}).items()}
        lists = {name: list(map(count, integers(x))) for name, x in (allow or {}).items()}
    except (AttributeError, ValueError):
        raise InputError(
            'multiple and allow take sizes of 1 or more by name, as in multiple={"N": 128} and '
            'allow={"d": (32, 64)}'
        ) from None
    if not all(isinstance(number, int) and number >= 0 for number in counts):
        raise InputError("cases and seed must be whole numbers, 0 or more")
    # This is "float16" for that text, for NumPy's type and for PyTorch's.
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    text = ",".join(map(str, shape)) if isinstance(shape, tuple | list) else shape and str(shape)
    return Space(text, name, kinds, Constraints(steps, lists), *counts)


def fuzz(
    name: str,
    function: Callable[..., Any],
    keywords: dict[str, Any],
    wanted: Collection[str] | None,
    torch_device: Any,
    cases: Space,
) -> FuzzReport:
    """`keywords` hold the rule, the judge's back end, and the operation's options."""
    rule = Rule(*(keywords.pop(key, None) for key in ("atol", "rtol", "precision")))
    place = Placement.parse(keywords.pop("backend", None), None, keywords.pop("device", None))
    attempt = OnArrays(function, _accepted(function, keywords), torch_device, rule, place)
    options = {key: value for key, value in keywords.items() if key not in ("only", "return_lse")}
    draws = cases.draw(ops.find(name), options, wanted)
    return _search(draws, attempt, cases.constraints, cases.seed)


def _search(
    draws: list[Draw], attempt: OnArrays, constraints: Constraints, seed: int
) -> FuzzReport:
    """Run each case on two inputs, so that a result kept from the first shows on the second."""
    rule = str(attempt.rule)
    for number, (call, sizes, values) in enumerate(draws, 1):
        for own_seed in (2 * seed, 2 * seed + 1):
            sample = Sample(call, generate(call, values, own_seed * len(draws) + number), sizes)
            if not (outcome := attempt(sample, True)).failed:
                continue
            heading = f"FAIL ({outcome.status}) on case {number}: {sample} with {values} values"
            # A stale result depends on the calls before it, which cutting would change.
            if outcome.status != "stale":
                sample, outcome = Shrinker(attempt, constraints).shrink(sample, outcome)
                heading += f", shrunk to {spelled(sample.sizes)}"
            report = Report(rule, ()) if outcome.report is None else outcome.report
            return FuzzReport(
                **vars(report),
                status=outcome.status,
                cases=number,
                sizes=sample.sizes,
                inputs=sample.arrays,
                text=f"{heading}\n{outcome.explanation}",
            )
    text = f"PASS: {counted(len(draws), 'case')} within {rule}"
    return FuzzReport(rule, (), cases=len(draws), text=text)


def _hash(*arrays: Array) -> bytes:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(repr(array.shape).encode() + array.tobytes())
    return digest.digest()
