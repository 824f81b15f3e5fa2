"""`methods=` and `outputs=`."""

import copy
import pickle

import numpy
import pytest
import torch
from commands import run_command
from loaders import load
from oracle import relative_error, watch
from torch import nn

import castplan
from castplan import CastplanError

pytestmark = pytest.mark.lengthy


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 32)

    @torch.jit.export
    def encode(self, x):
        return self.middle(self.down(x).relu()) * torch.tensor([2.0])

    @torch.jit.export
    def decode(self, z):
        return self.up(self.middle(z).relu()) * torch.tensor([3.0])

    def forward(self, x):
        z = self.encode(x)
        return {"sample": self.decode(z), "latent": z}


def autoencoder():
    torch.manual_seed(0)
    return Autoencoder().eval()


@pytest.fixture(scope="module")
def converted():
    model = autoencoder()
    methods = {"encode": torch.randn(4, 32), "decode": [torch.randn(4, 64), torch.randn(3, 64)]}
    return model, methods, castplan.convert(model, torch.randn(4, 32), methods=methods)


def test_every_method_runs_low_on_one_copy_of_the_weights(converted):
    model, _, result = converted
    x, z = torch.randn(7, 32), torch.randn(5, 64)
    for module in (result.module, copy.deepcopy(result.module), pickle.loads(pickle.dumps(result.module))):
        assert relative_error(model.decode(z), module.decode(z)) < 3e-3
        assert relative_error(model.encode(x), module.encode(x)) < 3e-3
        assert relative_error(model(x)["sample"], module(x)["sample"]) < 3e-3
        for method, given in ((module.decode, z), (module.encode, x), (module, x)):
            assert watch(method, given).dtypes("addmm") == {torch.float16}
        assert {name: each.dtype for name, each in module.named_parameters()} == {
            name: torch.float16 for name, _ in model.named_parameters()
        }
    assert result.report.weight_ratio < 0.51


def test_a_weight_that_is_changed_changes_every_method(converted):
    module, x, z = copy.deepcopy(converted[2].module), torch.randn(2, 32), torch.randn(2, 64)
    before = module.encode(x), module.decode(z)
    module.load_state_dict({"middle.weight": torch.zeros(64, 64)}, strict=False)
    assert not torch.equal(before[0], module.encode(x))
    assert not torch.equal(before[1], module.decode(z))


def test_one_plan_covers_all_the_methods(converted, tmp_path):
    model, methods, result = converted
    result.plan.save(tmp_path / "plan.json")
    again = castplan.convert(model, torch.randn(4, 32), methods=methods, plan=tmp_path / "plan.json")
    assert again.plan == result.plan
    assert len({op.key for op in result.plan.ops}) == len(result.plan.ops)


@pytest.mark.parametrize("name", ["decoder.pt2", "decoder.pt", "decoder.onnx"])
def test_a_file_holds_the_method_that_is_named_and_no_other_weight(converted, tmp_path, name):
    model, _, result = converted
    saved, z = result.save(tmp_path / name, method="decode"), torch.randn(9, 64)
    output = load(saved.path)(z)
    assert relative_error(model.decode(z), output[0] if isinstance(output, list) else output) < 3e-3
    assert b"down.weight" not in saved.path.read_bytes()


def test_a_method_of_a_torchscript_model_saves_as_onnx(tmp_path):
    model, z = autoencoder(), torch.randn(4, 64)
    result = castplan.convert(torch.jit.script(model), torch.randn(4, 32), methods={"decode": z})
    assert relative_error(model.decode(z), load(result.save(tmp_path / "m.onnx", method="decode").path)(z)[0]) < 3e-3


@pytest.mark.parametrize("target", ["native", "onnxruntime"])
def test_a_timed_target_tunes_every_method(tmp_path, target):
    model, z = autoencoder(), torch.randn(4, 64)
    result = castplan.convert(model, None, methods={"encode": torch.randn(4, 32), "decode": z}, target=target)
    saved = result.save(tmp_path / ("m.pt" if target == "native" else "m.onnx"), method="decode")
    assert saved.error < 1e-2
    assert relative_error(model.decode(z), result.module.decode(z)) < 1e-2
    assert not any("did not run" in op.reason for op in result.plan.ops)


