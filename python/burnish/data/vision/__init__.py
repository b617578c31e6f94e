"""Loads images and videos, and runs a model's processor on them."""
