"""bf16 gradients, fp16, FP8, the other optimizers and offloading, each against torch's own."""

import gc
import json
import math
import re

import method_oracle as methods
import oracle
import pytest
import tiny
import torch

import burnish
from burnish._native import engine
from burnish.errors import InputError, RunError

ROWS = oracle.random_rows([9, 14, 3, 22, 35, 12, 20, 6])
STEPS = {
    "per_device_train_batch_size": 2,
    "max_steps": 8,
    "learning_rate": 2e-3,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "save_strategy": "no",
}


def flat(tensors):
    return torch.cat([tensors[name].flatten().double() for name in sorted(tensors)])


@pytest.fixture
def run(tiny_model, tmp_path):
    def run(name="llama", dtype="float32", lora=None, **options):
        model = oracle.load(tiny_model(name), dtype, lora)
        before = model.state_dict()
        options = STEPS | {"overwrite_output_dir": True} | options
        result = oracle.train(model, oracle.dataset(ROWS), tmp_path, **options)
        moves = {key: value - before[key] for key, value in model.state_dict().items()}
        return {**result, "moves": moves}

    return run


def torch_moves(folder, make_optimizers):
    model = oracle.reference(folder)
    named = dict(model.named_parameters())
    before = {name: value.detach().clone() for name, value in named.items()}
    optimizers = make_optimizers(named)
    for step in range(STEPS["max_steps"]):
        first = 2 * step % len(ROWS)
        for name, gradient in oracle.reference_step(model, ROWS[first : first + 2])[2].items():
            named[name].grad = gradient.contiguous()
        torch.nn.utils.clip_grad_norm_(named.values(), 1.0)
        for optimizer in optimizers:
            optimizer.step()
    return {name: value.detach() - before[name] for name, value in named.items()}


def test_a_bf16_sum_of_256_micro_batches_has_no_bias(tiny_model):
    # Similar rows make the sum grow steadily, where round-to-nearest stalls and stochastic
    # rounding does not.
    rows = [([5, 6, 7, 8, 9, n], [5, 6, 7, 8, 9, n]) for n in range(256)]
    model, data = oracle.load(tiny_model("gpt2", n_layer=1)), oracle.dataset(rows)
    _, exact = oracle.gradients(model, data, micro_batch_tokens=6)
    in_bf16 = {"micro_batch_tokens": 6, "grad_accum_dtype": "bf16"}
    runs = [oracle.gradients(model, data, seed=seed, **in_bf16)[1] for seed in range(4)]
    assert all(value.element_size() == (2 if value.ndim == 2 else 4) for value in runs[0].values())

    nearest = torch.zeros_like(flat(exact)).bfloat16()
    for row in rows:
        nearest = (
            nearest + flat(oracle.gradients(model, oracle.dataset([row]))[1]) / 256
        ).bfloat16()
    wanted = flat(exact)

    def gain(found):
        return float(found.double() @ wanted / (wanted @ wanted))

    mean = sum(map(flat, runs)) / 4
    standard_error = ((mean - wanted) * wanted).norm() / (wanted @ wanted)
    assert abs(gain(mean) - 1) < 4 * standard_error < abs(gain(nearest) - 1)
    # Noise halves in a mean of four, and a bias would not.
    assert oracle.distance(mean, wanted) < 0.6 * oracle.distance(flat(runs[0]), wanted)
    assert oracle.distance(flat(runs[0]), wanted) < oracle.distance(nearest, wanted)


