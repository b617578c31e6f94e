"""The errors that Burnish reports without a traceback."""

from burnish.redaction import redact_urls


class BurnishError(Exception):
    """Base of Burnish's own errors."""

    def __init__(self, *args: object) -> None:
        # A message may quote a path that is a URL, or another library's error.
        super().__init__(*(redact_urls(a) if isinstance(a, str) else a for a in args))


class InputError(BurnishError, ValueError):
    """A file, row or option is wrong. The message names the place and the mend."""


class RunError(BurnishError, RuntimeError):
    """A run that had started could not go on."""
