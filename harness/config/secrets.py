"""Finds and hides the credentials that a config may hold, so that they reach no checkpoint, download or output."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from harness.text import HIDDEN, without_url_passwords

SECRET_KEYS = ("access_key", "secret_key", "connection_string", "credential")
# Determined's keys that do nothing here, and are dropped because of what they may hold.
DROPPED_KEYS = ("registry_auth", "pod_spec", "integrations", "data_layer", "tensorboard_storage", "security")

_SETS_A_SECRET = re.compile(
    rf"""\b({"|".join((*SECRET_KEYS, *DROPPED_KEYS, "environment_variables", "notify"))})["']?\s*:"""
)
_ASSIGNMENT = re.compile(r"""\b([A-Z][A-Z\d_]*)=("[^"]*"|'[^']*'|[^\s"']+)""")
_OPTION = re.compile(r"""(?i)(?<![\w.-])([\w.-]*(?:token|key|secret|password))(?=(=|\s+)["']?([^\s"']+))""")
# A bare `key` in a trial's settings is as likely to name an object in a bucket.
_SETTING = re.compile(r"(?i).*(token|secret|password|(api|access|secret|private|account)[_-]?key)")
_NAMES_A_CREDENTIAL = re.compile(
    r"(?i)(TOKEN|KEY|KEY_ID|SECRET|PASS|PASSWD|PASSWORD|CREDENTIALS?|AUTH|STRING|WEBHOOK|COOKIE|(^|_)(PAT|PWD?|DSN))(_|$)"
)
_LOOKS_RANDOM = re.compile(r"(?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{16}")
_IS_A_SETTING = re.compile(r"(?i)[/~].*|.{0,3}|[\d.]{,5}|true|false|none")
# An encoded key may begin with a slash, as a path does.
_BASE_64 = re.compile(r"(?=.*[A-Z])(?=.*[a-z])(?=.*\d)[A-Za-z\d+/=]{32,}")
_PLAIN_WORDS = re.compile(r"[a-z _.,:/-]+")
_HAS_A_LONG_RUN = re.compile(r"[\w+/=.-]*[a-zA-Z\d]{12}[\w+/=.-]*")
_A_NAME = re.compile(r"[a-z]+([_/][a-z]+)+")  # as in METRIC_KEY=val_loss
_SHORTEST_DISTINCTIVE = 8


