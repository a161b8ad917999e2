"""Keeps all of a batch's effects on the model, or none."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sb3_pg.policies.introspection import Policy


class UpdateTransaction:
    """An undo log. Before code changes some state, it adds a function that restores that state."""

    def __init__(self) -> None:
        self._undo_log: list[Callable[[], object]] = []
        # The list's own methods, since A2C calls them at every step.
        self.add_undo = self._undo_log.append
        self.commit = self._undo_log.clear

    def rollback(self) -> None:
        """Undo everything since the last commit, latest first."""
        while self._undo_log:
            self._undo_log.pop()()


class PolicySnapshot:
    """A copy of a policy's weights and buffers, and of its optimizer's state."""

    def __init__(self, policy: Policy, parameters: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
        self._optimizer = policy.optimizer
        self._parameters = parameters
        self._tensors = [*parameters, *buffers]
        self._optimizer_state = _copy_containers(policy.optimizer.state, self._tensors)
        with torch.no_grad():
            self._copies = [tensor.clone() for tensor in self._tensors]

    def check_finite(self) -> None:
        are_finite = _are_finite(self._parameters)
        # The copies are checked too, since an unused value head may hold anything.
        if not all(are_finite) and are_finite != _are_finite(self._copies[: len(self._parameters)]):
            raise ValueError("Training has diverged, so the last update was rolled back. Try a lower learning_rate.")

    def restore(self) -> None:
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            tensor.data.copy_(copy)
        self._optimizer.state.clear()
        self._optimizer.state.update(self._optimizer_state)


def _are_finite(tensors: Sequence[Tensor]) -> list[bool]:
    return [math.isfinite(norm) for norm in torch.stack(torch._foreach_norm(list(tensors))).tolist()]


def _copy_containers(nested: dict, tensors: list[Tensor]) -> dict:
    """A copy of nested dicts and lists that shares their tensors, which are appended to ``tensors``."""
    copy = dict(nested)
    for key, value in copy.items():
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, dict):
            copy[key] = _copy_containers(value, tensors)
        elif isinstance(value, list):
            copy[key] = list(_copy_containers(dict(enumerate(value)), tensors).values())
    return copy
