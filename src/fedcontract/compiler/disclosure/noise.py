"""Which of the clients' values the server adds noise to, going by the server's steps.

Those steps run out of a site's sight, so this tells what the contract asks for, and no more.
"""

from __future__ import annotations

import math
import re
from collections.abc import Container, Mapping

import attrs

from fedcontract.compiler.disclosure import flow
from fedcontract.compiler.plan import Aggregate, Noise, Plan, Slot, Step

# An author declares a mechanism by a program's name, which is saved with the program. No Python
# function can have this name by accident. It holds the multiplier, the cohort's size and the clip.
NUMBER = r"(\d+(?:\.\d+)?(?:e[+-]\d+)?)"
MECHANISM_NAME = re.compile(rf"gaussian_mechanism\({NUMBER}, {NUMBER}, {NUMBER}\)")
_LONGEST_MECHANISM_NAME = 120


@attrs.frozen
class AddedNoise:
    """Gaussian noise that the server is to add. The multiplier is only the author's claim."""

    declared_multiplier: float | None


def draws_noise(plan: Plan) -> bool:
    """Whether the server draws noise, whatever it then does with it."""
    return any(isinstance(step.op, Noise) for step in plan.server_steps)


def noise_of(plan: Plan) -> dict[Slot, AddedNoise]:
    """The noise for each client value whose aggregate meets noise at the server."""
    noise, noised = dict[Slot, AddedNoise](), dict[Slot, AddedNoise]()
    from_clients = (private := flow.private_slots(plan)).copy()
    numbers = flow.known_numbers(plan)
    for item in flow.items_of(plan):
        if not from_clients.isdisjoint(item.reads):
            from_clients.update(item.outputs)
        if isinstance(item, Aggregate) or item.outputs[0].at_clients:
            continue
        if isinstance(item.op, Noise):
            noise[item.outputs[0]] = AddedNoise(_declared_multiplier(item))
        draws = {flow.size_of(slot): noise[slot] for slot in item.reads if slot in noise}
        totals = [slot for slot in item.reads if slot in from_clients and slot not in noise]
        # What a leaf does with a total and noise of the same size is taken to be adding them.
        if draws and totals and flow.operation_of(item) in ("add", "subtract", None):
            noised |= {x: draws[flow.size_of(x)] for x in totals if flow.size_of(x) in draws}
        elif draws and _keeps_noise(item, noise, numbers):
            noise |= dict.fromkeys(item.outputs, next(iter(draws.values())))
    return {slot: x for slot, x in flow.traced_back(plan, noised).items() if slot in private}


def _keeps_noise(step: Step, noise: Container[Slot], numbers: Mapping[Slot, float]) -> bool:
    """Whether a step only scales, shifts or reshapes the noise that it reads. A leaf may."""
    is_noise = [slot in noise for slot in step.inputs]
    match flow.operation_of(step):
        case "multiply":
            return not all(is_noise) and 0 not in map(numbers.get, step.inputs)
        case "divide":
            return not is_noise[1]
        case "subtract":
            return step.inputs[0] is not step.inputs[1]
        case "require":
            return is_noise[1]
        case other:
            return other in ("add", "negative", "reshape", None) or flow.keeps_value(step)


def _declared_multiplier(step: Step) -> float | None:
    names = (name[:_LONGEST_MECHANISM_NAME] for name in step.origin.names)
    multipliers = (float(x[1]) for x in map(MECHANISM_NAME.fullmatch, names) if x)
    return next(filter(math.isfinite, multipliers), None)
