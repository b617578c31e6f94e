"""Finds GRPO's rewards, calls them as TRL does, and checks what they return."""

import asyncio
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from threading import Thread
from typing import Any

from burnish import rewards
from burnish._native import engine
from burnish.console import warn
from burnish.data import Rows
from burnish.data.formats.messages import parse_messages
from burnish.data.tokenize.prompts import EncodedPrompts
from burnish.data.tokenize.template_limits import TemplateLimitError, apply_chat_template
from burnish.errors import InputError, RunError
from burnish.hub import ModelSource
from burnish.tokenizer.auto import load_tokenizer, restore_tokenizer
from burnish.trainers.completion_text import control_tokens

GIVEN = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
BUILT_IN: dict[str, Callable[..., Any]] = {
    "accuracy_reward": rewards.accuracy_reward,
    "reasoning_accuracy_reward": rewards.reasoning_accuracy_reward,
    "think_format_reward": rewards.think_format_reward,
    "get_soft_overlong_punishment": rewards.get_soft_overlong_punishment(1280, 256),
}
_UNPUNISHED = 1280 - 256  # tokens
_GRADED = (rewards.accuracy_reward, rewards.reasoning_accuracy_reward)
_SOLUTIONS_TRIED = 100
_PROMPT_END = 16  # tokens, which are enough to spell <think> and the white space after it


class _Unreadable(Exception):
    """Holds the index of a completion that a reward model cannot score, and the reason."""


class RewardModel:
    """A sequence classifier with one label, which reads each prompt and completion as one text."""

    native: engine.Model
    variables: Mapping[str, Any] = {}

    def __init__(self, name: str | Path, tokenizer: Any = None) -> None:
        self.__name__ = Path(name).name or "reward_model"
        source = ModelSource.find(name)
        if source.adapter or "ForSequenceClassification" not in str(source.config):
            raise InputError(f"{name} is no reward model. Give a whole sequence classifier.")
        self.source = ModelSource.find(name, weights=True)
        self.tokenizer = (
            load_tokenizer(source) if tokenizer is None else restore_tokenizer(tokenizer)
        )
        self.context = _context_length(source.config)
        markers = sorted(control_tokens(self.tokenizer).values(), key=len, reverse=True)
        self.markers = re.compile("|".join(map(re.escape, markers)) or "(?!)")

    def _as_text(self, completion: str) -> str:
        """Breaks up the model's control tokens, with which a completion could forge a turn."""
        return self.markers.sub(lambda token: f"{token[0][0]} {token[0][1:]}", completion)

    def _ids(self, prompt: Any, completion: Any) -> list[int]:
        if isinstance(prompt, str):
            has_bos = bool((bos := self.tokenizer.bos_token) and prompt.startswith(bos))
            text = prompt + self._as_text(completion)
            return list(self.tokenizer.encode(text, add_special_tokens=not has_bos))
        is_open = isinstance(reply := completion[0]["content"], rewards.OpenReasoning)
        reply = f"{rewards.THINK}\n" * is_open + self._as_text(reply)
        messages = parse_messages({"prompt": prompt}, "prompt", lambda _: None)
        for message in messages:
            if isinstance(parts := message["content"], list):
                message["content"] = "".join(part.get("text", "") for part in parts)
        messages.append({"role": "assistant", "content": reply})
        text = apply_chat_template(self.tokenizer, messages, tokenize=False, **self.variables)
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def check_template(self, place: str, prompt: Any) -> None:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"the reward model {self.__name__} has no chat template. Give it one, or give "
                "prompts as text."
            )
        try:
            one, other = (self._ids(prompt, [{"content": text}]) for text in ("yes", "no"))
        except TemplateLimitError as error:
            raise InputError(f"the reward model {self.__name__}: {error}") from None
        except Exception as error:  # A template can raise anything.
            problem = f"fails with {error!r:.300}"
        else:
            problem = "leaves out the completion" * (one == other)
        if problem:
            raise InputError(
                f"{place}: the chat template of the reward model {self.__name__} {problem}. Give "
                "it another template, in its folder or with reward_processing_classes."
            )

    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        rows = [self._ids(*pair) for pair in zip(prompts, completions, strict=True)]
        pad = self.tokenizer.convert_tokens_to_ids(
            self.tokenizer.pad_token or self.tokenizer.eos_token
        )
        for index, row in enumerate(rows):
            while len(row) > 1 and row[-1] == pad:  # TRL scores the last token that is not this.
                row.pop()
            if (limit := self.native.max_positions or self.context) and len(row) > limit:
                raise _Unreadable(
                    index,
                    f"reads {limit} tokens at most, and was given {len(row)}. Shorten the prompt, "
                    "or lower max_completion_length",
                )
        scores = self.native.scores(rows)
        for index, score in enumerate(scores):
            if not math.isfinite(score):
                raise _Unreadable(index, f"gave {score}. Check its weights, or use bf16 for fp16")
        return scores


def _context_length(config: Mapping[str, Any]) -> int:
    """RoPE takes any position, but a score from beyond those that were trained means nothing."""
    length = config.get("max_position_embeddings") or 0
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    unscaled = rope.get("original_max_position_embeddings") or length
    return int(max(length, unscaled * (rope.get("factor") or 1)))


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
    if (getattr(reward, "__module__", None), getattr(reward, "__name__", None)) == (
        "trl.rewards.format_rewards",
        "think_format_reward",
    ):
        return rewards.think_format_reward  # The same, but it knows of a tag that the prompt opens.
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


