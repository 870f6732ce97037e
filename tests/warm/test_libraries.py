"""Popular libraries in a cold round and in a warm one. Run with -s to see what stays cold.

The jobs run in a network namespace without a route, since trackers would call their servers.
"""

import re
import subprocess
import sys
import textwrap

import pytest

from tests.support.agents import ELAUNCH
from tests.support.network import Network
from tests.warm.rig import NOTE_FILES_RUN, Job, script

pytestmark = [pytest.mark.optin, pytest.mark.timeout(600)]

# Each has its imports, and an expression that uses them.
LIBRARIES = {
    "absl": ("import absl.app, absl.logging", "sorted(absl.flags.FLAGS)"),
    "accelerate": ("import accelerate", "accelerate.Accelerator(cpu=True).num_processes"),
    "comet_ml": (
        "import comet_ml, torch",
        "torch.Tensor.backward.__code__.co_name, torch.Tensor.backward.__code__.co_filename",
    ),
    "cv2": ("import cv2, numpy", "cv2.resize(numpy.eye(2), (3, 3)).tolist()"),
    "datasets": (
        "import datasets, pyarrow",
        "list(datasets.Dataset(pyarrow.table({'x': range(9)}), fingerprint='x').shuffle(seed=1)['x'])",
    ),
    "diffusers": ("from diffusers import DDPMScheduler", "DDPMScheduler().betas[:3].tolist()"),
    "einops": ("import einops, numpy", "einops.rearrange(numpy.eye(2), 'a b -> (a b)').tolist()"),
    "h5py": ("import h5py, io", "h5py.File(io.BytesIO(), 'w').create_dataset('x', data=[1, 2])[:].tolist()"),
    "huggingface_hub": ("import huggingface_hub.constants", "huggingface_hub.constants.HF_HUB_CACHE"),
    "hydra": ("import hydra, omegaconf", "omegaconf.OmegaConf.create({'a': 1, 'b': '${a}'}).b"),
    "jax": ("import jax", "jax.random.normal(jax.random.key(0), [2]).tolist()"),
    "lightgbm": (
        "import lightgbm, numpy",
        "lightgbm.train({'verbose': -1}, lightgbm.Dataset(numpy.eye(50), range(50) + numpy.ones(50))).num_trees()",
    ),
    "lightning": ("import lightning", "lightning.seed_everything(3)"),
    "loguru": (
        "from loguru import logger",
        "logger.add(sys.stdout, format='{message}'), logger.info('hello')",
    ),
    "matplotlib": ("import matplotlib.pyplot as plt", "plt.plot([1, 2])[0].get_color(), plt.get_backend()"),
    "numba": ("import numba", "numba.njit(lambda x: x + 1)(1)"),
    "numpy": ("import numpy.random", "numpy.random.get_state()[2], numpy.random.default_rng(1).random()"),
    "optuna": ("import optuna", "optuna.create_study(study_name='x').ask().suggest_int('n', 1, 1)"),
    "pandas": ("import pandas", "repr(pandas.DataFrame({'x': [1, 2], 'y': ['a', 'b']}).describe())"),
    "peft": ("import peft", "peft.LoraConfig().r"),
    "PIL": ("import PIL.Image", "sorted(PIL.Image.registered_extensions())"),
    "polars": ("import polars", "polars.DataFrame({'x': [1, 2]}).sum().item()"),
    "psutil": ("import psutil", "psutil.Process().pid == os.getpid()"),
    "pyarrow": ("import pyarrow.compute", "pyarrow.compute.sum(pyarrow.array([1, 2])).as_py()"),
    "rich": ("import rich.progress", "list(rich.progress.track(range(2), disable=True))"),
    "safetensors": ("import safetensors.numpy, numpy", "safetensors.numpy.save({'x': numpy.eye(2)}).hex()"),
    "scipy": ("import scipy.stats", "scipy.stats.norm.rvs(size=2, random_state=1).tolist()"),
    "sentencepiece": (
        "import sentencepiece",
        "sentencepiece.SentencePieceProcessor().serialized_model_proto()",
    ),
    "sklearn": (
        "from sklearn.linear_model import Ridge",
        "Ridge().fit([[0], [1]], [0, 1]).predict([[2]]).tolist()",
    ),
    "tensorboard": ("from torch.utils.tensorboard import SummaryWriter", "SummaryWriter('runs').close()"),
    "tokenizers": ("import tokenizers", "tokenizers.pre_tokenizers.Whitespace().pre_tokenize_str('a b')"),
    "torch": ("import torch", "torch.manual_seed(0) and torch.optim.Adam([torch.rand(2)]).param_groups"),
    "torchmetrics": ("import torchmetrics, torch", "torchmetrics.MeanMetric()(torch.ones(2)).item()"),
    "tqdm": ("from tqdm.auto import tqdm", "list(tqdm(range(2), disable=True))"),
    "transformers": (
        "from transformers import BertConfig, BertModel, Trainer",
        "BertModel(BertConfig(hidden_size=12, intermediate_size=4)).num_parameters()",
    ),
    "wandb": (
        "import numpy, wandb",
        "wandb.init(mode='disabled', config={'lr': 1}).config.lr, os.path.exists(wandb.Html('<p>')._path)",
    ),
    "wandb before numpy": ("import wandb, numpy", "numpy.eye(2).sum()"),
}
MAY_STAY_COLD = {
    "comet_ml": "hooks later imports",
    "lightning": "reads its rank",
    "numba": "imports more at its first compile, into registries that it has changed by then",
    "PIL": "has plug-ins that look at each other's entries",
    "polars": "starts a thread",
    "torchmetrics": "reads its rank",
    "wandb before numpy": "loads numpy lazily",
}

