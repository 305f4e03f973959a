"""A method that misses the name of one of pcdyn's is refused, and users' own methods are not."""

import pytest

import pcdyn as pc


class Decay(pc.AbstractModel):
    def initial_flow(self):
        return {"x": 1.0}

    def vector_field(self, flow, drive):
        return {"x": -flow["x"]}


class Leak(pc.AbstractSynapse):
    def time_constants(self):
        return {"g": 1.0}

    def current(self, flow, v):
        return flow["g"]


ARGUMENTS = {
    pc.LIF: (1,),
    pc.Surprise: ("cells", 1.0),
    pc.TsodyksMarkram: (0.5, 100.0),
}


def build(base, **members):
    kind = type("Own", (base,), {"__module__": __name__, **members})
    return kind(u=pc.Massless()) if base is pc.Hierarchy else kind(*ARGUMENTS.get(base, ()))


@pytest.mark.parametrize(
    ("base", "name", "member", "meant"),
    [
        (pc.AbstractRule, "on_posts", lambda self, synapse: {}, "on_post"),
        (pc.AbstractRule, "onPre", lambda self, s: {}, "on_pre"),
        (pc.AbstractRule, "pre_trace", lambda self: {}, "pre_traces"),
        (pc.AbstractRule, "variable", ("tag",), "variables"),
        (pc.LIF, "recieve", lambda self, flow, jump, events: flow, "receive"),
        (pc.LIF, "rest", lambda self, flow: {}, "reset"),
        (pc.LIF, "time_constant", staticmethod(lambda: {}), "time_constants"),
        (Leak, "couplings", lambda self, flow: {}, "coupling"),
        (pc.TsodyksMarkram, "eficacy", lambda self, flow: 1.0, "efficacy"),
        (pc.Surprise, "current", lambda self, flow: {}, "currents"),
        (pc.Massless, "enrgy", lambda self, below, prediction: 0.0, "energy"),
        (pc.Hierarchy, "free_energi", lambda self, states, drive: 0.0, "free_energy"),
        (Decay, "difusion", lambda self: {}, "diffusion"),
        (pc.Step, "edge", lambda self: [], "edges"),
        (pc.Step, "max_steps", property(lambda self: 1.0), "max_step"),
    ],
)
def test_a_near_miss_is_refused(base, name, member, meant):
    with pytest.raises(pc.InputError, match=f"Own defines {name},.* Did you mean {meant}\\?"):
        build(base, **{name: member})


def test_a_near_miss_is_refused_in_a_mixin_and_over_a_parents_right_name():
    class Mixin:
        def on_psot(self, synapse):
            return {}

    class Right(pc.AbstractRule):
        def on_post(self, synapse):
            return {}

    class Both(Mixin, Right):
        pass

    with pytest.raises(pc.InputError, match="Mixin defines on_psot"):
        Both()


@pytest.mark.parametrize(
    ("base", "members"),
    [
        (pc.AbstractRule, {"on_post_count": lambda self, synapse: 0}),
        (pc.AbstractRule, {"target_weight": lambda self: 1.0}),
        (pc.AbstractRule, {"_on_posts": lambda self, synapse: {}}),
        (pc.AbstractRule, dict.fromkeys(["on_post", "on_posts"], lambda self, synapse: {})),
        (pc.LIF, {"rest": lambda self: -65.0}),
        (pc.LIF, {"rest": -65.0}),
        (pc.LIF, {"rest": lambda self, v: v, "shift": lambda self: self.rest(0.0)}),
        (pc.Hierarchy, {"learn": lambda self, data: self}),
        (Decay, {"flags": lambda self: [], "logs": lambda self: []}),
    ],
)
def test_other_methods_stay_legal(base, members):
    assert isinstance(build(base, **members), base)


def test_a_parent_may_hold_a_helper_for_its_children():
    class Parent(pc.LIF):
        def time_constant(self):
            return 5.0

    class Child(Parent):
        def describe(self):
            return f"{self.time_constant()} ms"

    assert Child(1).describe() == "5.0 ms"
