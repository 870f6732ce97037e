"""A Trainer fine-tune of all-MiniLM-L6-v2, with `datasets`, a loader worker and checkpoints. It trains for ever.

Without --restart-from-here and --callback, it knows nothing of either launcher.
"""

import argparse
import os
import random
import time
from pathlib import Path

import pyarrow
import reports
from datasets import Dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

IMPORTED_AT = time.monotonic()
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ("the film plot music was felt rather very quite long new old", "dull poor weak", "great fine clever")


def reviews(count):
    draw = random.Random(0)
    for _ in range(count):
        label = draw.randrange(2)
        words = draw.choices(WORDS[0].split(), k=12) + draw.choices(WORDS[1 + label].split(), k=2)
        yield {"text": " ".join(words), "label": label}


def wait_for_storage(folder, began_at):
    if options.storage_rate:
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        time.sleep(max(0, began_at + size / options.storage_rate - time.monotonic()))


class Progress(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        self.step_ended_at = time.monotonic()
        if args.process_index == 0:
            with open("steps", "a") as file:
                file.write(f"{state.global_step} {self.step_ended_at}\n")
        reports.step_done(state.global_step, IMPORTED_AT)

    def on_save(self, args, state, control, **_):
        """The Trainer does not save atomically, so a link names the last checkpoint that is whole."""
        if args.process_index == 0:
            wait_for_storage(saved := f"out/checkpoint-{state.global_step}", self.step_ended_at)
            os.symlink(saved, link := f"link-{os.getpid()}")
            os.replace(link, "latest")


parser = argparse.ArgumentParser()
parser.add_argument("--restart-from-here", action="store_true")
parser.add_argument(
    "--callback", action="store_true", help="save with elaunch's, in place of the Trainer's saves"
)
parser.add_argument("--save-steps", type=int, default=10)
parser.add_argument("--storage-rate", type=float, help="in bytes a second")
options = parser.parse_args()

set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
data = Dataset(pyarrow.Table.from_pylist(list(reviews(4000))), fingerprint="reviews")
data = data.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True, remove_columns="text")

if options.restart_from_here:
    from elaunch.worker import restart_from_here

    restart_from_here()

arguments = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=8,
    max_steps=10**6,
    save_strategy="no" if options.callback else "steps",
    save_steps=options.save_steps,
    save_total_limit=3,
    dataloader_num_workers=1,
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, DataCollatorWithPadding(tokenizer), data, callbacks=[Progress()])
if options.callback:
    from elaunch.integrations.transformers import CheckpointCallback

    trainer.add_callback(CheckpointCallback(trainer))
if latest := os.path.exists("latest") and os.path.realpath("latest"):
    wait_for_storage(latest, time.monotonic())
trainer.train(resume_from_checkpoint=latest)
