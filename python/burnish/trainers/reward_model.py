"""Reward models for GRPO: sequence classifiers that run in the engine."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish import rewards
from burnish._native import engine
from burnish.data.formats.messages import parse_messages
from burnish.data.tokenize.template_limits import TemplateLimitError, apply_chat_template
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.tokenizer.auto import load_tokenizer, restore_tokenizer
from burnish.trainers.completion_text import control_tokens


class ScoringError(Exception):
    """Its args are the index of a completion that could not be scored, and the reason."""


class RewardModel:
    """A sequence classifier with one label, which scores prompt and completion together."""

    native: engine.Model
    template_kwargs: Mapping[str, Any] = {}

    def __init__(self, name: str | Path, tokenizer: Any = None) -> None:
        self.__name__ = Path(name).name or "reward_model"
        source = ModelSource.find(name)
        if source.adapter or "ForSequenceClassification" not in str(source.config):
            raise InputError(
                f"{name} is not a reward model. Pass a full sequence classification model."
            )
        self.source = ModelSource.find(name, weights=True)
        self.tokenizer = (
            load_tokenizer(source) if tokenizer is None else restore_tokenizer(tokenizer)
        )
        self.context_length = _context_length(source.config)
        controls = sorted(control_tokens(self.tokenizer).values(), key=len, reverse=True)
        self.control_pattern = re.compile("|".join(map(re.escape, controls)) or "(?!)")

    def _escape(self, completion: str) -> str:
        """Splits the reward model's control tokens, so that a completion cannot forge a turn."""
        return self.control_pattern.sub(lambda token: f"{token[0][0]} {token[0][1:]}", completion)

    def _ids(self, prompt: Any, completion: Any) -> list[int]:
        if isinstance(prompt, str):
            has_bos = bool((bos := self.tokenizer.bos_token) and prompt.startswith(bos))
            text = prompt + self._escape(completion)
            return list(self.tokenizer.encode(text, add_special_tokens=not has_bos))
        is_open = isinstance(reply := completion[0]["content"], rewards.OpenReasoning)
        reply = f"{rewards.THINK}\n" * is_open + self._escape(reply)
        messages = parse_messages({"prompt": prompt}, "prompt", lambda _: None)
        for message in messages:
            if isinstance(parts := message["content"], list):
                message["content"] = "".join(part.get("text", "") for part in parts)
        messages.append({"role": "assistant", "content": reply})
        text = apply_chat_template(self.tokenizer, messages, tokenize=False, **self.template_kwargs)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def check_template(self, location: str, prompt: Any) -> None:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"the reward model {self.__name__} has no chat template. Add one, or use "
                "plain-text prompts."
            )
        try:
            one, other = (self._ids(prompt, [{"content": text}]) for text in ("yes", "no"))
        except TemplateLimitError as error:
            raise InputError(f"the reward model {self.__name__}: {error}") from None
        except Exception as error:  # A template can raise anything.
            problem = f"fails with {error!r:.300}"
        else:
            problem = "omits the completion" * (one == other)
        if problem:
            raise InputError(
                f"{location}: the chat template of the reward model {self.__name__} {problem}. "
                "Give it another template, in its folder or with reward_processing_classes."
            )

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        sequences = [self._ids(*pair) for pair in zip(prompts, completions, strict=True)]
        pad = self.tokenizer.convert_tokens_to_ids(
            self.tokenizer.pad_token or self.tokenizer.eos_token
        )
        for index, ids in enumerate(sequences):
            while len(ids) > 1 and ids[-1] == pad:  # TRL scores the last non-padding token.
                ids.pop()
            if (limit := self.native.max_positions or self.context_length) and len(ids) > limit:
                raise ScoringError(
                    index,
                    f"accepts {limit} tokens at most, and got {len(ids)}. Shorten the prompt, or "
                    "lower max_completion_length",
                )
        scores = self.native.scores(sequences)
        for index, score in enumerate(scores):
            if not math.isfinite(score):
                raise ScoringError(
                    index, f"returned {score}. Check its weights, or use bf16, not fp16"
                )
        return scores


def _context_length(config: Mapping[str, Any]) -> int:
    """RoPE accepts any position, but scores beyond the trained context are meaningless."""
    length = config.get("max_position_embeddings") or 0
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    unscaled = rope.get("original_max_position_embeddings") or length
    return int(max(length, unscaled * (rope.get("factor") or 1)))
