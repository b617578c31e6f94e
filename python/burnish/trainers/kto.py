"""Kahneman-Tversky optimization (Ethayarajh et al., 2024, arXiv:2402.01306)."""

import numpy as np

from burnish.config.kto import KTOConfig
from burnish.data.settings import check_max_length
from burnish.data.tokenize.prompts import EncodedPrompts
from burnish.trainers.preference import PreferenceTrainer


class KTOTrainer(PreferenceTrainer):
    """Takes the arguments of TRL's KTOTrainer. `ref_model` may also be a name or a folder."""

    CONFIG = KTOConfig
    args: KTOConfig

    def _postprocess(self, data: EncodedPrompts, training: bool) -> None:
        if not training:
            return
        # As in TRL, only the examples whose prompt fits are shuffled. The engine drops the others.
        limit = check_max_length(self.args.max_length) or np.inf
        kept = [example for example in data.examples if len(example.segments[0]) < limit]
        too_long = [example for example in data.examples if len(example.segments[0]) >= limit]
        order = np.random.default_rng(abs(self.args.seed)).permutation(len(kept))
        data.examples[:] = [kept[i] for i in order] + too_long
        desirable = sum(bool(example.label) for example in kept)
        data.notices.extend(self._imbalance_warnings(desirable, len(kept) - desirable))

    def _imbalance_warnings(self, good: int, bad: int) -> list[str]:
        """The paper recommends a weighted ratio of desirable to undesirable of 1 to 4/3."""
        counts = f"the labels are unbalanced: {good:,} desirable examples and {bad:,} undesirable"
        if not (good and bad):
            return [f"{counts}. Include examples of both kinds."]
        good_weight, bad_weight = self.args.desirable_weight, self.args.undesirable_weight
        if good == bad or 0.99 * bad * bad_weight <= good * good_weight <= 1.34 * bad * bad_weight:
            return []
        low, high = bad * bad_weight / good, good * good_weight / bad
        return [
            f"{counts}. Set desirable_weight between {low:.3g} and {low * 4 / 3:.3g}, or "
            f"undesirable_weight between {high * 3 / 4:.3g} and {high:.3g}."
        ]
