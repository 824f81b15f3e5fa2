"""Tiny original models, one per kind of reduced-precision failure.

Every public function returns (model.eval(), [batch, batch, batch]); a batch is a tuple of
tensors. Every model has a Linear or conv named `safe` that can run in fp16 without harm.
Each function reseeds torch's global generator. CASES lists them all.
"""

import torch
import torch.nn.functional as F
from torch import nn

CASES = []


def _case(fn):
    CASES.append(fn)
    return fn


def _build(cls, make_batch):
    torch.manual_seed(0)
    model = cls().eval()
    return model, [make_batch(i) for i in range(3)]


def _linear(n_in, n_out, gain=1.0, bias=0.0):
    layer = nn.Linear(n_in, n_out)
    with torch.no_grad():
        layer.weight.mul_(gain)
        layer.bias.mul_(gain).add_(bias)
    return layer


def _noise(*shape):
    return lambda i: (torch.randn(*shape),)


# ---------------------------------------------------------------- range: too large


@_case
def norm_square_overflow_stays_finite():
    """An outlier channel's square overflows, the variance is inf and the norm returns finite zeros."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.safe = nn.Linear(16, 16), nn.Linear(16, 8)
            with torch.no_grad():
                self.stem.weight[3] *= 900

        def forward(self, x):
            h = self.stem(x)
            h = h - h.mean(-1, keepdim=True)
            return self.safe(h / (h.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt())

    return _build(M, _noise(12, 16))


@_case
def residual_stream_overflow():
    """Each branch fits fp16 but their running sum does not, although the norm itself is upcast."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(16, 16)
            self.branches = nn.ModuleList(_linear(16, 16, gain=6000, bias=24000) for _ in range(3))

        def forward(self, x):
            stream = self.safe(x)
            for branch in self.branches:
                stream = stream + branch(F.layer_norm(stream.float(), (16,)).to(stream.dtype))
            return F.layer_norm(stream.float(), (16,))

    return _build(M, _noise(6, 16))


@_case
def attention_product_overflows_before_scale():
    """The raw query-key product passes 65504 although the scaled scores are small."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = _linear(16, 16, gain=400), _linear(16, 16, gain=400)
            self.safe = nn.Linear(16, 8)

        def forward(self, x):
            scores = self.q(x) @ self.k(x).transpose(0, 1) / 160000.0
            return scores.softmax(-1) @ self.safe(x)

    return _build(M, _noise(10, 16))


@_case
def pooled_sum_overflows_only_on_long_input():
    """Sum-then-divide pooling is fine on the first two batches and overflows on the third, longer one."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.safe = _linear(4, 8, gain=4, bias=40), nn.Linear(8, 4)

        def forward(self, x, length):
            keep = torch.arange(x.shape[0], device=x.device) < length
            return self.safe((self.stem(x) * keep[:, None]).sum(0, keepdim=True) / length)

    return _build(M, lambda i: (torch.randn(2000, 4), torch.tensor([(40, 300, 2000)[i]])))


@_case
def handwritten_softplus_overflow():
    """The exp inside a spelled-out softplus overflows for arguments above about 11."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.safe = _linear(16, 16, gain=14), nn.Linear(16, 8)

        def forward(self, x):
            return self.safe(self.stem(x).exp().log1p())

    return _build(M, _noise(8, 16))


@_case
def batchnorm_variance_above_half_max():
    """A running variance of 250000 becomes inf and the layer silently outputs its bias."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.norm, self.safe = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
            with torch.no_grad():
                self.stem.weight.mul_(900)
                self.norm.running_var.fill_(250000.0)

        def forward(self, x):
            return self.safe(self.norm(self.stem(x)))

    return _build(M, _noise(2, 3, 8, 8))


@_case
def large_values_cross_shape_ops():
    """A huge tensor passes through reshape, transpose and slice between two ops that need fp32."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.safe = _linear(16, 16, gain=700), nn.Linear(12, 8)

        def forward(self, x):
            energy = self.stem(x).square()
            moved = energy.reshape(-1, 4, 4).transpose(1, 2)[:, :3].flatten(1)
            return self.safe(moved.sqrt() / 700)

    return _build(M, _noise(6, 16))


@_case
def harmless_overflow_inside_gelu():
    """Control: the cube overflows but tanh saturates, so the fp16 forward result is still right."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.safe = _linear(16, 16, gain=90), nn.Linear(16, 8)

        def forward(self, x):
            h = self.stem(x)
            gate = torch.tanh((h + h * h * h * 0.044715) * 0.7978846)
            return self.safe(h * (gate + 1) / 2)

    return _build(M, _noise(6, 16))


