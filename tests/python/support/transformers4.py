"""Runs in a process that imports transformers 4. Reads a list of calls, and prints the results."""

import json
import sys

import torch
import transformers


def model_class(config):
    has_vision = hasattr(config, "vision_config")
    return getattr(transformers, "AutoModelFor" + ("ImageTextToText" if has_vision else "CausalLM"))


def publish(folder, fields):
    """Saves a random model, and tells whether this version has the family."""
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        return False
    config = transformers.AutoConfig.for_model(**fields)
    torch.manual_seed(0)
    model_class(config).from_config(config).save_pretrained(folder)
    return True


@torch.no_grad()
def logits(folder):
    transformers.GenerationConfig.from_pretrained(folder)
    config = transformers.AutoConfig.from_pretrained(folder)
    model, found = model_class(config).from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model(input_ids=torch.arange(3, 43)[None], use_cache=False).logits[0, -1].tolist()


def tokens(folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return [tokenizer(texts)["input_ids"], tokenizer.eos_token_id, tokenizer.chat_template]


def image_tokens(folder):
    from PIL import Image

    processor = transformers.AutoProcessor.from_pretrained(folder)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a\n\n1"}]}]
    text = processor.apply_chat_template(chat)
    return list(map(int, processor(text=text, images=[Image.new("RGB", (64, 64))]).input_ids[0]))


def result_of(name, *arguments):
    try:
        return globals()[name](*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    assert transformers.__version__.startswith("4.")
    print(json.dumps([result_of(*call) for call in json.load(sys.stdin)]))
