"""Long text is tokenized in windows, and gets the ids and offsets of the whole."""

import random
from functools import cache

import pytest
from chats import examples, reply, run, tokenizer_for, user
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from burnish.data import read_rows
from burnish.data.tokenize import long_text
from burnish.data.values import MAX_UNBROKEN
from burnish.errors import InputError

WORDS = ["the", "ferry", "leaves", "at", "nine", "harbour's", "don't", "Oban", "tideTable"]
WORDS += ["café", "e\u0301", "港口", "很平静", "नमस्ते"]
GAPS = [" "] * 12 + ["  ", "\n", "\n\n", " \n ", ", ", ". ", "。", "\t", "", "-", "🙂", "<turn>"]


def text_of(rng, size):
    """Words, with runs of one kind of character that are longer than an overlap."""
    parts = []
    while (size := size - 6) > 0:
        parts += [rng.choice(WORDS), rng.choice(GAPS)]
        if rng.random() < 0.01:
            run = rng.choice(["a", "ab", " ", "\n ", "7", "123", "=", "港", "\u0301"])
            parts.append(run * rng.randrange(1, 400))
    return "".join(parts)


def split_by(pattern):
    split = pre.Split(Regex(pattern), "isolated")
    return pre.Sequence([split, pre.ByteLevel(add_prefix_space=False, use_regex=False)])


SPACES = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
THREES = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
KINDS = {
    "byte level": ("BPE", None, pre.ByteLevel(add_prefix_space=True)),
    "digits in threes": ("BPE", normalizers.NFC(), split_by(THREES)),
    "digits from the right": ("BPE", None, split_by(r"\d{1,3}(?=(?:\d{3})*\b)|\s*\D+?\b")),
    "one word": ("BPE", SPACES, None),
    "metaspace": ("BPE", None, pre.Metaspace(prepend_scheme="first", split=False)),
    "unigram": ("Unigram", normalizers.NFKC(), pre.Metaspace()),
    "unigram of one word": ("Unigram", SPACES, None),
    "word pieces": ("WordPiece", normalizers.BertNormalizer(), pre.BertPreTokenizer()),
}


@cache
def tokenizer_of(kind):
    name, normalizer, pre_tokenizer = KINDS[kind]
    backend = Tokenizer(getattr(models, name)())
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    options = {
        "vocab_size": 300,
        "special_tokens": ["[UNK]", "<s>", "</s>"],
        "show_progress": False,
    }
    options |= {"unk_token": "[UNK]"} if name == "Unigram" else {}
    trainer = getattr(trainers, f"{name.replace('BPE', 'Bpe')}Trainer")(**options)
    backend.train_from_iterator([text_of(random.Random(i), 300) for i in range(30)], trainer)
    backend.add_special_tokens([AddedToken("<turn>", lstrip=True, rstrip=True)])
    ends = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), ends])
    return backend


class Counting:
    """Records the characters in each call of a tokenizer."""

    def __init__(self, backend):
        self.backend, self.model, self.calls = backend, backend.model, []

    def __getattr__(self, name):
        def call(given, **options):
            self.calls.append(len("".join(given)))
            return getattr(self.backend, name)(given, **options)

        return call


@pytest.fixture
def small(monkeypatch):
    for name, size in {"BATCH": 2000, "WINDOW": 300, "OVERLAP": 96}.items():
        monkeypatch.setattr(long_text, name, size)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", KINDS)
def test_windows_give_the_ids_and_offsets_of_the_whole_text(small, kind, seed):
    rng, backend = random.Random(seed), tokenizer_of(kind)
    texts = [text_of(rng, size) for size in (20, 9000, 0, 900, 900, 4000)]
    for special in (False, True):
        whole = backend.encode_batch(texts, add_special_tokens=special)
        assert long_text.encode_ids(backend, texts, special) == [encoding.ids for encoding in whole]
    for text, (ids, offsets) in zip(
        texts, long_text.encode_with_offsets(backend, texts), strict=True
    ):
        whole = backend.encode(text, add_special_tokens=False)
        assert (ids, list(map(tuple, offsets.tolist()))) == (whole.ids, whole.offsets)


@pytest.mark.parametrize("kind", KINDS)
def test_the_work_is_linear_and_each_call_is_bounded(small, kind):
    backend = Counting(tokenizer_of(kind))
    texts = ["the ferry leaves at nine. " * 2000, *["calm " * 100] * 30]
    long_text.encode_ids(backend, texts, True)
    assert sum(backend.calls) < 4 * len("".join(texts))
    if kind != "unigram of one word":  # which cannot be joined
        assert max(backend.calls) <= long_text.BATCH


def test_text_in_which_no_word_ends_is_rejected_with_its_location():
    unbroken = "a" * (MAX_UNBROKEN + long_text.WINDOW)
    chat = {"messages": [{"role": "user", "content": "first words " * 10**5 + unbroken}]}
    with pytest.raises(InputError, match=r"row 1: .* in which no word ends"):
        read_rows([{"text": "a"}, chat])
    assert len(read_rows([{"text": "a" * MAX_UNBROKEN + " and more" * 10**6}])) == 1


@pytest.mark.parametrize(
    ("row_format", "options"),
    [
        ("text", {"special_tokens_in_text": "escape"}),
        ("text", {}),
        ("chat", {}),
        ("chat", {"assistant_only_loss": True}),
    ],
)
def test_windows_keep_escapes_masks_and_one_bos(request, row_format, options):
    tokenizer = tokenizer_for("llama3")
    bos = [("<bos>", tokenizer.bos_token_id)]
    adds_bos = processors.TemplateProcessing("<bos> $A", special_tokens=bos)
    tokenizer.backend_tokenizer.post_processor = adds_bos
    text = "<bos>" + text_of(random.Random(0), 6000).replace(".", "<|eot_id|>")
    row = {"text": text} if row_format == "text" else {"messages": [user(text), reply(text)]}
    whole = examples(run([row], tokenizer, **options))
    assert whole[0][0].count(tokenizer.bos_token_id) == 1
    request.getfixturevalue("small")
    assert examples(run([row], tokenizer, **options)) == whole
