"""Arrays in memory that is registered once with the RDMA NIC.

>>> tier = Arena("64M")
>>> block = tier.zeros((32, 128), "float16")
>>> block.nbytes
8192

`numpy.asarray(block)` and `torch.from_dlpack(block)` copy nothing, and `tier.ranges()` is what a transport registers.
"""

from ._arena import Arena, Range
from ._block import Block
from ._native import VERSION
from ._stats import ArenaStats, Stats, Usage, stats

__all__ = ["Arena", "ArenaStats", "Block", "Range", "Stats", "Usage", "stats"]
__version__: str = VERSION
