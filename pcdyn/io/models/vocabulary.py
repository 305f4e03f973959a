"""The only classes and functions that a saved file can name.

These names are part of the file format. When a class moves or is renamed, its name here stays.
"""

import functools
import inspect
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from pcdyn.core.errors import InputError
from pcdyn.core.events import Poisson
from pcdyn.core.inputs import Combined, Constant
from pcdyn.core.model import State
from pcdyn.core.noise import Noise
from pcdyn.core.steps import Sampled, Step
from pcdyn.predictive.adaptation import Adaptation
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import Massive, Massless, Motion
from pcdyn.predictive.networks import Dense
from pcdyn.predictive.predictions import Gain
from pcdyn.predictive.priors import Cauchy, Gaussian
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.coupled import Coupled, Output
from pcdyn.spiking.modulators import Surprise, Thinning
from pcdyn.spiking.neurons import LIF, IntegrateAndFire, Izhikevich, SpikeSource
from pcdyn.spiking.projection import SignedSynapses, Synapses
from pcdyn.spiking.rules import PCL, STDP, Trace
from pcdyn.spiking.synapses import TsodyksMarkram
from pcdyn.spiking.wiring import Wiring

OURS: dict[str, type] = {
    "pcdyn.Adaptation": Adaptation,
    "pcdyn.Cauchy": Cauchy,
    "pcdyn.Circuit": Circuit,
    "pcdyn.Combined": Combined,
    "pcdyn.Constant": Constant,
    "pcdyn.Coupled": Coupled,
    "pcdyn.Dense": Dense,
    "pcdyn.Gain": Gain,
    "pcdyn.Gaussian": Gaussian,
    "pcdyn.Hierarchy": Hierarchy,
    "pcdyn.IntegrateAndFire": IntegrateAndFire,
    "pcdyn.Izhikevich": Izhikevich,
    "pcdyn.LIF": LIF,
    "pcdyn.Massive": Massive,
    "pcdyn.Massless": Massless,
    "pcdyn.Motion": Motion,
    "pcdyn.Noise": Noise,
    "pcdyn.Output": Output,
    "pcdyn.PCL": PCL,
    "pcdyn.Poisson": Poisson,
    "pcdyn.STDP": STDP,
    "pcdyn.Sampled": Sampled,
    "pcdyn.SignedSynapses": SignedSynapses,
    "pcdyn.SpikeSource": SpikeSource,
    "pcdyn.State": State,
    "pcdyn.Step": Step,
    "pcdyn.Surprise": Surprise,
    "pcdyn.Synapses": Synapses,
    "pcdyn.Thinning": Thinning,
    "pcdyn.Trace": Trace,
    "pcdyn.TsodyksMarkram": TsodyksMarkram,
    "pcdyn.Wiring": Wiring,
}
_ELEMENTWISE = ("abs", "cos", "exp", "log", "log1p", "negative", "ravel", "sin", "sqrt", "square")


@functools.cache
def _built_in() -> dict[str, Any]:
    def public(module: Any) -> dict[str, Any]:
        members = inspect.getmembers(module, callable)
        return {f"{module.__name__}.{name}": x for name, x in members if not name.startswith("_")}

    layers = {
        name: x
        for name, x in public(eqx.nn).items()
        if isinstance(x, type) and issubclass(x, eqx.Module)
    }
    # An MLP's default activations are private objects of equinox.
    defaults = inspect.signature(eqx.nn.MLP.__init__).parameters
    hidden = {
        f"equinox.nn.MLP.{x}": defaults[x].default for x in ("activation", "final_activation")
    }
    elementwise = {f"jax.numpy.{name}": getattr(jnp, name) for name in _ELEMENTWISE}
    pooling = {f"jax.lax.{name}": getattr(jax.lax, name) for name in ("add", "max", "min")}
    pooling |= {f"jax.numpy.{name}": getattr(jnp, name) for name in ("max", "mean", "min", "sum")}
    floats = {name: getattr(jnp, name) for name in ("bfloat16", "float16", "float32", "float64")}
    others = {"equinox.Partial": eqx.Partial}
    return OURS | layers | public(jax.nn) | hidden | elementwise | pooling | floats | others


def name_of(thing: Any) -> str:
    """The name under which a class or a function is saved."""
    for name, known in _built_in().items():
        if thing is known:
            return name
    name = getattr(thing, "__name__", "")
    if str(getattr(thing, "__module__", "")).partition(".")[0] in ("pcdyn", "equinox"):
        raise InputError(
            f"Cannot save a {name or type(thing).__name__}. A file holds a model and a run's "
            ".state. It holds no results, events or compiled functions."
        )
    if not name.isidentifier():
        raise InputError(
            f"Cannot save {thing!r}, because a file holds no code and this has no name. "
            "Use a function made with def, or an equinox module."
        )
    return name


def allowed(custom: Iterable[Any]) -> dict[str, Any]:
    """Everything that may be loaded, by name."""
    if not isinstance(custom, Iterable) or not all(map(callable, custom := list(custom))):
        raise InputError(f"custom must be a list of classes and functions, not {custom!r}.")
    return _built_in() | {getattr(thing, "__name__", ""): thing for thing in custom}
