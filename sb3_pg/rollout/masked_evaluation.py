"""Action masks for evaluation code that knows nothing of them."""

from typing import Any

from sb3_contrib.common.maskable.callbacks import MaskableEvalCallback
from sb3_contrib.common.maskable.utils import get_action_masks, is_masking_supported
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_pg.rollout import user_code


class MaskedModel:
    """A proxy for a model, with a ``predict`` that fetches ``env``'s masks."""

    def __init__(self, model: BaseAlgorithm, env: VecEnv) -> None:
        vars(self).update(_model=model, _env=env)

    def predict(self, *args: object, **kwargs: object) -> tuple:
        return self._model.predict(*args, **{"action_masks": get_action_masks(self._env), **kwargs})

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._model, name, value)


def mask_evaluations(callback: BaseCallback) -> None:
    """Make every SB3 ``EvalCallback``, such as the Zoo's, respect masks."""
    for child in user_code.iterate_callbacks(callback):
        ignores_masks = isinstance(child, EvalCallback) and not isinstance(child, MaskableEvalCallback)
        if ignores_masks and is_masking_supported(env := vars(child)["eval_env"]):
            child.model = MaskedModel(child.model, env)  # type: ignore[assignment]
