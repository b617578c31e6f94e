"""DPO matches TRL in loss, gradients and metrics, or a formula where TRL lacks the loss type."""

import json
import random

import adapters
import method_oracle as methods
import oracle
import pytest
import tiny
import torch
from method_oracle import PAIRS, Ours, completion_log_probs
from torch.nn.functional import logsigmoid

from burnish._native import engine
from burnish.errors import InputError

pytestmark = methods.QUIET

ON_SCORES = ["sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "udpo"]
ON_RATIOS = ["nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"]
SORTED = ["aot", "aot_unpaired"]
TYPES = [*ON_SCORES, *ON_RATIOS, *SORTED, "sft"]
SOFT = {"beta": 0.4, "label_smoothing": 0.2}  # At this beta, some pairs are past the hinge.
CASES = [
    {},
    *({"loss_type": [name], **SOFT} for name in TYPES),
    {"loss_type": ["robust", "udpo", *SORTED]},
    {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.5]},
    {"loss_type": ["discopop"], "discopop_tau": 0.7},
    *(
        {"loss_type": [*ON_SCORES, "sft"], "label_smoothing": 0.2, "f_divergence_type": name}
        for name in ("forward_kl", "js_divergence", "alpha_divergence")
    ),
    *({"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": c} for c in (1.0, 1.3)),
    {"ld_alpha": 0.0},
    {"loss_type": TYPES, "ld_alpha": 0.3, **SOFT},
]


@pytest.mark.parametrize("options", CASES, ids=str)
def test_a_step_matches_trl(tiny_model, options):
    methods.assert_matches_trl(Ours("dpo", methods.models(tiny_model()), **options))


def test_weighting_by_the_policy_matches_trl(tiny_model):
    # The weights are small, so the loss is scaled up to where its absolute error counts.
    options = {"loss_type": ["sigmoid", "apo_zero", "sft"], "loss_weights": [90, 50, 10]}
    ours = Ours("dpo", methods.models(tiny_model()), use_weighting=True, ld_alpha=0.5, **options)
    assert methods.assert_matches_trl(ours)["loss"] > 1


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["qwen2-window", "qwen3", "gpt2"])
def test_other_families_and_adapters_match_trl(tiny_model, name, lora):
    ours = Ours("dpo", methods.models(tiny_model(name), lora), loss_type=TYPES, **SOFT)
    methods.assert_matches_trl(ours)


