"""Converts rows in the common dataset formats to TRL's columns and messages."""
