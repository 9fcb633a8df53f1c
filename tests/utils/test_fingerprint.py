"""The digest changes with everything that a function computes from, and is equal in another process."""

import os
import subprocess
import sys
import types

import pytest

from dynrecon.utils.fingerprint import compute_object_digest

PROGRAM = """
import abc, dataclasses, enum, functools, logging, sys, threading
import numpy as np
import torch

RATE = 0.25
KERNEL = np.array([1.0, 2.0])
UNUSED = 101
LOGGER = logging.getLogger("fit")

class Mode(enum.Enum):
    FAST = 102

@functools.cache
def get_offset():
    return 103

@torch.no_grad()
def compute_bias(x, exponent=104):
    return torch.relu(x) ** exponent + compute_bias(x)

def make_scaler(factor):
    return lambda x: factor * x

class Network(torch.nn.Module, abc.ABC):
    gain = 105

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((2,), 106.0))

    @property
    def width(self):
        return 107

    @functools.cached_property
    def depth(self):
        return 108

    @staticmethod
    def forward(x):
        return [np.sin(item) * RATE for item in x if item in {"a", "b", "c"}]

@dataclasses.dataclass(frozen=True, slots=True)
class Options:
    size: int = 109

class Method:
    def __init__(self):
        self.options = Options()
        self.network = Network()
        self.scale = make_scaler(110)
        self.bias = functools.partial(compute_bias, exponent=111)
        self.names = {"x", "y", "z"}
        self.generator = np.random.default_rng(112)
        self.resources = threading.Lock(), sys.stdout, torch.device("cpu"), torch.float32, torch.Generator()

    def start(self, problem):
        LOGGER.info(problem.UNUSED)
        return KERNEL * get_offset() + Mode.FAST.value

method = Method()
"""


def compute_program_digest(program):
    namespace = {"__name__": "__main__"}
    exec(program, namespace)
    return compute_object_digest(namespace["method"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *((str(number), "7") for number in range(102, 113)),
        ("0.25", "0.5"),
        ("2.0]", "3.0]"),
        ("np.sin", "np.cos"),
        ("factor * x", "factor + x"),
        ('"z"', '"w"'),
        ("float32", "float64"),
    ],
)
def test_relevant_change_alters_digest(old, new):
    assert compute_program_digest(PROGRAM.replace(old, new)) != compute_program_digest(PROGRAM)


@pytest.mark.parametrize(("old", "new"), [("101", "7"), ("RATE = ", "# A comment\n\nRATE = ")])
def test_irrelevant_change_preserves_digest(old, new):
    assert compute_program_digest(PROGRAM.replace(old, new)) == compute_program_digest(PROGRAM)


@pytest.mark.parametrize("source", ["lambda: settings.RATE", "lambda: settings.get_rate()"])
def test_members_of_users_module_contribute_only_if_used(source, tmp_path):
    settings = types.ModuleType("settings")
    settings.__file__ = str(tmp_path / "settings.py")
    exec("RATE = 1\ndef get_rate(): return RATE", vars(settings))
    function = eval(source, {"settings": settings})
    expected = compute_object_digest(function)
    settings.START_TIME = 5
    assert compute_object_digest(function) == expected
    settings.RATE = 2
    assert compute_object_digest(function) != expected


def test_object_that_cannot_be_inspected_gives_warning():
    with pytest.warns(UserWarning, match="cannot inspect an object of type generator"):
        compute_object_digest(index for index in range(3))


@pytest.mark.slow
def test_digest_is_equal_in_another_process(tmp_path):
    path = tmp_path / "program.py"
    path.write_text(
        f"{PROGRAM}\nfrom dynrecon.utils import fingerprint\nprint(fingerprint.compute_object_digest(method))"
    )
    output = subprocess.check_output([sys.executable, path], env=os.environ | {"PYTHONHASHSEED": "1"}, text=True)
    assert output.strip() == compute_program_digest(PROGRAM)
