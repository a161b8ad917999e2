"""Puts a policy in training mode while it is differentiated."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from sb3_pg.backends.network import Network
from sb3_pg.data import observations
from sb3_pg.data.batch import Samples
from sb3_pg.policies import introspection

#: Batch norm takes the statistics of a single sample from up to this many recent ones.
BATCH_NORM_WINDOW = 32


class TrainingMode:
    def __init__(self, network: Network) -> None:
        self._network = network
        modules = list(network.policy.modules())
        mode_dependent = list(filter(introspection.depends_on_training_mode, modules))
        self._is_needed = bool(mode_dependent)
        #: Whether a forward pass in training mode may write to buffers, as batch norm does.
        self.modifies_buffers = any(list(module.buffers(recurse=False)) for module in mode_dependent)
        self._attribute_tables = None
        if all(map(introspection.has_default_train_method, modules)):
            self._attribute_tables = [vars(module) for module in modules]
        self._batch_norms = [module for module in modules if isinstance(module, nn.BatchNorm1d)]
        self._recent_samples: deque[Samples] = deque(maxlen=BATCH_NORM_WINDOW)

    @contextmanager
    def enable(self, samples: Samples | None = None) -> Iterator[None]:
        """Training mode and autograd, for a forward pass on ``samples``."""
        self._set_mode(True)
        try:
            if self._batch_norms and samples is not None and len(samples.actions) == 1:
                self._prepare_batch_norms(samples)
            with torch.enable_grad():
                yield
        finally:
            self._set_mode(False)

    def _set_mode(self, training: bool) -> None:
        if not self._is_needed:
            return
        if self._attribute_tables is None:
            self._network.policy.set_training_mode(training)
            return
        for table in self._attribute_tables:  # All that torch's ``train`` does, in a fiftieth of its time.
            table["training"] = training

    @torch.no_grad()
    def _prepare_batch_norms(self, sample: Samples) -> None:
        """One sample has no variance. Batch norm takes its statistics from recent samples, and then applies them."""
        self._recent_samples.append(sample)
        count = len(self._recent_samples)
        if count > 1:
            obs = observations.concatenate([each.observations for each in self._recent_samples])
            actions = np.concatenate([each.actions for each in self._recent_samples])
            self._network.evaluate(Samples(obs, actions, None, np.ones(count, np.int64)))
        for module in self._batch_norms:
            module.eval()