class Secrets:
    """Finds a config's secrets in other text.

    Where the config itself is shown, every variable's value is hidden. Elsewhere a value such as `1` or `/data` would
    match by chance, so a bare value is looked for only if its variable is named as a credential or it looks random.
    """

    def __init__(self, variables: Iterable[tuple[str, str]], credentials: Iterable[str] = ()) -> None:
        self._replacements = dict.fromkeys(credentials, HIDDEN)
        self._distinctive: list[str] = []  # values that are too long to occur by chance
        for name, value in variables:
            if _is_a_credential(name, value):
                self._replacements[value] = HIDDEN
            elif len(value) >= _SHORTEST_DISTINCTIVE and not _IS_A_SETTING.fullmatch(value):
                self._replacements[f"{name}={value}"] = f"{name}={HIDDEN}"
                self._distinctive.append(value)

    @staticmethod
    def joined(several: Iterable["Secrets"]) -> "Secrets":
        together = Secrets([])
        for each in several:
            together._replacements |= each._replacements
            together._distinctive += each._distinctive
        return together

    def hide(self, text: str) -> str:
        for secret in sorted(self._replacements, key=len, reverse=True):
            text = text.replace(secret, self._replacements[secret])
        return without_url_passwords(text)

    def hide_in_output(self, text: str) -> str:
        """Hide the secrets and every long value that is no plain word. Unlike code, a log can do without them."""
        text = self.hide(text)
        for value in self._distinctive:
            if not _PLAIN_WORDS.fullmatch(value):
                text = text.replace(value, HIDDEN)
        return text

    def hidden_in(self, value: Any) -> Any:
        """Return a copy of nested dicts and lists with the secrets hidden in all their text."""
        if isinstance(value, dict):
            return {key: self.hidden_in(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.hidden_in, value))
        return self.hide(value) if isinstance(value, str) else value

    def hidden_in_metrics(self, value: Any) -> Any:
        """Return a copy of what a trial has reported, whose names may hold secrets too, and whose texts are output."""
        if isinstance(value, dict):
            return {self.hide(name): self.hidden_in_metrics(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(self.hidden_in_metrics, value))
        return self.hide_in_output(value) if isinstance(value, str) else value

    def may_be_in(self, text: str) -> bool:
        """Return whether a file may hold one of the secrets, or is a config that sets secrets of its own."""
        return _SETS_A_SECRET.search(text) is not None or self.are_in(text)

    def are_surely_in(self, text: str) -> bool:
        """Return whether the text has a URL's password, or a secret that is too long to occur by chance."""
        is_found = any(
            secret in text
            for secret in self._replacements
            if len(secret) >= _SHORTEST_DISTINCTIVE and not _A_NAME.fullmatch(secret)
        )
        return is_found or without_url_passwords(text) != text

    def are_in(self, text: str) -> bool:
        return self.hide(text) != text or any(value in text for value in self._distinctive)


def names_a_credential(variable: str) -> bool:
    return _NAMES_A_CREDENTIAL.search(variable) is not None


def _is_a_credential(name: str, value: str) -> bool:
    is_suspect = _NAMES_A_CREDENTIAL.search(name) or _LOOKS_RANDOM.search(value)
    is_encoded = _NAMES_A_CREDENTIAL.search(name) and _BASE_64.fullmatch(value)
    return bool(is_encoded or (is_suspect and not _IS_A_SETTING.fullmatch(value)))


def _lists_of_variables(config: dict[str, Any]) -> list[list[str]]:
    variables = (config.get("environment") or {}).get("environment_variables") or []
    return [each for each in variables.values() if each] if isinstance(variables, dict) else [variables]


def _variables(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for assignments in _lists_of_variables(config):
        yield from (assignment.partition("=")[::2] for assignment in assignments)
    commands = [config["entrypoint"], (config.get("slurm") or {}).get("sbatch_args")]
    commands.append((config.get("notify") or {}).get("command"))
    for command in (each if isinstance(each, str) else " ".join(each) for each in commands if each):
        for name, quoted in _ASSIGNMENT.findall(command):  # as in `TOKEN=... python train.py`
            value = quoted.strip("\"'")
            if _is_a_credential(name, value) and not value.startswith("$"):
                yield name, value
        for option, equals, value in _OPTION.findall(command):  # as in `--hub-token ...` and `wandb.api_key=...`
            if (equals == "=" or option.startswith("-")) and _may_be_a_credential(name := option.strip("-"), value):
                yield name.replace("-", "_"), value
    for section in ("data", "hyperparameters"):
        for name, value in _texts_in(config.get(section), section):
            if _SETTING.fullmatch(name) and _may_be_a_credential(name, value):
                yield name, value


def _texts_in(value: Any, name: str) -> Iterator[tuple[str, str]]:
    """Yield each text in nested settings with the key that it is given for."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _texts_in(item, name if key in ("val", "vals") else str(key))
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item, name)
    elif isinstance(value, str):
        yield name, value


def _may_be_a_credential(option: str, value: str) -> bool:
    """Tell a credential from the value of an option such as `--pad-token` or `--metric-key`."""
    if value == HIDDEN or option.lower().endswith(("password", "secret")):
        return len(value) >= _SHORTEST_DISTINCTIVE and not value.startswith(("$", "{{", "-", "/", "~"))
    return bool(_HAS_A_LONG_RUN.fullmatch(value) and not _PLAIN_WORDS.fullmatch(value))


def secrets_of(config: dict[str, Any], more: Iterable[str] = ()) -> Secrets:
    storage, notify = config.get("checkpoint_storage") or {}, config.get("notify") or {}
    # An address in notify.command is a webhook too.
    addresses = re.findall(r"""https?://[^\s"']+""", f"{notify.get('webhook')} {notify.get('command')}")
    keys = (storage[key] for key in SECRET_KEYS if storage.get(key))
    return Secrets(_variables(config), [*more, *keys, *addresses])


def _secret_keys_in(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the section and the name of each key that is set, and whose whole value is a secret."""
    for section, keys in (("checkpoint_storage", SECRET_KEYS), ("notify", ("command", "webhook"))):
        yield from ((section, key) for key in keys if (config.get(section) or {}).get(key) is not None)


def without_secret_keys(config: dict[str, Any]) -> dict[str, Any]:
    """Hide the credentials, the means of notifying and every variable's value in a config's dict, and return it."""
    for section, key in _secret_keys_in(config):
        config[section][key] = HIDDEN
    for assignments in _lists_of_variables(config):
        assignments[:] = [f"{assignment.partition('=')[0]}={HIDDEN}" for assignment in assignments]
    return config


def without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config's dict as it may be shown. Its credentials are also hidden where other keys repeat them."""
    return without_secret_keys(secrets_of(config).hidden_in(config))


def hidden_values_in(config: dict[str, Any]) -> list[str]:
    """Return the names of the secrets that were copied from a config as it was shown, and so have no value."""
    keys = [f"{section}.{key}" for section, key in _secret_keys_in(config) if config[section][key] == HIDDEN]
    return keys + [name for name, value in _variables(config) if value == HIDDEN]


def registry_passwords_in(text: str) -> list[str]:
    """Return the passwords under `registry_auth` in a config's text. The loaded config no longer has them."""
    return re.findall(r"""registry_auth[^}]{0,300}?password["']?\s*:\s*["']?([^\s"',}]{4,})""", text)


def may_hold_a_secret(text: str) -> bool:
    """Return whether an invalid value may hold a secret, so that an error must not quote it."""
    is_named = any(name in text for name in (*SECRET_KEYS, "environment", "registry_auth", "notif", "webhook"))
    return is_named or re.search(r"\b[A-Z][A-Z\d_]{2,}\W*[=:]", text) is not None or without_url_passwords(text) != text


def override_as_shown(override: str) -> str:
    key = override.partition("=")[0]
    return f"{key}={HIDDEN}" if may_hold_a_secret(override) and "=" in override else override
