"""Every code path tokenizes as the published tokenizer.json does, whatever transformers does."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import tiny
import tokenizer_kinds as kinds
import transformers
from hub_models import CHAT_MODEL, fetch
from tokenizers import AddedToken, Tokenizer, normalizers

from burnish import AutoProcessor, AutoTokenizer, GKDConfig, GKDTrainer, SFTConfig, SFTTrainer
from burnish.errors import InputError
from burnish.tokenizer.auto import tokenizer_files
from burnish.tokenizer.backend import TEKKEN_REGEX
from burnish.trainers.reward_model import RewardModel

TEXTS = kinds.random_texts(60)
TEXT = "Steps:\n\n1. Board the ferry at 1234"
ROWS = [{"text": TEXT}] * 8


def published_ids(folder, texts=TEXTS):
    return [e.ids for e in Tokenizer.from_file(f"{folder}/tokenizer.json").encode_batch(texts)]


def trainer_of(model, out, given=None, **options):
    args = SFTConfig(out, **{"max_steps": 1, "bf16": False} | options)
    return SFTTrainer(str(model), args, train_dataset=ROWS, processing_class=given)


def trained_ids(trainer):
    return trainer._train_data.tokens_of(0)[:-1]


@pytest.mark.parametrize("options", [{}, {"padding_side": "left"}], ids=str)
@pytest.mark.parametrize("kind", kinds.KINDS)
def test_ids_and_text_are_those_of_the_published_file(tmp_path, kind, options):
    folder = kinds.write(tmp_path, kind)
    tokenizer, expected = AutoTokenizer.from_pretrained(folder, **options), published_ids(folder)
    assert tokenizer(TEXTS)["input_ids"] == expected
    published = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tokenizer.batch_decode(expected) == published.decode_batch(expected, False)


def test_smollm2_keeps_its_digit_splitting():
    folder = fetch(CHAT_MODEL)
    assert AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"] == published_ids(folder)


def test_added_tokens_that_only_the_file_lists_are_kept(tmp_path):
    backend = kinds.by_digits()
    backend.add_tokens(["<tool>"])
    folder = kinds.write(tmp_path, "smollm", backend, added_tokens_decoder={})
    assert [AutoTokenizer.from_pretrained(folder).encode("a<tool>")] == published_ids(
        folder, ["a<tool>"]
    )


@pytest.mark.parametrize("config_fixes_it", [False, True])
def test_a_normalized_eos_is_still_a_token_after_a_word(tmp_path, config_fixes_it):
    backend = kinds.sentencepiece("legacy")
    folder = kinds.write(tmp_path, "llama2", backend)
    backend.add_special_tokens([AddedToken("</s>", normalized=True)])
    backend.save(str(folder / "tokenizer.json"))
    if not config_fixes_it:
        kinds.write(folder, "llama2", backend)
    assert published_ids(folder, ["late</s>"])[0][-1] != 2
    assert AutoTokenizer.from_pretrained(folder).encode("late</s>")[-1] == 2


@pytest.mark.parametrize(
    ("config", "options", "is_fixed"),
    [
        ({}, {}, True),
        ({}, {"padding_side": "left"}, True),
        ({}, {"fix_mistral_regex": False}, False),
        ({"backend": "tokenizers"}, {}, False),
    ],
    ids=str,
)
def test_tekken_gets_its_own_regex(tmp_path, config, options, is_fixed):
    backend = kinds.by_regex()
    backend.add_special_tokens([f"<SPECIAL_{i}>" for i in range(backend.get_vocab_size(), 1000)])
    folder = kinds.write(tmp_path, "llama3", backend, **config)
    tokenizer = AutoTokenizer.from_pretrained(folder, **options)
    assert (tokenizer.tokenize("1234") == list("1234")) == is_fixed
    saved = json.loads(tokenizer_files(tokenizer)["tokenizer.json"])["pre_tokenizer"]
    assert (saved["pretokenizers"][0]["pattern"]["Regex"] == TEKKEN_REGEX) == is_fixed


@pytest.mark.parametrize("kind", ["smollm", "llama2"])
def test_a_run_trains_on_the_published_ids_however_it_gets_its_tokenizer(
    tiny_model, tmp_path, kind
):
    base, text = kinds.model_with(tiny_model, tmp_path / "base", kind), f" {TEXT}"
    rebuilt = transformers.AutoTokenizer.from_pretrained(base)
    assert [rebuilt.encode(text)] != published_ids(base, [text])
    for given in (None, rebuilt, copy.deepcopy(AutoTokenizer.from_pretrained(base))):
        trainer = SFTTrainer(
            str(base), SFTConfig(tmp_path), train_dataset=[{"text": text}], processing_class=given
        )
        assert [trained_ids(trainer)] == published_ids(base, [text])
    assert [rebuilt.encode(text)] == published_ids(base, [text])


def test_the_callers_own_changes_are_kept(tiny_model, tmp_path, capsys):
    base = kinds.model_with(tiny_model, tmp_path / "base", "smollm")
    given = transformers.AutoTokenizer.from_pretrained(base, add_bos_token=True)
    given.backend_tokenizer.normalizer = normalizers.Lowercase()
    given.add_tokens(["<tool>"])
    tool = given.convert_tokens_to_ids("<tool>")
    ids = trained_ids(trainer_of(base, tmp_path / "out", given))
    assert ids == [1, *published_ids(base, [TEXT.lower()])[0]]
    assert given.encode("<tool>") == [1, tool]
    assert "warning: the tokenizer" not in capsys.readouterr().err
    spaced = transformers.AutoTokenizer.from_pretrained(base, add_prefix_space=True)
    trainer_of(base, tmp_path / "out", spaced)
    assert spaced.tokenize("ferry") == ["Ġferry"]
    assert "warning: the tokenizer's pre_tokenizer was changed" in capsys.readouterr().err


def test_another_models_tokenizer_object_is_rejected(tiny_model, tmp_path):
    base = kinds.model_with(tiny_model, tmp_path / "base", "smollm")
    with pytest.raises(InputError, match=r"processing_class lacks or renumbers.*pretrain"):
        trainer_of(base, tmp_path / "out", tiny.tokenizer())


def test_a_reward_model_reads_the_published_ids(tiny_model, tmp_path):
    base = kinds.model_with(tiny_model, tmp_path / "base", "smollm")
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    judge.save_pretrained(base)
    for given in (None, transformers.AutoTokenizer.from_pretrained(base)):
        assert RewardModel(base, given).tokenizer(TEXTS)["input_ids"] == published_ids(base)


def test_a_processor_reads_the_published_ids():
    from burnish.hub import fetch as small_files

    try:
        folder = small_files("HuggingFaceTB/SmolVLM-256M-Instruct")
    except InputError:
        pytest.skip("SmolVLM is not cached, and the hub does not give it")
    assert AutoProcessor.from_pretrained(folder).tokenizer(TEXTS)["input_ids"] == published_ids(
        folder
    )


def test_a_run_that_began_on_a_rebuilt_tokenizer_resumes_with_it(tiny_model, tmp_path):
    """Older checkpoints hold the files that transformers saves for its rebuilt tokenizer."""
    base, out = kinds.model_with(tiny_model, tmp_path / "base", "smollm"), tmp_path / "out"
    rebuilt = transformers.AutoTokenizer.from_pretrained(base)
    rebuilt.save_pretrained(tmp_path / "rebuilt")
    options = {"max_steps": 2, "save_steps": 1}
    first = trainer_of(base, out, tokenizer_name_or_path=str(tmp_path / "rebuilt"), **options)
    first.train()
    assert trained_ids(first) == rebuilt.encode(TEXT) != published_ids(base, [TEXT])[0]
    shutil.rmtree(out / "checkpoint-2")
    with pytest.raises(InputError, match="data"):
        trainer_of(base, out, **options).train(resume_from_checkpoint=True)
    again = trainer_of(base, out, tokenizer_name_or_path=str(out / "checkpoint-1"), **options)
    assert again.train(resume_from_checkpoint=True).global_step == 2


@pytest.mark.parametrize("option", ["new_tokens", "new_special_tokens", "object"])
@pytest.mark.parametrize(
    ("kind", "word"), [("smollm", "café"), ("smollm", "é"), ("mistral", "a\u2581b")]
)
def test_a_token_that_would_not_decode_to_itself_is_rejected(
    tiny_model, tmp_path, kind, word, option
):
    base = kinds.model_with(tiny_model, tmp_path / "base", kind)
    given, options = None, {option: [word]}
    if option == "object":
        given, options = transformers.AutoTokenizer.from_pretrained(base), {}
        given.add_tokens([word])
    with pytest.raises(InputError, match=f"{word!r} would be decoded as"):
        trainer_of(base, tmp_path / "out", given, **options)


@pytest.mark.parametrize("kind", ["smollm", "llama2", "mistral"])
def test_other_new_tokens_decode_to_themselves_and_split_no_known_word(tiny_model, tmp_path, kind):
    base = kinds.model_with(tiny_model, tmp_path / "base", kind)
    words = ["libtorch", "au café", "渡船"]
    known = ["er"] * (kind == "smollm")
    tokenizer = trainer_of(base, tmp_path / "out", new_tokens=words + known).processing_class
    for word in words:
        ids = tokenizer.encode(f"the {word} left", add_special_tokens=False)
        assert tokenizer.convert_tokens_to_ids(word) in ids
        assert tokenizer.decode(ids) == f"the {word} left"
    assert [tokenizer.encode(TEXT)] == published_ids(base, [TEXT])


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("llama", {}, None),
        ("qwen2", {}, "model_type"),
        ("llama", {"vocab_size": 300}, "vocab_size"),
    ],
)
def test_a_teacher_with_no_tokenizer_must_look_like_the_model(
    tiny_model, tmp_path, capsys, name, changes, named
):
    teacher = Path(shutil.copytree(tiny_model(name, **changes), tmp_path / "teacher"))
    (teacher / "tokenizer.json").unlink()
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]

    def make():
        given = {"teacher_model": str(teacher), "train_dataset": [{"messages": chat}]}
        return GKDTrainer(str(tiny_model()), args=GKDConfig(tmp_path / "out"), **given)

    if named:
        with pytest.raises(InputError, match=f"no tokenizer.*its {named} is"):
            make()
    else:
        make()
        assert "warning: teacher_model" in capsys.readouterr().err
