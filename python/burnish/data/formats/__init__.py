"""Converts other tools' row formats to TRL's columns."""
