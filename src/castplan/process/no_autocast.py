"""TorchScript and a flat exported graph cannot turn their caller's autocast off, so they refuse to run under it."""

AUTOCAST_REFUSAL = (
    "This model has its own casts, and autocast would lower the ops that must stay FP32. "
    "Call it outside the region, or inside autocast(enabled=False)"
)


def autocast_is_off(device: str) -> str:
    """A condition in TorchScript, given the code for a device.

    Asking `is_autocast_enabled` crashes the JIT's own pass. Autocast lowers `prelu`, which no audit counts as heavy.
    """
    one = f"torch.ones([1], dtype=torch.float32, device={device})"
    return f"torch.prelu({one}, {one}).dtype == torch.float32"
