"""YAML that Go reads as Python does. PyYAML leaves `1e12` and `y` bare, and Go takes neither for text."""

import re

import yaml

_SAFE_WHEN_BARE = re.compile(r"[A-Za-z_/].+|--.*")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: _Dumper, value: str) -> yaml.ScalarNode:
    style = "|" if "\n" in value else None if _SAFE_WHEN_BARE.fullmatch(value) else "'"
    return dumper.represent_scalar("tag:yaml.org,2002:str", value, style)


_Dumper.add_representer(str, _text)


def portable_yaml(*documents: object) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)
