"""Runs DPO, KTO, GRPO and GKD through the engine and through TRL's trainers, on the same tokens."""

import itertools
import json
import math
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

import oracle
import pytest
import tiny
import torch

from burnish._native import engine

# A tenth of the vocabulary ends a completion, so that a random model's vary in length.
STOPS = list(range(240, tiny.VOCAB_SIZE))
DROPOUT = {"embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.1}
# With this epsilon Adam's step is near linear in the gradient, so weights show its scale too.
STEPS = {
    "adam_epsilon": 1.0,
    "learning_rate": 0.5,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
    "logging_steps": 1,
    "save_strategy": "no",
}
QUIET = pytest.mark.filterwarnings(
    "ignore:.*(experimental|gradient_checkpointing|pin_memory|fan_in_fan_out)"
)
BATCH = ("per_device_train_batch_size", "gradient_accumulation_steps")


def examples(*lengths, seed=0):
    """For each tuple of lengths, a random prompt and its completions."""
    rng = random.Random(seed)
    return [tuple([rng.randrange(STOPS[0]) for _ in range(n)] for n in row) for row in lengths]


# With the first prompt, one completion ends inside tiny.SHORT_CONTEXT and the other beyond it.
PAIRS = examples((25, 4, 19), (1, 9, 1), (70, 6, 6), (9, 1, 12), (4, 21, 8), (13, 7, 3))
ROWS = {
    "dpo": PAIRS,
    "kto": [(prompt, rejected) for prompt, _, rejected in PAIRS],
    "grpo": [(prompt,) for prompt, _, _ in PAIRS],
    "gkd": [(prompt, chosen) for prompt, chosen, _ in PAIRS],
}
LABELS = [True, False, True, True, False, True]


def high(completion_ids, **_):
    return [sum(ids) / len(ids) / 64 for ids in completion_ids]


def short(completion_ids, **_):
    return [None if ids[0] % 4 == 0 else -0.3 * len(ids) for ids in completion_ids]


class Models(NamedTuple):
    base: Path
    adapter: Path | None = None
    other: Path | None = None  # The teacher, or a reference that is not the starting model.

    def ours(self, dtype="float32", device="cpu"):
        model = engine.Model(str(self.base), dtype, device, exact=not self.adapter)
        if self.adapter:
            model.load_adapter(str(self.adapter))
        return model

    def theirs(self):
        model = oracle.reference(self.base)
        if self.adapter:
            import peft

            model = peft.PeftModel.from_pretrained(model, self.adapter, is_trainable=True)
        return model


def models(folder, lora=False, other=True, lora_dropout=0.0):
    """The model in `folder`, optionally a nonzero adapter, and a perturbed copy of the model."""
    moved, adapter = Path(f"{folder}-moved"), Path(f"{folder}-lora-{lora_dropout}")
    torch.manual_seed(0)
    if not moved.exists():
        model = oracle.reference(folder)
        for name, parameter in model.named_parameters():
            # Sharper logits are worse on random text, which lifts KTO's KL term above its floor.
            sharper = name.endswith(("model.norm.weight", "ln_f.weight"))
            parameter.data *= 1 + 0.25 * sharper + 0.05 * torch.randn_like(parameter)
        model.save_pretrained(moved)
    torch.manual_seed(0)
    if lora and not adapter.exists():
        import peft

        settings = {"r": 3, "lora_alpha": 3, "lora_dropout": lora_dropout, "task_type": "CAUSAL_LM"}
        config = peft.LoraConfig(target_modules="all-linear", **settings)
        model = peft.get_peft_model(oracle.reference(folder), config)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.1)
        model.save_pretrained(adapter)
    return Models(folder, adapter if lora else None, moved if other else None)


def prompts(rows, labels=(), max_length=0):
    """Row i is called "train.jsonl, line 101 + i"."""
    runs = [run for row in rows for run in row]
    return engine.PromptDataset(
        torch.tensor([token for run in runs for token in run], dtype=torch.int32),
        torch.tensor([0, *itertools.accumulate(map(len, runs))]),
        len(rows[0]) - 1,
        list(labels),
        torch.arange(101, 101 + len(rows)),
        "train.jsonl, line ",
        max_length,
    )


