"""Decodes completions into the text that reward functions see."""

import re
from typing import Any

from burnish.rewards import THINK, OpenReasoning

# Special tokens that structure a completion's content, unlike those that delimit a turn.
_STRUCTURE = re.compile(r"think|thought|reason|answer|solution|tool_call|channel|_of_box", re.I)


def _special_tokens(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.added_tokens_decoder.items()
    return {index: token.content for index, token in added if token.special}


def control_tokens(tokenizer: Any) -> dict[int, str]:
    """The special tokens to strip from a completion, such as EOS and turn delimiters."""
    special = _special_tokens(tokenizer)
    texts = set(special.values()) - {tokenizer.bos_token, tokenizer.eos_token}
    closing = {token for token in texts if token.startswith("</") and f"<{token[2:]}" in texts}
    tags = closing | {f"<{token[2:]}" for token in closing} | set(filter(_STRUCTURE.search, texts))
    return {index: token for index, token in special.items() if token not in tags}


class CompletionDecoder:
    """Unlike `skip_special_tokens`, it keeps tags such as </think> that are special tokens."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.control = tokenizer, control_tokens(tokenizer)

    def _decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def __call__(self, completion: list[int], prompt_end: list[int]) -> str:
        text = self._decode([token for token in completion if token not in self.control])
        return OpenReasoning(text) if self._decode(prompt_end).rstrip().endswith(THINK) else text
