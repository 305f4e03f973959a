"""All the epochs and averages of an EEG or MEG file, and the trials that the user chose of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from pcdyn.core.errors import option_error
from pcdyn.io.responses.eeg.block import Block
from pcdyn.io.responses.eeg.channels import channel_listing, channel_selectors, pick_channels
from pcdyn.io.responses.eeg.conditions import Condition, choose_conditions, label_conditions
from pcdyn.io.responses.options import Options
from pcdyn.io.responses.trials import UNNAMED_CHANNEL, Trial, require_sample_limit

_ALL_CHANNELS = "*"
_AUXILIARY = {
    "eog",
    "ecg",
    "emg",
    "stim",
    "misc",
}  # These kinds are read only if they are asked for.


class _Epoch(NamedTuple):
    """A chosen epoch or average: its name as a trial, and its condition's label."""

    name: str
    condition: str


class EegRecording:
    """All that an EEG or MEG file holds."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks = list(blocks)
        self._conditions = [Condition(block, key) for block in blocks for key in block.conditions]

    @property
    def condition_names(self) -> list[str]:
        return [condition.name for condition in self._conditions]

    @property
    def channel_names(self) -> list[str]:
        """The names of all blocks' channels, each once. A channel's position is its place here."""
        names = [channel.name for block in self.blocks for channel in block.channels]
        return list(dict.fromkeys(names))

    def trials(self, options: Options) -> list[Trial]:
        """A trial for each chosen epoch or average.

        It has the mean of the chosen channels, or for `read_evoked` each of them.
        """
        names = self.channel_names
        if options.response is not None:
            responses = channel_selectors(options.response, names)
        elif len(names) == 1:
            responses = names
        elif options.is_evoked:
            responses = [_ALL_CHANNELS]
        else:
            raise option_error("Choose a channel with response=: {}.", channel_listing(names))
        stimuli = [] if options.stimulus is None else channel_selectors(options.stimulus, names)

        if options.is_evoked:
            labels = label_conditions(self._conditions, options.condition)
            chosen = list(labels.items())
        else:
            conditions = choose_conditions(self._conditions, options.condition)
            chosen = [(condition, "") for condition in conditions]

        trials = []
        for block, epochs in _epochs_by_block(chosen).items():
            trials += _read_trials(block, epochs, responses, stimuli, options)
        # Labels are in the order in which the file lists them, whichever was recorded first.
        order = list(dict.fromkeys(label for _, label in chosen))
        return sorted(trials, key=lambda trial: order.index(trial.condition))


def _epochs_by_block(chosen: list[tuple[Condition, str]]) -> dict[Block, dict[int, _Epoch]]:
    """For each block, the epochs of some labelled conditions by position. Each is taken once."""
    epochs: dict[Block, dict[int, _Epoch]] = {}
    for condition, label in chosen:
        for number, position in enumerate(condition.trials, 1):
            name = condition.name
            if len(condition.trials) > 1:
                name += f", epoch {number}"
            epochs.setdefault(condition.block, {})[position] = _Epoch(name, label)
    return epochs


def _read_trials(
    block: Block,
    epochs: dict[int, _Epoch],
    responses: list[str],
    stimuli: list[str],
    options: Options,
) -> list[Trial]:
    """Some `epochs` of a block as trials. `responses` and `stimuli` select the channels."""
    positions = sorted(epochs)  # As in MNE, epochs stay in the order of their recording.
    picks = pick_channels(block, responses)
    stimulus_picks = pick_channels(block, stimuli)
    if responses == [_ALL_CHANNELS] and options.response is None:
        others = [pick for pick in picks if pick not in stimulus_picks] or picks
        picks = [pick for pick in others if block.channels[pick].kind not in _AUXILIARY] or others
    _require_one_kind_and_unit(block, picks, options)

    values = _read_channels(block, positions, picks)
    if options.is_evoked:
        response = values.swapaxes(1, 2)
        channels = tuple(block.channels[pick].name for pick in picks)
    else:
        response = values.mean(axis=1)
        channels = (UNNAMED_CHANNEL,)

    stimulus = None
    stimulus_unit = ""
    if stimuli:
        if len(stimulus_picks) > 1:
            raise option_error(
                "stimulus= must name one channel, but matches {}.", len(stimulus_picks)
            )
        stimulus = _read_channels(block, positions, stimulus_picks)[:, 0]
        stimulus_unit = block.channels[stimulus_picks[0]].unit

    filters = block.filters(picks)
    return [
        Trial(
            name=epochs[position].name,
            time=block.time,
            response=response[row],
            response_unit=block.channels[picks[0]].unit,
            stimulus=None if stimulus is None else stimulus[row],
            stimulus_unit=stimulus_unit,
            filters=filters,
            condition=epochs[position].condition,
            channels=channels,
        )
        for row, position in enumerate(positions)
    ]


def _require_one_kind_and_unit(block: Block, picks: list[int], options: Options) -> None:
    channels = [block.channels[pick] for pick in picks]
    kinds = sorted({channel.kind for channel in channels})
    if len(kinds) > 1:
        raise option_error(
            "The channels are of several kinds, which cannot be {}: {}. "
            "Give response= one of those kinds, or names.",
            "fitted together" if options.is_evoked else "averaged",
            ", ".join(kinds),
        )
    if len({channel.unit for channel in channels}) > 1:
        raise option_error("The channels differ in unit. Give response= some that do not.")


def _read_channels(
    block: Block, positions: list[int], picks: list[int]
) -> Float[np.ndarray, "trials channels n"]:
    """Some channels in some trials, in the channels' unit."""
    require_sample_limit(len(positions) * len(picks) * len(block.time))
    scales = np.array([block.channels[pick].scale for pick in picks])
    return block.read(positions, picks) * scales[:, None]
