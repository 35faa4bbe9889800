from pathlib import Path

import click

from harness.cli import options
from harness.cli.output import print_json
from harness.config.loading import load_config
from harness.config.problems import ConfigError


@click.command()
@click.argument("configs", metavar="CONFIG...", nargs=-1, required=True, type=options.PATH)
@options.overrides
@options.as_json
def validate(configs: tuple[Path, ...], overrides: tuple[str, ...], as_json: bool) -> int:
    """Check experiment files, and list everything that is wrong with them."""
    results = []
    for path in configs:
        try:
            config, problems = load_config(path, overrides).as_shown(), []
            if not as_json:
                click.echo(f"{path}: valid")
        except ConfigError as error:
            config, problems = None, error.problems
            if not as_json:
                click.echo(str(error), err=True)
        errors = [
            {"source": p.place.source, "line": p.place.line, "key": p.key, "message": p.message} for p in problems
        ]
        results.append({"file": str(path), "valid": not errors, "errors": errors, "config": config})
    if as_json:
        print_json(results)
    return 0 if all(result["valid"] for result in results) else ConfigError.exit_code
