"""TorchScript and a flat exported graph cannot turn their caller's autocast off, so they refuse to run under it."""

AUTOCAST_REFUSAL = (
    "This model has its own casts, and autocast would lower the ops that must stay FP32. "
    "Call it outside the region, or inside autocast(enabled=False)"
)


def autocast_is_off(device: str) -> str:
    """A condition in TorchScript, given the code for a device. Autocast lowers any product, however small."""
    one = f"torch.ones([1, 1], dtype=torch.float32, device={device})"
    return f"torch.mm({one}, {one}).dtype == torch.float32"
