"""Chooses the backend for a policy, and replaces it when user code has modified the policy."""

from itertools import chain
from operator import attrgetter

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sb3_pg import jit
from sb3_pg.backends.base import Backend
from sb3_pg.backends.numba.backend import NumbaBackend
from sb3_pg.backends.numba.support import get_unsupported_reason
from sb3_pg.backends.optimizer import replace_parameters
from sb3_pg.backends.torch_backend import TorchBackend
from sb3_pg.policies import introspection
from sb3_pg.policies.introspection import Policy

_get_requires_grad = attrgetter("requires_grad")


def create_backend(policy: Policy, requested_name: str = "auto") -> Backend:
    """The fastest backend that computes what ``policy`` itself would, as it is now."""
    if requested_name == "torch":
        return TorchBackend(policy, requested_name, 'backend="torch" was requested', use_kernels=False)
    if not jit.IS_ENABLED:
        return TorchBackend(policy, requested_name, "NUMBA_DISABLE_JIT is set", use_kernels=False)
    reason = "the policy is recurrent" if introspection.is_recurrent(policy) else get_unsupported_reason(policy)
    if reason is not None:
        return TorchBackend(policy, requested_name, reason, use_kernels=True)
    return NumbaBackend(policy)


class BackendCache:
    """Holds a policy's backend. Validating it costs as much as an env step, so that follows ``mark_dirty`` only."""

    def __init__(self, verbose: int = 0) -> None:
        self.verbose = verbose
        self._backend: Backend | None = None
        self._layout: LayoutSnapshot | None = None
        #: The part of the layout that the compiled backend's actions depend on.
        self._actor_layout: LayoutSnapshot | None = None
        self._parameters: dict[str, nn.Parameter] = {}
        self._description = ""
        self._is_policy_dirty = True
        self._is_optimizer_dirty = True

    def mark_dirty(self) -> None:
        """User code has run, and may have modified the policy or its optimizer."""
        self._is_policy_dirty = True
        self._is_optimizer_dirty = True

    def clear_cache(self) -> None:
        """For modifications that no snapshot shows, such as the removal of a hook."""
        self._backend = None

    def get_backend(self, policy: Policy, requested_name: str, for_update: bool = False) -> Backend:
        """``for_update`` also validates what the backend knows of the optimizer's state."""
        backend = self._backend
        if (
            backend is None
            or backend.policy is not policy
            or backend.requested_name != requested_name
            or (self._is_policy_dirty and self._layout is not None and self._layout.has_changed())
        ):
            backend = self._replace_backend(policy, requested_name)
        self._is_policy_dirty = False
        if for_update and self._is_optimizer_dirty:
            backend.refresh_optimizer_state()
            self._is_optimizer_dirty = False
        return backend

    def get_sampling_backend(self, policy: Policy, requested_name: str) -> Backend:
        """A backend that is valid for sampling actions. The next ``get_backend`` validates the rest."""
        backend = self._backend
        if (
            backend is None
            or self._actor_layout is None
            or backend.policy is not policy
            or backend.requested_name != requested_name
            or self._actor_layout.has_changed()
        ):
            return self.get_backend(policy, requested_name)
        return backend

    def _replace_backend(self, policy: Policy, requested_name: str) -> Backend:
        self._backend = None
        parameters = dict(policy.named_parameters())
        replace_parameters(policy.optimizer, self._parameters, parameters)
        self._parameters = parameters
        backend = create_backend(policy, requested_name)
        self._layout = LayoutSnapshot(policy)
        self._actor_layout = LayoutSnapshot(policy, actor_only=True) if backend.name == "compiled" else None
        self._backend = backend
        description = f"Using the {backend.name} backend: {backend.reason}"
        if self.verbose >= 1 and description != self._description:
            print(description)
        self._description = description
        return backend

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_backend": None, "_layout": None, "_actor_layout": None}  # These hold memory addresses.


class LayoutSnapshot:
    """The structure of a policy and its optimizer, compared in a few microseconds by loops that run in C.

    Backends read the weights in place, so new values are no change.

    :param actor_only: Leave out the critic, the optimizer and ``requires_grad``, on which no action depends.
    """

    def __init__(self, policy: Policy, actor_only: bool = False) -> None:
        modules = _get_actor_modules(policy) if actor_only else list(policy.modules())
        param_groups = [] if actor_only else policy.optimizer.param_groups
        self._modules = modules
        self._tensors: list[Tensor] = [
            tensor for module in modules for tensor in chain(module.parameters(False), module.buffers(False))
        ]
        self._trainable_tensors = [] if actor_only else self._tensors
        attribute_tables = [vars(module) for module in modules]
        # TorchScript keeps a module's children in a table of another type, which cannot change.
        child_tables = [table["_modules"] for table in attribute_tables if isinstance(table["_modules"], dict)]
        self._tables = [*attribute_tables, *child_tables, param_groups]
        self._table_copies = [table.copy() for table in self._tables]
        tensor_tables = (table[name] for table in attribute_tables for name in ("_parameters", "_buffers"))
        self._tensor_lists = [table.values() for table in tensor_tables if table]
        self._tensor_lists += [group["params"] for group in param_groups]

        methods: list[tuple[object, str]] = [(cls, "forward") for cls in set(map(type, modules))]
        methods += [(type(policy), name) for name in introspection.POLICY_METHODS]
        mlp_extractor_class = type(getattr(policy, "mlp_extractor", None))
        methods += [(mlp_extractor_class, name) for name in introspection.MLP_EXTRACTOR_METHODS]
        methods += [(getattr(policy, "action_dist", None), name) for name in introspection.DISTRIBUTION_METHODS]
        if not actor_only:
            methods.append((policy.optimizer, "step"))
        self._method_owners, self._method_names = zip(*(pair for pair in methods if hasattr(*pair)), strict=True)
        self._fingerprint = self._compute_fingerprint()

    def _compute_fingerprint(self) -> list:
        return [
            # Registering any torch hook, on any object, advances this counter.
            RemovableHandle.next_id,
            *map(type, self._modules),
            *map(id, chain.from_iterable(self._tensor_lists)),
            *map(Tensor.data_ptr, self._tensors),
            *map(Tensor.is_contiguous, self._tensors),
            *map(_get_requires_grad, self._trainable_tensors),
            *map(getattr, self._method_owners, self._method_names),
        ]

    def has_changed(self) -> bool:
        try:
            return self._tables != self._table_copies or self._compute_fingerprint() != self._fingerprint
        except (RuntimeError, ValueError):  # An array was replaced, and arrays have no truth value.
            return True


def _get_actor_modules(policy: Policy) -> list[nn.Module]:
    """The modules between the observations and the actions of a policy that the compiled backend runs."""
    branches = policy.pi_features_extractor, policy.mlp_extractor.policy_net, policy.action_net
    return [policy, policy.mlp_extractor, *(module for branch in branches for module in branch.modules())]
