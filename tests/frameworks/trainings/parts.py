"""What the test trainings share. They write what they see to the current folder, for comparing runs."""

import json
import os
import random
from pathlib import Path

import numpy as np
import torch

from elaunch import checkpoint

SAMPLES = 34


def place():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def note(kind, **facts):
    with open(f"{kind}-{place()[0]}.jsonl", "a") as file:
        print(json.dumps(facts), file=file)


def noted(folder, kind):
    """Return each rank's notes of a kind."""
    paths = sorted(Path(folder).glob(f"{kind}-*.jsonl"))
    return [[json.loads(line) for line in path.read_text().splitlines()] for path in paths]


def finish(**results):
    torch.save(results, f"result-{place()[0]}.pt")
    if torch.distributed.is_initialized():
        torch.distributed.barrier()


def save_every_step():
    """Real saves are at least a second apart. The plain call still runs, since a planned stop needs it."""
    plain = checkpoint.due
    checkpoint.due = lambda: plain() or True


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def sample(number, noise):
    """`noise` is false, or a generator to draw from besides the global ones."""
    x = torch.randn(6, generator=torch.Generator().manual_seed(number), dtype=torch.float64)
    if noise:
        x += 0.1 * (torch.rand(6) + random.random() + np.random.rand() + noise.random())
    return {"x": x, "labels": x[:3].sum().sin(), "number": number}


class Samples(torch.utils.data.Dataset):
    def __init__(self, count=SAMPLES, noise=False):
        self.count, self.noise, self.own = count, noise, np.random.default_rng(1)

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return sample(int(number), self.noise and self.own)


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and another order in each pass. With `by_rank`, each rank reads its own samples."""

    def __init__(self, count=SAMPLES, noise=False, by_rank=False):
        self.count, self.noise, self.by_rank, self.epoch = count, noise, by_rank, 0
        self.own = random.Random(1)

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        numbers = random.Random(self.epoch).sample(range(self.count), self.count)
        rank, world_size = place() if self.by_rank else (0, 1)
        for number in numbers[: self.count // world_size * world_size][rank::world_size]:
            yield sample(number, self.noise and self.own)


class Drift(torch.nn.Module):
    """None of its state is in its state_dict, and each rank has its own."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6), persistent=False)
        self.calls, self.sums, self.own = 0, [], torch.Generator().manual_seed(place()[0])

    def forward(self, x):
        if self.training:
            self.mean.lerp_(x.mean(0), 0.3)
            self.calls += 1
            self.sums.append(x.sum())
        noise = torch.rand(6, generator=self.own) / (1 + self.calls)
        return x - self.mean + noise + sum(self.sums) / 100


class Net(torch.nn.Module):
    """Its layers are used in another order than they are defined, so DDP lays its buckets out anew."""

    def __init__(self, is_random):
        super().__init__()
        self.last, self.first, self.middle = (
            torch.nn.Linear(16, 1),
            torch.nn.Linear(6, 16),
            torch.nn.Linear(16, 16),
        )
        self.between = torch.nn.Sequential(*[torch.nn.Dropout(0.2), torch.nn.BatchNorm1d(1)] * is_random)
        self.drift = Drift() if is_random else torch.nn.Identity()
        self.double()

    def forward(self, x, labels, number=None):
        hidden = self.between(self.first(self.drift(x)).tanh()[:, None])[:, 0]
        return {"loss": (self.last(self.middle(hidden).tanh())[:, 0] - labels).square().mean()}


def whole(value):
    """Gather the sharded tensors in a state."""
    if isinstance(value, dict):
        return {key: whole(each) for key, each in value.items()}
    return value.full_tensor() if hasattr(value, "full_tensor") else value
