"""The planner still follows a `tuning.txt` of release 0.1.0."""

import shutil
import subprocess

import pytest

from .command import COMMAND, environment
from .stored import FILES

TUNING = FILES / "tuning.txt"
ENTRIES = [line.split() for line in TUNING.read_text().splitlines()[1:]]
GPUS = {"2039": "a100", "3352": "h100", "4814": "h200", "7672": "b200"}


def planned_kernel(entry, folder):
    sms, _, gb_per_s, op, *shape, _ = entry
    gpu, plain_op = GPUS[gb_per_s], op.removeprefix("portable_")
    line = ["explain", "x".join(shape), "--op", plain_op, "--gpu", gpu, "--sm-limit", sms]
    forces_portable = op != plain_op and gpu != "a100"
    env = environment(FERROGEMM_CACHE_DIR=folder, FERROGEMM_PORTABLE=int(forces_portable))
    with subprocess.Popen([*COMMAND, *line], env=env, stdout=subprocess.PIPE, text=True) as process:
        kernel = next((row for row in process.stdout if row.startswith("kernel:")), None)
        # It goes on to compile the kernel, which takes seconds.
        process.kill()
    assert kernel, f"{line} named no kernel"
    return kernel.strip()


@pytest.mark.parametrize("entry", ENTRIES, ids="-".join)
def test_the_stored_tiling_displaces_the_planners_choice(tmp_path, entry):
    ending = f"_{entry[-1]}"
    assert not planned_kernel(entry, tmp_path).endswith(ending)
    shutil.copy(TUNING, tmp_path)
    assert planned_kernel(entry, tmp_path).endswith(ending)
