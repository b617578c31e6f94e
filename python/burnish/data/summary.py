"""What every run says of its data. `burnish inspect` gives the same at length."""

import math
from itertools import pairwise
from typing import Any

from burnish.data.errors import rows_notice

BARS = 10
NO_IMAGES = "the model can see, but no row has a picture. If some should, name their column images."


def histogram(lengths: dict[int, int]) -> list[dict[str, int]]:
    """In bars of one round width, or of doubling widths where lengths lie far apart."""
    least, most = min(lengths), max(lengths)
    if most > 64 * max(least, 1):
        edges = [0, *(2**power for power in range(least.bit_length(), most.bit_length() + 1))]
    else:
        rough = max((most - least + 1) / BARS, 1)
        width = min(w for f in (1, 2, 5, 10) if (w := f * 10 ** int(math.log10(rough))) >= rough)
        edges = list(range(least // width * width, most + width + 1, width))
    return [
        {
            "from": low,
            "to": high - 1,
            "rows": sum(n for at, n in lengths.items() if low <= at < high),
        }
        for low, high in pairwise(edges)
    ]


def percent(count: float, whole: float) -> str:
    return f"{count / max(whole, 1):.1%}"


def packing_efficiency(data: Any, packed_to: int) -> float:
    """An example that has a sequence to itself, as it is longer, counts as filling it."""
    counts = data.summary
    past = 0
    if counts["longest"] > packed_to:
        past = sum(max(length - packed_to, 0) for length in data.sequence_lengths())
    return float((counts["tokens"] - past) / (counts["rows"] * packed_to))


def count_lines(title: str, data: Any, packed_to: int = 0, skipped: int = 0) -> list[str]:
    """`data` is one of the engine's data sets."""
    counts, survey = data.summary, data.statistics
    packed = f" packed into {counts['rows']:,}" if packed_to else ""
    supervised = f", {count:,} supervised" if (count := counts["supervised_tokens"]) else ""
    first = (
        f"{title}: {counts['examples']:,} rows{packed}, {counts['dropped_rows']:,} dropped, "
        f"{counts['truncated_rows']:,} truncated{f', {skipped:,} skipped' * bool(skipped)}; "
        f"{counts['tokens']:,} tokens{supervised}"
    )
    full = f"; packed rows are {packing_efficiency(data, packed_to):.1%} full" if packed_to else ""
    second = (
        f"  lengths: median {survey['median']:,}, 99% within {survey['p99']:,}, longest "
        f"{max(survey['lengths']):,}; {survey['duplicates']['count']:,} duplicates{full}"
    )
    return [first, second]


def occurrence_notice(finding: dict[str, Any], rows: int, what: str) -> list[str]:
    """A notice in the form of those about rows, if anything was found."""
    if not finding["count"]:
        return []
    same = f", as {finding['same_as']}" if "same_as" in finding else ""
    return [rows_notice(finding["count"], rows, f"{finding['first']}{same}", what)]


def common_notices(data: Any, why_dropped: str) -> list[str]:
    counts = data.summary
    more = "; ..." if counts["dropped_rows"] > len(counts["dropped"]) else ""
    dropped = (
        [f"{why_dropped}: {'; '.join(counts['dropped'])}{more}"] if counts["dropped_rows"] else []
    )
    what = "it repeats an earlier row, and so counts twice. Remove it if that is not meant."
    return dropped + occurrence_notice(data.statistics["duplicates"], counts["examples"], what)


def overlap_notices(held_out: Any, train: Any) -> list[str]:
    found, rows = held_out.overlap(train), held_out.summary["examples"]
    mend = "so evaluation will look better than it is. Remove it from one side."
    notices = occurrence_notice(found["rows"], rows, f"the held-out row is also trained on, {mend}")
    if found["prompts"]["count"] > found["rows"]["count"]:
        notices += occurrence_notice(
            found["prompts"], rows, f"the held-out row's prompt is also trained on, {mend}"
        )
    return notices
