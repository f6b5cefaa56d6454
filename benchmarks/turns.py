"""Contenders in processes of their own. They get ready at the same time, then take turns on the GPU."""

import faulthandler
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.timing import host_microseconds, kernel_milliseconds, settled_milliseconds

_step = None  # of the contender that this process holds


def add_arguments(parser):
    parser.add_argument("--profile", nargs="+", default=[], help="contenders whose kernels and host to time")
    parser.add_argument("--cache", type=Path, help="a folder that keeps compiled code; else each starts cold")
    parser.add_argument("--patience", type=int, default=1200, help="seconds for a contender to get ready")


def new_process():
    return ProcessPoolExecutor(1, get_context("spawn"))


@torch.no_grad()
def _get_ready(prepare, cache, patience):
    global _step
    faulthandler.dump_traceback_later(patience, exit=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = str(cache)
    _step, figures = prepare()
    torch.cuda.empty_cache()
    faulthandler.cancel_dump_traceback_later()
    return figures


@torch.no_grad()
def _measure(clock):
    return clock(_step)


def _host(step):
    return host_microseconds({"step": step}, calls=1, rounds=3)["step"] / 1e3


def _profile(step):
    kernels = kernel_milliseconds(step) if torch.cuda.is_available() else {}
    return {"busy_ms": sum(kernels.values()), "kernels": kernels}


def first_call(step):
    """The output of a step that still has to compile, and the seconds that it took."""
    start = time.perf_counter()
    return step().float().cpu(), time.perf_counter() - start


def compete(cases, args, clock=settled_milliseconds):
    """Figures by case. `cases` maps (model, contender, ...) to a function that returns a step and figures.

    "wall_ms" is `clock(step)` in the better of two turns, taken in opposite orders.
    """
    processes, results = {case: new_process() for case in cases}, {}
    with tempfile.TemporaryDirectory() as cold:
        pending = {
            case: processes[case].submit(
                _get_ready, prepare, args.cache or tempfile.mkdtemp(dir=cold), args.patience
            )
            for case, prepare in cases.items()
        }
        for case, future in pending.items():
            if future.exception():
                print(case, "failed:", repr(future.exception())[:600])
            else:
                results[case] = future.result() | {"turns_ms": []}
        take_turns(processes, results, clock, args.profile)
        for process in processes.values():
            process.shutdown()  # which frees its memory for the next cases
    return results


def take_turns(processes, results, clock, profiled):
    for case in *results, *reversed(results):
        results[case]["turns_ms"].append(processes[case].submit(_measure, clock).result())
    for figures in results.values():
        figures["wall_ms"] = min(figures["turns_ms"])
    chosen = [case for case in results if case[1] in profiled]
    for case in [case for case in chosen if results[case]["wall_ms"] < 30] * 12:  # where the host can matter
        host = processes[case].submit(_measure, _host).result()
        results[case]["host_ms"] = min(host, results[case].get("host_ms", host))
    for case in chosen:  # last, since the profiler slows later launches
        results[case] |= processes[case].submit(_measure, _profile).result()


def describe(figures):
    labels = {
        "wall_ms": "wall {:7.2f} ms",
        "first_call_s": "first call {:5.1f} s",
        "peak_mib": "peak {:5.0f} MiB",
        "error": "error {:6.2%}",
        "busy_ms": "busy {:7.2f} ms",
        "host_ms": "host {:5.2f} ms",
    }
    return "  ".join(label.format(figures[name]) for name, label in labels.items() if name in figures)
