"""Build a described network as a Brian 2 C++ standalone program.

    python brian_network.py DESCRIPTION FOLDER [THREADS]

It is written for Brian's speed. All neurons are one float32 group with an update that vectorises.
Currents and traces belong to neurons, so a synapse is touched only at spikes. Projections that do
not learn are merged. One second of Brian's clock stands for one step, which keeps resets exact.
"""

import json
import os
import pickle
import sys
from collections import defaultdict
from pathlib import Path

import brian2 as b2
import numpy as np

# The order within a step. Jumps from neurons are sent last, and so land in the next step.
STAGES = "restart generate input relay arrive update threshold currents reset learn jumps".split()  # noqa: SIM905
LARGEST_TIMED_ARRAY = 20_000_000


class Cells:
    """The variables and the code of a NeuronGroup, collected line by line."""

    def __init__(self):
        self.variables, self.update, self.reset = {}, [], []

    def add(self, name, update=None, reset=None, first=0.0):
        if name not in self.variables:
            self.variables[name] = first
            self.update += [update] if update else []
            self.reset += [reset] if reset else []
        return name


class Builder:
    """Turns a description into Brian's objects."""

    def __init__(self, description):
        self.spec, self.dt = description, description["dt"]
        self.cells, self.sources = Cells(), Cells()
        self.constants = {"larger": _chooser("larger", ">"), "smaller": _chooser("smaller", "<")}
        self.tables = {}
        self.network, self.outputs = b2.Network(), {}

    def number(self, value):
        """A name for a float32 constant, as literals would turn the arithmetic into float64."""
        if np.ndim(value):
            self.tables[name := f"table{len(self.tables)}"] = np.asarray(value)
            return name
        name = f"k{float(value):.9g}".replace("-", "m").replace(".", "p")
        self.constants[name] = np.float32(value)
        return name

    def decay(self, tau):
        return self.number(np.exp(-self.dt / np.asarray(tau, float)))

    def at(self, stage, *things, offset=0):
        for thing in things:
            thing.when, thing.order = "start", 10 * STAGES.index(stage) + offset

    def build(self):
        spec, cells = self.spec, self.cells
        taus = sorted({x["tau"] for x in spec["projections"].values()} - {None})
        currents = [cells.add(f"current{tau:g}") for tau in taus]
        {"Izhikevich": self.izhikevich, "LIF": self.lif}[spec["neuron"]](currents)
        cells.update += [f"current{tau:g} *= {self.decay(tau)}" for tau in taus]
        early = f"early += int(t_in_timesteps < {spec['window']})"
        cells.reset += [early, "spikes += 1"]

        fixed, plastic = defaultdict(list), {}
        for name, x in spec["projections"].items():
            if x["rule"]:
                plastic[name] = {"PCL": self.pcl, "PairRule": self.pair}[x["rule"]["name"]](name, x)
            else:
                fixed[x["external"], x["tau"]].append(x)

        self.group = self.neuron_group()
        if spec["input"] and "width" not in spec["input"]:
            self.relays = self.counted_events()
        elif "pulse" in cells.variables:
            channels = np.arange(spec["size"])
            self.feed(self.group, spec["input"]["channel"], channels, f"pulse = {self.width}")
        for projections in fixed.values():
            self.fixed(projections)
        for name, code in plastic.items():
            self.plastic(name, spec["projections"][name], *code)
        self.network.run(spec["steps"] * b2.second, namespace=self.constants)

    def izhikevich(self, currents):
        n, given, pulses = self.number, self.spec["parameters"], self.spec["input"]
        p = {name: n(value) for name, value in given.items()}
        self.width, steps, size = n(pulses["width"]), self.spec["steps"], self.spec["size"]
        if steps * size <= LARGEST_TIMED_ARRAY:
            drive = np.zeros((steps + pulses["width"], size), "float32")
            for lag in range(pulses["width"]):
                drive[pulses["step"] + lag, pulses["channel"]] = pulses["amplitude"]
            self.constants["drive"] = b2.TimedArray(drive, dt=b2.second)
            self.cells.update += ["given = drive(t, i)"]
        else:
            self.cells.add(
                "pulse", f"given = {n(pulses['amplitude'])} * larger(smaller(pulse, 1), 0)"
            )
            self.cells.update += ["pulse -= 1"]
        current, dt = " + ".join(["given", *currents]), n(self.dt)
        self.cells.add("v", reset=f"v = {p['c']}", first=given["v_start"])
        self.cells.add("u", reset=f"u += {p['d']}", first=given["b"] * given["v_start"])
        self.cells.update += [
            f"rate = {n(0.04)} * v * v + {n(5)} * v + {n(140)} - u + {current}",
            f"u += {dt} * {p['a']} * ({p['b']} * v - u)",
            f"v += {dt} * rate",
            *self.floor(),
        ]
        self.threshold = f"v >= {n(30)}"

    def lif(self, currents):
        n, cells, given = self.number, self.cells, self.spec["parameters"]
        leak = np.exp(-self.dt / np.asarray(given["tau"], float))
        cells.add("v", reset=f"v = {n(given['v_reset'])}", first=given["v_start"])
        new = f"v * {n(leak)}"
        if currents:
            new += f" + {n(given['tau'] * (1 - leak))} * ({' + '.join(currents)})"
        if "refractory_drop" in given:
            fade = f"recovery *= {self.decay(given['refractory_tau'])}"
            cells.add("recovery", fade, "recovery = 1")
            new += f" + jump - events * recovery * {n(given['refractory_drop'])}"
        if self.spec["refractory"]:
            # A countdown is faster than Brian's own refractoriness, which compares float64 times.
            cells.add("rest", reset=f"rest = {self.spec['refractory']}")
            cells.update += [
                f"v += ({new} - v) * larger(smaller({n(1)} - rest, 1), 0)",
                "rest -= 1",
            ]
        else:
            cells.update += [f"v = {new}"]
        cells.update += self.floor()
        if "refractory_drop" in given:
            cells.add("jump", "jump = 0")
            cells.add("events", "events = 0")
        self.threshold = f"v >= {n(given['v_threshold'])}"

    def floor(self):
        if (floor := self.spec["parameters"].get("v_floor")) is None:
            return []
        return [f"v = larger(v, {self.number(floor)})"]

    def neuron_group(self):
        cells = self.cells
        lines = [f"{name} : 1" for name in (*cells.variables, "early", "spikes")]
        lines += [f"{name} : 1 (constant)" for name in self.tables]
        group = b2.NeuronGroup(
            self.spec["size"], "\n".join(lines), threshold=self.threshold, reset=_lines(cells.reset)
        )
        for name, value in (cells.variables | self.tables).items():
            if np.any(value):
                setattr(group, name, value)
        self.schedule(group, cells, "update", "threshold")
        self.at("reset", group.resetter["spike"])
        self.outputs |= {name: group.variables[name] for name in ("early", "spikes")}
        return group

    def schedule(self, group, cells, update, threshold):
        self.at(update, group.run_regularly(_lines(cells.update)))
        self.at(threshold, group.thresholder["spike"], offset=1)
        self.restart(group, cells.variables)
        self.network.add(group)

    def restart(self, group, firsts):
        if self.spec["reset"] and firsts:
            code = _lines(f"{name} = {first}" for name, first in firsts.items())
            self.at("restart", group.run_regularly(code, dt=self.spec["window"] * b2.second))

    def feed(self, group, indices, targets, code):
        """Generate the input's events at these indices, each wired to one of `targets`."""
        times = self.spec["input"]["step"] * b2.second
        generator = b2.SpikeGeneratorGroup(len(targets), indices, times, when="start", order=10)
        synapses = b2.Synapses(generator, group, on_pre=code)
        synapses.connect(i=np.arange(len(targets)), j=targets)
        self.at("input", synapses.pre)
        self.network.add(generator, synapses)

    def counted_events(self):
        """Relays that carry counts, as a generator emits one spike a step at most."""
        given, sources = self.spec["input"], self.sources
        size, most = given["size"], given["count"].max()
        sources.add("incoming")
        sources.add("number")
        sources.update = ["number = incoming", "incoming = 0", *sources.update]
        lines = _lines(f"{name} : 1" for name in sources.variables)
        relays = b2.NeuronGroup(size, lines, threshold="number > 0")
        self.schedule(relays, sources, "relay", "relay")
        indices = given["channel"] + size * (given["count"] - 1)
        self.feed(relays, indices, np.tile(np.arange(size), most), f"incoming = 1 + i // {size}")
        return relays

    def delivery(self, x, signed):
        if x["tau"] is not None:
            return [f"current{x['tau']:g}_post += {signed}"]
        count = "number_pre" if x["external"] else self.number(1)
        return [f"jump_post += {count} * {signed}", f"events_post += {count}"]

    def connect(self, x, model, on_pre, on_post=()):
        source = self.relays if x["external"] else self.group
        passes = {f"pass{k}": _lines(code) for k, code in enumerate(on_post)}
        synapses = b2.Synapses(
            source, self.group, _lines(model), on_pre=_lines(on_pre), on_post=passes or None
        )
        synapses.connect(i=x["source"], j=x["target"])
        self.at("arrive" if x["external"] else "currents" if x["tau"] else "jumps", synapses.pre)
        for k, name in enumerate(passes):
            self.at("learn", getattr(synapses, name), offset=k)
        self.network.add(synapses)
        return synapses

    def fixed(self, projections):
        weight = np.concatenate([x["sign"] * _per_synapse(x) for x in projections])
        ends = {key: np.concatenate([x[key] for x in projections]) for key in ("source", "target")}
        order = np.lexsort((ends["target"], ends["source"]))
        merged = projections[0] | {key: index[order] for key, index in ends.items()}
        if (weight == weight[0]).all():
            self.connect(merged, [], self.delivery(merged, self.number(weight[0])))
        else:
            self.connect(merged, ["w : 1"], self.delivery(merged, "w")).w = weight[order]

    def plastic(self, name, x, variables, on_pre, on_post):
        model = [f"{variable} : 1" for variable in variables]
        if x["kernel"] is None:
            owner = synapses = self.connect(x, [*model, "w : 1"], on_pre, on_post)
            owner.w = x["weight"]
        else:
            shared = ("w", "change", "unscaled")
            owner = b2.NeuronGroup(len(x["weight"]), _lines(f"{key} : 1" for key in shared))
            owner.w = x["weight"]
            model += ["entry : integer (constant)", *(f"{key} : 1 (linked)" for key in shared)]
            synapses = self.connect(x, model, on_pre, on_post)
            synapses.entry = x["kernel"]
            for key in shared:
                setattr(synapses, key, b2.linked_var(owner, key, index="entry"))
            self.network.add(owner)
        self.restart(synapses, {"depression": 0} if variables else {})
        self.outputs[name] = owner.variables["w"]

    def trace(self, kind, tau):
        """A per-neuron trace that rises by 1 at each spike."""
        name = f"{kind}{tau:g}"
        return self.cells.add(name, f"{name} *= {self.decay(tau)}", f"{name} += 1")

    def arrivals(self, x, tau):
        """The trace of presynaptic spikes, as they reach the synapse."""
        name, decay = f"arrived{tau:g}", self.decay(tau)
        if x["external"]:
            return self.sources.add(name, f"{name} = {name} * {decay} + number")
        if x["tau"] is not None:
            return self.trace("trace", tau)
        fired = self.cells.add(f"fired{tau:g}", reset=f"fired{tau:g} = 1")
        return self.cells.add(name, f"{name} = {name} * {decay} + {fired}\n{fired} = 0")

    def reweigh(self, x, new, unseen=0):
        """Set a weight, and keep the current at Σ weight × activation."""
        if x["tau"] is None:
            return [f"w = {new}"]
        activation = f"({self.trace('trace', x['tau'])}_pre + {self.number(unseen)})"
        moved = (
            f"current{x['tau']:g}_post += {self.number(x['sign'])} * (next_w - w) * {activation}"
        )
        return [f"next_w = {new}", moved, "w = next_w"]

    def pair(self, name, x):
        n, rule = self.number, x["rule"]
        trace, top = self.trace("trace", rule["tau"]), n(rule["w_max"])
        lower = self.reweigh(x, f"larger(w - {n(rule['loss'])} * {trace}_post, 0)", unseen=1)
        higher = self.reweigh(x, f"smaller(w + {n(rule['gain'])} * {trace}_pre, {top})")
        return [], self.delivery(x, f"{n(x['sign'])} * w") + lower, [higher]

    def pcl(self, name, x):
        n, cells, rule = self.number, self.cells, x["rule"]
        tau, rate, top = rule["tau"], n(rule["rate"]), n(rule["w_max"])
        pre, last = f"{self.arrivals(x, tau)}_pre", f"last{tau:g}"
        before = cells.add(f"before{tau:g}", reset=f"before{tau:g} = {last}")
        cells.add(last, f"{last} *= {self.decay(tau)}", f"{last} = 1")
        seen = f"{last}_post" if x["tau"] else f"{last}_post * {self.decay(tau)}"
        on_pre = self.delivery(x, f"{n(x['sign'])} * w")
        on_pre += [f"depression += {seen}" + " * number_pre" * x["external"]]
        learn = [
            f"potentiation = {pre} - snapshot * {before}_post",
            f"step = {rate} * (({top} - w) * potentiation - w * depression)",
            "depression = 0",
            f"snapshot = {pre}",
        ]
        variables, stepped = ["depression", "snapshot"], "larger(w + step, 0)"
        if x["total"] is None:
            return variables, on_pre, [learn + self.reweigh(x, stepped)]
        total = cells.add(f"sum_{name}", reset=f"sum_{name} = 0") + "_post"
        scale = f"{n(x['total'])}{'_post' * np.ndim(x['total'])} / {total}"
        if x["kernel"] is None:
            variables += ["unscaled"]
            passes = [[*learn, f"unscaled = {stepped}", f"{total} += unscaled"]]
        else:
            # Several positions can fire at once, so all changes are summed before any is applied.
            apply = ["w = larger(w + change, 0)", "change = 0", "unscaled = w"]
            passes = [[*learn, "change += step"], [*apply, f"{total} += w"]]
        return variables, on_pre, [*passes, self.reweigh(x, f"unscaled * {scale}")]


