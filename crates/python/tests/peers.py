"""PyTorch and Arrow on our blocks. scripts/python-peers runs this, since they are large to install."""

import numpy
import pyarrow
import pytest
import torch

TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn float8_e5m2"


@pytest.mark.parametrize("dtype", [getattr(torch, name) for name in TYPES.split()], ids=str)
def test_pytorch_uses_a_block_in_place(arena, dtype):
    block = arena.zeros(torch.Size([4, 8]), dtype)
    tensor = torch.from_dlpack(block)
    assert (tensor.data_ptr(), tensor.dtype, tensor.shape) == (block.address, dtype, (4, 8))
    wanted = torch.arange(32).reshape(4, 8).to(dtype)
    tensor.copy_(wanted)
    assert bytes(block) == wanted.view(torch.uint8).numpy().tobytes()
    row = tensor[1]
    del block, tensor
    assert arena.stats().in_use.current > 0
    del row
    assert arena.stats().in_use.current == 0


def test_a_data_loaders_workers_fill_blocks_in_place(shared):
    blocks = [shared.zeros(1000, "bfloat16") for _ in range(8)]

    def fill(block):
        torch.from_dlpack(block).fill_(1.5)
        return block

    loader = torch.utils.data.DataLoader(
        blocks, batch_size=None, collate_fn=fill, num_workers=1, multiprocessing_context="fork"
    )
    assert [block.address for block in loader] == [block.address for block in blocks]
    assert all((torch.from_dlpack(block) == 1.5).all() for block in blocks)


def test_arrow_uses_a_block_in_place(arena):
    block = arena.empty(1000, "int64")
    column = pyarrow.Array.from_buffers(pyarrow.int64(), 1000, [None, pyarrow.py_buffer(block)])
    numpy.asarray(block)[:] = numpy.arange(1000)
    assert column.buffers()[1].address == block.address
    del block
    assert column.to_pylist() == [*range(1000)] and arena.stats().in_use.current > 0
    del column
    assert arena.stats().in_use.current == 0
