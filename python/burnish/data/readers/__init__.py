"""Reads rows from files, the hub and memory."""
