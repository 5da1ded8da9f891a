"""Holds a profile of watched.c to the truth: split.py PROGRAM PROFILE. The program is not position-independent."""

import collections
import math
import re
import subprocess
import sys
from pathlib import Path

program, profile = sys.argv[1:]
header, *lines = Path(profile).read_text().split("\n\n")[0].splitlines()
rate = int(header.split("heap_v2/")[1])
symbols = subprocess.check_output(["nm", "--print-size", program], text=True)
functions = re.findall(r"(\w+) (\w+) T (holds_\w+)", symbols)

held = collections.Counter()
for line in lines:
    # Only the innermost frame counts: ours must have been left out.
    blocks, size, frame = re.match(r"(\d+): (\d+) \[.*\] @ (\w+)", line).groups()
    for start, length, name in functions:
        if int(blocks) and 0 <= int(frame, 16) - int(start, 16) < int(length, 16):
            held[name] += int(size) / -math.expm1(-int(size) / int(blocks) / rate)

for name, mebibytes in [("holds_small", 64), ("holds_large", 128), ("holds_nothing", 0)]:
    print(f"{name}: {held[name] / 2**20:.1f} MiB for {mebibytes}")
    assert abs(held[name] / 2**20 - mebibytes) <= mebibytes / 10
