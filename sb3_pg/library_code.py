"""The one definition of library code. A fast path is taken only where no other code would run."""

LIBRARY_PACKAGES = frozenset({"gymnasium", "rl_zoo3", "sb3_contrib", "sb3_pg", "stable_baselines3", "torch"})


def is_library_module(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in LIBRARY_PACKAGES


def is_library_class(cls: type) -> bool:
    return is_library_module(cls.__module__)


def is_library_object(value: object) -> bool:
    """Whether ``value`` is defined in a library, and has no callable attribute that is not."""
    attributes = getattr(value, "__dict__", {})
    # A VecEnv's env_factory is only called to copy the env.
    callables = [item for name, item in attributes.items() if callable(item) and name != "env_factory"]
    return all(is_library_module(getattr(item, "__module__", "")) for item in (value, *callables))


def is_unmodified(owner: object, *method_names: str) -> bool:
    """Whether none of these methods of ``owner`` has been overridden or patched outside a library."""
    for name in method_names:
        if name in vars(owner):
            return False
        if hasattr(type(owner), name):
            # Not __module__, which functools.wraps copies onto a user's wrapper.
            method_globals = getattr(getattr(type(owner), name), "__globals__", {})
            if not is_library_module(method_globals.get("__name__")):
                return False
    return True
