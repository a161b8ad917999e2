"""A finished run is reused only while its settings and the user's code are unchanged."""

import cloudpickle
import pytest

from sb3_pg.benchmark.fingerprint import compute_fingerprint

SCRIPT = """
import functools, gymnasium, numpy, torch, sb3_pg
SCALE = 2
def scale_rewards(batch, power=3):
    return [SCALE * reward**power for reward in batch.rewards]
class Custom(sb3_pg.Baseline):
    space = gymnasium.spaces.Discrete(2)
    def __init__(self, decay):
        super().__init__()
        self.state = numpy.full(2, decay), torch.full((2,), 7.0), {"x", "y"}
    def predict(self, batch, returns):
        return scale_rewards(batch) + 4
def create_schedule(start):
    return lambda progress: start * progress
settings = {
    "baseline": Custom(0.5),
    "learning_rate": create_schedule(0.25),
    "estimator": functools.partial(scale_rewards, power=5),
    "activation_fn": torch.nn.Tanh,
}
"""


def load_settings(script):
    scope = {"__name__": "__main__"}
    exec(script, scope)
    return scope["settings"]


def test_fingerprint_is_stable_across_script_runs():
    settings = load_settings("# This comment moves every line.\n" + SCRIPT)
    settings["baseline"].space.sample()
    cloudpickle.dumps(settings)
    assert compute_fingerprint(dict(reversed(settings.items()))) == compute_fingerprint(load_settings(SCRIPT))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "SCALE = 1"),
        ("SCALE * reward", "SCALE + reward"),
        ("power=3", "power=1"),
        ("power=5", "power=1"),
        ("+ 4", "+ 1"),
        ("0.5", "0.1"),
        ("0.25", "0.1"),
        ("7.0", "1.0"),
        ("Tanh", "ReLU"),
    ],
)
def test_edit_changes_the_fingerprint(old, new):
    assert compute_fingerprint(load_settings(SCRIPT.replace(old, new))) != compute_fingerprint(load_settings(SCRIPT))
