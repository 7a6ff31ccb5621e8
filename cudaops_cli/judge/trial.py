"""One result held against what an oracle expects, piece by piece."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaops_cli.judge.blocks import Block, Tensors, in_parallel, read
from cudaops_cli.judge.bounds import Expectations, Oracle
from cudaops_cli.judge.bounds.model import Expected
from cudaops_cli.judge.compare import Comparison, Summary, Tally, compare, summarize, within
from cudaops_cli.judge.pieces import Piece
from cudaops_cli.judge.rule import Rule


@dataclass(frozen=True)
class Trial:
    """A result, and what it is to be compared with."""

    oracle: Oracle
    got: Tensors
    answer: Tensors | None  # Stands in for the oracle's values, but not for its bounds.
    rule: Rule

    def pieces(self, *budget: Any) -> Iterator[Piece[Any]]:
        """The pieces that give some of the result."""
        return (x for x in self.oracle.pieces(*budget) if x.writes.keys() & self.got.keys())

    def ruled(self, expected: Expected) -> Expected:
        """The expectation under the user's tolerance, if there is one."""
        if not self.rule.fixed:
            return expected
        fixed = within(expected.value, self.rule.atol or 0, self.rule.rtol or 0)
        free = np.asarray(expected.drift) == np.inf
        return fixed._replace(drift=np.where(free, np.inf, fixed.drift), tainted=expected.tainted)

    def compare(self, piece: Piece[Any]) -> dict[str, Comparison]:
        """The piece's part of each tensor, compared."""
        names = [name for name in piece.writes if name in self.got]
        found: Expectations = {}
        if self.answer is None or not self.rule.fixed:
            found = self.oracle.expect(piece)
        results = {}
        for name in names:
            block = piece.writes[name]
            expected = self.ruled(self._answered(name, block, found.get(name)))
            results[name] = compare(read(self.got[name], block), expected)
        return results

    def _answered(self, name: str, block: Block, expected: Expected | None) -> Expected:
        if self.answer is None:
            assert expected
            return expected
        value = read(self.answer[name], block)
        if expected is None:
            return Expected(value)
        # Whoever made the answer may have let a NaN spread further than it must.
        if np.any(expected.tainted):
            value = np.where(expected.tainted & ~np.isfinite(value), expected.value, value)
        return expected._replace(value=value)

    def tallies(self) -> dict[str, Tally]:
        """Compare everything."""
        shapes = {name: self.oracle.call.outputs[name].shape for name in self.got}

        def summaries(piece: Piece[Any]) -> dict[str, Summary]:
            compared = self.compare(piece).items()
            return {name: summarize(x, piece.writes[name], shapes[name]) for name, x in compared}

        tallies = {name: Tally(name, shape) for name, shape in shapes.items()}
        for found in in_parallel(summaries, self.pieces()):
            for name, summary in found.items():
                tallies[name].add(summary)
        return tallies
