"""The training loop follows TRL's, and stops rather than train wrongly."""

import json
import random

import datasets
import oracle
import peft
import pytest
import tiny
import torch
import trl
from oracle import IGNORE
from safetensors.torch import load_file

from burnish._native import engine
from burnish.errors import InputError, RunError

ROWS = oracle.random_rows([9, 40, 3, 22, 35, 12, 70, 6, 17, 28, 14])
HELD_OUT = oracle.random_rows([20, 7, 33], seed=1)
# Adam turns a gradient of pure rounding, such as a key bias has, into a whole step of either sign.
# An epsilon far above the rounding keeps those steps small, and shows any error in scale as well.
COMMON = {
    "per_device_train_batch_size": 4,
    "num_train_epochs": 2,
    "learning_rate": 2e-3,
    "adam_epsilon": 1e-5,
    "logging_steps": 1,
    "save_strategy": "no",
}
DECAY = {"weight_decay": 0.5, "warmup_steps": 2, "lr_scheduler_type": "cosine"}
RUNS = {
    "defaults": ("llama", {}),
    **{f"decay-{name}": (name, DECAY) for name in ("llama-biases", "qwen3", "gpt2")},
    "no-clipping": ("qwen2", {"max_grad_norm": 0, "adam_beta1": 0.5, "adam_beta2": 0.9}),
    "loose-clipping": ("llama", {"max_grad_norm": 100, "seed": 7, "warmup_steps": 0.3}),
    "accumulation": ("llama", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
    "drop-last": ("llama", {"dataloader_drop_last": True, "data_seed": 3, "max_steps": 5}),
    "part-epoch": ("llama", {"num_train_epochs": 1.5, "train_sampling_strategy": "sequential"}),
    "sparse-logs": ("llama", {"logging_steps": 3, "logging_first_step": True}),
    "evaluation": ("llama", {"eval_strategy": "steps", "eval_steps": 2, "eval_on_start": True}),
    "by-epoch": ("llama", {"eval_strategy": "epoch", "logging_strategy": "epoch"}),
    "dft": ("llama", {"loss_type": "dft"}),
    "label-smoothing": ("llama", {"label_smoothing_factor": 0.2}),
    "lora": ("qwen2", DECAY),
}


def table(rows):
    return datasets.Dataset.from_list(
        [{"input_ids": ids, "labels": labels} for ids, labels in rows]
    )


def column(log, key):
    return {line["step"]: line[key] for line in log if key in line}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("case", RUNS)
def test_training_follows_trl(tiny_model, tmp_path, case):
    name, options = RUNS[case][0], COMMON | RUNS[case][1]
    ours, theirs = oracle.load(tiny_model(name)), oracle.reference(tiny_model(name))
    if case == "lora":
        theirs = peft.get_peft_model(theirs, peft.LoraConfig(task_type="CAUSAL_LM"))
        theirs.save_pretrained(tmp_path / "adapter")
        ours.load_adapter(str(tmp_path / "adapter"))
    start = ours.state_dict()
    trainer = trl.SFTTrainer(
        theirs,
        trl.SFTConfig(
            str(tmp_path / "trl"), use_cpu=True, bf16=False, disable_tqdm=True, **options
        ),
        train_dataset=table(ROWS),
        eval_dataset=table(HELD_OUT),
        processing_class=tiny.tokenizer(),
    )
    their_result = trainer.train()
    data, held_out = oracle.dataset(ROWS), oracle.dataset(HELD_OUT)
    run = oracle.train(ours, data, tmp_path / "ours", evaluation=held_out, **options)

    assert run["global_step"] == their_result.global_step
    assert run["train_loss"] == pytest.approx(their_result.training_loss, rel=1e-4)
    keys = ["loss", "grad_norm", "learning_rate", "epoch", "eval_loss", "eval_entropy"]
    # Over several micro-batches TRL reports a mean of their means, which is not reproduced.
    if case not in ("accumulation", "sparse-logs", "by-epoch"):
        keys += ["entropy", "mean_token_accuracy", "num_tokens", "eval_mean_token_accuracy"]
    history = [line for line in trainer.state.log_history if "train_loss" not in line]
    for key in keys:
        assert column(run["log"], key) == pytest.approx(column(history, key), rel=1e-4), key

    trained = {
        k.replace(".default.", "."): p for k, p in theirs.named_parameters() if p.requires_grad
    }
    file = "adapter_model.safetensors" if case == "lora" else "model.safetensors"
    saved = load_file(tmp_path / "ours" / file)
    oracle.assert_close(saved, trained, 1e-4)
    # The weights barely move, so the movement is the sharper test.
    oracle.assert_close(*({k: w[k] - start[k] for k in trained} for w in (saved, trained)), 1e-3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_packing_makes_trls_rows(tiny_model, tmp_path, strategy, seed):
    """At a rate of zero and one row a step, each step's loss and length identify a packed row."""
    rng = random.Random(seed)
    rows = [
        (ids, ids)
        for ids, _ in oracle.random_rows([2 * rng.randint(1, 20) for _ in range(30)], seed)
    ]
    model, wanted = oracle.reference(tiny_model()), []
    for row in trl.pack_dataset(table(rows), 32, strategy):
        documents = torch.tensor(row["input_ids"]).split(row.get("seq_lengths", 32))
        loss = oracle.reference_step(model, [(document.tolist(),) * 2 for document in documents])[1]
        wanted.append((len(row["input_ids"]), pytest.approx(loss, rel=1e-5)))

    data = oracle.dataset(rows, max_length=32, packing=True, packing_strategy=strategy)
    options = {"per_device_train_batch_size": 1, "num_train_epochs": 1, "learning_rate": 0}
    log = oracle.train(
        oracle.load(tiny_model()), data, tmp_path, train_sampling_strategy="sequential", **options
    )["log"]
    lengths = torch.tensor([0] + [line["num_tokens"] for line in log]).diff().tolist()
    assert list(zip(lengths, (line["loss"] for line in log), strict=True)) == wanted


@pytest.mark.parametrize(
    ("mode", "kept"), [("keep_start", slice(30)), ("keep_end", slice(-30, None))]
)
def test_truncation_keeps_the_chosen_end(tiny_model, mode, kept):
    rows = [(ids, ids) for ids, _ in ROWS]
    data = oracle.dataset(rows, max_length=30, truncation_mode=mode)
    cut = [(ids[kept], labels[kept]) for ids, labels in rows]
    assert (data.summary["truncated_rows"], data.summary["longest"]) == (3, 30)
    loss = oracle.reference_step(oracle.reference(tiny_model()), cut)[1]
    assert engine.evaluate(oracle.load(tiny_model()), data)["loss"] == pytest.approx(loss, rel=1e-5)


def test_accuracy_counts_the_likeliest_token(tiny_model):
    """Random labels are almost never right, so these are the model's own choices, bar one."""
    model = oracle.load(tiny_model())
    (completion,) = oracle.generate(model, [[1, 2]], max_new_tokens=10)
    completion[-1] = (completion[-1] + 1) % 256
    metrics = engine.evaluate(
        model, oracle.dataset([([1, 2, *completion], [IGNORE] * 2 + completion)])
    )
    assert metrics["mean_token_accuracy"] == pytest.approx(0.9)


def test_the_metrics_file_is_written_as_the_run_goes(tiny_model, tmp_path):
    options = json.dumps({"output_dir": str(tmp_path), **COMMON})
    trainer = engine.Trainer(oracle.load(tiny_model()), oracle.dataset(ROWS), None, options)
    log = []

    def on_step(step):
        if step["step"] > 1:
            assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) >= step["step"] - 1
        return True

    trainer.train(on_step, log.append)
    assert [
        json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ] == log
    assert [line["step"] for line in log] == list(range(1, trainer.plan["total_steps"] + 1))
    assert log[-1]["num_tokens"] == 2 * sum(len(ids) for ids, _ in ROWS)
    assert all(line["tokens_per_second"] > 0 and line["peak_memory_bytes"] > 0 for line in log)


def test_steps_too_small_for_bf16_add_up(tmp_path):
    """A weight of 1 takes 1,000 steps of 1e-5, each 1/400 of bf16's spacing, and a resume."""
    sizes = {"hidden_size": 12, "intermediate_size": 3, "num_hidden_layers": 1}
    source = tiny.build("llama", **sizes)
    source.model.norm.weight.data.fill_(1.0)
    # Every token has one large embedding, which the target's row opposes: the gradient is steady.
    source.model.embed_tokens.weight.data.fill_(100.0)
    source.lm_head.weight.data.zero_()[5] = -4.0
    source.save_pretrained(tmp_path / "model")
    data = oracle.dataset([([5, 5], [IGNORE, 5])])
    options = {"max_steps": 1000, "learning_rate": 1e-5, "lr_scheduler_type": "constant"}
    for half in ({"stop_at": 500}, {"resume_from_checkpoint": "true"}):
        model = oracle.load(tmp_path / "model", "bfloat16")
        oracle.train(model, data, tmp_path / "out", logging_steps=500, **options, **half)
    weight = load_file(tmp_path / "out" / "model.safetensors")["model.norm.weight"]
    assert weight.tolist() == pytest.approx([0.99] * 12, abs=1e-4)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_non_finite_gradient_stops_the_run_before_the_optimizer_step(tmp_path, dtype, lora):
    poison = tiny.VOCAB_SIZE - 1
    source = tiny.build("gpt2", tie_word_embeddings=False)
    # Both are finite. Their sum, which only the sixth row makes, is not.
    source.transformer.wte.weight.data[poison] = 3e38
    source.transformer.wpe.weight.data[20] = 3e38
    source.save_pretrained(tmp_path / "model")
    rows = oracle.random_rows([8, 9, 10, 11, 12, 30, 8, 9])
    rows[5][0][20] = poison
    model, out = oracle.load(tmp_path / "model", dtype, lora), tmp_path / "out"
    options = {"per_device_train_batch_size": 2, "train_sampling_strategy": "sequential"}
    with pytest.raises(RunError, match=r"Step 3\b") as error:
        oracle.train(model, oracle.dataset(rows), out, **options)
    assert "train.jsonl" in str(error.value) and "106" in str(error.value)
    assert not any(str(line) in str(error.value).replace(str(out), "") for line in (101, 104, 107))
    file = "model.safetensors" if lora is None else "adapter_model.safetensors"
    good, now = load_file(out / "checkpoint-2" / file), model.state_dict()
    oracle.assert_same_bits({name: now[name] for name in good}, good)
    assert not (out / file).exists()


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("llama", ([1, tiny.VOCAB_SIZE, 2], [IGNORE, IGNORE, 2])),
        ("llama", ([1, -1, 2], [IGNORE, IGNORE, 2])),
        ("llama", ([1, 2], [IGNORE, tiny.VOCAB_SIZE])),
        ("llama", ([1, 2, 3], [IGNORE, -1, 3])),
        ("gpt2", ([1] * (tiny.POSITIONS + 1),) * 2),
    ],
    ids=["large-id", "negative-id", "large-label", "negative-label", "too-long"],
)
def test_a_row_that_the_model_cannot_read_is_named_before_training(tiny_model, tmp_path, name, row):
    model, options = oracle.load(tiny_model(name)), json.dumps({"output_dir": str(tmp_path)})
    with pytest.raises(InputError, match=r"train\.jsonl, line 102"):
        engine.Trainer(model, oracle.dataset([ROWS[0], row]), None, options)
    with pytest.raises(InputError, match=r"train\.jsonl, line 102"):
        engine.evaluate(model, oracle.dataset([ROWS[0], row]))


@pytest.mark.parametrize(
    "options",
    [
        {"learning_rat": 1e-4},
        {"learning_rate": -1},
        {"learning_rate": "fast"},
        {"per_device_train_batch_size": 0},
        {"gradient_accumulation_steps": 1.5},
        {"num_train_epochs": 0},
        {"adam_beta2": 1},
        {"label_smoothing_factor": 2},
        {"loss_type": "hinge"},
        {"eval_strategy": "epoch"},
        {"dataloader_drop_last": True, "per_device_train_batch_size": 12},
        {"save_dtype": "int8"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_before_training(tiny_model, tmp_path, options):
    text = json.dumps({"output_dir": str(tmp_path), **options})
    with pytest.raises(InputError, match=next(iter(options))):
        engine.Trainer(oracle.load(tiny_model()), oracle.dataset(ROWS), None, text)
