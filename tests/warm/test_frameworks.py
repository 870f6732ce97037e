"""Lightning, Accelerate and the transformers Trainer through a warm restart. Run with -s to see what stays warm.

FRAMEWORKS_PYTHON names an interpreter that has them; the default is .venv-frameworks/bin/python.
"""

import os
import re
import textwrap

import pytest

from tests.support.agents import ROOT
from tests.warm.rig import NOTE_FILES_RUN, Job

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]

PYTHON = os.environ.get("FRAMEWORKS_PYTHON") or str(ROOT / ".venv-frameworks/bin/python")
BEFORE = """
    began_at = time.time()
    import torch
    torch.manual_seed(0)
    data = [{"x": torch.randn(4), "labels": torch.randn(1)} for _ in range(16)]
    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}
    model = Model(4, 1)
"""
AFTER = """
    import collections
    preloaded = [name for name, module in list(sys.modules.items()) if vars(module).get("__file__") not in ran]
    def by_package(names): return collections.Counter(name.partition(".")[0] for name in names)
    tell("up", weights=model.weight.tolist(), seen_rank=seen_rank, took_s=time.time() - began_at,
         warm=by_package(preloaded), used=by_package(sys.modules))
    wait_for("done")
"""
TRAINING = {
    "lightning": """
        import lightning
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = model
            def training_step(self, batch): return self.model(**batch)["loss"]
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, logger=False,
                                    enable_checkpointing=False, enable_progress_bar=False)
        seen_rank = lightning.pytorch.utilities.rank_zero_only.rank
        trainer.fit(Module(), torch.utils.data.DataLoader(data, 2))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    """,
    "accelerate": """
        import accelerate
        accelerator = accelerate.Accelerator(cpu=True)
        parallel, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), lr=0.1), torch.utils.data.DataLoader(data, 2))
        for batch in loader:
            accelerator.backward(parallel(**batch)["loss"])
            optimizer.step()
        seen_rank = accelerator.process_index
    """,
    "transformers": """
        from transformers import Trainer, TrainingArguments
        arguments = TrainingArguments("out", use_cpu=True, max_steps=4, save_strategy="no", report_to=[],
                                      per_device_train_batch_size=2, disable_tqdm=True, ddp_backend="gloo")
        Trainer(model, arguments, train_dataset=data).train()
        seen_rank = arguments.process_index
    """,
}


@pytest.mark.parametrize("framework", TRAINING)
def test_training_gives_the_same_weights_after_a_warm_restart(lab, framework):
    script = lab.script("".join(map(textwrap.dedent, (NOTE_FILES_RUN, BEFORE, TRAINING[framework], AFTER))))
    lab.env |= {"PYTHON_EXEC": PYTHON, "HF_HUB_OFFLINE": "1"}
    job = Job(lab, script)
    cold = job.up()
    job.finish()
    (lab.folder / "done").unlink()
    job = Job(lab, "--warm=always", script)  # from the whole list, which the first job left
    job.up()
    warm = job.restart()
    job.finish()

    assert job.started_warm()
    assert "started again" not in job.agent.stderr
    assert [(worker["seen_rank"], worker["weights"]) for worker in warm] == [
        (rank, cold[0]["weights"]) for rank in range(2)
    ]
    preloaded, used = warm[0]["warm"], warm[0]["used"]
    assert preloaded["torch"] > 0.9 * used["torch"]
    print(f"\n{framework}: {sum(preloaded.values())} of {sum(used.values())} modules warm,", end=" ")
    print(f"{preloaded.get(framework, 0)} of its own {used[framework]}")
    print(f"trained after {cold[0]['took_s']:.2f} s cold and {warm[0]['took_s']:.2f} s warm")
    print(*re.findall("warm starts are ready.*", job.agent.stderr), sep="\n")


@pytest.mark.parametrize("warm", ["off", "always"])
def test_the_next_round_can_read_a_parquet_file_that_was_left_open(lab, warm):
    body = """
        import pyarrow, pyarrow.parquet
        if ROUND:
            tell("read", rows=pyarrow.parquet.read_table("rows.parquet").to_pydict())
        else:
            table = pyarrow.table({"x": [1, 2]})
            writer = pyarrow.parquet.ParquetWriter("rows.parquet", table.schema)
            writer.write_table(table)
            raise ValueError("bad batch")
    """
    flags = ["--max-restarts=1", f"--warm={warm}", "--preload=pyarrow.parquet"]
    agent = lab.run(*flags, lab.script(body), env={"PYTHON_EXEC": PYTHON})
    assert agent.told("read")[0]["rows"] == {"x": [1, 2]}
