"""KTO's loss, gradients and metrics are TRL's, and its KL term works at any batch size."""

import method_oracle as methods
import pytest
import torch
from method_oracle import Models, Ours, completion_log_probs

pytestmark = methods.QUIET

WEIGHTED = {"beta": 0.3, "desirable_weight": 0.7, "undesirable_weight": 1.9}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    "options", [{}, WEIGHTED, {"loss_type": "apo_zero_unpaired", **WEIGHTED}], ids=str
)
def test_a_step_matches_trl(tiny_model, options, lora):
    metrics = methods.assert_matches_trl(Ours("kto", methods.models(tiny_model(), lora), **options))
    assert (metrics["kl"] > 0.5) == ("loss_type" not in options)


@pytest.mark.parametrize("name", ["qwen2-window", "qwen3", "gpt2"])
def test_other_families_match_trl(tiny_model, name):
    assert methods.assert_matches_trl(Ours("kto", methods.models(tiny_model(name))))["kl"] > 0


def test_a_negative_kl_estimate_counts_as_zero(tiny_model):
    base, _, other = methods.models(tiny_model())
    assert methods.assert_matches_trl(Ours("kto", Models(other, other=base)))["kl"] == 0


@pytest.mark.parametrize(("label", "absent"), [(True, "rejected"), (False, "chosen")])
def test_a_step_with_one_label_logs_nothing_of_the_other(tiny_model, label, absent):
    ours = Ours("kto", methods.models(tiny_model()), labels=[label] * 6)
    metrics = methods.assert_matches_trl(ours)
    assert not [key for key in metrics if absent in key or "margins" in key]


def test_a_limit_cuts_the_mismatched_completions_too(tiny_model):
    rows = methods.examples((5, 3), (5, 30), (15, 3), (40, 2), seed=1)
    ours = Ours("kto", methods.models(tiny_model()), rows, max_length=16)
    assert ours.data.summary["supervised_tokens"] == 3 + 11 + 1
    assert [line.split(": ")[0] for line in ours.data.summary["dropped"]] == [
        "train.jsonl, line 104"
    ]
    ours.labels = ours.labels[:3]
    assert methods.assert_matches_trl(ours, rows=rows[:3])["kl"] > 0


def test_labels_stay_with_their_rows_when_others_are_dropped(tiny_model):
    pair, rows = methods.models(tiny_model()), methods.ROWS["kto"]
    with_empty = Ours("kto", pair, [([1], []), *rows], labels=[False, *methods.LABELS])
    methods.assert_same_step(with_empty.gradients(), Ours("kto", pair).gradients())


@pytest.mark.parametrize(
    ("lora", "other", "options"),
    [
        (False, True, {}),
        (True, False, {}),
        (False, False, {"sync_ref_model": True, "ref_model_sync_steps": 2}),
    ],
    ids=str,
)
def test_a_run_follows_trls(tiny_model, tmp_path, lora, other, options):
    pair = methods.models(tiny_model(), lora, other)
    ours = Ours("kto", pair, per_device_train_batch_size=3, **options)
    run = ours.train(tmp_path, num_train_epochs=2)
    methods.assert_same_run(run, methods.trl_train(methods.trl_trainer(ours, num_train_epochs=2)))


@torch.no_grad()
def formula_kl(pair, rows):
    policy, reference = pair.theirs(), Models(pair.other).theirs()
    ratios = [
        completion_log_probs(policy, *row) - completion_log_probs(reference, *row) for row in rows
    ]
    return sum(ratio.sum().item() for ratio in ratios) / len(rows)


A, B, C = methods.examples((25, 19), (6, 30), (11, 24))
AGAIN = (A[0], C[1][::-1])  # A second completion to the first prompt.


@pytest.mark.parametrize("name", ["llama", "llama-dynamic"])
@pytest.mark.parametrize(
    ("rows", "batch", "accumulation", "donors"),
    [
        ([A, B, C], 3, 1, [[2, 0, 1]]),
        ([A, B, C], 1, 3, [[2, 0, 1]]),
        ([A, B, C], 1, 1, [[2], [0], [1]]),
        ([A, B, C], 2, 1, [[1, 0], [1]]),
        ([A, AGAIN, B, C], 4, 1, [[3, 3, 1, 2]]),
        ([A, AGAIN, B, C], 2, 1, [[3, 3], [3, 2]]),
    ],
    ids=["odd", "accumulated", "one row", "short last step", "one prompt twice", "only that"],
)
def test_no_prompt_meets_a_completion_of_its_own(
    tiny_model, tmp_path, name, rows, batch, accumulation, donors
):
    pair = methods.models(tiny_model(name))
    cut = dict(zip(methods.BATCH, (batch, accumulation), strict=True))
    run = Ours("kto", pair, rows, **cut).train(tmp_path, num_train_epochs=1, learning_rate=1e-12)
    prompts = (prompt for prompt, _ in rows)
    wanted = [formula_kl(pair, [(next(prompts), rows[i][1]) for i in step]) for step in donors]
    assert min(wanted) > 0
    assert [line["kl"] for line in run["log"]] == pytest.approx(wanted, rel=1e-4)


def test_evaluation_gives_the_steps_metrics(tiny_model):
    ours = Ours("kto", methods.models(tiny_model()))
    wanted, _ = ours.gradients()
    for tokens in (0, 1):
        methods.assert_same_metrics(ours.method.evaluate(ours.data, tokens), wanted)


@pytest.mark.parametrize("dropout", ["no", "full", "lora"])
def test_micro_batching_changes_only_rounding(tiny_model, tmp_path, dropout):
    methods.assert_micro_batching_invariant("kto", tiny_model, tmp_path, dropout)
