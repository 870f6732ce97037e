"""The ways in which a script and a later import meet. A warm round must see what the cold one saw.

Each case has installed modules, the script's lines that set `seen`, what `seen` must be, and which of those modules
must stay cold. The others must be warm. All cases share one job, so each tidies up after itself.
"""

import contextlib
import re
import textwrap

import pytest

from tests.support.agents import Lab
from tests.warm.rig import Job, install, script

CASES = {
    "a module is not there before its import": (
        {"late": "", "late__part": ""},
        """
        seen = ["late" in sys.modules]
        import late
        seen += [hasattr(late, "part"), "late.part" in sys.modules]
        from late import part
        seen += ["late.part" in sys.modules]
        """,
        [False, False, False, True],
        [],
    ),
    "a module refuses to load after another": (
        {"first": "import sys, os; assert 'second' not in sys.modules; os.getenv('RANK')", "second": ""},
        "import first, second; seen = True",
        True,
        ["first"],
    ),
    "a module looks for one that stays cold": (
        {"absent": "import os; os.getenv('RANK')", "looks": "import sys; SAW = 'absent' in sys.modules"},
        "import absent, looks; seen = looks.SAW",
        True,
        ["absent", "looks"],
    ),
    "a module is blocked": (
        {
            "optional": "",
            "tries": "try:\n    import optional; HAS = True\nexcept ImportError:\n    HAS = False",
        },
        "sys.modules['optional'] = None; import tries; seen = tries.HAS",
        False,
        ["tries", "optional"],
    ),
    "one rank alone imports an importer": (
        {"shared": "", "tracker": "import os, shared; os.environ['TRACKED'] = '1'"},
        """
        if RANK == 0:
            import tracker
        import shared
        seen = ("tracker" in sys.modules) == ("TRACKED" in os.environ) == (RANK == 0)
        import tracker
        """,
        True,
        [],
    ),
    "a variable is set at import": (
        {"sets": "import os; os.environ['SET'] = 'library'; os.environ.setdefault('KEPT', 'library')"},
        """
        seen = [os.getenv("SET")]
        os.environ.update(SET="script", KEPT="script")
        import sets
        seen += [os.environ.pop("SET"), os.environ.pop("KEPT")]
        """,
        [None, "library", "script"],
        [],
    ),
    "an attribute is patched before an import": (
        {"base": "def f(): return 1", "copies": "from base import f", "ignores": "import base"},
        "import base; base.f = lambda: 2; import copies, ignores; seen = copies.f()",
        2,
        ["copies"],
    ),
    "a method is patched before an import": (
        {"classes": "class A:\n    def f(self): return 1", "calls": "import classes; X = classes.A().f()"},
        "import classes; classes.A.f = lambda self: 2; import calls; seen = calls.X",
        2,
        ["calls"],
    ),
    "an attribute is added before an import": (
        {"plain": "", "asks": "import plain; X = getattr(plain, 'extra', 1)"},
        "import plain; plain.extra = 2; import asks; seen = asks.X",
        2,
        ["asks"],
    ),
    "a library is configured before an import": (
        {
            "backend": "_name = None\ndef use(name):\n    global _name; _name = name\ndef get(): return _name",
            "options": "class Options: pass\nchosen = Options(); chosen.size = 1; TABLE = {}",
            "uses_name": "import backend; X = backend.get()",
            "uses_size": "from options import chosen; X = chosen.size",
            "uses_table": "import options; X = list(options.TABLE)",
        },
        """
        import backend, options
        backend.use("mine"); options.chosen.size = 2; options.TABLE["key"] = 3
        import uses_name, uses_size, uses_table
        seen = [uses_name.X, uses_size.X, uses_table.X]
        """,
        ["mine", 2, ["key"]],
        ["uses_name", "uses_size", "uses_table"],
    ),
    "an import patches another library": (
        {
            "host": "PLUGINS = []\ndef f(): return 1\nclass A:\n    def __len__(self): return 1",
            "plugin": "import host; host.PLUGINS.append('p'); host.f = lambda: 2; host.A.__len__ = lambda _: 2",
        },
        """
        import host
        seen = [list(host.PLUGINS), host.f(), len(host.A())]
        import plugin
        seen += [host.PLUGINS, host.f(), len(host.A())]
        """,
        [[], 1, 1, ["p"], 2, 2],
        [],
    ),
    "a cold module patches another library": (
        {
            "target": "X = 1",
            "patcher": "import os, target; os.getenv('RANK'); target.X = 2",
            "after_patcher": "from target import X",
        },
        "import target\nimport patcher\nimport after_patcher\nseen = after_patcher.X",
        2,
        ["patcher", "after_patcher"],
    ),
    "a cold module hooks an import": (
        {
            "hooks": """
                import importlib.machinery as machinery, os, sys
                os.getenv("RANK")
                class Loader(machinery.SourceFileLoader):
                    def exec_module(self, module):
                        super().exec_module(module)
                        module.PATCHED = True
                class Finder:
                    def find_spec(self, name, path, target=None):
                        if name == "hooked":
                            spec = machinery.PathFinder.find_spec(name)
                            spec.loader = Loader(name, spec.origin)
                            return spec
                sys.meta_path.insert(0, Finder())
            """,
            "hooked": "PATCHED = False",
            "unhooked": "",
        },
        "import hooks, hooked, unhooked; seen = hooked.PATCHED",
        True,
        ["hooks", "hooked"],
    ),
    "logging is configured by an import": (
        {"configures": "import logging; logging.basicConfig(level=10)"},
        """
        import logging
        seen = [len(logging.root.handlers), logging.root.isEnabledFor(10)]
        import configures
        seen += [len(logging.root.handlers), logging.root.isEnabledFor(10)]
        logging.root.handlers.clear(); logging.root.setLevel(30)
        """,
        [0, False, 1, True],
        [],
    ),
    "logging is configured before an import": (
        {
            "reconfigures": "import logging; logging.basicConfig(level=10)",
            "greets": "import logging; logging.getLogger('greets').info('hello')",
            "only_names": "import logging; log = logging.getLogger('only_names')",
        },
        """
        logging.basicConfig(filename=f"log{RANK}", filemode="w", level=20, format="%(message)s")
        import reconfigures, greets, only_names
        logging.info("after")
        seen = open(f"log{RANK}").read().split()
        logging.root.handlers.clear(); logging.root.setLevel(30)
        """,
        ["hello", "after"],
        ["reconfigures", "greets"],
    ),
    "the existing loggers are disabled before an import": (
        {"logs_later": "import logging; log = logging.getLogger('logs_later')"},
        """
        import logging.config
        logging.config.dictConfig({"version": 1})
        import logs_later
        seen = logs_later.log.disabled
        """,
        False,
        [],
    ),
    "an import warns": (
        {
            "warns": "import warnings as w; w.warn('old', FutureWarning); w.simplefilter('ignore', UnicodeWarning)"
        },
        """
        import warnings
        shown, show = [], warnings.showwarning
        warnings.showwarning = lambda message, *_: shown.append(str(message))
        warnings.warn("before", UnicodeWarning)
        import warns
        warnings.warn("after", UnicodeWarning)
        seen, warnings.showwarning = shown, show
        """,
        ["before", "old"],
        [],
    ),
    "an import prints": (
        {"prints": "print('BANNER')", "silenced": "import warnings; warnings.warn('NOISE')"},
        "import prints; warnings.filterwarnings('ignore', 'NOISE'); import silenced; seen = True",
        True,
        [],
    ),
    "the output is redirected before an import": (
        {"prints_too": "print('caught')"},
        """
        import contextlib, io
        with contextlib.redirect_stdout(io.StringIO()) as caught:
            import prints_too
        seen = caught.getvalue()
        """,
        "caught\n",
        ["prints_too"],
    ),
    "signal handlers": (
        {
            "handles": "import signal; signal.signal(signal.SIGUSR1, print)",
            "chains": "import signal; PREVIOUS = signal.signal(signal.SIGUSR2, print)",
        },
        """
        seen = [signal.getsignal(signal.SIGUSR1) is print]
        import handles
        signal.signal(signal.SIGUSR2, repr)
        import chains
        seen += [signal.getsignal(signal.SIGUSR1) is print, chains.PREVIOUS is repr]
        """,
        [False, True, True],
        ["chains"],
    ),
    "exit handlers": (
        {
            "registers": "import atexit, builtins; atexit.register(builtins.EXITS.append, 'library')",
            "exits": "import builtins; builtins.EXITS = []",
        },
        """
        import atexit, exits
        count = atexit._ncallbacks()
        import registers
        seen = atexit._ncallbacks() - count
        """,
        1,
        [],
    ),
    "the interpreter's settings": (
        {
            "deepens": "import sys; SAW = sys.getrecursionlimit(); sys.setrecursionlimit(5000); sys.excepthook = print"
        },
        """
        seen = [sys.getrecursionlimit(), sys.excepthook is print]
        sys.setrecursionlimit(2000)
        import deepens
        seen += [deepens.SAW, sys.getrecursionlimit(), sys.excepthook is print]
        sys.excepthook = sys.__excepthook__
        """,
        [1000, False, 2000, 5000, True],
        [],
    ),
    "the start method": (
        {"asks_method": "import multiprocessing; X = multiprocessing.get_start_method(allow_none=True)"},
        "import multiprocessing; multiprocessing.set_start_method('spawn'); import asks_method; seen = asks_method.X",
        "spawn",
        ["asks_method"],
    ),
    "numpy's generator is as a new one": (
        {},
        "import numpy.random; seen = numpy.random.get_state()[2]",
        623,
        [],
    ),
    "numpy's settings": (
        {"asks_numpy": "import numpy; X = numpy.geterr()['divide']"},
        "numpy.seterr(divide='raise'); import asks_numpy; seen = asks_numpy.X",
        "raise",
        [],
    ),
    "a seeded generator is drawn from at import": (
        {
            "draws": "import random; X = random.random()",
            "draws_numpy": "import numpy; X = numpy.random.rand()",
            "does_not_draw": "import random",
        },
        """
        import random
        random.seed(0); numpy.random.seed(0)
        import draws, draws_numpy, does_not_draw
        seen = [round(x, 3) for x in (draws.X, random.random(), draws_numpy.X, numpy.random.rand())]
        """,
        [0.844, 0.758, 0.549, 0.715],
        ["draws", "draws_numpy"],
    ),
    "a module leaves another to be loaded at its first use": (
        {
            "postpones": """
                import importlib.util as util, sys
                spec = util.find_spec("postponed")
                spec.loader = util.LazyLoader(spec.loader)
                spec.loader.exec_module(sys.modules.setdefault("postponed", util.module_from_spec(spec)))
            """,
            "postponed": "from postponed import part; part.LOADS += 1",
            "postponed__part": "LOADS = 0",
        },
        "import postpones, postponed; seen = postponed.part.LOADS",
        1,
        ["postpones", "postponed", "postponed.part"],
    ),
    "the script hooks every import": (
        {"observed": ""},
        """
        class Observer:
            def find_spec(self, name, *_):
                seen.append(name)
        seen = []
        sys.meta_path.insert(0, Observer())
        import observed
        del sys.meta_path[0]
        """,
        ["observed"],
        ["observed"],
    ),
}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with contextlib.closing(Lab(tmp_path_factory.mktemp("same"))) as lab:
        body = "results = {}\n"
        for name, (modules, lines, _, _) in CASES.items():
            install(lab, **modules)
            body += f"{textwrap.dedent(lines)}\nresults[{name!r}] = seen\n"
        job = Job(lab, script(lab, body, "results=results")).ready()
        job.cold, job.warm = job.up(), job.restart()
        job.finish()
        return job


@pytest.mark.parametrize("name", CASES)
def test_a_warm_round_sees_what_the_cold_one_saw(job, name):
    modules, _, expected, stay_cold = CASES[name]
    assert [worker["results"][name] for worker in job.cold + job.warm] == [expected] * 4
    names = {module.replace("__", ".") for module in modules}
    assert names - set(job.warm[0]["preloaded"]) == set(stay_cold), job.agent.stderr


def test_what_an_import_prints_appears_in_every_round(job):
    assert job.agent.stdout.count("BANNER") == 4
    assert "NOISE" not in job.agent.stderr
    assert not re.search("started again|afresh", job.agent.stderr)
