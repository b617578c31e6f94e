"""Runs the same rows through the engine and through transformers, and compares the two."""

import contextlib
import copy
import itertools
import json
import random
import re
import tempfile

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from burnish._native import engine

IGNORE = -100
ROUTING_ONLY = r"correction_bias$|\.indexer\."

# Some rows end inside one attention tile and some span several.
LENGTHS = (5, 71, 2, 31, 133, 18)


def random_rows(lengths=LENGTHS, seed=0):
    """(ids, labels) pairs. Up to half of each row is prompt, and a later span is masked too."""
    rng = random.Random(seed)
    rows = []
    for length in lengths:
        ids = [rng.randrange(256) for _ in range(length)]
        prompt = rng.randint(1, max(1, length // 2))
        masked = {*range(prompt), *range(3 * length // 4, 7 * length // 8)} - {length - 1}
        rows.append((ids, [IGNORE if i in masked else token for i, token in enumerate(ids)]))
    return rows


def targets(rows):
    return sum(label != IGNORE for _, labels in rows for label in labels[1:])


def dataset(rows, **options):
    """Row i is called "train.jsonl, line 101 + i", so that no other number is mistaken for it."""
    return engine.Dataset(
        torch.tensor([token for ids, _ in rows for token in ids], dtype=torch.int32),
        torch.tensor([label for _, labels in rows for label in labels], dtype=torch.int32),
        torch.tensor([0, *itertools.accumulate(len(ids) for ids, _ in rows)]),
        torch.arange(101, 101 + len(rows)),
        "train.jsonl, line ",
        json.dumps(options),
    )


def load(folder, dtype="float32", lora=None, device="cpu", mtp=False):
    model = engine.Model(str(folder), dtype, device, exact=lora is None, mtp=mtp)
    if lora is not None:
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 5, **lora}
        model.add_adapter(json.dumps(config), 0)
    return model


def gradients(model, data, **options):
    return engine.gradients(model, data, json.dumps(options))


def train(model, data, folder, stop_at=None, evaluation=None, **options):
    """Returns the run's result, with its `log` lines and its `notices`."""
    options = {"output_dir": str(folder), "logging_steps": 1, **options}
    log, notices = [], []
    trainer = engine.Trainer(model, data, evaluation, json.dumps(options))
    result = trainer.train(lambda step: step["step"] != stop_at, log.append, notices.append)
    return {**result, "log": log, "notices": notices}


def generate(model, prompts, **options):
    return model.generate(prompts, json.dumps({"temperature": 0, "top_k": 0, **options}))


@contextlib.contextmanager
def kernels(name):
    before = engine.machine()["kernels"]
    engine.use_kernels(name)
    try:
        yield
    finally:
        engine.use_kernels(before)


def reference(folder):
    """transformers' model, which must have used every tensor in the folder and lacked none."""
    model, problems = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(problems.values()), problems
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not re.search(ROUTING_ONLY, name)
    return model.eval()


def reference_forward(model, ids):
    # Dynamic RoPE remembers the longest row that it has met, until it meets a short one.
    if "dynamic" in str(getattr(model.config, "rope_parameters", "")):
        model(torch.tensor([ids[:1]]))
    return model(torch.tensor([ids])).logits[0]


def reference_step(model, rows):
    """Logits, loss and gradients, with the rows run one at a time."""
    logits = [reference_forward(model, ids) for ids, _ in rows]
    predictions = torch.cat([row[:-1] for row in logits])
    wanted = torch.tensor([label for _, labels in rows for label in labels[1:]])
    loss = torch.nn.functional.cross_entropy(predictions, wanted)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    found = torch.autograd.grad(loss, list(trained.values()))
    names = [name.replace(".default.", ".") for name in trained]
    return torch.cat(logits).detach(), loss.item(), dict(zip(names, found, strict=True))


def unstack_experts(tensors, matrices=("gate_proj", "up_proj", "down_proj")):
    """With a tensor for each matrix of each expert."""
    apart = {}
    for name, tensor in tensors.items():
        module, _, stack = name.rpartition(".")
        if not module.endswith(".experts"):
            apart[name] = tensor
            continue
        names = matrices[:2] if stack == "gate_up_proj" else matrices[2:]
        for expert, both in enumerate(tensor):
            for matrix, part in zip(names, both.chunk(len(names)), strict=True):
                apart[f"{module}.{expert}.{matrix}.weight"] = part
    return apart


def as_saved(model, tensors):
    """Tensors that are named and shaped like parameters, as transformers would save those."""
    if model.config.model_type == "deepseek_v4":  # Burnish keeps its modules' names.
        return unstack_experts(tensors, ("w1", "w3", "w2"))
    holder = copy.deepcopy(model)
    for value in holder.state_dict(keep_vars=True).values():
        value.data = torch.full_like(value, torch.nan)
    for name, value in tensors.items():
        holder.get_parameter(name).data = value
    with tempfile.TemporaryDirectory() as folder:
        holder.save_pretrained(folder)
        saved = load_file(f"{folder}/model.safetensors")
    return {name: value.clone() for name, value in saved.items() if not value.isnan().all()}


def distance(ours, theirs):
    """The error's norm over the tensor's norm."""
    assert ours.shape == theirs.shape
    error = (ours.double() - theirs.double()).norm()
    return (error / theirs.double().norm().clamp(min=1e-30)).item()


def assert_close(ours, theirs, tolerance=1e-4):
    """The two have the same names, and each tensor is within `tolerance` of its counterpart."""
    assert ours.keys() == theirs.keys()
    distances = {name: distance(ours[name], theirs[name]) for name in theirs}
    far = {name: value for name, value in distances.items() if not value <= tolerance}
    assert not far, far


def assert_same_bits(ours, theirs):
    assert ours.keys() == theirs.keys()
    different = [name for name in theirs if not torch.equal(ours[name], theirs[name])]
    assert not different, different


def edit_json(path, remove=(), **changes):
    content = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: content[key] for key in content if key not in remove}))
