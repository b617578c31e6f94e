"""Turns the metrics of gpu_steps.py into its table and its profiles."""

from statistics import fmean, median

from gpu.common import Record, Results, aligned, gap
from gpu.workloads import Workload

# Loose, as the random weights differ. The drop has no upper bound: peers' bf16 rounds most away.
FIRST_LOSS_GAP, LEAST_FALL = 0.05, 0.25  # as fractions of the peers'
PROFILE_LINES = {"device": 30, "host": 8}


def is_ours(contender: str) -> bool:
    return contender.startswith("burnish") or "apply_kernels" in contender


def wrong_losses(work: Workload, cells: dict[str, Record]) -> list[str]:
    """Names each run of Burnish whose loss does not start and fall about as the peers' does."""
    runs = {name: c["losses"] for name, c in cells.items() if c.get("seconds") and "error" not in c}
    peers = [name for name in runs if not is_ours(name)]
    if not work.is_sft or not peers:
        return []
    falls = {name: losses[0] - min(losses) for name, losses in runs.items()}
    first, fall = median(runs[name][0] for name in peers), median(falls[name] for name in peers)
    return [
        f"WRONG: the loss of {name} starts at {losses[0]:.2f} and falls by {falls[name]:.2g}; "
        f"the peers' starts at {first:.2f} and falls by {fall:.2g}"
        for name, losses in runs.items()
        if name not in peers
        and (abs(losses[0] / first - 1) > FIRST_LOSS_GAP or falls[name] <= LEAST_FALL * fall)
    ]


def rates(record: Record) -> list[float]:
    return [count / time for count, time in zip(record["tokens"], record["seconds"], strict=True)]


def step_seconds(work: Workload, record: Record) -> float:
    """Where steps differ, the mean, so that the speed is all tokens over all seconds."""
    return float((fmean if work.kind == "chat" else median)(record["seconds"]))


def speed(work: Workload, record: Record) -> float:
    return fmean(record["tokens"]) / step_seconds(work, record)


def plan_ratios(record: Record, key: str, measured: float | None) -> str:
    """Each forecast over what was measured."""
    forecasts = record.get("forecasts", {}).values() if measured else ()
    return ", ".join(f"{one[key] / measured:.2f}" if key in one else "failed" for one in forecasts)


def metrics_of(work: Workload, record: Record) -> list[str]:
    if not record.get("seconds"):
        return [gap(record), *[""] * 8]
    plan, losses = record.get("plan"), record["losses"]
    seconds, each = step_seconds(work, record), rates(record)
    kernels = record.get("profile", {}).get("device", {}).values()
    return [
        f"{speed(work, record):,.0f}",
        f"{(max(each) - min(each)) / median(each):.0%}",
        f"{record['bytes'] / 1e9:.1f}" if "bytes" in record else "",
        f"{sum(time for _, time in kernels) / seconds:.0%}" if kernels else "",
        f"{sum(calls for calls, _ in kernels):,}" if kernels else "",
        f"{plan['micro_batch_tokens']:,}" + " ckpt" * plan["gradient_checkpointing"]
        if plan
        else "",
        f"{losses[0]:.2f}, {losses[-1]:.2f}" if losses else "",
        plan_ratios(record, "peak_memory_bytes", record.get("bytes")),
        plan_ratios(record, "seconds_per_step", seconds),
    ]


def verdict(work: Workload, cells: dict[str, Record]) -> str:
    speeds = {name: speed(work, cell) for name, cell in cells.items() if cell.get("seconds")}
    peers = {name: value for name, value in speeds.items() if not is_ours(name)}
    if wrong := wrong_losses(work, cells):
        return ". ".join(wrong)
    if not peers or "burnish" not in speeds or "error" in cells["burnish"]:
        return ""
    best = max(peers, key=peers.__getitem__)
    ratio = speeds["burnish"] / peers[best]
    text = f"{ratio:.2f}x {best}"
    if work.kind == "chat":  # This is not swayed by a step that compiles a kernel.
        fastest = max(median(rates(cells[name])) for name in peers)
        text += f" ({median(rates(cells['burnish'])) / fastest:.2f}x by median steps)"
    if work.target:
        text += f"; target {work.target}x {'met' if ratio >= work.target else 'MISSED'}"
    return text


def table(results: Results, works: dict[str, Workload]) -> list[str]:
    rows = [["", "Tokens/s", "Spread", "GB", "Busy", "Launches", "Micro-batch", "First, last loss"]]
    rows[0] += ["Plan/GB", "Plan/time"]
    notes = []
    for name, cells in results.items():
        for contender, record in cells.items():
            rows.append([f"{name}, {contender}", *metrics_of(works[name], record)])
            if "error" in record:
                notes.append(f"{name}, {contender}: {record['error'][:200]}")
        if text := verdict(works[name], cells):
            notes.append(f"{name}: {text}")
    return [*aligned(rows), *notes]


def profiles(results: Results) -> str:
    lines = []
    for name, cells in results.items():
        for contender, record in cells.items():
            for side, totals in record.get("profile", {}).items():
                if not totals:
                    continue
                whole = sum(time for _, time in totals.values())
                lines.append(f"\n{name}, {contender}: {whole * 1e3:.1f} ms on the {side}\n")
                longest = sorted(totals.items(), key=lambda item: -item[1][1])
                for what, (calls, time) in longest[: PROFILE_LINES[side]]:
                    lines.append(f"{time * 1e3:9.2f} ms {calls:7,} calls  {what[:160]}\n")
    return "".join(lines)
