"""`elaunchctl checkpoints` and `export`, beside what torch itself loads."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from click.testing import CliRunner
from torch import nn

from elaunch import ConfigError, checkpoint
from elaunch.ctl.checkpoint_commands import checkpoints, export
from elaunch.training import steps
from tests.checkpoints.rig import flip_byte

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


class Net(nn.Module):
    """It has tied weights, views, several types and an order in memory of its own."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(3, 2, 2).to(torch.bfloat16, memory_format=torch.channels_last)
        self.module = nn.BatchNorm1d(4)
        self.register_buffer("part", self.conv.weight.detach()[1:, :, 1])
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("none", torch.zeros(0, 2))
        self.register_buffer("cache", torch.rand(2), persistent=False)


def run(command, *arguments):
    result = CliRunner().invoke(
        command, list(map(str, arguments)), catch_exceptions=False, standalone_mode=False
    )
    return result.return_value, result.stdout


def in_files(write):
    def save(net):
        with checkpoint.writing(1) as files:
            write(net, files)

    return save


def wrapped(net):
    return {f"module._orig_mod.{name}": each for name, each in net.state_dict().items()}


def optimizer_of(net):
    return {"state": {0: {"exp_avg": torch.ones(7, 4)}}, "param_groups": [{"lr": np.float64(0.1)}]}


def shard(net, files):
    tensors = [(name, each.contiguous().clone()) for name, each in net.state_dict().items()]
    for number in (0, 1):
        safetensors.torch.save_file(
            dict(tensors[number::2]), files.path / f"model-0000{number + 1}-of-00002.safetensors"
        )
    safetensors.torch.save_file({"embed.weight": torch.zeros(7, 4)}, files.path / "ema.safetensors")
    torch.save(optimizer_of(net), files.path / "optimizer.pt")


