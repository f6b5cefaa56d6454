"""Plans, with a kernel that copies bytes between addresses on the CPU."""

import ctypes
import weakref
from typing import NamedTuple

import pytest
import torch

from qtensor.backends import plan as plans
from qtensor.backends.plan import Call, Planned
from qtensor.backends.scratch import row_chunks


class Copy(NamedTuple):
    source: torch.Tensor
    target: torch.Tensor

    def bind(self, plan):
        source, target = plan.locate(self.source), plan.locate(self.target)
        return lambda _, at: ctypes.memmove(
            at[target.owner] + target.offset, at[source.owner] + source.offset, self.source.nbytes
        )


@pytest.fixture
def second_of():
    """An op that copies the last row of its second tensor, through scratch, and lists what it planned for."""

    def build(plan, outs, tensors, label):
        op.planned.append(tensors[1])
        x = plan.contiguous(tensors[1][-1])
        a, b = (plan.scratch(x.shape, x.dtype) for _ in range(2))
        plan.add([Copy(x, a), Copy(a, b), Call(torch.Tensor.zero_, (a,)), Copy(b, outs[0])])

    op = Planned(lambda tensors, label: [(tensors[1].shape[1:], tensors[1].dtype)], build)
    op.planned = []
    return op


def test_a_plan_follows_new_tensors_and_keeps_none(second_of):
    for _ in range(3):
        x = torch.randn(5, 7)
        assert torch.equal(second_of([torch.randn(2), x], "a")[0], x[-1])
    reference = weakref.ref(x)
    del x
    assert len(second_of.planned) == 1 and reference() is None


def test_arguments_that_shared_memory_are_not_confused_later(second_of):
    x, y = torch.randn(2, 2, 8)
    second_of([x, x], "a")
    assert torch.equal(second_of([x, y], "a")[0], y[-1]) and len(second_of.planned) == 1


@pytest.mark.parametrize(
    ("other", "label"),
    [
        pytest.param(lambda: torch.randn(4, 4), "b", id="a value"),
        pytest.param(lambda: torch.randn(3, 4), "a", id="the shape"),
        pytest.param(lambda: torch.randn(4, 4).t(), "a", id="the strides"),
        pytest.param(lambda: torch.randn(4, 4).view(torch.int32), "a", id="the dtype"),
        pytest.param(lambda: torch.randn(17)[1:].view(4, 4), "a", id="the alignment"),
    ],
)
def test_each_part_of_the_signature_counts(second_of, other, label):
    second_of([None, torch.randn(4, 4)], "a")
    for x in other(), other():
        assert torch.equal(second_of([None, x], label)[0], x[-1])
    assert len(second_of.planned) == 2 and second_of.planned[1].data_ptr() % 16 == x.data_ptr() % 16


def test_the_negative_bit_is_resolved(second_of):
    z = torch.randn(4, 4, dtype=torch.complex64)
    for x in z.imag, z.conj().imag, torch._neg_view(torch.randn(4, 4)):
        assert torch.equal(second_of([None, x], "a")[0], x[-1])


def test_a_plan_whose_settings_changed_while_it_was_built_is_not_kept():
    built = []
    op = Planned(lambda x: [], lambda plan, outs, x: built.append(plans.forget()))
    op(torch.ones(1)), op(torch.ones(1))
    assert len(built) == 2


@pytest.mark.parametrize("grid", [(7,), (1, 9), (4, 3), (2, 3, 5), (3, 1, 2, 2)])
def test_chunks_cover_each_row_once_in_order(grid):
    numbers = torch.arange(torch.Size(grid).numel())
    for most in range(1, len(numbers) + 2):
        chunks = [
            (numbers.view(grid)[index].flatten(), numbers[rows]) for index, rows in row_chunks(grid, most)
        ]
        assert all(torch.equal(a, b) and len(a) <= most for a, b in chunks)
        assert torch.equal(torch.cat([a for a, _ in chunks]), numbers)
