"""A script that asks a GPU driver for its devices, and prints one line for each.

The driver is the one authority on what CUDA_VISIBLE_DEVICES or ZE_AFFINITY_MASK selects, and in which
order. It runs apart from the agent because an initialised driver holds memory and threads, and can hang.
"""

import ctypes
import sys

# CUDA_ERROR_STUB_LIBRARY, CUDA_ERROR_NO_DEVICE and CUDA_ERROR_INVALID_DEVICE.
_CUDA_SEES_NOTHING = (34, 100, 101)
# NVML_ERROR_NOT_SUPPORTED and NVML_ERROR_NO_PERMISSION: it has no ECC, is split by MIG, or is another job's.
_NVML_DOES_NOT_TELL = (3, 4)
_NVML_UNCORRECTED_ERRORS, _NVML_SINCE_DRIVER_LOAD = 1, 0
_NVML_VALUE_NOT_AVAILABLE = 2**64 - 1
_NVML_MAX_PROCESSES = 1024
_ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES = 3
_ZE_DEVICE_TYPE_GPU = 1
_ZE_DEVICE_PROPERTY_FLAG_INTEGRATED = 1


class _NvmlPciInfo(ctypes.Structure):
    _fields_ = (
        ("legacy_name", ctypes.c_char * 16),
        ("domain", ctypes.c_uint),
        ("bus", ctypes.c_uint),
        ("device", ctypes.c_uint),
        ("unread", ctypes.c_char * 256),
    )


class _NvmlMemory(ctypes.Structure):
    _fields_ = (("total", ctypes.c_ulonglong), ("free", ctypes.c_ulonglong), ("used", ctypes.c_ulonglong))


class _NvmlProcess(ctypes.Structure):
    """The first version of NVML's record of a process, which every driver has and none has changed."""

    _fields_ = (("pid", ctypes.c_uint), ("used", ctypes.c_ulonglong))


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
    """Returns the PCI address of each device, by CUDA's index. None of these calls creates a context."""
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


def nvml_devices(nvml: ctypes.CDLL) -> list[str]:
    """Lists as JSON each GPU's PCI address, index, used bytes and (pid, bytes) pairs, whatever CUDA would show.

    A GPU that does not tell is left out: one that is lost, another job's, or one that MIG has split.
    """
    count = ctypes.c_uint()
    _check(nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.pointer(count)))
    lines = []
    for index in range(count.value):
        device, pci, memory = ctypes.c_void_p(), _NvmlPciInfo(), _NvmlMemory()
        if not (
            nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(device))
            or nvml.nvmlDeviceGetPciInfo_v3(device, ctypes.pointer(pci))
            or nvml.nvmlDeviceGetMemoryInfo(device, ctypes.pointer(memory))
        ):
            lines.append(f'["{_address(pci)}", {index}, {memory.used}, {_nvml_processes(nvml, device)}]')
    return lines


def nvml_health(nvml: ctypes.CDLL) -> list[str]:
    """Lists as JSON each GPU's PCI address if known, index, error, used and total bytes, and ECC errors."""
    count = ctypes.c_uint()
    _check(nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(ctypes.pointer(count)))
    lines = []
    for index in range(count.value):
        device, pci, memory, errors = ctypes.c_void_p(), _NvmlPciInfo(), _NvmlMemory(), ctypes.c_ulonglong()
        status = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(device))
        status = status or nvml.nvmlDeviceGetPciInfo_v3(device, ctypes.pointer(pci))
        address, statuses = "" if status else _address(pci), [status]
        if address:
            kind = (_NVML_UNCORRECTED_ERRORS, _NVML_SINCE_DRIVER_LOAD)
            statuses.append(nvml.nvmlDeviceGetMemoryInfo(device, ctypes.pointer(memory)))
            statuses.append(nvml.nvmlDeviceGetTotalEccErrors(device, *kind, ctypes.pointer(errors)))
        error = next((code for code in statuses if code and code not in _NVML_DOES_NOT_TELL), 0)
        lines.append(f'["{address}", {index}, {error}, {memory.used}, {memory.total}, {errors.value}]')
    return lines


def _address(pci: _NvmlPciInfo) -> str:
    return f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"


def _nvml_processes(nvml: ctypes.CDLL, device: ctypes.c_void_p) -> list[list[int]]:
    found = []
    for kind in ("Compute", "Graphics"):
        processes, count = (_NvmlProcess * _NVML_MAX_PROCESSES)(), ctypes.c_uint(_NVML_MAX_PROCESSES)
        if not getattr(nvml, f"nvmlDeviceGet{kind}RunningProcesses")(
            device, ctypes.pointer(count), processes
        ):
            found += [
                [p.pid, p.used] for p in processes[: count.value] if p.used != _NVML_VALUE_NOT_AVAILABLE
            ]
    return found


def level_zero_devices(loader: ctypes.CDLL) -> list[str]:
    """Returns whether each Intel GPU is "discrete" or "integrated"."""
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
        "NVML": ("libnvidia-ml.so.1", nvml_devices),
        "NVML health": ("libnvidia-ml.so.1", nvml_health),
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
