"""Turns the metrics of gpu_steps.py into its table and its profiles."""

from statistics import median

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
    if work.kind != "sft" or not peers:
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


def metrics_of(work: Workload, record: Record) -> list[str]:
    if not (seconds := record.get("seconds")):
        return [gap(record), *[""] * 6]
    plan, losses = record.get("plan"), record["losses"]
    kernels = record.get("profile", {}).get("device", {}).values()
    return [
        f"{work.tokens / median(seconds):,.0f}",
        f"{(max(seconds) - min(seconds)) / median(seconds):.0%}",
        f"{record['bytes'] / 1e9:.1f}" if "bytes" in record else "",
        f"{sum(time for _, time in kernels) / median(seconds):.0%}" if kernels else "",
        f"{sum(calls for calls, _ in kernels):,}" if kernels else "",
        f"{plan['micro_batch_tokens']:,}" + " ckpt" * plan["gradient_checkpointing"]
        if plan
        else "",
        f"{losses[0]:.2f}, {losses[-1]:.2f}" if losses else "",
    ]


def verdict(work: Workload, cells: dict[str, Record]) -> str:
    times = {name: median(cell["seconds"]) for name, cell in cells.items() if cell.get("seconds")}
    peers = {name: time for name, time in times.items() if not is_ours(name)}
    if wrong := wrong_losses(work, cells):
        return ". ".join(wrong)
    if not peers or "burnish" not in times or "error" in cells["burnish"]:
        return ""
    best = min(peers, key=peers.__getitem__)
    ratio = peers[best] / times["burnish"]
    text = f"{ratio:.2f}x {best}"
    if work.target:
        text += f"; target {work.target}x {'met' if ratio >= work.target else 'MISSED'}"
    return text


def table(results: Results, works: dict[str, Workload]) -> list[str]:
    rows = [["", "Tokens/s", "Spread", "GB", "Busy", "Launches", "Micro-batch", "First, last loss"]]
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
