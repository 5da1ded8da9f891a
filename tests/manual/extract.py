"""Turns the Rust and C examples of README.md and docs/*.md into programs, in the folder that is named.

An example that is a whole program, or that chooses the allocator, is taken as it is. Any other runs after the statements
of setup/all, setup/nic and setup/PAGE, which make the variables that it takes for granted. One whose fence says
`from=PATH` is an excerpt of a program that another check runs, and its lines must stand in that file, in order.

It prints a line for each example: where it must run, its place in the manual, its program, its number there, and
the variables that it needs.
"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SETUP = ROOT / "tests/manual/setup"
PAGES_WITH_NO_NIC = {"devices", "gpu"}
PAGES_ON_OUR_MALLOC = {"malloc"}
FENCE = re.compile(r"^( *)```(rust|c)(?: from=(\S+))?\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)

RUST_START = """#![allow(unused)]
use rdma_heap_manual::*;
type Outcome = Result<(), Box<dyn std::error::Error>>;
"""
RUST_END = """#[global_allocator]
static HEAP: RdmaHeap = RdmaHeap::new();
fn main() -> Outcome { [%s][std::env::args().nth(1).unwrap().parse::<usize>()?]() }
"""
C_START = """#include <fcntl.h>
#include <infiniband/verbs.h>
#include <rdma_heap.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
static void die(const char *why) { fprintf(stderr, "%s\\n", why); exit(1); }
"""
# The examples leave most results unchecked, so a call that failed is found by its message.
C_END = """int main(int count, char **words) {
    void (*examples[])(void) = {%s};
    examples[atoi(words[count - 1])]();
    if (*rdma_heap_last_error()) die(rdma_heap_last_error());
}
"""


def setup(page: str, suffix: str) -> str:
    names = ["all", page] if page in PAGES_WITH_NO_NIC else ["all", "nic", page]
    return "".join(path.read_text() for name in names if (path := SETUP / f"{name}.{suffix}").exists())


def check_excerpt(place: str, code: str, source: str) -> None:
    rest = "".join((ROOT / source).read_text().split())
    for line in code.splitlines():
        wanted = "".join(line.partition("//")[0].split())
        if wanted not in rest:
            sys.exit(f"{place}: {source} does not go on with: {line.strip()}")
        rest = rest[rest.index(wanted) + len(wanted) :]


def main() -> None:
    out = Path(sys.argv[1])
    shared: dict[str, list[str]] = {}
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        text, page = path.read_text(), path.stem
        fences = list(FENCE.finditer(text))
        if len(fences) != len(re.findall(r"```(?:rust|rs|c)\b(?!\+)", text)):
            sys.exit(f"{path}: an example's fence is not `rust` or `c`, with at most `from=PATH` after it")
        for fence in fences:
            _, language, source, code = fence.groups()
            line = text.count("\n", 0, fence.start()) + 2
            place = f"{path.relative_to(ROOT)}:{line}"
            if source:
                check_excerpt(place, code, source)
                continue
            if re.search(r"\b(fn|int) main\(|#\[global_allocator\]", code):
                name, number = f"{page}_{line}".replace("-", "_"), 0
                if language == "rust":
                    code = "use rdma_heap_manual::rdma_heap;\n" + code
                    code += "" if "fn main(" in code else "fn main() { rdma_heap::check_settings().unwrap() }\n"
                variables = []
                (out / f"{name}.{'rs' if language == 'rust' else 'c'}").write_text(code)
            else:
                file = "rust.rs" if language == "rust" else "malloc.c" if page in PAGES_ON_OUR_MALLOC else "c.c"
                functions = shared.setdefault(file, [])
                name, number = Path(file).stem, len(functions)
                # The guest takes seconds to pin the usual first region.
                variables = ["RDMA_HEAP_INITIAL=4M"] + ["RDMA_HEAP_PROFILE=heap"] * ("write_profile" in code)
                if language == "rust":
                    body = f"{setup(page, 'rs')}{{ // {place}\n{code}}}\nOk(())"
                    functions.append(f"fn example_{number}() -> Outcome {{\n{body}\n}}\n")
                else:
                    body = f'{setup(page, "c")}{{\n#line {line} "{path}"\n{code}}}'
                    functions.append(f"static void example_{number}(void) {{\n{body}\n}}\n")
            print("native" if page in PAGES_WITH_NO_NIC else "guest", place, name, number, *variables)
        # A page's Python is the worker that its Rust starts.
        if page == "shared-arenas" and (worker := re.search(r"^```python\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)):
            (out / "worker.py").write_text(worker[1])
    for file, functions in shared.items():
        start, end = (RUST_START, RUST_END) if file.endswith(".rs") else (C_START, C_END)
        names = ", ".join(f"example_{number}" for number in range(len(functions)))
        (out / file).write_text(start + "".join(functions) + end % names)


main()
