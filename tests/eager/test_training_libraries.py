"""Trainer, Accelerate and Lightning with an attached plan. Run as a script, it is the worker for two processes."""

import copy
import os
import subprocess
import sys
import warnings

import accelerate
import lightning
import pytest
import torch
import transformers
from oracle import Kernels, relative_error

import castplan

pytestmark = pytest.mark.lengthy

FP32, BRAIN = torch.float32, torch.bfloat16
ROWS, STEPS, RATE = 8, 3, 0.05


def setting():
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 64, "initializer_range": 0.1}
    config = transformers.DistilBertConfig(**sizes, dropout=0, attention_dropout=0, seq_classif_dropout=0)
    model = transformers.DistilBertForSequenceClassification(config).train()
    rows = [{"input_ids": torch.randint(50, (7,)), "labels": torch.tensor(number % 2)} for number in range(ROWS)]
    batch = torch.utils.data.default_collate(rows)
    options = {"dtype": BRAIN, "keep_fp32": "classifier", "tolerance": None, "gradient_tolerance": None}
    return model, rows, castplan.convert(model, batch, loss=lambda outputs: outputs.loss, **options).plan


def loader(rows, processes):
    return torch.utils.data.DataLoader(rows, ROWS // processes)


def plain_loop(model, batches, optimizer, backward):
    for _ in range(STEPS):
        for batch in batches:
            optimizer.zero_grad()
            backward(model(**batch).loss)
            optimizer.step()


def with_trainer(model, rows, processes, folder):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        bf16=True,
        per_device_train_batch_size=ROWS // processes // 2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        report_to=[],
        disable_tqdm=True,
    )
    model.accepts_loss_kwargs = False  # It takes any keyword, but leaves the mean over accumulated batches to Trainer.
    transformers.Trainer(model, arguments, train_dataset=rows).train()


def with_accelerate(model, rows, processes, folder):
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    parts = accelerator.prepare(model, loader(rows, processes), torch.optim.SGD(model.parameters(), RATE))
    assert accelerator.num_processes == processes
    plain_loop(*parts, accelerator.backward)
    accelerator.unwrap_model(parts[0], keep_fp32_wrapper=False)


class Task(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch, _):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def with_lightning(model, rows, processes, folder):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_checkpointing", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator="cpu", devices=processes, precision="bf16-mixed", max_steps=STEPS, **quiet)
    trainer.fit(Task(model), loader(rows, processes))
    assert trainer.world_size == processes


LIBRARIES = (with_trainer, with_accelerate, with_lightning)


def check(library, original, rows, plan, processes, folder):
    model, expected = copy.deepcopy(original), copy.deepcopy(original)
    plain_loop(expected, loader(rows, 1), torch.optim.SGD(expected.parameters(), RATE), torch.Tensor.backward)
    castplan.attach(model, plan)
    with Kernels() as kernels:
        library(model, rows, processes, folder)
    products = [(result.shape[-1], result.dtype) for name, _, result in kernels.calls if name == "addmm"]
    assert set(products) == {(32, BRAIN), (64, BRAIN), (2, FP32)}

    def moved(trained):
        pairs = zip(trained.parameters(), original.parameters(), strict=True)
        return torch.cat([(after - before).flatten() for after, before in pairs])

    assert relative_error(moved(expected), moved(model)) < 0.15


@pytest.fixture(scope="module")
def shared():
    return setting()


@pytest.mark.parametrize("library", LIBRARIES)
def test_in_one_process(library, shared, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))  # The libraries keep their settings there.
    try:
        check(library, *shared, 1, tmp_path)
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.slow
def test_in_two_processes(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", __file__, tmp_path]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run(command, capture_output=True, text=True, timeout=600, env=environment)
    assert run.returncode == 0, run.stderr[-3000:]
    assert run.stdout.count("agrees") == 2 * len(LIBRARIES)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = setting()
    for each in LIBRARIES:
        check(each, *parts, 2, sys.argv[1])
        print(each.__name__, "agrees", flush=True)
