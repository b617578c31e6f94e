"""Published models, for the tests that need real weights."""

import tempfile
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    *("config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json"),
)


@cache
def _links():
    return tempfile.TemporaryDirectory()


def fetch(name, *more):
    """Downloads file by file: without a Hub listing, a snapshot has only what is cached."""
    try:
        paths = [hf_hub_download(name, file) for file in FILES + more]
    except (LocalEntryNotFoundError, HfHubHTTPError):
        pytest.skip(f"{name} is not cached, and the hub does not give it")
    folder = Path(tempfile.mkdtemp(dir=_links().name))
    for file, path in zip(FILES + more, paths, strict=True):
        (folder / file).symlink_to(path)
    return str(folder)
