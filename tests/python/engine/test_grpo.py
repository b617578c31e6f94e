"""GRPO is TRL's on the same completions, and its sampler and reward model are transformers'."""

import method_oracle as methods
import oracle
import pytest
import tiny
import torch
import transformers
from method_oracle import Ours, completion_log_probs, high, short

from burnish._native import engine

pytestmark = methods.QUIET

ROWS = [row for row in methods.ROWS["grpo"] if len(row[0]) < 70]
TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "luspo", "cispo", "sapo", "vespo"]
MASKED = {"mask_truncated_completions": True}
SEQUENCE = {"importance_sampling_level": "sequence"}
BY_REWARD = {"multi_objective_aggregation": "normalize_then_sum"}


def constant(completion_ids, **_):
    return [0.7] * len(completion_ids)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": 0.3, "temperature": 0.6, "top_k": 50, "repetition_penalty": 1.3},
        {"beta": 0.3, "use_bias_correction_kl": False, "temperature": 1.5},
        {"scale_rewards": "batch", "reward_weights": [2.0, -0.5]},
        {"scale_rewards": "none", "rewards": [short]},
        {**BY_REWARD, "reward_weights": [0.3, 1.1]},
        {**BY_REWARD, "rewards": [short]},
        {"rewards": [constant], "beta": 0.3, "scale_rewards": "none"},
        {"top_entropy_quantile": 0.3, "beta": 0.3, **MASKED},
        *({"loss_type": name, "beta": 0.3, **MASKED} for name in TYPES[:5]),
    ],
    ids=lambda options: str({k: v for k, v in options.items() if k != "rewards"}),
)
def test_a_step_matches_trl(tiny_model, options):
    pair = methods.models(tiny_model(), other="beta" in options)
    metrics = methods.assert_matches_trl(Ours("grpo", pair, ROWS, **options))
    assert 0 < metrics["completions/clipped_ratio"] < 1


def assert_follows_trl(pair, folder, steps, rate, theirs=None, **options):
    """`theirs` is what TRL is given in place of our options."""
    ours = Ours("grpo", pair, ROWS, **{"per_device_train_batch_size": 6, **options})
    run = ours.train(folder, max_steps=steps, learning_rate=rate)
    trainer = methods.trl_trainer(ours, max_steps=steps, learning_rate=rate, **theirs or {})
    methods.assert_same_run(run, methods.trl_train(trainer))
    return run["log"]


@pytest.fixture(autouse=True)
def disable_trls_shuffle(monkeypatch):
    monkeypatch.setattr("trl.trainer.grpo_trainer.shuffle_sequence_dict", lambda batch: batch)


@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": name} for name in TYPES),
        *({"loss_type": name, **SEQUENCE, "epsilon": 0.05} for name in ("grpo", "luspo", "sapo")),
        {"epsilon": 0.1, "epsilon_high": 0.3, "use_bias_correction_kl": False, **MASKED},
        {"loss_type": "cispo", "epsilon_high": 1.1, "top_entropy_quantile": 0.5},
        {"loss_type": "sapo", "sapo_temperature_pos": 3.0, "sapo_temperature_neg": 5.0},
        {"loss_type": "vespo", "vespo_k_pos": 1.0, "vespo_k_neg": 0.5}
        | {"vespo_lambda_pos": 0.1, "vespo_lambda_neg": 0.7},
        {"off_policy_mask_threshold": 0.15, "epsilon": 0.9},
        {"delta": 1.05, "epsilon": 0.02},
    ],
    ids=str,
)
def test_a_second_iteration_matches_trl(tiny_model, tmp_path, options):
    pair = methods.models(tiny_model(), other=False)
    options = {"num_iterations": 2, "beta": 0.05, "temperature": 0.8, **options}
    first, second = assert_follows_trl(pair, tmp_path, 2, 0.04, **options)
    assert second["kl"] > 0.005 > first["kl"]
    if options.get("loss_type", "dapo") in TYPES[:5] and options.get("epsilon", 0.2) < 0.9:
        assert min(second["clip_ratio/low_mean"], second["clip_ratio/high_mean"]) > 0