# ---------------------------------------------------------------- range: too small


@_case
def normalize_epsilon_underflow():
    """The default 1e-12 floor of F.normalize is zero in fp16, so padded all-zero rows give NaN."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(16, 8)

        def forward(self, x, keep):
            return F.normalize(self.safe(x) * keep[:, None], dim=-1)

    return _build(M, lambda i: (torch.randn(6, 16), torch.arange(6) < 5 - i))


@_case
def tiny_weights_flushed():
    """Weights near 1e-8 round to zero and a later gain turns the loss into a full-size error."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe, self.faint = _linear(16, 16, gain=1000), _linear(16, 8, gain=1e-7)

        def forward(self, x):
            return self.faint(self.safe(x)) * 1e4

    return _build(M, _noise(6, 16))


# ---------------------------------------------------------------- masks


@_case
def mask_fill_constant_does_not_fit():
    """masked_fill with -1e9 raises as soon as the scores are fp16."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(8, 8)

        def forward(self, x, keep):
            h = self.safe(x)
            return (h @ h.t()).masked_fill(~keep, -1e9).softmax(-1) @ h

    return _build(M, lambda i: (torch.randn(6, 8), torch.arange(6) < 5 - i))


@_case
def finfo_min_mask_on_fully_padded_row():
    """finfo.min plus a score below -16 is -inf in fp16, so a fully masked row gives NaN."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.safe = _linear(8, 6, gain=2, bias=-24), nn.Linear(8, 4)

        def forward(self, x, keep):
            s = self.score(x)
            blocked = ~(keep[None] & torch.ones(6, 6, dtype=torch.bool, device=x.device).tril())
            s = s + blocked.to(s.dtype) * torch.finfo(s.dtype).min
            return s.softmax(-1) @ self.safe(x)

    return _build(M, lambda i: (torch.randn(6, 8), torch.arange(6) > i))


# ---------------------------------------------------------------- resolution: in range, too coarse


@_case
def rotary_angles_rounded_despite_float_call():
    """Autocast lowers the position-frequency matmul even though both operands were cast to float."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(8, 8)
            self.register_buffer("rate", torch.tensor([[1.0, 0.31, 0.093, 0.027]]))

        def forward(self, x, position):
            angle = position[:, None].float() @ self.rate.float()
            a, b = self.safe(x).chunk(2, dim=-1)
            return torch.cat([a * angle.cos() - b * angle.sin(), a * angle.sin() + b * angle.cos()], -1)

    return _build(M, lambda i: (torch.randn(8, 8), torch.arange(8) + 3001 + 500 * i))


@_case
def warp_grid_too_coarse_on_wide_image():
    """Sampling coordinates built in the flow's dtype miss their pixel on a 2600-wide image."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.flow, self.safe = nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 1)

        def forward(self, image):
            shift = self.flow(image)[:, 0].tanh()
            width = image.shape[-1]
            column = torch.arange(width, device=image.device).to(shift.dtype) + shift
            grid = torch.stack([column * (2 / (width - 1)) - 1, torch.zeros_like(column)], -1)
            return F.grid_sample(self.safe(image), grid, padding_mode="zeros", align_corners=True)

    return _build(M, _noise(1, 1, 2, 2600))


@_case
def oscillator_phase_cumsum():
    """Accumulated phase grows until fp16 steps exceed the per-sample increment; upstream error adds up too."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.pitch, self.safe = nn.Linear(4, 2), nn.Linear(2, 4)

        def forward(self, x):
            step = self.pitch(x).sigmoid() + 0.5
            return self.safe(step.cumsum(0).sin())

    return _build(M, _noise(1500, 4))


@_case
def expanded_distance_cancellation():
    """Squared distance written as two norms minus a dot product cancels for points far from the origin."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(8, 8)
            self.centres = nn.Parameter(12 + 0.4 * torch.randn(6, 8))

        def forward(self, x):
            p = self.safe(x) + 12
            d = p.square().sum(-1, keepdim=True) - 2 * (p @ self.centres.t()) + self.centres.square().sum(-1)
            return d.clamp(min=0).sqrt()

    return _build(M, _noise(8, 8))


