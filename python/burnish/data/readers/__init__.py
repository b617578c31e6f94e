"""Finds data files and parses them into rows."""
