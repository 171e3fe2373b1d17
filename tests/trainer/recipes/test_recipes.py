"""Each recipe from end to end, on very little data."""

import json
from dataclasses import replace

import numpy as np
import pytest

from callwarden.errors import InputError
from callwarden.model.bundle import Bundle
from callwarden_trainer.data.layouts import load
from callwarden_trainer.device import Device
from callwarden_trainer.evaluation.reference_models import TABLE_CLASSIFIERS, TRACE_CLASSIFIERS
from callwarden_trainer.networks.sequence import format_network_name, get_sequence_network, steps
from callwarden_trainer.networks.tabular import get_tabular_network
from callwarden_trainer.progress import Progress
from callwarden_trainer.recipes import experiment
from callwarden_trainer.recipes.experiment import keep_last_calls, run_experiment, subsample
from callwarden_trainer.recipes.papers import RECIPES
from callwarden_trainer.recipes.recipe import Arm, ExperimentConfig
from callwarden_trainer.search import OPTIMIZERS
from tests.support.in_process import invoke_cli
from tests.support.synthetic_table import LABEL_FLAGS

# A section that the recipe's report has in addition to the comparison.
EXPECTED_SECTIONS = {
    "ipso-lstm": "F1 by label",
    "goa-dbn": "The bottleneck as features",
    "iwo-slstm": "Search",
    "poa-bilstm": "SHAP values of every row",
    "trace": "On the workstation and on the device",
}


@pytest.fixture(scope="module")
def family_data(tmp_path_factory):
    """A directory with two families and no benign traces, as in Mal-API-2019."""
    directory = tmp_path_factory.mktemp("families")
    rng = np.random.default_rng(0)
    for family, typical_call in (("spy", "sendto"), ("worm", "connect")):
        (directory / family).mkdir()
        for index in range(30):
            (directory / family / f"{index}.txt").write_text(" ".join(rng.choice(["read", "write", typical_call], 40)))
    return directory


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.usefixtures("small_ensemble")
def test_recipe_writes_its_result_beside_the_claim(name, family_data, table_path, tmp_path, monkeypatch):
    """Only the first arm is trained. The others differ from it only in the names that the next test checks."""
    recipe = RECIPES[name]
    quick = replace(recipe.quick, last_call_count=20)
    monkeypatch.setitem(RECIPES, name, replace(recipe, arms=recipe.arms[:1], quick=quick))
    monkeypatch.setattr(steps, "_PRETRAINING_STEPS", 20)
    data_arguments = [family_data] if recipe.dataset_kind == "calls" else [table_path, *LABEL_FLAGS]

    output = invoke_cli("reproduce", name, *data_arguments, "-o", tmp_path, "--trials", 1, "--epochs", 3).stdout

    scores = json.loads((tmp_path / "results.json").read_text())["scores"]
    page = (tmp_path / "report.html").read_text()
    assert list(scores) == [recipe.arms[0].title, *recipe.reference_models]
    (system_scores,) = scores[recipe.arms[0].title]
    assert Bundle.load(tmp_path / f"{name}.cwb").manifest.scores["macro_f1"] == system_scores["macro_f1"] > 0.5
    for text in (output, page):
        assert recipe.claim in text
        assert f"{system_scores['macro_f1']:.4f}" in text
    assert f"<h2>{EXPECTED_SECTIONS[name]}</h2>" in page
    assert len(list(tmp_path.glob("*.png"))) == page.count("<svg") > 1


@pytest.mark.parametrize("name", RECIPES)
def test_recipe_uses_only_existing_names(name):
    recipe = RECIPES[name]
    reads_calls = recipe.dataset_kind == "calls"
    get_network = get_sequence_network if reads_calls else get_tabular_network
    assert set(recipe.reference_models) <= (TRACE_CLASSIFIERS if reads_calls else TABLE_CLASSIFIERS).keys()
    for arm in recipe.arms:
        assert arm.optimizer in {None, *OPTIMIZERS}
        search_space = get_network(format_network_name(arm.network, arm.steps or ())).search_space
        assert recipe.full.paper_hyperparameters.keys() <= search_space.defaults.keys()


def test_time_penalty_lowers_the_fitness_of_a_shared_trial(table):
    arms = [Arm("unpenalized", "cnn", "pso"), Arm("penalized", "cnn", "ipso", time_penalty=0.01)]
    recipe = replace(RECIPES["goa-dbn"], arms=arms, reference_models=())
    result = run_experiment(recipe, table, ExperimentConfig(trials=1, epochs=1, fold_count=2), 0, Progress(quiet=True))
    assert result.fitness_histories["penalized"][0] < result.fitness_histories["unpenalized"][0]
    assert result.evaluations["penalized"] == result.evaluations["unpenalized"]


def test_trials_run_in_a_jax_worker_on_a_gpu(table, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setattr(experiment, "select_search_device", lambda backend: Device("jax", ("Test GPU",)))
    monkeypatch.delattr(experiment, "InProcessExecutor")
    recipe = replace(RECIPES["goa-dbn"], arms=[Arm("searched", "mlp", "goa", ("z-score",))], reference_models=())
    result = run_experiment(recipe, table, ExperimentConfig(trials=1, epochs=3), 0, Progress(quiet=True))
    assert result.evaluations["searched"][0].macro_f1 > 0.5


def test_recipe_refuses_the_other_kind_of_data(data, table_path):
    with pytest.raises(InputError, match="goa-dbn reads a table"):
        invoke_cli("reproduce", "goa-dbn", data)
    with pytest.raises(InputError, match="ipso-lstm reads traces"):
        invoke_cli("reproduce", "ipso-lstm", table_path, *LABEL_FLAGS)


def test_subsample_is_stratified(table):
    assert np.bincount(subsample(table, 300).label_indexes).tolist() == [200, 50, 50]


def test_subsample_keeps_a_rare_label_whole(family_data):
    assert len(subsample(load(family_data), 10)) == 60


def test_only_the_last_calls_are_kept(data):
    dataset = load(data)
    for original, truncated in zip(dataset.traces, keep_last_calls(dataset, 20).traces, strict=True):
        assert truncated.threads[0].calls.tolist() == original.threads[0].calls[-20:].tolist()
