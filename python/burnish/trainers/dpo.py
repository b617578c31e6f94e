"""Direct preference optimization (Rafailov et al., 2023, arXiv:2305.18290)."""

from burnish.config.dpo import DPOConfig
from burnish.trainers.preference import PreferenceTrainer


class DPOTrainer(PreferenceTrainer):
    """Takes the arguments of TRL's DPOTrainer. `ref_model` may also be a name or a folder."""

    CONFIG = DPOConfig
