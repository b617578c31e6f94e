"""The errors that Burnish reports without a traceback."""

from burnish.redaction import redact_urls


class BurnishError(Exception):
    """The base class of Burnish's errors."""

    def __init__(self, *args: object) -> None:
        # A message may quote a path that is a URL, or another library's error.
        super().__init__(*(redact_urls(a) if isinstance(a, str) else a for a in args))


class InputError(BurnishError, ValueError):
    """A file, row or option is invalid. The message gives the location and the fix."""


class RunError(BurnishError, RuntimeError):
    """A run failed after it had started."""
