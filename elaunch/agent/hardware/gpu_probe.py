"""A script that asks a GPU driver for its devices, and prints one line for each.

The driver is the one authority on what CUDA_VISIBLE_DEVICES or ZE_AFFINITY_MASK selects, and in which
order. It runs apart from the agent because an initialised driver holds memory and threads, and can hang.
"""

import ctypes
import sys

# CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE and CUDA_ERROR_INVALID_DEVICE.
_CUDA_SEES_NOTHING = (34, 100, 101)
_ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES = 3
_ZE_DEVICE_TYPE_GPU = 1
_ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 1


class _ZeDeviceProperties(ctypes.Structure):
    _fields_ = (
        ("stype", ctypes.c_uint32),
        ("next", ctypes.c_void_p),
        ("type", ctypes.c_uint32),
        ("vendor_id", ctypes.c_uint32),
        ("device_id", ctypes.c_uint32),
        ("flags", ctypes.c_uint32),
        ("unread", ctypes.c_char * 1024),
    )


def cuda_devices(driver: ctypes.CDLL) -> list[str]:
    """The PCI address of each device, by CUDA's index. None of these calls creates a context."""
    status = driver.cuInit(0)
    if status in _CUDA_SEES_NOTHING:
        return []
    count = ctypes.c_int()
    _check(status or driver.cuDeviceGetCount(ctypes.pointer(count)))
    addresses = []
    for index in range(count.value):
        device, address = ctypes.c_int(), ctypes.create_string_buffer(32)
        _check(driver.cuDeviceGet(ctypes.pointer(device), index))
        _check(driver.cuDeviceGetPCIBusId(address, len(address), device))
        addresses.append(address.value.decode().lower())
    return addresses


def level_zero_devices(loader: ctypes.CDLL) -> list[str]:
    """Whether each Intel GPU is "discrete" or "integrated"."""
    if loader.zeInit(0):  # It fails when no driver has a device.
        return []
    kinds = []
    for driver in _handles(loader, "zeDriverGet"):
        for device in _handles(loader, "zeDeviceGet", driver):
            properties = _ZeDeviceProperties(stype=_ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES)
            _check(loader.zeDeviceGetProperties(device, ctypes.pointer(properties)))
            if properties.type == _ZE_DEVICE_TYPE_GPU:
                integrated = properties.flags & _ZE_DEVICE_PROPERTY_FLAG_INTEGRATED
                kinds.append("integrated" if integrated else "discrete")
    return kinds


def _handles(loader: ctypes.CDLL, function: str, *owner: ctypes.c_void_p) -> list[ctypes.c_void_p]:
    count = ctypes.c_uint32()
    _check(getattr(loader, function)(*owner, ctypes.pointer(count), None))
    handles = (ctypes.c_void_p * count.value)()
    _check(getattr(loader, function)(*owner, ctypes.pointer(count), handles))
    return [ctypes.c_void_p(handle) for handle in handles]


def _check(status: int) -> None:
    if status:
        sys.exit(f"error {status}")


def main(api: str) -> None:
    library, list_devices = {
        "CUDA": ("libcuda.so.1", cuda_devices),
        "Level Zero": ("libze_loader.so.1", level_zero_devices),
    }[api]
    try:
        driver = ctypes.CDLL(library)
    except OSError:
        return
    for device in list_devices(driver):
        print("device", device)


if __name__ == "__main__":
    main(sys.argv[1])
