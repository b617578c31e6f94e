"""One checkpoint format for every layout, and errors that stop all ranks together."""

import layouts
import numpy as np
import pytest
import tiny
import transformers
from cluster import Failed
from layouts import assert_same, layout, slow
from safetensors.numpy import load_file, save_file

from burnish import TrainerCallback
from burnish.config.launcher_env import rank_info

RUN = {"max_steps": 4, "save_steps": 2}
CIRCLE = ["", "d2", "d2 z3", "t2", "d3 z1", "p2 v2", "d2 z2", "c2", "d2 z3 t2", "p2", "d4 z3 s2"]
STEPS = list(zip(CIRCLE, [*CIRCLE[1:], ""], strict=True))


@pytest.fixture
def run(ranks, folder_of):
    def under(words, method, model, out, **options):
        size, given = layout(words)
        on = ranks(size) if size > 1 else lambda work, *a, **k: [work(*a, **k)]
        return on(layouts.train, method, folder_of(model), out, **given | options)[0]

    return under


def stored(folder, stem):
    return {
        k: v for path in folder.glob(f"{stem}*.safetensors") for k, v in load_file(path).items()
    }


@pytest.mark.parametrize(
    ("first", "second", "method", "model", "options"),
    [
        *((*step, "SFT", ["qwen3", "gpt2"][i % 2], {}) for i, step in enumerate(STEPS)),
        ("d2 z3 t2", "p2", "SFT", "gpt2", {"lora": {}}),
        ("d2 z3", "t2", "DPO", "qwen3", {}),
        ("d4 e2 z3", "t2 p2", "SFT", "gpt_oss", {}),
        ("p2", "d2 e2 z1", "DPO", "latent", {"router_bias_update_rate": 0.02}),
        ("d2 e2", "", "SFT", "minimax", {}),
        ("d2 e2 z3", "t2", "SFT", "compressed", layouts.STABLE_ADAM),
        ("", "d2 z2 p2", "DPO", "gpt2", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        ("d2 z3", "d3 z1", "GRPO", "qwen3", {"num_iterations": 3}),
        *slow(*((*step, "SFT", ["gpt2", "qwen3"][i % 2], {}) for i, step in enumerate(STEPS))),
        *slow(("d4 z3 s2 t2 p2", "d3 z2", "SFT", "qwen3", {})),
        *slow(("c3", "d4 z3 s2 t2 p2", "DPO", "gpt2", {})),
    ],
)
def test_a_run_resumes_under_another_layout(
    run, alone, folder_of, tmp_path, first, second, method, model, options
):
    run(first, method, model, tmp_path / "a", **RUN | options)
    checkpoint = tmp_path / "a" / "checkpoint-2"
    resumed = run(
        second, method, model, tmp_path / "b", resume_from_checkpoint=checkpoint, **RUN | options
    )
    wanted = alone(method, folder_of(model), **RUN | options)
    assert_same(resumed, wanted | {"log": wanted["log"][2:]})


def test_all_ranks_write_whole_tensors_that_transformers_loads(run, tmp_path):
    ours = run("d2 z3 t2", "SFT", "gpt2", tmp_path / "a", **RUN, async_save=False)
    run("", "SFT", "gpt2", tmp_path / "b", **RUN)
    assert len(list((tmp_path / "a" / "checkpoint-2").glob("optimizer-*.safetensors"))) == 4
    moments, wanted = (stored(tmp_path / name / "checkpoint-2", "optimizer") for name in "ab")
    assert moments.keys() == wanted.keys()
    for name, moment in wanted.items():
        assert np.linalg.norm(moments[name] - moment) <= 1e-3 * np.linalg.norm(moment), name
    assert (tmp_path / "a" / "model.safetensors").exists()
    for folder in (tmp_path / "a", tmp_path / "a" / "checkpoint-4"):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(found.values())
        for name, weight in model.named_parameters():
            assert np.array_equal(weight.detach(), ours["weights"][name])


def test_an_adapter_that_was_sharded_is_whole_for_peft(run, folder_of, tmp_path):
    import peft

    ours = run("d2 z3 t2", "SFT", "qwen3", tmp_path, lora={})
    base = transformers.AutoModelForCausalLM.from_pretrained(folder_of("qwen3"))
    loaded = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(base, tmp_path))
    assert len(loaded) == 4 * 7 * 2
    for name, weight in loaded.items():
        assert weight.any() and np.array_equal(weight, ours["weights"][name])


