"""The `special_tokens_in_text` policy: what to do when users' text contains a special token.

A tokenizer turns the text "<|im_end|>" into that token wherever it occurs, so a message could end
its own turn or forge another. The policies are:

- auto: escapes turn markers in messages, and warns about special tokens in plain text
- warn, allow: keep the token, with and without a warning
- escape: tokenizes it as ordinary text
- error: rejects the row
"""

import re
from functools import cached_property
from typing import Any, Protocol

from burnish.data.errors import RowError
from burnish.data.formats.messages import Chat
from burnish.data.tokenize.batch_tokenizer import BatchTokenizer, any_of
from burnish.data.tokenize.chat_template import ChatRenderer
from burnish.data.values import checked_text

POLICIES = ("auto", "warn", "error", "escape", "allow")


class NotifyByKind(Protocol):
    def __call__(self, message: str, kind: str = "") -> None:
        """Messages of the same `kind` are counted together, and only the first is shown."""


def _sanitizes(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "sanitize_control_tokens", False))


def resolve_policy(name: str, tokenizer: Any) -> str:
    """A tokenizer that asks for sanitized control tokens upgrades "warn" to "escape"."""
    return "escape" if name == "warn" and _sanitizes(tokenizer) else name


class SpecialTokenPolicy:
    def __init__(
        self, name: str, tokens: BatchTokenizer, renderer: ChatRenderer, notify: NotifyByKind
    ) -> None:
        self.name, self.tokens, self.renderer, self.notify = name, tokens, renderer, notify

    @cached_property
    def _turn_markers(self) -> re.Pattern[str]:
        """Other special tokens, such as those around a bounding box or a call, are intentional."""
        tokens, tokenizer = self.tokens, self.tokens.tokenizer
        names = set(filter(None, (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)))
        if _sanitizes(tokenizer):
            names |= tokens.special_names
        if tokenizer.chat_template:
            features = self.renderer.features(Chat([], {"tools": None}))
            names |= features.turn_markers(tokens.control, tokens.special)
        return any_of(names)

    def apply_to_messages(self, value: Any) -> Any:
        """`value` is any JSON value that the chat template will print."""
        if self.name != "auto":
            return self.apply_to_text(value)
        if not self.tokens.control.search(text := checked_text(value)):
            return value
        if not (found := self._turn_markers.search(text)):
            return value
        fix = "If it is meant as that token, set special_tokens_in_text to 'allow'."
        problem = f"a message contains {found[0]!r} or another turn marker"
        self.notify(f"{problem}, which was kept as ordinary text. {fix}", kind=fix)
        return self.tokens.escape(value, self._turn_markers)

    def apply_to_text(self, value: Any, prompt: str | None = None) -> Any:
        """`prompt` is the text before `value`, if that is a completion."""
        found = self.tokens.special.search(checked_text(value))
        if not found or self.name == "allow":
            return value
        if self.name == "auto" and self.tokens.control.match(prompt or value):
            return value  # It was rendered by a chat template.
        if self.name == "escape":
            self.notify("the text contains a special token, which was kept as ordinary text.")
            return self.tokens.escape(value, self.tokens.special)
        problem = f"the text contains the special token {found[0]!r}"
        fix = (
            "Set special_tokens_in_text to 'escape' to keep it as text, or 'allow' if it is meant."
        )
        if self.name == "error":
            raise RowError(f"{problem}. {fix}")
        self.notify(f"{problem} or another, which becomes that token. {fix}", kind=fix)
        return value
