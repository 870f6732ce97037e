"""A training that is killed after every step ends bit for bit as an undisturbed one, whatever its set-up."""

import importlib.metadata

import pytest

from tests.frameworks.rounds import Training, assert_same

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]

BY_EPOCH = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
NO_SAVES = {"save_strategy": "no", "load_best_model_at_end": False}
WORKERS = {"dataloader_num_workers": 2}
SHORT = {"samples": 16, "max_epochs": 2}

# Each has the number of ranks, and the training's options.
TRANSFORMERS = {
    "three ranks": (3, {"num_train_epochs": 2}),
    "a short last step": (1, {"samples": 9, "eval_on_start": True}),
    "all by epoch": (2, {"samples": 16, "lr_scheduler_type": "reduce_lr_on_plateau", **BY_EPOCH}),
    "workers": (1, {"samples": 20, "num_train_epochs": 2, **WORKERS}),
    "persistent workers": (1, {"samples": 8, "dataloader_persistent_workers": True, **WORKERS}),
    "a stream": (2, {"data": "stream", "samples": 20, "max_steps": 8}),
    "a stream with a worker": (
        1,
        {"data": "stream", "samples": 12, "max_steps": 7, "dataloader_num_workers": 1},
    ),
    "an early stop": (1, {"samples": 32, "patience": 2}),
    "a shuffled stream of datasets": (1, {"data": "datasets", "samples": 12, "max_steps": 7}),
    "saved as files": (2, {"by_files": True, "samples": 16, "num_train_epochs": 2}),
    "a seeded collator": (1, {"model": "masked", "samples": 12, "num_train_epochs": 2, **NO_SAVES}),
    "a seeded collator in workers": (
        1,
        {"model": "masked", "samples": 24, "num_train_epochs": 1, **NO_SAVES, **WORKERS},
    ),
    "PEFT under a wrapper": (1, {"model": "peft", "samples": 8, **NO_SAVES}),
    "DistributedConfig": (2, {"model": "sharded", "samples": 16, "num_train_epochs": 2, **NO_SAVES}),
}
LIGHTNING = {
    "three ranks": (3, {"max_epochs": 2}),
    "a short last step": (1, {"samples": 9, "val_check_interval": 1.0, "package": "pytorch_lightning"}),
    "max_steps": (2, {"samples": 16, "max_steps": 5}),
    "workers": (1, {**SHORT, "loader": {"num_workers": 2, "generator": 1}}),
    "persistent workers": (1, {**SHORT, "loader": {"num_workers": 2, "persistent_workers": True}}),
    "new loaders in each epoch": (1, {**SHORT, "reload_dataloaders_every_n_epochs": 1}),
    "a stream": (2, {"data": "stream", "samples": 20, "max_steps": 8}),
    "two loaders": (1, {**SHORT, "data": "two", "samples": 24}),
    "a stateful loader": (1, {**SHORT, "data": "stateful"}),
    "an early stop": (1, {"patience": 2}),
    "averaged weights": (1, {**SHORT, "averages": True}),
    "FSDP2": (2, {**SHORT, "is_sharded": True}),
}
NEWEST = (
    "transformers, a seeded collator",
    "transformers, a seeded collator in workers",
    "transformers, saved as files",
    "lightning, averaged weights",
    "lightning, FSDP2",
    "transformers, DistributedConfig",
    "transformers, a short last step",
)
CASES = {f"transformers, {name}": ("transformers", *case) for name, case in TRANSFORMERS.items()}
CASES |= {f"lightning, {name}": ("lightning", *case) for name, case in LIGHTNING.items()}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.newest] * (name in NEWEST)) for name in CASES]
)
def test_a_kill_after_every_step_changes_nothing(tmp_path, name):
    framework, ranks, options = CASES[name]
    undisturbed = Training(tmp_path / "undisturbed", framework, **options).run(ranks)
    killed = Training(tmp_path / "killed", framework, **options).kill_after_every_step(ranks)
    # A loader's own state is saved before the epoch's end, whose line a kill may thus repeat.
    assert_same(killed.folder, undisturbed.folder, may_log_again="stateful" in name)
    lines = "".join(killed.said).splitlines()
    assert [line for line in lines if "after a resize" not in line] == [lines[-1]]
    assert "the training had finished at step" in lines[-1]


def test_a_short_last_step_is_called_inexact_only_under_older_transformers(tmp_path):
    training = Training(tmp_path, "transformers", samples=9)
    assert not training.round(1, steps=0)
    is_old = importlib.metadata.version("transformers") == "4.48.0"
    assert ("loses the last of them at a resume" in training.said[0]) == is_old


def test_a_resume_keeps_the_batch_size_that_the_trainer_has_found(tmp_path):
    options = {
        "samples": 16,
        "num_train_epochs": 1,
        "auto_find_batch_size": True,
        "per_device_train_batch_size": 3,
    }
    undisturbed = Training(tmp_path / "undisturbed", "transformers", **options).run(1)
    killed = Training(tmp_path / "killed", "transformers", **options)
    assert not killed.round(1, steps=3)
    assert not killed.run(1).said[1]
    assert_same(killed.folder, undisturbed.folder)
