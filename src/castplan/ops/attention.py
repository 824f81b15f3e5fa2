"""Steps of torch's attention kernel, for code that spells it out."""

import torch


def for_each_query_head(query: torch.Tensor, *grouped: torch.Tensor) -> list[torch.Tensor]:
    """Keys and values with their heads repeated, as `enable_gqa` does."""
    return [heads.repeat_interleave(query.shape[-3] // heads.shape[-3], -3) for heads in grouped]
