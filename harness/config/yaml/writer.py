"""Plain values to YAML that means the same under versions 1.1 and 1.2."""

from typing import Any

import yaml

from harness.config.yaml.scalars import plain_scalar


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    looks_like_more = not isinstance(plain_scalar(text), str)  # as `1e-4` does, which PyYAML would leave bare
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="'" if looks_like_more else None)


_Dumper.add_representer(str, _text)


def write_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
