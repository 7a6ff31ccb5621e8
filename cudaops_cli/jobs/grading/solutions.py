"""The float64 answers of a class's cases, computed once and kept in one file."""

import hashlib
import pickle
from dataclasses import dataclass, field, fields
from math import prod
from threading import Lock
from typing import IO, Any

import numpy as np

from cudaops_cli.files.faults import explained
from cudaops_cli.judge.blocks import in_parallel, one_blas_thread, shape_of
from cudaops_cli.judge.bounds import Expectations, Oracle
from cudaops_cli.judge.pieces import Piece
from cudaops_cli.system import read_at

_PLANTED_BYTES = 1 << 29  # The room for what faults give, in addition to the right answers.
_LARGEST_HASHED = 1 << 21  # Elements. A piece that reads more is solved again if it is altered.


class Solutions:
    """Solved pieces by key. Any thread may use it."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._lock = Lock()
        self._places: dict[object, range] = {}
        self._room = _PLANTED_BYTES

    def oracle(self, plain: Oracle) -> Oracle:
        """Solve a case now, and return an oracle that looks its pieces up."""
        same = {x.name: getattr(plain, x.name) for x in fields(plain) if x.init}
        oracle = _StoredOracle(**same, solutions=self)
        pieces = list(oracle.pieces())
        with one_blas_thread:  # Or its threads would still spin while the first program is timed.
            for piece, solved in zip(pieces, in_parallel(plain.solve, pieces), strict=True):
                self._put(oracle.key(piece), solved)
        return oracle

    def get(self, key: object) -> Expectations | None:
        """A fresh copy of a stored solution."""
        if (place := self._places.get(key)) is None:
            return None
        content, done = memoryview(bytearray(len(place))), 0
        while done < len(place):
            done += read_at(self._file.fileno(), content[done:], place.start + done)
        solved: Expectations = pickle.loads(content)
        return solved

    def offer(self, key: object, solved: Expectations) -> None:
        """Store a solution if there is still room."""
        if self._room > 0:
            self._room -= self._put(key, solved)

    def _put(self, key: object, solved: Expectations) -> int:
        with self._lock, explained("store the answers (--scratch says where)"):
            start = self._file.tell()
            pickle.dump(solved, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
            self._places[key] = range(start, self._file.tell())
            return len(self._places[key])


@dataclass(frozen=True, kw_only=True)
class _StoredOracle(Oracle):
    """Also stores the altered pieces that a diagnosis solves, as each student's tries the same."""

    solutions: Solutions
    case: object = field(default_factory=object)  # Tells this case's keys from the others'.

    def key(self, piece: Piece[Any]) -> object | None:
        """What a piece's solution depends on, or None if that is too much to hash."""
        content = hashlib.sha256()
        for name, block in piece.reads.items():
            if (tensor := piece.tensors[name]) is self.inputs.get(name):
                continue
            if prod(shape_of(block, tensor.shape)) > _LARGEST_HASHED:
                return None
            content.update(name.encode() + np.asarray(tensor[block]).tobytes())
        place = [x for name, x in vars(piece).items() if name != "tensors" and not callable(x)]
        return self.case, self.arithmetic, repr(place), content.digest()

    def solve(self, piece: Piece[Any]) -> Expectations:
        key = self.key(piece)
        if (solved := self.solutions.get(key)) is None:
            solved = super().solve(piece)
            if key is not None:
                self.solutions.offer(key, solved)
        return solved
