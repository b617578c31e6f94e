"""Generation with a KV cache matches transformers, both greedy and sampled."""

import json

import oracle
import peft
import pytest
import tiny
import torch
import transformers

from burnish._native import engine
from burnish.errors import InputError

PROMPTS = [ids for ids, _ in oracle.random_rows([3, 61, 1, 12])]
NEW = 12


def greedy(model, prompt, **options):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": None, **options}
    oracle.reference_forward(model, prompt[:1])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **options)
    return output[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", tiny.MODELS)
def test_greedy_tokens_match_transformers(tiny_model, name):
    theirs, ours = oracle.reference(tiny_model(name)), oracle.load(tiny_model(name))
    wanted = [greedy(theirs, prompt) for prompt in PROMPTS]
    assert oracle.generate(ours, PROMPTS, max_new_tokens=NEW) == wanted
    assert [oracle.generate(ours, [prompt], max_new_tokens=NEW)[0] for prompt in PROMPTS] == wanted


@pytest.mark.parametrize("kernels", dict.fromkeys([*engine.available_kernels(), "plain"]))
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["qwen2-window", "qwen3", "gpt2"])
def test_the_kv_cache_agrees_with_one_forward_pass_over_the_whole_text(
    tiny_model, name, dtype, kernels
):
    with oracle.kernels(kernels):
        completions = oracle.generate(
            oracle.load(tiny_model(name), dtype), PROMPTS, max_new_tokens=80
        )
    theirs = oracle.reference(tiny_model(name))
    for prompt, completion in zip(PROMPTS, completions, strict=True):
        logits = oracle.reference_forward(theirs, prompt + completion)[len(prompt) - 1 : -1]
        # Rounding may swap two tokens whose logits are nearer than about 48 roundings' error.
        error = 1e-5 if dtype == "float32" else 2**-8 * 48**0.5
        best = logits.max(-1).values
        assert (best - logits[range(80), completion]).max() <= error * best.max()


def test_generation_applies_the_adapter(tiny_model, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, lora_dropout=0.5)
    torch.manual_seed(0)
    theirs = peft.get_peft_model(oracle.reference(tiny_model()), config).eval()
    theirs.save_pretrained(tmp_path)
    ours = oracle.load(tiny_model())
    before = oracle.generate(ours, PROMPTS, max_new_tokens=NEW)
    ours.load_adapter(str(tmp_path))
    wanted = [greedy(theirs, prompt) for prompt in PROMPTS]
    assert oracle.generate(ours, PROMPTS, max_new_tokens=NEW) == wanted != before


def test_repetition_penalty_matches_transformers(tiny_model):
    theirs, ours = oracle.reference(tiny_model("gpt2")), oracle.load(tiny_model("gpt2"))
    wanted = [greedy(theirs, prompt, repetition_penalty=1.7) for prompt in PROMPTS]
    assert oracle.generate(ours, PROMPTS, max_new_tokens=NEW, repetition_penalty=1.7) == wanted
    assert oracle.generate(ours, PROMPTS, max_new_tokens=NEW) != wanted


def test_sequences_stop_independently(tiny_model):
    theirs, ours = oracle.reference(tiny_model()), oracle.load(tiny_model())
    free = oracle.generate(ours, PROMPTS, max_new_tokens=NEW)
    stops = [free[0][-1], free[1][1], free[3][4]]
    wanted = [greedy(theirs, prompt, eos_token_id=stops) for prompt in PROMPTS]
    assert len({len(completion) for completion in wanted}) > 1
    assert oracle.generate(ours, PROMPTS, max_new_tokens=NEW, stop_token_ids=stops) == wanted

    streamed = [[] for _ in PROMPTS]

    def on_token(row, token):
        streamed[row].append(token)
        return len(streamed[row]) <= row

    completions = ours.generate(
        PROMPTS, json.dumps({"temperature": 0, "max_new_tokens": NEW}), on_token
    )
    assert completions == streamed == [completion[: row + 1] for row, completion in enumerate(free)]


def test_generation_ends_with_the_learned_positions(tiny_model):
    model = oracle.load(tiny_model("gpt2"))
    assert model.max_positions == tiny.POSITIONS
    near_the_end, short = oracle.generate(
        model, [[1] * (tiny.POSITIONS - 3), [1]], max_new_tokens=9
    )
    assert 3 <= len(near_the_end) <= 4 and len(short) == 9


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.3},
        {"temperature": 2.0, "top_k": 5},
        {"temperature": 0.5, "top_p": 0.6},
        {"temperature": 0.7, "min_p": 0.3},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.8, "min_p": 0.2},
        {"temperature": 1.0, "top_p": 1e-6},
    ],
    ids=str,
)
def test_samples_follow_transformers_distribution(tiny_model, options):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = oracle.reference_forward(oracle.reference(tiny_model()), PROMPTS[0])[-1:].detach()
    for name, value in options.items():
        scores = warpers[name](value)(None, scores)
    probs, num_samples = scores[0].softmax(-1), 3000
    model = oracle.load(tiny_model())
    samples = oracle.generate(
        model, [PROMPTS[0]] * num_samples, max_new_tokens=1, seed=0, **options
    )
    counts = torch.tensor(samples).flatten().bincount(minlength=tiny.VOCAB_SIZE)
    assert not counts[probs == 0].any()
    # Each count is binomial. The 2 allows for rare tokens, whose counts are far from normal.
    deviation = (num_samples * probs * (1 - probs)).sqrt()
    assert ((counts - num_samples * probs).abs() <= 4.5 * deviation + 2).all()


def test_sampling_is_seeded(tiny_model):
    model = oracle.load(tiny_model())
    first, again, other = (
        oracle.generate(model, [PROMPTS[0]] * 2, max_new_tokens=NEW, temperature=1, seed=seed)
        for seed in (1, 1, 2)
    )
    assert first == again
    assert len({tuple(completion) for completion in first + other}) == 4


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([], {}, "empty"),
        ([tiny.VOCAB_SIZE], {}, str(tiny.VOCAB_SIZE)),
        ([-1], {}, "-1"),
        ([1] * (tiny.POSITIONS + 1), {}, str(tiny.POSITIONS)),
        ([1], {"temperature": -1}, "temperature"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"top_k": -2}, "top_k"),
        ([1], {"repetition_penalty": 0}, "repetition_penalty"),
        ([1], {"num_beams": 4}, "num_beams"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_rejected(tiny_model, prompt, options, named):
    with pytest.raises(InputError, match=named):
        oracle.generate(oracle.load(tiny_model("gpt2")), [prompt], **options)
