"""Multi-token prediction (MTP), against the layers that transformers drafts tokens with."""

import shutil

import layouts
import oracle
import pytest
import tiny
import torch
from mtp_models import as_published, with_mtp_layers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.functional import cross_entropy
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

from burnish.errors import InputError

ROWS = oracle.random_rows()
IDS = [ids for ids, _ in ROWS]
WEIGHT = 0.7


def losses_of(model, mtp_model):
    """For each depth, the summed loss over the number of targets."""
    sums = [0] * (1 + len(mtp_model.layers))
    for ids, labels in ((torch.tensor([ids]), torch.tensor(labels)) for ids, labels in ROWS):
        hidden = model.model(ids).last_hidden_state
        for depth in range(min(len(sums), len(labels) - 1)):
            if depth:
                positions = torch.arange(depth, len(labels))[None]
                hidden = mtp_model.forward_layer(
                    depth - 1, hidden[:, :-1], positions, None, input_ids=ids[:, depth:]
                )
            sums[depth] += cross_entropy(
                model.lm_head(hidden[0, :-1]), labels[depth + 1 :], reduction="sum"
            )
    return torch.stack(sums) / oracle.targets(ROWS)


@pytest.mark.parametrize(("name", "count"), [("deepseek_v3", 1), ("glm4_moe", 2)])
def test_the_loss_and_all_gradients_match(tiny_model, tmp_path, name, count):
    theirs, mtp_model = with_mtp_layers(tiny_model(name), tmp_path / "model", count)
    losses = losses_of(theirs, mtp_model)
    loss = losses[0] + WEIGHT * losses[1:].mean()
    loss.backward()
    wanted = oracle.unstack_experts({key: p.grad for key, p in theirs.named_parameters()})
    wanted |= as_published({key: p.grad for key, p in mtp_model.named_parameters()})
    model, data = oracle.load(tmp_path / "model", mtp=True), oracle.dataset(ROWS)
    assert not model.notices
    for options in ({}, {"micro_batch_tokens": 1, "gradient_checkpointing": True}):
        ours = oracle.gradients(model, data, mtp_loss_scaling_factor=WEIGHT, **options)
        assert ours[0] == pytest.approx(loss.item(), rel=1e-5)
        oracle.assert_close(ours[1], wanted)

    without_mtp = oracle.load(tiny_model(name))
    assert torch.equal(model.logits(IDS), without_mtp.logits(IDS))
    assert oracle.generate(model, IDS, max_new_tokens=3) == oracle.generate(
        without_mtp, IDS, max_new_tokens=3
    )
    run = oracle.train(model, data, tmp_path / "out", mtp_loss_scaling_factor=WEIGHT, max_steps=1)
    assert run["log"][0]["mtp_loss"] == pytest.approx(losses[1:].mean().item(), rel=1e-5)
    oracle.assert_same_bits(
        oracle.load(tmp_path / "out", mtp=True).state_dict(), model.state_dict()
    )


class HyperConnectionMtp(nn.Module):
    """transformers lacks V4's MTP module, but has its decoder layer and hyper-connection head."""

    def __init__(self, config):
        super().__init__()
        self.block = v4.DeepseekV4DecoderLayer(config, 0)
        self.block.mlp = v4.DeepseekV4SparseMoeBlock(config, 1)
        self.hc_head = v4.DeepseekV4HyperHead(config)
        hidden_size = config.hidden_size
        self.enorm, self.hnorm, self.norm = (
            nn.RMSNorm(hidden_size, config.rms_norm_eps) for _ in "ehn"
        )
        self.e_proj, self.h_proj = (nn.Linear(hidden_size, hidden_size, bias=False) for _ in "eh")

    def forward(self, streams, embedded, rotary):
        count = embedded.shape[1]
        positions = torch.arange(count)
        back = positions[:, None] - positions
        mask = torch.where(
            (back >= 0) & (back < self.block.self_attn.sliding_window), 0, -torch.inf
        )
        mixed = self.h_proj(self.hnorm(streams)) + self.e_proj(self.enorm(embedded))[:, :, None]
        streams = self.block(
            mixed,
            attention_mask={"sliding_attention": mask[None, None]},
            position_embeddings={"main": rotary(embedded, positions[None], "main")},
        )
        return self.norm(self.hc_head(streams))


