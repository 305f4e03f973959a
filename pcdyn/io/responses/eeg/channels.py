"""Choosing channels of EEG and MEG by name, kind, pattern or position."""

from fnmatch import fnmatchcase

from pcdyn.core.errors import option_error
from pcdyn.core.labels import folded
from pcdyn.io.responses.choosing import Choice, listing, split_choice
from pcdyn.io.responses.eeg.block import Block, Channel

_MAX_CONDITIONS_SHOWN = 3


def channel_selectors(choice: Choice, names: list[str]) -> list[str]:
    """The names, kinds and patterns of a choice, with each position replaced by its name."""
    selectors = []
    for part in split_choice(choice, names):
        text = str(part)
        # Where channels are called 1, 2, 4, the text "3" is a missing channel, and not the third.
        is_name = isinstance(part, str) and _has_numeric_name(names)
        is_position = text.isdecimal() and not is_name and 1 <= int(text) <= len(names)
        selectors.append(names[int(text) - 1] if is_position else text)
    return selectors


def channel_listing(names: list[str]) -> str:
    """Channels for a message, with their positions unless those could be taken for names."""
    return listing(names, numbered=not _has_numeric_name(names))


def _has_numeric_name(names: list[str]) -> bool:
    return any(name.isdecimal() for name in names)


def pick_channels(block: Block, selectors: list[str]) -> list[int]:
    """The positions that names, kinds and patterns select. Only a name selects a bad channel."""
    picks = []
    for selector in selectors:
        picks += _with_name(block.channels, selector) or _good_in_group(block, selector)
    return list(dict.fromkeys(picks))


def _with_name(channels: list[Channel], name: str) -> list[int]:
    """The channels with a name as it is spelt, or else in any letter case."""
    exact = [n for n, channel in enumerate(channels) if channel.name == name]
    if exact:
        return exact
    return [n for n, channel in enumerate(channels) if folded(channel.name) == folded(name)]


def _good_in_group(block: Block, selector: str) -> list[int]:
    """The channels of a kind, or else those that match a pattern, without the bad ones."""
    channels = block.channels
    wanted = folded(selector)
    group = [n for n, channel in enumerate(channels) if channel.kind == wanted]
    if not group:
        group = [
            n for n, channel in enumerate(channels) if fnmatchcase(folded(channel.name), wanted)
        ]

    block_name = ", ".join(list(block.conditions)[:_MAX_CONDITIONS_SHOWN])
    if not group:
        raise option_error(
            "{!r} names none of the channels of {!r}: {}.",
            selector,
            block_name,
            channel_listing([channel.name for channel in channels]),
        )

    good = [n for n in group if not channels[n].bad]
    if not good:
        raise option_error(
            "All channels that {!r} selects are marked as bad in {!r}. Choose others, or name "
            "one to read it anyway.",
            selector,
            block_name,
        )
    return good
