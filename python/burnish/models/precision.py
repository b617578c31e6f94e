"""Measures how much of a fine-tuning delta a dtype loses, to choose one to save and serve in."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from burnish._native import engine
from burnish.console import info, note, warn
from burnish.hub import ModelSource, read_json
from burnish.output.run_options import record_path

MAX_CHANGE_LOST = 0.1
# With dtype "auto", rounding noise counts too, because saving in fp32 is always safe.
MAX_RELATIVE_ERROR = 0.15


class RoundingLoss(NamedTuple):
    """How much of the fine-tuning delta is lost to rounding."""

    in_weights: float  # the fraction lost; an overestimate, as the smallest deltas matter least
    error: float  # the size of the rounding error, noise included, relative to the delta
    in_outputs: float | None = None  # the fraction lost, measured on logits if the models were run

    @classmethod
    def of_weights(cls, stats: engine.RoundingStats) -> "RoundingLoss | None":
        """None if nothing changed."""
        if stats.delta_sq == 0:
            return None
        return cls(
            min(abs(stats.error_dot_delta) / stats.delta_sq, 1),
            (stats.error_sq / stats.delta_sq) ** 0.5,
        )

    @property
    def lost(self) -> float:
        return self.in_weights if self.in_outputs is None else self.in_outputs

    @property
    def is_small(self) -> bool:
        """Checks the weights too, since the probe texts may miss the task or a vision tower."""
        return self.lost <= MAX_CHANGE_LOST and self.in_weights <= MAX_CHANGE_LOST

    @property
    def is_negligible(self) -> bool:
        return self.is_small and self.error <= MAX_RELATIVE_ERROR

    def __str__(self) -> str:
        return f"{'up to about ' * (self.in_outputs is None)}{self.lost:.1%} of the trained change"


def sampled_loss(
    base: engine.StoredModel, trained: engine.StoredModel, dtype: str
) -> RoundingLoss | None:
    """The loss if a sample of the weights already shows it to be too large, else None."""
    loss = RoundingLoss.of_weights(engine.estimate_rounding(base, trained, dtype))
    return None if loss is None or loss.is_small else loss


def note_fp32_fallback(dtype: str, loss: RoundingLoss | None, override: str) -> None:
    if loss is None:
        effect = "might lose the trained change, which cannot be measured here"
    elif loss.lost > MAX_CHANGE_LOST:
        effect = f"would lose {loss}"
    elif loss.is_small:
        effect = f"would add an error {loss.error:.2g} times the size of the trained change"
    else:
        effect = f"would lose {loss.in_weights:.1%} of the change in the weights"
    note(f"{dtype} {effect}, so the weights are saved in float32. {override}")


def report_loss(kind: str, loss: RoundingLoss, fix: str = "") -> None:
    if loss.lost > MAX_CHANGE_LOST:
        warn(f"rounding to {kind} loses {loss}. {fix}")
    else:
        info(f"rounding to {kind} loses {loss}")


def serving_advice(dtype: str, estimate: Callable[[str], engine.RoundingStats] | None) -> str:
    """Advice for weights stored in `dtype`. `estimate` gives the effect of a lower precision."""
    if dtype != "float32":
        return f"in {dtype}, which transformers and vLLM read from config.json."
    advice = (
        "in float32, which transformers reads from config.json. vLLM needs `--dtype float32`, or "
        "it rounds to 16 bits"
    )
    if estimate is None or not (bf16 := RoundingLoss.of_weights(estimate("bfloat16"))):
        return f"{advice}."
    if bf16.is_small:
        return f"in float32, or in bfloat16, which loses {bf16}."
    fp16 = RoundingLoss.of_weights(estimate("float16"))
    # The result is NaN if any weight overflows float16.
    other = f", and float16 {fp16.lost:.1%}" if fp16 and fp16.lost < 1 else ""
    return f"{advice}: bfloat16 loses {bf16}{other}."


def last_stage_loss(source: ModelSource, model: engine.StoredModel) -> RoundingLoss | None:
    """For an adapter that was trained further: the loss of its last run's delta, if too large.

    The delta from DPO after SFT may be tiny compared with the total delta from the base model.
    """
    with suppress(ValueError, LookupError, TypeError, OSError):
        start = Path(read_json(record_path(source.adapter or source.folder))["model"]["name"])
        if start.is_absolute() and (start / "adapter_config.json").exists():
            before = model.with_weights_of(engine.StoredModel(source.folder, start, False))
            loss = RoundingLoss.of_weights(engine.estimate_rounding(before, model, model.dtype))
            return None if loss is None or loss.is_negligible else loss
    return None


def recorded_base(folder: Path, model: engine.StoredModel) -> engine.StoredModel | None:
    """The base model of the run that wrote `folder`, if its weights are on this machine."""
    from huggingface_hub import try_to_load_from_cache

    # The base only adds a metric to the report, so a problem with it or the record is not an error.
    with suppress(ValueError, LookupError, TypeError, AttributeError, OSError):
        record = read_json(record_path(folder))
        name, revision = record["model"]["name"], record["options"].get("model_revision")
        if Path(name).is_absolute():
            return model.with_weights_of(engine.StoredModel(Path(name)))
        if isinstance(config := try_to_load_from_cache(name, "config.json", None, revision), str):
            return model.with_weights_of(engine.StoredModel(Path(config).parent))
    return None
