"""The settings of a run of `train`, gathered from its arguments."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fedcontract.fingerprints.functions import function_settings, plain
from fedcontract.fingerprints.settings import Settings, digest
from fedcontract.simulation.settings.data import data_settings
from fedcontract.simulation.settings.process import process_settings, release_settings
from fedcontract.simulation.settings.resuming import first_weights_settings, state_settings

if TYPE_CHECKING:
    from fedcontract.simulation.run import Run


def run_settings(run: Run, *, has_given_state: bool) -> Settings:
    """All that decides the numbers of a run that stands at its first state."""
    process, history, is_private = run.process, run.history, run.process.privacy is not None
    data = data_settings(run.source, "client_data", is_private=is_private)
    settings = {
        **release_settings(),
        "rounds": plain(run.rounds),
        "batch_size": plain(run.source.batch_size),
        "epochs": plain(run.source.epochs),
        "dropout_rate": plain(run.sampler.dropout_rate),
        **process_settings(process, "process"),
        **state_settings(process, history.state, history.weights),
        **data,
        **_evaluation_settings(run, data),
    }
    if has_given_state:
        settings |= first_weights_settings(history.weights)
    if run.source.batch_size is not None:
        settings["shuffle"] = bool(run.shuffle)
    if is_private:
        settings["delta"] = plain(run.delta)
    if run.context.has_fixed_noise:
        settings["noise_key.value"] = digest([run.context.derive(seed=0).secret()])
    for name, given in ("sampling", run.sampler.scheme), ("clients_per_round", run.sampler.size):
        if callable(given):
            settings |= function_settings(given, name)
    return settings


def cohort_settings(sampling: Any, rounds: int) -> Settings:
    """A list of cohorts may grow with the run, so only those that have run are a setting."""
    if isinstance(sampling, str) or callable(sampling) or len(sampling) < rounds:
        return {}
    return {"sampling.cohorts": digest(repr(list(map(str, x))) for x in sampling[:rounds])}


def _evaluation_settings(run: Run, training_data: Settings) -> Settings:
    evaluation, settings = run.evaluation, Settings()
    if evaluation.process is not None:
        settings |= process_settings(evaluation.process, "evaluation")
        if evaluation.source.data is run.source.data:
            settings |= {x.replace("client", "evaluation", 1): y for x, y in training_data.items()}
        else:
            is_private = run.process.privacy is not None
            settings |= data_settings(evaluation.source, "evaluation_data", is_private=is_private)
    if evaluation.centrally is not None:  # What it reads is often a clock or a best score.
        path = "central_evaluation.code"
        settings[path] = function_settings(evaluation.centrally, "central_evaluation")[path]
    return settings
