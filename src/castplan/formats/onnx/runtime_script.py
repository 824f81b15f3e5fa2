"""Loads and runs an ONNX file as a user would. It runs as a script, and imports neither castplan nor torch."""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    import onnxruntime

    path, request, reply = map(Path, sys.argv[1:])
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = pickle.loads(request.read_bytes())  # written by the parent a moment ago
    reply.write_bytes(pickle.dumps([session.run(None, feed) for feed in feeds]))
