"""Dense gradients that lie side by side, so that one all-reduce averages them."""

import itertools
import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

import oarlock
from oarlock.paddle import _private
from oarlock.paddle._sparse import to_dense

_ALIGNMENT_BYTES = 64


class Slot:
    """A parameter's place in a bucket. Once it is the gradient, Paddle adds straight into it."""

    def __init__(self, parameter: Tensor, memory: Tensor) -> None:
        self.parameter = parameter
        self._memory = memory
        self._address = memory.data_ptr()

    def fill(self) -> None:
        """Makes sure that the slot holds this rank's gradient, or zeros if there is none."""
        gradient = self.parameter.grad
        if gradient is None:
            self._memory.zero_()
        elif gradient.data_ptr() == self._address:
            _private.accumulate_in_place(self.parameter)
        elif gradient.dtype != self._memory.dtype:
            raise TypeError(
                f"{self.parameter.name} was {self._memory.dtype} when DataParallel wrapped it, and "
                f"its gradient is {gradient.dtype}: convert the model before wrapping it, and "
                "leave master_grad off"
            )
        else:
            self._memory.copy_(to_dense(gradient, self.parameter).detach().contiguous())
            self.become_gradient()

    def become_gradient(self) -> None:
        # A view of its own, as `clear_grad(False)` takes the memory from the tensor that it finds.
        _private.set_gradient(self.parameter, self._memory.view(self._memory.shape))


class Bucket:
    """Its memory is shared between the ranks of a host, so the all-reduce there stages nothing."""

    def __init__(self, parameters: Sequence[Tensor], comm: oarlock.Communicator) -> None:
        dtype, element_bytes = parameters[0].dtype, parameters[0].element_size()
        lengths = [math.prod(parameter.shape) * element_bytes for parameter in parameters]
        padded = (length + -length % _ALIGNMENT_BYTES for length in lengths)
        *starts, total = itertools.accumulate(padded, initial=0)
        memory = comm.empty(total, "uint8")
        memory.fill(0)

        def tensor(start: int, length: int) -> Tensor:
            return paddle.from_dlpack(memory[start : start + length]).view(dtype)

        self.values = tensor(0, total)
        self.slots = [
            Slot(parameter, tensor(start, length).view(parameter.shape))
            for parameter, start, length in zip(parameters, starts, lengths, strict=True)
        ]
