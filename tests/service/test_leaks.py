"""No secret leaves the home, no stranger's code runs unasked, and users' text stays text."""

import os
import shutil
import subprocess
import tarfile
import zipfile
from pathlib import Path

import pytest
import torch

from harness import HarnessError, load_trial
from harness.checkpoint.format.manifest import parse_manifest
from harness.config.loading import config_from, yaml_values
from harness.config.problems import ConfigError
from harness.config.secrets import Secrets
from harness.errors import InputError
from harness.service.downloads import copy_out, pack_code
from harness.store.home import Home
from harness.store.store import Store
from harness.text import one_line, printable_in_colour, without_url_passwords
from tests.snapshots.test_working_folder import write
from tests.support.lab import make_config
from tests.support.paths import SAMPLES

SECRET = "hush"
WITH_SECRETS = {
    "environment": {
        "environment_variables": ["HF_TOKEN=hush-1", "ANY_NAME=a-hush-of-mine", "OTHER=sk-Hush-hush"],
        "registry_auth": {"username": "me", "password": "hush-2"},
    },
    "data": {"source": "postgres://me:hush-3@host/db", "login": {"password": "hush-and-5"}},
    "hparams": {"mirror": "https://host/file?token=hush-4", "hf_token": "hf_hush81LmXv02TbRw7c"},
}
NAMES_THEM = """
import os
from noisy import Noisy

FILES = "labels.txt", "ignored.txt", "mine.txt", "const.yaml", "other.yaml", "wide.yaml", "pip.conf", "copied.txt"
MORE = "login.sh", "closed/open.txt"
SUBMITTED_WITH = {"environment": {"environment_variables": ["HF_TOKEN=hush-1"]}}

class Trial(Noisy):
    def before_model(self):
        import local_settings
        self.labels, self.password = open("labels.txt").read(), local_settings.PASSWORD
        print(self.plan, self.context.get_hparams(), SUBMITTED_WITH, os.environ.get("OTHER"))
"""
PRIVATE = {
    ".env": "hush",
    ".config/login": "hush",
    "ignored.txt": "hush",
    "local_settings.py": "PASSWORD = 'hush'",
    "mine.txt": "hush",
    "other.yaml": "environment: {environment_variables: [OTHER=hush]}",
    "pip.conf": "index-url = https://me:hush@host/simple",
    "copied.txt": "a-hush-of-mine",
    "unused.py": "FALLBACK = 'a-hush-of-mine'",
    "login.sh": "docker login -p hush-2",
    "closed/open.txt": "hush",
}


