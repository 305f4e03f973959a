"""How much better than a pulse does the designed stimulus tell mass from delay?

Each truth is recorded with a pulse in white noise, and a stimulus is designed from that fit. The
deviance is what the true model gains when both are fitted again to the truth's own clean response.
"""

import numpy as np

import pcdyn as pc
from benchmarks import harness
from benchmarks.calibration import SIZE, STIMULUS, TIME, driven, step_response

TRUTHS = {f"ζ = {zeta}": {"mass": 1, "friction": 2 * zeta} for zeta in (0.4, 0.6, 0.8)}
TRUTHS |= {f"D = {d}": {"friction": 1, "loop_delay": d, "loop_share": 0.92} for d in (1.05, 0.79)}


def deviance(step, stimulus):
    result = pc.compare(TIME, stimulus, clean := driven(step, stimulus))
    massive, delayed = (np.sum((x.fitted - clean) ** 2) for x in (result.massive, result.delayed))
    return (delayed - massive) / SIZE**2


def run(quick: bool = False) -> dict:
    rows = []
    print("truth     seed   pulse  designed  ratio  verdicts before and after")
    for name, values in list(TRUTHS.items())[: 1 if quick else None]:
        step, sign = step_response(values), 1 if "mass" in values else -1
        pulse = sign * deviance(step, STIMULUS)
        for seed in (10,) if quick else (10, 11):
            errors = np.random.default_rng(seed).normal(0, SIZE, (2, len(TIME)))
            before = pc.compare(TIME, STIMULUS, driven(step, STIMULUS) + errors[0])
            stimulus = pc.separating_stimulus(before).stimulus
            designed = sign * deviance(step, stimulus)
            after = pc.compare(TIME, stimulus, driven(step, stimulus) + errors[1])
            rows.append({"truth": name, "seed": seed, "pulse": pulse, "designed": designed})
            rows[-1] |= {"before": before.verdict, "after": after.verdict}
            figures = f"{seed:4}{pulse:8.1f}{designed:10.0f}{designed / pulse:7.1f}"
            print(f"{name:10}{figures}  {before.verdict}, {after.verdict}", flush=True)
    return {"runs": rows}


if __name__ == "__main__":
    harness.save("stimulus_design", run())
