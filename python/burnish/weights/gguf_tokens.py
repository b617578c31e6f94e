"""Describes a tokenizer as llama.cpp needs it, which knows the ways to split text by name."""

import json
import re
from typing import Any

import gguf
from gguf import TokenType

from burnish.console import note
from burnish.errors import InputError

SPACE = "\u2581"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
_SIGNS, _BLANKS = r"| ?[^\s\p{L}\p{N}]+", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# By the steps that split text, and whether a piece that is a token is taken whole.
SPLITS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((rf"{_WORDS}\p{{N}}{{1,3}}{_SIGNS}[\r\n]*{_BLANKS}", "bytes"), True): "llama-bpe",
    ((rf"{_WORDS}\p{{N}}{_SIGNS}[\r\n]*{_BLANKS}", "bytes"), False): "qwen2",
    ((rf"{_CASED}\p{{N}}{_SIGNS}[\r\n/]*{_BLANKS}", "bytes"), True): "tekken",
}


def unfit(what: str) -> InputError:
    return InputError(f"llama.cpp would tokenise text wrongly: {what}. Use the format hf.")


def steps_of(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        inner = stage.get("pretokenizers") or stage.get("normalizers") or []
        return [step for part in inner for step in steps_of(part)]
    return [stage] if stage else []


def step_name(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
        return "words" if step["use_regex"] else "bytes"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return str(step["pattern"].get("Regex"))
    return str(step["type"])


class Vocabulary:
    """Has one entry for each row of the model's embedding."""

    def __init__(self, tokenizer: Any, rows: int, stops: list[int]) -> None:
        backend = getattr(tokenizer, "backend_tokenizer", None)
        parsed = json.loads(backend.to_str()) if backend else {"model": {}}
        model = parsed["model"]
        if model.get("type") != "BPE":
            raise unfit("the tokenizer is not one of byte pairs")
        self.tokenizer, self.merges = tokenizer, model["merges"]
        self.split = None if model["byte_fallback"] else self.split_name(parsed)
        harmless = ("NFC",) if self.split else ("Prepend", "Replace")
        if odd := [s["type"] for s in steps_of(parsed["normalizer"]) if s["type"] not in harmless]:
            raise unfit(f"it lacks the tokenizer's normaliser {odd[0]}")
        entries = {i: self.entry(token) for token, i in model["vocab"].items()}
        for added in parsed["added_tokens"]:
            text = added["content"] if self.split else added["content"].replace(SPACE, " ")
            entries[added["id"]] = (
                text,
                TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
            )
        if tokenizer.unk_token_id in entries and not self.split:
            entries[tokenizer.unk_token_id] = (tokenizer.unk_token, TokenType.UNKNOWN)
        if beyond := [entries[i][0] for i in entries if i >= rows]:
            note(
                f"the file lacks {len(beyond)} tokens that the model has no rows for, such as "
                f"{beyond[0]!r}."
            )
        self.entries = [entries.get(i, (f"[PAD{i}]", TokenType.UNUSED)) for i in range(rows)]
        ends = [tokenizer.eos_token_id, *stops]
        self.stops = [i for i in dict.fromkeys(ends) if i is not None and i < rows]
        if len(self.stops) > 3:
            note(f"GGUF holds three stop tokens. Give the server the others: {self.stops[3:]}.")

    @staticmethod
    def split_name(parsed: dict[str, Any]) -> str:
        steps = tuple(map(step_name, steps_of(parsed["pre_tokenizer"])))
        if name := SPLITS.get((steps, bool(parsed["model"].get("ignore_merges")))):
            return name
        raise unfit(f"the tokenizer splits it unlike any of {', '.join(SPLITS.values())}")

    def entry(self, token: str) -> tuple[str, TokenType]:
        is_byte = not self.split and re.fullmatch("<0x[0-9A-F]{2}>", token)
        return token, TokenType.BYTE if is_byte else TokenType.NORMAL

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self.tokenizer
        writer.add_tokenizer_model("gpt2" if self.split else "llama")
        writer.add_tokenizer_pre(self.split or "default")
        writer.add_token_list([token for token, _ in self.entries])
        writer.add_token_types([kind for _, kind in self.entries])
        if self.split:
            # llama.cpp needs a merge. No text has this pair, since bytes stand as other letters.
            writer.add_token_merges([" ".join(pair) for pair in self.merges] or ["\x01 \x01"])
        else:
            # It joins the pair whose result scores highest.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self.merges)))}
            writer.add_token_scores(
                [-float(ranks.get(t, len(self.merges))) for t, _ in self.entries]
            )
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith(SPACE))
        plain, framed = (tokenizer.encode("a", add_special_tokens=on) for on in (False, True))
        starts = framed[: len(plain)] != plain
        writer.add_add_bos_token(starts)
        writer.add_add_eos_token(framed[-len(plain) :] != plain)
        special = [
            (writer.add_bos_token_id, framed[0] if starts else tokenizer.bos_token_id),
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
        if isinstance(templates := tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": n, "template": t} for n, t in templates.items()])
        elif templates:
            writer.add_chat_template(templates)
