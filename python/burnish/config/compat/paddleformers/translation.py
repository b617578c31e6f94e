"""The state of translating one PaddleFormers config: its remaining keys, and the options so far."""

from collections.abc import Callable
from typing import Any

from burnish.config.base import LocatedValues
from burnish.config.compat.paddleformers.keys import STAGES
from burnish.config.values import convert
from burnish.errors import InputError


class Translation:
    def __init__(self, given: LocatedValues, file: str) -> None:
        self.remaining, self.file = dict(given), file
        self.options: LocatedValues = {}
        self.notices: list[str] = []
        self.warnings: list[str] = []
        stage = self.take("stage", str) or "SFT"
        if stage.lower() not in STAGES:
            raise self.error("the stage is not supported. Use PT, SFT, DPO, VL-SFT or VL-DPO.")
        self.command = STAGES[stage.lower()]

    def take(self, key: str, expected: Any) -> Any:
        """Removes the key and returns its value, or None. Later errors point at its line."""
        value, self.location = self.remaining.pop(key, (None, f"{self.file}: "))
        try:
            return convert(key, value, expected if expected is Any else (type(None) | expected))
        except InputError as error:
            raise self.error(str(error)) from None

    def peek(self, key: str, expected: Any) -> Any:
        """Like `take`, but keeps the key."""
        kept = {key: self.remaining[key]} if key in self.remaining else {}
        value = self.take(key, expected)
        self.remaining |= kept
        return value

    def take_list(self, key: str, parse: Callable[[str], Any] = str) -> list[Any]:
        """From a list, or a comma-separated string."""
        value = self.take(key, Any)
        words = value if isinstance(value, list) else str("" if value is None else value).split(",")
        try:
            return [parse(str(word).strip()) for word in words if str(word).strip()]
        except ValueError:
            raise self.error(f"{key} must be comma-separated numbers.") from None

    def error(self, text: str) -> InputError:
        return InputError(self.location + text)

    def set(self, **options: Any) -> None:
        """A key that the file gives under Burnish's own name overrides these."""
        self.options |= {name: (value, self.location) for name, value in options.items()}

    def ignore(self, reason: str, *keys: str) -> None:
        if found := [key for key in keys if self.remaining.pop(key, None)]:
            self.notices.append(f"no effect from {', '.join(found)}: {reason}.")
