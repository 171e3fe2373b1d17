"""The papers' recipes in their quick setting, on the public sets in $CALLWARDEN_DATA: `python -m benchmarks.papers`.

It runs `callwarden reproduce`, for about 40 minutes of one core in all, and reads each run's results.json.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.publishing import publish_table
from benchmarks.sample_data import CALLWARDEN
from benchmarks.tables import TABLE_TITLES, TABLES, get_children_cpu_seconds
from callwarden_trainer.recipes.papers import RECIPES

DATASET_TITLES = TABLE_TITLES | {"malapi": "Mal-API subset"}
DATASETS_BY_RECIPE = {
    "ipso-lstm": ("malapi",),
    "goa-dbn": TABLES,
    "iwo-slstm": TABLES[:2],
    "poa-bilstm": TABLES,
    "trace": TABLES,
}


def run_recipe(recipe_name, data_path, output_directory):
    """Returns its results.json, with the run's CPU time as `cpu_seconds`."""
    start_seconds = get_children_cpu_seconds()
    command = [*CALLWARDEN, "reproduce", recipe_name, data_path, "-o", output_directory]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr)
    cpu_seconds = get_children_cpu_seconds() - start_seconds
    click.echo(f"{recipe_name} on {data_path.name}: {cpu_seconds:.0f} CPU seconds", err=True)
    return json.loads((output_directory / "results.json").read_text()) | {"cpu_seconds": cpu_seconds}


def get_report_column(result, table_title, header):
    """Returns a column of one of the report's tables, keyed by the first cell of each row."""
    headers, *rows = result["tables"][table_title]
    return {row[0]: row[headers.index(header)] for row in rows}


def publish_summary(results):
    rows = []
    for recipe_name, results_by_dataset in results.items():
        recipe = RECIPES[recipe_name]
        for index, (dataset_title, result) in enumerate(results_by_dataset.items()):
            (system,) = result["scores"][recipe.arms[0].title]
            (trees,) = result["scores"][recipe.reference_models[0]]
            figures = [f"{figure:.4f}" for figure in (system["accuracy"], system["macro_f1"], trees["macro_f1"])]
            rows.append([None if index else f"`{recipe_name}`", dataset_title, *figures, round(result["cpu_seconds"])])
    headers = ["Recipe", "Data", "Accuracy", "Macro-F1", "Trees' macro-F1", "CPU seconds"]
    publish_table("papers", headers, rows, is_complete=results.keys() == RECIPES.keys(), is_timed=True)


def publish_ablations(results_by_dataset):
    (result,) = results_by_dataset.values()
    scores, claims = (get_report_column(result, "Results", header) for header in ("Macro-F1", "The paper"))
    rows = [[title, score, claims[title]] for title, score in scores.items()]
    publish_table("papers-ipso-lstm", ["Model", "Macro-F1", "The paper"], rows)


def publish_macro_f1(name, table_title, results_by_dataset):
    """Publishes the macro-F1 of each row of the report's table `table_title`, with a column for each data set."""
    columns = [get_report_column(result, table_title, "Macro-F1") for result in results_by_dataset.values()]
    rows = [[title, *(column[title] for column in columns)] for title in columns[0]]
    publish_table(name, ["Macro-F1", *results_by_dataset], rows)


@click.command(help=__doc__)
@click.argument("recipe_names", nargs=-1, type=click.Choice(list(DATASETS_BY_RECIPE)))
@click.option("--output", type=click.Path(path_type=Path), help="Keep the recipes' reports in this directory.")
def main(recipe_names, output):
    if "CALLWARDEN_DATA" not in os.environ:
        print("Skipped: this needs the public sets unpacked in $CALLWARDEN_DATA. docs/papers.md says where they are.")
        return
    results = {recipe_name: {} for recipe_name in recipe_names or DATASETS_BY_RECIPE}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for recipe_name, results_by_dataset in results.items():
            for name in DATASETS_BY_RECIPE[recipe_name]:
                data_path = Path(os.environ["CALLWARDEN_DATA"], name)
                output_directory = Path(output or temporary_directory, f"{recipe_name}-{name}")
                results_by_dataset[DATASET_TITLES[name]] = run_recipe(recipe_name, data_path, output_directory)
    publish_summary(results)
    if "ipso-lstm" in results:
        publish_ablations(results["ipso-lstm"])
    if "goa-dbn" in results:
        publish_macro_f1("papers-goa-dbn", "The bottleneck as features", results["goa-dbn"])
    if "trace" in results:
        publish_macro_f1("papers-trace", "On the workstation and on the device", results["trace"])


if __name__ == "__main__":
    main()