class Ours:
    """One `engine.Method`. `samples` has the arguments of every call of its `on_samples`."""

    def __init__(self, name, models, rows=None, *, labels=LABELS, max_length=0, **options):
        self.name, self.models, self.rows = name, models, rows or ROWS[name]
        self.labels = labels[: len(self.rows)] if name == "kto" else []
        self.max_length, self.samples = max_length, []
        self.rewards = options.pop("rewards", (high, short))
        where = options.pop("dtype", "float32"), options.pop("device", "cpu")
        hooks, held_out = options.pop("hooks", {}), options.pop("held_out", None)
        if name == "grpo":
            group = options.setdefault("num_generations", 3)
            options.setdefault("per_device_train_batch_size", group * len(self.rows))
            options.setdefault("max_completion_length", 12)
            extra = {"reward_names": [reward.__name__ for reward in self.rewards]}
        else:
            extra = {}
        if name in ("grpo", "gkd"):
            hooks = {"on_samples": self.on_samples, **hooks}
            extra["stop_token_ids"] = options.pop("stop_token_ids", STOPS)
            self.stops = extra["stop_token_ids"]
        if name == "gkd":
            options.setdefault("max_new_tokens", 12)
            hooks["teacher"] = Models(models.other).ours(*where)
        elif models.other:
            hooks |= {"load_reference": lambda: Models(models.other).ours(*where)}
            hooks |= {"own_reference": True}
        self.options, self.model = options, models.ours(*where)
        self.data = prompts(self.rows, self.labels, max_length)
        own = {k: v for k, v in options.items() if name == "grpo" or k not in BATCH} | extra
        self.method = engine.Method(name, self.model, self.data, held_out, json.dumps(own), **hooks)

    def on_samples(self, examples, completions, step, training):
        self.samples.append((examples, completions, step, training))
        scores = [reward(completion_ids=completions) for reward in self.rewards]
        return [[math.nan if score is None else score for score in row] for row in scores]

    def gradients(self, **options):
        return self.method.gradients(json.dumps(options))

    def train(self, folder, stop_at=None, **options):
        """Returns the run's result, with its `log`, `notices`, `weights` and their `moves`."""
        batch = {key: self.options[key] for key in BATCH if key in self.options}
        options = {"output_dir": str(folder), **STEPS, **batch, **options}
        before, log, notices = self.model.state_dict(), [], []
        trainer = engine.Trainer(self.method, json.dumps(options))
        result = trainer.train(lambda step: step["step"] != stop_at, log.append, notices.append)
        after = self.model.state_dict()
        moves = {name: (after[name] - before[name]).cpu() for name in before}
        return {**result, "log": log, "notices": notices, "weights": after, "moves": moves}


def padded(rows):
    """Prompt and completion, right-padded, with labels on the completion only."""
    columns = {
        "input_ids": ([p + a for p, a in rows], 0),
        "attention_mask": ([[1] * len(p + a) for p, a in rows], 0),
        "labels": ([[oracle.IGNORE] * len(p) + a for p, a in rows], oracle.IGNORE),
    }
    pad = torch.nn.utils.rnn.pad_sequence
    return {k: pad([*map(torch.tensor, v)], True, fill) for k, (v, fill) in columns.items()}


def trl_trainer(ours, rows=None, tokenizer=None, **changes):
    """TRL's trainer with the models, rows and options of `ours`, and what that has sampled."""
    import trl
    from datasets import Dataset
    from trl.trainer.utils import add_fused_lm_head

    name, rows, model = ours.name, rows or ours.rows, ours.models.theirs()
    other = ours.models.other and oracle.reference(ours.models.other)
    options = {"per_device_train_batch_size": len(rows), **STEPS, **ours.options, **changes}
    options |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    options |= {"output_dir": tempfile.gettempdir(), "disable_tqdm": True, "report_to": "none"}
    names = ("prompt_ids", "chosen_ids", "rejected_ids")[: len(rows[0])]
    columns = {key: [row[i] for row in rows] for i, key in enumerate(names)}
    if name == "grpo":
        recorded = iter(ours.samples)

        def replay(texts, _):
            examples, completions, *_ = next(recorded)
            assert [int(text) for text in texts] == examples
            ids = [rows[i][0] for i in examples]
            return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None}

        model.generation_config.eos_token_id = ours.stops
        columns = {"prompt": [str(i) for i in range(len(rows))]}
        options["shuffle_dataset"] = False
        extra = {"reward_funcs": list(ours.rewards), "rollout_func": replay}
    elif name == "gkd":
        import trl.experimental.gkd as trl

        options |= {"lmbda": 0.0, "seq_kd": False}
        options = {key: value for key, value in options.items() if key != "top_k"}
        extra = {"teacher_model": other}
        extra["data_collator"] = lambda batch: padded([tuple(row.values()) for row in batch])
    else:
        options["max_length"] = ours.max_length or None
        extra = {"ref_model": other}
    if name == "kto":
        ids, size = columns.pop("chosen_ids"), options["per_device_train_batch_size"]
        batches = [ids[i : i + size] for i in range(0, len(ids), size)]
        columns["KL_completion_ids"] = [a for b in batches for a in (b[-1], *b[:-1])]
        columns |= {"completion_ids": ids, "label": ours.labels}

    class Pretokenized(getattr(trl, f"{name.upper()}Trainer")):
        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

    trainer = Pretokenized(
        model=model,
        args=getattr(trl, f"{name.upper()}Config")(**options),
        train_dataset=Dataset.from_dict(columns),
        processing_class=tokenizer or tiny.tokenizer(),
        **extra,
    )
    if name == "grpo" and other:  # Its trainer has no argument for a reference.
        add_fused_lm_head(other, temperature=trainer.temperature)
        trainer.ref_model = other
    return trainer


