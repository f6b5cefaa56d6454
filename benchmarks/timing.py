"""Clocks. Contenders take turns, in reverse order every other round, because a card slows as it heats."""

import statistics
import time
from math import ceil

import torch


def synchronize():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def wall_seconds(run, calls):
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    return (time.perf_counter() - start) / calls


def settled_milliseconds(step):
    """Half a second of steps, after a whole one untimed: the clock rate depends on the recent load."""
    calls = ceil(0.5 / wall_seconds(step, 1))
    calls = ceil(0.5 / wall_seconds(step, 2 * calls - 1))
    return wall_seconds(step, calls) * 1e3


def _captured(run):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        run()
        graph.capture_end()
    return graph.replay


def device_microseconds(runs, seconds=0.01, rounds=3):
    """The median time of each of `runs`: by CUDA-graph replay on a GPU, so that the host is left out.

    A turn starts with as long again untimed, or it would run at the clock rate that the last contender left.
    """
    for run in runs.values():
        run()
    if torch.cuda.is_available():
        runs = {name: _captured(run) for name, run in runs.items()}
    calls = {name: max(int(seconds / wall_seconds(run, 2)), 2) for name, run in runs.items()}
    names, times = list(runs), {name: [] for name in runs}
    for _ in range(rounds):
        for name in names:
            wall_seconds(runs[name], calls[name])
            times[name].append(wall_seconds(runs[name], calls[name]))
        names.reverse()
    return {name: statistics.median(values) * 1e6 for name, values in times.items()}


def host_microseconds(runs, calls=200, rounds=7):
    """The least time that the host needs to issue one call."""
    best = dict.fromkeys(runs, float("inf"))
    for _ in range(rounds):
        for name, run in runs.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            best[name] = min(best[name], (time.perf_counter() - start) / calls * 1e6)
    return best


def kernel_milliseconds(run, calls=5):
    """GPU busy time by kernel, for one call. Where kernels overlap, the time goes to the earlier one."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        wall_seconds(run, calls)
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    busy, clock = {}, 0
    for event in sorted(events, key=lambda event: event.time_range.start):
        start, clock = max(clock, event.time_range.start), max(clock, event.time_range.end)
        busy[event.name] = busy.get(event.name, 0) + (clock - start) / 1e3 / calls
    return dict(sorted(busy.items(), key=lambda item: -item[1]))


def peak_mib(run):
    """The most GPU memory that `run` holds beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