@methods.QUIET
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["dpo", "kto", "grpo", "gkd"])
def test_every_method_gives_its_gradient_in_bf16_and_trains_in_fp16(
    tiny_model, tmp_path, name, lora
):
    pair = methods.models(tiny_model(), lora)
    exact = methods.Ours(name, pair).gradients()[-1]
    in_bf16 = methods.Ours(name, pair).gradients(grad_accum_dtype="bf16")[-1]
    oracle.assert_close(in_bf16, exact, 2**-7)

    short = (
        {"max_completion_length": 3, "top_k": 3} if name == "grpo" else {}
    )  # So that both sample alike.
    full, half = (
        methods.Ours(name, pair, dtype=dtype, **short) for dtype in ("float32", "float16")
    )
    in_fp32 = full.train(tmp_path / "full", max_steps=1)
    result = half.train(tmp_path / "half", max_steps=1, initial_scale_power=30)
    assert result["log"][0]["loss_scale"] < 2**30
    assert half.samples == full.samples or name != "grpo"  # Rewards are asked for once.
    assert result["log"][0]["grad_norm"] == pytest.approx(in_fp32["log"][0]["grad_norm"], rel=0.01)
    assert oracle.distance(flat(result["moves"]), flat(in_fp32["moves"])) < 0.02


def test_a_step_that_overflows_is_repeated_and_the_scale_recovers(run):
    options = {"adam_epsilon": 1e-3, "dtype": "float16", "loss_scale_window": 2}
    in_fp32, half = run(adam_epsilon=1e-3), run(initial_scale_power=40, **options)
    scales = [line["loss_scale"] for line in half["log"]]
    assert max(scales) < 2**24
    assert [line["num_tokens"] for line in half["log"]] == [
        line["num_tokens"] for line in in_fp32["log"]
    ]
    assert oracle.distance(flat(half["moves"]), flat(in_fp32["moves"])) < 0.01
    rising = [line["loss_scale"] for line in run(initial_scale_power=3, **options)["log"]]
    assert rising == [8, 8, 16, 16, 32, 32, 64, 64]
    assert {line["loss_scale"] for line in run(loss_scale=128, **options)["log"]} == {128}


def test_the_scale_saves_small_gradients_and_an_overflow_at_its_minimum_ends_the_run(run):
    wanted = run(max_steps=1)["log"][0]["grad_norm"]
    fixed = {"dtype": "float16", "max_steps": 1, "min_loss_scale": 1e-9}
    assert run(loss_scale=1024, **fixed)["log"][0]["grad_norm"] == pytest.approx(wanted, rel=1e-3)
    assert run(loss_scale=1e-6, **fixed)["log"][0]["grad_norm"] != pytest.approx(wanted, rel=0.05)
    with pytest.raises(RunError, match=r"Step 1 gave a non-finite .* bf16"):
        run(dtype="float16", initial_scale_power=40, min_loss_scale=2**38)


def to_fp8(x, block, dtype=torch.float8_e4m3fn):
    rows, columns = block or x.shape
    out = x.clone()
    for stripe in out.split(rows):
        for part in stripe.split(columns, 1):
            most = max(part.abs().max().item(), 1e-30)
            factor = 2.0 ** math.floor(math.log2(torch.finfo(dtype).max / most))
            part.copy_((part * factor).to(dtype).float() / factor)
    return out


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, blockwise, grad_dtype):
        ctx.save_for_backward(x, weight)
        ctx.strip, ctx.tile = ((1, 128), (128, 128)) if blockwise else (None, None)
        ctx.grad_dtype = grad_dtype
        return to_fp8(x, ctx.strip) @ to_fp8(weight, ctx.tile).T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad_x = to_fp8(grad, ctx.strip, ctx.grad_dtype) @ to_fp8(weight, ctx.tile)
        return (
            grad_x,
            to_fp8(grad.T, ctx.strip, ctx.grad_dtype) @ to_fp8(x.T, ctx.strip).T,
            None,
            None,
        )


