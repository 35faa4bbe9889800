"""Arguments that several commands take."""

from pathlib import Path

import click

ID = click.IntRange(1, 2**63 - 1)
ID.name = "id"
PATH = click.Path(path_type=Path, readable=False)  # The code that opens the path gives a better error.
PATH_OR_URL = click.Path(readable=False)  # It stays text, since a Path would drop one of a URL's two slashes.

experiment_id = click.argument("experiment_id", type=ID)
trial_id = click.argument("trial_id", type=ID)
config_file = click.argument("config", type=PATH)
optional_config_file = click.argument("config", type=PATH, required=False)
code_folder = click.argument("code", metavar="[DIR]", required=False, type=click.Path(path_type=Path))
overrides = click.option(
    "--config", "overrides", metavar="KEY=VALUE", multiple=True, help="Set a config key, as in hyperparameters.lr=0.01."
)
config_overlay = click.option("--config-file", type=PATH, metavar="FILE", help="Set the keys that this YAML file has.")
paused = click.option("--paused", is_flag=True, help="Leave it for `activate` to start.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
with_metrics = click.option("--metrics", "with_metrics", is_flag=True, help="Include every report of metrics.")
trust_pickle = click.option("--trust-pickle", is_flag=True, help="Load pickled objects, which can run any code.")
as_csv = click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
yes = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
includes = click.option(
    "-i", "--include", "includes", type=PATH, multiple=True, metavar="PATH", help="Add a file or folder to the code."
)
head = click.option("--head", type=click.IntRange(0), metavar="N", help="Only the first N lines.")
tail = click.option("--tail", type=click.IntRange(0), metavar="N", help="Only the last N lines so far.")
follow = click.option("-f", "--follow", is_flag=True, help="Keep printing until it stops running.")
rank = click.option("--rank-id", "rank", type=click.IntRange(0), metavar="N", help="Only the lines of this rank.")
