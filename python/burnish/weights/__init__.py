"""Merges models, and exports them for serving."""