def trainable(model):
    named = model.named_parameters()
    return {name.replace(".default.", "."): p for name, p in named if p.requires_grad}


def with_gradients(model, loss, **metrics):
    weights = trainable(model)
    found = torch.autograd.grad(loss, list(weights.values()))
    return {"loss": loss.item(), **metrics}, dict(zip(weights, found, strict=True))


def trl_gradients(trainer):
    """The metrics and gradients of its first step."""
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
    loss = trainer.compute_loss(trainer.model, batch)
    metrics = {key: values[0] for key, values in trainer._metrics["train"].items()}
    metrics.pop("num_tokens", None)  # It counts over the whole run.
    return with_gradients(trainer.model, loss, **metrics)


def trl_train(trainer):
    before = {name: p.detach().clone() for name, p in trainable(trainer.model).items()}
    trainer.train()
    moves = {name: p.detach() - before[name] for name, p in trainable(trainer.model).items()}
    return {"log": trainer.state.log_history[:-1], "moves": moves}


def completion_log_probs(model, prompt, completion, temperature=1.0):
    """From transformers' forward pass over just this prompt and completion."""
    logits = oracle.reference_forward(model, prompt + completion)[len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]


def assert_same_metrics(ours, theirs, tolerance=1e-4):
    """Ours has all that theirs has. Some are differences of sums near 100, rounded at 1e-5."""
    wanted = {
        key: value
        for key, value in theirs.items()
        if not any(word in key for word in ("time", "second", "memory", "epoch"))
    }
    found = {key: ours.get(key) for key in wanted}
    assert found == pytest.approx(wanted, rel=tolerance, abs=tolerance / 10)


def assert_same_step(ours, theirs, tolerance=1e-4):
    assert_same_metrics(ours[0], theirs[0], tolerance)
    oracle.assert_close({name: g.cpu() for name, g in ours[1].items()}, theirs[1], tolerance)


def assert_same_run(ours, theirs, tolerance=1e-4):
    assert len(ours["log"]) == len(theirs["log"]) > 1
    for our_line, their_line in zip(ours["log"], theirs["log"], strict=True):
        assert_same_metrics(our_line, their_line, tolerance)
    moved = {name: ours["moves"][name] for name in theirs["moves"]}
    assert not any(move.any() for name, move in ours["moves"].items() if name not in moved)
    oracle.assert_close(moved, theirs["moves"], tolerance)


def assert_micro_batching_invariant(name, tiny_model, folder, dropout, **options):
    """Runs that differ only in micro-batching or gradient checkpointing agree up to rounding."""
    pair = {
        "no": lambda: models(tiny_model("qwen2-window")),
        "full": lambda: models(tiny_model("gpt2", **DROPOUT)),
        "lora": lambda: models(tiny_model(), lora=True, lora_dropout=0.2),
    }[dropout]()

    def run(batch, tokens, recompute, disable_dropout=False):
        cut = dict(zip(BATCH, (batch, 6 // batch), strict=True))
        ours = Ours(name, pair, disable_dropout=disable_dropout, **cut, **options)
        speed = {"micro_batch_tokens": tokens, "gradient_checkpointing": recompute}
        return ours.train(folder / f"{batch}{tokens}{disable_dropout}", max_steps=3, **speed)

    whole = run(6, 4096, False)
    whole["moves"] = {name: move for name, move in whole["moves"].items() if move.any()}
    for layout in ((1, 4096, True), (2, 1, False), (3, 110, True)):
        assert_same_run(run(*layout), whole)
    steady = run(6, 4096, False, disable_dropout=True)["log"][0]["grad_norm"]
    assert (steady == pytest.approx(whole["log"][0]["grad_norm"], rel=1e-4)) == (dropout == "no")


def assert_matches_trl(ours, **changes):
    """Compares one step over all rows, and returns its metrics."""
    step = ours.gradients()
    assert_same_step(step, trl_gradients(trl_trainer(ours, **changes)))
    return step[0]


def counting_model(folder):
    """Saves a model that most often follows token t with t + 1, and whose padding is its EOS."""
    model = tiny.build("llama", pad_token_id=tiny.EOS)
    embedding = model.model.embed_tokens.weight.data
    model.lm_head.weight.data = 1.2 * torch.nn.functional.normalize(embedding).roll(1, 0)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 0.02
        layer.mlp.down_proj.weight.data *= 0.02
    model.save_pretrained(folder)
    return folder
