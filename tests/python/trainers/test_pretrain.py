"""Pretraining and new tokens, against transformers."""

import json
import random
import shutil

import oracle
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

from burnish import (
    AutoModelForCausalLM,
    LoraConfig,
    PretrainConfig,
    PretrainTrainer,
    SFTConfig,
    SFTTrainer,
)
from burnish.errors import InputError

_rng = random.Random(0)
TEXTS = [
    " ".join(_rng.choices(["red", "sky", "at", "night", "sailor"], k=_rng.randrange(1, 40)))
    for _ in range(60)
]
ROWS = [{"text": text} for text in TEXTS]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_initial_weights_have_the_distributions_of_transformers(family):
    sizes = (
        {"n_embd": 120, "n_inner": 300, "n_layer": 3}
        if family == "gpt2"
        else {"hidden_size": 120, "intermediate_size": 300}
    )
    fields = tiny.MODELS[family] | sizes | {"initializer_range": 0.05, "pad_token_id": 3}
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**fields)
    )
    ours = AutoModelForCausalLM.from_config(fields, seed=1).state_dict()
    for name, expected in theirs.named_parameters():
        # Six standard errors of the mean, which also bounds that of the deviation.
        error = 6 * expected.std().item() / expected.numel() ** 0.5
        assert ours[name].mean().item() == pytest.approx(expected.mean().item(), abs=error), name
        assert ours[name].std().item() == pytest.approx(expected.std().item(), abs=error), name
        assert expected.ndim == 1 or torch.equal(ours[name].any(1), expected.any(1)), name


def slices(tokenizer, length, masked):
    """Each packed sequence's documents, computed without Burnish."""
    stream = [
        (n, token) for n, text in enumerate(TEXTS) for token in [*tokenizer.encode(text), tiny.EOS]
    ]
    for start in range(0, len(stream), length):
        row = {}
        for n, token in stream[start : start + length]:
            row.setdefault(n * masked, []).append(token)
        yield [(ids, ids) for ids in row.values() if len(ids) > 1]


@pytest.mark.parametrize(
    ("family", "strategy"), [("llama", "fill"), ("gpt2", "fill"), ("qwen3", "wrapped")]
)
def test_pretraining_matches_the_loss_and_gradient_norm_of_transformers(tmp_path, family, strategy):
    args = PretrainConfig(
        tmp_path / "out",
        max_length=64,
        packing_strategy=strategy,
        per_device_train_batch_size=3,
        max_steps=20,
        learning_rate=3e-3,
        lr_scheduler_type="constant",
        bf16=False,
        logging_steps=1,
        train_sampling_strategy="sequential",
    )
    trainer = PretrainTrainer(
        tiny.MODELS[family], args, train_dataset=ROWS, processing_class=tiny.tokenizer()
    )
    trainer.save_model(tmp_path / "start")
    trainer.train()

    model = oracle.reference(tmp_path / "start")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0)
    rows = list(slices(tiny.tokenizer(), 64, strategy == "fill"))
    assert trainer._train_data.sequence_lengths() == [
        sum(len(ids) for ids, _ in row) for row in rows
    ]
    for step, line in enumerate(trainer.state.log_history[:20]):
        _, loss, grads = oracle.reference_step(
            model, [d for row in rows[3 * step : 3 * step + 3] for d in row]
        )
        for name, parameter in model.named_parameters():
            parameter.grad = grads[name]
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss, norm), rel=1e-3), step
    assert loss < 0.6 * trainer.state.log_history[0]["loss"]


@pytest.fixture
def workdir(tmp_path, tiny_model, monkeypatch):
    shutil.copytree(tiny_model(), tmp_path / "model")
    shutil.copytree(tiny_model(), tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "small.json").write_text(
        json.dumps(tiny.LLAMA | {"vocab_size": 100, "eos_token_id": 2})
    )
    (tmp_path / "a.txt").write_text("\n".join(TEXTS))
    monkeypatch.chdir(tmp_path)
    return tmp_path


RUN = [
    "pretrain",
    "--dataset_name=a.txt",
    "--max_length=64",
    "--max_steps=4",
    "--save_steps=2",
    "--output_dir=out",
]


@pytest.mark.parametrize(
    ("words", "is_new"),
    [
        ("model", False),
        ("model --from_scratch", True),
        ("bare", True),
        ("bare/config.json --config_overrides num_hidden_layers=1,hidden_act=gelu", True),
        ("small.json --tokenizer_name_or_path model", True),
    ],
)
def test_the_command_starts_from_a_config_or_from_weights_and_resumes(
    workdir, burnish, words, is_new
):
    words = [*RUN, "--model_name_or_path", *words.split()]
    _, err = burnish(*words)
    assert ("randomly initialized" in err) == is_new
    model = oracle.reference("out")
    assert (model.model.norm.weight.std() < 0.01) == is_new
    assert model.config.vocab_size >= 259 and model.generation_config.eos_token_id == [tiny.EOS]
    assert model.config.num_hidden_layers == (1 if "--config_overrides" in words else 2)
    burnish(*words, "--output_dir=again", "--resume_from_checkpoint=out/checkpoint-2")
    oracle.assert_same_bits(*(load_file(f"{out}/model.safetensors") for out in ("out", "again")))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("small.json", "tokenizer_name_or_path"),
        ("bare --from_scratch false", "model.safetensors"),
        ("bare --use_peft", "randomly initialized weights frozen"),
        ("bare --config_overrides num_hiden_layers=1", "nearest is 'num_hidden_layers'"),
        ("model --config_overrides hidden_size=6", "Set from_scratch"),
    ],
)
def test_an_invalid_starting_point_is_rejected(workdir, burnish, words, message):
    assert message in burnish(*RUN, "--model_name_or_path", *words.split(), status=2)[1]


