"""GPU memory that can grow and shrink at a fixed address, so that captured graphs stay valid."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64

import torch

_SLAB_BYTES = 64 * 2**20
# From cuda.h: CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE.
_PINNED, _ON_DEVICE, _READ_WRITE = 1, 1, 3
# CUDA_ERROR_OUT_OF_MEMORY
_OUT_OF_MEMORY = 2
_NO_FLAGS = c_uint64(0)


class DeviceMapping:
    def __init__(self, size: int) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._device = torch.cuda.current_device()
        torch.cuda.synchronize()  # Makes torch's context current.
        address, slabs = c_uint64(), -(-size // _SLAB_BYTES)
        self._call(
            "cuMemAddressReserve", byref(address), c_size_t(slabs * _SLAB_BYTES), c_size_t(0), c_uint64(0), _NO_FLAGS
        )
        self._address, self._slabs = address.value, 0
        # torch and Triton ask the driver where a pointer lives, so the first slab is always mapped.
        self.commit(1)
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address, False),
            "version": 2,
        }
        self.bytes = torch.as_tensor(self, device="cuda")

    def commit(self, end: int) -> None:
        """Raises MemoryError if the GPU is full. The slabs that it got until then stay mapped."""
        while self.committed < end:
            self._map_slab(self._slab_address(self._slabs))
            self._slabs += 1

    @property
    def committed(self) -> int:
        return self._slabs * _SLAB_BYTES

    def give_back(self) -> None:
        torch.cuda.synchronize()
        while self._slabs > 1:
            self._slabs -= 1
            self._call("cuMemUnmap", self._slab_address(self._slabs), c_size_t(_SLAB_BYTES))

    def _map_slab(self, start: c_uint64) -> None:
        handle, size = c_uint64(), c_size_t(_SLAB_BYTES)
        # CUmemAllocationProp and CUmemAccessDesc, as the 32-bit words that they are made of.
        properties = (c_int * 8)(_PINNED, 0, _ON_DEVICE, self._device)
        access = (c_int * 3)(_ON_DEVICE, self._device, _READ_WRITE)
        self._call("cuMemCreate", byref(handle), size, properties, _NO_FLAGS)
        try:
            self._call("cuMemMap", start, size, c_size_t(0), handle, _NO_FLAGS)
        finally:
            # A mapping keeps the memory alive from here on.
            self._call("cuMemRelease", handle)
        try:
            # Page tables take memory too.
            self._call("cuMemSetAccess", start, size, access, c_size_t(1))
        except MemoryError:
            self._call("cuMemUnmap", start, size)
            raise

    def _slab_address(self, slab: int) -> c_uint64:
        return c_uint64(self._address + slab * _SLAB_BYTES)

    def _call(self, function: str, *arguments: object) -> None:
        if code := getattr(self._driver, function)(*arguments):
            kind = MemoryError if code == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"{function} failed with CUDA error {code}")
