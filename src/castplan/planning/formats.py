"""The limits of the low floating-point formats."""

from dataclasses import dataclass

FP32 = "float32"


@dataclass(frozen=True)
class LowFormat:
    name: str
    largest: float
    smallest_normal: float
    exact_up_to: int  # every whole number up to this one is held exactly


FLOAT16 = LowFormat("float16", 65504.0, 2.0**-14, 2048)
BFLOAT16 = LowFormat("bfloat16", (2 - 2.0**-7) * 2.0**127, 2.0**-126, 256)
LOW_FORMATS = {low.name: low for low in (FLOAT16, BFLOAT16)}
