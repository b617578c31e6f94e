"""Tokenizer folders laid out as transformers 4 saved them, which is how most are published."""

import json
import random
import shutil

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from burnish.tokenizer.backend import LLAMA3_REGEX

SPACE = "\u2581"
SPECIALS = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
CORPUS = [
    "user assistant Steps:\n\n1. Board the ferry at 1234 or 2024, don't be late.",
    "It's 12 miles,  or so:\n\n    McCoy said the other harbour was calm today.",
] * 4
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 640}


def byte_level(*steps, ignore_merges=False):
    """Its merges cross the pre-tokenizers' splits, so that a missing step changes the ids."""
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    backend.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    backend.decoder = decoders.ByteLevel()
    return backend


def by_digits():
    digits = pre_tokenizers.Digits(individual_digits=True)
    return byte_level(digits, pre_tokenizers.ByteLevel(add_prefix_space=False))


def by_regex():
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(LLAMA3_REGEX), "isolated")
    return with_bos(byte_level(split, bytes_, ignore_merges=True))


def sentencepiece(prefix):
    """`prefix` is Metaspace's scheme, or `legacy` for Llama 2's normalizer."""
    backend = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(special_tokens=SPECIALS + bytes_, show_progress=False)
    backend.train_from_iterator(CORPUS, trainer)
    parsed = json.loads(backend.to_str())
    parsed |= {"added_tokens": parsed["added_tokens"][: len(SPECIALS)], "pre_tokenizer": None}
    backend = Tokenizer.from_str(json.dumps(parsed))
    if prefix == "legacy":
        steps = [normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=prefix, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    return with_bos(backend)


def with_bos(backend):
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


def stripping():
    backend = by_digits()
    backend.add_special_tokens([AddedToken("<|im_end|>", rstrip=True, normalized=False)])
    return backend


# The tokenizer_class of each, and a function that builds its backend.
KINDS = {
    "smollm": ("GPT2Tokenizer", by_digits),
    "llama3": ("PreTrainedTokenizerFast", by_regex),
    "llama2": ("LlamaTokenizer", lambda: sentencepiece("legacy")),
    "mistral": ("LlamaTokenizer", lambda: sentencepiece("first")),
    "deepseek": ("LlamaTokenizerFast", by_regex),
    "qwen": ("Qwen2Tokenizer", stripping),
    "neox": ("GPTNeoXTokenizer", by_regex),
}


def write(folder, kind, backend=None, /, **config):
    name, make = KINDS[kind]
    backend = backend or make()
    folder.mkdir(exist_ok=True)
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "<|im_end|>", "unk_token": "<unk>"}
    special |= {"pad_token": "</s>"} if kind in ("qwen", "neox") else {}
    added = {i: t.__getstate__() for i, t in backend.get_added_tokens_decoder().items()}
    fields = {"tokenizer_class": name, "chat_template": CHATML, "added_tokens_decoder": added}
    fields |= {"add_bos_token": backend.post_processor is not None, **special, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(fields, indent=1))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    return folder


def model_with(tiny_model, folder, kind, backend=None, **config):
    shutil.copytree(tiny_model("llama", **SIZES, eos_token_id=4), folder)
    return write(folder, kind, backend, **config)


def random_texts(count, seed=0):
    rng, pieces = random.Random(seed), [*" ".join(CORPUS[:2]).split(" "), *SPECIALS[1:]]
    pieces += [" ", " ", "  ", "\n", "\n\n", "7", "é", "🙂"]
    return ["".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(count)]
