"""torch keeps its current GPU, streams and autograd modes for each thread."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class TorchThread:
    """The settings of the thread that makes this, for work that another does in its stead.

    It starts no CUDA context, but on the GPU that the work is for.

    Attributes:
        gpu: The current GPU, if torch has started CUDA or one was selected.
    """

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._inference, self._grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        self._streams: list[Any] = []
        self._selected = False
        self.gpu: int | None = None
        if (cuda := torch.cuda).is_initialized():
            self.gpu = cuda.current_device()
            current = map(cuda.current_stream, range(cuda.device_count()))
            self._streams = [each for each in current if each != cuda.default_stream(each.device)]

    def select(self, gpu: int) -> None:
        self.gpu, self._selected = gpu, True

    def run(self, function: Callable[[*Ts], T], *args: *Ts) -> T:
        """The GPU comes first: leaving a stream selects the one before it, and starts that."""
        cuda = self._torch.cuda
        if self._selected or (self.gpu is not None and self.gpu != cuda.current_device()):
            cuda.set_device(self.gpu)
        with ExitStack() as stack:
            for stream in self._streams:
                stack.enter_context(cuda.stream(stream))
                cuda.set_device(self.gpu)
            stack.enter_context(self._torch.no_grad())
            return function(*args)

    @contextmanager
    def autograd(self) -> Iterator[None]:
        with self._torch.inference_mode(self._inference), self._torch.set_grad_enabled(self._grad):
            yield
