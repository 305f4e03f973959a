"""A predictive-coding network as a scikit-learn classifier."""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pcdyn.core.counts import as_count
from pcdyn.core.errors import InputError
from pcdyn.core.parameters import as_floats
from pcdyn.predictive.learning import learn, weights_of
from pcdyn.predictive.networks import dense_hierarchy
from pcdyn.predictive.relaxation import relax

_INPUT_LENGTH = 4.0  # The root-mean-square length of a scaled sample.
_USUAL_EPOCHS = 20
_MIN_UPDATES = 400  # A small data set needs more than the usual epochs to get enough updates.
_FLOAT_TYPES = [np.float64, np.float32]  # Features of any other type become the first.
_MAX_SEED = 2**31 - 1  # It must fit a signed 32-bit integer.
_BLOCK = 256  # Predicting in blocks of one size compiles once for any number of samples.


@optax.inject_hyperparams
def _annealed_adam(rate: Any, decay: Any, updates: Any) -> optax.GradientTransformation:
    """AdamW, with a rate that falls to zero along a cosine over that many updates."""

    def schedule(update: Any) -> Array:
        return rate * jnp.cos(jnp.pi / 2 * update / updates) ** 2

    return optax.adamw(schedule, weight_decay=decay)


# The settings live in this optimiser's state, so a search over them compiles nothing new.
_OPTIMIZER = _annealed_adam(rate=0.0, decay=0.0, updates=1.0)


class PCClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that learns by predictive coding, with local weight updates.

    It holds the features at the top of a dense `Hierarchy` and the one-hot class at the bottom.
    The features are centred, and divided by one common scale. If their units differ, put a
    `StandardScaler` in front.

    Args:
        hidden_layer_sizes: The widths of the hidden layers, from the features on.
        activation: "relu", "tanh", "gelu", "silu" or "identity".
        epochs: Passes through the data. By default 20, or enough for 400 updates if that is more.
        batch_size: The samples in each update.
        learning_rate: AdamW's first rate, which falls to zero along a cosine.
        weight_decay: AdamW's weight decay.
        steps: Relax each batch with this many steps of massive motion. By default, it relaxes
            with one sweep from the bottom up, which is cheaper and learns deep networks better.
        random_state: Seeds the weights and the shuffling.

    Attributes:
        model_: The trained `Hierarchy`. Its top takes ``(X - mean_) / scale_``.
        classes_: The labels, in the order of the bottom level.
        mean_: The mean of each feature.
        scale_: The common scale.
        free_energy_curve_: The mean relaxed free energy at each update.

    Example:
        >>> PCClassifier(random_state=0).fit(X, y).score(X_test, y_test)
    """

    def __init__(
        self,
        hidden_layer_sizes: int | tuple[int, ...] = (300, 300),
        activation: str = "relu",
        *,
        epochs: int | None = None,
        batch_size: int = 64,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.3,
        steps: int | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.weight_decay = weight_decay
        self.steps = steps
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Learn new weights from features `X`, [sample, feature], and labels `y`."""
        X, y = validate_data(self, _unmasked(X), _unmasked(y), dtype=_FLOAT_TYPES)  # pyright: ignore
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise InputError("y holds only one class. Give samples of at least two.")

        hidden = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if self.steps is not None:
            # With fewer, no error would reach the first weights.
            as_count(self.steps, "At this depth, steps", least=len(hidden) + 1)

        seed = check_random_state(self.random_state).randint(_MAX_SEED)
        sizes = [X.shape[1], *hidden, len(classes)]
        model = dense_hierarchy(sizes, self.activation, seed=seed)

        epochs, settings = self._schedule(len(X))
        optimizer_state: Any = _OPTIMIZER.init(weights_of(model))
        optimizer_state = optimizer_state._replace(hyperparams=settings)

        mean = X.mean(axis=0, dtype=float)
        scale = _common_scale(X)
        one_hot = labels[:, None] == np.arange(len(classes))
        learned = learn(
            model,
            one_hot,
            _scaled(X, mean, scale),
            optimizer=_OPTIMIZER,
            optimizer_state=optimizer_state,
            epochs=epochs,
            batch_size=self.batch_size,
            steps=self.steps,
            seed=seed,
        )

        self.model_ = learned.model
        self.free_energy_curve_ = learned.free_energy
        self.classes_ = classes
        self.mean_ = mean
        self.scale_ = scale
        return self

    def decision_function(self, X: Any) -> Float[np.ndarray, "sample *class"]:
        """The network's prediction of each one-hot value. With two classes, their difference."""
        outputs = self._outputs(X)
        if len(self.classes_) == 2:
            return outputs[:, 1] - outputs[:, 0]
        return outputs

    def predict(self, X: Any) -> np.ndarray:
        """The class whose one-hot value is predicted highest."""
        best = self._outputs(X).argmax(axis=1)
        return self.classes_[best]

    def _schedule(self, samples: int) -> tuple[int, dict[str, Array]]:
        """The number of epochs, and the arguments of `_annealed_adam`."""
        updates_per_epoch = math.ceil(samples / as_count(self.batch_size, "batch_size"))
        if self.epochs is None:
            epochs = max(_USUAL_EPOCHS, math.ceil(_MIN_UPDATES / updates_per_epoch))
        else:
            epochs = as_count(self.epochs, "epochs")

        rate = as_floats(self.learning_rate)
        decay = as_floats(self.weight_decay)
        if np.shape(rate) or rate is None or not 0 < rate < math.inf:
            raise InputError(f"learning_rate must be above 0, not {self.learning_rate!r}.")
        if np.shape(decay) or decay is None or not 0 <= decay < math.inf:
            raise InputError(f"weight_decay must be at least 0, not {self.weight_decay!r}.")

        updates = as_floats(epochs * updates_per_epoch)
        return epochs, {"rate": rate, "decay": decay, "updates": updates}

    def _outputs(self, X: Any) -> Float[np.ndarray, "sample class"]:
        """The bottom level as the features predict it, with no relaxation."""
        check_is_fitted(self, "model_")
        X = validate_data(self, _unmasked(X), reset=False, dtype=_FLOAT_TYPES)  # pyright: ignore
        samples, features = X.shape

        padding = -samples % _BLOCK  # The rows that fill the last block.
        padded = np.pad(_scaled(X, self.mean_, self.scale_), [(0, padding), (0, 0)])
        blocks = padded.reshape(-1, _BLOCK, features)
        outputs = [relax(self.model_, top=block, steps=0).bottom for block in blocks]
        return np.concatenate(outputs)[:samples]


def _unmasked(data: Any) -> Any:
    """scikit-learn would read the numbers under a mask."""
    if np.ma.is_masked(data):
        raise InputError("The data have masked entries. Drop those samples, or impute them.")
    return data


def _common_scale(X: Float[np.ndarray, "sample feature"]) -> float:
    """The divisor that gives centred samples the length `_INPUT_LENGTH`, or 1 if none differ."""
    rms_length = math.sqrt(X.var(axis=0, dtype=float).sum())
    scale = rms_length / _INPUT_LENGTH
    return 1.0 if scale == 0 else scale


def _scaled(
    X: Float[np.ndarray, "sample feature"], mean: Float[np.ndarray, " feature"], scale: float
) -> Float[np.ndarray, "sample feature"]:
    """Features for the network, in JAX's precision. They are centred first, which loses less."""
    return ((X - mean) / scale).astype(jnp.result_type(float))