def test_the_default_router_bias_rate_does_not_reach_the_next_model(tiny_model, tmp_path):
    args = PretrainConfig(tmp_path / "moe", from_scratch=True, max_steps=1, max_length=32)
    PretrainTrainer(tiny_model("deepseek_v3"), args, train_dataset=ROWS).train()
    saved = load_file(tmp_path / "moe/model.safetensors")
    biases = torch.cat([bias for name, bias in saved.items() if name.endswith("correction_bias")])
    assert biases.abs().max().item() == pytest.approx(0.001)
    args.output_dir = tmp_path / "dense"
    assert PretrainTrainer(tiny_model(), args, train_dataset=ROWS).train().global_step == 1


def test_an_untrained_sparse_attention_indexer_limits_max_length(workdir, burnish, tiny_model):
    words = [*RUN, "--model_name_or_path", tiny_model("deepseek_v32"), "--from_scratch"]
    assert "Set max_length to 9" in burnish(*words, status=2)[1]
    burnish(*words, "--max_length=9")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_config_with_no_vocab_size_takes_the_tokenizers(workdir, burnish, family):
    config = {key: value for key, value in tiny.MODELS[family].items() if key != "vocab_size"}
    (workdir / "small.json").write_text(json.dumps(config))
    words = ["--model_name_or_path=small.json", "--tokenizer_name_or_path=model"]
    burnish(*RUN, *words)
    assert oracle.reference("out").config.vocab_size == len(tiny.tokenizer())
    burnish("inspect", "--method=pretrain", "--dataset_name=a.txt", *words)


def test_another_tokenizer_on_trained_weights_gets_a_note(workdir, burnish):
    words = [*RUN, "--model_name_or_path=model", "--overwrite_output_dir"]
    assert "renumbers" not in burnish(*words, "--tokenizer_name_or_path=bare")[1]
    stored = json.loads((workdir / "bare/tokenizer.json").read_text())
    ids = stored["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (workdir / "bare/tokenizer.json").write_text(json.dumps(stored))
    assert "renumbers 2 of" in burnish(*words, "--tokenizer_name_or_path=bare")[1]
    (workdir / "model/tokenizer.json").write_text("damaged")
    assert "renumbers" not in burnish(*words, "--tokenizer_name_or_path=bare")[1]


def test_one_document_per_line_is_reported_once(workdir, burnish):
    def count_notices(*words):
        words = [*RUN, "--model_name_or_path=model", "--overwrite_output_dir", *words]
        return burnish(*words)[1].partition("saved: ")[0].count("is a document of its own")

    shutil.copy("a.txt", "b.txt")
    (workdir / "rows.txt").write_text("\n".join(map(json.dumps, ROWS)))
    assert count_notices("--eval_dataset_name=b.txt", "--eval_strategy=epoch") == 1
    assert count_notices() == 1  # from the cache
    assert count_notices("--text_sample_by=line") == count_notices("--dataset_name=rows.txt") == 0


def test_paddleformers_pretraining_rows_are_plain_text(workdir):
    def fingerprint(rows):
        return PretrainTrainer(
            "model", PretrainConfig("out"), train_dataset=rows
        )._train_data.fingerprint

    as_messages = [{"messages": [{"role": "assistant", "content": text}]} for text in TEXTS]
    assert (
        fingerprint(ROWS) == fingerprint(as_messages) == fingerprint([{"text": [t]} for t in TEXTS])
    )


WORDS = [f"<w{n}>" for n in range(12)]


@pytest.mark.parametrize("name", ["llama", "llama-tied", "gpt2"])
@pytest.mark.parametrize("by_option", [True, False])
def test_new_tokens_resize_the_embeddings_and_are_learned(tiny_model, tmp_path, name, by_option):
    tokenizer, options = None, {"new_tokens": WORDS[:6], "new_special_tokens": WORDS[6:]}
    if not by_option:
        tokenizer, options = tiny.tokenizer(), {}
        tokenizer.add_tokens(WORDS)
    args = SFTConfig(tmp_path, max_steps=30, learning_rate=1e-2, bf16=False, **options)
    trainer = SFTTrainer(
        tiny_model(name), args, train_dataset=[{"text": "a<w11><w0>"}], processing_class=tokenizer
    )
    ids = torch.arange(40, 64)[None]
    old, new = oracle.reference(tiny_model(name))(ids).logits, trainer.model(ids).logits
    torch.testing.assert_close(new[..., : tiny.VOCAB_SIZE], old, rtol=1e-4, atol=1e-4)
    assert new.shape[-1] == 271 and new.softmax(-1)[..., tiny.VOCAB_SIZE :].sum(-1).max() < 4 / 267
    trainer.train()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    output = oracle.reference(tmp_path).generate(
        **tokenizer("a", return_tensors="pt"), max_new_tokens=2
    )
    assert tokenizer.convert_ids_to_tokens(output[0]) == ["a", "<w11>", "<w0>"]


@pytest.mark.parametrize(
    "words", [WORDS, WORDS[:1]], ids=["resized embeddings", "an unused embedding"]
)
def test_new_tokens_are_rejected_where_they_would_stay_frozen(tiny_model, tmp_path, words):
    args = SFTConfig(tmp_path / "first", max_steps=1)
    SFTTrainer(tiny_model(), args, train_dataset=ROWS, peft_config=LoraConfig()).train()
    with pytest.raises(InputError, match="adapter has no rows for"):
        SFTTrainer(tmp_path / "first", SFTConfig(tmp_path, new_tokens=words), train_dataset=ROWS)
