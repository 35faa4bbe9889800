from pathlib import Path

import click

from harness.cli import options
from harness.cli.render.output import echo, print_json, print_table
from harness.config.loading import load_config
from harness.config.sections.brackets import HALVING
from harness.policy.search.preview import preview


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
    echo(f"\n{plan['trials']:,} trial{'s' * (plan['trials'] != 1)}, {cost}.")
    if loaded.searcher.name in HALVING:
        share = plan["total"] / plan["total_in_full"]
        echo(f"That is {share:.0%} of training all in full. A real run also passes early leaders, and costs more.")
    if unit == "epochs" and not batches:
        echo("For the cost in batches, add --epoch-length N.")
