"""A hyper-parameter that the user has changed takes effect, or the user is told."""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as lr

from elaunch.training import ElasticSampler, steps

SCHEDULES = {
    "none": lambda optimizer, length: None,
    "cosine": lambda optimizer, length: lr.CosineAnnealingLR(optimizer, length, eta_min=0.001),
    "milestones": lambda optimizer, length: lr.MultiStepLR(optimizer, [length // 4]),
    "lambda": lambda optimizer, length: lr.LambdaLR(optimizer, lambda step: step / length),
    "one cycle": lambda optimizer, length: lr.OneCycleLR(optimizer, optimizer.defaults["lr"], length),
    "sequence": lambda optimizer, length: lr.SequentialLR(
        optimizer, [lr.LinearLR(optimizer, total_iters=2), lr.CosineAnnealingLR(optimizer, length)], [2]
    ),
    "chain": lambda optimizer, length: lr.ChainedScheduler(
        [lr.ExponentialLR(optimizer, 0.9), lr.LinearLR(optimizer, total_iters=length)]
    ),
}


def groups_used(total, schedule="none", length=10, **options):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.AdamW([weight], **{"lr": 0.1} | options)
    scheduler, used = SCHEDULES[schedule](optimizer, length), []
    for step in steps(total, optimizer=optimizer, scheduler=scheduler):
        used.append({key: optimizer.param_groups[0][key] for key in ("lr", "betas", "weight_decay")})
        weight.grad = torch.ones(2)
        optimizer.step()
        assert optimizer.state[weight]["step"] == step
        if scheduler:
            scheduler.step()
    return used


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{}, {"lr": 0.03}, {"length": 20}, {"weight_decay": 0.5, "betas": (0.9, 0.5)}]
)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_resumed_run_follows_the_new_script_from_its_first_step(folder, capsys, schedule, change):
    wanted = groups_used(7, schedule, **change)
    folder("changed")
    groups_used(3, schedule)
    capsys.readouterr()
    resumed = groups_used(5, schedule, **change)
    late = schedule == "lambda" and "length" in change  # The old function has set the next rate already.
    assert resumed[late:] == wanted[3:5][late:]
    is_changed = bool(change) and (schedule, *change) != ("none", "length")
    assert ("the script has changed" in capsys.readouterr().err) == is_changed
    assert groups_used(7, schedule, **change) == wanted[5:]
    assert "the script has changed" not in capsys.readouterr().err


def test_a_rate_that_training_has_lowered_keeps_that_factor(folder, capsys):
    def rates(total, rate, patience):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=rate)
        scheduler, used = lr.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience), []
        for _ in steps(total, optimizer=optimizer, scheduler=scheduler):
            used.append(optimizer.param_groups[0]["lr"])
            scheduler.step(1.0)
        return used

    assert rates(3, 8.0, patience=0) == [8, 8, 4]
    assert rates(6, 4.0, patience=9) == [1, 1, 1]
    said = capsys.readouterr().err
    assert "lr from 8.0 to 4.0. Training had made it 2, so it is now 1" in said
    assert "scheduler.patience from 0 to 9. The new value is used" in said


@pytest.mark.parametrize("own_step", [2, 4, 6])
def test_a_script_that_first_loads_its_own_checkpoint_keeps_the_schedule(folder, own_step):
    def rates(total, own_step):
        optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=64.0)
        scheduler, used = lr.ExponentialLR(optimizer, 0.5), []
        optimizer.step()
        for _ in range(own_step):
            scheduler.step()
        for _ in steps(total, optimizer=optimizer, scheduler=scheduler):
            used.append(optimizer.param_groups[0]["lr"])
            scheduler.step()
        return used

    assert rates(4, 0) + rates(7, own_step) == [64, 32, 16, 8, 4, 2, 1]


def test_a_scaler_takes_new_settings_and_keeps_its_scale(folder):
    for total, interval in ((2, 1), (3, 100)):
        weight = torch.zeros(1, requires_grad=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=1, growth_interval=interval)
        for _ in steps(total, scaler=scaler):
            scaler.scale(weight.sum()).backward()
            scaler.step(torch.optim.SGD([weight]))
            scaler.update()
    assert (scaler.get_scale(), scaler.get_growth_interval()) == (4, 100)


def test_a_sampler_takes_a_new_batch_size(folder, capsys):
    list(steps(1, sampler=ElasticSampler(100, 8)))
    steps(2, sampler=(sampler := ElasticSampler(100, 4)))
    assert len(sampler.indices(2)) == 4
    assert "sampler.batch_size from 8 to 4. The new value is used" in capsys.readouterr().err


def test_a_dict_is_restored_and_each_run_says_which_changes_that_undoes(folder, capsys):
    config = {"rate": 0.1, "best": float("nan"), "noise": np.random.rand(3)}
    for _ in steps(1, config=config):
        config["noise"] += 1
    for total in (2, 3):
        config = {"rate": 0.2, "best": float("nan"), "noise": np.random.rand(3)}
        list(steps(total, config=config))
        assert config["rate"] == 0.1
        [line] = [line for line in capsys.readouterr().err.splitlines() if "changed" in line]
        assert "config.rate from 0.1 to 0.2. The checkpoint's value replaces it" in line


@dataclasses.dataclass
class Options:
    inner: object


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda n: {"args": argparse.Namespace(lr=n)}, "config.args.lr"),
        (lambda n: {"args": Options(Options({"lr": n}))}, "config.args.inner.inner.lr"),
        (lambda n: {"data": Path(str(n))}, "config.data"),
        (lambda n: {"layers": {n}}, "config.layers"),
        (lambda n: {"type": (torch.half, torch.float)[n]}, "config.type"),
        (lambda n: {"classes": np.full(3, n)}, "config.classes"),
        (lambda n: {"loss": torch.nn.NLLLoss(torch.full((3,), n + 1.0))}, "config.loss.weight"),
        (lambda n: {"kept": 1} | ({} if n else {"clip": 1}), "config.clip"),
        (lambda n: {"clip": {"norm": 1} if n else None}, "config.clip"),
        (lambda n: {"_lr": n, "other": n}, "config._lr"),
        (lambda n: dict.fromkeys("abcdefghijkl", n), "config.l"),
    ],
)
def test_no_kind_of_setting_is_replaced_in_silence(folder, capsys, make, name):
    for total in (1, 2):
        list(steps(total, config=make(0)))
    assert "changed" not in capsys.readouterr().err
    steps(3, config=make(1))
    [line] = [line for line in capsys.readouterr().err.splitlines() if name in line]
    assert "The checkpoint's value replaces it" in line
