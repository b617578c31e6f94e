"""Loads and saves transformers' tokenizers."""
