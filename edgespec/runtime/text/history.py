"""Keeps a conversation within the context."""

from bisect import bisect_left

from edgespec.runtime.text.codec import TextCodec

Messages = list[dict[str, str]]


def latest_turns(codec: TextCodec, opening: Messages, turns: Messages, tokens: int) -> Messages:
    """As many of the last exchanges as fit after the opening. The last question always stays."""
    starts = range(0, len(turns) - 1, 2)
    dropped = bisect_left(starts, True, key=lambda i: codec.fits(opening + turns[i:], tokens))
    return turns[2 * dropped :]