def _require_a_solution(rows: Rows) -> None:
    given = [row["solution"] for row in rows.rows if row["solution"] is not None]
    tried = given[:: max(len(given) // _SOLUTIONS_TRIED, 1)]
    if tried and all(rewards.accuracy_reward([""], [solution]) == [None] for solution in tried):
        raise InputError(
            f"{rows.location(0)}: no number or formula can be read from the column 'solution', here "
            "or in the other rows that were tried. Give each as a number or as LaTeX, or compare "
            "text with a reward function of your own."
        )


class RewardFunctions:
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
        self._warned: set[str] = set()
        self._prompt_ends: dict[int, dict[int, Any]] = {}  # by the identity of their rows

    def named_columns(self) -> frozenset[str]:
        """The names that the functions may read: parameters, and keys as in `kwargs["context"]`."""
        names: set[str] = set()
        for function in self.functions.values():
            with suppress(ValueError):  # Some compiled functions have no signature.
                names.update(inspect.signature(function).parameters)
            inner = inspect.unwrap(function.func if isinstance(function, partial) else function)
            if code := getattr(inner, "__code__", getattr(inner.__call__, "__code__", None)):
                names.update(value for value in code.co_consts if isinstance(value, str))
        return frozenset(names)

    def check_length(self, max_completion_length: int) -> None:
        is_named = BUILT_IN["get_soft_overlong_punishment"] in self.functions.values()
        if is_named and max_completion_length <= _UNPUNISHED:
            raise InputError(
                f"get_soft_overlong_punishment starts at {_UNPUNISHED} tokens, so it would always "
                f"be 0 under a max_completion_length of {max_completion_length}. Raise that to "
                "1280, or give burnish.rewards.get_soft_overlong_punishment(limit, ramp) from a "
                "module of your own."
            )

    def check(self, data: EncodedPrompts) -> None:
        """Refuses a reward that could not score these prompts, and keeps how each ends."""
        rows = data.rows
        self._prompt_ends[id(rows)] = {
            e.row: e.segments[0][-_PROMPT_END:].copy() for e in data.examples
        }
        columns = _columns(rows)
        for name, function in self.functions.items():
            try:
                inspect.signature(function).bind(**dict.fromkeys([*GIVEN, *columns]))
            except ValueError:  # Some compiled functions have no signature.
                continue
            except TypeError as error:
                raise InputError(
                    f"the reward function {name} cannot be called on rows such as {rows.location(0)}: "
                    f"{error}. It is given {', '.join([*GIVEN, *columns])}. Add the column that it "
                    "lacks, or name one with dataset_columns, as in solution=answer. For keywords "
                    "that it does not need, end its parameters with **kwargs."
                ) from None
        for model in self.models:
            if not isinstance(prompt := rows.rows[0]["prompt"], str):
                model.check_template(rows.location(0), prompt)
        if any(function in _GRADED for function in self.functions.values()):
            _require_a_solution(rows)

    def prompt_end(self, rows: Rows, example: int) -> list[int]:
        return list(self._prompt_ends[id(rows)][example].tolist())

    def _warn_once(self, kind: str, warning: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warn(warning)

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
            **hooks,
        }
        places = [rows.location(i) for i in examples]
        results: dict[str, Any] = {}
        try:
            for name, function in self.functions.items():
                # Each gets its own, so that one that strips the reasoning does so for itself alone.
                completions = [[{"role": "assistant", "content": t}] if chat else t for t in texts]
                own_ids = [list(row) for row in ids]
                results[name] = function(**given, completions=completions, completion_ids=own_ids)
                if inspect.iscoroutine(results[name]):
                    results[name] = asyncio.run_coroutine_threadsafe(results[name], _loop())
            for name, result in results.items():
                result = result.result() if isinstance(result, Future) else result
                results[name] = list(result) if inspect.isgenerator(result) else result
        except _Unreadable as error:
            raise RunError(
                f"{places[error.args[0]]}: the reward model {name} {error.args[1]}."
            ) from None
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise RunError(
                f"the reward function {name} raised {error!r} at {frame.filename}, line "
                f"{frame.lineno}, for the batch that starts with {places[0]}."
            ) from error
        scores = {name: _checked(name, result, places) for name, result in results.items()}
        self._review_missing(scores, batch, places)
        return scores

    def _review_missing(
        self, scores: dict[str, list[float | None]], batch: list[Any], places: list[str]
    ) -> None:
        """Turns NaN into None, and warns of each cause of a missing score once."""
        for name, values in scores.items():
            is_graded = self.functions[name] in _GRADED
            for index, value in enumerate(values):
                if value is not None and math.isnan(value):
                    values[index] = None
                    what = f"the reward function {name} returned NaN, which counts as None"
                    self._warn_once(f"{name} NaN", f"{places[index]}: {what}.")
                elif value is None and is_graded and batch[index]["solution"] is not None:
                    what = f"{name} can read no answer in 'solution', and skips such rows"
                    self._warn_once("solution", f"{places[index]}: {what}.")
        for place, *given_values in zip(places, *scores.values(), strict=True):
            if all(value is None for value in given_values):
                what = "no reward scored a completion. rewards/missing counts such cases"
                self._warn_once("unscored", f"{place}: {what}.")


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
    return [None if value is None else float(value) for value in values]
