"""The calls to Windows that the standard library lacks. Elsewhere this module is empty."""

import sys

if sys.platform == "win32":
    import ctypes
    import msvcrt
    import os
    import struct
    import winreg
    from ctypes import wintypes

    _GENERIC_READ, _SHARE_ALL, _OPEN_EXISTING = 0x80000000, 7, 3
    _PROCESSOR_CORES = _BASIC_INFO = 0
    _UNIX_EPOCH = 11_644_473_600 * 10**7  # in ticks of 100 ns since 1601
    _ESCAPE_SEQUENCES = 4
    _THIS_PROCESS = wintypes.HANDLE(-1)

    # Not `ctypes.windll`, whose declarations an application shares with us.
    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = wintypes.HANDLE

    def cpu_name() -> str:
        place = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        try:
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, place) as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        except OSError:
            return ""

    def core_records() -> bytes:
        """A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each core."""
        ask, size = _kernel.GetLogicalProcessorInformationEx, wintypes.DWORD(0)
        ask(_PROCESSOR_CORES, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        return records.raw if ask(_PROCESSOR_CORES, records, ctypes.byref(size)) else b""

    def affinity() -> int | None:
        """The mask of this process's processors, if it may not use them all."""
        own, every = ctypes.c_size_t(), ctypes.c_size_t()
        _kernel.GetProcessAffinityMask(_THIS_PROCESS, ctypes.byref(own), ctypes.byref(every))
        return own.value if 0 < own.value != every.value else None

    def memory_bytes() -> int | None:
        status = ctypes.create_string_buffer(struct.pack("I", 64), 64)  # MEMORYSTATUSEX
        if not _kernel.GlobalMemoryStatusEx(status):
            return None
        return int(struct.unpack_from("IIQ", status)[2])

    def peak_memory_bytes() -> int | None:
        counters = ctypes.create_string_buffer(struct.calcsize("II8N"))  # PROCESS_MEMORY_COUNTERS
        if not _kernel.K32GetProcessMemoryInfo(_THIS_PROCESS, counters, len(counters)):
            return None
        return int(struct.unpack_from("IIN", counters)[2])

    def open_removable(path: str, flags: int) -> int:
        """An opener for reading. Python's own stops everyone from removing or moving the file."""
        access = wintypes.DWORD(_GENERIC_READ)
        handle = _kernel.CreateFileW(path, access, _SHARE_ALL, None, _OPEN_EXISTING, 0, None)
        if handle == wintypes.HANDLE(-1).value:
            return os.open(path, flags)  # which raises the usual error
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def change_time_ns(descriptor: int) -> int | None:
        """When the file or its attributes last changed. FAT does not record it."""
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO
        _kernel.GetFileInformationByHandleEx(handle, _BASIC_INFO, times, ctypes.sizeof(times))
        return int(times[3] - _UNIX_EPOCH) * 100 if times[3] else None

    def enable_escapes(descriptor: int) -> bool:
        """The older console prints escape sequences until it is told to obey them."""
        handle, mode = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor)), wintypes.DWORD()
        if not _kernel.GetConsoleMode(handle, ctypes.byref(mode)):
            return False
        return bool(_kernel.SetConsoleMode(handle, mode.value | _ESCAPE_SEQUENCES))

    def is_console(descriptor: int) -> bool:
        handle = wintypes.HANDLE(msvcrt.get_osfhandle(descriptor))
        return bool(_kernel.GetConsoleMode(handle, ctypes.byref(wintypes.DWORD())))
