"""The YAML dialect of configs. The Zoo's own scripts can load everything that is dumped here."""

import re
import sys
from collections import OrderedDict
from typing import IO, Any

import cloudpickle
import numpy as np
import yaml

NUMBER_PATTERN = r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?"
_LITERAL_TEXT_TAG = "tag:yaml.org,2002:python/str"
_PICKLE_TAG = "tag:yaml.org,2002:python/object/apply:pickle.loads"


class LiteralText(str):
    """A string that is never converted to the number or boolean that it spells."""


def get_import_path(value: Any) -> str | None:
    """The dotted name under which another process can import this class or function, if there is one."""
    module_name = getattr(value, "__module__", None) or "__main__"
    name = getattr(value, "__qualname__", "")
    if module_name == "__main__" or getattr(sys.modules.get(module_name), name, None) is not value:
        return None
    return f"{module_name}.{name}"


class ConfigLoader(yaml.UnsafeLoader):
    """Saved configs hold Python objects. Any config can run code, through ``policy_kwargs``."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Reject a duplicate key, of which PyYAML would silently keep the last."""
        node = super().compose_mapping_node(anchor)
        seen_keys = []
        for key, _ in node.value:
            if key.value in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is set twice", problem_mark=key.start_mark)
            seen_keys.append(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.Node:
        if re.fullmatch(f"{NUMBER_PATTERN}|true|false", text.strip().lower()):
            return self.represent_scalar(_LITERAL_TEXT_TAG, str(text))
        return self.represent_str(str(text))

    def represent_tuple(self, items: tuple) -> yaml.Node:
        return self.represent_sequence("tag:yaml.org,2002:python/tuple", items)

    def represent_object(self, value: object) -> yaml.Node:
        if isinstance(value, (np.number, np.bool_)):
            return self.represent_data(value.item())
        if import_path := get_import_path(value):
            return self.represent_scalar(f"tag:yaml.org,2002:python/name:{import_path}", "")
        # By value, as in a model's zip: what a Python config defines cannot be imported later.
        return self.represent_sequence(_PICKLE_TAG, [cloudpickle.dumps(value)])


ConfigLoader.add_constructor(_LITERAL_TEXT_TAG, lambda _, node: LiteralText(node.value))
_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(LiteralText, _Dumper.represent_text)
_Dumper.add_representer(tuple, _Dumper.represent_tuple)
_Dumper.add_representer(OrderedDict, _Dumper.represent_dict)
_Dumper.add_multi_representer(object, _Dumper.represent_object)


def load_yaml(file: IO[bytes]) -> Any:
    """Takes bytes, so that PyYAML reads a byte-order mark."""
    return yaml.load(file, ConfigLoader)


def dump_yaml(data: object) -> str:
    return yaml.dump(data, Dumper=_Dumper)
