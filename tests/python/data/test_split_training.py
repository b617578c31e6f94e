"""Split chats and added stop labels reach the loss, however the examples are packed."""

import json

import pytest
import tiny
import torch
from chats import examples, reply, run, tokenizer_for, user

from burnish import SFTConfig, SFTTrainer


def chat(turns, topic):
    turn_pairs = [
        [user(f"{topic} {i}?"), reply(f"red sky {i}", reasoning_content=f"at night {i}")]
        for i in range(turns)
    ]
    return {"messages": [message for pair in turn_pairs for message in pair]}


ROWS = [chat(3, "Colour"), chat(1, "Sky"), chat(2, "Sea " * 40)]


@pytest.mark.parametrize("replies_only", [False, True])
@pytest.mark.parametrize("family", ["glm4moe", "gptoss"])
def test_the_packed_loss_is_that_of_each_example_alone(tmp_path, family, replies_only):
    tokenizer = tokenizer_for(family)
    model = tiny.build("llama", vocab_size=len(tokenizer))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    alone = examples(run(ROWS, tokenizer, assistant_only_loss=replies_only))
    assert len(alone) == 6
    with torch.no_grad():
        logits = torch.cat([model(torch.tensor([ids])).logits[0, :-1] for ids, _ in alone])
    targets = torch.tensor([label for _, labels in alone for label in labels[1:]])
    wanted = torch.nn.functional.cross_entropy(logits, targets).item()

    longest = max(len(ids) for ids, _ in alone)
    options = {"packing": True, "packing_length": longest - 1, "assistant_only_loss": replies_only}
    args = SFTConfig(
        tmp_path / "out", max_steps=1, per_device_train_batch_size=6, bf16=False, **options
    )
    result = SFTTrainer(tmp_path / "model", args, train_dataset=ROWS).train()
    assert result.training_loss == pytest.approx(wanted, rel=1e-5)
    stops = json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    assert alone[-1][1][-1] in (stops if isinstance(stops, list) else [stops])
