"""Compares an export, as it reads back from its files, with the model that was trained."""

import math

import torch

from burnish._native import engine
from burnish.console import note, say
from burnish.errors import RunError

# Model-written. They stand in where no data is named.
TEXTS = (
    "The ferry left the harbour at seven, and by eight the coast was a grey line behind it. Most "
    "of the passengers had gone below for coffee, but a few stayed on deck to watch the gulls.",
    "A train covers 180 km in 2.5 hours. Its mean speed is 180 / 2.5 = 72 km/h, so in 4 hours it "
    "would cover 72 * 4 = 288 km.",
    'def mean(values):\n    """Returns the mean of a list of numbers."""\n    if not values:\n'
    '        raise ValueError("the list is empty")\n    return sum(values) / len(values)\n',
    "Question: Why is the sky blue?\nAnswer: Air scatters short waves of light more than long "
    "ones, so blue light reaches the eye from every part of the sky.",
    "Le marché ouvre à huit heures. Der Markt öffnet um acht Uhr. 市场八点开门。",
)
MOST_CHANGE_LOST = 0.1
MOST_DIVERGENCE = 0.1


def compute_type(model: engine.StoredModel, device: str) -> str | None:
    """The widest type in which the model fits the device with room to work, if there is one."""
    count = sum(map(math.prod, model.shapes.values()))
    on_gpu = device.startswith("cuda")
    memory = torch.cuda.mem_get_info(device)[0] if on_gpu else engine.machine()["memory_bytes"]
    fitting = (
        name for name, size in (("float32", 4), ("bfloat16", 2)) if count * size < memory * 0.7
    )
    return next(fitting, None)


def first_tokens(rows: list[list[int]], count: int) -> list[list[int]]:
    kept = []
    for row in rows:
        if len(row := row[:count]) > 1:
            kept.append(row)
            count -= len(row)
    return kept


def measure(
    trained: engine.StoredModel, exported: engine.StoredModel, rows: list[list[int]], device: str
) -> dict[str, float]:
    error, change_lost = engine.compare_weights(trained, exported)
    drift = {"weight_error": error}
    if change_lost is not None:
        drift["change_lost"] = change_lost
    if rows and (dtype := compute_type(trained, device)):
        probe = engine.Probe(trained, rows, dtype, device)
        drift |= probe.compare(exported)
        drift |= {"trained_perplexity": probe.perplexity, "tokens": sum(len(r) - 1 for r in rows)}
    elif rows:
        note("the model is too large to run here, so only its weights are compared.")
    if broken := [name for name, value in drift.items() if not math.isfinite(value)]:
        raise RunError(f"the export fails its check: {broken[0]} is not finite. Nothing is saved.")
    return drift


def report(drift: dict[str, float]) -> None:
    say(f"drift: the weights differ by {drift['weight_error']:.3%}")
    if "tokens" in drift:
        say(
            "  on {tokens:,} tokens: KL divergence {kl_divergence:.3g}, same likeliest token "
            "{top1_agreement:.1%}, perplexity {trained_perplexity:.4g} -> {perplexity:.4g}, "
            "largest logit difference {max_logit_difference:.3g}".format(**drift)
        )
    if (lost := drift.get("change_lost")) is not None:
        say(f"  rounding loses or drowns {lost:.1%} of the adapter's change")
        if lost > MOST_CHANGE_LOST:
            note(
                "the adapter's change is small beside this format's rounding, so the export may "
                "have lost what it learnt. Try it on your task, or use a wider type."
            )
    if drift.get("kl_divergence", 0) > MOST_DIVERGENCE:
        note(
            "the export predicts noticeably unlike the trained model. Use 8 bits, or a wider type."
        )
