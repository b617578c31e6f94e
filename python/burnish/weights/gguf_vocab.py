"""Converts a tokenizer to GGUF's vocabulary. llama.cpp hard-codes its pre-tokenizers by name."""

import json
import re
from itertools import zip_longest
from typing import Any

import gguf
from gguf import TokenType

from burnish.console import note, warn
from burnish.data.errors import RowError
from burnish.data.formats.messages import Chat
from burnish.data.tokenize.batch_tokenizer import BatchTokenizer
from burnish.data.tokenize.chat_template import ChatRenderer
from burnish.errors import InputError
from burnish.tokenizer.backend import (
    LLAMA3_REGEX,
    PUNCTUATION_REGEX,
    TEKKEN_REGEX,
    WHITESPACE_REGEX,
    WORDS_REGEX,
)
from burnish.tokenizer.files import named_templates, special_affixes

SPACE = "\u2581"
# Keyed by the pre-tokenizer's steps, and BPE's ignore_merges.
PRE_TOKENIZERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((LLAMA3_REGEX, "bytes"), True): "llama-bpe",
    (
        (rf"{WORDS_REGEX}\p{{N}}{PUNCTUATION_REGEX}[\r\n]*{WHITESPACE_REGEX}", "bytes"),
        False,
    ): "qwen2",
    ((TEKKEN_REGEX, "bytes"), True): "tekken",
}
_PREPEND = {"type": "Prepend", "prepend": SPACE}
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_NO_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
_SAMPLE = "It's 1234 miles,  or so:\n\n    McCoy said \u201cau caf\u00e9\u201d."
_MAX_STOP_TOKENS = 3


def unsupported(what: str) -> InputError:
    return InputError(f"llama.cpp would tokenize text wrongly: {what}. Use the format hf.")


def flatten_steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        inner = stage.get("pretokenizers") or stage.get("normalizers") or []
        return [step for part in inner for step in flatten_steps(part)]
    return [stage] if stage else []


def step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return str(step["pattern"].get("Regex"))
    return str(step["type"])


def sample_text(tokenizer: Any, words: list[str]) -> str:
    """A test text that contains these added tokens, rendered as a chat if there is a template."""
    text = _SAMPLE + "".join(f" a {word} b{word}c" for word in words)
    if not tokenizer.chat_template:
        return text
    turns = (("user", text), ("assistant", _SAMPLE), ("user", _SAMPLE))
    messages = [{"role": role, "content": content} for role, content in turns]
    renderer = ChatRenderer(tokenizer, BatchTokenizer(tokenizer, False, False).special, note)
    try:
        return renderer.render(Chat([], {"tools": None}), messages, add_generation_prompt=True)
    except RowError as error:
        raise InputError(
            f"a GGUF file needs a template that renders a plain chat, but {error} Name another "
            "with chat_template_path."
        ) from error


