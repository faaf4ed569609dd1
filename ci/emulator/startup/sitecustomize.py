"""Python runs this at start-up. `emulate.py` puts it on PYTHONPATH, so that every process of the
job that imports torch gets the card, however it was started."""

import atexit
import os
import runpy
import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def _install(_: object) -> None:
    # Not from the package itself, which is unfinished if it was what imported torch.
    from emulator import activation, counters, machine

    atexit.register(_report, counters.totals)
    activation.install(machine.Machine.from_json(os.environ.get(machine.VARIABLE, "{}")))


def _report(totals: dict[str, int]) -> None:
    if "RANK" in os.environ:
        sys.stderr.write(
            f"emulated rank {os.environ['RANK']}: {totals['syncs']} host synchronisations, "
            f"{totals['launches']} kernel launches\n"
        )


# By its path, since importing the package would import torch.
runpy.run_path(str(_PACKAGE / "imports.py"))["when_imported"]("torch", _install)
