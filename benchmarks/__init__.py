"""castplan's benchmarks. `python -m benchmarks --help` lists them."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

# With these, no runtime or tool reports its use over the network.
os.environ.update(NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")
sys.modules.setdefault("openvino_telemetry", None)
