"""A Trainer fine-tune of all-MiniLM-L6-v2, with `datasets`, a loader worker and checkpoints. It trains for ever.

It reports through files in its folder, as warm_worker.py does. With --restart-from-here, it calls that function
after its set-up; otherwise it knows nothing of either launcher.
"""

import os
import random
import sys
import time

import pyarrow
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
CHECKPOINT_STEPS = 10
WORDS = ("the film plot music was felt rather very quite long new old", "dull poor weak", "great fine clever")


def reviews(count):
    draw = random.Random(0)
    for _ in range(count):
        label = draw.randrange(2)
        words = draw.choices(WORDS[0].split(), k=12) + draw.choices(WORDS[1 + label].split(), k=2)
        yield {"text": " ".join(words), "label": label}


def latest_checkpoint():
    """The Trainer does not write one atomically, so a link names the last that is whole."""
    return os.path.realpath("latest") if os.path.exists("latest") else None


class Progress(TrainerCallback):
    reported = False

    def on_step_end(self, args, state, control, **_):
        if not self.reported:
            self.reported = True
            with open("first-steps", "a") as file:
                file.write(f"{args.process_index} {os.getpid()} {time.monotonic()} {IMPORTED_AT}\n")
        if os.path.exists(f"raise-in-{os.getpid()}"):
            with open("raised-at", "w") as file:
                file.write(str(time.monotonic()))
            raise RuntimeError("a bad batch")

    def on_step_begin(self, args, state, control, **_):
        saved = f"{args.output_dir}/checkpoint-{state.global_step - 1}"
        if args.process_index == 0 and os.path.exists(saved) and state.global_step % CHECKPOINT_STEPS == 1:
            if os.path.lexists("partial"):
                os.unlink("partial")
            os.symlink(saved, "partial")
            os.replace("partial", "latest")


set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=2)
data = Dataset(pyarrow.Table.from_pylist(list(reviews(4000))), fingerprint="reviews")
data = data.map(lambda batch: tokenizer(batch["text"], truncation=True), batched=True, remove_columns="text")

if "--restart-from-here" in sys.argv:
    from elaunch.worker import restart_from_here

    restart_from_here()

arguments = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=8,
    max_steps=10**6,
    save_steps=CHECKPOINT_STEPS,
    save_total_limit=3,
    dataloader_num_workers=1,
    report_to=[],
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, DataCollatorWithPadding(tokenizer), data, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=latest_checkpoint())
