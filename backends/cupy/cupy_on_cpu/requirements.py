"""What the emulator needs. As a script, this says why the machine cannot run it, and fails."""

import platform
import subprocess
import sys
from importlib import metadata

CUPY_VERSION = "14.3.0"
"""The emulator replaces private functions of CuPy, so no other version will do."""


def unsuitable_machine():
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        return "it needs Linux on x86-64"
    major = subprocess.getoutput("g++ -dumpversion").partition(".")[0]
    return None if major.isdigit() and int(major) >= 12 else "it needs g++ 12 or later"


def unmet():
    """Why the emulator cannot run in this environment, or None."""
    found = next((d.version for d in metadata.distributions(name="cupy-cuda12x")), "none")
    wrong = f"it needs cupy-cuda12x {CUPY_VERSION}, and found {found}"
    return unsuitable_machine() or (None if found == CUPY_VERSION else wrong)


if __name__ == "__main__":
    sys.exit(unsuitable_machine())
