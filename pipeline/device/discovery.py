"""Finds devices, proves that they work, and describes them."""

import threading
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import numpy as np
import platformdirs

from headrace.device.driver import cl, claim_process, new_context, platforms, reporting
from headrace.device.programs import build
from headrace.errors import DeviceError
from headrace.kernels.launch import Source
from headrace.kernels.target import Core, Target

INSTALL = 'for the CPU, run `pip install "headrace[cpu]"` (x86-64) or `apt install pocl-opencl-icd`'

# NVIDIA reports 48 KB, but static arrays may take what CUDA allows a block. By compute capability.
NVIDIA_LOCAL_KB = {80: 163, 87: 163, 90: 227}


@dataclass(frozen=True)
class DeviceInfo:
    """An OpenCL device."""

    index: int
    name: str
    kind: Literal["cpu", "gpu"]
    platform: str
    driver: str
    memory: int
    compute_units: int
    cores: tuple[Core, ...] = ()  # the contraction cores that work here, best first
    core: Core | None = None  # the one that an engine uses
    problem: str | None = None  # why it cannot be used


@dataclass(frozen=True, eq=False)
class Connection:
    """A working device. Contexts are slow to make, so a process keeps one for each."""

    info: DeviceInfo
    target: Target
    context: Any
    device: Any  # may be a sub-device, of which PoCL's context lists only the parent
    unified: bool  # the device works in the host's memory

    @cached_property
    def shares_pointers(self) -> bool:
        """Whether kernels may be given any address of the host's, with no buffer to make or map."""
        if not self.unified or self.info.kind != "cpu" or self.device.version.startswith("OpenCL 1."):
            return False
        return bool(self.device.svm_capabilities & cl.device_svm_capabilities.FINE_GRAIN_SYSTEM)


_connections: dict[tuple[int, int | None], Connection] = {}
_lock = threading.Lock()


def default_cache() -> Path:
    return platformdirs.user_cache_path("headrace")


def devices() -> list[DeviceInfo]:
    """Every OpenCL device, best first. Those that cannot be used say why."""
    found = []
    for info, device in _listed():
        try:
            found.append(_connect(info, device, None, default_cache()).info)
        except DeviceError as error:
            found.append(replace(info, problem=str(error)))
    return found


def connect(wanted: str | int | None, threads: int | None, cache: Path) -> Connection:
    """The best working device that matches."""
    listed = _listed()
    matches = [(info, device) for info, device in listed if _matches(info, wanted)]
    problems = []
    for info, device in matches:
        try:
            return _connect(info, device, threads, cache)
        except DeviceError as error:
            problems.append(f"{info.name}: {error}")
    if problems:
        raise DeviceError(f"no usable OpenCL device ({'; '.join(problems)}); {INSTALL}")
    if not listed:
        raise DeviceError(f"no OpenCL device was found: install your GPU's driver or, {INSTALL}")
    present = ", ".join(f"{info.index}: {info.name} ({info.kind}, {info.platform})" for info, _ in listed)
    raise DeviceError(f"no device matches {wanted!r}; found {present}" + (f"; {INSTALL}" if wanted == "cpu" else ""))


def disconnect(connection: Connection) -> None:
    """Forgets a context that has failed, so that the next engine makes a new one."""
    with _lock:
        for key in [key for key, kept in _connections.items() if kept is connection]:
            del _connections[key]


def _matches(info: DeviceInfo, wanted: str | int | None) -> bool:
    if wanted is None:
        return True
    text = str(wanted).lower()
    if text in ("cpu", "gpu"):
        return text == info.kind
    if isinstance(wanted, int) or (text.isdecimal() and len(text) < 3):  # "4090" is part of a name
        return int(text) == info.index
    platform = info.platform.replace("Portable Computing Language", "Portable Computing Language PoCL")
    return text in info.name.lower() or text in platform.lower()


