from pathlib import Path

import click

from harness.cli import options
from harness.cli.render.output import echo, notice, print_json
from harness.config.loading import load_config, upgraded_values
from harness.config.problems import ConfigError
from harness.config.yaml.writer import write_yaml
from harness.errors import InputError


@click.command()
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True, type=options.PATH)
@options.overrides
@click.option("--upgrade", is_flag=True, help="Print the file in today's form, without its comments.")
@options.as_json
def validate(configs: tuple[Path, ...], overrides: tuple[str, ...], upgrade: bool, as_json: bool) -> int:
    """Check experiment files, and list everything that is wrong with them."""
    if upgrade:
        if len(configs) > 1 or as_json:
            raise InputError("--upgrade prints one file as YAML. Give one CONFIG, and no --json.")
        echo(write_yaml(upgraded_values(configs[0], overrides, notice)), nl=False)
        return 0
    results = []
    for path in configs:
        notices: list[str] = []
        try:
            config, problems = load_config(path, overrides, notices.append).as_shown(), []
            if not as_json:
                for text in notices:
                    notice(f"{path}: {text}")
                echo(f"{path}: valid")
        except ConfigError as error:
            config, problems = None, error.problems
            if not as_json:
                echo(str(error), err=True)
        errors = [
            {"source": p.place.source, "line": p.place.line, "key": p.key, "message": p.message} for p in problems
        ]
        results.append({"file": str(path), "valid": not errors, "errors": errors, "notices": notices, "config": config})
    if as_json:
        print_json(results)
    return 0 if all(result["valid"] for result in results) else ConfigError.exit_code