@_case
def schedule_buffer_rounds_to_one():
    """Cumulative products just under 1 round to 1, so dividing by sqrt(1 - a) gives inf."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(8, 8)
            self.register_buffer("kept", (1 - torch.linspace(2e-4, 1e-2, 50)).cumprod(0))

        def forward(self, x, step):
            a = self.kept[step][:, None]
            return (x - a.sqrt() * self.safe(x)) / (1 - a).sqrt()

    return _build(M, lambda i: (torch.randn(4, 8), torch.tensor([0, 1 + i, 10, 40])))


# ---------------------------------------------------------------- discrete decisions


@_case
def router_bias_offset_changes_expert():
    """A large common offset in the routing bias rounds away the gaps that choose the expert."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.router, self.safe = _linear(8, 8, gain=0.3), nn.Linear(8, 4)
            self.experts = nn.Parameter(torch.randn(8, 8))
            self.register_buffer("balance", 50 + 0.03 * torch.rand(8))

        def forward(self, x):
            chosen = (self.router(x).sigmoid() + self.balance).argmax(-1)
            return self.safe(x * self.experts[chosen])

    return _build(M, _noise(24, 8))


@_case
def code_index_computed_in_float():
    """Digits combined into a table index in floating point land on the wrong row above 2048."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.table, self.safe = (
                _linear(8, 4, gain=2),
                nn.Embedding(9**4 + 8, 4),
                nn.Linear(4, 4),
            )
            self.register_buffer("place", torch.tensor([1.0, 9.0, 81.0, 729.0]))

        def forward(self, x):
            digits = (self.stem(x).sigmoid() * 8).round()
            return self.safe(self.table((digits @ self.place).long()))

    return _build(M, _noise(12, 8))


@_case
def label_column_corrupted_with_tiny_l2():
    """Labels above 2048 concatenated onto fp16 boxes change value while relative L2 stays tiny."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(8, 4)

        def forward(self, x, label):
            boxes = self.safe(x).sigmoid() * 640
            return torch.cat([boxes, label[:, None].to(boxes.dtype)], -1)

    return _build(M, lambda i: (torch.randn(16, 8), torch.randint(2049, 4500, (16,))))


# ---------------------------------------------------------------- missing kernels and dtype contracts


@_case
def fft_has_no_half_kernel():
    """A 12-point real FFT sits between two linear layers."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe, self.head = nn.Linear(8, 12), nn.Linear(7, 4)

        def forward(self, x):
            return self.head(torch.fft.rfft(self.safe(x)).abs())

    return _build(M, _noise(4, 8))


@_case
def linear_solve_has_no_half_kernel():
    """A small well-conditioned system is solved on predicted coefficients."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(8, 12)
            self.register_buffer("ridge", 5 * torch.eye(3))

        def forward(self, x):
            h = self.safe(x).reshape(-1, 3, 4)
            return torch.linalg.solve(h[..., :3] + self.ridge, h[..., 3:])

    return _build(M, _noise(4, 8))


