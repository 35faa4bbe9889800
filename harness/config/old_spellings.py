"""Turns the spellings of Determined's releases into today's, before anything is validated."""

from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from harness.config.problems import KeyPath, Problem, dotted, shortened
from harness.config.secrets import DROPPED_KEYS
from harness.config.sections.base import whole_number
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
    """Changes the document, and adds to its notices, its problems and its ignored keys."""
    raw = document.value
    _refuse_what_is_gone(document)
    _count_batches_for_steps(document)
    _map_mounted_paths(document)
    _set_aside(document)
    if raw.get("name") is None and isinstance(raw.get("description"), str):
        raw["name"] = raw["description"]
    searcher = _section(raw, "searcher")
    if searcher.get("name") == "adaptive_simple":
        searcher["name"] = "adaptive_asha"
    for_slurm = _section(raw, "slurm").keys() - {"seconds_to_save"} or _section(raw, "resources").get("resource_pool")
    if for_slurm and _section(raw, "runtime").get("executor") is None:
        document.notices.append("`slurm` and `resource_pool` apply only with `runtime.executor: slurm`.")
    entrypoint = raw.get("entrypoint")
    if isinstance(entrypoint, str) or (isinstance(entrypoint, list) and all(isinstance(w, str) for w in entrypoint)):
        launcher = parse_entrypoint(entrypoint).launcher
        if launcher in ABSENT_LAUNCHERS:
            document.notices.append(
                f"There is no {launcher} launcher, so this will not run. {ABSENT_LAUNCHERS[launcher]}"
            )


def replace_old_spellings(raw: dict[str, Any], overridden: KeyPath) -> None:
    """An override in today's spelling takes the place of the file's old one."""
    searcher = _section(raw, "searcher")
    if overridden[:2] == ("searcher", "max_length") and searcher.keys() & _STEP_LENGTHS:
        for key in _STEP_LENGTHS:
            searcher.pop(key, None)
        if "batches_per_step" not in raw:  # so that its periods still count steps
            raw["batches_per_step"] = raw.pop("scheduling_unit", _BATCHES_PER_STEP)


def _section(raw: dict[str, Any], key: str) -> dict[str, Any]:
    return raw[key] if isinstance(raw.get(key), dict) else {}


def _refuse(document: Document, path: KeyPath, message: str) -> None:
    document.problems.append(Problem(document.location_of(path), path, message))


def _refuse_what_is_gone(document: Document) -> None:
    """What follows from it is taken out, so that one mistake gets one error."""
    searcher = _section(document.value, "searcher")
    if isinstance(name := searcher.get("name"), str) and name in _SUCCESSORS:
        _refuse(document, ("searcher", "name"), f"the {name} searcher is gone. Use {_SUCCESSORS[name]}.")
        searcher.clear()
        searcher.update(name="single", metric="any", max_length={"batches": 1})
    if _section(document.value, "checkpoint_storage").get("type") == "hdfs":
        _refuse(document, ("checkpoint_storage", "type"), "hdfs is gone. Use shared_fs on a mount of it, or s3.")
        del document.value["checkpoint_storage"]


def _rename(document: Document, section: dict[str, Any], old: KeyPath, key: str, value: Any) -> None:
    if section.get(key) is not None:
        _refuse(document, old, f"is the old spelling of `{key}`, which is given too. Keep one.")
        del section[str(old[-1])]
        return
    entries = [(key, value) if name == old[-1] else (name, item) for name, item in section.items() if name != key]
    section.clear()
    section.update(entries)
    document.locations[(*old[:-1], key)] = document.location_of(old)


def _count_batches_for_steps(document: Document) -> None:
    """A bare period counts steps only in a file that counts in steps. In any other, its unit was forgotten."""
    raw, searcher = document.value, _section(document.value, "searcher")
    counts_steps = "batches_per_step" in raw
    if counts_steps:
        _rename(document, raw, ("batches_per_step",), "scheduling_unit", raw["batches_per_step"])
    step = whole_number(raw.get("scheduling_unit"))
    step = step if type(step) is int and step > 0 else _BATCHES_PER_STEP
    for key in (key for key in _STEP_LENGTHS if key in searcher):
        counts_steps, steps = True, whole_number(searcher[key])
        if type(steps) is not int or steps < 1:
            _refuse(document, ("searcher", key), "expected a whole number of steps, of at least 1.")
            steps = 1
        _rename(document, searcher, ("searcher", key), "max_length", {"batches": steps * step})
    for key in ("min_validation_period", "min_checkpoint_period"):
        if type(steps := whole_number(raw.get(key))) is int and (counts_steps or steps == 0):
            raw[key] = {"batches": steps * step}


def _mounts(raw: dict[str, Any]) -> list[dict[str, Any]]:
    listed = raw.get("bind_mounts")
    return [mount for mount in listed if isinstance(mount, dict)] if isinstance(listed, list) else []


def _texts(section: Any, path: KeyPath) -> Iterator[tuple[Any, KeyPath]]:
    """Each text, as what holds it and its path."""
    items = section.items() if isinstance(section, dict) else enumerate(section) if isinstance(section, list) else ()
    for key, value in items:
        yield from [(section, (*path, key))] if isinstance(value, str) else _texts(value, (*path, key))


def _map_mounted_paths(document: Document) -> None:
    raw = document.value
    mounts = {PurePosixPath(m["container_path"]): m for m in _mounts(raw) if isinstance(m.get("container_path"), str)}
    for holder, path in [
        *_texts(raw.get("data"), ("data",)),
        *_texts(raw.get("hyperparameters"), ("hyperparameters",)),
    ]:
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
            holder[path[-1]] = str(host / PurePosixPath(text).relative_to(mount)) + "/" * text.endswith("/")
            document.notices.append(f"{dotted(path)} lies in a bind mount, so it is now {shortened(holder[path[-1]])}.")
    for inside, mount_ in mounts.items():
        if isinstance(host := mount_.get("host_path"), str) and PurePosixPath(host) != inside:
            mount_["container_path"] = host  # for a trial that looks it up
            if inside.is_absolute() and str(inside) in str(raw.get("entrypoint")):
                document.notices.append(f"The entrypoint names {inside}, which is not mounted. Write {host} there.")


def _set_aside(document: Document) -> None:
    mattered = []
    if (storage := _section(document.value, "checkpoint_storage")).get("type") == "shared_fs":
        storage.pop("container_path", None)  # where it would be mounted
    for name in (*_FOR_CONTAINERS, *_WITHOUT_EFFECT):
        parent, _, key = name.rpartition(".")
        section = _section(document.value, parent) if parent else document.value
        if key not in section:
            continue
        value = section.pop(key)
        mattered += [name] if value and value != "O0" else []
        if key not in DROPPED_KEYS:
            document.ignored[name] = value
        if parent and not section:
            del document.value[parent]
    if mattered:
        why = "Trials run in this Python environment, in no container. " if set(mattered) & set(_FOR_CONTAINERS) else ""
        document.notices.insert(0, f"{why}Ignored: {', '.join(mattered)}.")