def test_the_same_layout_resumes_bit_for_bit(run, tmp_path):
    options = RUN | {"bf16": True}
    whole = run("d2 z2 p2", "SFT", "gpt2", tmp_path, **options)
    again = run(
        "d2 z2 p2",
        "SFT",
        "gpt2",
        tmp_path,
        resume_from_checkpoint=tmp_path / "checkpoint-2",
        **options,
    )
    assert all(np.array_equal(again["weights"][k], v) for k, v in whole["weights"].items())
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 4


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_quantized_checkpoint_gives_each_layout_the_same_state(run, tmp_path, kind):
    options = RUN | {"checkpoint_quantization": kind}
    run("d2 z3 t2", "SFT", "qwen3", tmp_path / "a", **options)
    options["resume_from_checkpoint"] = tmp_path / "a" / "checkpoint-2"
    one, many = (run(w, "SFT", "qwen3", tmp_path / f"on {w}", **options) for w in ("", "d2 z1 t2"))
    assert_same(many, one)


@pytest.mark.parametrize("method", ["SFT", "GRPO"])
def test_fewer_ranks_keep_the_global_batch_size(run, alone, folder_of, tmp_path, method):
    run("d4 z1", method, "qwen3", tmp_path, **RUN)
    options = {
        "per_device_train_batch_size": 3,
        "resume_from_checkpoint": tmp_path / "checkpoint-2",
    }
    wanted = alone(method, folder_of("qwen3"), **RUN)
    assert_same(
        run("d3 z3", method, "qwen3", tmp_path, **RUN | options),
        wanted | {"log": wanted["log"][2:]},
    )


def test_the_best_model_comes_back_on_every_rank(run, alone, folder_of, tmp_path):
    options = RUN | {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "save_total_limit": 1}
    assert_same(
        run("d2 z1 p2", "SFT", "qwen3", tmp_path, **options),
        alone("SFT", folder_of("qwen3"), **options),
    )
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == [
        "checkpoint-1",
        "checkpoint-4",
    ]


@pytest.mark.parametrize(("words", "fp16"), [("d2 z3", False), ("p2", False), ("d2 z1", True)])
def test_a_non_finite_row_on_one_rank_stops_all_before_the_optimizer_step(
    ranks, tmp_path, words, fp16
):
    folder = tiny.save("gpt2", tmp_path / "model", tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    # Finite, so that it can be saved. Its sum in the first norm is not.
    weights["transformer.wte.weight"][tiny.tokenizer().encode("Z")[0]] = 3e38
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    rows = layouts.rows_for("SFT", 36)
    rows[29]["prompt"] = "Z"
    size, options = layout(words)
    with pytest.raises(
        Failed, match=r"Step 3 gave a non-finite.*Its rows: train_dataset, row 29\b"
    ):
        ranks(size)(
            layouts.train,
            "SFT",
            str(folder),
            tmp_path / "out",
            rows=rows,
            fp16=fp16,
            train_sampling_strategy="sequential",
            **options,
        )
    saved = stored(tmp_path / "out" / "checkpoint-2", "model")
    assert np.isfinite(saved["lm_head.weight"]).all()


class StopsOnOneRank(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = control.should_save = state.global_step == 2


class SavesEachStep(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        model.save_pretrained(f"{args.output_dir}/own-{state.global_step}")


def train_unevenly(kind, folder, out, **options):
    second = rank_info().rank == 1
    if kind == "callback":
        options["trainer"] = {"callbacks": [StopsOnOneRank()] * second}
    elif kind == "data":
        options["rows"] = layouts.rows_for("SFT", 30 + second)
    elif kind == "folder":
        out = out / str(second)
    elif kind == "weights":
        trainer = layouts.make("SFT", folder, out, **options)
        return trainer.model.state_dict() if second else trainer.train()
    elif kind == "saves":
        options |= {"save_steps": 1, "max_steps": 8, "trainer": {"callbacks": [SavesEachStep()]}}
    elif kind == "calls":
        trainer = layouts.make("SFT", folder, out, **options)
        return trainer.save_model() if second else trainer.train()
    return layouts.train("SFT", folder, out, **options)


@pytest.fixture
def unevenly(ranks, folder_of, tmp_path):
    return lambda kind: ranks(2)(train_unevenly, kind, folder_of("qwen3"), tmp_path)


def test_a_callback_may_save_the_model_while_a_checkpoint_is_written(unevenly, tmp_path):
    unevenly("saves")
    for step in range(1, 9):
        own, kept = (stored(tmp_path / f"{n}-{step}", "model") for n in ("own", "checkpoint"))
        assert own and all(np.array_equal(kept[name], weight) for name, weight in own.items())


def test_one_ranks_callback_controls_all(unevenly, tmp_path):
    assert [len(result["log"]) for result in unevenly("callback")] == [2, 2]
    assert (tmp_path / "checkpoint-2").exists()


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("data", "ranks differ in the data's fingerprint.*all of the data"),
        ("calls", "out of step.*rank 0 is checking output_dir, but rank 1 is saving the model"),
        ("weights", "out of step.*rank 1 is reading the model's weights"),
        *slow(("folder", "Rank 1 does not see the folder")),
    ],
)
def test_ranks_that_differ_are_named(unevenly, kind, message):
    with pytest.raises(Failed, match=message):
        unevenly(kind)
