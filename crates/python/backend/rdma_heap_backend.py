"""maturin's build backend, with the command and the libraries of `scripts/install` added to the wheel.

pip puts them in the environment's `bin`, `lib` and `include`, so the environment is an install like any other.
"""

import argparse
import os
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import maturin
from maturin import get_requires_for_build_editable, get_requires_for_build_sdist, get_requires_for_build_wheel

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = Mapping[str, Any] | None

# maturin wants the folder to be there, whatever it is asked for.
DATA = Path(maturin.get_config()["data"])
DATA.mkdir(parents=True, exist_ok=True)

build_sdist = maturin.build_sdist
prepare_metadata_for_build_wheel = maturin.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = maturin.prepare_metadata_for_build_editable


def _install(settings: Settings) -> None:
    """Builds the rest for the same target, and with the same profile, as maturin is told to use."""
    parser = argparse.ArgumentParser(allow_abbrev=False)
    # With `test` or `bench`, maturin would pack a test program in place of the extension.
    parser.add_argument("--profile", default="release", choices=["release", "dev"])
    parser.add_argument("--target")
    chosen, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(settings))
    # With no cargo on the machine, this has the one that maturin fetches.
    environment = {**(maturin._get_env() or os.environ), "DESTDIR": ""}
    if chosen.target:
        environment["CARGO_BUILD_TARGET"] = chosen.target

    shutil.rmtree(DATA)
    prefix = DATA / "data"
    command = ["bash", "scripts/install", "--prefix", str(prefix), "--profile", chosen.profile, "--only", "libs,cli"]
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    (prefix / "bin").rename(DATA / "scripts")
    # The archive would be most of the wheel.
    (prefix / "lib/librdma_heap.a").unlink()
    shutil.rmtree(prefix / "share")


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    _install(config_settings)
    return maturin.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    _install(config_settings)
    return maturin.build_editable(wheel_directory, config_settings, metadata_directory)
