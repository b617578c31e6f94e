"""GKD's loss and gradients are TRL's on the same completions, whichever model sampled them."""

import method_oracle as methods
import oracle
import pytest
import tiny
import torch
from method_oracle import Models, Ours

pytestmark = methods.QUIET

ROWS = methods.ROWS["gkd"]
SOURCES = {"data": {"lmbda": 0}, "student": {"lmbda": 1}, "teacher": {"lmbda": 0, "seq_kd": True}}


def sampled(ours, call=0):
    examples, completions, *_ = ours.samples[call]
    return [
        (ours.rows[i][0], completion) for i, completion in zip(examples, completions, strict=True)
    ]


def assert_matches_trl(ours):
    result = ours.gradients()
    rows = sampled(ours) if ours.samples else ours.rows
    methods.assert_same_step(result, methods.trl_gradients(methods.trl_trainer(ours, rows)))
    return rows


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("source", "options"),
    [
        *(("data", {"beta": beta}) for beta in (0.0, 0.1, 0.75, 1.0)),
        ("student", {"temperature": 0.6}),
        ("teacher", {}),
    ],
    ids=str,
)
def test_a_step_matches_trl(tiny_model, source, options, lora):
    # The teacher is of another family, hidden size and depth.
    pair = methods.models(tiny_model("qwen2-window"), lora)._replace(other=tiny_model("gpt2"))
    rows = assert_matches_trl(Ours("gkd", pair, **SOURCES[source], **options))
    assert (rows == ROWS) == (source == "data")


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_with_mixed_sources_follows_trls(tiny_model, tmp_path, lora):
    pair = methods.models(tiny_model(), lora)._replace(other=tiny_model("qwen3"))
    ours = Ours("gkd", pair, per_device_train_batch_size=3, seed=1)
    run = ours.train(tmp_path, max_steps=6)
    sampled_rows = {step: sampled(ours, i) for i, (_, _, step, _) in enumerate(ours.samples)}
    assert 0 < len(sampled_rows) < 6
    rows = [row for step in range(6) for row in sampled_rows.get(step, ROWS[step % 2 * 3 :][:3])]
    methods.assert_same_run(run, methods.trl_train(methods.trl_trainer(ours, rows, max_steps=6)))


@pytest.mark.parametrize("source", ["student", "teacher"])
def test_the_right_model_samples(tiny_model, source):
    pair = Models(tiny_model(), other=tiny_model("gpt2"))
    ours = Ours("gkd", pair, top_k=1, **SOURCES[source] | {"seq_kd": True})
    ours.gradients()
    sampler = oracle.reference(pair.base if source == "student" else pair.other)
    options = {"max_new_tokens": 12, "eos_token_id": methods.STOPS, "pad_token_id": tiny.PAD}
    for prompt, completion in sampled(ours):
        assert (
            sampler.generate(torch.tensor([prompt]), **options)[0].tolist() == prompt + completion
        )


def test_lmbda_is_the_fraction_of_on_policy_steps(tiny_model, tmp_path):
    ours = Ours("gkd", methods.models(tiny_model()), [([1], [2])], lmbda=0.2, max_new_tokens=1)
    ours.train(tmp_path, max_steps=100, logging_steps=100)
    assert 8 <= len(ours.samples) <= 32  # Three standard deviations.


def formula_step(ours, rows):
    """TRL's divergence over the tokenizer's vocabulary, from models that its trainer rejects."""
    from trl.experimental.gkd import GKDTrainer

    batch = methods.padded(rows)
    assert batch["input_ids"].max() < tiny.VOCAB_SIZE
    both = ours.models.theirs(), oracle.reference(ours.models.other)
    logits = [model(batch["input_ids"][:, :-1]).logits[..., : tiny.VOCAB_SIZE] for model in both]
    loss = GKDTrainer.generalized_jsd_loss(*logits, batch["labels"][:, 1:])
    return methods.with_gradients(both[0], loss)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("wider", ["student", "teacher"])
def test_padding_rows_of_either_vocabulary_are_left_out(tiny_model, wider, source):
    folders = [tiny_model(vocab_size=400), tiny_model("qwen2")]
    student, teacher = folders if wider == "student" else folders[::-1]
    ours = Ours("gkd", Models(student, other=teacher), **SOURCES[source])
    result = ours.gradients()
    methods.assert_same_step(result, formula_step(ours, sampled(ours) if ours.samples else ROWS))


@pytest.mark.parametrize(("beta", "wanted"), [(0, 0.3681), (0.25, 0.0719), (1, 0.5108)])
def test_the_divergence_of_two_coins(tmp_path, beta, wanted):
    for name, probs in (("student", [0.5, 0.5]), ("teacher", [0.9, 0.1])):
        model = tiny.build("gpt2", vocab_size=2, eos_token_id=None).requires_grad_(False)
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.zero_()[0] = 1
        model.lm_head.weight[:, 0] = torch.tensor(probs).log()
        model.save_pretrained(tmp_path / name)
    pair = Models(tmp_path / "student", other=tmp_path / "teacher")
    ours = Ours("gkd", pair, [([0], [1, 0, 1])], lmbda=0, beta=beta, stop_token_ids=[])
    assert ours.gradients()[0]["loss"] == pytest.approx(wanted, abs=5e-5)


@pytest.mark.parametrize("source", SOURCES)
def test_an_end_token_that_is_also_the_padding_is_trained(tmp_path, source):
    pair, eos = methods.models(methods.counting_model(tmp_path / "model")), tiny.EOS
    rows = [([5, eos - 2], [eos - 1, eos]), ([eos - 4], [eos - 3, eos - 2, eos - 1, eos])]
    ours = Ours("gkd", pair, rows, top_k=1, stop_token_ids=[eos], **SOURCES[source])
    assert ours.data.summary["supervised_tokens"] == 6
    assert assert_matches_trl(ours) == rows
    assert bool(ours.samples) == (source != "data")


def test_a_limit_cuts_long_completions_and_leaves_short_ones(tiny_model):
    rows = methods.examples((5, 3), (5, 30), (40, 2))
    ours = Ours("gkd", methods.models(tiny_model()), rows, max_length=16, lmbda=0)
    assert (ours.data.summary["dropped_rows"], ours.data.summary["truncated_rows"]) == (1, 1)
    methods.assert_matches_trl(
        ours, rows=[(prompt, completion[:11]) for prompt, completion in rows[:2]]
    )


def test_samples_fit_a_teacher_with_learned_positions(tiny_model):
    pair = Models(tiny_model(), other=tiny_model("gpt2"))
    rows = methods.examples((tiny.POSITIONS - 3, 2), (4, 2))
    ours = Ours("gkd", pair, rows, max_length=tiny.POSITIONS, lmbda=1, stop_token_ids=[])
    result, ((prompt, completion), short) = ours.gradients(), sampled(ours)
    # The last position predicts a fourth token, which is never read.
    methods.assert_same_step(result, formula_step(ours, [(prompt, completion[:4]), short]))


def test_evaluation_is_on_the_datas_completions(tiny_model):
    pair = methods.models(tiny_model())
    wanted = Ours("gkd", pair, lmbda=0).gradients()[0]["loss"]
    ours = Ours("gkd", pair, lmbda=1)
    assert ours.method.evaluate(ours.data, 30)["loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("dropout", ["no", "full", "lora"])
def test_micro_batching_changes_only_rounding(tiny_model, tmp_path, dropout):
    methods.assert_micro_batching_invariant("gkd", tiny_model, tmp_path, dropout, seq_kd=True)
