"""Private. Text for people to read: counts, and a user's own words made safe to show."""

import re

# Control characters, line and direction overrides, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """The text with everything spelled out that could steer a terminal or break an encoder.

    Line breaks and tabs stay.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """As `printable`, for a name or a table's cell: line breaks and tabs are spelled out too."""
    return printable(text.replace("\n", r"\n").replace("\t", r"\t"))


def counted(count: int, noun: str) -> str:
    """The count with its noun, as in "1 case" and "2 cases"."""
    return f"{count} {noun}{'s' * (count != 1)}"