class GgufVocab:
    """Has one entry for each row of the model's embedding."""

    def __init__(self, tokenizer: Any, vocab_size: int, stops: list[int]) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        parsed = json.loads(backend.to_str()) if backend else {"model": {}}
        model = parsed["model"]
        if model.get("type") != "BPE":
            raise unsupported("the tokenizer is not BPE")
        for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model[key]:
                raise unsupported(f"it lacks the tokenizer's {key}")
        self.tokenizer, self.merges = tokenizer, model["merges"]
        self.pre_tokenizer = None if model["byte_fallback"] else self.pre_tokenizer_name(parsed)
        supported = [{"type": "NFC"}] if self.pre_tokenizer else [_PREPEND, _REPLACE]
        if extra := [s["type"] for s in flatten_steps(parsed["normalizer"]) if s not in supported]:
            raise unsupported(f"it lacks the tokenizer's normalizer {extra[0]}")
        entries = {i: self.entry(token) for token, i in model["vocab"].items()}
        # Gemma lists runs of spaces as added tokens, but in text it is its merges that form them.
        added = [
            token
            for token in parsed["added_tokens"]
            if token["content"].strip(SPACE) or token["normalized"] or token["id"] not in entries
        ]
        for token in added:
            is_spaced = token["normalized"] and not self.pre_tokenizer
            entries[token["id"]] = (
                token["content"].replace(SPACE, " ") if is_spaced else token["content"],
                TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED,
            )
        if tokenizer.unk_token_id in entries and not self.pre_tokenizer:
            entries[tokenizer.unk_token_id] = (tokenizer.unk_token, TokenType.UNKNOWN)
        self.entries = [entries.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(vocab_size)]

        words = [entries[t["id"]][0] for t in added if not t["special"] and t["id"] < vocab_size]
        sample = sample_text(tokenizer, words)
        ids = tokenizer.encode(sample, add_special_tokens=False, verbose=False)
        if out_of_range := [entries[i][0] for i in ids if i >= vocab_size]:
            raise InputError(
                f"the model has no embedding for {out_of_range[0]!r}, which its prompts need. "
                "Name a template that uses the model's own tokens with chat_template_path."
            )
        if unused := [entries[i][0] for i in entries if i >= vocab_size]:
            note(
                f"the file lacks {len(unused)} tokens that the model has no embeddings for, such "
                f"as {unused[0]!r}."
            )
        simulated = {t["id"]: entries[t["id"]][0] for t in added}
        self.adds_space = self.space_prefix(parsed, simulated, sample, ids)
        self.bos_id, self.adds_eos = self.bos_and_eos(ids)
        self.stops = self.stop_ids(stops, ids)

    def space_prefix(
        self, parsed: dict[str, Any], added: dict[int, str], sample: str, expected: list[int]
    ) -> bool:
        """The `add_space_prefix` under which llama.cpp tokenizes the sample as training did.

        llama.cpp splits added tokens out of the raw text, whatever their flags. It then adds a
        space before every fragment or none, whereas a tokenizer may add one to the first only.
        """
        backend = self.tokenizer.backend_tokenizer
        tokens = [{"id": i, "content": t, "special": False, **_NO_FLAGS} for i, t in added.items()]
        copy = parsed | {"added_tokens": tokens, "padding": None, "truncation": None}
        copy["pre_tokenizer"] = parsed["pre_tokenizer"] if self.pre_tokenizer else None
        adds_by_default = not self.pre_tokenizer and self.tokenizer.tokenize("a")[0].startswith(
            SPACE
        )
        found = {}
        for adds in (True, False) if adds_by_default else (False,):
            steps = [] if self.pre_tokenizer else [_PREPEND] * adds + [_REPLACE]
            copy["normalizer"] = {"type": "Sequence", "normalizers": steps}
            simulated = type(backend).from_str(json.dumps(copy))
            if (ids := simulated.encode(sample, add_special_tokens=False).ids) == expected:
                return adds
            found[[a == b for a, b in zip_longest(ids, expected)].index(False)] = ids
        at = max(found)
        near = slice(max(at - 1, 0), at + 2)
        ours, theirs = (list(map(backend.id_to_token, i[near])) for i in (expected, found[at]))
        raise unsupported(f"it would find the tokens {theirs} where training had {ours}")

    def bos_and_eos(self, sample: list[int]) -> tuple[int | None, bool]:
        """The token that llama.cpp should prepend to each prompt, and whether it appends EOS.

        A chat is trained exactly as its template renders it. llama.cpp adds these tokens to chats
        too, and only avoids repeating a BOS that the template wrote.
        """
        before, after = special_affixes(self.tokenizer)
        if self.tokenizer.chat_template:
            after = []
            if before and before != sample[:1]:
                note("the chat template writes no BOS, so the file tells llama.cpp to add none.")
                before = []
        if len(before) > 1 or after not in ([], [self.tokenizer.eos_token_id]):
            raise unsupported("the tokenizer adds more special tokens than a BOS and an EOS")
        return next(iter(before), None), bool(after)

    def stop_ids(self, stops: list[int], sample: list[int]) -> list[int]:
        """EOS first, then the tokens that the template uses to end a turn, then the rest."""
        ends = [self.tokenizer.eos_token_id, *sorted(stops, key=lambda i: i not in sample)]
        ends = [i for i in dict.fromkeys(ends) if i is not None and i < len(self.entries)]
        if others := [self.entries[i][0] for i in ends[_MAX_STOP_TOKENS:]]:
            warn(f"GGUF holds three stop tokens. Give the server the others: {others}.")
        return ends[:_MAX_STOP_TOKENS]

    @staticmethod
    def pre_tokenizer_name(parsed: dict[str, Any]) -> str:
        steps = tuple(map(step_name, flatten_steps(parsed["pre_tokenizer"])))
        if name := PRE_TOKENIZERS.get((steps, bool(parsed["model"].get("ignore_merges")))):
            return name
        raise unsupported(f"the pre-tokenizer is none of {', '.join(PRE_TOKENIZERS.values())}")

    def entry(self, token: str) -> tuple[str, TokenType]:
        is_byte = not self.pre_tokenizer and re.fullmatch("<0x[0-9A-F]{2}>", token)
        return token, TokenType.BYTE if is_byte else TokenType.NORMAL

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self.tokenizer
        writer.add_tokenizer_model("gpt2" if self.pre_tokenizer else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer or "default")
        writer.add_token_list([token for token, _ in self.entries])
        writer.add_token_types([kind for _, kind in self.entries])
        if self.pre_tokenizer:
            # llama.cpp needs at least one merge. Byte-level BPE never produces this pair.
            writer.add_token_merges([" ".join(pair) for pair in self.merges] or ["\x01 \x01"])
        else:
            # Its SentencePiece tokenizer merges the pair whose result scores highest.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores(
                [-float(ranks.get(t, len(self.merges))) for t, _ in self.entries]
            )
            writer.add_add_space_prefix(self.adds_space)
        writer.add_add_bos_token(self.bos_id is not None)
        writer.add_add_eos_token(self.adds_eos)
        bos = tokenizer.bos_token_id if self.bos_id is None else self.bos_id
        special = [
            (writer.add_bos_token_id, bos),
            (writer.add_unk_token_id, tokenizer.unk_token_id),
            (writer.add_pad_token_id, tokenizer.pad_token_id),
            *zip(
                (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id),
                self.stops,
                strict=False,
            ),
        ]
        for add, token in special:
            if token is not None and token < len(self.entries):
                add(token)
        # If the file has no BOS, llama.cpp passes the template an arbitrary `bos_token`.
        unset = "{%- set bos_token = '' %}" * (tokenizer.bos_token is None)
        if templates := named_templates(tokenizer.chat_template):
            writer.add_chat_template(
                [
                    {"name": name, "template": unset * ("bos_token" in text) + text}
                    for name, text in templates.items()
                ]
            )
