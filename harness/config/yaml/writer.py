"""Writes plain values as YAML that means the same under versions 1.1 and 1.2."""

from typing import Any

import yaml

from harness.config.yaml.scalars import plain_scalar


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    needs_quotes = not isinstance(plain_scalar(text), str)  # PyYAML would leave `1e-4` bare
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="'" if needs_quotes else None)


_Dumper.add_representer(str, _represent_text)


def write_yaml(values: Any) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)
