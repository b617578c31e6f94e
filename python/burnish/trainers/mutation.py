"""Refuses a change that a script makes once the trainer has read the value."""

from collections.abc import Mapping
from copy import copy
from typing import Any

from burnish.errors import InputError
from burnish.trainers import overrides

# Read each time that they are used.
_LIVE = ("log_completions", "num_completions_to_print")


def _spelt(options: Mapping[str, Any]) -> dict[str, str]:
    """As text, so that a list which is changed in place differs too."""
    return {name: repr(value) for name, value in options.items() if name not in _LIVE}


def _tokenizer_state(tokenizer: Any) -> dict[str, Any]:
    """What the examples' tokens depend on, and a caller who has the object could change."""
    return {
        "chat_template": copy(tokenizer.chat_template),
        "eos_token": tokenizer.eos_token,
        "vocabulary": hash(frozenset(tokenizer.get_vocab().items())),
    }


class Snapshot:
    """What a trainer was made with."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments  # A subclass may keep these as attributes.
        self._options: dict[str, str] = {}
        self._tokenizer: dict[str, Any] | None = None

    def keep_options(self, options: Mapping[str, Any]) -> None:
        self._options = _spelt(options)

    def keep_tokenizer(self, tokenizer: Any) -> None:
        """Comes before a caller first gets the object."""
        self._tokenizer = self._tokenizer or _tokenizer_state(tokenizer)

    def check(self, trainer: Any) -> None:
        for name, value in _spelt(trainer.args.frozen_options()).items():
            if value != self._options.get(name):
                raise InputError(f"{name} changed after the trainer was made. Make a new trainer.")
        overrides.refuse_assignments(trainer, self.arguments)
        overrides.refuse_overrides(trainer, self.arguments)

    def check_tokenizer(self, lazy: Any) -> None:
        """The model would be saved with a tokenizer that did not make its training tokens."""
        if self._tokenizer is None:
            return
        for name, value in _tokenizer_state(lazy.loaded).items():
            if value != self._tokenizer[name]:
                raise InputError(
                    f"processing_class's {name} changed after the data was tokenised. Change the "
                    "tokenizer first, and make the trainer with it."
                )


class RunWatch:
    """A callback that holds the trainer can reach its options and attributes during a run."""

    def __init__(self, trainer: Any, snapshot: Snapshot) -> None:
        self._trainer, self._snapshot = trainer, snapshot
        self._options = _spelt(trainer.args.to_dict())
        self.error: str | None = None

    def sees_change(self) -> bool:
        now = _spelt(self._trainer.args.to_dict())
        if changed := [name for name, value in now.items() if value != self._options.get(name)]:
            self.error = f"trainer.args.{changed[0]} changed, but is fixed for the run."
        try:
            overrides.refuse_assignments(self._trainer, self._snapshot.arguments)
        except InputError as error:
            self.error = str(error)
        return self.error is not None
