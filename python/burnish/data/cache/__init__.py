"""The on-disk cache of tokenized data."""
