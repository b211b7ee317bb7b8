"""Write model.h and example.c beside a library."""

import math
import re
import shutil
from pathlib import Path
from string import Template

from sparsegate.engines.cpu import abi
from sparsegate.engines.spec import EngineSpec

TEMPLATES = Path(__file__).parent


def write(spec: EngineSpec, description: abi.Description, folder: Path) -> None:
    text = Template((TEMPLATES / "model.h").read_text()).substitute(
        abi=abi.VERSION,
        identity=spec.identity,
        window=spec.options.window,
        features=math.prod(description.input_shape) // spec.options.window - spec.options.state,
        outputs=description.outputs - spec.options.state,
        state=spec.options.state,
        layout="feature by feature, each oldest first" if spec.options.features_first else "row by row, oldest first",
        feature_names="".join(f" \\\n    {_literal(name)}," for name in spec.feature_names),
    )
    (folder / "model.h").write_text(text)
    shutil.copyfile(TEMPLATES / "example.c", folder / "example.c")


def _literal(text: str) -> str:
    """A C string. Only characters that mean nothing to a compiler stay as they are."""
    return '"' + re.sub(rb"[^\w .,:+=()\[\]-]", lambda found: b"\\%03o" % found[0][0], text.encode()).decode() + '"'