@torch.library.custom_op("failure_cases::blend", mutates_args=())
def _blend(signal: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    if signal.dtype != torch.float32 or gate.dtype != torch.float32:
        raise RuntimeError("failure_cases::blend takes float32 only")
    return (signal * gate.sigmoid()).cumsum(0)


@_blend.register_fake
def _blend_shape(signal, gate):
    return torch.empty_like(signal)


@_case
def custom_op_takes_fp32_only():
    """An opaque fp32-only operator gets a lowered activation; its fake kernel does not reveal the limit."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe, self.gate = nn.Linear(8, 8), nn.Parameter(torch.randn(8))

        def forward(self, x):
            return torch.ops.failure_cases.blend(self.safe(x), self.gate)

    return _build(M, _noise(5, 8))


@_case
def bitcast_depends_on_element_width():
    """Viewing activations as int32 to clear the sign bit is only meaningful while they are fp32."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(8, 8)

        def forward(self, x):
            return (self.safe(x).view(torch.int32) & 0x7FFFFFFF).view(torch.float32)

    return _build(M, _noise(4, 8))


# ---------------------------------------------------------------- structure


@_case
def indexed_write_dtype_mismatch():
    """Lowered activations are written by index into a tensor created as fp32."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe, self.head = nn.Linear(8, 8), nn.Linear(8, 4)

        def forward(self, x, slot):
            canvas = torch.zeros(10, 8, device=x.device)
            canvas[slot] = self.safe(x)
            return self.head(canvas)

    return _build(M, lambda i: (torch.randn(4, 8), torch.randperm(10)[:4]))


@_case
def cache_buffer_written_through_view():
    """A buffer is updated in place through a view and then read whole; casting a copy loses the write."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
            self.register_buffer("cache", torch.zeros(2, 6, 8))
            self.register_buffer("slot", torch.tensor([1, 3, 4]))

        def forward(self, x):
            self.cache[1].index_copy_(0, self.slot, self.safe(x).detach())
            return self.head(self.cache.sum(0))

    return _build(M, _noise(3, 8))


@_case
def tied_embedding_and_output_weight():
    """One matrix serves as embedding and output projection and should be stored once."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.safe, self.out = (
                nn.Embedding(256, 16),
                nn.Linear(16, 16),
                nn.Linear(16, 256, bias=False),
            )
            self.out.weight = self.table.weight

        def forward(self, token):
            return self.out(self.safe(self.table(token)).tanh())

    return _build(M, lambda i: (torch.randint(0, 256, (2, 5)),))


@_case
def overflow_in_rarely_taken_branch():
    """Only the third batch takes the torch.cond branch that overflows; both use outer tensors."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe, self.inner = nn.Linear(8, 8), _linear(8, 8, gain=2000)

        def forward(self, x, rare):
            def usual(h):
                return h.tanh()

            def unusual(h):
                g = self.inner(h)
                return g / g.square().mean(-1, keepdim=True).sqrt()

            return torch.cond(rare, unusual, usual, (self.safe(x),))

    return _build(M, lambda i: (torch.randn(4, 8), torch.tensor(i == 2)))


@_case
def lstm_with_fp32_initial_state():
    """An LSTM gets a lowered input and an initial state created as fp32."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe, self.rnn = nn.Linear(8, 8), nn.LSTM(8, 8)

        def forward(self, x):
            start = torch.zeros(1, x.shape[1], 8, device=x.device)
            return self.rnn(self.safe(x), (start, start))[0]

    return _build(M, _noise(5, 2, 8))


@_case
def encoder_fast_path_under_autocast():
    """In eval and no_grad the stock encoder layer takes a fused path that meets a lowered input."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Linear(8, 16)
            self.block = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

        def forward(self, x):
            return self.block(self.safe(x))

    return _build(M, _noise(2, 5, 8))


@_case
def author_disabled_autocast_region():
    """The model already protects an overflowing layer with autocast(enabled=False), which must survive."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe, self.guarded = _linear(8, 8, gain=300), _linear(8, 8, gain=2000)

        def forward(self, x):
            h = self.safe(x)
            with torch.autocast("cpu", enabled=False):
                return self.guarded(h.float()) / 6e5

    return _build(M, _noise(4, 8))


@_case
def resize_scale_must_stay_fp32():
    """Export trap: a scale of 1.1 stored as fp16 would resize 30 columns to 32 instead of 33."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe = nn.Conv2d(2, 2, 3, padding=1)

        def forward(self, x):
            return F.interpolate(self.safe(x), scale_factor=1.1, mode="bilinear")

    return _build(M, _noise(1, 2, 30, 30))


@_case
def global_pool_needs_wide_accumulator():
    """Backend trap: torch pools in fp32, but a true fp16 accumulator stalls on a 96 by 96 map."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.safe, self.head = nn.Conv2d(1, 4, 1), nn.Linear(4, 4)

        def forward(self, x):
            return self.head(F.adaptive_avg_pool2d(self.safe(x).abs() + 1, 1).flatten(1))

    return _build(M, _noise(1, 1, 96, 96))