BEFORE = {
    "imports first": "import logging, random, warnings",
    "settings first": """
import logging, random, warnings, numpy
random.seed(0); numpy.random.seed(0)
logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="LOG %(name)s")
warnings.simplefilter("ignore", FutureWarning)
signal.signal(signal.SIGUSR1, print)
os.environ["TOKENIZERS_PARALLELISM"] = "false"
""",
}
OBSERVE = """
import atexit, builtins, gc, re
def name(thing): return getattr(thing, "__qualname__", type(thing).__qualname__)
def is_per_round(variable): return variable.startswith(("ELAUNCH_", "TORCHELASTIC_", "MASTER_"))
def observe():
    loggers = {"": logging.root} | logging.root.manager.loggerDict
    return dict(
        modules=sorted(module for module in sys.modules if module.split(".")[0] not in sys.stdlib_module_names),
        environment={key: re.sub(r"\\d{4,}", "N", value) for key, value in os.environ.items() if not is_per_round(key)},
        path=sys.path[:],
        finders=[name(finder) for finder in sys.meta_path],
        builtins=sorted(vars(builtins)),
        hooks=[name(hook) for hook in (sys.excepthook, sys.stdout, sys.stderr, warnings.showwarning)],
        signals=[name(signal.getsignal(number)) for number in range(1, 32)],
        filters=sorted(map(repr, warnings.filters)),
        loggers={key: settings for key, logger in loggers.items() if hasattr(logger, "level") and any(
            settings := [logger.level, not logger.propagate, logger.disabled, list(map(name, logger.handlers))])},
        settings=[sys.getrecursionlimit(), gc.isenabled(), gc.get_threshold()],
    )
"""


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """matplotlib logs a line when it has no cache yet, and comet tosses a coin to report errors."""
    with Network(["host"]) as network:
        prefix = [
            *network.on("host"),
            "env",
            "COMET_ERROR_TRACKING_ENABLE=false",
            f"MPLCONFIGDIR={tmp_path_factory.mktemp('matplotlib')}",
        ]
        subprocess.run([*prefix, sys.executable, "-c", "import matplotlib.pyplot"], check=True, timeout=300)
        yield [*prefix, ELAUNCH]


def cold_and_warm(lab, launcher, body, facts, workers=1):
    job = Job(lab, "--max-restarts=1", script(lab, body, facts), workers=workers, launcher=launcher).ready()
    cold, warm = job.up(), job.restart()
    assert job.started_warm()
    job.finish()
    assert not re.search("started again|afresh|keeps the preloaded", job.agent.stderr), job.agent.stderr
    print("\n" + re.findall("warm starts are ready.*", job.agent.stderr)[-1])
    return cold, warm, job.agent


@pytest.mark.parametrize("before", BEFORE)
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_warm_round_sees_and_computes_what_the_cold_one_did(lab, offline, library, before):
    imports, use = LIBRARIES[library]
    draws = "[random.random(), numpy.random.rand()]" if before == "settings first" else "None"
    lines = [NOTE_FILES_RUN, OBSERVE, BEFORE[before], "seen = {'before': observe()}", imports]
    lines += ["seen['imported'] = observe()", f"draws = {draws}", f"result = repr(({use}))"]
    lines += ["seen['used'] = observe()", "files = [path for path in ran if '/site-packages/' in path]"]
    facts = "seen=seen, draws=draws, result=result, files=len(files)"
    (cold,), (warm,), agent = cold_and_warm(lab, offline, "\n".join(lines), facts)

    for moment, state in cold["seen"].items():
        for part, value in state.items():
            assert warm["seen"][moment][part] == value, f"{part}, {moment}"
    assert (warm["draws"], warm["result"]) == (cold["draws"], cold["result"])
    first, second, _ = re.split("TOLD .*\n", agent.stdout)
    assert second == first and "was reloaded" not in agent.stderr
    print(f"{library}, {before}: the warm round ran {warm['files']} of {cold['files']} files")
    if before == "imports first" and library not in MAY_STAY_COLD:
        assert warm["files"] <= 0.1 * cold["files"], agent.stderr


def test_a_shuffle_without_a_seed_differs_by_rank_and_round(lab, offline):
    body = """
        import datasets, pyarrow
        order = list(datasets.Dataset(pyarrow.table({"x": range(30)}), fingerprint="x").shuffle()["x"])
    """
    cold, warm, _ = cold_and_warm(lab, offline, textwrap.dedent(body), "order=order", workers=2)
    assert len({tuple(worker["order"]) for worker in cold + warm}) == 4
