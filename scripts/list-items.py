"""Prints the public items of a crate, one a line, from the folder that rustdoc wrote for it.

Only names are listed, since the text of a signature changes with rustdoc's version.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The auto traits that a program can depend on.
AUTO_TRAITS = {"Send", "Sync", "Unpin"}


def part(page: str, section: str) -> str:
    """What stands between the heading with this id and the next one of its rank."""
    return page.partition(f'<h2 id="{section}"')[2].partition("<h2 id=\"")[0]


def members(name: str, page: str) -> Iterator[str]:
    own = page.partition('id="main-content"')[2]
    own = re.split(r'<h2 id="(?:deref-methods|trait-impl|synthetic-impl|foreign-impls|implementors)', own)[0]
    for member in re.findall(r'id="(?:method|tymethod|variant|structfield|associated\w+)\.(\w+)(?:-\d+)?"', own):
        yield f"{name}::{member}"
    traits = r'id="impl-(\w+)[^"]*-for-'
    implemented = set(re.findall(traits, part(page, "trait-implementations"))) - {"StructuralPartialEq"}
    automatic = re.sub(r'id="impl-[^"]*"(?=(?:(?!</h3>).)*[ >;]!<a)', "", part(page, "synthetic-implementations"))
    for trait in implemented | AUTO_TRAITS.intersection(re.findall(traits, automatic)):
        yield f"{name}: {trait}"


def main() -> None:
    folder = Path(sys.argv[1])
    lines = set()
    for link, item in re.findall(r'<li><a href="([^"#]+)">([\w:]+)</a>', (folder / "all.html").read_text()):
        name = f"{folder.name}::{item}"
        lines.add(name)
        lines.update(members(name, (folder / link).read_text()))
    if not lines:
        sys.exit(f"{folder}/all.html lists no item")
    print("\n".join(sorted(lines)))


main()
