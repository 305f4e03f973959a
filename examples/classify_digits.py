"""Classify scikit-learn's digits with a predictive-coding network."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import ConfusionMatrixDisplay
from sklearn.model_selection import train_test_split

import pcdyn as pc


def main(quick=False):
    x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
    classifier = pc.PCClassifier(epochs=2 if quick else None, random_state=0).fit(x, y)
    guesses = classifier.predict(x_test)
    accuracy = np.mean(guesses == y_test)
    print(f"Test accuracy: {accuracy:.1%}")

    with pc.plot.styled():
        figure, (curve, confusion) = plt.subplots(1, 2, figsize=(8, 3.6))
        curve.semilogy(classifier.free_energy_curve_)
        curve.set(title="Learning", xlabel="weight update", ylabel="relaxed free energy")
        ConfusionMatrixDisplay.from_predictions(
            y_test, guesses, ax=confusion, cmap="Blues", colorbar=False
        )
        confusion.set_title(f"{accuracy:.1%} of {len(y_test)} test digits")
        figure.savefig("classify_digits.png", dpi=120)
    return accuracy


if __name__ == "__main__":
    main()
