import dataclasses
import functools
import importlib
import json
import os
import subprocess
import sys
import textwrap
import threading
import time

import jax
import numpy as np
import pytest

import pcdyn as pc
from pcdyn.studies import Criterion, Measure, Study, runner
from pcdyn.studies.store import Store


def noisy():
    def run(seed, *, scale):
        draws = scale * np.random.default_rng(seed).normal(size=3)
        return {"first": draws[0], "pid": os.getpid(), "details": {"draws": draws}}

    return Study(name="noisy", run=run, settings={"scale": 1.0})


def firsts(results):
    return [run["first"] for run in results["noisy"]]


def test_summaries_leave_out_gaps_and_verdicts_name_the_failing_seeds():
    study = Study(
        name="squares",
        run=lambda seed: {"pair": [seed, seed**2], "odd": seed if seed % 2 else np.nan},
        measures=[Measure("pair", "Square", index=1), Measure("odd", "Odd")],
        criteria=[
            Criterion("small", "Below 10.", lambda run: run["pair"][1] < 10),
            Criterion("many", "Four runs.", lambda runs: len(runs) == 4, pooled=True),
        ],
    )
    summary = pc.studies.run(study, [1, 2, 3, 4]).to_dict()
    square, odd = summary["studies"][0]["measures"]
    assert (square["range"], square["text"]) == ([1, 16], "7.50 (1; 4; 9; 16)")
    assert (odd["mean"], odd["seeds"]) == (2, 2)
    assert "2 of 4 seeds" in odd["text"]
    assert summary["runs"][1] == {"study": "squares", "seed": 2, "pair": [2, 4], "odd": None}
    verdicts = [(c["passed"], c["failing_seeds"]) for c in summary["criteria"]]
    assert verdicts == [(False, [4]), (True, None)]


def test_results_do_not_depend_on_the_number_of_jobs():
    alone, spread = (pc.studies.run(noisy(), range(4), jobs=jobs) for jobs in (1, 2))
    assert firsts(alone) == firsts(spread)
    assert os.getpid() not in spread.to_pandas()["pid"].tolist()


def test_a_dask_cluster_gives_the_same_results(tmp_path):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    ) as cluster:
        address = cluster.scheduler_address
        remote = pc.studies.run(noisy(), range(4), scheduler=address, folder=tmp_path)
    assert firsts(remote) == firsts(pc.studies.run(noisy(), range(4)))
    assert os.getpid() not in remote.to_pandas()["pid"].tolist()
    assert pc.studies.run(noisy(), range(4), folder=tmp_path).reused == 4


def test_a_worker_with_another_version_is_refused():
    with pytest.raises(pc.InputError, match=r"differs from this one in: jax\."):
        runner._run_task([noisy()], 0, runner.versions() | {"jax": "0.1"})


def test_precision_is_the_studys_and_not_the_callers():
    study = Study(name="bits", run=lambda seed: {"bits": 8 * jax.numpy.zeros(()).itemsize})
    with jax.enable_x64():
        assert pc.studies.run(study, [0])["bits"][0]["bits"] == 32
    assert pc.studies.run(dataclasses.replace(study, x64=True), [0])["bits"][0]["bits"] == 64


def test_a_group_shares_a_costly_step():
    trained = functools.lru_cache(maxsize=1)(lambda seed: seed)
    names = {"a": "shared", "b": None, "c": "shared"}
    studies = [
        Study(name=name, run=lambda seed, g=group: {"x": trained(seed if g else -1)}, group=group)
        for name, group in names.items()
    ]
    pc.studies.run(studies, [1, 2, 3])
    assert trained.cache_info().hits == 3


def test_saved_runs_come_back_whole_and_damaged_ones_are_made_again(tmp_path):
    first = pc.studies.run(noisy(), [1, 2], folder=tmp_path)
    (damaged,) = tmp_path.glob("runs/*seed2*")
    damaged.write_bytes(damaged.read_bytes()[:100])
    seen = []
    again = pc.studies.run(noisy(), [1, 2, 3], folder=tmp_path, progress=lambda *x: seen.append(x))
    assert seen == [(1, 3), (2, 3), (3, 3)]
    np.testing.assert_equal(again["noisy"][:2], first["noisy"])


