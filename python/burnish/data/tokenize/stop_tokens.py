"""Finds the tokens that end a template's replies, so that every reply trains a stop token."""

import re
from typing import NamedTuple

from burnish.data.errors import RowError
from burnish.data.formats.messages import Message
from burnish.data.tokenize.assistant_spans import Render
from burnish.data.tokenize.template_features import PROBE_REPLY

_NEXT = "BurnishNext"


class TurnEnding(NamedTuple):
    """How a template ends one kind of reply: a plain one, or a tool call."""

    stop_tokens: list[str]
    to_append: str  # after the last message, if the template prints no stop token there
    ends_mid_chat: bool  # whether a token separates the reply from the next message
    # The token that ends earlier replies, if generation cannot stop at it (gpt-oss's <|end|>).
    mid_chat_token: str = ""


def find_ending(
    render: Render,
    before: list[Message],
    reply: Message,
    control: re.Pattern[str],
    after_reasoning: str,
    eos: str | None,
) -> TurnEnding | None:
    """Renders such a reply both as the last message, as in generation, and before another.

    `after_reasoning` is what the template prints between reasoning and content. Its tokens cannot
    be stop tokens.
    """

    def try_render(*more: Message) -> str:
        try:
            return render([*before, *more]).rstrip()
        except RowError:
            return ""  # The template rejects this prefix of the chat.

    plain: Message = {"role": "assistant", "content": PROBE_REPLY}
    _, is_rendered, tail = try_render(plain).rpartition(PROBE_REPLY)
    last = [
        token
        for token in control.findall(tail if is_rendered else "")
        if token not in after_reasoning
    ][:1]
    if calls := reply.get("tool_calls"):
        text = try_render(reply)
        longer = try_render(
            reply, {"role": "tool", "content": _NEXT, "tool_call_id": calls[0].get("id")}
        )
        between = longer[len(text) :] if longer.startswith(text) else ""
    else:
        text = is_rendered
        longer = try_render(plain, {"role": "user", "content": _NEXT})
        between = longer.rpartition(PROBE_REPLY)[2]
    if not text:
        return None
    following = control.findall(between.partition(_NEXT)[0])[:1]
    # If plain replies have no end token, a tag that closes one of several calls is not one either.
    if calls and (last or not following):
        last = [token for token in control.findall(text)[-1:] if text.endswith(token)]
    if calls and last:
        return TurnEnding(last, "", True)
    ends_mid_chat = bool(following) or not longer
    if not last:
        stops = following or [token for token in (eos,) if token]
        return TurnEnding(stops, "".join(stops), ends_mid_chat)
    # An earlier reply may end with another token than the last does.
    is_other = following and between.startswith(following[0])
    if not is_other or last[0] in between.partition(_NEXT)[0]:
        return TurnEnding(last, "", ends_mid_chat)
    if following[0] in after_reasoning:
        return TurnEnding(last, "", ends_mid_chat, mid_chat_token=following[0])
    return TurnEnding(last + following, "", ends_mid_chat)
