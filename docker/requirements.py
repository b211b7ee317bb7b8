"""`python docker/requirements.py EXTRA` prints what sparsegate[EXTRA] needs, for pip to install with no source."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
requirements = [*project["dependencies"], *extras["toolchain"], *extras[sys.argv[1]]]
print(*(line for line in requirements if line != "sparsegate[toolchain]"), sep="\n")
