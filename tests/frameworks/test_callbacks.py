"""With the callback, training outlives a kill and a SIGTERM, and ends as an undisturbed run does."""

import os
import signal
import textwrap

import pytest

from tests.checkpoints.rig import start_node, wait_safe

pytestmark = [pytest.mark.optin, pytest.mark.timeout(400)]

BEFORE = """
    import torch
    STEPS = 150
    def before_step(done):
        tell("step", done=done)
        time.sleep(0 if os.path.exists("hurry") else 0.2)
    def finish(parameters):
        whole = (getattr(each, "full_tensor", lambda: each)() for each in parameters)
        tell("finished", weights=[each.double().abs().sum().item() for each in whole])
        torch.distributed.barrier()
    torch.manual_seed(0)
"""
TRAINER = """
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
    from elaunch.integrations.transformers import CheckpointCallback
    class Progress(TrainerCallback):
        def on_step_begin(self, args, state, control, **_): before_step(state.global_step)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (200, 8))]
    arguments = TrainingArguments("out", max_steps=STEPS, save_steps=40, eval_strategy="steps", eval_steps=3,
        gradient_accumulation_steps=2, use_cpu=True, ddp_backend="gloo", report_to=[], disable_tqdm=True)
    trainer = Trainer(model, arguments, train_dataset=texts, eval_dataset=texts[:8], callbacks=[Progress()])
    if "--callback" in sys.argv:
        trainer.add_callback(CheckpointCallback(trainer))
    trainer.train()
    finish(model.parameters())
"""
# The Trainer shards only on accelerators.
AS_IF_SHARDED = """
    import elaunch.integrations.transformers
    elaunch.integrations.transformers._is_sharded = lambda _: True
"""
LIGHTNING = """
    import {package} as pl
    from elaunch.integrations.{module} import CheckpointCallback
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 2)
        def configure_model(self):
            if self.device_mesh:
                torch.distributed.fsdp.fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])
        def training_step(self, batch):
            before_step(self.global_step)
            generator = torch.Generator().manual_seed(2 * self.global_step + RANK)
            return self.layer(torch.randn(4, 8, generator=generator)).square().mean()
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
            return [optimizer], [dict(scheduler=scheduler, interval="step")]
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy={strategy}, max_steps=STEPS, logger=False,
        enable_checkpointing=False, enable_progress_bar=False,
        callbacks=[CheckpointCallback()] if "--callback" in sys.argv else [])
    trainer.fit(model := Model(), torch.utils.data.DataLoader(range(1000)))
    finish(model.parameters())
"""
SHARDING = "pl.strategies.ModelParallelStrategy(2, 1)"
SCRIPTS = {
    "transformers": TRAINER,
    "transformers by files": AS_IF_SHARDED + TRAINER,
    "lightning": LIGHTNING.format(package="lightning.pytorch", module="lightning", strategy="'ddp'"),
    "pytorch_lightning with FSDP2": LIGHTNING.format(
        package="pytorch_lightning", module="pytorch_lightning", strategy=SHARDING
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_training_resumes_by_itself_and_ends_with_the_same_weights(lab, name):
    lab.env["HF_HUB_OFFLINE"] = "1"
    job = ["--nproc-per-node=2", lab.script(textwrap.dedent(BEFORE + SCRIPTS[name]))]
    flags = ["--max-restarts=1", "--checkpoint-dir=stored"]
    first = start_node(lab, *flags, *job, "--callback")
    wait_safe(first, 1)
    os.kill(first.wait_told("step", done=4, rank=1)[0]["pid"], signal.SIGKILL)
    assert first.wait_told("step", 3, round=1, rank=0)[0]["done"] >= 1
    first.signal(signal.SIGTERM)
    assert first.wait() == 143 and not first.told("finished") and "SIGKILL:" not in first.stderr

    lab.touch("hurry")
    second = lab.run(*flags, *job, "--callback")
    assert second.told("step")[0]["done"] == first.told("step")[-1]["done"] + 1
    assert second.told("finished")[0]["weights"] == lab.run(*job).told("finished")[0]["weights"]


def test_a_second_training_in_one_script_is_refused(lab):
    lab.touch("hurry")
    script = lab.script(textwrap.dedent(BEFORE + TRAINER.replace("STEPS", "2") + "    trainer.train()"))
    assert "has trained once already" in lab.run(script, "--callback", status=1).stderr
