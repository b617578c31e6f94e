"""A trainer for each method, and what they share."""
