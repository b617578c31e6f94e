"""Every family in the zoo computes what transformers computes, and reads and writes its files."""

import functools
import json
import re
import shutil
from pathlib import Path

import oracle
import pytest
import tiny
import torch
import transformers
import vision_models
from zoo import ZOO

from burnish._native import engine
from burnish.errors import InputError

ROWS = oracle.random_rows()
IDS = [ids for ids, _ in ROWS]
ROOT = Path(__file__).parents[3]
# One for each kernel that tiny.FAMILIES do not use.
UNUSUAL = [
    "deepseek_v3",
    "deepseek_v32",
    "deepseek_v4",
    "gemma2",
    "glm4",
    "gpt_oss",
    "minimax",
    "qwen3_next",
]


@functools.cache
def expected(folder):
    theirs = oracle.reference(folder)
    logits, loss, gradients = oracle.reference_step(theirs, ROWS)
    return logits, loss, oracle.as_saved(theirs, gradients)


def gradients(model, data=None, **options):
    return oracle.gradients(model, data or oracle.dataset(ROWS), router_aux_loss_coef=0, **options)


def assert_matches(folder, like=None, **options):
    logits, loss, wanted = expected(like or folder)
    model = oracle.load(folder)
    assert (model.logits(IDS) - logits).abs().max() <= 1e-4 * logits.abs().max()
    our_loss, ours = gradients(model, **options)
    assert our_loss == pytest.approx(loss, rel=1e-5)
    oracle.assert_close(ours, wanted)
    return model


def assert_decodes_as_it_trains(model):
    prompts = [IDS[3][:20], IDS[3][:20], IDS[2][:1], IDS[0], IDS[1][:11]]
    for prompt, completion in zip(
        prompts, oracle.generate(model, prompts, max_new_tokens=12, max_rows=3), strict=True
    ):
        logits = model.logits([prompt + completion])[len(prompt) - 1 : -1]
        picked = logits.gather(1, torch.tensor(completion)[:, None])[:, 0]
        assert len(completion) == 12
        assert (logits.amax(1) - picked).max() <= 1e-4 * logits.abs().max()


@pytest.mark.parametrize("name", ZOO)
def test_a_family_matches_transformers(tiny_model, tmp_path, name):
    """transformers runs the examples one at a time, and the engine packs them together."""
    model = assert_matches(tiny_model(name))
    assert_matches(tiny_model(name), micro_batch_tokens=1, gradient_checkpointing=True)
    assert_decodes_as_it_trains(model)

    source = oracle.reference(tiny_model(name))
    assert model.num_parameters() == source.num_parameters(only_trainable=True)
    model.save(str(tmp_path))
    saved = oracle.reference(tmp_path)
    oracle.assert_close(saved.state_dict(), source.state_dict(), 1e-6)
    oracle.assert_same_bits(oracle.load(tmp_path).state_dict(), model.state_dict())
    logits = [oracle.reference_forward(each, IDS[1]) for each in (saved, source)]
    assert oracle.distance(*logits) < 1e-5


@pytest.mark.parametrize("kernels", [*engine.available_kernels()[1:], "plain"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_every_instruction_set_matches_transformers(tiny_model, name, kernels):
    with oracle.kernels(kernels):
        assert_decodes_as_it_trains(assert_matches(tiny_model(name)))


@pytest.mark.parametrize("name", [*UNUSUAL, "cohere", "llama4_text", "olmo2"])
def test_bf16_is_as_near_to_fp32_as_that_of_transformers(tiny_model, name):
    """Rounding may change a token's experts, so all gradients are taken together."""
    theirs = oracle.reference(tiny_model(name)).bfloat16()
    theirs = oracle.as_saved(theirs, oracle.reference_step(theirs, ROWS)[2])
    _, ours = gradients(oracle.load(tiny_model(name), "bfloat16"), grad_accum_dtype="bf16")
    exact = expected(tiny_model(name))[2]
    ours, theirs, exact = (
        torch.cat([each[key].flatten() for key in exact]) for each in (ours, theirs, exact)
    )
    assert oracle.distance(ours, exact) < 1.5 * oracle.distance(theirs, exact)


@pytest.mark.parametrize("name", ["qwen3_next", "minimax", "deepseek_v32", "deepseek_v4"])
def test_recurrent_and_sparse_state_survives_kv_cache_compaction(tiny_model, name):
    model, prompts = oracle.load(tiny_model(name)), [IDS[0], IDS[0], IDS[5]]
    together = oracle.generate(model, prompts, max_new_tokens=70)
    for prompt, completion in zip(prompts, together, strict=True):
        assert (
            model.logits([prompt + completion])[len(prompt) - 1 : -1].argmax(1).tolist()
            == completion
        )


@pytest.mark.parametrize("name", [name for name in ZOO if "-" not in name])
def test_what_a_config_leaves_out_has_the_default_of_transformers(tmp_path, name):
    """Only sizes are given, and those of the defaults that would make the model large."""
    kept = (
        r"model_type|_token_id|.*(_size|_dim|_rank|_heads|_experts|hidden_layers|dropout)$|n_group"
    )
    fields = {key: value for key, value in tiny.config_fields(name).items() if re.search(kept, key)}
    fields |= {"num_hidden_layers": 4, "initializer_range": 0.2, "vocab_size": tiny.VOCAB_SIZE}
    fields |= {"head_dim": 16} if "seek" not in name else {"n_group": 4}
    fields |= {key: 16 for key in fields if key.endswith("experts") and "shared" not in key}
    if name == "glm4_moe":
        del fields["n_group"]
    if name == "deepseek_v4":
        del fields["n_group"], fields["qk_rope_head_dim"]
        fields |= {"head_dim": 16, "num_attention_heads": 8}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**fields)
    theirs = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    theirs.eval().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(fields))
    logits = oracle.load(tmp_path).logits([IDS[1]])
    assert oracle.distance(logits, oracle.reference_forward(theirs, IDS[1])) < 1e-4

    fresh = engine.Model.random(json.dumps(fields), 1).state_dict()
    for key, wanted in oracle.load(tmp_path).state_dict().items():
        if key.endswith("tid2eid"):  # transformers would send every token to the first expert.
            assert fresh[key].flatten().long().bincount().float().std() < 1
        elif wanted.std() == 0:
            assert torch.equal(fresh[key], wanted), key
        elif wanted.numel() > 400:
            assert fresh[key].std().item() == pytest.approx(wanted.std().item(), rel=0.2), key


