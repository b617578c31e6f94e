"""The HTML report: one self-contained page that compares runs."""
