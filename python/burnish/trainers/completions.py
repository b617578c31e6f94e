"""Receives the engine's completions, scores them, and logs some to completions.jsonl."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any

from burnish.config.methods import MethodConfig
from burnish.console import info, warn
from burnish.data import Rows
from burnish.distributed.process_group import job
from burnish.trainers.callbacks import TrainerState
from burnish.trainers.completion_text import CompletionDecoder
from burnish.trainers.reward_functions import RewardFunctions

Columns = dict[str, list[Any]]

_MAX_LOGGED = 32  # completions per logged step or evaluation


class CompletionLogger:
    """The engine's `on_samples` hook. `rows`, `latest` and `metrics` are keyed by `training`."""

    def __init__(
        self,
        tokenizer: Any,
        args: MethodConfig,
        state: TrainerState,
        rewards: RewardFunctions | None,
    ) -> None:
        self.args, self.state, self.rewards = args, state, rewards
        self.decode = CompletionDecoder(tokenizer)
        if rewards:
            rewards.check_length(args.for_method()["max_completion_length"] or 512)
        self.has_scored: dict[str, bool] = {}  # whether each reward has ever returned a number
        self.rows: dict[bool, Rows] = {}
        self.latest: dict[bool, list[dict[str, Any]]] = {}
        self.metrics: dict[bool, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.path: Path | None = None
        self.truncated = False

    def __call__(
        self, examples: list[int], completions: list[list[int]], step: int, training: bool
    ) -> list[list[float]]:
        if self.path:  # Outside train(), the engine's step is not the trainer's.
            self.truncate_once(step)
            self.state.global_step = step
        rows = self.rows[training]
        texts = [
            self.decode(ids, self.rewards.prompt_end(rows, example) if self.rewards else [])
            for example, ids in zip(examples, completions, strict=True)
        ]
        scores, extra = self._score(examples, texts, completions, training)
        for name, values in scores.items():
            self.has_scored[name] = self.has_scored.get(name) or any(v is not None for v in values)
        unique = getattr(self.args, "log_unique_prompts", False)
        kept = [i for i, row in enumerate(examples) if not unique or examples.index(row) == i]
        self.latest[training] = [
            {
                "step": step + training,
                "split": "train" if training else "eval",
                "row": rows.location(examples[i]),
                "prompt": _prompt(rows.rows[examples[i]]),
                "completion": texts[i],
                "rewards": {name: values[i] for name, values in scores.items()},
                "extra": {name: values[i] for name, values in extra.items() if i < len(values)},
            }
            for i in kept[:_MAX_LOGGED]
        ]
        return [[float("nan") if x is None else x for x in values] for values in scores.values()]

    def _score(
        self, examples: list[int], texts: list[str], ids: list[list[int]], training: bool
    ) -> tuple[Columns, Columns]:
        """Returns the rewards and their `log_extra` columns. Groups are sharded over the ranks."""
        if not self.rewards:
            return {}, {}
        starts = [i for i, row in enumerate(examples) if i == 0 or examples[i - 1] != row]
        rank, world_size = job.place[:2]
        shard = slice(*([*starts, None][len(starts) * r // world_size] for r in (rank, rank + 1)))
        extra, metrics = defaultdict[str, list[Any]](list), defaultdict[str, list[float]](list)
        hooks = {
            "trainer_state": self.state,
            "log_extra": lambda column, values: extra[column].extend(values),
            "log_metric": lambda name, x: metrics[str(name)].append(float(x)),
        }
        scores = {}
        if examples[shard]:
            scores = self.rewards(
                self.rows[training], examples[shard], texts[shard], ids[shard], hooks
            )
        rewards, extras = defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
        gathered = job.all_gather("gathering rewards", (shard.start, scores, extra, metrics))
        for start, *parts in gathered:
            for merged, part in zip((rewards, extras, self.metrics[training]), parts, strict=True):
                for name, values in part.items():
                    # An earlier rank may not have logged this column.
                    gap = start - len(merged[name]) if merged is extras else 0
                    merged[name] += [None] * gap + values
        return rewards, extras

    def pop_metrics(self, training: bool) -> dict[str, float]:
        """The means of the values passed to `log_metric` since the last call."""
        return {name: fmean(values) for name, values in self.metrics.pop(training, {}).items()}

    @contextmanager
    def recording(self, path: Path) -> Iterator[None]:
        self.path, self.truncated, self.latest, self.has_scored = path, False, {}, {}
        try:
            yield
            if silent := [name for name, has_scored in self.has_scored.items() if not has_scored]:
                warn(f"{', '.join(silent)} returned None for every completion, so had no effect.")
        finally:
            self.flush(training=True)  # The last step may not have been logged.
            self.path = None

    def truncate_once(self, last_step: int) -> None:
        """Drops the lines after the step that the run resumes from, as for metrics.jsonl."""
        if self.path and job.is_main_process and not self.truncated and self.path.exists():
            kept = []
            for line in self.path.read_bytes().splitlines(keepends=True) if last_step else []:
                with suppress(ValueError, LookupError, TypeError):  # A killed run's partial line
                    if json.loads(line)["step"] <= last_step and line.endswith(b"\n"):
                        kept.append(line)
            self.path.write_bytes(b"".join(kept))
        self.truncated = True

    def flush(self, training: bool) -> dict[str, float]:
        """Appends the latest completions to the file. Returns the rewards' own metrics."""
        metrics = self.pop_metrics(training)
        samples = [sample | {"metrics": metrics} for sample in self.latest.pop(training, [])]
        if not (self.path and samples and job.is_main_process):
            return metrics
        with self.path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(json.dumps(s, ensure_ascii=False, default=str) + "\n" for s in samples)
        if getattr(self.args, "log_completions", False):
            for sample in samples[: self.args.num_completions_to_print]:
                info("{row}: {completion!r} {rewards}".format(**sample))
        return metrics


def _prompt(row: Any) -> Any:
    messages = row.get("messages") or []
    return messages[:-1] if row.get("prompt") is None else row["prompt"]