def test_rope_per_layer_type_is_read_and_written_in_both_config_layouts(tiny_model, tmp_path):
    oracle.load(tiny_model("gemma3_text")).save(str(tmp_path))
    oracle.edit_json(tmp_path / "config.json", ["rope_parameters"])
    assert_matches(tmp_path, like=tiny_model("gemma3_text"))
    assert_matches(tmp_path)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "moe_layer_freq", 2),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "topk_group", 4),
        ("deepseek_v32", "q_lora_rank", None),
        ("deepseek_v32", "attention_dropout", 0.1),
        ("deepseek_v32", "index_head_dim", 4),
        ("deepseek_v32", "mlp_layer_types", ["dense"]),
        ("deepseek_v4", "n_shared_experts", 2),
        ("deepseek_v4", "norm_topk_prob", False),
        ("deepseek_v4", "scoring_func", "tanh"),
        ("deepseek_v4", "o_groups", 4),
        ("deepseek_v4", "hc_mult", 2**20),
        ("ernie4_5_moe", "use_bias", True),
        ("gemma3_text", "attn_logit_softcapping", 5.0),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "layer_types", ["full_attention", "linear_attention"]),
        ("mistral", "partial_rotary_factor", 0.5),
        ("mixtral", "router_jitter_noise", 0.1),
        ("mixtral", "hidden_act", "gelu"),
        ("mixtral", "num_experts_per_tok", 9),
        ("mixtral", "num_local_experts", 2**30),
        ("qwen3_next", "linear_num_key_heads", 3),
        ("qwen3_5_text", "attn_output_gate", False),
    ],
)
def test_an_unsupported_field_is_rejected_by_name(tiny_model, tmp_path, name, field, value):
    folder = shutil.copytree(tiny_model(name), tmp_path / "model")
    oracle.edit_json(folder / "config.json", **{field: value})
    with pytest.raises(InputError, match=field):
        oracle.load(folder)


def test_sizes_that_would_overflow_are_rejected(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model("mixtral"), tmp_path / "model")
    sizes = {"hidden_size": 2**31 - 1, "intermediate_size": 2**31 - 1, "head_dim": 8}
    oracle.edit_json(folder / "config.json", **sizes)
    with pytest.raises(InputError, match=r"experts.*more than 10\^15 weights. Correct the sizes"):
        oracle.load(folder)


def test_the_page_lists_every_family_with_what_it_has():
    page = (ROOT / "docs/models.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*?) \|$", page, re.MULTILINE)
    rows = [row for row in rows if row[0] != "model_type"]
    assert sorted(row[0] for row in rows) == sorted(f["model_type"] for f in engine.families())
    checkpoints = [name for row in rows for name in row[2].split(": ")[-1].split(", ")]
    assert len(set(checkpoints)) == len(checkpoints) >= 130
    for name, blocks, _ in rows:
        config_of = vision_models.config_of if name in vision_models.MODELS else tiny.config_fields
        fields = config_of(name)
        tensors = " ".join(engine.Model.random(json.dumps(fields), 0).state_dict())
        assert ("experts" in blocks.lower()) == (".experts." in tensors), name
        assert ("latent" in blocks.lower()) == ("kv_b_proj" in tensors), name
        has_scan = ".linear_attn." in tensors or ".self_attn.output_gate." in tensors
        assert ("linear attention" in blocks.lower()) == has_scan, name
