"""The accuracy rule of docs/accuracy.md, as an assertion."""

import numpy as np

from cudaops_cli import reference
from cudaops_cli.arrays import rounded
from tests.kernels import plain_attention

FLOOR = 1e-6
BROKEN = 0.5  # A baseline with so large an error has failed on this input, and excuses nothing.
POOLED_VALUES = 1000  # Entries with fewer values are judged together.
MOST_SCORES = 2**26  # plain_attention holds them all at once.


class Answer:
    """The float64 outputs of a call, and the error that plain arithmetic makes on them."""

    def __init__(self, call, inputs, terms=None, baseline=None):
        self.call, self.terms = call, terms or {}
        self.exact = reference.compute(call, inputs)
        self.baselines = [reference.compute(call, inputs, np.float32), baseline or {}]
        if "q" in inputs and inputs["q"][..., 0].size * inputs["k"].shape[-2] <= MOST_SCORES:
            self.baselines.append(plain_attention.results(call, inputs))

    def check(self, outputs, label=""):
        """Assert that each output has at most twice the error of plain arithmetic in its type."""
        for name, spec in self.call.outputs.items():
            got = outputs[name]
            assert (got.shape, got.dtype.name) == (spec.shape, spec.dtype)
            finite = _same_specials(got, rounded(self.exact[name], spec.dtype), f"{label} {name}")
            self._check_finite(name, got, finite, f"{label} {name}")

    def _check_finite(self, name, got, finite, label):
        exact = np.where(finite, self.exact[name], 0)
        batched = self.call.op.tensor(name).batched and got.ndim > 1
        entries = len(got) if batched and got[0].size >= POOLED_VALUES else 1

        def norms(values):
            values = np.where(finite & np.isfinite(values), values, 0)
            return np.linalg.norm(values.reshape(entries, -1), axis=1)

        def errors(values):
            return norms(rounded(values, got.dtype.name).astype(np.float64) - exact)

        size = np.maximum(norms(exact), norms(np.float64(self.terms.get(name, 0))))
        plain = np.array([errors(x[name]) for x in self.baselines if name in x])
        plain = np.where(plain > BROKEN * size, errors(exact), plain).max(axis=0)
        allowed, error = np.maximum(2 * plain, FLOOR * size), errors(got)
        for entry in np.flatnonzero(error > allowed):
            gaps = np.abs(np.where(finite, got.astype(np.float64), 0) - exact).reshape(entries, -1)
            worst = np.unravel_index(entry * gaps.shape[1] + gaps[entry].argmax(), got.shape)
            scale = size[entry] or 1
            raise AssertionError(
                f"{label}: entry {entry} has error {error[entry] / scale:.3g}, above "
                f"{allowed[entry] / scale:.3g}; at {list(map(int, worst))} it holds "
                f"{got[worst]} for {exact[worst]}"
            )


def _same_specials(got, want, label):
    """Assert that NaN and infinities are where they belong, and return where the rest is."""
    got, want = got.astype(np.float32), want.astype(np.float32)
    finite = np.isfinite(want)
    right = np.where(finite, np.isfinite(got), (got == want) | np.isnan(got) & np.isnan(want))
    if not right.all():
        first = np.unravel_index(right.argmin(), got.shape)
        raise AssertionError(
            f"{label}: {(~right).sum()} of {got.size} values differ in being NaN or infinite; at "
            f"{list(map(int, first))} it holds {got[first]} for {want[first]} "
            "(on the emulator, what was never written is NaN)"
        )
    return finite
