"""Exports compute what was trained, load in transformers, and report their drift."""

import json
import random
import shutil

import adapters
import layouts
import oracle
import peft
import pytest
import tiny
import torch
import yaml
from adapters import ALL, IDS, KINDS, LORA
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import burnish
from burnish._native import engine
from burnish.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
EVEN = {"hidden_size": 96, "intermediate_size": 160}
QUERY = "model.layers.0.self_attn.q_proj"


def logits_of(model, rows=IDS):
    with torch.no_grad():
        return torch.cat([oracle.reference_forward(model, ids) for ids in rows])


def served(folder):
    """Through compressed-tensors, where the folder is quantized."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def text_file(path, seed, rows=40):
    rng = random.Random(seed)
    words = ["red", "sky", "at", "night", "sailor", "delight"]
    lines = (json.dumps({"text": " ".join(rng.choices(words, k=20))}) for _ in range(rows))
    path.write_text("\n".join(lines))
    return str(path)


@pytest.mark.parametrize("kind", adapters.MERGEABLE)
def test_a_merged_adapter_computes_what_peft_does(tiny_model, tmp_path, kind):
    name, settings = KINDS[kind]
    theirs = adapters.from_peft(tiny_model(name), tmp_path / "adapter", settings)
    drift = burnish.export(tmp_path / "adapter", tmp_path / "out")["drift"]
    adapters.assert_same_logits(logits_of(oracle.reference(tmp_path / "out")), logits_of(theirs))
    assert drift["weight_error"] == 0
    assert drift["max_logit_difference"] < 1e-4


@pytest.mark.parametrize("name", tiny.ZOO)
def test_lora_merges_into_every_family(tiny_model, tmp_path, name):
    model = adapters.trained(tiny_model(name), tmp_path / "adapter", LORA | ALL)
    burnish.export(tmp_path / "adapter", tmp_path / "out", check_tokens=0)
    adapters.assert_same_logits(oracle.load(tmp_path / "out").logits(IDS), model.logits(IDS))


@pytest.mark.parametrize("name", ["llama-biases", "qwen3", "glm4"])
@pytest.mark.parametrize(
    ("quantization", "error"),
    [("int8", 0.01), ("w8a8", 0.01), ("fp8", 0.04), ("int4", 0.12), ("gptq", 0.3)],
)
def test_transformers_loads_a_quantized_export(tiny_model, tmp_path, name, quantization, error):
    base = tiny_model(name, **EVEN, head_dim=16)
    data = {"dataset_name": text_file(tmp_path / "a.jsonl", 0)} if quantization == "gptq" else {}
    result = burnish.export(base, tmp_path / "out", quantization=quantization, **data)
    assert 0 < result["drift"]["weight_error"] < error
    theirs, ours = logits_of(served(tmp_path / "out")), oracle.load(tmp_path / "out").logits(IDS)
    if quantization == "w8a8":  # Burnish rounds activations only in training and in the check.
        assert 0 < oracle.distance(ours, theirs) < 0.05
    else:
        adapters.assert_same_logits(ours, theirs)
    assert result["bytes"] < 0.6 * (base / "model.safetensors").stat().st_size


@pytest.mark.parametrize("quantization", ["int4", "w8a8"])
def test_the_reported_drift_is_that_of_the_served_model(tiny_model, tmp_path, quantization):
    base, data = tiny_model("llama", **EVEN), text_file(tmp_path / "held.jsonl", 1, rows=3)
    options = {"quantization": quantization, "eval_dataset_name": data}
    drift = burnish.export(base, tmp_path / "out", **options)["drift"]
    texts = [json.loads(line)["text"] for line in (tmp_path / "held.jsonl").open()]
    rows = [[*ids, tiny.EOS] for ids in tiny.tokenizer()(texts)["input_ids"]]
    before, after = (
        logits_of(served(folder), [ids[:-1] for ids in rows]).log_softmax(1)
        for folder in (base, tmp_path / "out")
    )
    expected = torch.tensor([token for ids in rows for token in ids[1:]])
    assert drift["tokens"] == len(expected)
    divergence = (before.exp() * (before - after)).sum(1).mean().item()
    # An activation near the middle between two levels may go to either.
    assert drift["kl_divergence"] == pytest.approx(divergence, rel=0.05)
    for key, log_probs in (("trained_perplexity", before), ("perplexity", after)):
        perplexity = torch.nn.functional.nll_loss(log_probs, expected).exp().item()
        assert drift[key] == pytest.approx(perplexity, rel=1e-3)
    card = (tmp_path / "out/README.md").read_text()
    shown = yaml.safe_load(card.split("```yaml")[2].split("```")[0])
    assert shown == pytest.approx(drift, rel=1e-3)


def test_gptq_drifts_less_than_rounding_to_nearest(tiny_model, tmp_path):
    data = {"dataset_name": text_file(tmp_path / "train.jsonl", 0)}
    data["eval_dataset_name"] = text_file(tmp_path / "held.jsonl", 1)
    nearest, gptq = (
        burnish.export(tiny_model("llama", **EVEN), tmp_path / code, quantization=code, **data)
        for code in ("int4", "gptq")
    )
    assert gptq["drift"]["kl_divergence"] < nearest["drift"]["kl_divergence"] / 2


@pytest.mark.parametrize(
    ("options", "is_lost"),
    [
        ({"dtype": "float32"}, False),
        ({"dtype": "bfloat16"}, True),
        ({"quantization": "int4"}, True),
    ],
    ids=str,
)
def test_a_change_that_rounding_erases_is_reported(tmp_path, capsys, options, is_lost):
    model = tiny.build("llama", **EVEN)
    model.get_submodule(QUERY).weight.data.fill_(1)
    model.to(torch.bfloat16).save_pretrained(tmp_path / "base")
    settings = {**LORA, "r": 1, "lora_alpha": 1, "target_modules": [QUERY]}
    theirs = adapters.from_peft(tmp_path / "base", tmp_path / "adapter", settings)
    for parameter in (p for p in theirs.parameters() if p.requires_grad):
        parameter.data.fill_(0.01)
    theirs.save_pretrained(tmp_path / "adapter")
    drift = burnish.export(tmp_path / "adapter", tmp_path / "out", **options)["drift"]
    assert drift["change_lost"] == pytest.approx(float(is_lost), abs=1e-3)
    assert ("of the trained change. Leave out" in capsys.readouterr().err) == is_lost
    if not is_lost:
        weight = load_file(tmp_path / "out/model.safetensors")[f"{QUERY}.weight"]
        assert (weight - 1 - 1e-4).abs().max() < 2**-23


def test_an_adapter_trained_with_zero_3_merges_correctly(ranks, tiny_model, tmp_path):
    size, layout = layouts.layout("d2 z3")
    given = {"lora": {"use_rslora": True}, "learning_rate": 0.05, **layout}
    ranks(size)(layouts.train, "SFT", str(tiny_model()), tmp_path / "adapter", **given)
    burnish.export(tmp_path / "adapter", tmp_path / "out")
    theirs = peft.PeftModel.from_pretrained(oracle.reference(tiny_model()), tmp_path / "adapter")
    ours = logits_of(oracle.reference(tmp_path / "out"))
    adapters.assert_same_logits(ours, logits_of(theirs))
    assert oracle.distance(ours, logits_of(oracle.reference(tiny_model()))) > 0.1


def test_an_export_includes_the_files_for_serving(tmp_path):
    """The base has a different EOS, no template, a large rope_theta, and unused embedding rows."""
    rope = {"rope_type": "default", "rope_theta": 500_000.0}
    base = tiny.save("llama", tmp_path / "base", rope_parameters=rope, eos_token_id=tiny.PAD)
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token, tokenizer.chat_template = "<|endoftext|>", None
    (base / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(base)
    (tmp_path / "own.jinja").write_text(tiny.CHATML)
    options = {"chat_template_path": str(tmp_path / "own.jinja"), "eos_token": "<|im_end|>"}
    layouts.make("SFT", base, tmp_path / "adapter", {}, layouts.rows_for("GKD"), **options).train()
    burnish.export(tmp_path / "adapter", tmp_path / "out")
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 500_000
    model, tokenizer = served(tmp_path / "out"), AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tiny.EOS in model.generation_config.eos_token_id
    assert tiny.EOS in config["eos_token_id"]
    assert (tokenizer.eos_token_id, tokenizer.chat_template) == (tiny.EOS, tiny.CHATML)
    assert len(model.lm_head.weight) == tiny.VOCAB_SIZE > len(tokenizer)


def assert_rejected(model, folder, match, **options):
    before = sorted(folder.parent.rglob("*"))
    with pytest.raises(InputError, match=match):
        burnish.export(model, folder, **options)
    assert sorted(folder.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda name, tensor: (name.replace("q_proj", "query"), tensor), "q_proj"),
        (lambda name, tensor: (name, tensor[:0]), "shape"),
        (lambda name, tensor: (name, tensor * torch.nan), "finite"),
    ],
    ids=["renamed", "empty", "nan"],
)
def test_a_corrupt_adapter_is_rejected(tiny_model, tmp_path, damage, named):
    adapters.from_peft(tiny_model(), tmp_path / "adapter", LORA)
    tensors = load_file(path := tmp_path / "adapter/adapter_model.safetensors")
    name = f"base_model.model.{QUERY}.lora_A.weight"
    other, tensor = damage(name, tensors.pop(name))
    save_file({**{key: value.clone() for key, value in tensors.items()}, other: tensor}, path)
    assert_rejected(tmp_path / "adapter", tmp_path / "out", named)


def test_an_adapter_for_another_base_is_rejected(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    adapters.trained(base, tmp_path / "adapter", LORA)
    oracle.train(oracle.load(base), oracle.dataset(adapters.ROWS), tmp_path / "tuned", max_steps=1)
    config = tmp_path / "adapter/adapter_config.json"
    oracle.edit_json(config, base_model_name_or_path=str(tmp_path / "tuned"))
    assert_rejected(tmp_path / "adapter", tmp_path / "out", "trained on other weights")
    burnish.export(tmp_path / "adapter", tmp_path / "allowed", allow_other_base=True)
    oracle.edit_json(config, base_model_name_or_path=str(tiny_model("llama", **EVEN)))
    assert_rejected(tmp_path / "adapter", tmp_path / "out", "shape", allow_other_base=True)


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [
        ("gpt2", {"quantization": "int8"}, "gpt2 model cannot be quantized"),
        ("qwen3_moe", {"quantization": "fp8"}, "has experts"),
        ("gpt2", {"format": "gguf"}, "cannot be written as GGUF"),
        ("deepseek_v3", {"quantization": "q8_0"}, "cannot be written as GGUF"),
        ("llama-gelu", {"format": "gguf"}, "this activation"),
        ("llama-longrope", {"format": "gguf"}, "longrope"),
        ("llama", {"quantization": "int4"}, "60 columns"),
        ("llama", {"quantization": "fp8", "group_size": 4}, "per-channel scales"),
        ("llama", {"quantization": "gptq"}, "dataset_name"),
        ("llama", {"quantization": "int4", "format": "gguf"}, "set format to hf"),
        ("llama", {"quantization": "q5_k"}, "Choose from"),
    ],
)
def test_unsupported_formats_are_rejected_up_front(tiny_model, tmp_path, name, options, named):
    assert_rejected(tiny_model(name), tmp_path / "out", named, **options)


def test_a_prefix_is_not_merged(tiny_model, tmp_path):
    adapters.from_peft(tiny_model(), tmp_path / "adapter", adapters.PREFIX)
    assert_rejected(tmp_path / "adapter", tmp_path / "out", "Serve it as an adapter")


def test_an_export_is_never_written_over_an_input(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    adapters.trained(base, tmp_path / "adapter", LORA)
    for folder in (base, tmp_path / "adapter", tmp_path):
        assert_rejected(tmp_path / "adapter", folder, "is an input", overwrite_output_dir=True)
    assert_rejected(tiny_model(), base, "not empty")


@pytest.mark.parametrize(
    ("name", "quantization", "named"),
    [
        ("adapter_config.json", None, "result of training"),
        ("checkpoint-3", None, "result of training"),
        ("model.gguf", None, "another format"),
        ("model.safetensors", "f16", "another format"),
    ],
)
def test_only_a_result_of_its_own_kind_is_replaced(tiny_model, tmp_path, name, quantization, named):
    (tmp_path / name).touch()
    assert_rejected(
        tiny_model(), tmp_path, named, quantization=quantization, overwrite_output_dir=True
    )


def test_an_out_of_range_stop_token_gives_a_warning(tiny_model, tmp_path, capsys):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    (base / "generation_config.json").write_text('{"eos_token_id": 279}')
    burnish.export(base, tmp_path / "out", check_tokens=0)
    assert "no embedding for the stop token 279" in capsys.readouterr().err


def test_an_earlier_export_is_replaced_atomically(tiny_model, tmp_path, monkeypatch):
    base, out = tiny_model("llama", **EVEN), tmp_path / "out"
    burnish.export(base, out, max_shard_size="100KB")
    earlier = {path: path.read_bytes() for path in out.iterdir()}
    template = out / "additional_chat_templates/tool_use.jinja"

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(engine, "compare_weights", interrupt)
        with pytest.raises(KeyboardInterrupt):
            burnish.export(base, out, quantization="int8", overwrite_output_dir=True)
    assert {path: path.read_bytes() for path in out.iterdir()} == earlier
    template.parent.mkdir()
    template.touch()
    burnish.export(base, out, quantization="int8", overwrite_output_dir=True)
    assert not template.exists()
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]


def test_the_command_reports_the_drift(burnish, tiny_model, tmp_path):
    words = ["export", "--model_name_or_path", tiny_model(), "--output_dir", tmp_path]
    result, err = burnish(*words, "--quantization", "int8", "--json")
    assert "KL divergence" in err
    assert result["stop_token_ids"] == [tiny.EOS]
    assert 0 < result["drift"]["kl_divergence"] < 1e-3