@pytest.mark.parametrize(
    ("lora", "other", "options"),
    [
        (False, False, {}),
        (True, False, {"loss_type": ["aot", "sft"]}),
        (False, False, {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        (False, True, {}),
    ],
    ids=str,
)
def test_a_run_follows_trls(tiny_model, tmp_path, lora, other, options):
    options = {"per_device_train_batch_size": 4, "ref_model_mixup_alpha": 0.3, **options}
    ours = Ours("dpo", methods.models(tiny_model(), lora, other), **options)
    run = ours.train(tmp_path, num_train_epochs=2)
    theirs = methods.trl_train(methods.trl_trainer(ours, num_train_epochs=2))
    if not other:  # Its first rewards are equal but for rounding, which decides who wins.
        del theirs["log"][0]["rewards/accuracies"]
    methods.assert_same_run(run, theirs)


def test_evaluation_gives_the_steps_metrics_without_dropout(tiny_model):
    pair = methods.models(tiny_model("gpt2", **methods.DROPOUT))
    wanted = methods.assert_matches_trl(Ours("dpo", pair))
    ours = Ours("dpo", pair, disable_dropout=False)
    for tokens in (0, 1):
        methods.assert_same_metrics(ours.method.evaluate(ours.data, tokens), wanted)


def formula_loss(name, chosen, rejected, ratios, beta=0.1, **options):
    """Of one pair, from its completions' per-token log-probs and their summed log-ratios."""
    a, b = chosen.mean(), rejected.mean()
    if name == "simpo":
        z, flip = (
            beta * (a - b) - options.get("simpo_gamma", 0.5),
            options.get("label_smoothing", 0),
        )
        return -(1 - flip) * logsigmoid(z) - flip * logsigmoid(-z)
    if name == "orpo":
        return -beta * logsigmoid(a.exp().logit() - b.exp().logit())
    floor = options.get("dpop_lambda", 50) * (-ratios[0]).relu() if name == "dpop" else 0
    return -logsigmoid(beta * (ratios[0] - ratios[1] - floor))


def formula_step(pair, rows, loss_type=("sigmoid",), **options):
    """The loss and gradients, with a separate transformers forward pass per completion."""
    policy, reference = pair.theirs(), methods.Models(pair.other or pair.base).theirs()
    loss, chosen, rewards = 0, [], []
    for prompt, *completions in rows:
        ours = [completion_log_probs(policy, prompt, completion) for completion in completions]
        with torch.no_grad():
            theirs = [
                completion_log_probs(reference, prompt, completion) for completion in completions
            ]
        ratios = [(a - b).sum() for a, b in zip(ours, theirs, strict=True)]
        loss += sum(formula_loss(name, *ours, ratios, **options) for name in loss_type) / len(rows)
        chosen.append(ours[0])
        rewards.append(ratios if pair.other else [completion.mean() for completion in ours])
    if "orpo" in loss_type:
        loss -= torch.cat(chosen).mean()
    rewards = options.get("beta", 0.1) * torch.tensor([[x.item() for x in r] for r in rewards])
    sides = dict(zip(("rewards/chosen", "rewards/rejected"), rewards.mean(0).tolist(), strict=True))
    return methods.with_gradients(policy, loss, **sides)


@pytest.mark.parametrize(
    "options",
    [
        {"loss_type": ["simpo"]},
        {"loss_type": ["simpo"], "beta": 2.0, "simpo_gamma": 0.2, "label_smoothing": 0.1},
        {"loss_type": ["orpo"], "beta": 3.0},
        {"loss_type": ["dpop"]},
        {"loss_type": ["dpop", "simpo", "orpo"], "dpop_lambda": 2.0, "beta": 0.5},
    ],
    ids=str,
)
def test_types_that_trl_lacks_match_their_formulas(tiny_model, options):
    lora = len(options["loss_type"]) > 1
    pair = methods.models(tiny_model(), lora, other="dpop" in options["loss_type"])
    # Of many one-token completions, some are less likely than under the reference, as dpop needs.
    rows = PAIRS[:2] + methods.examples(*[(2, 1, 2)] * 5, seed=1)
    wanted = formula_step(pair, rows, **options)
    methods.assert_same_step(Ours("dpo", pair, rows, **options).gradients(), wanted)
    if options == {"loss_type": ["dpop"]}:
        assert wanted[0]["loss"] > formula_step(pair, rows)[0]["loss"] + 0.01


@pytest.mark.parametrize(
    "name", [*tiny.FAMILIES, "qwen2-window", "llama-dynamic", "llama-longrope"]
)
def test_a_shared_prompt_gives_the_gradients_of_separate_passes(tiny_model, name):
    pair = methods.models(tiny_model(name))
    wanted, ours = formula_step(pair, PAIRS), Ours("dpo", pair)
    for kernels in (engine.machine()["kernels"], "plain"):
        with oracle.kernels(kernels):
            methods.assert_same_step(ours.gradients(), wanted)


@pytest.mark.parametrize("lengths", [(2, 5, 5), (1, 2, 2)], ids=["clipped", "not clipped"])
def test_a_window_counts_a_prefix_before_completions_share_their_prompt(
    tiny_model, tmp_path, lengths
):
    base, rows = tiny_model("qwen2-window"), methods.examples(lengths)
    theirs = adapters.from_peft(base, tmp_path, adapters.PREFIX)
    found = Ours("dpo", methods.Models(base, tmp_path), rows, loss_type=["simpo"]).gradients()[0]
    prompt, *completions = rows[0]
    wanted = [
        completion_log_probs(theirs, prompt, completion).sum().item() for completion in completions
    ]
    assert [found["logps/chosen"], found["logps/rejected"]] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("length", [70, 130], ids=["logits kept", "logits made twice"])
def test_a_head_of_several_chunks_weighs_each_token_by_its_own_pair(tiny_model, length):
    pair = methods.models(tiny_model(vocab_size=100_000, hidden_size=12, tie_word_embeddings=True))
    rows = methods.examples((3, length, length - 9), (2, length + 5, length))
    ours = Ours("dpo", pair, rows).gradients(micro_batch_tokens=4096)
    methods.assert_same_step(ours, formula_step(pair, rows))


@pytest.mark.parametrize("seed", range(4))
def test_random_pairs_and_cuts_give_the_gradients_of_separate_passes(tiny_model, seed):
    rng = random.Random(seed)
    pair = methods.models(tiny_model(rng.choice(["qwen2-window", "llama-dynamic"])), seed % 2)
    lengths = [[rng.choice([1, 2, 7, 8, 31, 65]) for _ in range(3)] for _ in range(4)]
    rows = methods.examples(*lengths, seed=seed)
    ours = Ours("dpo", pair, rows, beta=0.02).gradients(micro_batch_tokens=rng.randint(1, 300))
    methods.assert_same_step(ours, formula_step(pair, rows, beta=0.02))


@pytest.mark.parametrize("dropout", ["no", "full", "lora"])
@pytest.mark.parametrize("types", [["sigmoid"], [*SORTED, "sft", "orpo"]], ids=str)
def test_micro_batching_changes_only_rounding(tiny_model, tmp_path, types, dropout):
    methods.assert_micro_batching_invariant("dpo", tiny_model, tmp_path, dropout, loss_type=types)


def test_a_limit_cuts_each_completion_by_itself_and_drops_what_is_left_empty(tiny_model):
    good = methods.examples((5, 3, 30), (15, 30, 3), (4, 2, 5))
    ((prompt, completion, _),) = methods.examples((14, 5, 0), seed=1)
    bad = [
        (prompt * 3, [1, 2], [3, 4]),
        (prompt, completion, completion),
        (prompt, completion, [*completion[:2], 7]),  # The same once cut.
        (prompt, completion, []),
        ([], [1], [2]),
    ]
    ours = Ours("dpo", methods.models(tiny_model()), good + bad, max_length=16, loss_type=["ipo"])
    summary = ours.data.summary
    counts = {"examples": 8, "rows": 3, "dropped_rows": 5, "truncated_rows": 2}
    assert summary.items() >= (counts | {"supervised_tokens": 14 + 2 + 7}).items()
    places = [line.split(": ")[0] for line in summary["dropped"]]
    assert places == [f"train.jsonl, line {104 + i}" for i in range(5)]
    methods.assert_matches_trl(ours, rows=good)
    with pytest.raises(InputError, match="line 101"):
        methods.prompts(bad, max_length=16)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"loss_type": ["sigmod"]}, "sigmoid"),
        ({"loss_type": []}, "loss_type"),
        ({"loss_type": ["sigmoid"], "loss_weights": [1, 2]}, "loss_weights"),
        ({"loss_type": ["exo_pair"]}, "label_smoothing"),
        ({"loss_type": ["robust"], "label_smoothing": 0.5}, "label_smoothing"),
        ({"loss_type": ["udpo"], "label_smoothing": 0.5}, "label_smoothing"),
        ({"loss_type": ["aot"], "use_weighting": True}, "use_weighting"),
        ({"loss_type": ["apo_zero"], "f_divergence_type": "js_divergence"}, "f_divergence_type"),
        ({"beta": -0.1}, "beta"),
        ({"betta": 0.1}, "betta"),
    ],
    ids=str,
)
def test_options_that_cannot_be_honored_are_rejected(options, named):
    with pytest.raises(InputError, match=named):
        engine.check_method("dpo", json.dumps(options))
