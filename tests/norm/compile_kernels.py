"""Compile each kernel variant that the back end can launch for one CUDA capability, with no GPU.

The launches go through Triton's own dispatch, which only compiles here. It prints each variant's kernel and its shared
memory in bytes, and fails if the back end's cache would launch another variant than Triton's dispatch.
"""

import sys
from functools import partial
from itertools import product
from unittest.mock import Mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction

from cbn_mmdet.norm.ops import triton_backend
from cbn_mmdet.norm.ops.interface import ConvCall, Jacobians, RunningStats

# Small, large and split maps, each with scalar and vector loads; and the sizes on which Triton would specialize.
SHAPES = [(2, 32, side, side) for side in (7, 8, 101, 100, 501, 500)] + [(1, 32, 1, 1), (16, 32, 2, 2)]
MEMORY_FORMATS = torch.contiguous_format, torch.channels_last
DTYPES = torch.float32, torch.float16, torch.bfloat16


def launch_all_kernels(y, parameter_dtype):
    channel_count = y.shape[1]
    vector = torch.empty(channel_count, dtype=parameter_dtype)
    weight = torch.empty(channel_count, channel_count, 1, 1, dtype=parameter_dtype)
    conv = ConvCall(y, weight, vector, (1, 1), (0, 0), (1, 1), 1, True)
    jacobians, record = Jacobians(weight[:1].float(), weight.float()), torch.empty(11, channel_count)
    running = RunningStats(vector, vector, torch.tensor(0), 0.1)
    triton_backend.compute_forward(y, vector, vector, conv, record, jacobians, running, 0.9, 8.0, 1e-5)
    triton_backend.normalize_batch(y, vector, vector, record, 1e-5)
    triton_backend.compute_backward(y, y, vector, record, jacobians, 1e-5)
    triton_backend.refresh_jacobians(conv, y, record, jacobians, 4, 0)


def main(capability):
    driver = Mock(get_current_device=lambda: 0, get_current_target=lambda: GPUTarget('cuda', capability, 32))
    triton.runtime.driver.set_active(driver)
    variants = set()

    def compile_variant(kernel, grid, *arguments, **options):
        variants.add(compiled := kernel.warmup(*arguments, grid=grid, **options))
        return compiled

    def check_cached_variant(compiled, grid, *arguments):
        options = {name: getattr(compiled.metadata, name) for name in ('num_warps', 'enable_fp_fusion')}
        assert compile_variant(compiled.src.fn, grid, *arguments, **options) is compiled

    JITFunction.__getitem__ = lambda kernel, grid: partial(compile_variant, kernel, grid)
    CompiledKernel.__getitem__ = lambda compiled, grid: partial(check_cached_variant, compiled, grid)
    for shape, memory_format, dtype in product(SHAPES, MEMORY_FORMATS, DTYPES):
        launch_all_kernels(torch.empty(shape, dtype=dtype, memory_format=memory_format), torch.float32)
    # A 16-bit model differs only in casts, and an odd channel count only in alignment, so one shape covers each.
    for channel_count, dtype in [(32, torch.float16), (32, torch.bfloat16), (1, torch.float32), (3, torch.float32)]:
        launch_all_kernels(torch.empty(2, channel_count, 7, 7, dtype=dtype, memory_format=torch.channels_last), dtype)
    for compiled in variants:
        print(compiled.name, compiled.metadata.shared)


if __name__ == '__main__':
    main(int(sys.argv[1]))
