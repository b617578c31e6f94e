"""Vision-language models on several ranks, against one process."""

import layouts
import pytest
from layouts import STABLE_ADAM, assert_same, layout
from vision_models import noise_image, turn

FROZEN = {"freeze_vision_tower": True, "freeze_projector": True}


def rows_for(method):
    """Only the first step has images for every rank, and the last has none."""
    rows = []
    for n, own in enumerate(layouts.rows_for("DPO", 36)):
        images = [noise_image(16 + 8 * (n % 3), 24, n)] * (n < 6 or n == 15) + [
            noise_image(9, 30)
        ] * (n == 2)
        good, bad = ([turn("assistant", own[side])] for side in ("chosen", "rejected"))
        completions = {"completion": good} if method == "SFT" else {"chosen": good, "rejected": bad}
        rows.append({"prompt": [turn("user", *images, own["prompt"][:9])], **completions})
    return rows


@pytest.mark.parametrize(
    ("words", "name", "method", "options"),
    [
        ("d2 z3", "qwen3_vl", "SFT", {"freeze_language_model": True}),
        ("d2 z2", "qwen2_5_vl", "SFT", FROZEN | {"max_steps": 5}),
        ("t2", "gemma3", "SFT", {"lora": {}}),
        ("c2", "qwen3_vl", "SFT", {}),
        ("p2", "idefics3", "SFT", {}),
        ("d2 z1", "paddleocr_vl", "DPO", {}),
        ("d2 e2 z3", "ernie4_5_vl_moe", "SFT", {}),
        ("d2 e2 t2 z1", "qwen3_vl_moe", "SFT", {}),
    ],
)
def test_a_layout_matches_one_process(ranks, vision_model, tmp_path, words, name, method, options):
    size, given = layout(words)
    options = STABLE_ADAM | {
        "rows": rows_for(method),
        "train_sampling_strategy": "sequential",
        **options,
    }
    folder = str(vision_model(name))
    results = ranks(size)(layouts.train, method, folder, tmp_path / "ranks", **options | given)
    wanted = layouts.train(method, folder, tmp_path / "alone", **options)
    for result in results:
        assert_same(result, wanted)
