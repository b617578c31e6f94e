"""A step depends only on its examples: micro-batching, packing and recomputing are rounding."""

import itertools
import math
import random

import oracle
import pytest
import tiny
import torch
from oracle import IGNORE

from burnish._native import engine
from burnish.errors import InputError

ROWS = oracle.random_rows()
ROUNDING = 1e-5
GPT2_DROPOUT = {"embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.1}
# Each is a model, changes to its config, and LoRA's settings.
STEADY = {
    **{name: (name, {}, None) for name in (*tiny.FAMILIES, "qwen2-window", "llama-dynamic")},
    "lora": ("llama", {}, {"target_modules": "all-linear"}),
}
RANDOM = {
    "gpt2-dropout": ("gpt2", GPT2_DROPOUT, None),
    "attention-dropout": ("llama", {"attention_dropout": 0.2}, None),
    "lora-dropout": ("llama", {}, {"target_modules": "all-linear", "lora_dropout": 0.2}),
}
SETUPS = STEADY | RANDOM


@pytest.fixture
def load(tiny_model, tmp_path_factory):
    def load(setup, dtype="float32"):
        name, changes, lora = SETUPS[setup]
        model = oracle.load(tiny_model(name, **changes), dtype, lora)
        if lora:  # A has no gradient until B has left zero.
            folder = tmp_path_factory.mktemp("adapter")
            oracle.train(model, oracle.dataset(ROWS), folder, max_steps=1, learning_rate=0.05)
        return model

    return load


def assert_same_step(ours, theirs, tolerance=ROUNDING):
    assert ours[0] == pytest.approx(theirs[0], rel=tolerance)
    oracle.assert_close(ours[1], theirs[1], tolerance)


@pytest.mark.parametrize("setup", SETUPS)
def test_every_combination_of_speed_options_gives_one_step(load, setup):
    model = load(setup)
    whole = oracle.gradients(model, oracle.dataset(ROWS), micro_batch_tokens=4096)
    # Packing renumbers the rows, and dropout is keyed on their numbers.
    packings = (False, True) if setup in STEADY else (False,)
    for kernels, packing, recompute, budget in itertools.product(
        (engine.machine()["kernels"], "plain"), packings, (False, True), (1, 100, 4096)
    ):
        data = oracle.dataset(ROWS, packing=packing, max_length=160)
        assert data.summary["rows"] == (2 if packing else len(ROWS))
        assert data.summary["supervised_tokens"] == oracle.targets(ROWS)
        with oracle.kernels(kernels):
            options = {"micro_batch_tokens": budget, "gradient_checkpointing": recompute}
            assert_same_step(oracle.gradients(model, data, **options), whole)


@pytest.mark.parametrize("setup", ["llama", *RANDOM])
def test_recomputing_in_bf16_changes_nothing(load, setup):
    model, data = load(setup, "bfloat16"), oracle.dataset(ROWS)
    kept, recomputed = (
        oracle.gradients(model, data, gradient_checkpointing=g) for g in (False, True)
    )
    assert_same_step(recomputed, kept)


@pytest.mark.parametrize("seed", range(6))
def test_random_cuts_and_orders_give_one_step(load, seed):
    rng = random.Random(seed)
    model = load(rng.choice(list(STEADY)))
    rows = oracle.random_rows([rng.randint(2, 140) for _ in range(rng.randint(2, 9))], seed)
    whole = oracle.gradients(model, oracle.dataset(rows), micro_batch_tokens=4096)
    rng.shuffle(rows)
    data = oracle.dataset(rows, packing=rng.random() < 0.5, max_length=rng.randint(140, 256))
    assert_same_step(oracle.gradients(model, data, micro_batch_tokens=rng.randint(1, 300)), whole)


@pytest.mark.parametrize("setup", ["llama", *RANDOM])
def test_batch_size_and_accumulation_trade_freely(load, tmp_path, setup):
    runs = []
    for batch, accumulation in ((4, 1), (2, 2), (1, 4)):
        model = load(setup)
        run = oracle.train(
            model,
            oracle.dataset(ROWS),
            tmp_path / str(batch),
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=accumulation,
            learning_rate=1e-2,
        )
        runs.append([line[key] for line in run["log"] for key in ("loss", "grad_norm")])
    assert len(runs[0]) == 12
    assert runs[1:] == [pytest.approx(runs[0], rel=ROUNDING)] * 2


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("setup", RANDOM)
def test_the_seed_fixes_every_bit(load, tmp_path, setup, dtype):
    def weights(folder, seed):
        model = load(setup, dtype)
        options = {"seed": seed, "data_seed": 0, "per_device_train_batch_size": 4, "max_steps": 3}
        oracle.train(model, oracle.dataset(ROWS), tmp_path / folder, **options)
        return model.state_dict()

    first, again, other = weights("first", 1), weights("again", 1), weights("other", 2)
    oracle.assert_same_bits(again, first)
    assert any(not torch.equal(other[name], first[name]) for name in first)


@pytest.mark.parametrize("field", GPT2_DROPOUT)
def test_dropout_has_transformers_strength(tiny_model, field):
    """The masks differ, so the two are compared by how far dropout moves the gradient."""
    folder, num_samples = tiny_model("gpt2", **{field: 0.3}), 8
    theirs, ours, data = oracle.reference(folder), oracle.load(folder), oracle.dataset(ROWS)
    _, loss, exact = oracle.reference_step(theirs, ROWS)
    assert engine.evaluate(ours, data)["loss"] == pytest.approx(loss, rel=ROUNDING)

    def moved(gradients):
        return oracle.distance(
            *(torch.cat([g[k].flatten() for k in exact]) for g in (gradients, exact))
        )

    torch.manual_seed(0)
    wanted = torch.tensor(
        [moved(oracle.reference_step(theirs.train(), ROWS)[2]) for _ in range(num_samples)]
    )
    found = torch.tensor(
        [moved(oracle.gradients(ours, data, seed=i)[1]) for i in range(num_samples)]
    )
    standard_error = ((wanted.var() + found.var()) / num_samples).sqrt()
    assert (found.mean() - wanted.mean()).abs() < 4 * standard_error < 0.2 * wanted.mean()


def test_packed_rows_do_not_see_each_other(load):
    model = load("llama")
    # Unmasked first tokens would become targets if a label could cross a boundary.
    first, other, second = ((ids, ids) for ids, _ in oracle.random_rows([40, 40, 23]))

    def summed_loss(*rows):
        data = oracle.dataset(rows, packing=True, max_length=64)
        metrics = engine.evaluate(model, data)
        assert (data.summary["rows"], metrics["supervised_tokens"]) == (1, oracle.targets(rows))
        return metrics["loss"] * metrics["supervised_tokens"]

    for neighbor in (first, other):
        added = summed_loss(neighbor, second) - summed_loss(neighbor)
        assert added == pytest.approx(summed_loss(second), rel=ROUNDING)
    logits = [model.logits([neighbor[0], second[0]])[40:] for neighbor in (first, other)]
    assert torch.equal(*logits)
    assert oracle.distance(logits[0], model.logits([second[0]])) < ROUNDING


def test_the_loss_is_a_mean_over_tokens_and_not_over_rows(tmp_path):
    """One token at loss 4 and nine at loss 1 make 1.3. A mean of means would make 2.5."""
    source = tiny.build("gpt2", tie_word_embeddings=False)
    probs = torch.full([tiny.VOCAB_SIZE], (1 - math.exp(-4) - math.exp(-1)) / (tiny.VOCAB_SIZE - 2))
    probs[4], probs[1] = math.exp(-4), math.exp(-1)
    source.transformer.ln_f.weight.data.zero_()
    source.transformer.ln_f.bias.data = torch.eye(source.config.n_embd)[0].clone()
    source.lm_head.weight.data[:, 0] = probs.log()
    source.save_pretrained(tmp_path / "model")
    rows = [([0, 4], [IGNORE, 4]), ([0] + [1] * 9, [IGNORE] + [1] * 9)]
    for batch, budget in itertools.product((1, 2), (1, 64)):
        model, data = oracle.load(tmp_path / "model"), oracle.dataset(rows)
        assert engine.evaluate(model, data, budget)["loss"] == pytest.approx(1.3, rel=ROUNDING)
        run = oracle.train(
            model,
            data,
            tmp_path / f"{batch}-{budget}",
            max_steps=1,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=2 // batch,
            micro_batch_tokens=budget,
        )
        assert run["log"][0]["loss"] == pytest.approx(1.3, rel=ROUNDING)


def test_end_tokens_are_trained_when_they_are_also_the_padding(tiny_model):
    folder = tiny_model("llama", pad_token_id=tiny.EOS)
    replies = ([7, tiny.EOS], [7, 8, 9, tiny.EOS])
    rows = [([1, 2, *reply], [IGNORE, IGNORE, *reply]) for reply in replies]
    model, data = oracle.load(folder), oracle.dataset(rows)
    assert engine.evaluate(model, data)["supervised_tokens"] == 6
    wanted = oracle.reference_step(oracle.reference(folder), rows)[1:]
    assert_same_step(oracle.gradients(model, data), wanted, 1e-4)


@pytest.mark.parametrize("packing", [False, True])
def test_a_row_cut_down_to_its_prompt_is_dropped_and_named(load, packing):
    cut = (list(range(42)), [IGNORE] * 40 + [40, 41])
    (good,) = oracle.random_rows([12])
    data = oracle.dataset([good, cut], max_length=16, packing=packing)
    summary = data.summary
    assert (summary["examples"], summary["rows"], summary["dropped_rows"]) == (2, 1, 1)
    assert "102" in str(summary["dropped"])
    model = load("llama")
    assert_same_step(oracle.gradients(model, data), oracle.gradients(model, oracle.dataset([good])))
    with pytest.raises(InputError, match="max_length"):
        oracle.dataset([cut], max_length=16, packing=packing)


@pytest.mark.parametrize("row", [([5], [5]), ([5, 6], [5, IGNORE]), ([], [])], ids=str)
def test_a_first_token_is_never_a_target(row):
    assert oracle.dataset([ROWS[0], row]).summary["dropped_rows"] == 1
