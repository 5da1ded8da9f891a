"""Runs the Python examples of these pages, each page's in order. One whose fence says `needs=...` is left out."""

import re
import sys
import types
from pathlib import Path

ran = 0
for page in map(Path, sys.argv[1:]):
    # Its functions must be found by name when they are pickled.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    for example in re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL):
        exec(compile(example, page, "exec"), vars(main))  # noqa: S102
        ran += 1
print("ran", ran)
