"""A tokenizer's files are saved unchanged, or with the smallest possible edit."""

import json
import shutil

import oracle
import pytest
import tiny
import tokenizer_kinds as kinds
import transformers
from tokenizers import Tokenizer

import burnish
from burnish import AutoProcessor, AutoTokenizer, LoraConfig, SFTConfig, SFTTrainer
from burnish.errors import InputError
from burnish.hub import ModelSource
from burnish.models.processor import processor_files
from burnish.tokenizer.auto import tokenizer_files

NAMES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
TEXTS = kinds.random_texts(30)
OTHER = kinds.CHATML.replace("<|im_end|>", "</s>")


def read(path):
    return json.loads(path.read_text())


def differing(folder, base):
    return {name for name in NAMES if (folder / name).read_bytes() != (base / name).read_bytes()}


def changed_keys(folder, base, name):
    new, old = read(folder / name), read(base / name)
    return {key for key in new | old if new.get(key) != old.get(key)}


def train(base, out, given=None, lora=None, **options):
    args = SFTConfig(out, max_steps=1, bf16=False, **options)
    rows = [{"text": "the ferry"}]
    trainer = SFTTrainer(
        str(base), args, train_dataset=rows, processing_class=given, peft_config=lora
    )
    trainer.train()
    return trainer


def saved(tokenizer, folder):
    for name, content in tokenizer_files(tokenizer).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("loader", [AutoTokenizer, transformers.AutoTokenizer], ids=["ours", "hf"])
@pytest.mark.parametrize("kind", kinds.KINDS)
def test_an_unchanged_tokenizer_has_its_own_files(tmp_path, kind, loader):
    base = kinds.write(tmp_path, kind)
    files = tokenizer_files(loader.from_pretrained(base))
    assert files == {name: (base / name).read_bytes() for name in NAMES}


def test_runs_checkpoints_exports_and_merges_keep_the_files(tiny_model, tmp_path):
    base = kinds.model_with(tiny_model, tmp_path / "base", "smollm")
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/tool_use.jinja").write_text("tools")
    (base / "chat_template.jinja").write_text(kinds.CHATML)
    assert train(base, tmp_path / "full").processing_class.pad_token == "<|im_end|>"
    train(base, tmp_path / "lora", lora=LoraConfig())  # with the tokenizer's files from the cache
    burnish.export(tmp_path / "lora", tmp_path / "export", check_tokens=0)
    models = [{"model": str(m), "parameters": {"weight": 1}} for m in (base, tmp_path / "full")]
    burnish.merge({"merge_method": "linear", "models": models}, tmp_path / "merge")
    for name in ("full", "full/checkpoint-1", "lora", "export", "merge"):
        assert not differing(tmp_path / name, base)
        assert (tmp_path / name / "additional_chat_templates/tool_use.jinja").read_text() == "tools"


@pytest.mark.parametrize("kind", ["smollm", "llama3", "llama2"])
def test_a_change_edits_only_the_affected_files(tiny_model, tmp_path, kind):
    base = kinds.model_with(tiny_model, tmp_path / "base", kind)
    (tmp_path / "other.jinja").write_text(OTHER)

    out = tmp_path / "template"
    train(base, out, chat_template_path=tmp_path / "other.jinja", eos_token="</s>")
    assert "tokenizer.json" not in differing(out, base)
    assert changed_keys(out, base, NAMES[1]) == {"chat_template", "eos_token"}
    assert changed_keys(out, base, NAMES[2]) == {"eos_token"}
    loaded = transformers.AutoTokenizer.from_pretrained(out)
    assert (loaded.chat_template, loaded.eos_token) == (OTHER, "</s>")

    out = tmp_path / "tokens"
    trainer = train(base, out, new_tokens=["libtorch"], new_special_tokens=["<tool>"])
    assert changed_keys(out, base, NAMES[0]) == {"added_tokens"}
    assert changed_keys(out, base, NAMES[1]) == {"added_tokens_decoder"}
    texts = [*TEXTS, "a libtorch <tool>"]
    ids = trainer.processing_class(texts)["input_ids"]
    assert [e.ids for e in Tokenizer.from_file(str(out / NAMES[0])).encode_batch(texts)] == ids
    assert AutoTokenizer.from_pretrained(out)(texts)["input_ids"] == ids


