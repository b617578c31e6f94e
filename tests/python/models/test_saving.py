"""How checkpoints are written: in the background, in shards, quantized, and for the best model."""

import json
import math
import resource
import shutil
import subprocess
import sys
import time
import zlib
from pathlib import Path

import oracle
import pytest
import tiny
import torch
from safetensors.torch import load_file

from burnish._native import engine
from burnish.errors import InputError, RunError

ROWS = oracle.random_rows([9, 14, 3, 22, 35, 12, 20, 6, 17, 28])
OPTIONS = {"per_device_train_batch_size": 2, "learning_rate": 1e-2, "max_steps": 12}
RESUME = {"resume_from_checkpoint": "true"}
# Tensors that span several chunks, with a last block of odd size.
WIDE = {"hidden_size": 384, "intermediate_size": 1500, "num_hidden_layers": 1}


@pytest.fixture
def run(tiny_model, tmp_path):
    def run(folder="out", model=None, lora=None, dtype="bfloat16", **options):
        model = oracle.load(model or tiny_model(), dtype, lora)
        result = oracle.train(model, oracle.dataset(ROWS), tmp_path / folder, **OPTIONS | options)
        return {**result, "weights": model.state_dict()}

    return run


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def contents(folder):
    files = (path for path in folder.glob("checkpoint-*/*"))
    return {path.relative_to(folder): zlib.crc32(path.read_bytes()) for path in files}


def test_kills_full_disks_and_flipped_bytes_change_no_bit(tiny_model, tmp_path):
    model = tiny_model("gpt2", embd_pdrop=0.1, attn_pdrop=0.1, resid_pdrop=0.1)
    command = [
        sys.executable,
        Path(__file__).parents[1] / "support/kills.py",
        model,
        tmp_path,
        "25",
    ]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    assert json.loads(child.stdout)["kills"] >= 25


@pytest.mark.parametrize("mode", ["auto", "lean"], ids=["with-spare-memory", "without"])
@pytest.mark.parametrize("kind", ["none", "int4"])
def test_a_background_save_writes_the_bytes_of_its_own_step(run, tiny_model, tmp_path, mode, kind):
    """Steps here are much shorter than a save."""
    same = {"model": tiny_model(**WIDE), "max_steps": 4, "save_steps": 2, "memory_mode": mode}
    for background in (False, True):
        run(str(background), async_save=background, checkpoint_quantization=kind, **same)
    assert steps_in(tmp_path / "True") == [2, 4]
    assert contents(tmp_path / "True") == contents(tmp_path / "False")


@pytest.mark.parametrize("background", [False, True])
def test_a_failed_write_stops_the_run_and_loses_nothing(run, tmp_path, background):
    uninterrupted = run("whole")
    run(stop_at=2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"step 4 was not saved.*model.safetensors could not"):
            run(save_steps=4, save_total_limit=1, async_save=background, **RESUME)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert steps_in(tmp_path / "out") == [2]
    assert not list((tmp_path / "out").glob(".*"))
    oracle.assert_same_bits(run(**RESUME)["weights"], uninterrupted["weights"])


def test_a_last_checkpoint_that_fails_is_reported_and_the_model_still_saved(run, tmp_path):
    uninterrupted = run("whole")
    size = (tmp_path / "whole/model.safetensors").stat().st_size
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(RunError, match=r"step 12 was not saved.*final model was saved"):
            run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    oracle.assert_same_bits(load_file(tmp_path / "out/model.safetensors"), uninterrupted["weights"])


def test_checksums_are_zlibs_and_cover_all_that_is_resumed(run, tmp_path):
    run(stop_at=1, max_shard_size="100KB")
    folder = tmp_path / "out/checkpoint-1"
    state = json.loads((folder / "burnish_state.json").read_text())
    files = folder.glob("*.safetensors*")
    assert state["crc32"] == {file.name: zlib.crc32(file.read_bytes()) for file in files}
    assert "optimizer.safetensors.index.json" in state["crc32"]


def test_shards_load_in_transformers_and_replace_each_other_cleanly(run, tmp_path):
    for seed, size in enumerate(["5GB", "40KB", "100 KiB", "5GB"]):
        weights = run(max_shard_size=size, overwrite_output_dir=True, seed=seed)["weights"]
        for folder in (tmp_path / "out", tmp_path / "out/checkpoint-12"):
            oracle.assert_same_bits(dict(oracle.reference(folder).named_parameters()), weights)
            shards = [load_file(file) for file in folder.glob("model*.safetensors")]
            assert sum(map(len, shards)) == len(weights)
            assert (len(shards) == 1) == (size == "5GB")
    with pytest.raises(InputError, match=r"max_shard_size.* such as 5GB"):
        run(max_shard_size="large")


