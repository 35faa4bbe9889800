"""Turns the spellings of Determined's releases into today's, before anything is validated."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from harness.config.problems import KeyPath, dotted, shortened
from harness.config.secrets import DROPPED_KEYS
from harness.config.sections.base import section_of, whole_number
from harness.config.sections.entrypoint import ABSENT_LAUNCHERS, parse_entrypoint
from harness.config.yaml.reader import Document

_BATCHES_PER_STEP = 100
_STEP_LENGTHS = ("max_steps", "target_trial_steps")
_FOR_CONTAINERS = (
    "bind_mounts",
    *(f"environment.{key}" for key in ("image", "force_pull_image", "registry_auth", "pod_spec")),
    *(f"environment.{key}" for key in ("add_capabilities", "drop_capabilities", "ports", "proxy_ports")),
    *("resources.shm_size", "resources.devices", "checkpoint_storage.propagation"),
)
_WITHOUT_EFFECT = (
    *("workspace", "project", "debug", "profiling", "integrations", "log_policies", "retention_policy", "pbs"),
    *("data_layer", "tensorboard_storage", "security", "internal"),
    *(f"resources.{key}" for key in ("weight", "native_parallel", "agent_label", "slots")),
    *("optimizations.mixed_precision", "checkpoint_storage.checkpoint_path", "checkpoint_storage.tensorboard_path"),
)
_SUCCESSORS = {
    "adaptive": "adaptive_asha, with max_trials in place of its budget",
    "sync_halving": "async_halving, with max_trials in place of its budget",
    "pbt": "adaptive_asha, or tpe",
    "custom": "tpe or adaptive_asha, or create the experiments from Python with harness.client",
}


def upgrade(document: Document) -> None:
    """Rewrite the document in place, and add to its notices, its problems and its ignored keys."""
    raw = document.value
    _refuse_what_is_gone(document)
    _count_batches_for_steps(document)
    _map_mounted_paths(document)
    _ignore_keys_without_effect(document)
    if raw.get("name") is None and isinstance(raw.get("description"), str):
        raw["name"] = raw["description"]
    searcher = section_of(raw, "searcher")
    if searcher.get("name") == "adaptive_simple":
        searcher["name"] = "adaptive_asha"
    for_slurm = section_of(raw, "slurm").keys() - {"seconds_to_save"} or section_of(raw, "resources").get(
        "resource_pool"
    )
    if for_slurm and section_of(raw, "runtime").get("executor") is None:
        document.notices.append("`slurm` and `resource_pool` apply only with `runtime.executor: slurm`.")
    entrypoint = raw.get("entrypoint")
    if isinstance(entrypoint, str) or (isinstance(entrypoint, list) and all(isinstance(w, str) for w in entrypoint)):
        launcher = parse_entrypoint(entrypoint).launcher
        if launcher in ABSENT_LAUNCHERS:
            document.notices.append(
                f"There is no {launcher} launcher, so this will not run. {ABSENT_LAUNCHERS[launcher]}"
            )


def replace_old_spellings(raw: dict[str, Any], overridden: KeyPath) -> None:
    """Remove the file's old spelling of a key that an override has just set in today's."""
    searcher = section_of(raw, "searcher")
    if overridden[:2] == ("searcher", "max_length") and searcher.keys() & _STEP_LENGTHS:
        for key in _STEP_LENGTHS:
            searcher.pop(key, None)
        if "batches_per_step" not in raw:  # so that its periods still count steps
            raw["batches_per_step"] = raw.pop("scheduling_unit", _BATCHES_PER_STEP)


def _refuse_what_is_gone(document: Document) -> None:
    """Report searchers and stores that no longer exist, and remove their keys so that each gets one error."""
    searcher = section_of(document.value, "searcher")
    if isinstance(name := searcher.get("name"), str) and name in _SUCCESSORS:
        document.add_problem(("searcher", "name"), f"the {name} searcher is gone. Use {_SUCCESSORS[name]}.")
        searcher.clear()
        searcher.update(name="single", metric="any", max_length={"batches": 1})
    if section_of(document.value, "checkpoint_storage").get("type") == "hdfs":
        document.add_problem(("checkpoint_storage", "type"), "hdfs is gone. Use shared_fs on a mount of it, or s3.")
        del document.value["checkpoint_storage"]


def _rename(document: Document, section: dict[str, Any], old: KeyPath, key: str, value: Any) -> None:
    if section.get(key) is not None:
        document.add_problem(old, f"is the old spelling of `{key}`, which is given too. Keep one.")
        del section[str(old[-1])]
        return
    entries = [(key, value) if name == old[-1] else (name, item) for name, item in section.items() if name != key]
    section.clear()
    section.update(entries)
    document.locations[(*old[:-1], key)] = document.location_of(old)


def _count_batches_for_steps(document: Document) -> None:
    """Convert steps to batches. A bare period means steps only in a file that uses them; elsewhere it lacks a unit."""
    raw, searcher = document.value, section_of(document.value, "searcher")
    counts_steps = "batches_per_step" in raw
    if counts_steps:
        _rename(document, raw, ("batches_per_step",), "scheduling_unit", raw["batches_per_step"])
    step = whole_number(raw.get("scheduling_unit"))
    step = step if type(step) is int and step > 0 else _BATCHES_PER_STEP
    for key in _STEP_LENGTHS:
        if key not in searcher:
            continue
        counts_steps, steps = True, whole_number(searcher[key])
        if type(steps) is not int or steps < 1:
            document.add_problem(("searcher", key), "expected a whole number of steps, of at least 1.")
            steps = 1
        _rename(document, searcher, ("searcher", key), "max_length", {"batches": steps * step})
    for key in ("min_validation_period", "min_checkpoint_period"):
        steps = whole_number(raw.get(key))
        if type(steps) is int and (counts_steps or steps == 0):
            raw[key] = {"batches": steps * step}


def _strings_in(section: Any, path: KeyPath) -> Iterator[tuple[Any, KeyPath]]:
    """Yield each nested string as the dict or list that holds it, and its path."""
    if isinstance(section, dict | list):
        for key, value in section.items() if isinstance(section, dict) else enumerate(section):
            if isinstance(value, str):
                yield section, (*path, key)
            yield from _strings_in(value, (*path, key))


def _bind_mounts(raw: dict[str, Any]) -> dict[PurePosixPath, dict[str, Any]]:
    listed = raw["bind_mounts"] if isinstance(raw.get("bind_mounts"), list) else []
    usable = [mount for mount in listed if isinstance(mount, dict) and isinstance(mount.get("container_path"), str)]
    return {PurePosixPath(mount["container_path"]): mount for mount in usable}


def _map_mounted_paths(document: Document) -> None:
    """Replace paths inside a container's bind mounts by the paths on the host."""
    raw, mounts = document.value, _bind_mounts(document.value)
    for holder, path in _strings_in({key: section_of(raw, key) for key in ("data", "hyperparameters")}, ()):
        text = holder[path[-1]]
        # A relative mount is a plain word, which a hyperparameter may be by chance.
        around = [m for m in mounts if m.parts and PurePosixPath(text).is_relative_to(m)]
        around = [m for m in around if m.is_absolute() or path[0] == "data"]
        if not around:
            continue
        mount = max(around, key=lambda each: len(each.parts))
        host = mounts[mount].get("host_path")
        if not isinstance(host, str):
            fix = "Set it to where the files are on this machine."
            document.notices.append(f"{dotted(path)} lies in a bind mount that has no host_path. {fix}")
        elif PurePosixPath(host) != mount:
            slash = "/" if text.endswith("/") else ""
            holder[path[-1]] = f"{host / PurePosixPath(text).relative_to(mount)}{slash}"
            document.notices.append(f"{dotted(path)} lies in a bind mount, so it is now {shortened(holder[path[-1]])}.")
    for inside, settings in mounts.items():
        host = settings.get("host_path")
        if isinstance(host, str) and PurePosixPath(host) != inside:
            settings["container_path"] = host  # for a trial that looks it up
            if inside.is_absolute() and str(inside) in str(raw.get("entrypoint")):
                document.notices.append(f"The entrypoint names {inside}, which is not mounted. Write {host} there.")


def _ignore_keys_without_effect(document: Document) -> None:
    mattered = []
    storage = section_of(document.value, "checkpoint_storage")
    if storage.get("type") == "shared_fs":
        storage.pop("container_path", None)  # where it would be mounted
    for name in (*_FOR_CONTAINERS, *_WITHOUT_EFFECT):
        parent, _, key = name.rpartition(".")
        section = section_of(document.value, parent) if parent else document.value
        if key not in section:
            continue
        value = section.pop(key)
        if value and value != "O0":  # Apex's level for no mixed precision
            mattered.append(name)
        if key not in DROPPED_KEYS:
            document.ignored[name] = value
        if parent and not section:
            del document.value[parent]
    if mattered:
        why = "Trials run in this Python environment, in no container. " if set(mattered) & set(_FOR_CONTAINERS) else ""
        document.notices.insert(0, f"{why}Ignored: {', '.join(mattered)}.")
