"""Runs on virtual clients, in this machine's processes or on Ray."""

from fedcontract.flower.simulation.app import run_simulation, start_simulation

__all__ = ["run_simulation", "start_simulation"]
