"""Finds GRPO's rewards, calls them as TRL does, and checks what they return."""

import asyncio
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from copy import deepcopy
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import Any

from burnish import rewards
from burnish._native import engine
from burnish.console import note
from burnish.data import Rows
from burnish.errors import InputError, RunError
from burnish.sources import Source
from burnish.tokenizer import adopt, load_tokenizer

GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
BUILT_IN: dict[str, Callable[..., Any]] = {
    "accuracy_reward": rewards.accuracy_reward,
    "reasoning_accuracy_reward": rewards.reasoning_accuracy_reward,
    "think_format_reward": rewards.think_format_reward,
    "get_soft_overlong_punishment": rewards.get_soft_overlong_punishment(1280, 256),
}


class _Unreadable(Exception):
    """Holds the index of a completion that a reward model cannot score, and the reason."""


class RewardModel:
    """A sequence classifier with one label, which reads each prompt and completion as one text."""

    native: engine.Model
    variables: Mapping[str, Any]

    def __init__(self, name: str | Path, tokenizer: Any = None) -> None:
        self.__name__ = Path(name).name or "reward_model"
        source = Source.find(name)
        if source.adapter or "ForSequenceClassification" not in str(source.config):
            raise InputError(f"{name} is no reward model. Give a whole sequence classifier.")
        self.source = Source.find(name, weights=True)
        self.tokenizer = load_tokenizer(source) if tokenizer is None else adopt(tokenizer)

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        texts = [prompt + answer for prompt, answer in zip(prompts, completions, strict=True)]
        if not isinstance(texts[0], str):
            texts = self.tokenizer.apply_chat_template(texts, tokenize=False, **self.variables)
        rows = self.tokenizer(texts, add_special_tokens=False)["input_ids"]
        pad = self.tokenizer.convert_tokens_to_ids(
            self.tokenizer.pad_token or self.tokenizer.eos_token
        )
        for index, row in enumerate(rows):
            while len(row) > 1 and row[-1] == pad:  # TRL scores the last token that is not this.
                row.pop()
            if (limit := self.native.max_positions) and len(row) > limit:
                raise _Unreadable(index, f"reads {limit} tokens at most, and was given {len(row)}")
        return self.native.scores(rows)


def is_reward_model(reward: Any) -> bool:
    is_name = isinstance(reward, str) and reward not in BUILT_IN
    return isinstance(reward, Path) or (is_name and ("/" in reward or Path(reward).is_dir()))


def _find(reward: Any, tokenizer: Any) -> Any:
    if is_reward_model(reward):
        return RewardModel(reward, tokenizer)
    if isinstance(reward, str) and "." in reward:
        module, _, name = reward.rpartition(".")
        sys.path.insert(0, here := str(Path.cwd()))
        try:
            reward = getattr(import_module(module), name)
        except Exception as error:
            raise InputError(f"the reward {reward} cannot be imported: {error!r}.") from error
        finally:
            sys.path.remove(here)
            sys.path.append(here)  # For what the function imports later, without hiding a package.
    reward = BUILT_IN.get(reward, reward) if isinstance(reward, str) else reward
    if not callable(reward) or hasattr(reward, "state_dict"):
        shown = repr(reward) if isinstance(reward, str) else f"a {type(reward).__name__}"
        raise InputError(
            f"{shown} is not a reward. Give a function, a path such as my_rewards.length, a reward "
            f"model's folder or hub name, or one of {', '.join(BUILT_IN)}."
        )
    return reward


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One loop for all calls, as a client may be bound to it and the caller's may be running."""
    loop = asyncio.new_event_loop()
    Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _columns(rows: Rows) -> list[str]:
    return [name for name in rows.rows[0] if name not in (*GIVEN, "prompt", "completion")]


