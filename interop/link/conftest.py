"""Makes the example client importable, without leaving bytecode beside it."""

import sys
from pathlib import Path

sys.dont_write_bytecode = True
sys.path.append(str(Path(__file__).parents[2] / "examples"))
