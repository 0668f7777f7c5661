"""Builds programs, and keeps their binaries on disk."""

import hashlib
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from headrace.device.compiler import compiler
from headrace.device.driver import binary_of, cl, discard, new_program, reporting
from headrace.errors import DeviceError
from headrace.kernels.launch import Source


def _options(device: Any) -> bytes:
    # By default a quotient may be 2.5 ulp off, and then floor(6 / 3) need not be 2.
    exact = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return b"-cl-std=CL1.2" + (b" -cl-fp32-correctly-rounded-divide-sqrt" if exact else b"")


def build(context: Any, source: Source, folder: Path) -> tuple[Any, bool]:
    """The program, and whether it had to be compiled. Whatever is wrong with the cache only costs time."""
    device = context.devices[0]
    identity: tuple[str, ...] = (device.platform.version, device.name, device.version, device.driver_version)
    # Intel's runtime can be told to build for an older CPU, and once it loads such a binary it builds all others so.
    identity += (os.environ.get("CL_CONFIG_CPU_TARGET_ARCH", ""),)
    key = repr((identity, device.native_vector_width_float, _options(device), source.hopper, source.text)).encode()
    path = folder / "programs" / hashlib.sha256(key).hexdigest()
    if binary := read_checked(path):
        with suppress(cl.Error):
            return _from_binary(context, binary), False
    with reporting(f"building kernel {source.name}"):
        if _stalls_launches(device) and (binary := _compile_elsewhere(device, source)):
            program = _from_binary(context, binary)
        else:
            program, binary = _compile_here(context, source)
    write_checked(path, binary)
    return program, True


def _stalls_launches(device: Any) -> bool:
    return "NVIDIA" in device.platform.name


def _compile_elsewhere(device: Any, source: Source) -> bytes | None:
    if not (binary := compiler.build(device, source.text, _options(device) + b" -w")):
        return None
    binary = for_hopper(binary, source.hopper) if source.hopper else binary
    compiler.build(device, binary, _options(device))  # as it will be loaded, for the driver's cache
    return binary


def _compile_here(context: Any, source: Source) -> tuple[Any, bytes]:
    program = _from_source(context, source)
    binary = for_hopper(binary_of(program), source.hopper) if source.hopper else binary_of(program)
    if source.hopper or context.devices[0].type & cl.device_type.CPU:  # its compiler keeps megabytes with each program
        spent, program = [program], _from_binary(context, binary)
        discard(spent)
    return program, binary


def for_hopper(ptx: bytes, resident: int) -> bytes:
    """No option selects sm_90a, but NVIDIA's binary is PTX text, and the driver loads what it is given."""
    ptx = re.sub(rb"\.target sm_90\b", b".target sm_90a", ptx).replace(b"//90a ", b"")
    return re.sub(rb"\.reqntid.*", rb"\g<0>\n.minnctapersm %d" % resident, ptx)


def read_checked(path: Path) -> bytes | None:
    """What `write_checked` put at this path, or None. Drivers crash on damaged binaries, hence the digest."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if stored[:32] == _digest(path, stored[32:]) else None


def write_checked(path: Path, content: bytes) -> None:
    """Writes atomically, or not at all."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(dir=path.parent, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(path, content) + content)
            Path(name).replace(path)
        finally:
            Path(name).unlink(missing_ok=True)


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


def _from_source(context: Any, source: Source) -> Any:
    program = new_program(context, source.text)
    try:
        program._build(_options(context.devices[0]) + b" -w")
    except cl.Error as error:
        log = program.get_build_info(context.devices[0], cl.program_build_info.LOG)
        raise DeviceError(f"building kernel {source.name} failed: {error}\n{log.strip()}") from error
    return program


def _from_binary(context: Any, binary: bytes) -> Any:
    program = new_program(context, binary)
    program._build(_options(context.devices[0]))
    return program
