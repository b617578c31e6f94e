"""Real chat templates on a small tokenizer, and chats to render with them."""

import re
from importlib.util import find_spec
from itertools import groupby, pairwise
from pathlib import Path

from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

from burnish.data import EncodeOptions, encode, read_rows

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
# Each template's EOS, and the token that ends a plain reply.
FAMILIES = {
    "llama3": ("<|eot_id|>", "<|eot_id|>"),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>"),
    "qwen2_5": ("<|endoftext|>", "<|im_end|>"),
    "qwen3": ("<|im_end|>", "<|im_end|>"),
    "gemma3": ("<eos>", "<end_of_turn>"),
    "phi3": ("<|endoftext|>", "<|end|>"),
    "glm4moe": ("<|endoftext|>", "<|user|>"),
    "gptoss": ("<|return|>", "<|return|>"),
    "deepseekv3": ("<\uff5cend▁of▁sentence\uff5c>",) * 2,
    "smollm2": ("<|im_end|>", "<|im_end|>"),
    "olmo3_think": ("<|endoftext|>", "<|endoftext|>"),
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "alarm",
            "description": "Sets an alarm.",
            "parameters": {"type": "object", "properties": {"at": {"type": "string"}}},
        },
    }
]


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments):
    function = {"name": "alarm", "arguments": arguments}
    return reply("", tool_calls=[{"type": "function", "function": function}])


CHAT = [user("Say: red sky"), reply("red sky"), user("red sky"), reply("red sky at night")]
TOOL_CHAT = [user("Wake me"), call({"at": "noon"}), {"role": "tool", "content": "RESULT"}]
TOOL_CHAT.append(reply("Done"))


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(name, text=None):
    """A small byte-level BPE in which the template's control tokens are special."""
    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(["Colour: red sky at night\n\nassistant user"] * 9, show_progress=False)
    control = r"<[|\uff5c][^<> ']+[|\uff5c]>|<(?:start|end)_of_turn>"
    bpe.add_special_tokens(sorted(set(re.findall(control, template(name)))))
    bpe.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    eos = FAMILIES[name][0]
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe._tokenizer,
        bos_token="<bos>",
        eos_token=eos,
        pad_token=eos,
        chat_template=text or template(name),
    )


def stopped_ids(tokenizer, messages, **variables):
    """The ids of transformers, and the stop token that GLM's template leaves off the last reply."""
    text = tokenizer.apply_chat_template(messages, tokenize=False, **variables)
    if text.startswith("[gMASK]") and messages[-1]["role"] == "assistant":
        text += "<|observation|>" if messages[-1].get("tool_calls") else "<|user|>"
    return tokenizer.encode(text, add_special_tokens=False)


def run(rows, tokenizer, **options):
    return encode(read_rows(rows), tokenizer, EncodeOptions(**options))


def examples(encoded):
    bounds = pairwise(encoded.offsets)
    return [(encoded.tokens[a:b].tolist(), encoded.labels[a:b].tolist()) for a, b in bounds]


def trained(encoded, tokenizer):
    runs = groupby(encoded.labels.tolist(), lambda label: label != -100)
    return [tokenizer.decode(list(ids)) for is_trained, ids in runs if is_trained]