def _listed() -> list[tuple[DeviceInfo, Any]]:
    claim_process()
    with _lock, reporting("listing devices"):
        # A driver that is both registered and named by us is listed twice.
        found = dict.fromkeys(d for platform in _or_none(platforms) for d in _or_none(platform.get_devices))
        return [
            (
                DeviceInfo(
                    index=index,
                    name=device.name.strip(),
                    kind="cpu" if _is_cpu(device) else "gpu",
                    platform=device.platform.name,
                    driver=device.driver_version,
                    memory=device.global_mem_size,
                    compute_units=device.max_compute_units,
                ),
                device,
            )
            for index, device in enumerate(sorted(found, key=_rank))
        ]


def _or_none(query: Any) -> list[Any]:
    """OpenCL reports an empty list as an error."""
    try:
        return list(query())
    except cl.Error:
        return []


def _is_cpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU and not device.type & cl.device_type.GPU)


def _rank(device: Any) -> tuple[bool, bool, bool, int]:
    cpu = _is_cpu(device)
    speed = device.max_compute_units * device.max_clock_frequency
    return cpu, bool(device.host_unified_memory), cpu and "Intel" not in device.platform.name, -speed


def _connect(info: DeviceInfo, device: Any, threads: int | None, cache: Path) -> Connection:
    if info.kind != "cpu" or (threads and threads >= info.compute_units):
        threads = None
    key = (device.int_ptr, threads)
    with _lock, reporting("opening the device"):
        if key not in _connections:
            if not (device.available and device.compiler_available):
                raise DeviceError("the driver says that it is not available, or has no compiler")
            if threads:
                device = device.create_sub_devices([cl.device_partition_property.EQUALLY, threads])[0]
            context = new_context(device)
            _prove(context, device, cache, wgmma=False)
            target = _target(info, context, device, cache)
            info = replace(info, cores=target.cores, core=target.cores[0], compute_units=target.compute_units)
            _connections[key] = Connection(info, target, context, device, bool(device.host_unified_memory))
        return _connections[key]


def _target(info: DeviceInfo, context: Any, device: Any, cache: Path) -> Target:
    extensions = device.extensions.split()
    cores: tuple[Core, ...] = ("vector", "portable") if info.kind == "cpu" else ("portable",)
    capability, local_memory = 0, device.local_mem_size
    if "cl_nv_device_attribute_query" in extensions and "NVIDIA" in info.platform:
        capability = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    if capability >= 80:
        cores = ("wgmma", "mma", *cores) if capability == 90 and _has_wgmma(context, device, cache) else ("mma", *cores)
        local_memory = NVIDIA_LOCAL_KB.get(capability, 99) * 1024
    return Target(
        name=info.name,
        kind=info.kind,
        cores=cores,
        compute_units=device.max_compute_units,
        vector_width=device.native_vector_width_float,
        max_group_size=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_memory=local_memory,
        max_allocation=device.max_mem_alloc_size,
        doubles="cl_khr_fp64" in extensions,
        max_image=(device.image2d_max_width, device.image2d_max_height) if device.image_support else None,
        compute_capability=capability,
        spare_adders=info.kind == "cpu" and "AMD" in info.name and device.native_vector_width_float == 16,
    )


def _has_wgmma(context: Any, device: Any, cache: Path) -> bool:
    try:
        _prove(context, device, cache, wgmma=True)
    except (DeviceError, cl.Error):
        return False
    return True


def _prove(context: Any, device: Any, cache: Path, *, wgmma: bool) -> None:
    """A device may be listed and yet be unable to build or run anything."""
    text = "#define WGMMA\n" * wgmma + resources.files("headrace.device").joinpath("proofs.cl").read_text()
    kernel = cl.Kernel(build(context, Source("proof", text, hopper=wgmma), cache)[0], "proof")
    result = np.zeros(128 if wgmma else 1, np.float32)
    queue = cl.CommandQueue(context, device)
    buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=result)
    kernel.set_arg(0, buffer)
    cl.enqueue_nd_range_kernel(queue, kernel, result.shape, result.shape)
    cl.enqueue_copy(queue, result, buffer)
    if (result != 32).any():
        raise DeviceError("a test kernel gave a wrong answer")
