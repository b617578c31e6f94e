"""Maps the calling convention of transformers' `generate` onto the engine's."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from burnish._native import engine
from burnish.config import unsupported
from burnish.config.inference import GenerateOptions
from burnish.errors import InputError

SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
DEFAULT_NEW_TOKENS = 20

StopCriterion = Callable[[list[int]], bool]


def id_list(ids: Any) -> list[int]:
    """Token ids given as None, one id, or several."""
    try:
        return [] if ids is None else torch.as_tensor(ids, dtype=torch.long).flatten().tolist()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError("eos_token_id must be an id or a list of ids.") from error


def stop_tokens(*given: Any) -> list[int]:
    """Each id once, in order."""
    return list(dict.fromkeys(token for ids in given for token in id_list(ids)))


def stop_criterion(strings: list[str] | None, tokenizer: Any) -> StopCriterion | None:
    """Tells whether a row's last token completes one of `strings`, perhaps running past its end."""
    if not strings:
        return None
    if not all(strings):
        raise InputError("stop_strings holds an empty text, which matches anywhere. Remove it.")
    # A token is a byte or more, and a decoder may drop the space that opens the first.
    window = max(len(string.encode()) for string in strings) + 1

    def last_places(tokens: list[int]) -> list[int]:
        text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
        return [text.rfind(string) for string in strings]

    def test(tokens: list[int]) -> bool:
        places = last_places(tokens[-window:])
        return max(places) >= 0 and places != last_places(tokens[-window:-1])

    return test


def unpad(
    input_ids: Any, attention_mask: Any
) -> tuple[torch.Tensor, torch.Tensor, list[list[int]]]:
    """The ids, the mask as booleans, and each row's real tokens. Ids never mark padding."""
    ids = torch.as_tensor([] if input_ids is None else input_ids)
    mask = torch.ones_like(ids) if attention_mask is None else torch.as_tensor(attention_mask)
    if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or mask.shape != ids.shape:
        raise InputError(
            "input_ids must be whole numbers of shape [rows, tokens], and attention_mask of the "
            f"same shape, but the shapes are {list(ids.shape)} and {list(mask.shape)}."
        )
    mask = mask.to(ids.device, torch.bool)
    return ids, mask, [row[keep].tolist() for row, keep in zip(ids, mask, strict=True)]


def _refuse_unsupported(stored: Mapping[str, Any], samples: bool) -> None:
    """For the settings of generation_config.json under which other tokens would be picked."""
    neutral = {
        name: row.neutral_values[0]
        for name, row in unsupported.GENERATION.items()
        if row.is_rejected
        and name not in unsupported.OUTPUTS
        and (samples or name not in unsupported.SAMPLERS)
        if row.is_active(stored.get(name))
    }
    if neutral:
        flags = " ".join(f"--{name} {json.dumps(value)}" for name, value in neutral.items())
        raise InputError(
            f"the model's generation_config.json sets {', '.join(neutral)}, which Burnish cannot "
            f"apply. To generate without, give `{flags}` or the same keywords, or edit that file."
        )


def resolve_options(
    stored: Mapping[str, Any], given: Mapping[str, Any]
) -> tuple[GenerateOptions, list[str]]:
    """A call's options over the model's stored ones, and the notices that they call for."""
    options = GenerateOptions(**given)
    notices = options.notices()
    stored = {name: value for name, value in stored.items() if name not in given}
    for name in stored.keys() & options.to_dict().keys():
        setattr(options, name, stored[name])
    _refuse_unsupported(stored, samples=bool(options.do_sample) and options.temperature != 0)
    if given.get("max_length") is not None and given.get("max_new_tokens") is None:
        options.max_new_tokens = None
    unused = [name for name in SAMPLING if given.get(name) and not options.do_sample]
    if unused and options.temperature != 0:
        notices.append(f"no effect from {', '.join(unused)}: do_sample is off.")
    return options, notices


def generate(
    model: engine.Model,
    input_ids: Any,
    attention_mask: Any,
    options: GenerateOptions,
    streamer: Any,
    stop: StopCriterion | None,
    pictures: Any = None,
) -> torch.Tensor:
    ids, _, prompts = unpad(input_ids, attention_mask)
    copies = options.num_return_sequences or 1
    if copies < 1 or (copies > 1 and not options.do_sample):
        raise InputError("num_return_sequences must be 1, or more with do_sample=True.")
    ids, distinct = ids.repeat_interleave(copies, dim=0), prompts
    prompts = [list(prompt) for prompt in prompts for _ in range(copies)]
    count = options.max_new_tokens
    if count is None:
        count = options.max_length - ids.shape[1] if options.max_length else DEFAULT_NEW_TOKENS
    if count < 1:
        raise InputError("there is no room for a new token. Set max_new_tokens to 1 or more.")
    stops = id_list(options.eos_token_id)
    request: dict[str, Any] = {"max_new_tokens": count, "stop_token_ids": stops, "temperature": 0}
    if options.do_sample:
        chosen = {name: getattr(options, name) for name in SAMPLING}
        request |= SAMPLING | {name: value for name, value in chosen.items() if value is not None}
        request["seed"] = int(torch.randint(2**31, ()))  # So torch.manual_seed governs sampling.
    if options.repetition_penalty is not None:
        request["repetition_penalty"] = options.repetition_penalty

    # Entering Python for each token also lets Ctrl-C through.
    def on_token(row: int, token: int) -> bool:
        if streamer:
            streamer.put(torch.tensor([token]))
        prompts[row].append(token)  # The engine has its own copy.
        return not (stop and stop(prompts[row]))

    if streamer:
        if len(prompts) > 1:
            raise InputError("a streamer takes one prompt at a time.")
        streamer.put(ids.cpu())
    rows = model.generate(distinct, json.dumps(request), on_token, pictures, copies)
    if streamer:
        streamer.end()
    pad = [*stops, 0][0] if options.pad_token_id is None else options.pad_token_id
    width = max(map(len, rows))
    return torch.cat([ids, ids.new_tensor([row + [pad] * (width - len(row)) for row in rows])], 1)


def generation_config_file(fields: Mapping[str, Any]) -> dict[str, bytes]:
    # That key invites a loader to prefer config.json.
    kept = {name: value for name, value in fields.items() if name != "_from_model_config"}
    return {"generation_config.json": json.dumps(kept, indent=2).encode() + b"\n"}
