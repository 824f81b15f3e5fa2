"""What passes between a worker and its parent. Arrays travel beside the pickle, which spares them several copies."""

import pickle
from typing import IO, Any, NamedTuple

import numpy


class Message(NamedTuple):
    """A request or a reply. It is read whole before it is unpickled, so that a bad one leaves the pipe in order."""

    pickled: bytes
    buffers: list[Any]

    @staticmethod
    def of(content: Any) -> "Message":
        buffers: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(content, protocol=5, buffer_callback=buffers.append)
        return Message(pickled, [buffer.raw() for buffer in buffers])

    @staticmethod
    def read_from(pipe: Any) -> "Message":
        pickled, sizes = pickle.load(pipe)
        buffers = [numpy.empty(size, numpy.uint8) for size in sizes]
        if [pipe.readinto(buffer) for buffer in buffers] != sizes:
            raise EOFError
        return Message(pickled, buffers)

    def write_to(self, pipe: IO[bytes]) -> None:
        pickle.dump((self.pickled, [buffer.nbytes for buffer in self.buffers]), pipe)
        pipe.writelines(self.buffers)
        pipe.flush()

    def copy(self) -> "Message":
        return Message(self.pickled, [bytearray(buffer) for buffer in self.buffers])

    def content(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)
