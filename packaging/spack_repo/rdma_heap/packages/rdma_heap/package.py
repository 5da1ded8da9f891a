from pathlib import Path

from spack.package import Executable, Prefix, Spec, depends_on, license, requires, variant, version
from spack_repo.builtin.build_systems.generic import Package


class RdmaHeap(Package):
    """A heap on huge pages that is registered once with the RDMA NIC, for C, C++ and unchanged MPI programs."""

    # The checkout that this recipe is in. A site's copy sets `git` to the repository's URL.
    git = Path(__file__).resolve().parents[5].as_uri()

    license("MIT OR Apache-2.0")

    version("main", branch="main")

    variant("debug", default=False, description="Build with assertions and no optimisation")

    # The libraries find verbs and MPI at run time, so they need neither to build.
    depends_on("c", type="build")
    depends_on("rust@1.93:", type="build")

    requires("platform=linux")

    sanity_check_is_file = ("bin/rdma-heap", "lib/librdma_heap.so", "lib/librdma_heap_malloc.so")

    def install(self, spec: Spec, prefix: Prefix) -> None:
        profile = "dev" if spec.satisfies("+debug") else "release"
        Executable("scripts/install")("--prefix", prefix, "--profile", profile, "--only", "libs,cli")
