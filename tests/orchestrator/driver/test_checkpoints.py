"""Checkpoint directories under Ray."""

import lensloop
from lensloop.storage.reader import Store
from tests.support import cases

BODY = """
directory = os.environ["LENSLOOP_CHECKPOINT_DIR"]
step = len(os.listdir(directory))
if directory.endswith("/3/checkpoint") and step < 3:
    open(f"{directory}/{step}", "w").close()
    os.kill(os.getpid(), signal.SIGKILL)
x[2] += 100 * step
"""


def test_row_reruns_from_its_checkpoint_which_is_then_removed(tmp_path, address):
    config = cases.write_case(tmp_path, BODY, 24, "checkpoint = true")
    lensloop.run(config, tmp_path / "run.zarr", address=address, workers=1, progress=False)
    store = Store(tmp_path / "run.zarr")
    assert store.column("attempts").tolist() == [1, 1, 1, 4] + [1] * 20
    assert (store.summaries()[0][:, 0, 2] / 100).round().tolist() == [0, 0, 0, 3] + [0] * 20
    assert not list(tmp_path.glob("*.work"))
