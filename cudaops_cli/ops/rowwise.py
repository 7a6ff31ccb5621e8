"""The operations on single elements and rows: GELU backward, softmax and log-sum-exp."""

from collections.abc import Mapping
from math import prod
from typing import cast

from cudaops_cli.errors import InputError
from cudaops_cli.ops import limits, options, problems
from cudaops_cli.ops.declaration import Call, Operation, Options, RawLayout, Specs
from cudaops_cli.ops.options import Option
from cudaops_cli.ops.problems import DType, Problem
from cudaops_cli.ops.sizes import folded, stack_shape
from cudaops_cli.ops.tensors import Shape, Spec, Tensor, show

_X = Tensor("x", "[...]", ("batch", "row", "column"))
_HEADER = ("B", "N", "d")


class _Rowwise(Operation):
    """An operation whose inputs all have one shape, of any rank."""

    size_names = _HEADER
    example = "2,16,100"
    any_rank = True

    def shapes(self, sizes: Mapping[str, int], options: Options) -> dict[str, Shape]:
        return {tensor.name: stack_shape(sizes) for tensor in self.inputs}

    def header(self, call: Call) -> tuple[int, ...]:
        return folded(call.inputs[self.inputs[0].name].shape)

    def finest(self, call: Call) -> Call:
        matrices, rows, width = self.header(call)
        return self._reshaped(call, (matrices * rows, 1, width))

    def _reshaped(self, call: Call, shape: Shape) -> Call:
        inputs = {name: Spec(shape, call.dtype) for name in call.inputs}
        return self.validate(inputs, call.options, call.outputs)


class GeluBackward(_Rowwise):
    name = "gelu-bwd"
    summary = "The gradient of GELU: dY times the derivative at X."
    inputs = (_X, _X._replace(name="dy"))
    outputs = (_X._replace(name="dx"),)
    options = (
        Option.choice(
            "approximate", ("tanh", "none"), "The tanh form (the default) or the exact one."
        ),
    )
    raw = RawLayout(
        _HEADER,
        ("x", "dy"),
        ("dx",),
        "IN: int32 B N d, then float32 X [B,N,d], dY [B,N,d].\nOUT: dX [B,N,d].",
    )

    def solve(
        self, specs: Specs, options: Options, wanted: frozenset[str]
    ) -> tuple[Problem, Specs]:
        x = specs["x"]
        self.expect_shape("dy", x.shape, specs)
        problem = problems.GeluBackward(
            dtype=cast(DType, x.dtype), count=x.size, approximate=options["approximate"]
        )
        return problem, {"dx": x}

    def finest(self, call: Call) -> Call:
        return self._reshaped(call, (call.inputs["x"].size, 1, 1))


class Softmax(_Rowwise):
    name = "softmax"
    summary = "The softmax of scale * X along one axis."
    inputs = (_X,)
    outputs = (_X._replace(name="y"),)
    options = (
        Option("scale", options.real, 1.0, "S", "Multiply X by S first (default 1)."),
        Option("axis", options.integer, -1, "A", "The axis to normalize (default -1, the last)."),
    )
    raw = RawLayout(
        _HEADER, ("x",), ("y",), "IN: int32 B N d, then float32 X [B,N,d].\nOUT: Y [B,N,d]."
    )

    def solve(
        self, specs: Specs, options: Options, wanted: frozenset[str]
    ) -> tuple[Problem, Specs]:
        x, axis = specs["x"], options["axis"]
        shape = x.shape or (1,)
        if not -len(shape) <= axis < len(shape):
            raise InputError(f"softmax: x {show(x.shape)} has no axis {axis}")
        axis %= len(shape)
        limits.at_most(limits.LENGTH, shape[axis], "the width of the softmax")
        problem = problems.Softmax(
            dtype=cast(DType, x.dtype),
            outer=prod(shape[:axis]),
            width=shape[axis],
            inner=prod(shape[axis + 1 :]),
            scale=options["scale"],
        )
        return problem, {"y": x}

    def independent(self, call: Call) -> bool:
        rank = len(call.inputs["x"].shape)
        return rank > 1 and call.options["axis"] not in (0, -rank)

    def finest(self, call: Call) -> Call:
        return super().finest(call) if call.options["axis"] in (-1, 2) else call


class LogSumExp(_Rowwise):
    name = "lse"
    summary = "The log-sum-exp of rows, from each one's maximum m and sum s of exp(x - m)."
    inputs = (Tensor("md", "[...,2]", ("batch", "row", "column")),)
    outputs = (Tensor("lse", "[...]", ("batch", "row")),)
    options = (Option.choice("base", ("2", "e"), "The base of the logarithm (default 2)."),)
    raw = RawLayout(
        _HEADER,
        ("md",),
        ("lse",),
        "IN: int32 B N 2, then float32 pairs (m, s) [B,N,2].\nOUT: log2(e) m + log2(s) [B,N].",
    )
    example = "2,128,2"

    def solve(
        self, specs: Specs, options: Options, wanted: frozenset[str]
    ) -> tuple[Problem, Specs]:
        md = specs["md"]
        if md.shape[-1:] != (2,):
            raise self.refusal("the last size (d) must be 2, for the pairs (m, s)", specs)
        problem = problems.LogSumExp(
            dtype=cast(DType, md.dtype), count=md.size // 2, base=options["base"]
        )
        return problem, {"lse": Spec(md.shape[:-1], "float32")}

    def shapes(self, sizes: Mapping[str, int], options: Options) -> dict[str, Shape]:
        return super().shapes(sizes if "axis 0" in sizes else {"d": 2, **sizes}, options)