def test_save_minutes_triggers_checkpoints(tiny_model, tmp_path):
    options = OPTIONS | {"output_dir": str(tmp_path), "save_strategy": "no", "save_minutes": 0.002}
    trainer = engine.Trainer(
        oracle.load(tiny_model()), oracle.dataset(ROWS), None, json.dumps(options)
    )
    trainer.train(lambda report: time.sleep(0.13 * (report["step"] in (3, 7))))
    assert {3, 7} <= set(steps_in(tmp_path))  # A busy machine may add others.


def test_a_run_removes_a_killed_runs_partial_save(run, tmp_path):
    (tmp_path / "out/.checkpoint-77.partial").mkdir(parents=True)
    (tmp_path / "out/.notes.partial").touch()
    run()
    assert [path.name for path in (tmp_path / "out").glob(".*")] == [".notes.partial"]


def test_a_run_resumes_from_a_save_that_was_killed_before_its_rename(run, tmp_path):
    run(stop_at=3)
    partial = (tmp_path / "out/checkpoint-3").rename(tmp_path / "out/.checkpoint-3.partial")
    resumed = run(resume_from_checkpoint=str(partial))
    assert resumed["log"][0]["step"] == 4
    assert not partial.exists()


BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "max_steps": 20}


def overfit(run, folder="out", **options):
    """Only half of the eval example is trained on, so its loss falls and then rises."""
    held_out = oracle.dataset([(ids, ids) for ids in [ROWS[4][0][:12] + [1, 2, 3, 4] * 3]])
    return run(folder, **BEST | {"evaluation": held_out} | options)


@pytest.mark.parametrize(
    ("lora", "greater"), [(None, None), ({"r": 2}, True)], ids=["full", "lora"]
)
def test_the_final_model_is_the_best_evaluated_one(run, tmp_path, lora, greater):
    same = {"lora": lora, "greater_is_better": greater}
    result = overfit(run, save_steps=3, save_total_limit=1, **same)
    losses = {line["step"]: line["eval_loss"] for line in result["log"] if "eval_loss" in line}
    best = (max if greater else min)(losses, key=losses.get)
    assert best < 20
    assert (result["best_global_step"], result["best_metric"]) == (best, losses[best])
    assert steps_in(tmp_path / "out") == sorted({best, 20})
    then = overfit(run, "then", stop_at=best, load_best_model_at_end=False, lora=lora)
    oracle.assert_same_bits(result["weights"], then["weights"])
    (saved,) = map(load_file, (tmp_path / "out").glob("*.safetensors"))
    oracle.assert_same_bits(saved, {name: then["weights"][name] for name in saved})


def test_the_best_is_remembered_across_resumes_and_folders(run, tmp_path):
    uninterrupted = overfit(run, "whole", save_strategy="best")
    assert uninterrupted["best_global_step"] < 18
    overfit(run, "first", stop_at=18)
    (tmp_path / "first").rename(tmp_path / "moved")
    overfit(run, stop_at=19, resume_from_checkpoint=str(tmp_path / "moved/checkpoint-18"))
    oracle.assert_same_bits(overfit(run, **RESUME)["weights"], uninterrupted["weights"])


def test_a_corrupt_best_checkpoint_is_reported_and_the_last_weights_kept(run, tmp_path):
    (Path(overfit(run, stop_at=19)["best_model_checkpoint"]) / "model.safetensors").unlink()
    with pytest.raises(RunError, match="last weights were saved as the final model"):
        overfit(run, **RESUME)
    assert (tmp_path / "out/model.safetensors").exists()


@pytest.mark.parametrize("change", ["lost", "replaced", "rows"])
def test_a_stale_best_checkpoint_is_dropped_with_a_notice(run, tmp_path, change):
    best = Path(overfit(run, stop_at=19)["best_model_checkpoint"])
    rows = {"evaluation": oracle.dataset(oracle.random_rows(seed=5))} if change == "rows" else {}
    if change != "rows":
        shutil.rmtree(best)
    if change == "replaced":
        overfit(run, "other", seed=1, save_steps=2)
        (tmp_path / "other" / best.name).rename(best)
    result = overfit(run, **RESUME, **rows)
    assert any("only later checkpoints can become" in notice for notice in result["notices"])
    assert result["best_global_step"] == 20


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_best_model_is_exact_however_checkpoints_are_quantized(run, kind):
    exact = overfit(run, "exact")
    oracle.assert_same_bits(overfit(run, checkpoint_quantization=kind)["weights"], exact["weights"])
    best = exact["best_global_step"]
    overfit(run, "stopped", stop_at=best, checkpoint_quantization=kind)
    assert overfit(run, "stopped", **RESUME)["log"][0]["step"] == best + 1


