import numpy as np

from pcdyn.camera.encoding import Encoding


def test_an_encoding_prints_its_summary_and_converts_to_a_table():
    counts = {"input": np.arange(8).reshape(2, 2, 2), "simple": np.array([[1], [2]])}
    encoding = Encoding(["a.bin", "b.bin"], ["0", "1"], counts, None, None, None, False)
    assert repr(encoding).startswith("Recordings: 2. Events: 28. Spikes: 3 simple.")
    assert encoding.to_pandas().loc["b.bin"].to_dict() == {"label": "1", "input": 22, "simple": 2}
