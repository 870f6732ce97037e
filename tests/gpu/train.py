"""The training script of bin/test-gpu: NCCL if it sees a GPU, and gloo if not. It runs under torchrun too."""

import time

reached = {"start": time.time()}  # when each phase of the start ended

import argparse
import glob
import hashlib
import json
import os

import torch
import torch._dynamo  # or the optimizer would import it later, in another phase
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

reached["imports"] = time.time()

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
ROUND = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
STEPS, SAVE_EVERY, STEPS_A_ROUND = 20, 5, 7
BALLAST_SHARE = 0.3  # of the GPU for each worker, so that two rounds do not fit on it together


def tell(what, **facts):
    facts |= {"what": what, "rank": RANK, "round": ROUND, "pid": os.getpid()}
    os.write(1, f"TOLD {json.dumps(facts)}\n".encode())


def meet(device):
    token = torch.ones(1, device=device)
    dist.all_reduce(token)
    assert token.item() == WORLD


def connect():
    device, gpus = torch.device("cpu"), torch.cuda.device_count()
    if gpus:
        device = torch.device("cuda", RANK % gpus)
        torch.cuda.set_device(device)
        torch.zeros(1, device=device).item()
    if 0 < gpus < WORLD:  # NCCL refuses two ranks on one GPU, unless it takes them for two hosts
        os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    reached["CUDA"] = time.time()
    dist.init_process_group("nccl" if gpus else "gloo")
    meet(device)
    reached["NCCL"] = time.time()
    return device


def fill_memory(device, name):
    """Tells what earlier rounds have left, and then takes much of the GPU."""
    earlier = [path.rpartition(".")[2] for path in glob.glob(f"{name}.pid.*")]
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)
    ballast_bytes = int(total * BALLAST_SHARE)
    survivors = [pid for pid in earlier if os.path.exists(f"/proc/{pid}")]
    tell("memory", free=free, ballast=ballast_bytes, survivors=survivors)
    meet(device)
    open(f"{name}.pid.{os.getpid()}", "w").close()
    return torch.ones(ballast_bytes, dtype=torch.uint8, device=device)


class Network(torch.nn.Sequential):
    def forward(self, inputs):  # torch.compile passes over a forward method of torch's own
        return super().forward(inputs).tanh()


def build(device, options):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 2)]
    model = Network(*layers).to(device)
    if options.compile:  # on CPU, inductor would spend a minute in the C++ compiler
        model.compile(backend="inductor" if device.type == "cuda" else "aot_eager")
    if options.fsdp:
        mesh = init_device_mesh(device.type, (WORLD,))
        for part in (layers[0], layers[2], model):
            fully_shard(part, mesh=mesh)
        return model
    return torch.nn.parallel.DistributedDataParallel(model)


def own_weights(model):
    return [p.detach().to_local() if hasattr(p, "to_local") else p.detach() for p in model.parameters()]


def resume(model, path):
    if not os.path.exists(path):
        return 0
    step, saved = torch.load(path)
    for weight, value in zip(own_weights(model), saved, strict=True):
        weight.copy_(value)
    return step


def train(options):
    device = connect()
    ballast = fill_memory(device, options.name) if options.ballast else None
    model, checkpoint = build(device, options), f"{options.name}.{RANK}.pt"
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    first_step = resume(model, checkpoint) + 1
    reached["model"] = time.time()
    for step in range(first_step, STEPS + 1):
        inputs = torch.randn(32, 64, generator=torch.Generator().manual_seed(step * WORLD + RANK)).to(device)
        optimizer.zero_grad()
        loss = (model(inputs) - inputs[:, :2].sin()).square().mean()
        loss.backward()
        optimizer.step()
        assert loss.isfinite().item()
        if step == first_step:
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            tell("stepped", step=step, graphs=graphs, reached=reached | {"compiling": time.time()})
        if step % SAVE_EVERY == 0:
            torch.save([step, [weight.cpu() for weight in own_weights(model)]], checkpoint)
        if options.faults > ROUND and step == (ROUND + 1) * STEPS_A_ROUND:
            tell("held")
            time.sleep(3600)
    data = b"".join(weight.cpu().numpy().tobytes() for weight in own_weights(model))
    tell("done", weights=hashlib.sha256(data).hexdigest())
    del ballast
    dist.barrier()  # lets gloo's threads finish, or they can crash or hang the exit
    del model  # or torch may end gloo's threads while it holds the GIL, which they need
    dist.destroy_process_group()


parser = argparse.ArgumentParser()
parser.add_argument("--name", required=True, help="starts the names of its files")
parser.add_argument("--faults", type=int, default=0, help="how many rounds meet the fault")
for switch in ("--fsdp", "--compile", "--ballast"):
    parser.add_argument(switch, action="store_true")
train(parser.parse_args())