def test_a_progress_function_hears_of_each_run_and_no_bar_is_drawn(capsys):
    seen = []
    pc.studies.run(noisy(), [1, 2], progress=lambda done, total: seen.append((done, total)))
    assert seen == [(0, 2), (1, 2), (2, 2)]
    assert capsys.readouterr() == ("", "")


def test_a_progress_bar_counts_new_and_reused_runs(tmp_path, capsys):
    pc.studies.run(noisy(), [1], folder=tmp_path)
    pc.studies.run(noisy(), [1, 2, 3], folder=tmp_path, progress=True)
    printed = capsys.readouterr()
    assert "3/3" in printed.err
    assert printed.out == ""


@pytest.mark.parametrize("progress", [False, None])
def test_without_progress_nothing_is_printed(capsys, progress):
    pc.studies.run(noisy(), [1], progress=progress)
    assert capsys.readouterr() == ("", "")


def test_no_damaged_or_misplaced_run_is_used(tmp_path):
    runs = pc.studies.run(noisy(), [1, 2], folder=tmp_path)["noisy"]
    one, two = sorted(tmp_path.glob("runs/*"))
    store, whole = Store(tmp_path, [noisy()]), one.read_bytes()
    np.testing.assert_equal(store.load("noisy", 1), runs[0])
    with np.load(one) as archive:
        np.testing.assert_equal(archive["details/draws"], runs[0]["details"]["draws"])
    flipped = (whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in range(len(whole)))
    for damaged in (*flipped, b"", two.read_bytes()):
        one.write_bytes(damaged)
        assert store.load("noisy", 1) is None


@pytest.mark.slow
def test_a_worker_that_grows_is_replaced_without_a_warning(recwarn):
    def run(seed):
        if hasattr(sys, "grown"):
            sys.grown = np.ones(45_000_000)
            time.sleep(1.1)  # loky measures a worker at most once a second.
        else:
            sys.grown = None
        return {"pid": os.getpid()}

    results = pc.studies.run(Study(name="grows", run=run), range(6), jobs=2)
    assert results.to_pandas()["pid"].nunique() > 2
    assert not recwarn.list


def test_fingerprints_are_the_same_in_every_process():
    script = NOTEBOOK + (
        "from pcdyn.studies.fingerprint import fingerprint\n"
        "OFFSET = {'names': set('abcdefg'), 'array': jax.numpy.ones(2), 'cell': Cell()}\n"
        "print(fingerprint(study))"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": x}
        )
        for x in "12"
    )
    assert first == second


def test_other_settings_or_versions_reuse_nothing(tmp_path, monkeypatch):
    pc.studies.run(noisy(), [1], folder=tmp_path)
    assert pc.studies.run(noisy().with_settings(scale=2.0), [1], folder=tmp_path).reused == 0
    assert pc.studies.run(noisy(), [1], folder=tmp_path).reused == 1
    monkeypatch.setitem(runner.versions(), "source", "edited")
    assert pc.studies.run(noisy(), [1], folder=tmp_path).reused == 0


NOTEBOOK = """
import dataclasses, functools, equinox as eqx, jax, numpy as np, pcdyn as pc
OFFSET = np.array([101.0])

class Cell(eqx.Module):
    bias: jax.Array = pc.parameter(102.0)
    gain: float = eqx.field(default=1.0, converter=lambda x: x + 110)
    def extra(self):
        return self.bias + 103

@dataclasses.dataclass
class Plan:
    size: int = 104
    @property
    def more(self):
        return 105

@functools.cache
def helper(n, default=106):
    return helper(n - 1) if n else default + 107

@jax.jit
def compiled(x):
    return x + 108

INNER = 111
tagged = lambda: tagged.scale
tagged.scale = 112
first, second = (lambda: 0), (lambda: 113)

def make(closed):
    def run(seed):
        class Local:
            value = INNER
        if seed in {"a", "b"}:
            return Cell, compiled, tagged, second
        return {"x": closed + OFFSET + helper(2) + Plan().size + Plan().more}
    return run

study = pc.studies.Study(name="cells", run=make(109))
"""


@pytest.mark.parametrize("number", range(101, 114))
def test_any_edit_to_the_code_or_data_behind_a_run_reuses_nothing(tmp_path, monkeypatch, number):
    def reused(source):
        main = type(sys)("__main__")
        monkeypatch.setitem(sys.modules, "__main__", main)
        exec(source, vars(main))
        return pc.studies.run(main.study, [0], folder=tmp_path).reused

    assert [reused(NOTEBOOK), reused(NOTEBOOK + "unrelated = 1")] == [0, 1]
    assert reused(NOTEBOOK.replace(str(number), "7")) == 0


