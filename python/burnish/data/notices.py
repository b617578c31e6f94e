"""The notices about rows that ask nothing of the user. Every other one is a warning."""

from burnish.console import note, warn

ROLES_RENAMED = "roles such as 'human' and 'gpt' were read as 'user' and 'assistant'."
PARTS_JOINED = "text parts were joined, as the chat template takes only strings."
LINES_JOINED = "is a list, whose items were joined as the lines of one text."
COLUMN_READ = "was added to the prompt. To leave it out, name it in ignore_columns."
PADDING_REMOVED = "padding, where 'attention_mask' is 0, was removed."
FRAMES_AS_IMAGES = "the model takes no video, so its frames were given as images."
SPLIT = (
    "the chat template renders earlier replies otherwise than they are generated, such as without "
    "their reasoning, so the chat became several examples. Each reply is trained once."
)
_INFORMATION = (
    ROLES_RENAMED,
    PARTS_JOINED,
    LINES_JOINED,
    COLUMN_READ,
    PADDING_REMOVED,
    FRAMES_AS_IMAGES,
    SPLIT,
)


def is_warning(notice: str) -> bool:
    """Notices are cached as text, after their row counts, so their last words tell them apart."""
    return not notice.endswith(_INFORMATION)


def show(*notices: str) -> None:
    for notice in notices:
        (warn if is_warning(notice) else note)(notice)
