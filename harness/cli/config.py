"""`harness validate` and `harness preview-search`, which read experiment files and run nothing."""

from pathlib import Path

import click

from harness.cli.common import options
from harness.cli.render.output import echo, notice, print_json, print_table
from harness.config.loading import load_config, upgraded_values
from harness.config.problems import ConfigError
from harness.config.sections.brackets import HALVING
from harness.config.yaml.writer import write_yaml
from harness.errors import InputError
from harness.service.check.preview import preview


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


@click.command("preview-search")
@options.config_file
@options.overrides
@click.option("--epoch-length", type=click.IntRange(1), metavar="N", help="The batches in an epoch.")
@options.as_json
def preview_search(config: Path, overrides: tuple[str, ...], epoch_length: int | None, as_json: bool) -> None:
    """Show how many trials a search runs for how long, and what that costs. Nothing is run."""
    loaded = load_config(config, overrides)
    plan = preview(loaded, epoch_length)
    if as_json:
        print_json(plan)
        return
    unit, batches = plan["unit"], plan["total_batches"]
    rows = [(row["bracket"], row["trials"], row["length"], row["batches"]) for row in plan["plan"]]
    columns = 4 if batches and unit != "batches" else 3
    print_table(row[:columns] for row in [("Bracket", "Trials", unit.capitalize(), "Batches"), *rows])
    cost = f"{plan['total']:,} {unit}" + (f" ({batches:,} batches)" if columns == 4 else "")
    echo(f"\n{plan['trials']:,} {'trial' if plan['trials'] == 1 else 'trials'}, {cost}.")
    if loaded.searcher.name in HALVING:
        share = plan["total"] / plan["total_in_full"]
        echo(f"That is {share:.0%} of training all in full. A real run also passes early leaders, and costs more.")
    if unit == "epochs" and not batches:
        echo("For the cost in batches, add --epoch-length N.")
