import json

import numpy
import torch
from commands import run_command
from models import Mlp
from oracle import weight_bytes


def test_a_size_and_a_metric_on_the_command_line(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    model, x = Mlp(64), torch.randn(32, 64)
    torch.export.save(torch.export.export(model, (x,)), "in.pt2")
    numpy.savez("a.npz", x=x.numpy())
    convert, most = "convert in.pt2 --samples a.npz --metric cosine --tolerance none", 0.8 * weight_bytes(model)

    status, out, _ = run_command(capfd, f"{convert} --max-size {most / 1000}kB -o out.pt --json")
    report = json.loads(out)
    assert (status, report["metric"]) == (0, "cosine")
    assert 0.6 * weight_bytes(model) < weight_bytes(torch.jit.load("out.pt")) <= most

    check = "check out.pt --against in.pt2 --samples a.npz --metric cosine --tolerance"
    assert [run_command(capfd, f"{check} {share * report['error']}")[0] for share in (2, 0.5)] == [0, 1]
    for size, words in (("1kB", "the smallest take"), ("1,5GB", 'such as "90MB"')):
        status, _, err = run_command(capfd, f"{convert} --max-size {size}")
        assert status == 2
        assert words in err