def test_a_buffer_that_one_method_writes_is_not_folded_into_another():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(8, 8)
            self.register_buffer("gain", torch.ones(8))

        def adapt(self, x):
            return self.gain.mul_(2) + x

        def forward(self, x):
            return self.layer(x) * self.gain.sqrt()

    model, x = Scaled().eval(), torch.randn(4, 8)
    module = castplan.convert(model, x, methods={"adapt": x}).module
    for each in (model, module):
        each.adapt(x)
    assert relative_error(model(x), module(x)) < 3e-3


@pytest.mark.parametrize("selector", ["latent", "lat*", 1, -1, ["latent"]])
@pytest.mark.parametrize(
    "form", [lambda model, x: model, torch.export.export, lambda model, x: torch.jit.script(model)]
)
def test_what_feeds_only_other_outputs_is_dropped(selector, form):
    model, x = autoencoder(), torch.randn(4, 32)
    result = castplan.convert(form(model, (x,)), x, outputs=selector)
    assert list(result.module(x)) == ["latent"]
    assert relative_error(model.encode(x), result.module(x)["latent"]) < 3e-3
    assert not any(name.startswith("up.") for name in result.module.state_dict())


def test_an_output_that_is_left_out_is_not_judged():
    class WithNoise(Autoencoder):
        def forward(self, x):
            z = self.encode(x)
            return z, (z + 3000) - 3000 - z

    result = castplan.convert(WithNoise().eval(), torch.randn(4, 32), outputs=0)
    assert result.report.lowered_share == 1
    assert watch(result.module, torch.randn(4, 32)).dtypes("addmm") == {torch.float16}


def test_unknown_names_get_the_choices(converted, tmp_path):
    model, _, result = converted
    x = torch.randn(4, 32)
    only_two = castplan.convert(model, None, methods={"encode": x, "decode": torch.randn(4, 64)})
    for message, call in {
        'no method "decod".*"decode".*forward, encode, decode': lambda: castplan.convert(
            model, x, methods={"decod": x}
        ),
        "no output 'logits'.*sample, latent": lambda: castplan.convert(model, x, outputs="logits"),
        "no output 2.*sample, latent": lambda: castplan.convert(model, x, outputs=[0, 2]),
        "outputs must be": lambda: castplan.convert(model, x, outputs=[]),
        "method decode cannot be converted": lambda: castplan.convert(model, x, methods={"decode": x}),
        'no method "other".*forward, encode, decode': lambda: result.save(tmp_path / "m.pt2", method="other"),
        "holds one method.*encode, decode": lambda: only_two.save(tmp_path / "m.pt2"),
        "forward had no samples": lambda: only_two.module(x),
    }.items():
        with pytest.raises(CastplanError, match=message):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_diffusers_vae_saves_decode_alone(tmp_path):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(block_out_channels=(32,), norm_num_groups=8).eval()
    image, latents = torch.randn(2, 3, 8, 8), torch.randn(2, 4, 8, 8)
    result = castplan.convert(vae, None, methods={"decode": latents, "encode": image}, outputs="sample")
    saved, unseen = result.save(tmp_path / "decoder.onnx", method="decode"), torch.randn(1, 4, 12, 10)
    with torch.no_grad():
        assert relative_error(vae.decode(unseen).sample, load(saved.path)(unseen)[0]) < 1e-2
        assert relative_error(vae.decode(unseen).sample, result.module.decode(unseen).sample) < 1e-2
        assert (
            relative_error(vae.encode(image).latent_dist.mode(), result.module.encode(image).latent_dist.mode()) < 1e-2
        )
    assert b"encoder." not in saved.path.read_bytes()


def test_the_command_line_converts_and_checks_a_method(capfd, tmp_path):
    numpy.save(tmp_path / "z.npy", torch.randn(4, 64).numpy())
    numpy.save(tmp_path / "x.npy", torch.randn(4, 32).numpy())
    model, path = f"{__name__}:autoencoder", tmp_path / "m.onnx"
    assert run_command(capfd, f"convert {model} --method decode --samples {tmp_path}/z.npy -o {path}")[0] == 0
    assert run_command(capfd, f"check {path} --against {model} --method decode --samples {tmp_path}/z.npy")[0] == 0
    assert run_command(capfd, f"convert {model} --outputs latent --samples {tmp_path}/x.npy -o {path}")[0] == 0
    assert [each.shape[1] for each in load(path)(torch.randn(2, 32))] == [64]
