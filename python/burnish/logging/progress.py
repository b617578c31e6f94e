"""Shows a run's progress."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column

from burnish.console import format_bytes, info, stderr

REWARDS = ("rewards/margins", "rewards/accuracies", "reward", "kl")
SHOWN = (
    *("loss", *REWARDS, "grad_norm", "learning_rate"),
    *(f"eval_{name}" for name in ("loss", *REWARDS, "mean_token_accuracy")),
)


def print_plan(plan: Mapping[str, int]) -> None:
    layers, mlps = plan["recomputed_layers"], plan["recomputed_mlps"]
    counts = {"layers": layers, "MLPs": mlps - layers}
    counts["layers of the tower"] = plan["recomputed_tower_layers"]
    parts = " and ".join(f"{count} {name}" for name, count in counts.items() if count)
    info(
        f"plan: {plan['total_steps']:,} steps, {plan['micro_batch_tokens']:,} tokens at once, "
        f"gradient checkpointing {f'on for {parts}' if parts else 'off'}, "
        f"peak memory {format_bytes(plan['peak_memory_bytes'])}"
    )


class ProgressDisplay:
    """A bar on a terminal. Elsewhere, one plain line for each line of metrics."""

    def __init__(self, total_steps: int, plain: bool) -> None:
        self.bar = Progress(
            MofNCompleteColumn(table_column=Column(no_wrap=True)),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(file=stderr(), markup=False),
            refresh_per_second=2,
            disable=plain or not stderr().isatty(),
        )
        self.task = self.bar.add_task("", total=total_steps)
        self.total_steps = total_steps
        self.steps = self.tokens = self.seconds = 0.0
        self.pace = ""

    def on_step(self, step: dict[str, float]) -> None:
        self.steps += 1
        self.tokens += step["tokens"]
        self.seconds += step["seconds"]
        left = round((self.total_steps - step["step"]) * self.seconds / self.steps)
        self.pace = (
            f"{self.tokens / max(self.seconds, 1e-9):,.0f} tokens/s  "
            f"{format_bytes(step['peak_memory_bytes'])}  {timedelta(seconds=left)} left"
        )
        text = f"loss {step['loss']:.4f}  {self.pace}"
        self.bar.update(self.task, completed=step["step"], description=text)

    def on_log(self, line: dict[str, float]) -> None:
        if self.bar.disable or "loss" not in line:
            by_source = [name for name in line if re.fullmatch(r"eval_[\w-]+_loss", name)]
            figures = [f"{name} {line[name]:.4g}" for name in (*SHOWN, *by_source) if name in line]
            pace = [self.pace] if "loss" in line else []
            info("  ".join([f"step {line['step']:.0f}/{self.total_steps}", *figures, *pace]))


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[float], None]]:
    """A bar on a terminal, and the function that moves it from 0 to 1."""
    if not stderr().isatty():
        yield lambda _: None
        return
    with Progress(console=Console(file=stderr()), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task(title, total=1)
        yield lambda done: bar.update(task, completed=done)
