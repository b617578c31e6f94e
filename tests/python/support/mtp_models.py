"""Adds MTP layers to a tiny model."""

import copy
import shutil

import oracle
import tiny
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel


def as_published(tensors):
    renamed = {}
    for key, value in tensors.items():
        if key.startswith("layers."):
            _, depth, rest = key.split(".", 2)
            rest = rest.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
            renamed[f"model.layers.{2 + int(depth)}.{rest}"] = value
    return oracle.unstack_experts(renamed)


def with_mtp_layers(source, folder, count):
    """transformers' model and its predictors, which are also written into `folder`."""
    model = oracle.reference(source)
    config = copy.deepcopy(model.config)
    config.first_k_dense_replace = 0
    if hasattr(config, "mlp_layer_types"):
        config.mlp_layer_types = ["sparse"] * 2
    model.config.get_mtp_config = lambda: config
    mtp = MtpModel(model, count).eval()
    tiny.randomize(mtp.layers, config)
    weights = as_published(mtp.state_dict())
    weights["model.layers.2.embed_tokens.weight"] = model.model.embed_tokens.weight.detach()
    weights["model.layers.2.shared_head.head.weight"] = model.lm_head.weight.detach()
    weights |= load_file(source / "model.safetensors")
    shutil.copytree(source, folder)
    save_file({key: value.clone() for key, value in weights.items()}, folder / "model.safetensors")
    oracle.edit_json(folder / "config.json", num_nextn_predict_layers=count)
    return model, mtp
