"""Renders rows with the chat template, and turns them into token ids and labels."""
