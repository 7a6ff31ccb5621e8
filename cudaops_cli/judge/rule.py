"""What the user asks a comparison to allow."""

import math
from dataclasses import dataclass

from cudaops_cli.errors import InputError

PRECISIONS = ("float32", "tf32", "float16", "bfloat16")


@dataclass(frozen=True)
class Rule:
    """By default, the bound that follows from the input. A tolerance replaces it."""

    atol: float | None = None
    rtol: float | None = None
    precision: str | None = None  # The arithmetic that the bound allows for; None is float32.

    def __post_init__(self) -> None:
        for name in ("atol", "rtol"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, _tolerance(name, value))
        if self.precision not in (None, *PRECISIONS):
            raise InputError(
                f"precision cannot be {self.precision!r}: expected {' or '.join(PRECISIONS)}"
            )

    @property
    def fixed(self) -> bool:
        """Whether a tolerance stands in for the derived bound."""
        return self.atol is not None or self.rtol is not None

    def flags(self) -> list[str]:
        """The command-line words that give this rule."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        return [word for name, value in given.items() for word in (f"--{name}", str(value))]

    def __str__(self) -> str:
        if self.fixed:
            return f"atol {self.atol or 0:.3g} + rtol {self.rtol or 0:.3g} * |want|"
        return f"the bound for {self.precision} arithmetic" if self.precision else "the error bound"


DERIVED = Rule()


def _tolerance(name: str, value: float) -> float:
    try:
        if 0 <= (number := float(value)) < math.inf:
            return number
    except (TypeError, ValueError):
        pass
    raise InputError(f"{name} cannot be {value!r}: expected a finite number, 0 or more")
