"""Readers of other tools' configs: accelerate, DeepSpeed and PaddleFormers."""
