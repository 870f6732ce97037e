import os

import progress
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint


class Progress(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        progress.before_step(state.global_step)


model = GPT2LMHeadModel(GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1))
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (400, 8))]
arguments = TrainingArguments(
    "saved",
    max_steps=progress.STEPS,
    save_steps=progress.SAVE_AT,
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
)
trainer = Trainer(model, arguments, train_dataset=texts, callbacks=[Progress()])
trainer.train(resume_from_checkpoint=os.path.isdir("saved") and get_last_checkpoint("saved"))
progress.finish(model.parameters())
