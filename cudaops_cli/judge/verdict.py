"""Judge a result from its input: what `verify`, `test`, `--expect` and `--check` all call."""

from cudaops_cli.errors import InputError
from cudaops_cli.judge.blocks import Tensors
from cudaops_cli.judge.bounds import Oracle, gpu_for
from cudaops_cli.judge.bounds.model import Arithmetic
from cudaops_cli.judge.report import Report
from cudaops_cli.judge.rule import DERIVED, Rule
from cudaops_cli.judge.trial import Trial
from cudaops_cli.ops.declaration import Call
from cudaops_cli.ops.tensors import show


def verify(
    call: Call,
    inputs: Tensors,
    got: Tensors,
    *,
    answer: Tensors | None = None,
    rule: Rule = DERIVED,
    backend: str = "auto",
    device: int | None = None,
) -> Report:
    """Judge the tensors in `got`, against `answer` if there is one and else against float64."""
    names = [name for name in call.outputs if name in got and (answer is None or name in answer)]
    if not names or got.keys() - call.outputs.keys():
        raise InputError(
            f"a result of {call.op.name} has {', '.join(call.outputs)}, and this one has "
            f"{', '.join(got) or 'nothing'}"
        )
    for name in names:
        if answer is not None and (text := _misshapen(call, name, answer)):
            raise InputError(f"the answer's {name} {text}")
        if text := _misshapen(call, name, got):
            return Report.failed(f"{name} {text}")
    arithmetic = Arithmetic(call.dtype, rule.precision or "float32")
    oracle = Oracle(call, inputs, arithmetic, gpu_for(call, backend, device), 1 + bool(answer))
    trial = Trial(oracle, {name: got[name] for name in names}, answer, rule)
    return Report(str(rule), tuple(tally.finding() for tally in trial.tallies().values()))


def _misshapen(call: Call, name: str, tensors: Tensors) -> str | None:
    found, right = tuple(tensors[name].shape), call.outputs[name].shape
    return None if found == right else f"has the shape {show(found)}, and should have {show(right)}"
