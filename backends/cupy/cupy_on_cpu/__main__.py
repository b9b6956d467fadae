"""Run a program on the emulator: `python -m cupy_on_cpu (script.py | -m module) [arguments]`."""

import runpy
import sys

del sys.argv[0]
if not sys.argv or sys.argv == ["-m"]:
    sys.exit(__doc__)
if sys.argv[0] == "-m":
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    runpy.run_path(sys.argv[0], run_name="__main__")
