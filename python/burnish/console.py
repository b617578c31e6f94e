"""Messages for people. They go to standard error, and users' text in them stays text."""

import re
import sys

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_quiet = False


def printable(text: str) -> str:
    """`text` with the characters that a terminal would act on spelt out."""
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def keep_quiet(quiet: bool) -> None:
    """For ranks after the first, which would only repeat it."""
    global _quiet
    _quiet = quiet


def say(text: str, always: bool = False) -> None:
    if always or not _quiet:
        print(printable(text), file=sys.stderr, flush=True)


def note(*notices: str) -> None:
    for notice in notices:
        say(f"note: {notice}")


def size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