def test_a_best_model_needs_an_evaluation_and_one_of_its_metrics(run, tmp_path):
    with pytest.raises(InputError, match="eval_strategy is no"):
        run(load_best_model_at_end=True)
    with pytest.raises(InputError, match=r"eval_accuracy.* eval_mean_token_accuracy"):
        overfit(run, metric_for_best_model="accuracy")
    result = overfit(run, metric_for_best_model="mean_token_accuracy", **RESUME)
    assert result["best_metric"] == max(
        line.get("eval_mean_token_accuracy", 0) for line in result["log"]
    )


@pytest.mark.parametrize(("kind", "most_bytes"), [("int8", 5.1), ("int4", 2.8)])
def test_a_quantized_checkpoint_is_small_and_loads_in_transformers(
    run, tiny_model, tmp_path, kind, most_bytes
):
    weights = run(model=tiny_model(**WIDE), stop_at=3, checkpoint_quantization=kind)["weights"]
    folder = tmp_path / "out/checkpoint-3"
    size = sum(file.stat().st_size for file in folder.iterdir())
    assert size < most_bytes * sum(tensor.numel() for tensor in weights.values())
    for name, loaded in oracle.reference(folder).named_parameters():
        assert ((loaded - weights[name]).abs() <= weights[name].abs() * 2**-8).all(), name


@pytest.mark.parametrize(("kind", "tolerance"), [("int8", 0.02), ("int4", 0.65)])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("gpt2", {"optim": "adamw_8bit"}),
        ("llama", {"optim": "muon"}),
        ("llama", {"lora": {"r": 8}}),
    ],
    ids=str,
)
def test_resuming_a_quantized_checkpoint_stays_close_to_the_run(
    run, tiny_model, tmp_path, name, options, kind, tolerance
):
    """The tolerances are the quantization errors. Runs in fp32, so that bf16 adds none."""
    if "optim" in options:  # These round in every step, so any two runs differ by 0.03.
        tolerance = math.hypot(tolerance, 0.03)
    same = {"model": tiny_model(name), "dtype": "float32", **options}
    same |= {"learning_rate": 2e-3, "lr_scheduler_type": "constant"}
    start = run(stop_at=8, checkpoint_quantization=kind, **same)["weights"]
    uninterrupted = run("whole", **same)["weights"]
    same["resume_from_checkpoint"] = str(tmp_path / "out/checkpoint-8")
    loaded = run("loaded", **same | {"learning_rate": 0})["weights"]
    oracle.assert_close(loaded, start, 2**-14 if kind == "int8" else 2**-10)
    resumed = run("resumed", **same)
    assert any(kind in notice for notice in resumed["notices"])
    ours, theirs = (
        torch.cat([(end[key] - begin[key]).flatten() for key in start])
        for begin, end in [(loaded, resumed["weights"]), (start, uninterrupted)]
    )
    assert oracle.distance(ours, theirs) < tolerance


def test_int4_keeps_the_model_and_the_progress_below_the_spacing_of_bf16(run, tmp_path):
    tiny.build("llama", **WIDE).bfloat16().save_pretrained(tmp_path / "base")
    name = "model.layers.0.mlp.up_proj.weight"
    base = load_file(tmp_path / "base/model.safetensors")[name]
    same = {"model": tmp_path / "base", "checkpoint_quantization": "int4"}
    exact = run(learning_rate=1e-5, stop_at=3, **same)["weights"][name]
    stored = load_file(tmp_path / "out/checkpoint-3/model.safetensors")[name]
    loaded = run(learning_rate=0, stop_at=4, **RESUME, **same)["weights"][name]
    assert torch.equal((stored - exact).abs(), (exact.bfloat16() - exact).abs())

    def fraction_kept(weight):
        return ((weight.float() - base) * (exact - base)).sum() / (exact - base).square().sum()

    assert fraction_kept(loaded) == pytest.approx(1, abs=0.02)
    assert fraction_kept(stored) < 0.5
