"""Exits with 0 if the Hugging Face Hub serves the model that the tests and the docs use."""

import sys

from huggingface_hub import get_hf_file_metadata, hf_hub_url

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    try:
        get_hf_file_metadata(hf_hub_url(MODEL, "config.json"), timeout=60)
    except Exception as error:  # Each HTTP client has its own exception types.
        sys.exit(f"The hub does not serve {MODEL}: {error}")
