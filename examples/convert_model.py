"""Converts a small model for infer.cpp, and prints what the FP32 model gives for that program's input.

python convert_model.py model.pt     # TorchScript
python convert_model.py model.pt2    # AOTInductor
python convert_model.py model.pt --target native
"""

import argparse

import torch
from torch import nn

import castplan


def main() -> None:
    parser = argparse.ArgumentParser(description="Convert a small model for infer.cpp.")
    parser.add_argument("path", help="model.pt for TorchScript, or model.pt2 for AOTInductor")
    parser.add_argument("--target", default="generic", choices=["generic", "native", "aoti"])
    arguments = parser.parse_args()
    path = arguments.path

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).eval()
    result = castplan.convert(model, torch.randn(8, 16), target=arguments.target)
    result.save(path, "aoti" if path.endswith(".pt2") else None)
    print("FP32 output:", *model(torch.linspace(-2, 2, 2 * 16).reshape(2, 16)).flatten().tolist())


if __name__ == "__main__":
    main()
