"""Attention whose quantizers make q and join v. It is listed apart so that its failure costs only itself."""

from importlib import import_module

from torch import Tensor

from qtensor.backends.plan import Plan
from qtensor.backends.reference.attention import Attention
from qtensor.backends.triton.launch import Launch


def works(plan: Plan, call: Attention, out: Tensor) -> list[Launch]:
    kernel = "hopper.attention" if plan.card.arch == 90 else "attention.portable"
    return import_module(f"qtensor.backends.triton.{kernel}").works(plan, call, out)
