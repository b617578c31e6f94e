"""The content of the report's sections, as plain text and charts."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from burnish._native import engine
from burnish.logging.report.charts import (
    Bar,
    BarChart,
    Curve,
    Formatter,
    LineChart,
    format_number,
    line_chart,
)
from burnish.logging.report.runs import Run, is_number, member

Table = dict[str, list[str]]  # each row's label, and its cell for each run
Turn = tuple[str | None, str]  # a role, if there is one, and the content


class Completion(NamedTuple):
    step: str
    prompt: str | list[Turn]
    completion: str | list[Turn]
    rewards: dict[str, str]


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _table(columns: Sequence[dict[str, str]]) -> Table:
    """Drops the rows that are blank for every run."""
    labels = (label for column in columns for label in column)
    rows = {label: [column.get(label, "") for column in columns] for label in labels}
    return {label: cells for label, cells in rows.items() if any(cells)}


def _mean_per_step(run: Run, metric: str) -> float:
    """Weights each logged value by the number of steps since the one before."""
    steps, values = run.series(metric)
    if not len(steps) or steps[-1] <= 0:
        return 0
    with np.errstate(over="ignore", invalid="ignore"):
        return float((values * np.diff(steps, prepend=0)).sum() / steps[-1])


def _summary_column(run: Run) -> dict[str, str]:
    def recorded(*keys: str) -> str:
        return "" if (value := run.recorded(*keys)) is None else _text(value)

    def statistic(
        metric: str, show: Formatter = format_number, pick: Callable[[Any], float] = lambda v: v[-1]
    ) -> str:
        values = run.series(metric).values
        return show(pick(values)) if len(values) else ""

    last_step = float(max(run.series("step").values[-1:], default=0))
    planned = recorded("plan", "total_steps")
    seconds = _mean_per_step(run, "step_seconds") * last_step
    return {
        "method": recorded("method"),
        "model": recorded("model", "name"),
        "last logged step": f"{last_step:.0f}" + (f" of {planned}" if planned else ""),
        "loss": statistic("loss"),
        "evaluation loss": statistic("eval_loss"),
        "reward": statistic("reward"),
        "tokens": statistic("num_tokens", engine.format_count),
        "time in training steps": engine.format_duration(seconds) if seconds > 0 else "",
        "median tokens per second": statistic(
            "tokens_per_second", engine.format_count, lambda v: np.sort(v)[len(v) // 2]
        ),
        "peak memory": statistic("peak_memory_bytes", engine.format_bytes, np.max),
    }


def summary(runs: Sequence[Run]) -> Table:
    return _table([_summary_column(run) for run in runs])


class _Plot(NamedTuple):
    title: str
    metric: str
    show: Formatter = format_number
    from_zero: bool = False


def _line_charts(runs: Sequence[Run], plots: Iterable[_Plot]) -> list[LineChart]:
    charts = []
    for plot in plots:
        curves = []
        for index, run in enumerate(runs):
            train, evaluation, eval_color = run.name, f"{run.name}, evaluation", index
            if len(runs) == 1:
                train, evaluation, eval_color = "training", "evaluation", 1
            curves.append(Curve(train, index, False, run.series(plot.metric)))
            curves.append(Curve(evaluation, eval_color, True, run.series(f"eval_{plot.metric}")))
        if chart := line_chart(plot.title, curves, plot.show, plot.from_zero):
            charts.append(chart)
    return charts


def metric_charts(runs: Sequence[Run]) -> tuple[list[LineChart], list[LineChart]]:
    """The main metrics, and all the others. A metric shares its chart with its eval_ form."""
    names = sorted({name.removeprefix("eval_") for run in runs for name in run.metrics})
    rewards = [
        name
        for name in names
        if name.startswith("rewards/") and not name.endswith("/std") and name != "rewards/missing"
    ]
    main = [
        _Plot("Loss", "loss"),
        _Plot("Reward", "reward"),
        *(_Plot(name, name) for name in rewards),
        _Plot("Learning rate", "learning_rate"),
        _Plot("Gradient norm", "grad_norm"),
        _Plot("Tokens per second", "tokens_per_second", engine.format_count, from_zero=True),
        _Plot("Peak memory", "peak_memory_bytes", engine.format_bytes, from_zero=True),
    ]
    excluded = {"step", "epoch", "num_tokens", *(plot.metric for plot in main)}
    others = [
        _Plot(name, name, engine.format_duration if name.endswith("_seconds") else format_number)
        for name in names
        if name not in excluded
    ]
    return _line_charts(runs, main), _line_charts(runs, others)


def step_time_charts(runs: Sequence[Run]) -> list[BarChart]:
    charts = []
    for index, run in enumerate(runs):
        total = _mean_per_step(run, "step_seconds")
        if total <= 0:
            continue
        parts = {phase: _mean_per_step(run, f"{phase}_seconds") for phase in engine.PHASES}
        parts["other"] = total - sum(parts.values())
        parts["of which communication wait"] = _mean_per_step(run, "communication_wait_seconds")
        parts["of which pipeline bubble"] = total * _mean_per_step(run, "pipeline_idle_share")
        bars = [
            Bar(label, seconds, f"{engine.format_duration(seconds)}, {100 * seconds / total:.0f}%")
            for label, seconds in parts.items()
            if seconds >= 0.0005 * total
        ]
        if bars:
            title = f"{run.name}: {engine.format_duration(total)} per step"
            charts.append(BarChart(title, index, bars))
    return charts


def length_histograms(runs: Sequence[Run]) -> list[BarChart]:
    charts = []
    for index, run in enumerate(runs):
        bars = [
            Bar(f"{_text(bucket.get('from'))} to {_text(bucket.get('to'))}", rows, _text(rows))
            for bucket in _list(run.recorded("data", "histogram"))
            if is_number(rows := member(bucket, "rows"))
        ]
        if bars:
            charts.append(BarChart(f"{run.name}: rows by length in tokens", index, bars))
    return charts


def record_table(runs: Sequence[Run], *keys: str) -> Table:
    """One object of the runs' records, side by side."""
    parts = (_dict(run.recorded(*keys)) for run in runs)
    return _table([{k: _text(v) for k, v in part.items() if k != "histogram"} for part in parts])


def changed_options(runs: Sequence[Run]) -> Table:
    """The options that any run set, or that differ from the first run's."""
    first = _dict(runs[0].recorded("options"))

    def is_changed(name: str, run: Run) -> bool:
        options = _dict(run.recorded("options"))
        differs = name in options and name in first and options[name] != first[name]
        return differs or name in _list(run.recorded("changed_options"))

    rows = record_table(runs, "options").items()
    return {name: cells for name, cells in rows if any(is_changed(name, run) for run in runs)}


def _text_or_chat(value: Any) -> str | list[Turn]:
    if not isinstance(value, list):
        return _text(value)
    return [
        (_text(turn["role"]), _text(turn.get("content")))
        if "role" in _dict(turn)
        else (None, _text(turn))
        for turn in value
    ]


def completions(run: Run) -> list[Completion]:
    return [
        Completion(
            _text(line["step"]),
            _text_or_chat(line.get("prompt")),
            _text_or_chat(line.get("completion")),
            {
                name: format_number(value) if is_number(value) else _text(value)
                for name, value in _dict(line.get("rewards")).items()
            },
        )
        for line in run.completions
    ]
