"""Writes burnish_run.json: how a run was made. The engine's report reads it."""

import json
import platform
from importlib.metadata import version
from typing import Any

from burnish._native import engine
from burnish.data.summary import histogram
from burnish.devices import describe_kernels
from burnish.distributed.process_group import job
from burnish.hub import ModelSource
from burnish.redaction import redact_options

FILE, FORMAT_VERSION = "burnish_run.json", 1


def data_facts(dataset: Any) -> dict[str, Any]:
    """Counts alone: a run's folder may be shared where its data may not."""
    counts, survey = dataset.summary, dataset.statistics
    names = ("dropped_rows", "truncated_rows", "tokens", "supervised_tokens")
    packed = (
        {"packed_rows": counts["rows"]}
        if counts["rows"] < counts["examples"] - counts["dropped_rows"]
        else {}
    )
    return {
        "rows": counts["examples"],
        **packed,
        **{name: counts[name] for name in names},
        "duplicate_rows": survey["duplicates"]["count"],
        "median_length": survey["median"],
        "p99_length": survey["p99"],
        "longest": max(survey["lengths"]),
        "histogram": histogram(survey["lengths"]),
    }


def method_of(trainer: Any) -> str:
    return str(trainer.CONFIG.__name__).removesuffix("Config").lower()


def write(trainer: Any, source: ModelSource, adapter: str | None, dataset: Any, plan: Any) -> None:
    args, model = trainer.args, trainer.model.native
    packages = ("burnish", "torch", "transformers", "tokenizers")
    record = {
        "format_version": FORMAT_VERSION,
        "method": method_of(trainer),
        "model": {
            "name": str(source.adapter or source.name),
            "config": json.loads(model.config_json),
        },
        "adapter": adapter and json.loads(adapter),
        "options": redact_options(args.to_dict()),
        "changed_options": args.changed(""),
        "plan": plan,
        "data": data_facts(dataset),
        "versions": {name: version(name) for name in packages}
        | {"python": platform.python_version()},
        "machine": {
            "system": f"{platform.system()} on {platform.machine()}",
            "device": model.device,
            "threads": engine.machine()["threads"],
            "ranks": job.place.world_size,
            "layout": str(job.layout(args)),
            "dtype": model.dtype,
            "kernels": describe_kernels(model.device, model.dtype),
        },
    }
    # JSON has no infinity, so such a number becomes text.
    plain = json.loads(json.dumps(record, default=str, skipkeys=True), parse_constant=str)
    text = json.dumps(plain, indent=1, ensure_ascii=False) + "\n"
    engine.write_files(args.folder, {FILE: text.encode(errors="replace")})
