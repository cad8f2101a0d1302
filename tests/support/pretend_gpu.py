"""A clock and a memory meter in place of a GPU's, so that the code that times runs on the CPU."""

import torch


class PretendGpu:
    """Time passes and memory is taken only when `costing` says so."""

    def __init__(self, monkeypatch):
        self.milliseconds = self.peak = 0
        stand_ins = {
            "Event": lambda enable_timing: _Event(self),
            "is_available": lambda: True,
            "mem_get_info": lambda device: (20 << 30, 24 << 30),
            "memory_allocated": lambda: 7 << 20,
            "max_memory_allocated": lambda: (7 << 20) + self.peak,
            "reset_peak_memory_stats": lambda: setattr(self, "peak", 0),
            "synchronize": lambda: None,
        }
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)

    def costing(self, function, milliseconds, mib):
        def call(*args, **options):
            self.milliseconds += milliseconds
            self.peak = max(self.peak, mib << 20)
            return function(*args, **options)

        return call


class _Event:
    def __init__(self, gpu):
        self._gpu = gpu

    def record(self):
        self.time = self._gpu.milliseconds

    def synchronize(self):
        pass

    def elapsed_time(self, stop):
        return stop.time - self.time
