"""Loads compiled kernels and launches them on a tensor's device, in the caller's context and torch's current stream.

Launching is the hot path of eager decoding: whatever does not change from call to call is prepared once.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from float8._compat._torch import current_device, current_raw_stream, empty_on_current_gpu
from float8.kernels.runtime import dry_run
from float8.kernels.runtime.cuda.compiler import Compiled, Variant, checked, compiled, shared_bytes_per_block
from float8.kernels.runtime.device import Device
from float8.kernels.specs import contiguous_strides


class _ArgumentBuffer(threading.local):
    """Every kernel takes one struct. The driver copies it during the launch, so a buffer per thread is enough."""

    def __init__(self) -> None:
        self.bytes = ctypes.create_string_buffer(4096)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.bytes))
        self.address = ctypes.addressof(self._pointers)


_arguments = _ArgumentBuffer()


class PlannedLaunch(NamedTuple):
    """What a dry run notes of a Launch."""

    variant: Variant
    capability: int
    threads: int
    shared_bytes: int

    def build(self) -> Compiled:
        return compiled(self.variant, self.capability)


class Launch:
    """A kernel with its launch shape. Call it with the bytes of the kernel's struct.

    A green context has only some of the multiprocessors, so no block may wait for one that has not started.
    """

    def __init__(self, kernel: Variant, device: Device, blocks: int, threads: int, shared_bytes: int = 0) -> None:
        from cuda.bindings import driver

        kernel = kernel._replace(edited_files=kernel.edited_files + device.edited_files)
        if dry_run.note(PlannedLaunch(kernel, device.capability, threads, shared_bytes)):
            return
        self._driver = driver
        self._index = device.handle.index
        self._function = _load(kernel, device, shared_bytes)
        self._shape = (blocks, threads, shared_bytes, device.capability >= 90)
        self._configs: dict[int, Any] = {}

    def __call__(self, packed: bytes) -> None:
        driver, arguments = self._driver, _arguments
        stream = current_raw_stream(self._index)
        config = self._configs.get(stream)
        if config is None:
            config = self._configs[stream] = _config(*self._shape, stream)
        arguments.bytes.raw = packed
        has_no_context, current_gpu = driver.cuCtxGetDevice()
        if not has_no_context and int(current_gpu) == self._index:  # the context may be a green one
            result = driver.cuLaunchKernelEx(config, self._function, arguments.address, 0)
        else:  # another device is current, or this thread has not used CUDA yet
            with _in_primary_context(self._index):
                result = driver.cuLaunchKernelEx(config, self._function, arguments.address, 0)
        if result[0]:
            checked(result)


def allocator(device: Device, shape: tuple, dtype: torch.dtype, strides: tuple | None = None) -> Callable[[], Tensor]:
    """Makes empty tensors. `torch.empty` takes as long as a launch, so it serves only where it has to."""
    handle, index, shape = device.handle, device.handle.index, tuple(shape)
    strides = strides or contiguous_strides(shape)
    is_possible = empty_on_current_gpu is not None and handle.type == "cuda"

    def allocate() -> Tensor:
        if is_possible and current_device() == index and not has_torch_function_unary(None):  # no function mode is on
            return empty_on_current_gpu(shape, strides, dtype)  # type: ignore[misc]
        return torch.empty_strided(shape, strides, dtype=dtype, device=handle)

    return allocate


def _config(blocks: int, threads: int, shared_bytes: int, starts_early: bool, stream: int) -> Any:
    from cuda.bindings import driver

    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = driver.CUstream(stream)
    if starts_early:
        # Programmatic dependent launch (PDL) overlaps the last kernel's tail, so each calls wait_for_previous_kernel().
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


@functools.cache
def _primary_context(index: int) -> Any:
    from cuda.bindings import driver

    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))


@contextlib.contextmanager
def _in_primary_context(index: int) -> Iterator[None]:
    from cuda.bindings import driver

    checked(driver.cuCtxPushCurrent(_primary_context(index)))
    try:
        yield
    finally:
        checked(driver.cuCtxPopCurrent())


def _image(kernel: Variant, device: Device, shared_bytes: int) -> bytes:
    """Returns what the driver loads. A newer GPU would grant more shared memory than the card that it plays has."""
    built = compiled(kernel, device.capability)
    if not device.runs_ptx:
        return built.cubin
    needed, room = shared_bytes + built.static_shared_bytes, shared_bytes_per_block(device, resident=1)
    if needed > room:
        raise RuntimeError(
            f"float8: {kernel} needs {needed} bytes of shared memory, and sm{device.capability} has {room}"
        )
    return built.ptx.encode() + b"\0"


@functools.cache
def _load(kernel: Variant, device: Device, shared_bytes: int) -> Any:
    """Loads a kernel as a library's, which belongs to no context and so can be launched in any."""
    from cuda.bindings import driver

    image, index = _image(kernel, device, shared_bytes), device.handle.index
    with _in_primary_context(index):
        library = checked(driver.cuLibraryLoadData(image, None, None, 0, None, None, 0))
        loaded = checked(driver.cuLibraryGetKernel(library, kernel.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuKernelSetAttribute(limit, shared_bytes, loaded, checked(driver.cuDeviceGet(index))))
    return driver.CUfunction(int(loaded))


@functools.lru_cache(maxsize=2**14)  # torch's allocator hands out the same addresses again and again
def tensor_map(index: int, address: int, rows: int, row_bytes: int, stride: int, box: tuple[int, int]) -> bytes:
    """Returns TMA's description of a matrix of bytes. A box is (rows, bytes), and is swizzled over its width."""
    return _encoded_map(index, address, (rows, row_bytes), stride, box, "UINT8", swizzle=f"{box[1]}B")


@functools.lru_cache(maxsize=2**14)
def scale_map(index: int, address: int, rows: int, columns: int, stride: int, box_columns: int) -> bytes:
    """Returns the same for a matrix of float32, whose stride counts values. A box is a part of one row."""
    return _encoded_map(index, address, (rows, columns), 4 * stride, (1, box_columns), "FLOAT32", swizzle="NONE")


def _encoded_map(index: int, address: int, shape: tuple, stride: int, box: tuple, dtype: str, swizzle: str) -> bytes:
    from cuda.bindings import driver

    with _in_primary_context(index):
        encoded = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{dtype}"),
            2,
            address,
            [driver.cuuint64_t(size) for size in reversed(shape)],
            [driver.cuuint64_t(stride)],
            [driver.cuuint32_t(size) for size in reversed(box)],
            [driver.cuuint32_t(1)] * 2,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(checked(encoded).getPtr(), 128)


@functools.lru_cache(maxsize=2**14)
def operand_maps(index: int, address: int, rows: int, row_bytes: int, stride: int, box_rows: int) -> bytes:
    """Returns the Operand of pipeline.cuh."""
    heights = box_rows, rows % box_rows or box_rows
    return b"".join(tensor_map(index, address, rows, row_bytes, stride, (height, 128)) for height in heights)
