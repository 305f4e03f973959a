"""The only classes and functions that a saved file can name.

These names are part of the file format. When a class moves or is renamed, its name here stays.
"""

import functools
import inspect
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from pcdyn.core.errors import InputError
from pcdyn.core.events import Poisson
from pcdyn.core.inputs import Combined, Constant
from pcdyn.core.model import State
from pcdyn.core.noise import Noise
from pcdyn.core.outputs import Output, OutputSum
from pcdyn.core.steps import Sampled, Step
from pcdyn.core.surrogates import Triangle
from pcdyn.predictive.adaptation import Adaptation
from pcdyn.predictive.attention import InputName
from pcdyn.predictive.generalised import Generalised
from pcdyn.predictive.hierarchy import Hierarchy
from pcdyn.predictive.layers import Massive, Massless, Motion
from pcdyn.predictive.networks import Dense
from pcdyn.predictive.predictions import Gain
from pcdyn.predictive.priors import Cauchy, Gaussian
from pcdyn.spiking.cells import (
    LIF,
    AdaptiveIntegrateAndFire,
    IntegrateAndFire,
    Izhikevich,
    LeakyIntegrator,
)
from pcdyn.spiking.circuit import Circuit
from pcdyn.spiking.coupled import Coupled
from pcdyn.spiking.gif import GeneralisedIntegrateAndFire
from pcdyn.spiking.modulators import Surprise, Thinning
from pcdyn.spiking.neurons import SpikeSource
from pcdyn.spiking.rules import PCL, STDP, Trace
from pcdyn.spiking.synapses import TsodyksMarkram
from pcdyn.spiking.wired import SignedSynapses, Synapses
from pcdyn.spiking.wiring import Wiring
from pcdyn.systems.system import System

PCDYN_CLASSES: dict[str, type] = {
    "pcdyn.Adaptation": Adaptation,
    "pcdyn.AdaptiveIntegrateAndFire": AdaptiveIntegrateAndFire,
    "pcdyn.Cauchy": Cauchy,
    "pcdyn.Circuit": Circuit,
    "pcdyn.Combined": Combined,
    "pcdyn.Constant": Constant,
    "pcdyn.Coupled": Coupled,
    "pcdyn.Dense": Dense,
    "pcdyn.Gain": Gain,
    "pcdyn.Gaussian": Gaussian,
    "pcdyn.Generalised": Generalised,
    "pcdyn.GeneralisedIntegrateAndFire": GeneralisedIntegrateAndFire,
    "pcdyn.Hierarchy": Hierarchy,
    "pcdyn.InputName": InputName,
    "pcdyn.IntegrateAndFire": IntegrateAndFire,
    "pcdyn.Izhikevich": Izhikevich,
    "pcdyn.LIF": LIF,
    "pcdyn.LeakyIntegrator": LeakyIntegrator,
    "pcdyn.Massive": Massive,
    "pcdyn.Massless": Massless,
    "pcdyn.Motion": Motion,
    "pcdyn.Noise": Noise,
    "pcdyn.Output": Output,
    "pcdyn.OutputSum": OutputSum,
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
    "pcdyn.System": System,
    "pcdyn.Thinning": Thinning,
    "pcdyn.Trace": Trace,
    "pcdyn.Triangle": Triangle,
    "pcdyn.TsodyksMarkram": TsodyksMarkram,
    "pcdyn.Wiring": Wiring,
}

_ELEMENTWISE = ("abs", "cos", "exp", "log", "log1p", "negative", "ravel", "sin", "sqrt", "square")
# The layers of `equinox.nn` hold these as fields.
_POOLING_OPERATIONS = ("add", "max", "min")
_POOLING_REDUCTIONS = ("max", "mean", "min", "sum")
_FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")


def name_of(definition: Any) -> str:
    """The name under which a class or a function is saved."""
    for name, built_in in _built_in_names().items():
        if definition is built_in:
            return name

    name = getattr(definition, "__name__", "")
    package, _, _ = str(getattr(definition, "__module__", "")).partition(".")
    if package in ("pcdyn", "equinox"):  # It is not the user's own, to be given to `load`.
        raise InputError(
            f"Cannot save a {name or type(definition).__name__}. A file holds a model and a run's "
            ".state. It holds no results, events or compiled functions."
        )
    if not name.isidentifier():
        raise InputError(
            f"Cannot save {definition!r}, because a file holds no code and this has no name. "
            "Use a function made with def, or an equinox module."
        )
    return name


def loadable_names(custom: Iterable[Any]) -> dict[str, Any]:
    """Everything that may be loaded, by name: what is built in, and the user's `custom`."""
    if isinstance(custom, Iterable):
        custom = list(custom)
    if not (isinstance(custom, list) and all(callable(definition) for definition in custom)):
        raise InputError(f"custom must be a list of classes and functions, not {custom!r}.")

    custom_names = {getattr(definition, "__name__", ""): definition for definition in custom}
    return _built_in_names() | custom_names


@functools.cache
def _built_in_names() -> dict[str, Any]:
    """All that a file can name without the user's help. An object is saved by its first name."""
    names: dict[str, Any] = dict(PCDYN_CLASSES)
    for name, member in _public_callables(eqx.nn).items():
        if isinstance(member, type) and issubclass(member, eqx.Module):
            names[name] = member
    names |= _public_callables(jax.nn)

    # An MLP's default activations are private objects of equinox.
    mlp_arguments = inspect.signature(eqx.nn.MLP.__init__).parameters
    for argument in ("activation", "final_activation"):
        names[f"equinox.nn.MLP.{argument}"] = mlp_arguments[argument].default

    names |= {f"jax.numpy.{name}": getattr(jnp, name) for name in _ELEMENTWISE}
    names |= {f"jax.lax.{name}": getattr(jax.lax, name) for name in _POOLING_OPERATIONS}
    names |= {f"jax.numpy.{name}": getattr(jnp, name) for name in _POOLING_REDUCTIONS}
    names |= {name: getattr(jnp, name) for name in _FLOAT_TYPES}
    names["equinox.Partial"] = eqx.Partial
    return names


def _public_callables(module: ModuleType) -> dict[str, Any]:
    """A module's public classes and functions, by their full names."""
    return {
        f"{module.__name__}.{name}": member
        for name, member in inspect.getmembers(module, callable)
        if not name.startswith("_")
    }