@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
@pytest.mark.parametrize("fp8", ["e4m3", "hybrid"])
@pytest.mark.parametrize("kernels", [None, "plain"])
def test_fp8_gradients_are_those_of_torchs_casts(tiny_model, fp8, recipe, kernels):
    # GPT-2 holds q, k and v as one matrix, as Burnish does, so both scale the same blocks.
    folder = tiny_model("gpt2", n_embd=140, n_layer=1)
    rows = [(ids, ids) for ids, _ in oracle.random_rows([20])]
    model = oracle.reference(folder)
    exact = oracle.reference_step(model, rows)[2]
    how = (recipe == "blockwise", torch.float8_e5m2 if fp8 == "hybrid" else torch.float8_e4m3fn)
    for layer in model.modules():
        if type(layer).__name__ == "Conv1D":
            layer.forward = lambda x, own=layer: (
                Fp8Linear.apply(x[0], own.weight.T, *how)[None] + own.bias
            )
    _, loss, expected = oracle.reference_step(model, rows)
    with oracle.kernels(kernels or engine.machine()["kernels"]):
        ours, found = oracle.gradients(
            oracle.load(folder), oracle.dataset(rows), fp8=fp8, fp8_recipe=recipe
        )
    assert ours == pytest.approx(loss, rel=1e-4)
    # fp32's own rounding may tip a few values to the next FP8 one.
    assert (
        oracle.distance(flat(found), flat(expected))
        < oracle.distance(flat(exact), flat(expected)) / 20
    )


