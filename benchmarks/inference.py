"""Callwarden's networks beside the stock path, on one thread: `python -m benchmarks.inference`.

The stock path is what Keras and TFLite give with no further work: an embedding of 128 and an LSTM of 128 over 500
calls, one window at a time, with the converter's default quantization. It has the same weights as the `lstm` bundle
and the same overlap of windows, and only its interpreter is timed.
"""

import contextlib
import io
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.publishing import publish_table
from benchmarks.sample_data import write_sample_data
from callwarden.diagnostics.bench.scoring import measure_interpreter_rate, measure_pipeline_rate
from callwarden.model.interpreter import Interpreter, get_runtime_name, suppress_native_stderr
from callwarden_trainer.backend import keras
from callwarden_trainer.data.layouts import load
from callwarden_trainer.export.detector import create_bundle
from callwarden_trainer.fit import fit
from callwarden_trainer.networks.sequence import SEQUENCE_NETWORKS
from callwarden_trainer.tasks.sequence_classifier import SequenceClassifierTask
from callwarden_trainer.training import Plan, train

ROUND_COUNT = 5
ROUND_SECONDS = 1.0
HEADERS = ["Millions of calls a second", "Quantization", "Interpreter alone", "Ring to verdict"]
TITLES = {
    "labelled": "The default with labels: `edge` and its review",
    "baseline": "The default without: a baseline and its review",
}


def convert_stock_model(network):
    windows = keras.Input((network.window.length,), batch_size=1, dtype="int32")
    embedding = keras.layers.Embedding(network.embedding.input_dim, network.embedding.output_dim)
    model = keras.Model(windows, keras.layers.LSTM(network.lstm.units)(embedding(windows)))
    model.set_weights(network.get_weights())
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    with suppress_native_stderr(), contextlib.redirect_stdout(io.StringIO()):
        return converter.convert()


def measure_stock_rate(interpreter, windows, stride):
    """Returns calls per second."""
    call_count = 0
    start_time = time.perf_counter()
    while (elapsed := time.perf_counter() - start_time) < ROUND_SECONDS:
        call_count += len(interpreter.predict(windows)) * stride
    return call_count / elapsed


def compare_rates(stock_content, bundles):
    """Returns the rows of the table. Only `lstm` has the stock path's weights, so only it gets ratios."""
    stock_interpreter = Interpreter(stock_content)
    lstm_spec = bundles["lstm"].labelled
    window = lstm_spec.window
    windows = np.random.default_rng(0).integers(2, len(lstm_spec.calls), (16, window.length), np.uint16)
    lstm_outputs = Interpreter.from_bundle(bundles["lstm"], lstm_spec.model).predict(windows)
    difference = np.abs(stock_interpreter.predict(windows) - lstm_outputs).mean()
    print(f"{get_runtime_name()}; the stock and Callwarden LSTMs' outputs differ by {difference:.4f} on average\n")

    stock_rates = []
    rates = defaultdict(list)
    for _ in range(ROUND_COUNT):  # interleaved, so that a slow period of the machine affects all alike
        stock_rates.append(measure_stock_rate(stock_interpreter, windows, window.stride))
        for name, bundle in bundles.items():
            interpreter_rate = measure_interpreter_rate(bundle, ROUND_SECONDS)
            rates[name].append((interpreter_rate, measure_pipeline_rate(bundle, ROUND_SECONDS)))
    stock_rate = statistics.median(stock_rates)
    rows = [["Stock path", "dynamic", f"{stock_rate / 1e6:.3g}", None]]
    for name, bundle in bundles.items():
        cells = [
            f"{rate / 1e6:.3g} ({rate / stock_rate:.1f}x)" if name == "lstm" else f"{rate / 1e6:.3g}"
            for rate in np.median(rates[name], axis=0)
        ]
        quantization = bundle.manifest.detectors[0].model.variants[0].quantization
        rows.append([TITLES.get(name, f"`{name}`"), quantization, *cells])
    return rows


def main():
    with tempfile.TemporaryDirectory() as directory:
        data = load(write_sample_data(Path(directory)))
    bundles = {
        "baseline": train(data.benign, Plan(epochs=1)).bundle,
        "labelled": train(data, Plan(epochs=1)).bundle,
    }
    assert all(bundle.manifest.detectors[0].review for bundle in bundles.values())
    split = data.split(0)
    for name in SEQUENCE_NETWORKS:
        task = SequenceClassifierTask(name, split.train, split.validation)
        hyperparameters = task.search_space.defaults
        model = fit(task, hyperparameters, epochs=1, seed=0).model
        bundles[name] = create_bundle([task.export(model, hyperparameters)])
        if name == "lstm":
            stock_content = convert_stock_model(model.network)

    # In a new process, since training changes how the C library allocates memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        rows = executor.submit(compare_rates, stock_content, bundles).result()
    publish_table("inference", HEADERS, rows, is_timed=True)


if __name__ == "__main__":
    main()