@pytest.mark.parametrize(
    ("lora", "options", "theirs"),
    [
        (True, {"beta": 0.3, "num_iterations": 2}, {}),
        (False, {"beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 2}, {}),
        (
            False,
            {"beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 1, "num_iterations": 2},
            {},
        ),
        (False, {"steps_per_generation": 2, "num_iterations": 2}, {}),
        (True, {"per_device_train_batch_size": 2, "generation_batch_size": 6}, {}),
        (
            False,
            {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
            | {"steps_per_generation": 6, "loss_type": "bnpo"},
            {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 1}
            | {"steps_per_generation": 3},
        ),
        (
            False,
            {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2}
            | {"steps_per_generation": 1, "loss_type": "grpo"},
            {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 1},
        ),
    ],
    ids=str,
)
def test_a_run_follows_trls(tiny_model, tmp_path, lora, options, theirs):
    pair = methods.models(tiny_model(), lora, other=False)
    assert_follows_trl(pair, tmp_path, 5, 0.25, theirs, **options)


@pytest.mark.parametrize("name", ["qwen2-window", "gpt2", "llama-dynamic", "llama-longrope"])
def test_a_shared_prompt_gives_the_gradients_of_separate_passes(tiny_model, name):
    pair = methods.models(tiny_model(name), other=False)
    options = {"num_generations": 4, "max_completion_length": 20, "scale_rewards": "none"}
    ours = Ours("grpo", pair, rewards=[high], temperature=0.7, **options)
    _, gradients = ours.gradients()
    examples, completions, *_ = ours.samples[0]
    rewards, policy = torch.tensor(high(completions)).view(-1, 4), pair.theirs()
    advantages = (rewards - rewards.mean(1, keepdim=True)).flatten()
    loss = -sum(
        advantage * completion_log_probs(policy, ours.rows[i][0], completion, 0.7).sum()
        for i, completion, advantage in zip(examples, completions, advantages, strict=True)
    ) / sum(map(len, completions))
    oracle.assert_close(gradients, methods.with_gradients(policy, loss)[1])


@pytest.mark.parametrize("dropout", ["no", "full", "lora"])
def test_micro_batching_changes_only_rounding(tiny_model, tmp_path, dropout):
    options = {"beta": 0.1, "num_iterations": 2, "loss_type": "bnpo", "top_entropy_quantile": 0.6}
    methods.assert_micro_batching_invariant("grpo", tiny_model, tmp_path, dropout, **options)


def test_the_sampler_has_the_trainers_weights_and_temperature(tiny_model, tmp_path):
    pair = methods.models(tiny_model(), lora=True, other=False)
    ours = Ours("grpo", pair, ROWS, temperature=0.6, beta=1e-3)
    before, after = ours.train(tmp_path, max_steps=2, adam_epsilon=1e-8, learning_rate=0.1)["log"]
    assert after["kl"] > 0.1
    for line in (before, after):
        assert line["clip_ratio/region_mean"] == 0
        difference = [line[f"sampling/sampling_logp_difference/{key}"] for key in ("mean", "max")]
        assert difference[0] <= difference[1] < 1e-4


@pytest.mark.parametrize("name", ["qwen2-window", "gpt2"])
def test_long_completions_are_sampled_from_the_policy_too(tiny_model, name):
    pair = methods.models(tiny_model(name), other=False)
    ours = Ours("grpo", pair, ROWS[:2], max_completion_length=150, stop_token_ids=[tiny.EOS])
    metrics, _ = ours.gradients()
    assert metrics["completions/max_length"] == 150
    assert metrics["sampling/sampling_logp_difference/max"] < 1e-4


def test_a_missing_reward_is_counted_and_moves_nothing(tiny_model):
    def patchy(completion_ids):
        return [1.0, 1.0, None, 1.0]

    pair = methods.models(tiny_model(), other=False)
    metrics, gradients = Ours(
        "grpo", pair, ROWS[:1], num_generations=4, rewards=[patchy]
    ).gradients()
    assert (metrics["loss"], metrics["reward"], metrics["rewards/missing"]) == (0, 1, 1)
    assert not any(gradient.any() for gradient in gradients.values())


def test_a_step_whose_completions_are_all_masked_moves_nothing(tiny_model, tmp_path):
    pair = methods.models(tiny_model(), other=False)
    ours = Ours("grpo", pair, ROWS, stop_token_ids=[], beta=0.1, **MASKED)
    run = ours.train(tmp_path, stop_at=2, max_steps=3)  # To the end, it would fail.
    assert [(line["loss"], line["completions/clipped_ratio"]) for line in run["log"]] == [
        (0, 1)
    ] * 2
    assert not any(move.any() for move in run["moves"].values())


def test_an_end_token_that_is_also_the_padding_is_trained(tmp_path):
    pair, eos = methods.models(methods.counting_model(tmp_path / "model"), other=False), tiny.EOS
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    rows = [([5, eos - 2],), ([eos - 4],)]
    ours = Ours("grpo", pair, rows, num_generations=12, stop_token_ids=[eos], temperature=1.2)
    methods.assert_matches_trl(ours, tokenizer=tokenizer)
    for reply in ([eos - 1, eos], [eos - 3, eos - 2, eos - 1, eos]):
        assert reply in ours.samples[0][1]


def test_samples_are_named_by_the_examples_given_and_can_be_stopped(tiny_model):
    pair = methods.models(tiny_model(), other=False)
    hooks = {"should_stop": lambda tokens: len(tokens) == 2}
    ours = Ours("grpo", pair, [([],), *ROWS[:2]], hooks=hooks, per_device_train_batch_size=6)
    ours.gradients()
    ((examples, completions, step, training),) = ours.samples
    assert (examples, step, training) == ([1, 1, 1, 2, 2, 2], 0, True)
    assert max(map(len, completions)) == 2


def test_evaluation_matches_trl(tiny_model):
    options = {"num_generations_eval": 2, "beta": 0.3, "per_device_train_batch_size": 30}
    ours = Ours("grpo", methods.models(tiny_model()), ROWS, **options)
    metrics = ours.method.evaluate(ours.data)
    assert [training for *_, training in ours.samples] == [False]
    trainer = methods.trl_trainer(ours, per_device_eval_batch_size=10)
    trainer._get_eval_sampler = lambda rows: [i // 2 for i in range(10)]  # TRL's shuffles.
    theirs = trainer.evaluate(trainer.train_dataset) | trainer.state.log_history[-1]
    wanted = {key.removeprefix("eval_"): theirs[key] for key in theirs if key != "step"}
    del wanted["num_tokens"]
    methods.assert_same_metrics(metrics, wanted)


@pytest.mark.parametrize("name", [*tiny.FAMILIES, "qwen2-window"])
def test_a_reward_models_scores_match_transformers(tmp_path, name):
    body = tiny.build(name, pad_token_id=tiny.PAD, num_labels=1)
    torch.manual_seed(0)
    theirs = transformers.AutoModelForSequenceClassification.from_config(body.config).eval()
    theirs.base_model.load_state_dict(body.base_model.state_dict())
    theirs.save_pretrained(tmp_path)
    rows = [ids for ids, _ in oracle.random_rows([1, 71, 12])]
    rows += [[*rows[2], tiny.PAD, tiny.PAD], [3, tiny.PAD, 4]]
    wanted = [theirs(torch.tensor([row])).logits.item() for row in rows]
    ours = engine.Model(str(tmp_path), "float32", "cpu", False, classifier=True)
    assert ours.scores(rows) == pytest.approx(wanted, abs=1e-5)


PROMPTS = [
    row[0] for row, n in zip(methods.PAIRS, (3, 1, 4, 2, 1, 5), strict=True) for _ in range(n)
]
GENERATING = ["qwen2-window", "qwen3", "gpt2", "llama-dynamic", "llama-longrope"]


@pytest.mark.parametrize("name", GENERATING)
def test_a_sample_does_not_depend_on_the_decode_batch_size(tiny_model, name):
    model = oracle.load(tiny_model(name))
    options = {"temperature": 0.9, "max_new_tokens": 90, "stop_token_ids": methods.STOPS[:6]}
    options |= {"seed": 3, "top_p": 0.9, "repetition_penalty": 1.2}
    together = oracle.generate(model, PROMPTS, max_rows=64, **options)
    assert len(set(map(tuple, together))) == len(PROMPTS)
    assert len(set(map(len, together))) > 4 and max(map(len, together)) == 90
    for rows in (1, 5):
        assert oracle.generate(model, PROMPTS, max_rows=rows, **options) == together


@pytest.mark.parametrize("name", GENERATING)
def test_greedy_text_from_shared_prompts_is_transformers(tiny_model, name):
    theirs, wanted = oracle.reference(tiny_model(name)), {}
    options = {"max_new_tokens": 14, "eos_token_id": methods.STOPS, "pad_token_id": tiny.PAD}
    for prompt, *_ in methods.PAIRS:
        oracle.reference_forward(theirs, prompt[:1])
        text = theirs.generate(torch.tensor([prompt]), **options)
        wanted[tuple(prompt)] = text[0, len(prompt) :].tolist()
    options = {"max_new_tokens": 14, "stop_token_ids": methods.STOPS}
    for rows in (3, 64):
        ours = oracle.generate(oracle.load(tiny_model(name)), PROMPTS, max_rows=rows, **options)
        assert ours == [wanted[tuple(prompt)] for prompt in PROMPTS]
