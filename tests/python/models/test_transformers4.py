"""What Burnish saves loads in transformers 4.57 wherever its source did.

Most of these need BURNISH_TEST_TRANSFORMERS4 to name a folder that was made with:

    uv pip install --target FOLDER --no-deps \\
        transformers==4.57.6 tokenizers==0.22.2 'huggingface_hub<1'
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import oracle
import pytest
import tiny
import tokenizer_kinds as kinds
import torch
import transformers
import vision_models
from PIL import Image
from test_tokenizer_saving import OTHER, saved
from zoo import ZOO

import burnish
from burnish.hub import ModelSource
from burnish.models.processor import processor_files
from burnish.tokenizer.customize import add_tokens, configure_tokenizer

FACTORS = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4], "long_factor": [1.5, 2, 3, 5, 8]}
PHI3 = {**tiny.DECODER, "model_type": "phi3", "pad_token_id": None}
PHI3 |= {"original_max_position_embeddings": 32}


def in_transformers4(calls):
    if not (folder := os.environ.get("BURNISH_TEST_TRANSFORMERS4")):
        pytest.skip("BURNISH_TEST_TRANSFORMERS4 is not set")
    done = subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "support/transformers4.py"],
        input=json.dumps(calls, default=str),
        env=os.environ | {"PYTHONPATH": folder},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("is_older", [True, False])
def test_longrope_has_only_the_keys_that_phi3_allows(tmp_path, is_older):
    scaling = {"type": "longrope", **FACTORS}
    config = transformers.AutoConfig.for_model(**PHI3, rope_scaling=dict(scaling))
    base = tmp_path / "base"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    if is_older:
        oracle.edit_json(base / "config.json", ["rope_parameters"], rope_scaling=scaling)
    oracle.load(base).save(str(tmp_path / "out"))
    assert json.loads((tmp_path / "out/config.json").read_text())["rope_scaling"] == scaling
    ids = list(range(40))
    new, old = (oracle.reference(folder) for folder in (tmp_path / "out", base))
    assert torch.equal(oracle.reference_forward(new, ids), oracle.reference_forward(old, ids))


def in_v4_layout(fields):
    fields = dict(fields)
    if "text_config" in fields:
        tied = {key: fields[key] for key in fields.keys() & {"tie_word_embeddings"}}
        fields["text_config"] = in_v4_layout(fields["text_config"]) | tied
    if not (rope := fields.pop("rope_parameters", None)):
        return fields
    if "full_attention" in rope:
        fields["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    rope = dict(rope.get("full_attention", rope))
    fields |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if fields.get("model_type") in ("phi3", "olmo2", "deepseek_v3"):
        rope["type"] = rope.pop("rope_type")
    return fields | {"rope_scaling": None if [*rope.values()] == ["default"] else rope}


def test_every_family_computes_the_same_after_saving(tmp_path):
    configs = {name: tiny.config_fields(name) for name in (*tiny.MODELS, *ZOO)}
    configs |= {f"vlm-{name}": vision_models.config_of(name) for name in vision_models.MODELS}
    configs = {name: in_v4_layout(fields) for name, fields in configs.items()}
    configs["llama4_text"]["rope_scaling"] = configs["llama-llama3"]["rope_scaling"]
    configs["phi3-su"] = PHI3 | {"rope_scaling": {"type": "su", **FACTORS}}
    configs["olmo2-linear"] = configs["olmo2"] | {"rope_scaling": {"type": "linear", "factor": 2.0}}
    flat = dict(configs["vlm-qwen2_5_vl"])
    flat |= flat.pop("text_config") | {
        "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]}
    }
    configs["vlm-qwen2_5_vl-flat"] = flat
    made = in_transformers4(
        [("publish", tmp_path / name, fields) for name, fields in configs.items()]
    )
    assert {n: e for n, e in zip(configs, made, strict=True) if isinstance(e, str)} == {}
    names = [name for name, is_known in zip(configs, made, strict=True) if is_known]
    for name in names:
        model = burnish.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        model.save_pretrained(tmp_path / f"{name}.out")
        transformers.AutoConfig.from_pretrained(tmp_path / f"{name}.out")
    found = in_transformers4(
        [("logits", tmp_path / f"{n}{end}") for n in names for end in ("", ".out")]
    )
    for name, before, after in zip(names, found[::2], found[1::2], strict=True):
        assert isinstance(before, list) and isinstance(after, list), (name, before, after)
        # MiniMax's decay rates are computed again on saving, which may move their last bit.
        assert after == (pytest.approx(before, abs=1e-6) if name == "minimax" else before), name


def test_tokenizers_load_and_give_the_ids_of_training(tmp_path):
    texts, calls, expected = [*kinds.random_texts(30), "a libtorch <tool>"], [], []
    (tmp_path / "other.jinja").write_text(OTHER)
    for kind in ("smollm", "llama3", "llama2", "mistral", "deepseek", "qwen"):
        for case in ("unchanged", "changed", "object", "no files"):
            base = kinds.write(tmp_path / f"{kind} {case}", kind)
            tokenizer = burnish.AutoTokenizer.from_pretrained(base)
            if case in ("object", "no files"):
                tokenizer = transformers.AutoTokenizer.from_pretrained(base)
                tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"]})
                tokenizer.add_bos_token = kind == "llama3"
            if case == "changed":
                add_tokens(tokenizer, ["libtorch"], ["<tool>"])
                configure_tokenizer(tokenizer, str(tmp_path / "other.jinja"), "</s>")
            if case == "no files":
                shutil.rmtree(base)
            calls.append(("tokens", saved(tokenizer, tmp_path / f"{kind} {case}.out"), texts))
            ids = tokenizer(texts)["input_ids"]
            expected.append([ids, tokenizer.eos_token_id, tokenizer.chat_template])
    found = zip(calls, in_transformers4(calls), expected, strict=True)
    assert {call[1].name: str(a)[:200] for call, a, b in found if a != b} == {}


def test_a_processor_with_other_settings_loads(tmp_path):
    in_transformers4([])
    source = ModelSource.find("HuggingFaceTB/SmolVLM-256M-Instruct")
    processor = transformers.AutoProcessor.from_pretrained(source.folder, do_image_splitting=False)
    saved(processor.tokenizer, tmp_path)
    for name, content in processor_files(processor, source).items():
        (tmp_path / name).write_bytes(content)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a\n\n1"}]}]
    made = processor(text=processor.apply_chat_template(chat), images=[Image.new("RGB", (64, 64))])
    assert in_transformers4([("image_tokens", tmp_path)]) == [list(map(int, made.input_ids[0]))]
