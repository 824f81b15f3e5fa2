"""A new pickle names one function of castplan, so that no later layout can strand it."""

import copy
import dataclasses
import io
import pickle
import pickletools
import re
import subprocess
import sys
import zipfile

import pytest
import torch
from capture.test_onnx_input import layers
from integer_models import text_model, texts
from released.stored_files import attention, convnet, mlp, native_plan
from torch import nn
from torch.utils._pytree import tree_leaves

import castplan
from castplan import _pickles
from castplan.models.overrides import Override

pytestmark = pytest.mark.lengthy


@dataclasses.dataclass
class Pair:
    first: torch.Tensor
    second: torch.Tensor


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 8), nn.Linear(8, 9)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.table(tokens))

    def both(self, tokens):
        return Pair(self.table(tokens), self(tokens))


def pinned(model, *selectors):
    castplan.keep_fp32(model, *selectors)
    return model


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """Every kind of module that castplan makes or changes, each with an input."""
    torch.manual_seed(0)
    tokens, pictures, rows = torch.arange(9), torch.randn(2, 3, 6, 6), torch.randn(3, 32)
    tied = Tied().eval()
    packed = native_plan(convnet(), pictures)
    in_integers = castplan.convert(text_model(), texts(), dtype="int8", tolerance=None)
    layers(path := tmp_path_factory.mktemp("onnx") / "model.onnx")
    return {
        "methods": (castplan.convert(tied, tokens, methods={"both": tokens}).module, tokens),
        "packed": (castplan.convert(convnet(), pictures, plan=packed).module, pictures),
        "integers": (in_integers.module, texts()[0]),
        "onnx": (castplan.convert(path, rows).module, rows),
        "served": (castplan.apply(tied, castplan.convert(tied, tokens).plan), tokens),
        "served rescaled": (castplan.apply(mlp(), castplan.convert(mlp(), rows).plan), rows),
        "served packed": (castplan.apply(convnet(), packed), pictures),
        "served integers": (castplan.apply(text_model(), in_integers.plan, samples=texts()), texts()[0]),
        "pinned": (pinned(attention(), nn.Linear, "aten::softmax"), torch.randn(2, 5, 8)),
        "pinned tied": (pinned(Tied(), "head"), tokens),
    }


def saved(module):
    torch.save(module, file := io.BytesIO())
    return file.getvalue()


def names_of_castplan_in(content):
    """Both the globals, and the imports in a graph's source."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    operations = list(pickletools.genops(archive.read("archive/data.pkl")))
    names = {text for code, text, _ in operations if code.name == "GLOBAL" and text.startswith("castplan")}
    sources = [text for _, text, _ in operations if isinstance(text, str)]
    return names | {line for text in sources for line in re.findall(r"(?:from|import) castplan.*", text)}


@torch.no_grad()
def first_output(module, given):
    return tree_leaves(module(given))[0]


def test_only_the_versioned_function_is_named_and_the_module_comes_back_whole(modules):
    for name, (module, given) in modules.items():
        expected = first_output(module, given)  # A call may leave things on the module.
        content = saved(module)
        assert names_of_castplan_in(content) == {"castplan._pickles restore"}, name
        for twin in (torch.load(io.BytesIO(content), weights_only=False), copy.deepcopy(module), copy.copy(module)):
            assert torch.equal(first_output(twin, given), expected), name
            assert names_of_castplan_in(saved(twin)) == {"castplan._pickles restore"}, name


def test_whatever_serving_or_a_pin_puts_on_a_module_has_a_kind(modules):
    classes = Override.__subclasses__()
    for cls in classes:
        classes += cls.__subclasses__()
    lasting = {cls for cls in classes if "__call__" in vars(cls) and ".training." not in cls.__module__}
    assert len(lasting) > 15
    assert not lasting - _pickles.KINDS.keys()


def test_a_result_in_the_users_own_class_comes_back(modules):
    module, tokens = modules["methods"]
    result = pickle.loads(pickle.dumps(module)).both(tokens)
    assert type(result) is Pair
    assert torch.equal(result.second, module(tokens))


def test_shared_weights_stay_shared(modules):
    for name in ("methods", "served", "served integers", "pinned tied"):
        for twin in (pickle.loads(pickle.dumps(modules[name][0])), copy.deepcopy(modules[name][0])):
            assert twin.head.weight is twin.table.weight is not modules[name][0].head.weight, name


def test_each_kind_is_found_by_a_process_that_has_imported_nothing(modules):
    code = """if True:
        import sys
        from castplan import _pickles
        for kind in sys.argv[1:]:
            _pickles.restore(1, kind, "itself")
    """
    subprocess.run([sys.executable, "-c", code, *sorted(_pickles.KINDS.values())], check=True)


def test_a_newer_pickle_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_pickles, "VERSION", _pickles.VERSION + 1)
        content = pickle.dumps(pinned(mlp(), nn.Linear))
    with pytest.raises(castplan.CastplanError, match=r"newer castplan .* Upgrade"):
        pickle.loads(content)
