"""Process groups, the launcher and signal handling."""
