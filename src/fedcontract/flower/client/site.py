"""A site that runs an app which it has installed, as far as its policy allows."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from fedcontract.audit import admission
from fedcontract.audit.policy import ANY, Policy, PolicyError
from fedcontract.deploy.client import run_client
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.participation.states import StateError, States
from fedcontract.deploy.protocol import Limits
from fedcontract.flower import contracts
from fedcontract.flower.app import Context
from fedcontract.flower.client.node import answer
from fedcontract.flower.clientapp import ClientApp
from fedcontract.flower.common.logger import logger, showing_progress
from fedcontract.flower.wire.covers import Order, covered, uncovered
from fedcontract.flower.wire.envelopes import ENVELOPE, NOTHING, Envelope
from fedcontract.flower.wire.state import decode_state, encode_state
from fedcontract.ir import files
from fedcontract.tracing.computation import closed_body

_TYPES = list(ENVELOPE)
_UNCHECKED = "An app reads its own files, and its replies leave as they are, one site's at a time."
# Each rule that would promise more than an app can keep to, and its value when it is not set.
_CANNOT_HOLD = {
    "max_epsilon": None,
    "require_secure_aggregation": False,
    "only_record_sums": False,
    "columns": None,
}


def check_policy(policy: Policy, app: contracts.AppName) -> None:
    """Refuse a policy under which the app cannot run, and say which lines it lacks."""
    place = f"the app {app.name}"
    for rule in (x for x, unset in _CANNOT_HOLD.items() if getattr(policy, x) != unset):
        reason = f"{_UNCHECKED} So a site that has this rule must not run one."
        raise PolicyError(rule, place, reason)
    if policy.min_cohort > 1:
        raise PolicyError("min_cohort", place, f"{_UNCHECKED} So its cohort is 1.")
    lines = {x: "true" for x in ("allow_as_is", "allow_variable_size") if not getattr(policy, x)}
    if policy.python_leaves.isdisjoint((app.leaf, ANY)):
        names = sorted({*policy.python_leaves, app.leaf})
        lines = {"python_leaves": json.dumps(names, ensure_ascii=False), **lines}
    if lines:
        raise ValueError(
            f"This site's policy does not allow {place}. {_UNCHECKED} To allow that, put these "
            "lines in the file that you give as --policy:"
            + "".join(f"\n  {rule} = {value}" for rule, value in lines.items())
        )
    admission.admit(policy, files.write(closed_body(app.contract)).SerializeToString())


@attrs.frozen(eq=False)
class Site:
    """An installed app. `checked` makes its run config from the server's, or raises."""

    name: contracts.AppName
    client_app: ClientApp
    node_config: Mapping[str, Any]
    checked: Callable[[Mapping[str, Any]], dict[str, Any]] = dict

    def serve(
        self,
        address: str,
        *,
        client_id: str,
        policy: Policy,
        work_dir: Path | None = None,
        limits: Limits | None = None,
        **options: Any,
    ) -> None:
        """Answer a server until it dismisses the site. The options are those of `run_client`."""
        limits, node_id = limits or Limits(), contracts.node_id_of(client_id)
        states = States(work_dir and work_dir.absolute() / "states", limits.max_payload_bytes)

        def flower_app(instructions: Envelope) -> Envelope:
            return self._answer(instructions, node_id, states)

        options |= {"client_id": client_id, "work_dir": work_dir, "limits": limits}
        functions = {self.name.leaf: flower_app}
        try:
            with showing_progress():
                run_client(
                    address, policy=policy, functions=functions, check=self._check, **options
                )
        except PolicyError as error:  # The policy allows this app, so the server runs another.
            raise ValueError(f"{error}\n  {self._mismatch('something else')}") from error
        except TaskRefused as error:
            raise ValueError(str(error)) from error

    def _check(self, contract: str) -> None:
        if contract != str(self.name):
            raise TaskRefused(self._mismatch(f"{contract!r:.200}"))

    def _mismatch(self, theirs: str) -> str:
        return (
            f"The server runs {theirs}, but this site has the app {str(self.name)!r}. "
            "Install the same app and version at both ends."
        )

    def _answer(self, instructions: Envelope, node_id: int, states: States) -> Envelope:
        try:
            envelope, cover = uncovered(instructions)
            order = Order(**cover)
            run_config = self.checked(order.run_config)
        except (TypeError, ValueError) as error:
            raise TaskRefused(f"The call does not fit this site's app. {error}") from error
        before = self._state(order.state, states)
        states.delete([self._name_of(token) for token in order.obsolete])
        context = Context(
            order.run_id, node_id, dict(self.node_config), decode_state(before), run_config
        )
        try:
            reply = answer(self.client_app, order.method, envelope, context, order.server_round)
            after = encode_state(context.state, "context.state")
        except Exception:  # The server may be told only the type, so the site needs the rest.
            logger.exception("The app failed.")
            raise
        is_new = after.fields != before.fields or list(after.attachments) != list(
            before.attachments
        )
        if is_new:
            states.store(self._name_of(order.next_state), contracts.parts_of(after), _TYPES)
        return covered(reply, {"has_new_state": is_new})

    def _state(self, token: int, states: States) -> Envelope:
        if not token:
            return NOTHING
        try:
            tensors, fields, attachments = states.load(self._name_of(token), _TYPES)
        except StateError as error:
            raise TaskRefused(f"This site has lost the run's context.state. {error}") from error
        return Envelope(list(tensors), fields.item(), list(attachments))

    def _name_of(self, token: int) -> str:
        """No token can name the state of another app, or of a contract."""
        return f"{token} of {self.name.leaf}"
