"""Each constructor argument's line of help and its validation, which all three algorithms share."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

from sb3_pg import validation

Documented = TypeVar("Documented", bound=Callable)
Validator = Callable[[str, object], None]


class Argument(NamedTuple):
    help: str
    validate: Validator | None = None


def _allow_none(validate: Validator) -> Validator:
    return lambda name, value: None if value is None else validate(name, value)


def _one_of(*options: object) -> Validator:
    return partial(validation.validate_choice, options=options)


def _count_from(low: int) -> Validator:
    return partial(validation.validate_count, low=low)


_FLAG = _one_of(True, False)
_COUNT = _count_from(1)
_FRACTION = partial(validation.validate_number, high=1)
_LIMIT = partial(validation.validate_number, positive=True)
_SCHEDULE = validation.validate_schedule

ARGUMENTS = {
    "policy": Argument(
        'A policy\'s name, such as "MlpPolicy" or "MaskableMlpPolicy", its class, or a policy object to train further.'
    ),
    "env": Argument("An id, an env, a function that makes one, a VecEnv, a Gymnasium vector env or an EnvPool."),
    "learning_rate": Argument(
        "The actor's rate β: a number, a function of the progress remaining, or an UpdateDecay. "
        "None starts at a rate that suits the algorithm, and decays with the number of updates.",
        _allow_none(_SCHEDULE),
    ),
    "returns": Argument('The target at step t: "to_go" is uₜ, and "total" is u₀.', _one_of("to_go", "total")),
    "vf_learning_rate": Argument("The critic's rate α, in the same forms. A2C's None grows with the batch.", _SCHEDULE),
    "baseline": Argument('"value" (the critic), "leave_one_out", "greedy", "linear", "mean", or one of your own.'),
    "gae_lambda": Argument(
        "1 is the Monte Carlo return and 0 the one-step target. Below 1 the gradient is biased.", _FRACTION
    ),
    "bootstrap_truncated": Argument(
        "Whether to add the critic's value of the last observation after a time limit. None does so if gamma is given, "
        "and otherwise adds a value that no action can change.",
        _one_of(True, False, None),
    ),
    "vf_steps": Argument("The most extra steps that the critic takes after each batch.", _count_from(0)),
    "vf_batch_size": Argument(
        "The size of their minibatches. None is 1/32 of the batch, from 64 to 1,024.", _allow_none(_COUNT)
    ),
    "vf_memory": Argument(
        "Those minibatches also draw on earlier batches, up to this many steps in all.", _count_from(0)
    ),
    "normalize_value": Argument(
        "Whether to fit the critic in units of its error, so that one rate suits any reward scale.", _FLAG
    ),
    "n_episodes": Argument(
        "Whole episodes for each update, over all envs. None leaves the number to the model.", _allow_none(_COUNT)
    ),
    "n_steps": Argument("Keep starting episodes until the batch has n_steps × n_envs steps.", _allow_none(_COUNT)),
    "batch_size": Argument(
        "Take one step for each so many rows of the batch, in order. None is one step for the batch.",
        _allow_none(_COUNT),
    ),
    "group_size": Argument("Episodes come in groups of this size that start from the same reset(seed=...).", _COUNT),
    "max_episode_steps": Argument("A longer episode raises an error.", _COUNT),
    "n_workers": Argument(
        "Run episodes in this many local processes. 0 runs the same episodes in this one.", _allow_none(_count_from(0))
    ),
    "executor": Argument("Run episodes on this concurrent.futures.Executor, such as a Dask cluster's."),
    "gamma": Argument(
        "The discount factor. None maximizes the undiscounted return, and discounts only while that is harmless.",
        _allow_none(_FRACTION),
    ),
    "discount_gradient": Argument("Whether to multiply the actor's term at step t by γᵗ.", _FLAG),
    "ent_coef": Argument(
        "The weight of the entropy bonus, or a schedule. None explores widely until episodes succeed.",
        _allow_none(_SCHEDULE),
    ),
    "normalize_advantage": Argument(
        "\"scale\" divides by the size of earlier batches' advantages, True is SB3's, and False is off.",
        _one_of(True, False, "scale"),
    ),
    "max_grad_norm": Argument(
        "Clips the actor's, the critic's and any shared layers' gradients, each alone. None is off.",
        _allow_none(_LIMIT),
    ),
    "target_kl": Argument(
        "Shortens a step that moved the policy further than this. A number, a schedule or None.",
        _allow_none(partial(validation.validate_schedule, positive=True)),
    ),
    "scale_observations": Argument(
        "Whether the policy standardizes Box observations with running statistics. None does so unless the "
        "policy class or the features extractor is your own.",
        _one_of(True, False, None),
    ),
    "scale_actions": Argument("Whether bounded Box actions are learned as if they ran from −1 to 1.", _FLAG),
    "estimator": Argument("Your own function from a Batch to its targets and baselines, instead of the algorithm's."),
    "extra_loss": Argument(
        "Your own function from the policy and some TensorSteps to a loss, which the actor also lowers."
    ),
    "use_sde": Argument("Whether to explore with gSDE instead of independent noise.", _FLAG),
    "sde_sample_freq": Argument(
        "Steps between two draws of gSDE's noise. Any value but 1 biases the gradient.", _count_from(-1)
    ),
    "backend": Argument(
        '"auto" takes the fastest path that gives the same result, and "torch" the reference path.',
        _one_of("auto", "torch"),
    ),
    "max_batch_bytes": Argument("A batch that would store more than this raises an error.", _LIMIT),
    "rollout_buffer_class": Argument("A subclass of SB3's RolloutBuffer."),
    "rollout_buffer_kwargs": Argument("Further arguments for it."),
    "policy_kwargs": Argument("Further arguments for the policy, as in SB3."),
    "stats_window_size": Argument("How many episodes the logged means cover.", _COUNT),
    "tensorboard_log": Argument("A directory for TensorBoard's logs."),
    "verbose": Argument("0 prints nothing, and 1 prints SB3's tables."),
    "seed": Argument("Seeds the weights, the actions and the env.", _allow_none(_count_from(0))),
    "device": Argument(
        '"auto" keeps small networks without convolutions on the CPU, and puts others on a GPU if there is one.'
    ),
    "_init_setup_model": Argument("SB3's load passes False, and builds the networks later."),
}


def validate_arguments(attributes: Mapping[str, object]) -> None:
    """Validate each of a model's attributes that is an argument."""
    for name, argument in ARGUMENTS.items():
        if argument.validate is not None and name in attributes:
            argument.validate(name, attributes[name])


def document_arguments(target: Documented) -> Documented:
    """End the docstring with the help of each argument that it does not explain itself."""
    text = inspect.getdoc(target) or ""
    names = [name for name in inspect.signature(target).parameters if name != "cls" and f":param {name}:" not in text]
    separator = "\n" if ":param" in text else "\n\n"
    target.__doc__ = text + separator + "\n".join(f":param {name}: {ARGUMENTS[name].help}" for name in names)
    return target
