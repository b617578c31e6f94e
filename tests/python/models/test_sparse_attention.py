"""Sparse attention, in the cases that test_zoo.py does not reach."""

import shutil

import layouts
import oracle
import pytest
import torch
from test_lora import peft_adapter, with_adapter
from test_zoo import IDS, ROWS, assert_matches

import burnish
from burnish.errors import InputError

SPARSE = ["deepseek_v32", "deepseek_v4"]


@pytest.mark.parametrize("top_k", [2, 110, 500])
@pytest.mark.parametrize("name", SPARSE)
def test_any_top_k_matches_transformers(tiny_model, name, top_k):
    assert_matches(tiny_model(name, index_topk=top_k))


@pytest.mark.parametrize("name", SPARSE)
def test_completions_that_share_a_prompt_are_scored_as_if_alone(tiny_model, tmp_path, name):
    folder, rows = tiny_model(name), layouts.rows_for("DPO", 4)
    trainer = layouts.make("DPO", str(folder), tmp_path, rows=rows, max_steps=1)
    trainer.train()
    theirs, tokenizer = oracle.reference(folder), trainer.processing_class
    for side in ("chosen", "rejected"):
        total = 0
        for row in rows:
            prompt = tokenizer(row["prompt"])["input_ids"]
            completion = [*tokenizer(row[side])["input_ids"], tokenizer.eos_token_id]
            logits = oracle.reference_forward(theirs, prompt + completion)[len(prompt) - 1 : -1]
            total += logits.log_softmax(1)[range(len(completion)), completion].sum().item()
        assert trainer.state.log_history[0][f"logps/{side}"] == pytest.approx(total / 4, rel=1e-5)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_8bit", "muon"])
@pytest.mark.parametrize("name", SPARSE)
def test_indexers_and_routing_tables_do_not_train(tiny_model, tmp_path, name, optim):
    model = oracle.load(tiny_model(name))
    before = {key: value.clone() for key, value in model.state_dict().items()}
    options = {"max_steps": 2, "weight_decay": 0.5, "learning_rate": 0.01, "optim": optim}
    oracle.train(model, oracle.dataset(ROWS), tmp_path, **options)
    for key, value in oracle.load(tmp_path).state_dict().items():
        is_frozen = ".indexer." in key or key.endswith(("tid2eid", "correction_bias"))
        if is_frozen or ".experts." not in key:
            assert torch.equal(value, before[key]) == is_frozen, key


def test_a_restacked_layer_keeps_its_kind_of_compression(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("deepseek_v4", num_hash_layers=0), tmp_path / "model")
    kinds = oracle.reference(model).config.layer_types
    oracle.edit_json(model / "config.json", ["layer_types"], compress_ratios=[0, 4, 128])
    slices = [{"sources": [{"model": str(model), "layer_range": s}]} for s in ([0, 2], [1, 3])]
    burnish.merge({"merge_method": "passthrough", "slices": slices}, tmp_path / "out")
    assert oracle.reference(tmp_path / "out").config.layer_types == kinds[:2] + kinds[1:]


def test_new_tokens_get_experts_and_old_ones_keep_theirs(tiny_model):
    model = burnish.AutoModelForCausalLM.from_pretrained(tiny_model("deepseek_v4"))
    before = model.native.logits(IDS)
    model.resize_token_embeddings(before.shape[1] + 3)
    assert oracle.distance(model.native.logits(IDS)[:, :-3], before) < 1e-6
    table = model.state_dict()["model.layers.0.mlp.gate.tid2eid"]
    assert all(len(set(row)) == 3 for row in table[-3:].tolist())


def test_lora_dropout_is_the_same_in_dense_and_sparse_mla(tiny_model, tmp_path):
    """Only the longest example's last token has more than top_k keys, and it has no target."""
    found = []
    for top_k in (132, 133):
        lora = {"target_modules": ["kv_b_proj"], "lora_dropout": 0.3}
        model = oracle.load(tiny_model("deepseek_v32", index_topk=top_k), lora=lora)
        oracle.train(
            model, oracle.dataset(ROWS), tmp_path / str(top_k), max_steps=2, learning_rate=0.05
        )
        found.append(oracle.gradients(model, oracle.dataset(ROWS))[1])
    oracle.assert_close(*found, 1e-3)


@pytest.mark.parametrize(
    ("name", "targets"), [("deepseek_v32", ["wk", "o_proj"]), ("deepseek_v4", ["q_b_proj"])]
)
def test_pefts_adapters_on_indexers_load_only_if_they_are_zero(tiny_model, tmp_path, name, targets):
    theirs = peft_adapter(tiny_model(name), tmp_path / "busy", target_modules=targets)
    with pytest.raises(InputError, match="changes the indexer"):
        with_adapter(tiny_model(name), tmp_path / "busy")
    for key, parameter in theirs.named_parameters():
        if ".indexer." in key and "lora_B" in key:
            parameter.data.zero_()
    theirs.save_pretrained(tmp_path / "idle")
    logits = with_adapter(tiny_model(name), tmp_path / "idle").logits(IDS[1:2])
    assert oracle.distance(logits, oracle.reference_forward(theirs, IDS[1])) < 1e-4