@pytest.mark.parametrize("has_files", [True, False])
def test_an_objects_changes_are_saved_in_keys_that_transformers_4_reads(tmp_path, has_files):
    base = kinds.write(tmp_path / "base", "smollm")
    given = transformers.AutoTokenizer.from_pretrained(base, padding_side="left")
    given.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<tool>"]})
    given.add_bos_token = True
    given.chat_template = {"default": OTHER, "rag": "documents"}
    if not has_files:
        shutil.rmtree(base)
    out = saved(given, tmp_path / "out")
    config = read(out / NAMES[1])
    assert config["tokenizer_class"] == (
        "GPT2Tokenizer" if has_files else "PreTrainedTokenizerFast"
    )
    assert config["additional_special_tokens"] == ["<tool>"] and config["add_bos_token"]
    assert "extra_special_tokens" not in config
    loaded, texts = AutoTokenizer.from_pretrained(out), [*TEXTS, "<tool>"]
    assert loaded(texts, padding=True) == given(texts, padding=True)
    assert (loaded.chat_template, loaded.pad_token) == (given.chat_template, "<pad>")


def test_an_adapter_names_the_class_that_its_bases_config_implied(tiny_model, tmp_path):
    base = shutil.copytree(tiny_model("gpt2"), tmp_path / "base")
    (base / NAMES[1]).write_text('{"model_max_length": 256}')
    train(base, tmp_path / "full")
    assert (tmp_path / "full" / NAMES[1]).read_text() == '{"model_max_length": 256}'
    train(base, tmp_path / "lora", lora=LoraConfig())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "lora").eos_token_id == tiny.PAD


def test_no_saved_file_refers_to_code_or_files_that_are_not_copied(tmp_path):
    code = {"AutoTokenizer": ["tokenization_own.OwnTokenizer", None]}
    config = {"auto_map": code, "tokenizer_class": "OwnTokenizer"}
    base = kinds.write(tmp_path / "base", "llama3", **config)
    (base / "config.json").write_text('{"model_type": "ernie4_5"}')
    kinds.by_digits().save(str(base / "tokenizer.4.0.0.json"))
    oracle.edit_json(base / NAMES[1], fast_tokenizer_files=["tokenizer.4.0.0.json"])
    out = saved(AutoTokenizer.from_pretrained(base), tmp_path / "out")
    assert read(out / NAMES[1]).keys().isdisjoint({"auto_map", "fast_tokenizer_files"})
    assert read(out / NAMES[1])["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert (out / NAMES[0]).read_bytes() == (base / "tokenizer.4.0.0.json").read_bytes()


def test_a_templates_name_cannot_lead_out_of_the_folder():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = {"default": OTHER, "../../up": OTHER}
    with pytest.raises(InputError, match="plain name"):
        tokenizer_files(tokenizer)


def test_a_merge_takes_the_template_of_the_fine_tunes_where_the_base_has_none(tiny_model, tmp_path):
    base = kinds.model_with(tiny_model, tmp_path / "base", "smollm", chat_template=None)
    tuned = kinds.model_with(tiny_model, tmp_path / "tuned", "smollm")
    models = [{"model": str(tuned), "parameters": {"weight": 1}}]
    recipe = {"merge_method": "task_arithmetic", "base_model": str(base), "models": models}
    burnish.merge(recipe, tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == kinds.CHATML


@pytest.fixture
def legacy_vlm(vision_model, tmp_path):
    """A vision-language model whose processor files are in transformers 4's layout."""
    base = shutil.copytree(vision_model("qwen2_5_vl"), tmp_path / "base")
    whole, template = read(base / "processor_config.json"), base / "chat_template.jinja"
    limits = {"min_pixels": 64, "max_pixels": 2000, "processor_class": whole["processor_class"]}
    (base / "preprocessor_config.json").write_text(json.dumps(whole["image_processor"] | limits))
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    for path in (template, base / "processor_config.json"):
        path.unlink()
    return base


def test_a_processors_files_keep_their_layout(legacy_vlm, tmp_path):
    name, source = "preprocessor_config.json", ModelSource.find(legacy_vlm)
    processor = transformers.AutoProcessor.from_pretrained(legacy_vlm)
    assert processor_files(processor, source) == {name: (legacy_vlm / name).read_bytes()}
    processor.image_processor.size = {"shortest_edge": 64, "longest_edge": 256}
    train(legacy_vlm, tmp_path / "out", processor)
    assert changed_keys(tmp_path / "out", legacy_vlm, name) == {"size", "max_pixels"}
    assert not (tmp_path / "out/processor_config.json").exists()
    loaded = AutoProcessor.from_pretrained(tmp_path / "out")
    assert loaded.image_processor.size["longest_edge"] == 256
    assert loaded.video_processor.size["longest_edge"] == 2000
    assert loaded.chat_template == processor.chat_template


def test_an_export_with_another_template_keeps_its_processor_and_serves_it(legacy_vlm, tmp_path):
    (tmp_path / "other.jinja").write_text(OTHER)
    options = {"chat_template_path": tmp_path / "other.jinja", "check_tokens": 0}
    burnish.export(legacy_vlm, tmp_path / "out", **options)
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "out").chat_template == OTHER