@methods.QUIET
def test_under_fp8_the_reference_is_rounded_alike_and_evaluation_is_not(tiny_model, tmp_path):
    pair = methods.models(tiny_model(), other=False)
    ours = methods.Ours("dpo", pair, held_out=methods.prompts(methods.PAIRS))
    log = ours.train(tmp_path, max_steps=1, fp8="e4m3", fp8_recipe="blockwise", eval_on_start=True)[
        "log"
    ]
    assert log[0]["eval_loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert log[1]["loss"] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_eight_bit_adam_follows_torchs_adamw(run, tiny_model, name):
    wanted = torch_moves(
        tiny_model(name),
        lambda named: [torch.optim.AdamW(named.values(), 2e-3, eps=1e-6, weight_decay=0)],
    )
    moves = run(name, optim="adamw_8bit", adam_epsilon=1e-6)["moves"]
    assert 1e-3 < oracle.distance(flat(moves), flat(wanted)) < 0.03


@pytest.mark.parametrize(
    ("arguments", "theirs"),
    [
        ("", {"adjust_lr_fn": "match_rms_adamw"}),
        (
            "momentum=0.8, nesterov=False, ns_steps=3, adjust_lr_fn=original",
            {"momentum": 0.8, "nesterov": False, "ns_steps": 3},
        ),
    ],
)
def test_muon_follows_torchs(run, tiny_model, arguments, theirs):
    def optimizers(named):
        hidden = [p for name, p in named.items() if p.ndim == 2 and "layers" in name]
        embeddings = [p for name, p in named.items() if p.ndim == 2 and "layers" not in name]
        rest = [
            {"params": embeddings},
            {"params": [p for p in named.values() if p.ndim == 1], "weight_decay": 0},
        ]
        return [
            torch.optim.Muon(hidden, 2e-3, weight_decay=0.5, **theirs),
            torch.optim.AdamW(rest, 2e-3, eps=1e-4, weight_decay=0.5),
        ]

    moves = run(optim="muon", optim_args=arguments, weight_decay=0.5, adam_epsilon=1e-4)["moves"]
    # Both iterate in bf16, which alone parts them by a few hundredths.
    oracle.assert_close(moves, torch_moves(tiny_model(), optimizers), 0.05)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_8bit", "muon"])
def test_offloading_changes_no_bit_and_leaves_no_file(run, tmp_path, optim):
    same = {"dtype": "bfloat16", "optim": optim, "name": "gpt2"}
    offloaded = run(offload_optimizer="disk", offload_folder=str(tmp_path / "scratch"), **same)
    oracle.assert_same_bits(offloaded["moves"], run(**same)["moves"])
    assert list((tmp_path / "scratch").iterdir()) == []
    with pytest.raises(InputError, match="cannot hold a scratch file"):
        run(offload_optimizer="disk", offload_folder=str(tmp_path / "config.json/x"), **same)


@pytest.mark.parametrize("options", [{"optim": "muon"}, {"memory_mode": "lean"}], ids=str)
def test_no_optimizer_updates_after_a_non_finite_gradient(tmp_path, options):
    broken = tiny.build("gpt2", tie_word_embeddings=False)
    # Finite, so that it can be saved. Its sum in the first norm is not.
    broken.transformer.wte.weight.data[260] = 3e38
    broken.save_pretrained(tmp_path / "model")
    data = oracle.dataset([*ROWS[:4], ([260, 1, 2], [260, 1, 2])])
    for name, steps in (("good", 2), ("bad", 4)):
        given = STEPS | options | {"max_steps": steps, "save_strategy": "steps"}
        try:
            oracle.train(
                oracle.load(tmp_path / "model", "bfloat16"), data, tmp_path / name, **given
            )
        except RunError as error:
            assert str(error).startswith("Step 3")
    for file in ("checkpoint-2/model.safetensors", "checkpoint-2/optimizer.safetensors"):
        assert (tmp_path / "bad" / file).read_bytes() == (tmp_path / "good" / file).read_bytes()
    assert not (tmp_path / "bad/model.safetensors").exists()


def test_a_run_that_cannot_fit_is_told_what_would(tiny_model, tmp_path):
    gc.collect()  # Plans count resident memory, so earlier tests' garbage must not go between two.
    config = json.loads((tiny_model() / "config.json").read_text()) | {"vocab_size": 400_000}
    model = engine.Model.random(json.dumps(config), 0, "bfloat16", exact=True)

    def plan(**options):
        options |= {"output_dir": str(tmp_path)}
        return engine.Trainer(model, oracle.dataset(ROWS), None, json.dumps(options)).plan

    plan()  # The kernels' checks come first, and add to what the process holds.
    full, lean = plan(), plan(memory_mode="lean")
    assert (full["recomputed_mlps"], lean["recomputed_layers"]) == (0, 2)
    assert full["peak_memory_bytes"] - lean["peak_memory_bytes"] > 7.5 * 48e6
    with pytest.raises(InputError, match=r"needs about .* lean; .* disk") as rejection:
        plan(max_memory=str(lean["peak_memory_bytes"] - 20_000_000))
    offered = float(re.search(r"([\d.]+) GB also with offload", str(rejection.value))[1])
    found = plan(memory_mode="lean", offload_optimizer="disk")["peak_memory_bytes"]
    assert found / 1e9 == pytest.approx(offered, abs=0.02)
    assert list(tmp_path.iterdir()) == []


def test_lean_lowers_only_the_precisions_that_the_user_left_unset(tiny_model, tmp_path):
    def settings(**options):
        args = burnish.SFTConfig(tmp_path, overwrite_output_dir=True, max_steps=1, **options)
        burnish.SFTTrainer(tiny_model(), args, train_dataset=[{"text": "one two"}]).train()
        used = json.loads((tmp_path / "checkpoint-1/burnish_state.json").read_text())["flexible"]
        return used["the compute type"], used["grad_accum_dtype"], used["the moments' type"]

    assert settings() == ("bfloat16", "float32", "fp32")
    assert settings(memory_mode="lean") == ("bfloat16", "bfloat16", "8-bit")
    assert settings(memory_mode="lean", grad_accum_dtype="fp32") == ("bfloat16", "float32", "8-bit")
    assert settings(fp16=True, optim="adamw_bnb_8bit") == ("float16", "float32", "8-bit")
    with pytest.raises(InputError, match="bf16 and fp16"):
        settings(fp16=True, bf16=True)
    with pytest.raises(InputError, match="fp8 needs"):
        settings(fp16=True, fp8="e4m3")
