"""`python -m lab.reset FILE`: boot again the pickled machine in FILE, which asked for that."""

import pickle
import sys
from pathlib import Path

from lab.machine import Machine

if __name__ == "__main__":
    machine: Machine = pickle.loads(Path(sys.argv[1]).read_bytes())
    machine.reset()
