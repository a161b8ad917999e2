"""RL Zoo: ``register()`` adds ``reinforce``, ``reinforce_baseline`` and ``a2c_td`` to it."""

from sb3_pg.extras import import_extra
from sb3_pg.zoo.startup import import_zoo_without_plots

import_extra("rl_zoo3", "zoo")
import_zoo_without_plots()

from rl_zoo3.hyperparams_opt import HYPERPARAMS_CONVERTER, HYPERPARAMS_SAMPLER  # noqa: E402
from rl_zoo3.utils import ALGOS  # noqa: E402

from sb3_pg.zoo.config import ALGORITHMS  # noqa: E402
from sb3_pg.zoo.manager import Manager  # noqa: E402
from sb3_pg.zoo.patches import patch_zoo  # noqa: E402
from sb3_pg.zoo.search_spaces import SAMPLERS, convert_params  # noqa: E402

__all__ = ["ALGORITHMS", "register"]


def register() -> None:
    """Add the three algorithms to the installed RL Zoo. Call this before the Zoo's ``train()`` or ``enjoy()``."""
    ALGOS.update(ALGORITHMS)
    HYPERPARAMS_SAMPLER.update(SAMPLERS)
    HYPERPARAMS_CONVERTER.update(dict.fromkeys(ALGORITHMS, convert_params))  # type: ignore[arg-type]
    patch_zoo(Manager)
