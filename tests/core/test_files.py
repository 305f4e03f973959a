import json

import numpy as np
import pytest

from pcdyn import InputError
from pcdyn.core.files import atomic_write, claim_folder
from pcdyn.core.plain import to_json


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


def test_json_is_strict():
    assert json.loads(to_json({"x": np.array([1.0, np.nan]), "y": (np.inf,)})) == {
        "x": [1.0, None],
        "y": [None],
    }
