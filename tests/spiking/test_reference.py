"""Runs computed by jaxfne 0.5.8, matched spike for spike."""

import numpy as np
import pytest

import pcdyn as pc

UNIT, AMPLITUDE = 10.487397, 28.664974
FIELD = pc.ReceptiveField
# source, target, sign, connectivity, tau, w_max, rate, mean weight
TABLE = {
    "input_simple": ("input", "simple", 1, FIELD(7, 3), 7, 3, 0.000204 * 0.33, 50 / 200),
    "simple_local": ("simple", "simple", -1, FIELD(1), 7, 50, 0.816 * 0.02, 1500 / 63),
    "simple_distant": (
        *("simple", "simple", -1, FIELD(7, padding=3, centre=False)),
        *(7, 50, 2.652 * 0.02, 6500 / 960),
    ),
    "top_down": ("complex", "simple", -1, FIELD(3, transposed=True), 7, 50, 0.02856, 3500 / 512),
    "simple_complex": ("simple", "complex", 1, FIELD(3), 40, 4, 0.08 * 0.25, 1000 / 1024),
    "complex_local": ("complex", "complex", -1, FIELD(1), 40, 25, 0.048 * 0.04, 600 / 31),
}
SHAPES = {"input": (16, 16, 2), "simple": (4, 4, 16), "complex": (2, 2, 8)}


def pulses(on, dt, amplitude):
    steps, channels = np.nonzero(on)
    return pc.Pulses(pc.Events(steps * dt, channels, on.shape[1]), dt, amplitude)


@pytest.mark.parametrize(
    ("phase", "engine"),
    [("frozen", "events"), ("phase1", "events"), ("phase2", "events"), ("phase1", "masked")],
)
def test_the_column(shared, phase, engine):
    reference = np.load(shared / "reference" / "column_izhikevich.npz")
    parts = {name: pc.Izhikevich(shape, v_floor=-85.0) for name, shape in SHAPES.items()}
    for name, (source, target, sign, field, tau, w_max, rate, mean) in TABLE.items():
        unit = UNIT * (10 / 3 if target == "complex" else 1)
        parts[name] = pc.Projection(
            source,
            target,
            sign=sign,
            synapse=pc.Stepwise(),
            connectivity=field,
            weight=reference[f"initial/{name}"],
            rule=pc.PCL(tau, w_max * unit, rate),
            incoming_mean=mean * unit,
        )
    column = pc.Circuit(**parts)
    column = {
        "frozen": column.freeze(),
        "phase1": column.without("simple_distant", "top_down"),
        "phase2": column.freeze("input_simple", "*_local", "simple_complex"),
    }[phase]
    # A pulse lasts two steps, and ends with its sequence.
    on = reference["events"] > 0
    on[:, 1:] |= on[:, :-1].copy()
    drive = pulses(on.reshape(1200, 512), 0.5, AMPLITUDE)

    run = pc.simulate(
        column, drive, until=600.0, dt=0.5, reset_every=200.0, record="*.spikes", engine=engine
    )

    spikes = np.concatenate([run[f"{name}.spikes"].reshape(3, 400, -1) for name in SHAPES], -1)
    np.testing.assert_array_equal(spikes, reference[f"{phase}/spikes"])
    for name in TABLE:
        key = f"{phase}/{name}" if f"{phase}/{name}" in reference else f"initial/{name}"
        if name in column.parts:
            error = abs(column.weights(name, run.state) - reference[key]).max()
            assert error <= 1e-5 * reference[key].max()


def test_the_four_neuron_circuit(shared):
    reference = np.load(shared / "reference" / "circuit_izhikevich.npz")
    unit = 25.72 / 5.3
    rule = pc.PCL(tau=7.0, w_max=50 * unit, rate=2.652 * 0.02)
    circuit = pc.Circuit(
        lead=pc.Izhikevich(1),
        targets=pc.Izhikevich(3),
        inhibition=pc.Projection(
            "lead", "targets", sign=-1, weight=unit, rule=rule, synapse=pc.Stepwise()
        ),
    )
    on = reference["pulse_on"]
    drive = {"lead": pulses(on[:, :1], 0.1, 29.51), "targets": pulses(on[:, 1:], 0.1, 29.51)}

    run = pc.simulate(circuit, drive, until=10_500.0, dt=0.1, record=["*.spikes", "*.weight"])

    spikes = np.hstack([run["lead.spikes"], run["targets.spikes"]])
    np.testing.assert_array_equal(spikes, reference["spikes"])
    error = abs(run["inhibition.weight"][999::1000] - reference["weights"]).max()
    assert error <= 1e-5 * reference["weights"].max()