def test_code_that_has_only_moved_is_reused(tmp_path):
    def reused(cell, above):
        names = {"__name__": "__main__"}
        exec(compile(above + "run = lambda seed: {'x': [n for n in (1, 2)]}", cell, "exec"), names)
        return pc.studies.run(Study(name="moved", run=names["run"]), [0], folder=tmp_path).reused

    assert [reused("cell 1", ""), reused("cell 2", "\n\n")] == [0, 1]


def test_a_run_that_cannot_be_fingerprinted_is_made_again(tmp_path):
    lock = threading.Lock()
    study = Study(name="locked", run=lambda seed: {"x": lock.locked()})
    for _ in range(2):
        with pytest.warns(UserWarning, match="cannot be pickled"):
            assert pc.studies.run(study, [0], folder=tmp_path).reused == 0


def test_an_edit_to_an_imported_module_counts_once_it_is_loaded(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "own_protocol.py"
    file.write_text("def run(seed):\n    return {'x': 1}")
    module = importlib.import_module("own_protocol")
    file.write_text("def run(seed):\n    return {'x': 22}")

    def value():
        study = Study(name="own", run=module.run)
        return pc.studies.run(study, [0], folder=tmp_path / "out")["own"][0]["x"]

    assert value() == 1
    importlib.reload(module)
    assert value() == 22


def test_a_killed_run_resumes_to_the_same_results(tmp_path):
    script = """
        import os, signal, sys, numpy as np, pcdyn as pc

        def run(seed):
            print(seed, file=sys.stderr, flush=True)
            if seed == 2 and "kill" in sys.argv:
                os.kill(os.getpid(), signal.SIGKILL)
            return {"x": np.random.default_rng(seed).random()}

        results = pc.studies.run(pc.studies.Study(name="s", run=run), range(4), folder="out")
        print([run["x"] for run in results["s"]])
    """
    (tmp_path / "study.py").write_text(textwrap.dedent(script))
    killed, resumed = (
        subprocess.run(
            [sys.executable, "study.py", word], cwd=tmp_path, capture_output=True, text=True
        )
        for word in ("kill", "resume")
    )
    assert (killed.stderr.split(), resumed.stderr.split()) == (["0", "1", "2"], ["2", "3"])
    assert json.loads(resumed.stdout) == [np.random.default_rng(s).random() for s in range(4)]


def test_a_failing_run_is_named_and_earlier_ones_are_kept(tmp_path):
    study = Study(name="thin", run=lambda seed: {"x": pc.analysis.thin([1], seed)})
    with pytest.raises(pc.InputError, match="'thin', seed 2: Cannot keep"):
        pc.studies.run(study, [0, 1, 2], folder=tmp_path)
    assert pc.studies.run(study, [0, 1], folder=tmp_path).reused == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pc.studies.run("colum-lif"), "Did you mean 'column-lif'"),
        (lambda: pc.studies.run(noisy(), [1, 1]), "listed twice"),
        (lambda: pc.studies.run(noisy(), [-1]), "whole number"),
        (lambda: pc.studies.run(noisy(), 3), "must list them"),
        (lambda: pc.studies.run(noisy(), range(10**9)), "10,000 seeds"),
        (lambda: pc.studies.run(noisy(), jobs=0), "at least 1"),
        (lambda: pc.studies.run(noisy(), progress="yes"), "progress must be True, False or"),
        (lambda: pc.studies.run([noisy(), noisy()]), "Two studies"),
        (lambda: pc.studies.run(Study(name="a", run=lambda seed: 3)), "return a dictionary"),
        (lambda: pc.studies.run(Study(name="a", run=lambda seed: {"seed": 1})), "without the keys"),
        (lambda: noisy().with_settings(scales=2), "Did you mean 'scale'"),
        (lambda: Study(name="a", run=print, answer="Yes."), "must be a function"),
        (lambda: Criterion("A", "", print, numbers=["x"]), "for each label"),
        (lambda: Study(name="../up", run=print), "letters"),
        (lambda: Study(name="a", run=lambda seed: {}, settings={"x": 1}), "cannot call"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(pc.InputError, match=message):
        call()
