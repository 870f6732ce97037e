"""A short training with the `Trainer`. It runs as it is under the released callback too."""

import multiprocessing
import sys

import torch
import transformers

from elaunch.integrations.transformers import CheckpointCallback
from tests.frameworks.trainings import parts


def train(
    before_step=lambda done: None,
    is_random=True,
    data="indexed",
    samples=parts.SAMPLES,
    model="net",
    by_files=False,
    patience=100,
    callback=True,
    stop_at=None,
    resume_from=None,
    **arguments,
):
    """`before_step` is called as each step begins. `is_random` brings in dropout, batch norm and noise."""

    class Watch(transformers.TrainerCallback):
        steps = 0

        def on_step_begin(self, args, state, control, **_):
            before_step(state.global_step)

        def on_step_end(self, args, state, control, **_):
            self.steps += 1
            control.should_training_stop |= state.global_step == stop_at

    class Trainer(transformers.Trainer):
        def _get_eval_sampler(self, dataset):
            return (
                torch.utils.data.RandomSampler(dataset, generator=order)
                if is_random
                else super()._get_eval_sampler(dataset)
            )

        def training_step(self, model, inputs, *rest):
            if self.args.auto_find_batch_size and len(inputs["number"]) > 2:
                raise RuntimeError("CUDA out of memory.")
            numbers, values = inputs.pop("number").tolist(), inputs.get("x", inputs["labels"]).sum().item()
            parts.note("samples", step=self.state.global_step + 1, numbers=numbers, values=values)
            return super().training_step(model, inputs, *rest)

    defaults = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 3,
        "learning_rate": 0.03,
        "warmup_steps": 2,
        "logging_steps": 3,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "metric_for_best_model": "loss",
        "load_best_model_at_end": True,
        "ddp_find_unused_parameters": False,
        "label_names": ["labels"],
        "remove_unused_columns": False,
        "use_cpu": True,
        "ddp_backend": "gloo" if parts.place()[1] > 1 else None,
        "report_to": [],
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments("out", **defaults | arguments)
    parts.seed(0)
    order = torch.Generator().manual_seed(2)
    if model == "net":
        net, evaluated = parts.Net(is_random), parts.Samples(6, is_random)
        trained = {"indexed": parts.Samples, "stream": parts.Stream, "datasets": shuffled_stream}[data](
            samples, is_random
        )
    else:
        net, trained = language_model(model, is_random), texts(samples)
        evaluated = [{name: each[name] for name in ("input_ids", "labels")} for each in trained[:6]]
    stopping = transformers.EarlyStoppingCallback(patience, 0.0 if patience > 10 else 100.0)
    callbacks = [Watch(), *[stopping] * arguments.load_best_model_at_end]
    trainer = Trainer(net, arguments, train_dataset=trained, eval_dataset=evaluated, callbacks=callbacks)
    if model == "masked":
        trainer.data_collator = masking_collator()
    if by_files:  # The Trainer shards only on accelerators, so this takes that route with a whole model.
        sys.modules["elaunch.integrations.transformers_saves"]._is_sharded_by_trainer = lambda _: True
    if callback:
        trainer.add_callback(CheckpointCallback(trainer))
    output = trainer.train(resume_from)
    timeless = lambda line: {k: v for k, v in line.items() if not k.endswith(("runtime", "per_second"))}  # noqa: E731
    parts.finish(
        steps=output.global_step,
        weights=parts.whole(trainer.model.state_dict()),
        optimizer=parts.whole(trainer.optimizer.state_dict()),
        logs=[timeless(line) for line in trainer.state.log_history],
        counted=callbacks[0].steps,
        best=trainer.state.best_model_checkpoint,
    )


def shuffled_stream(count, _):
    import datasets

    rows = [
        {name: torch.as_tensor(value).tolist() for name, value in parts.sample(number, False).items()}
        for number in range(count)
    ]
    stream = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=2).shuffle(seed=0, buffer_size=4)
    return stream.map(lambda row: row | {"x": torch.tensor(row["x"], dtype=torch.float64)})


def texts(count):
    """Their numbers of labels differ, so a mean over samples is not the mean over tokens."""
    tokens = torch.randint(32, (count, 8), generator=torch.Generator().manual_seed(0))
    return [
        {"input_ids": each, "labels": each.masked_fill(torch.arange(8) < number % 6, -100), "number": number}
        for number, each in enumerate(tokens)
    ]


def masking_collator():
    """It makes a generator of its own at its first batch in each process."""
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(each): each for each in range(32)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, mask_token="1", pad_token="0")
    multiprocessing.current_process().name = "MainProcess"  # It takes any other for a loader's worker.
    return transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.9, seed=3)


def language_model(kind, is_random):
    sizes = {"vocab_size": 32, "hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, attention_dropout=0.2 * is_random, use_cache=False
    )
    if kind == "masked":  # Its first pass adds hooks, and replaces the rotary frequencies.
        config.output_hidden_states, config.max_position_embeddings = True, 4
        config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    model = transformers.LlamaForCausalLM(config)
    if kind == "masked":
        model.register_forward_hook(
            lambda _, __, output: parts.note("logs", layers=len(output.hidden_states))
        )
    if kind == "peft":
        import peft
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
        layers = model.base_model.model.model.layers
        layers[0] = checkpoint_wrapper(layers[0])
    if kind == "sharded":
        from transformers.distributed import DistributedConfig

        rank, world_size = parts.place()
        model.save_pretrained(f"base-{rank}", is_main_process=True)
        torch.distributed.barrier()
        sharding = DistributedConfig(fsdp_size=world_size)
        model = transformers.LlamaForCausalLM.from_pretrained("base-0", distributed_config=sharding)
    return model
