"""Cutting an input down for as long as a program or a function still fails in the same way."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from cudaops_cli.errors import InputError
from cudaops_cli.files import tensors
from cudaops_cli.jobs.testing.cases import Case
from cudaops_cli.jobs.testing.constraints import Constraints
from cudaops_cli.jobs.testing.folders import workspace
from cudaops_cli.jobs.testing.outcome import Outcome
from cudaops_cli.jobs.testing.runner import Runner
from cudaops_cli.jobs.testing.samples import Sample
from cudaops_cli.text import counted

Attempt = Callable[[Sample, bool], Outcome]  # Runs once; the flag asks for a diagnosis.

TRIES = 10  # How many runs must pass before a failure that comes and goes counts as gone.
_PATIENCE_SECONDS = 30.0  # Fewer runs are made if they take longer than this.


@dataclass
class Shrinker:
    """The search for a small failing sample."""

    attempt: Attempt
    constraints: Constraints
    tries: int = TRIES
    progress: Callable[[Sample], object] = id
    runs: int = 0
    intermittent: bool = False  # Whether one sample has been seen both to pass and to fail.

    def first_failure(self, sample: Sample) -> Outcome:
        """How the whole sample fails."""
        for outcome in self._runs(sample, self.tries, explain=True):
            if outcome.failed:
                return outcome
            self.intermittent = True
        raise InputError(
            f"the program passes on this input in {counted(self.runs, 'run')}, "
            "so there is nothing to shrink"
        )

    def shrink(self, sample: Sample, failure: Outcome) -> tuple[Sample, Outcome]:
        """A sample that no single cut leaves failing in that way, and its outcome in several runs.

        The outcome counts the run that first showed the failure, so it is never a pass.
        """
        while True:
            thorough = self.intermittent
            while smaller := self._cut(sample, failure):
                sample, failure = smaller
            again = list(self._runs(sample, 1 if failure.status == "timeout" else self.tries, True))
            runs = sorted([*again, failure], key=lambda run: not _alike(run, failure))
            outcome = Outcome.of_runs(runs)
            self.intermittent |= outcome.intermittent
            # A failure that proves to come and go may have hidden itself on a smaller sample.
            if thorough == self.intermittent:
                return sample, outcome

    def _cut(self, sample: Sample, like: Outcome) -> tuple[Sample, Outcome] | None:
        """The sample after cutting each size in turn as far as it goes; None if none does."""
        found = None
        for name in sample.sizes:
            while smaller := next(self._failures(sample, name, like), None):
                found, sample = smaller, smaller[0]
                self.progress(sample)
        return found

    def _failures(
        self, whole: Sample, name: str, like: Outcome
    ) -> Iterator[tuple[Sample, Outcome]]:
        """The cuts of one size that fail alike, the boldest first."""
        tries = self.tries if self.intermittent else 1
        for size in self.constraints.below(name, whole.sizes):
            for sample in filter(None, (whole.cut(name, size, end) for end in (False, True))):
                runs = self._runs(
                    sample, tries, explain=like.status == "fault" or bool(_diagnosis(like))
                )
                if (failure := next((x for x in runs if x.failed), None)) and _alike(failure, like):
                    yield sample, failure

    def _runs(self, sample: Sample, most: int, explain: bool) -> Iterator[Outcome]:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for _ in range(most):
            self.runs += 1
            yield (outcome := self.attempt(sample, explain))
            explain &= not outcome.failed  # Only the first failure is shown.
            if time.monotonic() > deadline:
                return


def _diagnosis(outcome: Outcome) -> frozenset[str]:
    """The causes of a mismatch, and whether it leaves a part of a tensor unwritten."""
    if outcome.status != "mismatch" or outcome.report is None:
        return frozenset()
    gaps = any(x.gap and x.mismatches < x.size for x in outcome.report.findings)
    return frozenset([*outcome.causes, *["partly-unwritten"] * gaps])


def _alike(outcome: Outcome, like: Outcome) -> bool:
    if outcome.status != like.status:
        return False
    if like.status in ("crash", "fault"):
        # These messages start with the exit code, the exception's type or the source line.
        return outcome.message.partition(": ")[0] == like.message.partition(": ")[0]
    return not _diagnosis(like) or _diagnosis(outcome) == _diagnosis(like)


@dataclass
class OnFiles:
    """An Attempt that gives a program each sample in a file with this suffix."""

    runner: Runner
    suffix: str
    _timed: bool = False

    def __call__(self, sample: Sample, explain: bool) -> Outcome:
        with self.stored(sample) as case:
            outcome = self.runner.run(case, explain)
        if not self._timed and outcome.status != "timeout" and outcome.failed:
            # A cut on which the program hangs is of no use, so later runs get little time.
            timeout = min(self.runner.timeout, 10 * outcome.seconds + 10)
            self.runner = replace(self.runner, timeout=timeout)
        self._timed |= outcome.failed
        return outcome

    @contextmanager
    def stored(self, sample: Sample) -> Iterator[Case]:
        """The sample in a temporary file."""
        with workspace(self.runner.scratch) as folder:
            path, call = folder / f"input{self.suffix}", sample.call
            with tensors.create_input(call, path) as writer:
                writer.write(sample.arrays)
            yield Case("sample", call.op, call.options, path)
