"""Python runs this as it starts, since `orthotrain record` puts its folder first on PYTHONPATH."""

import importlib
import importlib.util
import sys
from pathlib import Path

here = Path(__file__).parent
sys.path[:] = [entry for entry in sys.path if Path(entry) != here]

spec = importlib.util.spec_from_file_location("_orthotrain_record", here.parent / "__init__.py")
assert spec is not None
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module(f"{spec.name}.imports").install()

# Python runs only the first sitecustomize that it finds, so hand over to the one that this hid.
ours = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):
    importlib.import_module("sitecustomize")
else:
    sys.modules["sitecustomize"] = ours
