import json

import numpy as np
import pytest

from pcdyn import InputError
from pcdyn.core.files import atomic_write, claim_folder
from pcdyn.core.jsonable import to_json


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left"), InputError)],
)
def test_a_failed_write_leaves_the_old_file_whole(tmp_path, failure, raised):
    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(raised), atomic_write(path) as file:
        file.write(b"half")
        raise failure
    assert [(x.name, x.read_text()) for x in tmp_path.iterdir()] == [("result", "old")]


def test_a_folder_is_claimed_only_if_the_files_in_it_are_ours(tmp_path):
    (tmp_path / "report.html").write_text("someone else's")
    with pytest.raises(InputError, match="pcdyn did not write it"):
        claim_folder(tmp_path)
    ours = claim_folder(tmp_path / "out")
    (ours / "report.html").write_text("ours")
    assert claim_folder(ours) == ours


@pytest.mark.parametrize(
    ("owner", "key"), [("reproduce", "criteria"), ("fit", "verdict"), ("encode", "spikes")]
)
@pytest.mark.parametrize("by_0_1", [False, True])
def test_only_its_own_command_replaces_a_report(tmp_path, owner, key, by_0_1):
    if by_0_1:
        (tmp_path / ".pcdyn").write_text("report.html\nresults.json")
    else:
        claim_folder(tmp_path, report_by="failed")
        claim_folder(tmp_path, report_by=owner)
    (tmp_path / "results.json").write_text(json.dumps({key: []} if by_0_1 else {}))
    for other in {"reproduce", "fit", "encode"} - {owner}:
        with pytest.raises(InputError, match=f"report of pcdyn {owner}"):
            claim_folder(tmp_path, report_by=other)
    assert claim_folder(tmp_path, report_by=owner) == tmp_path


def test_a_damaged_marker_claims_nothing(tmp_path):
    (tmp_path / ".pcdyn").write_bytes(b"\xffeport.html")
    (tmp_path / "report.html").write_text("whose?")
    with pytest.raises(InputError, match="Move it"):
        claim_folder(tmp_path)


def test_json_is_strict():
    assert json.loads(to_json({"x": np.array([1.0, np.nan]), "y": (np.inf,)})) == {
        "x": [1.0, None],
        "y": [None],
    }