def unpacked(path):
    """Return all that lies under the path by name, with archives opened."""
    found = {}
    for file in (file for file in (path, *path.rglob("*")) if file.is_file()):
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as archive:
                found |= {name: archive.read(name) for name in archive.namelist()}
        elif file.suffix == ".tgz":
            with tarfile.open(file) as archive:
                found |= {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
        else:
            found[str(file)] = file.read_bytes()
    return found


def leaks(path):
    return [name for name, content in unpacked(path).items() if SECRET.encode() in content.replace(b"\0", b"")]


def test_no_checkpoint_download_or_output_holds_a_secret(harness, monkeypatch):
    write(harness.code, PRIVATE | {"names_them.py": NAMES_THEM, "labels.txt": "cat"})
    write(harness.code, {".gitignore": "ignored.txt\nlocal_settings.py"})
    (harness.code / "wide.yaml").write_text(PRIVATE["other.yaml"], "utf-16")
    (harness.code / "mine.txt").chmod(0o600)
    (harness.code / "closed").chmod(0o700)
    subprocess.run(["git", "init", "--quiet", harness.code], check=True)
    harness.environment["OF_THE_SHELL"] = "only-in-the-shell"
    config = harness.config("names_them:Trial", 1, **WITH_SECRETS)
    outputs = [harness("run", config), harness("validate", "--upgrade", config), harness("validate", config, "--json")]
    for arguments in (["config"], ["describe"], ["describe", "--json"], ["list-trials", "--csv"], ["logs"]):
        outputs.append(harness("experiment", *arguments, 1))
    outputs.append(harness("experiment", "download-model-def", 1, "-o", "out"))
    outputs.append(harness("trial", "download", 1, "--latest", "-o", "out/checkpoint"))
    assert [output for output in outputs if SECRET in output] == []
    checkpoint = Path(harness.trial()["latest_checkpoint"]["path"])
    assert leaks(checkpoint) == leaks(harness.folder / "out") == []
    assert {"labels.txt", "names_them.py"} <= unpacked(checkpoint).keys()
    assert not any(b"only-in-the-shell" in content for content in unpacked(harness.home).values())

    monkeypatch.setenv("HARNESS_HOME", str(harness.home))
    trial = load_trial(harness.folder / "out/checkpoint")  # its own home still has what the checkpoint lacks
    assert (trial.labels, trial.password, trial.plan) == ("cat", "hush", WITH_SECRETS["data"])


def test_a_checkpoint_holds_only_files_that_its_code_may_lead_to(lab):
    lab.write("uses.py", "from noisy import Noisy\nFILES = 'a.json', 'tokenizer'")
    lab.write("a.json", '"b.txt"')
    write(lab.code, {"b.txt": "", "tokenizer/vocab.txt": "", "forgotten-login.txt": SECRET})
    names = unpacked(lab.run("uses:Noisy", 1).final / "code.zip")
    assert {name for name in names if not name.endswith(".py")} == {"a.json", "b.txt", "tokenizer/vocab.txt"}


def test_without_a_repository_or_under_a_strict_umask(lab):
    write(lab.code, {".gitignore": "ignored.txt", "ignored.txt": SECRET, "open.txt": "", "unused.py": ""})
    assert "ignored.txt" in pack_code(lab.store, lab.submit(), lab.folder)[1]
    for file in lab.code.iterdir():
        file.chmod(0o600)
    path, left_out = pack_code(lab.store, lab.submit(), lab.folder)
    assert {"open.txt", "unused.py"} <= set(left_out)
    assert "noisy.py" in unpacked(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_secret_is_found_in_every_encoding_that_a_config_may_have(lab, encoding):
    (lab.code / "copied.txt").write_text("\ufeffpässwörd-猫", encoding)
    experiment_id = lab.submit(environment={"environment_variables": ["TOKEN=pässwörd-猫"]})
    assert "copied.txt" in pack_code(lab.store, experiment_id, lab.folder)[1]


def test_a_download_of_the_first_releases_checkpoint_gets_the_new_archive(lab, monkeypatch):
    home = shutil.copytree(SAMPLES / "home-3", lab.folder / "old")
    monkeypatch.setenv("HARNESS_HOME", str(home))
    lab.store = Store(Home.open())
    (home / "experiments/1/code/const.yaml").write_text(PRIVATE["other.yaml"])
    (checkpoint,) = lab.store.checkpoints(1)
    assert "const.yaml" in unpacked(lab.store.path_of(checkpoint))
    copy = copy_out(lab.store, checkpoint.uuid, lab.folder / "copy")
    assert unpacked(copy / "code.zip").keys() == {"sample.py"}
    assert load_trial(copy).model.training is False


@pytest.mark.parametrize(
    "variables", ["TOKEN=hush", ["TOKEN hush"], ["hush"], [{"TOKEN": "hush"}], {"token": "hush"}, {"cpu": "token=hush"}]
)
def test_a_mistyped_variable_is_not_quoted(variables):
    with pytest.raises(ConfigError, match="environment_variables") as error:
        config_from(make_config(environment={"environment_variables": variables}))
    assert SECRET not in str(error.value)


@pytest.mark.parametrize("password", ["*hush", "!hush"])
def test_a_password_that_yaml_takes_for_syntax_is_not_quoted(password):
    with pytest.raises(ConfigError, match="registry_auth") as error:
        yaml_values(f"environment:\n  registry_auth:\n    password: {password}\n")
    assert SECRET not in str(error.value)


def test_a_key_may_begin_as_a_path_does():
    key = "/aB3" * 10
    assert Secrets([("SECRET_KEY", key)]).hide(f"uses {key}") == "uses ********"


def test_a_config_that_was_copied_from_the_output_is_refused(lab):
    with pytest.raises(InputError, match=r"The value of TOKEN is \*+, as commands show it"):
        lab.submit(environment={"environment_variables": ["TOKEN=********"]})


def test_an_ordinary_value_is_not_hidden_where_it_occurs_by_chance():
    secrets = Secrets([("OMP_NUM_THREADS", "1"), ("MODEL", "resnet50"), ("KEY_FILE", "/keys/mine"), ("A", "x1" * 8)])
    text = "1 resnet50 /keys/mine"
    assert secrets.hide(f"{text} MODEL=resnet50 {'x1' * 8}") == f"{text} MODEL=******** ********"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("redis://:p@ss@host/0", "redis://:********@host/0"),
        ("s3://key:a/b+c@bucket", "s3://key:********@bucket"),
        ("https://token@host/a?sv=1&sig=abc&b=2", "https://********@host/a?sv=1&sig=********&b=2"),
        ("mysql://me@corp.com:pw@host db://me:$ecret@host", "mysql://me@corp.com:********@host db://me:********@host"),
        ("jdbc:sqlserver://host;pwd=abc;user=me", "jdbc:sqlserver://host;pwd=********;user=me"),
        ("http://host:80/@me ssh://git@host:22/a@b f'db://{user}:{password}@host' db://me:$PASSWORD@host", None),
    ],
)
def test_passwords_in_urls(text, shown):
    assert without_url_passwords(text) == (shown or text)


