"""The reference model is fixed when a method is made, and resuming changes no bit."""

import json
import math
import shutil

import method_oracle as methods
import oracle
import pytest
from method_oracle import PAIRS, Models, Ours
from safetensors.torch import load_file

from burnish._native import engine
from burnish.errors import InputError, RunError

pytestmark = methods.QUIET

RESUME = {"resume_from_checkpoint": "true"}
SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 2}
REPLAYED = {"beta": 0.2, "num_iterations": 2, "steps_per_generation": 2}
RUNS = [
    ("dpo", {}),
    ("dpo", SYNC),
    ("kto", {}),
    ("kto", SYNC),
    ("grpo", {}),
    ("grpo", REPLAYED),
    ("grpo", REPLAYED | SYNC),
    ("gkd", {"seq_kd": True}),
]


def curve(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    clock = ("time", "second", "memory")
    return [{k: v for k, v in line.items() if not any(w in k for w in clock)} for line in lines]


@pytest.mark.parametrize(("lora", "dtype"), [(False, "bfloat16"), (True, "float32")])
@pytest.mark.parametrize(("name", "options"), RUNS, ids=str)
def test_resuming_gives_the_same_bits(tiny_model, tmp_path, name, options, lora, dtype):
    folder = tiny_model() if lora else tiny_model("gpt2", **methods.DROPOUT)
    pair = methods.models(folder, lora, other=name == "gkd", lora_dropout=0.2)
    options = {"per_device_train_batch_size": 3, "disable_dropout": False, **options}

    def run(folder, stop_at=None, **more):
        ours = Ours(name, pair, dtype=dtype, **options)
        more |= {"max_steps": 7, "train_sampling_strategy": "random"}
        return ours.train(tmp_path / folder, stop_at, **more), ours.samples

    whole, wanted = run("whole")
    # These stops fall inside GRPO's first iteration, inside its second, and between generations.
    parts = [run("out", 1), run("out", 3, **RESUME), run("out", 4, **RESUME), run("out", **RESUME)]
    assert [part["global_step"] for part, _ in parts] == [1, 3, 4, 7]
    oracle.assert_same_bits(parts[-1][0]["weights"], whole["weights"])
    assert [call for _, samples in parts for call in samples] == wanted
    assert curve(tmp_path / "out") == curve(tmp_path / "whole")


def test_a_step_that_fails_leaves_the_reference_where_it_was(tiny_model, tmp_path):
    def run(folder, **more):
        ours = Ours("dpo", Models(tiny_model()), sync_ref_model=True, ref_model_sync_steps=1)
        ours.train(tmp_path / folder, max_steps=3, learning_rate=1e30, **more)

    run("stopped", stop_at=1)
    with pytest.raises(RunError, match="Step 2 gave a non-finite"):
        run("failed")
    (saved,) = tmp_path.glob("stopped/checkpoint-1/reference*.safetensors")
    oracle.assert_same_bits(
        load_file(tmp_path / "failed/checkpoint-1" / saved.name), load_file(saved)
    )


@pytest.mark.parametrize("name", ["grpo", "gkd"])
def test_a_failing_callback_leaves_a_checkpoint_to_resume_from(tiny_model, tmp_path, name):
    pair = methods.models(tiny_model(), other=name == "gkd")
    options = {"lmbda": 1} if name == "gkd" else {"beta": 0.1}
    error = ZeroDivisionError("in the reward")

    def on_samples(examples, completions, step, training):
        if step == 2:
            raise error
        return failing.on_samples(examples, completions, step, training)

    failing = Ours(name, pair, hooks={"on_samples": on_samples}, **options)
    with pytest.raises(ZeroDivisionError) as caught:
        failing.train(tmp_path / "out", max_steps=4)
    assert caught.value is error
    resumed = Ours(name, pair, **options).train(tmp_path / "out", max_steps=4, **RESUME)
    whole = Ours(name, pair, **options).train(tmp_path / "whole", max_steps=4)
    assert resumed["log"][0]["step"] == 3
    oracle.assert_same_bits(resumed["weights"], whole["weights"])


@pytest.mark.parametrize("lora", [False, True])
def test_the_reference_is_the_starting_model_with_its_adapter(tiny_model, tmp_path, lora):
    pair = methods.models(tiny_model(), lora, other=False)
    log = Ours("dpo", pair).train(tmp_path, 2, max_steps=4)["log"]
    log += Ours("dpo", pair).train(tmp_path, max_steps=4, **RESUME)["log"]
    assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert log[-1]["loss"] < 0.5
    start = pair.theirs()
    for side, key in ((1, "chosen"), (2, "rejected")):
        wanted = (
            sum(methods.completion_log_probs(start, row[0], row[side]).sum() for row in PAIRS) / 6
        )
        found = [line[f"logps/{key}"] - line[f"rewards/{key}"] / 0.1 for line in log]
        assert found == pytest.approx([wanted.item()] * 4, rel=1e-5)


@pytest.mark.parametrize("change", ["weights", "adapter", "own reference", "no own reference"])
@pytest.mark.parametrize("name", ["dpo", "kto", "grpo"])
def test_a_changed_reference_is_rejected_on_resume(tiny_model, tmp_path, name, change):
    base, adapter, moved = methods.models(tiny_model(), lora=True)
    before, after = {
        "weights": (Models(base), Models(moved)),
        "adapter": (Models(base, adapter), Models(base, tmp_path / "checkpoint-1")),
        "own reference": (Models(base, other=moved), Models(base, other=tiny_model("qwen2"))),
        "no own reference": (Models(base, other=moved), Models(base)),
    }[change]
    Ours(name, before, beta=0.1).train(tmp_path, 1, max_steps=2)
    with pytest.raises(InputError, match="reference"):
        Ours(name, after, beta=0.1).train(tmp_path, max_steps=2, **RESUME)
    assert Ours(name, before, beta=0.1).train(tmp_path, max_steps=2, **RESUME)["finished"]


def test_a_changed_teacher_is_announced_on_resume(tiny_model, tmp_path):
    pair = methods.models(tiny_model())
    Ours("gkd", pair).train(tmp_path, 1, max_steps=2)
    run = Ours("gkd", pair._replace(other=pair.base)).train(tmp_path, max_steps=2, **RESUME)
    assert any("teacher" in notice for notice in run["notices"])


def test_a_separate_reference_cannot_be_synced(tiny_model):
    with pytest.raises(InputError, match="sync_ref_model"):
        Ours("dpo", methods.models(tiny_model()), **SYNC)


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_an_evaluation_sees_the_reference_as_last_synced(tiny_model, tmp_path, name):
    held_out = methods.prompts(methods.ROWS[name], methods.LABELS if name == "kto" else [])
    pair = methods.models(tiny_model(), other=False)
    ours = Ours(name, pair, held_out=held_out, ref_model_mixup_alpha=1, **SYNC)
    log = ours.train(tmp_path, max_steps=2, eval_strategy="steps", eval_steps=1)["log"]
    before, after = (line["eval_rewards/chosen"] for line in log if "eval_loss" in line)
    assert before > 0.1 and after == pytest.approx(0, abs=1e-5)
    assert ours.method.evaluate()["rewards/chosen"] == pytest.approx(0, abs=1e-5)


def flip_bits(content):
    """A high bit of the mantissa in one of every few values, whatever the file's layout."""
    start, damaged = 8 + int.from_bytes(content[:8], "little"), bytearray(content)
    for at in range(start + 2, len(content), 52):
        damaged[at] ^= 0x40
    return bytes(damaged)


DAMAGE = {
    "shortened": lambda content: content[:-9],
    "emptied": lambda content: b"",
    "flipped": flip_bits,
    "last value": lambda content: content[:-2] + bytes([content[-2] ^ 0x40]) + content[-1:],
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_a_damaged_cache_is_made_again_from_the_starting_weights(
    tiny_model, tmp_path, name, damage
):
    pair = methods.models(tiny_model(), other=False)
    whole = Ours(name, pair).train(tmp_path / "whole", max_steps=3)
    Ours(name, pair).train(tmp_path / "out", 1, max_steps=3)
    cache = tmp_path / "out" / "reference.cache"
    cache.write_bytes(DAMAGE[damage](cache.read_bytes()))
    resumed = Ours(name, pair).train(tmp_path / "out", max_steps=3, **RESUME)
    oracle.assert_same_bits(resumed["weights"], whole["weights"])
    assert curve(tmp_path / "out") == curve(tmp_path / "whole")


@pytest.mark.parametrize("change", ["reference", "prompts", "split", "order", "ld_alpha", "dtype"])
def test_another_runs_cache_is_not_served_where_it_differs(tiny_model, tmp_path, change):
    pair = methods.models(tiny_model())
    changes = {
        "reference": {"models": pair._replace(other=tiny_model("qwen2"))},
        "prompts": {"rows": [([7, *prompt[1:]], *completions) for prompt, *completions in PAIRS]},
        "split": {"rows": [([*p, *c[:1]], c[1:] or [1], r) for p, c, r in PAIRS]},
        "order": {"rows": [(prompt, b, a) for prompt, a, b in PAIRS[::-1]]},
        "ld_alpha": {"ld_alpha": 0.5},
        "dtype": {"dtype": "bfloat16"},
    }[change]
    Ours("dpo", **{"models": pair, **changes}).train(tmp_path / "other", max_steps=1)
    (tmp_path / "out").mkdir()
    shutil.copy(tmp_path / "other" / "reference.cache", tmp_path / "out")
    runs = [Ours("dpo", pair).train(tmp_path / out, max_steps=2) for out in ("out", "clean")]
    methods.assert_same_run(*runs, tolerance=1e-5)


def test_a_valid_cache_is_left_as_it_is(tiny_model, tmp_path):
    pair, cache = methods.models(tiny_model(), other=False), tmp_path / "reference.cache"
    Ours("dpo", pair).train(tmp_path, 1, max_steps=2)
    written = cache.stat()
    Ours("dpo", pair).train(tmp_path, max_steps=2, **RESUME)
    assert (cache.stat().st_ino, cache.stat().st_mtime_ns) == (written.st_ino, written.st_mtime_ns)


def test_a_loss_without_a_reference_writes_no_cache(tiny_model, tmp_path):
    pair = methods.models(tiny_model(), other=False)
    Ours("dpo", pair, loss_type=["simpo", "sft"]).train(tmp_path, max_steps=1)
    assert not (tmp_path / "reference.cache").exists()


@pytest.mark.parametrize("setup", ["full", "lora", "own reference"])
def test_new_rows_are_judged_against_the_reference_after_training(tiny_model, tmp_path, setup):
    pair = methods.models(tiny_model(), setup == "lora", other=setup == "own reference")
    rows, loads = methods.examples((8, 5, 9), (3, 11, 2), seed=5), []

    def load_reference():
        loads.append(pair)
        return pair.ours()

    ours = Ours("dpo", pair, hooks={"load_reference": load_reference})
    trained = ours.train(tmp_path, max_steps=3)["weights"]
    assert not loads
    found = ours.method.evaluate(methods.prompts(rows))
    oracle.assert_same_bits(ours.model.state_dict(), trained)
    start = Models(pair.other).theirs() if pair.other else pair.theirs()
    wanted = sum(methods.completion_log_probs(start, *row[:2]).sum().item() for row in rows) / 2
    assert found["logps/chosen"] - found["rewards/chosen"] / 0.1 == pytest.approx(wanted, rel=1e-5)
    assert abs(found["rewards/chosen"]) > 1e-3


@pytest.mark.parametrize("name", methods.ROWS)
def test_evaluating_along_the_way_changes_no_bit(tiny_model, tmp_path, name):
    pair = methods.models(tiny_model(), other=name == "gkd")
    rows = [row[: len(methods.ROWS[name][0])] for row in methods.examples((8, 5, 9), (3, 9, 2))]
    held_out = methods.prompts(rows, [True, False] if name == "kto" else [])
    ours = Ours(name, pair, beta=0.1, held_out=held_out)
    run = ours.train(tmp_path / "out", max_steps=2, eval_strategy="steps", eval_steps=1)
    plain = Ours(name, pair, beta=0.1).train(tmp_path / "plain", max_steps=2)
    oracle.assert_same_bits(run["weights"], plain["weights"])
    losses = [line["eval_loss"] for line in run["log"] if "eval_loss" in line]
    assert losses[0] != losses[1] == pytest.approx(ours.method.evaluate()["loss"], abs=1e-6)


@pytest.mark.parametrize("name", ["dpo", "kto"])
def test_every_row_of_a_long_shuffled_run_meets_its_own_reference(tiny_model, tmp_path, name):
    rows = methods.examples(*[(2, 3, 2)[: len(methods.ROWS[name][0])]] * 300)
    pair = methods.models(tiny_model(), other=False)
    ours = Ours(name, pair, rows, labels=[True, False] * 150, per_device_train_batch_size=70)
    shuffled = {"train_sampling_strategy": "random", "num_train_epochs": 2}
    log = ours.train(tmp_path, learning_rate=1e-12, **shuffled)["log"]
    wanted = math.log(2) if name == "dpo" else 0.5
    losses = [line["loss"] for line in (*log, ours.method.evaluate(ours.data))]
    assert losses == pytest.approx([wanted] * 11, abs=1e-6)


@pytest.mark.parametrize("loaded", ["nothing", "another model"])
def test_a_trained_model_never_stands_in_for_its_lost_start(tiny_model, tmp_path, loaded):
    base, _, moved = methods.models(tiny_model())
    hooks = {} if loaded == "nothing" else {"load_reference": Models(moved).ours}
    ours = Ours("dpo", Models(base), hooks=hooks)
    ours.train(tmp_path, max_steps=1)
    with pytest.raises(InputError, match="reference"):
        ours.method.evaluate(methods.prompts(methods.examples((8, 5, 9), seed=5)))


@pytest.mark.parametrize("change", ["config.json", "adapter_config.json"])
def test_the_cache_of_the_same_weights_under_other_settings_is_not_served(
    tiny_model, tmp_path, change
):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    pair = methods.models(base, lora=True, other=False)
    Ours("dpo", pair).train(tmp_path / "out", max_steps=1)
    if change == "config.json":
        oracle.edit_json(base / change, rms_norm_eps=0.1)
    else:
        oracle.edit_json(next(tmp_path.glob(f"base-lora*/{change}")), lora_alpha=1)
    run = Ours("dpo", pair).train(tmp_path / "out", max_steps=1, overwrite_output_dir=True)
    assert run["log"][0]["loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_a_synced_reference_takes_steps_far_below_the_spacing_of_bf16(tiny_model, tmp_path):
    pair, moves = methods.models(tiny_model(), other=False), []
    sync = SYNC | {"ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.05}
    for dtype in ("float32", "bfloat16"):
        ours = Ours("dpo", pair, dtype=dtype, **sync)
        start = ours.model.state_dict()["lm_head.weight"]
        ours.train(tmp_path / dtype, max_steps=4, learning_rate=1e-5, save_strategy="steps")
        kept = load_file(tmp_path / dtype / "checkpoint-4/reference_weights.safetensors")
        moves.append((kept["lm_head.weight"] - start).norm().item())
    assert 0 < moves[1] == pytest.approx(moves[0], rel=0.2)


def test_a_stop_during_the_reference_pass_keeps_what_is_scored(tiny_model, tmp_path):
    pair = methods.models(tiny_model(), other=False)
    rows = [([1, 2, row], [3, 4], [5]) for row in range(70)]
    options, asked = json.dumps({"output_dir": str(tmp_path), "num_train_epochs": 1}), iter([0, 1])
    with pytest.raises(RunError, match="Stopped before the first step"):
        engine.Trainer(Ours("dpo", pair, rows).method, options).train(wants_stop=asked.__next__)
    notices = []
    engine.Trainer(Ours("dpo", pair, rows).method, options).train(on_notice=notices.append)
    assert "0 of 38 prompts" in notices[0]


def test_a_resume_that_cannot_work_is_rejected_before_the_reference_pass(tiny_model, tmp_path):
    with pytest.raises(InputError, match="no checkpoint"):
        Ours("dpo", methods.models(tiny_model(), other=False)).train(tmp_path, **RESUME)
    assert not (tmp_path / "reference.cache").exists()


def test_ktos_margin_counts_every_row_however_the_labels_lie(tiny_model):
    rows = [([1, 2, row], [3, row]) for row in range(100)]
    labels = [row < 70 for row in range(100)]
    ours = Ours("kto", methods.models(tiny_model()), rows, labels=labels)
    whole, _ = ours.gradients()
    in_chunks = ours.method.evaluate(ours.data)
    for name in ("rewards/chosen", "rewards/rejected", "rewards/margins"):
        assert in_chunks[name] == pytest.approx(whole[name], abs=1e-5)