class Rewards:
    def __init__(self, given: Any, tokenizers: Any) -> None:
        given = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
        if not given:
            raise InputError("GRPO needs reward_funcs, or reward_model_name_or_path in a command.")
        if not isinstance(tokenizers, list | tuple):
            tokenizers = [None] * len(given) if tokenizers is None else [tokenizers]
        if len(tokenizers) != len(given):
            raise InputError("reward_processing_classes needs a tokenizer or None for each reward.")
        self.functions: dict[str, Any] = {}
        for function in map(_find, given, tokenizers):
            inner = function.func if isinstance(function, partial) else function
            name = getattr(inner, "__name__", type(inner).__name__)
            name += f"_{len(self.functions) + 1}" * (name in self.functions)
            self.functions[name] = function
        self.names = list(self.functions)
        self.models = [f for f in self.functions.values() if isinstance(f, RewardModel)]
        self.said_unscored = False

    def check(self, rows: Rows) -> None:
        """Refuses a reward that could not be called on these rows."""
        columns = _columns(rows)
        for name, function in self.functions.items():
            try:
                inspect.signature(function).bind(**dict.fromkeys([*GIVEN, *columns]))
            except ValueError:  # Some compiled functions have no signature.
                continue
            except TypeError as error:
                raise InputError(
                    f"the reward function {name} cannot be called on rows such as {rows.place(0)}: "
                    f"{error}. It is given {', '.join([*GIVEN, *columns])}. Add the column that it "
                    "lacks, or end its parameters with **kwargs."
                ) from None
        for model in self.models:
            if not isinstance(rows.rows[0]["prompt"], str) and not model.tokenizer.chat_template:
                raise InputError(
                    f"the reward model {model.__name__} has no chat template. Give it one, or give "
                    "prompts as text."
                )

    def load(self, dtype: str, device: str, variables: Mapping[str, Any] | None) -> None:
        for model in self.models:
            model.native = engine.Model(str(model.source.folder), dtype, device, classifier=True)
            model.variables = variables or {}

    def __call__(
        self,
        rows: Rows,
        examples: list[int],
        texts: list[str],
        ids: list[list[int]],
        hooks: Mapping[str, Any],
    ) -> dict[str, list[float | None]]:
        batch = [deepcopy(rows.rows[i]) for i in examples]  # A reward may change what it is given.
        chat = not isinstance(batch[0]["prompt"], str)
        given = {name: [row[name] for row in batch] for name in _columns(rows)} | {
            "prompts": [row["prompt"] for row in batch],
            "completions": [[{"role": "assistant", "content": t}] if chat else t for t in texts],
            "completion_ids": ids,
            **hooks,
        }
        places = [rows.place(i) for i in examples]
        results: dict[str, Any] = {}
        try:
            for name, function in self.functions.items():
                results[name] = function(**given)
                if inspect.iscoroutine(results[name]):
                    results[name] = asyncio.run_coroutine_threadsafe(results[name], _loop())
            for name, result in results.items():
                result = result.result() if isinstance(result, Future) else result
                results[name] = list(result) if inspect.isgenerator(result) else result
        except _Unreadable as error:
            raise RunError(
                f"{places[error.args[0]]}: the reward model {name} {error.args[1]}. Shorten the "
                "prompt, or lower max_completion_length."
            ) from None
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise RunError(
                f"the reward function {name} raised {error!r} at {frame.filename}, line "
                f"{frame.lineno}, for the batch that starts with {places[0]}."
            ) from error
        scores = {name: _checked(name, result, places) for name, result in results.items()}
        for place, *values in zip(places, *scores.values(), strict=True):
            if all(value is None for value in values) and not self.said_unscored:
                self.said_unscored = True
                note(f"{place}: no reward scored a completion. rewards/missing counts such cases.")
        return scores


def _failure(name: str, what: str, where: str) -> RunError:
    return RunError(
        f"the reward function {name} {what}, for {where}. Make it return a list with one number "
        "or None for each completion."
    )


def _checked(name: str, result: Any, places: list[str]) -> list[float | None]:
    result = result.tolist() if hasattr(result, "tolist") else result
    batch = f"the {len(places)} completions that start with {places[0]}"
    if not isinstance(result, list | tuple):
        raise _failure(name, f"returned {result!r:.60} instead of a list", batch)
    if len(result) != len(places):
        raise _failure(name, f"returned {len(result)} values", batch)
    values = [value.tolist() if hasattr(value, "tolist") else value for value in result]
    for place, value in zip(places, values, strict=True):
        if value is not None and (not hasattr(value, "__float__") or abs(value) > 1e38):
            raise _failure(name, f"returned {value!r:.60}", place)
    return [None if value is None or math.isnan(value) else float(value) for value in values]
