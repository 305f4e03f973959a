"""Find the mass in a spiking neuron: fit an Izhikevich cell's response to a small current step.

Near rest the cell is second order. Linearised, the regular-spiking cell has m = 62.5 ms² and
γ = 38.75 ms, so ζ = 2.45. Its voltage overshoots all the same, because it mixes the state with its
velocity. The comparison sees only the current and the voltage. It recovers m and γ, but its verdict
is "massive-or-deeper": the cell does not ring, so two massless stages give the same response.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np

import pcdyn as pc


def main(quick=False):
    cell = pc.Izhikevich(1, v_start=-70.0)
    step, ts = pc.Step(on=20.0, off=220.0, amplitude=0.01), np.arange(0, 420, 0.25)
    with jax.enable_x64():  # float32 would lose steps this small beside −70 mV.
        run = pc.simulate(pc.Circuit(cell=cell), step, ts=ts, dt=0.005, record="cell.v")
        current, voltage = np.asarray(jax.vmap(step)(ts)), np.asarray(run["cell.v"])[:, 0]

    result = pc.compare(ts, current, voltage)
    print(result.summary(time_unit="ms"))
    alpha = 0.08 * -70 + 5
    predicted = (cell.a - alpha) / (2 * np.sqrt(cell.a * (cell.b - alpha)))
    print(f"\nFitted ζ = {result.massive.damping_ratio:.3f}. Linearised ζ = {predicted:.3f}.")

    with pc.plot.styled():
        figure, ax = plt.subplots(figsize=(7, 3.4))
        ax.plot(ts, 1000 * (voltage + 70), color="0.75", linewidth=5, label="Izhikevich cell")
        ax.plot(ts, 1000 * (result.massive.fitted[0] + 70), label="massive fit")
        ax.plot(ts, 1000 * (result.massless.fitted[0] + 70), ":", label="massless fit")
        ax.set(xlabel="Time (ms)", ylabel="Voltage above rest (µV)")
        ax.legend()
        figure.savefig("izhikevich_inertia.png", dpi=120)
    return result


if __name__ == "__main__":
    main()
