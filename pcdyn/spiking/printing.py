"""The line that a printed circuit has for each of its parts."""

from pcdyn.spiking.modulators import AbstractModulator, Thinning
from pcdyn.spiking.neurons import AbstractPopulation
from pcdyn.spiking.wired import Synapses


def describe(part: AbstractPopulation | AbstractModulator | Synapses | Thinning) -> str:
    """A part in a few words, such as "LIF, 4 × 4 × 16"."""
    if isinstance(part, Synapses):
        return _describe_projection(part)
    kind = type(part).__name__
    if isinstance(part, AbstractPopulation):
        return f"{kind}, {' × '.join(map(str, part.shape))}"
    return f"{kind} of {part.population}"


def _describe_projection(synapses: Synapses) -> str:
    facts = [
        f"{synapses.source} {_verb(synapses)} {synapses.target}",
        f"{synapses.wiring.synapses.size:,} {_kind(synapses)} synapses",
    ]
    if synapses.port is not None:
        facts.append(f"at port {synapses.port}")
    if synapses.wiring.kernels is not None:
        facts.append("shared kernels")

    shortest = synapses.delays[0]
    longest = synapses.delays[-1]
    if shortest != longest:
        facts.append(f"delay {shortest:g} to {longest:g} ms")
    elif longest > 0:
        facts.append(f"delay {longest:g} ms")

    if synapses.short_term is not None:
        facts.append(type(synapses.short_term).__name__)
    if synapses.rule is not None:
        rule = type(synapses.rule).__name__
        facts.append(f"{rule} (frozen)" if synapses.frozen else rule)
    if synapses.modulator is not None:
        facts.append(f"modulated by {synapses.modulator}")
    return ", ".join(facts)


def _verb(synapses: Synapses) -> str:
    """Only for jumps and plain currents does the sign tell what it does to its target."""
    is_plain = synapses.kind_name in ("jump", "current", "graded")
    if synapses.sign is None or not is_plain:
        return "reaches"
    return "excites" if synapses.sign == 1 else "inhibits"


def _kind(synapses: Synapses) -> str:
    return f"stepwise {synapses.kind_name}" if synapses.stepwise else synapses.kind_name
