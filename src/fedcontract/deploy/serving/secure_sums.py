"""The server's side of a secure sum. It passes letters on, and learns only the total."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Callable, Mapping
from typing import IO, Any

from google.protobuf.message import DecodeError

from fedcontract.audit.policy import PolicyError
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.failures import blamed
from fedcontract.deploy.payloads import Payload, PayloadError
from fedcontract.deploy.secure import crypto, graph, sharing
from fedcontract.deploy.secure.sharing import SECRET_BYTES, SHARE_BYTES
from fedcontract.deploy.serving.gathering import Gatherer
from fedcontract.deploy.serving.tasks import Assignment
from fedcontract.executors.remote import rule_of
from fedcontract.executors.turnout import Turnout
from fedcontract.types.parts import Array

_LARGEST_KEYS = 2**13
_LARGEST_ANSWER = 2**16
_LETTER_BYTES = 2 * SHARE_BYTES + 16

Failures = dict[str, Exception]


class Coordinator:
    """Leads one secure sum among the clients that the turnout has left.

    Until shares are asked for, every vector is still masked. So if a sum loses too many clients
    before that, the others start again with new keys. Afterwards, the call is broken off.
    """

    def __init__(
        self, sum_id: pb.SumId, turnout: Turnout, tasks: Gatherer, credentials: Credentials | None
    ) -> None:
        self._sum_id, self._tasks, self._credentials = sum_id, tasks, credentials
        self._turnout, self._invited = turnout, len(turnout.left)
        self._context = crypto.context_of(sum_id)
        self._keys: dict[str, pb.Keys] = {}
        self._neighbours: dict[str, list[str]] = {}
        self._letters: dict[str, pb.Letters] = {}
        self._given_seeds: dict[str, bytes] = {}

    @property
    def cohort_size(self) -> int:
        """How many clients have given their keys."""
        return len(self._keys)

    def collect_keys(self) -> None:
        """Ask each client for its public keys."""

        def take(client: str, keys: pb.Keys) -> None:
            if keys.client != client:
                raise ValueError("The keys name another client.")
            crypto.check(keys, self._context, self._credentials)
            for public in (keys.letter_key, keys.mask_key):  # One bad key would stop all peers.
                crypto.agreed(secrets.token_bytes(SECRET_BYTES), public)
            self._keys[client] = keys

        self._check_enough()
        tasks = {client: pb.Task(advertise=self._sum_id) for client in self._turnout.left}
        self._turnout.leave_out(self._ask(tasks, pb.Keys, take, _LARGEST_KEYS))
        self._check_enough()

    def collect_letters(self) -> None:
        """Draw the graph, and have each client share its secrets among its neighbours."""

        def take(client: str, letters: pb.Letters) -> None:
            sizes = {peer: len(letter) for peer, letter in letters.sealed.items()}
            if sizes != dict.fromkeys(self._neighbours[client], _LETTER_BYTES):
                raise ValueError("The answer does not have one letter for each neighbour.")
            self._letters[client] = letters

        self._neighbours = graph.neighbours_in(list(self._keys))
        tasks = {}
        for client, peers in self._neighbours.items():
            keys = [self._keys[peer] for peer in peers]
            share = pb.Share(
                sum=self._sum_id,
                cohort_size=self.cohort_size,
                neighbours=keys,
                knows_min_cohort=True,
            )
            tasks[client] = pb.Task(share=share)
        self._turnout.leave_out(self._ask(tasks, pb.Letters, take))
        self._check_enough()

    def letters_to(self, client: str) -> pb.Letters:
        """The letters for a client, by sender."""
        senders = (peer for peer in self._neighbours[client] if peer in self._letters)
        return pb.Letters(sealed={peer: self._letters[peer].sealed[client] for peer in senders})

    def unmask(self, total: Array) -> None:
        """Take the masks off the total of the survivors' vectors, in place."""
        self._check_enough()
        self._check_min_cohorts()
        counted = set(self._turnout.left)
        shares, failures = self._collect_shares(counted)
        if "min_cohort" in map(rule_of, failures.values()):  # Its keys did not say so.
            reason = f"A client refuses to be in a sum of only {len(counted):,}."
            self._turnout.break_off(reason, failures)
        for owner in self._letters:
            peers = counted.intersection(self._neighbours[owner])
            secret = self._recovered(owner, shares[owner], is_seed=owner in counted)
            if (
                owner in counted
                and hashlib.sha256(secret).digest() == self._keys[owner].seed_sha256
            ):
                crypto.add_own_mask(total, secret, self._context, -1)
            elif owner not in counted and crypto.public_key(secret) == self._keys[owner].mask_key:
                for peer in peers:
                    shared = crypto.agreed(secret, self._keys[peer].mask_key)
                    crypto.add_pair_mask(total, shared, self._context, owner, peer)
            else:
                reason = "Too few sound shares came back to unmask the sum."
                self._turnout.break_off(reason, failures)
        self._turnout.could_be_subtracted = True

    def _check_enough(self) -> None:
        left, fewest = len(self._turnout.left), graph.fewest_survivors(self.cohort_size)
        if left < fewest:
            if left < self._invited:
                self._turnout.start_again()
            self._turnout.break_off(f"This secure sum needs {fewest} clients, and has {left}.")

    def _check_min_cohorts(self) -> None:
        left, failures = len(self._turnout.left), Failures()
        for client in self._turnout.left:
            if (least := self._keys[client].min_cohort) > left:
                reason = f"It joins no sum of fewer than {least:,} clients, and {left:,} are left."
                failures[client] = blamed(PolicyError("min_cohort", "a secure sum", reason))
        if failures:
            self._turnout.leave_out(failures)
            self._turnout.start_again()

    def _collect_shares(self, counted: set[str]) -> tuple[dict[str, dict[str, bytes]], Failures]:
        """Ask the survivors for shares. It returns them by owner and holder, and who failed."""
        shares: dict[str, dict[str, bytes]] = {owner: {} for owner in self._letters}

        def held_by(client: str) -> list[str]:
            return [owner for owner in (client, *self._neighbours[client]) if owner in shares]

        def take(client: str, given: pb.Shares) -> None:
            if len(given.seed) == SECRET_BYTES:
                self._given_seeds[client] = given.seed
            for owner in held_by(client):
                if len(share := given.by_owner.get(owner, b"")) == SHARE_BYTES:
                    shares[owner][client] = share

        tasks = {
            client: pb.Task(
                unmask=pb.Unmask(
                    sum=self._sum_id,
                    survivors=[owner for owner in held_by(client) if owner in counted],
                    dropped=[owner for owner in held_by(client) if owner not in counted],
                    survivor_count=len(counted),
                )
            )
            for client in counted
        }
        return shares, self._ask(tasks, pb.Shares, take)

    def _recovered(self, owner: str, shares: Mapping[str, bytes], *, is_seed: bool) -> bytes:
        if owner in self._given_seeds:
            return self._given_seeds[owner]
        threshold = graph.shape_for(self.cohort_size).threshold
        if is_seed:
            threshold = graph.seed_threshold(self.cohort_size, self._keys[owner].min_cohort)
        holders = enumerate(sorted([owner, *self._neighbours[owner]]))
        given = [(position, shares[holder]) for position, holder in holders if holder in shares]
        return sharing.combine(dict(given[:threshold]))

    def _ask(
        self,
        tasks: Mapping[str, pb.Task],
        kind: Any,
        take: Callable[[str, Any], None],
        limit: int = _LARGEST_ANSWER,
    ) -> Failures:
        def parse(client: str, answer: IO[bytes]) -> None:
            answer.seek(0)
            try:
                take(client, kind.FromString(answer.read()))
            except (DecodeError, ValueError) as error:
                raise PayloadError(str(error)) from error

        assignments = {client: Assignment(task, Payload(), limit) for client, task in tasks.items()}
        return self._tasks.gather(assignments, parse)
