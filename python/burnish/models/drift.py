"""Measures drift: how a saved model, read back from disk, differs from the trained one."""

import json
import math
import random
from dataclasses import dataclass
from functools import cached_property

import torch

from burnish._native import engine
from burnish.console import info, note, warn
from burnish.hub import ModelSource
from burnish.models.precision import RoundingLoss

Sequences = list[list[int]]

# Model-written. Used when no dataset is given.
PROBE_TEXTS = (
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
MAX_KL_DIVERGENCE = 0.1
# Below this, the effect of training is lost in fp32 rounding, or does not show on these texts.
MIN_KL_DIVERGENCE = 1e-8


def compute_dtype(model: engine.StoredModel, device: str) -> str | None:
    """The most precise dtype in which the model fits on the device with headroom, if any."""
    count = sum(map(math.prod, model.shapes.values()))
    if device.startswith("cuda"):
        memory = torch.cuda.mem_get_info(device)[0]
    else:
        memory = engine.machine()["memory_bytes"] - engine.resident_bytes()
    fitting = (
        name for name, size in (("float32", 4), ("bfloat16", 2)) if count * size < memory * 0.7
    )
    return next(fitting, None)


def first_tokens(sequences: Sequences, count: int) -> Sequences:
    kept = []
    for sequence in sequences:
        if len(sequence := sequence[:count]) > 1:
            kept.append(sequence)
            count -= len(sequence)
    return kept


def default_sequences(source: ModelSource, texts: Sequences | None) -> Sequences:
    """Sequences to compare models on. `texts` is PROBE_TEXTS tokenized, or None for random ids."""
    model_info = engine.model_info(json.dumps(source.config))
    size = model_info["vocab_size"]
    if texts is None:
        sequences = [random.Random(0).choices(range(size), k=64)]
    else:
        sequences = [[i for i in sequence if i < size] for sequence in texts]
    return [sequence[: model_info["max_positions"]] for sequence in sequences if len(sequence) > 1]


@dataclass
class DriftCheck:
    """Runs the trained model and its base once, then compares saved models against them."""

    trained: engine.StoredModel
    base: engine.StoredModel | None
    sequences: Sequences
    device: str
    compare_base_logits: bool = True  # False if training is not the only difference.

    @cached_property
    def _probe(self) -> engine.LogitsProbe | None:
        if not self.sequences:
            return None
        if (dtype := compute_dtype(self.trained, self.device)) is None:
            note("the model is too large to run here, so only its weights are compared.")
            return None
        # In bf16, loading would itself round away the fine-tuning delta.
        base = self.base if self.compare_base_logits and dtype == "float32" else None
        return engine.LogitsProbe(self.trained, self.sequences, dtype, self.device, base)

    def measure(self, saved: engine.StoredModel) -> tuple[dict[str, float], RoundingLoss | None]:
        """Returns the drift metrics, and the rounding loss that decides the dtype."""
        error, stats = engine.compare_weights(self.trained, saved, self.base)
        drift, loss = {"weight_error": error}, RoundingLoss.of_weights(stats)
        if loss:
            drift["change_lost"] = loss.lost
        if (probe := self._probe) is None:
            return drift, loss
        outputs = probe.compare(saved)
        lost, change = min(outputs.pop("change_lost"), 1), probe.base_kl_divergence
        if loss and change > MIN_KL_DIVERGENCE:
            drift |= {"change_lost": lost, "base_kl_divergence": change}
            loss = loss._replace(in_outputs=lost, error=(outputs["kl_divergence"] / change) ** 0.5)
        tokens = sum(len(sequence) - 1 for sequence in self.sequences)
        return drift | outputs | {"trained_perplexity": probe.perplexity, "tokens": tokens}, loss


def report(drift: dict[str, float]) -> None:
    info(f"drift: the weights differ by {drift['weight_error']:.3%}")
    if "tokens" in drift:
        info(
            "  on {tokens:,} tokens: KL divergence {kl_divergence:.3g}, top-1 agreement "
            "{top1_agreement:.1%}, perplexity {trained_perplexity:.4g} -> {perplexity:.4g}, "
            "largest logit difference {max_logit_difference:.3g}".format(**drift)
        )
    if "base_kl_divergence" in drift:
        info(f"  the base model's KL divergence is {drift['base_kl_divergence']:.3g}")
    if drift.get("kl_divergence", 0) > MAX_KL_DIVERGENCE:
        warn(
            "the export's predictions differ noticeably from the trained model's. Use 8 bits, or a "
            "higher-precision dtype."
        )
