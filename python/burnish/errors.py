"""The errors that Burnish reports without a traceback."""


class BurnishError(Exception):
    """Base of Burnish's own errors."""


class InputError(BurnishError, ValueError):
    """A file, row or option is wrong. The message names the place and the mend."""


class RunError(BurnishError, RuntimeError):
    """A run that had started could not go on."""