def test_mtp_with_hyper_connections_matches_a_reference_implementation(tiny_model, tmp_path):
    def published(tensors):
        named = {f"model.mtp.0.{key.removeprefix('block.')}": t for key, t in tensors.items()}
        return oracle.unstack_experts(named, ("w1", "w3", "w2"))

    folder = shutil.copytree(tiny_model("deepseek_v4"), tmp_path / "model")
    theirs = oracle.reference(folder)
    mtp_layer = HyperConnectionMtp(theirs.config)
    tiny.randomize(mtp_layer, theirs.config)
    weights = {k.removeprefix("model."): v for k, v in published(mtp_layer.state_dict()).items()}
    weights |= load_file(folder / "model.safetensors")
    save_file({key: value.clone() for key, value in weights.items()}, tmp_path / "weights")
    (tmp_path / "weights").replace(folder / "model.safetensors")

    seen, loss = [], 0
    theirs.model.hc_head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    for ids, labels in ((torch.tensor([ids]), torch.tensor(labels)) for ids, labels in ROWS):
        loss += cross_entropy(theirs(ids).logits[0, :-1], labels[1:], reduction="sum")
        embedded = theirs.model.embed_tokens(ids[:, 1:])
        logits = theirs.lm_head(mtp_layer(seen[-1][:, :-1], embedded, theirs.model.rotary_emb))
        loss += WEIGHT * cross_entropy(logits[0, :-1], labels[2:], reduction="sum")
    (loss / oracle.targets(ROWS)).backward()
    found = {key: p.grad for key, p in theirs.named_parameters() if p.requires_grad}
    wanted = oracle.as_saved(theirs, found)
    wanted |= published({key: p.grad for key, p in mtp_layer.named_parameters()})
    model = oracle.load(folder, mtp=True)
    options = {"mtp_loss_scaling_factor": WEIGHT, "router_aux_loss_coef": 0}
    oracle.assert_close(oracle.gradients(model, oracle.dataset(ROWS), **options)[1], wanted)

    model.save(str(tmp_path / "saved"))
    oracle.assert_same_bits(oracle.reference(tmp_path / "saved").state_dict(), theirs.state_dict())
    oracle.assert_same_bits(
        oracle.load(tmp_path / "saved", mtp=True).state_dict(), model.state_dict()
    )


def test_mtp_layers_learn_from_scratch(tiny_model, tmp_path):
    options = {"from_scratch": True, "max_steps": 12, "learning_rate": 0.01}
    folder = str(tiny_model("deepseek_v32", index_topk=48))
    log = layouts.train("Pretrain", folder, tmp_path, mtp_loss_scaling_factor=0.3, **options)["log"]
    assert log[-1]["mtp_loss"] < 0.6 * log[0]["mtp_loss"]
    assert (
        "model.layers.2.self_attn.indexer.wk.weight" in oracle.load(tmp_path, mtp=True).state_dict()
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", {}, "not supported for mixtral"),
        ("glm4_moe", {"num_nextn_predict_layers": 0}, "num_nextn_predict_layers is 0"),
        ("glm4_moe", {}, "lacks the tensor model.layers.2."),
    ],
)
def test_a_model_without_mtp_layers_is_rejected(tiny_model, tmp_path, name, changes, message):
    folder = tiny_model(name, **changes)
    with pytest.raises(InputError, match=message):
        layouts.make("SFT", str(folder), tmp_path, mtp_loss_scaling_factor=0.1)
    with pytest.raises(InputError, match="mtp=True"):
        oracle.gradients(oracle.load(folder), oracle.dataset(ROWS), mtp_loss_scaling_factor=0.1)