def test_only_this_homes_own_code_runs_unasked(lab, monkeypatch):
    first = lab.run(batches=1).final
    copy = shutil.copytree(first, lab.folder / "copy")
    assert load_trial(copy).model.training is False
    monkeypatch.setenv("HARNESS_HOME", str(lab.folder / "another"))
    with pytest.raises(HarnessError, match="pass trust_code=True"):
        load_trial(copy)
    assert load_trial(copy, trust_code=True).model.training is False
    assert not (lab.folder / "another").exists()


def test_a_copy_whose_code_was_replaced_is_a_strangers(lab):
    ours = lab.run(batches=1).final
    lab.write("added.py", "")
    forged = shutil.copytree(lab.run(batches=1).final, lab.folder / "forged")
    manifest = parse_manifest((forged / "manifest.json").read_bytes(), forged)
    (forged / "manifest.json").write_bytes(manifest.model_copy(update={"uuid": ours.name}).to_bytes())
    with pytest.raises(HarnessError, match="not saved by a trial of this home"):
        load_trial(forged)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickle_beside_the_code_is_not_trusted(lab):
    torch.save({"model": {"weight": torch.ones(1)}, "note": Touches(lab.folder / "ran")}, lab.code / "theirs.pt")
    lab.write(
        "fits.py",
        "import harness, noisy\nwith harness.init() as context:\n"
        "    harness.Trainer(noisy.Noisy(context), context).fit(latest_checkpoint='theirs.pt')",
    )
    assert "trust_pickle=True" in lab.run("python fits.py", expect="ERROR").trial["message"]
    assert not (lab.folder / "ran").exists()


def test_names_and_values_stay_text(harness):
    forged = "a\x1b[2J\x9b\nharness: forged"
    (harness.code / "names.py").write_text(
        "import determined as det\nwith det.core.init() as core:\n"
        f"    core.train.report_metrics({forged!r}, 1, {{{forged!r}: {forged!r}}})\n"
        f"    core.train.report_validation_metrics(1, {{{forged!r}: 1}})\n"
        f"    core.alert({forged!r})"
    )
    outputs = [harness("run", harness.config("python names.py", name=forged, searcher={"metric": forged}))]
    for arguments in (["describe", 1, "--metrics"], ["metrics", 1], ["config", 1], ["label", "add", 1, forged]):
        outputs.append(harness("experiment", *arguments))
    outputs.append(harness("experiment", "delete", 1, expect=2))
    assert all("harness: forged" in output and "\nharness: forged" not in output for output in outputs)
    outputs.append(harness("experiment", "metrics", 1, "--csv"))
    assert all(output.replace("\n", "").isprintable() for output in outputs)


def test_a_trials_own_output_keeps_only_its_colours():
    assert printable_in_colour("\x1b[31mred\x1b[0m\t\x1b]0;title\x07") == "\x1b[31mred\x1b[0m\t\\x1b]0;title\\x07"
    assert one_line("é 猫\u202e\n") == "é 猫\\u202e\\n"


REPORTS_ITS_TOKEN = """
import os
import harness

token = os.environ["HF_TOKEN"]
for group in "training", "validation", f"on_{token}":
    harness.report({"loss": 0.25, "source": f"from {token}", f"loss_{token}": 0.5}, step=1, group=group)
"""


def test_no_command_shows_a_secret_that_was_reported_in_a_metric(harness):
    write(harness.code, {"reports.py": REPORTS_ITS_TOKEN})
    (harness.code / "reports.yaml").write_text(
        "entrypoint: python3 reports.py\n"
        "searcher: {name: single, metric: loss}\n"
        "environment: {environment_variables: [HF_TOKEN=hush_81LmXv02TbRw7c]}\n"
    )
    outputs = {"run": harness("run", harness.code / "reports.yaml")}
    harness("run", harness.config("noisy:Noisy", 1))
    for command in (
        "experiment metrics 1 --csv",
        "experiment describe 1 --metrics --json",
        "experiment list-trials 1 --json",
        "experiment diff 1 2 --json",
        "trial describe 1 --metrics",
    ):
        outputs[command] = harness(*command.split())
    assert [command for command, output in outputs.items() if SECRET in output] == []
    assert "0.25,from ********,0.5" in outputs["experiment metrics 1 --csv"]
