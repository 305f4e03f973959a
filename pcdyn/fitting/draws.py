"""Posterior draws as an xarray Dataset, with what shows whether they can be trusted."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy import special

from pcdyn.core.paths import listed
from pcdyn.fitting.sampling import Draws

Chains = Float[np.ndarray, "chains draws *shape"]

# These are the limits that Vehtari et al. (2021) give, and that ArviZ and Stan warn at.
_MAX_R_HAT = 1.01
_MIN_ESS_PER_CHAIN = 100


class Variable(NamedTuple):
    """A parameter's draws, its estimate, and any labels of its first axis."""

    chains: Chains
    estimate: np.ndarray
    labels: list[Any] | None


def as_dataset(variables: Mapping[str, Variable], draws: Draws) -> xr.Dataset:
    """With the diagnostics as attributes, since ArviZ takes every variable for a parameter."""
    arrays = {path: _as_array(path, variable) for path, variable in variables.items()}
    attrs = {
        "divergences": int(draws.has_diverged.sum()),
        "max_r_hat": float(max(np.max(array.attrs["r_hat"]) for array in arrays.values())),
        "min_ess": float(min(np.min(array.attrs["ess"]) for array in arrays.values())),
        "evaluations": draws.evaluations,
    }
    return xr.Dataset(arrays, attrs=attrs)


def doubts(dataset: xr.Dataset) -> list[str]:
    """A sentence for each diagnostic that is bad."""
    sentences = []
    chains = dataset.sizes["chain"]
    if dataset.attrs["divergences"]:
        sentences.append(
            f"{dataset.attrs['divergences']:,} of {chains * dataset.sizes['draw']:,} draws "
            "diverged or met values at which the model fails, so a part of the posterior may be "
            "missing. Try narrower priors or a longer warmup."
        )
    if dataset.attrs["max_r_hat"] > _MAX_R_HAT:
        worst = max(dataset, key=lambda path: np.max(dataset[path].attrs["r_hat"]))
        sentences.append(
            f"The chains disagree about {worst}: R-hat is {dataset.attrs['max_r_hat']:.3f}, and "
            f"should be at most {_MAX_R_HAT}. Take more draws."
        )
    if dataset.attrs["min_ess"] < _MIN_ESS_PER_CHAIN * chains:
        worst = min(dataset, key=lambda path: np.min(dataset[path].attrs["ess"]))
        sentences.append(
            f"The draws of {worst} are worth {dataset.attrs['min_ess']:.0f} independent ones, and "
            f"should be worth {_MIN_ESS_PER_CHAIN * chains}. Take more draws."
        )
    return sentences


def _as_array(path: str, variable: Variable) -> xr.DataArray:
    chains, estimate, labels = variable
    dims = ["chain", "draw", *(f"{path}_dim_{axis}" for axis in range(estimate.ndim))]
    coords: dict[str, Any] = {
        dim: np.arange(length) for dim, length in zip(dims, chains.shape, strict=True)
    }
    if labels is not None:
        del coords[dims[2]]
        dims[2] = f"{path}_label"
        coords[dims[2]] = [_as_coordinate(label) for label in labels]

    columns = chains.reshape(*chains.shape[:2], -1)
    r_hat, ess = _diagnostics(columns)
    attrs = {"estimate": estimate.ravel(), "r_hat": r_hat, "ess": ess}  # NetCDF needs them flat.
    if not estimate.ndim:
        attrs = {name: float(numbers[0]) for name, numbers in attrs.items()}
    # xarray hands attributes on to what is computed from an array, so they say whose they are.
    return xr.DataArray(chains, coords, dims, attrs={"path": path, **attrs})


def _as_coordinate(label: Any) -> Any:
    """The labels from several columns are joined, since a coordinate has one entry for each."""
    return ", ".join(map(str, listed(label))) if isinstance(label, tuple) else label


def _diagnostics(columns: Float[np.ndarray, "chains draws n"]) -> tuple[np.ndarray, np.ndarray]:
    """Split R-hat and bulk ESS, both of ranks (Vehtari et al. 2021)."""
    half = columns.shape[1] // 2
    halves = np.concatenate([columns[:, :half], columns[:, -half:]])
    scores = _normal_scores(halves)
    of_spread = _normal_scores(abs(halves - np.median(halves, axis=(0, 1))))
    with np.errstate(all="ignore"):
        r_hat = np.maximum(gelman_rubin(scores), gelman_rubin(of_spread))
        ess = effective_sample_size(scores)

    # Chains that alternate can give any estimate, even a negative one. Stan has the same limit.
    count = 2 * half * len(columns)
    most = count * np.log10(count)
    ess = np.where(ess > 0, np.minimum(ess, most), most)
    # What never moves, as the damping ratio of a layer with nothing free, has nothing to diagnose.
    is_constant = np.ptp(columns, axis=(0, 1)) == 0
    return np.where(is_constant, 1.0, r_hat), np.where(is_constant, count, ess)


def _normal_scores(chains: Float[np.ndarray, "chains draws n"]) -> np.ndarray:
    pooled = chains.reshape(-1, chains.shape[-1])
    ranks = np.empty(pooled.shape)
    for number, column in enumerate(pooled.T):  # Ties share their mean rank.
        _, which, counts = np.unique(column, return_inverse=True, return_counts=True)
        ranks[:, number] = (np.cumsum(counts) - (counts - 1) / 2)[which]
    return special.ndtri((ranks - 3 / 8) / (len(pooled) + 1 / 4)).reshape(chains.shape)
