"""Measures another process's resident memory, mapped file pages included."""

import contextlib
import threading
from pathlib import Path

import psutil

MIB = 1 << 20
SAMPLE_SECONDS = 0.01


class ResidentMeter:
    """Peaks come from the kernel's high-water mark where Linux lets us reset it, else from sampling."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._proc = Path("/proc", str(pid))
        self._lock = threading.Lock()
        self._sampled_bytes = 0
        self._closed = threading.Event()
        self.exact = self._reset_high_water()
        threading.Thread(target=self._sample, daemon=True).start()

    def resident_bytes(self) -> int:
        """0 once the process has gone."""
        try:
            return int(self._process.memory_info().rss)
        except psutil.Error:
            return 0

    def private_bytes(self) -> int:
        return self.resident_bytes() - self.mapped_bytes()

    def mapped_bytes(self) -> int:
        """Resident pages of files, where the system tells them apart."""
        return int(getattr(self._process.memory_info(), "shared", 0))

    def take_peak_bytes(self) -> int:
        """The peak since the last call."""
        with self._lock:
            peak_bytes = max(self._sampled_bytes, self.resident_bytes())
            self._sampled_bytes = 0
            if self.exact:
                peak_bytes = max(peak_bytes, self._high_water_bytes())
                self._reset_high_water()
            return peak_bytes

    def close(self) -> None:
        self._closed.set()

    def _sample(self) -> None:
        while not self.exact and not self._closed.wait(SAMPLE_SECONDS):
            with self._lock:
                self._sampled_bytes = max(self._sampled_bytes, self.resident_bytes())

    def _high_water_bytes(self) -> int:
        with contextlib.suppress(OSError):
            for line in (self._proc / "status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    return int(line.split()[1]) * 1024
        return 0

    def _reset_high_water(self) -> bool:
        try:
            (self._proc / "clear_refs").write_text("5")
        except OSError:
            return False
        return self._high_water_bytes() > 0