WAYS = {
    "a state dict": lambda net: checkpoint.save(1, net.state_dict()),
    "wrapped, beside an optimizer": lambda net: checkpoint.save(
        1, {"opt": optimizer_of(net), "model": wrapped(net)}
    ),
    "under a name of its own": lambda net: checkpoint.save(
        1, {"policy": wrapped(net), "optimizer": optimizer_of(net)}
    ),
    "in a tuple": lambda net: checkpoint.save(1, (net.state_dict(), 3)),
    "beside a generator's state": lambda net: checkpoint.save(
        1, {"w": wrapped(net), "rng": torch.get_rng_state()}
    ),
    "under any suffix": in_files(
        lambda net, files: (
            torch.save(net.state_dict(), files.path / "checkpoint.pth.tar"),
            torch.save({"cpu": torch.get_rng_state()}, files.path / "rng_state.pth"),
        )
    ),
    "the module itself": lambda net: checkpoint.save(1, {"model": net, "step": torch.tensor(1)}),
    "steps()": lambda net: list(steps(1, policy=net, optimizer=torch.optim.Adam(net.parameters()))),
    "torch.save": in_files(
        lambda net, files: torch.save({"state_dict": wrapped(net)}, files.path / "last.ckpt")
    ),
    "dcp": in_files(
        lambda net, files: dcp.save({"model": wrapped(net), "n": 1}, checkpoint_id=files.url, no_dist=True)
    ),
    "dcp of a state dict": in_files(
        lambda net, files: dcp.save(net.state_dict(), checkpoint_id=files.path / "a/b", no_dist=True)
    ),
    "safetensors in shards": in_files(shard),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_plain_model_loads_the_export(stored, no_fsync, way):
    WAYS[way](net := Net())
    result = CliRunner().invoke(export, [str(stored), "model.safetensors"], catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    exported = safetensors.torch.load_file("model.safetensors")
    torch.testing.assert_close(exported, dict(net.state_dict()), rtol=0, atol=0)
    Net().load_state_dict(exported)


def test_lists_tied_names_and_a_link_to_the_step_are_followed(stored):
    checkpoint.save(1, {"model": {"embed": np.ones(2, "u1"), "layers": [{"w": np.ones(3)}, np.zeros(1)]}})
    Path("best").symlink_to(next(stored.glob("step-*")))
    run(export, "best", "lists")
    assert safetensors.torch.load_file("lists").keys() == {"embed", "layers.0.w", "layers.1"}
    tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    with checkpoint.writing(2) as files:
        safetensors.torch.save_model(tied, files.path / "model.safetensors")
    run(export, stored, "tied")
    torch.testing.assert_close(safetensors.torch.load_file("tied"), dict(tied.state_dict()))


@pytest.mark.parametrize("way", ["a state dict", "steps()", "torch.save", "dcp"])
def test_values_that_safetensors_cannot_hold_are_named(stored, no_fsync, way):
    class Scaled(nn.Linear):
        def get_extra_state(self):
            return {"recipe": "delayed", "scale": torch.ones(2)}

    WAYS[way](nn.Sequential(Scaled(2, 2)))
    said = CliRunner().invoke(export, [str(stored), "out"], catch_exceptions=False).stderr
    assert re.search(r"the file lacks \S*0\._extra_state\. Load it", said), said
    assert safetensors.torch.load_file("out").keys() == {"0.weight", "0.bias"}


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_no_pickle_is_run(stored):
    checkpoint.save(1, {"model": {"w": np.ones(2)}, "trap": Trap()})
    with checkpoint.writing(2) as files:
        torch.save({"model": {"w": torch.ones(2)}, "trap": Trap()}, files.path / "last.pt")
    assert run(checkpoints, stored, "--verify")[1].count("verified") == 2
    for step in (1, 2):
        run(export, stored, f"{step}.safetensors", f"--step={step}")
    assert not os.path.exists("sprung")


def test_an_export_that_cannot_be_right_writes_nothing(stored, tmp_path):
    checkpoint.save(1, {"actor": {"w": np.ones(2)}, "critic": {"w": np.zeros(2)}})
    checkpoint.save(2, {"model": {"w": np.ones(2), "z": np.ones(2, complex)}})
    checkpoint.save(3, {"model": {"w": np.ones(200)}})
    flip_byte(next(stored.glob("step-*3-*/rank-0.safetensors")), 500)
    (tmp_path / "taken").write_text("mine")
    for arguments, words in [
        (["out", "--step=1"], "--key with one of actor, critic"),
        (["out", "--step=1", "--key=actors"], "no tensors under 'actors'"),
        (["out", "--step=2"], "model.z is no plain tensor"),
        (["out"], "step 3 is damaged"),
        (["out", "--step=last"], "'last' is no step"),
        (["taken", "--step=1", "--key=actor"], "taken exists"),
        (["no/folder", "--step=1", "--key=actor"], "cannot write"),
    ]:
        with pytest.raises(ConfigError, match=words):
            run(export, stored, *arguments)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["stored", "taken"]
    run(export, stored, "out", "--step=1", "--key=critic")
    assert safetensors.torch.load_file("out")["w"].tolist() == [0, 0]


def test_the_listing_tells_each_state_apart(stored):
    shutil.copytree(Path(__file__).with_name("version_1") / "job", stored)
    checkpoint.latest()
    for step in (21, 22, 23):
        checkpoint.save(step, np.ones(200))
    flip_byte(next(stored.glob("step-*21-*/rank-0.safetensors")), 500)
    next(stored.glob("step-*22-*/rank-0.json")).unlink()
    (record := next(stored.glob("step-*23-*/rank-0.json"))).rename(record.with_suffix(".pending"))
    status, text = run(checkpoints, stored, "--verify", "--json")
    listed = json.loads(text)["checkpoints"]
    assert [(each["step"], each["world_size"], each["state"]) for each in listed] == [
        *((10, 2, "verified"), (20, 2, "verified")),
        *((21, 1, "damaged"), (22, 1, "unreadable"), (23, 1, "unfinished")),
    ]
    assert status == 1 and all(each["time"] for each in listed) and listed[0]["bytes"]
    assert run(checkpoints, listed[0]["folder"])[0] == 0
    for folder, words in [
        (stored / "typo", "has no checkpoint"),
        (record.with_suffix(".pending"), "Not a directory"),
        ("ftp://x", "no bucket"),
    ]:
        with pytest.raises(ConfigError, match=words):
            run(checkpoints, folder)


@pytest.mark.slow
def test_the_shards_of_fsdp2_become_one_model(lab, ctl):
    script = """
        import torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard
        from elaunch.training import steps
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(8, 17), torch.nn.BatchNorm1d(17), torch.nn.Linear(17, 1))
        optimizer = torch.optim.Adam(fully_shard(model).parameters())
        for step in steps(2, model=model, optimizer=optimizer):
            model(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
        whole = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in model.state_dict().items()}
        if RANK == 0:
            torch.save(whole, "whole.pt")
        dist.barrier()
    """
    lab.run("--nproc-per-node=2", "--checkpoint-dir=stored", lab.script(script))
    ctl("export", "stored", "model.safetensors")
    exported = safetensors.torch.load_file(lab.folder / "model.safetensors")
    torch.testing.assert_close(exported, torch.load(lab.folder / "whole.pt"), rtol=0, atol=0)