def _chooser(name, comparison):
    """A float32 maximum or minimum. Brian's `clip` compares in float64, which is slower."""
    function = b2.Function(None, arg_units=[1, 1], return_unit=1)
    code = f"static inline float {name}(float a, float b) {{ return a {comparison} b ? a : b; }}"
    function.implementations.add_implementation("cpp", code, name=name)
    return function


def _lines(lines):
    return "\n".join(lines)


def _per_synapse(x):
    return x["weight"] if x["kernel"] is None else x["weight"][x["kernel"]]


def configure(threads):
    b2.set_device("cpp_standalone", build_on_run=False)
    b2.prefs.core.default_float_dtype = np.float32
    b2.prefs.codegen.cpp.extra_compile_args_gcc = ["-w", "-O3", "-ffast-math", "-march=native"]
    b2.prefs.codegen.cpp.extra_link_args = ["-ffast-math"]  # Flushes denormal numbers to zero.
    b2.prefs.devices.cpp_standalone.openmp_threads = 0 if threads == "1" else int(threads)
    b2.prefs.devices.cpp_standalone.extra_make_args_unix = [f"-j{os.cpu_count()}"]
    b2.BrianLogger.log_level_error()


def built(folder, outputs):
    """Compile the program, and print the file that each output will be in."""
    b2.device.build(directory=folder, run=False, with_output=False)
    print(json.dumps({name: b2.device.get_array_filename(x) for name, x in outputs.items()}))


def main(description, folder, threads="1"):
    configure(threads)
    b2.defaultclock.dt = b2.second
    builder = Builder(pickle.loads(Path(description).read_bytes()))
    builder.build()
    built(folder, builder.outputs)


if __name__ == "__main__":
    main(*sys.argv[1:])
