"""A client's side of a secure sum: four steps, in order, each once."""

from __future__ import annotations

import hashlib
import secrets

from fedcontract.audit.admission import admit_cohort
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.credentials import Credentials
from fedcontract.deploy.failures import TaskRefused
from fedcontract.deploy.secure import crypto, graph, sharing
from fedcontract.deploy.secure.sharing import SECRET_BYTES, SHARE_BYTES
from fedcontract.types.parts import Array


class Masker:
    """One client's part in one secure sum, which ends if the client refuses any step.

    The secrets come from the operating system, and are never stored. The client's own mask comes
    off only in a sum of `min_cohort` clients or more.
    """

    def __init__(
        self, sum_id: pb.SumId, client_id: str, credentials: Credentials | None, min_cohort: int = 1
    ) -> None:
        self.sum_id, self._id, self._credentials = sum_id, client_id, credentials
        self._min_cohort = min_cohort
        self._context = crypto.context_of(sum_id)
        self._letter_key, self._mask_key, self._seed = (
            secrets.token_bytes(SECRET_BYTES) for _ in range(3)
        )
        self._expected: str | None = "share"
        self._peers: dict[str, pb.Keys] = {}
        self._letter_secrets: dict[str, bytes] = {}
        # By owner: the share of its seed, and then that of its mask key.
        self._held: dict[str, bytes] = {}
        self.cohort_size = 0

    def keys(self) -> pb.Keys:
        """This client's public keys for the sum."""
        keys = pb.Keys(
            client=self._id,
            letter_key=crypto.public_key(self._letter_key),
            mask_key=crypto.public_key(self._mask_key),
            seed_sha256=hashlib.sha256(self._seed).digest(),
            min_cohort=min(self._min_cohort, graph.LARGEST_COHORT + 1),
        )
        crypto.sign(keys, self._context, self._credentials)
        return keys

    def share(self, task: pb.Share) -> pb.Letters:
        """A letter to each neighbour, with its shares of this client's two secrets."""
        self._begin("share")
        if not graph.SMALLEST_COHORT <= task.cohort_size <= graph.LARGEST_COHORT:
            raise TaskRefused(f"A secure sum cannot have {task.cohort_size:,} clients.")
        self.cohort_size, shape = task.cohort_size, graph.shape_for(task.cohort_size)
        self._check_min_cohort(task.cohort_size)
        if graph.guards_seed(task.cohort_size, self._min_cohort) and not task.knows_min_cohort:
            raise TaskRefused(
                "The server's release of fedcontract cannot keep to this client's min_cohort "
                "if others drop out of a secure sum. Upgrade the server."
            )
        self._peers = {keys.client: keys for keys in task.neighbours}
        if not len(task.neighbours) == len(self._peers.keys() - {self._id}) == shape.degree:
            raise TaskRefused(f"In this cohort, a client has {shape.degree} distinct neighbours.")
        for peer, keys in self._peers.items():
            try:
                crypto.check(keys, self._context, self._credentials)
                self._letter_secrets[peer] = crypto.agreed(self._letter_key, keys.letter_key)
            except ValueError as error:
                raise TaskRefused(f"The neighbour {peer!r:.100} is not genuine. {error}") from None
        holders = sorted([self._id, *self._peers])
        seed_threshold = graph.seed_threshold(task.cohort_size, self._min_cohort)
        seeds = sharing.split(self._seed, len(holders), seed_threshold)
        mask_keys = sharing.split(self._mask_key, len(holders), shape.threshold)
        texts = {x: a + b for x, a, b in zip(holders, seeds, mask_keys, strict=True)}
        self._held[self._id] = texts.pop(self._id)
        self._expected = "mask"
        return pb.Letters(
            sealed={
                peer: crypto.seal(text, self._letter_secrets[peer], self._context, self._id, peer)
                for peer, text in texts.items()
            }
        )

    def mask(self, vector: Array, letters: pb.Letters) -> None:
        """Mask a vector in place, with each neighbour that has sent a letter."""
        self._begin("mask")
        self._check_enough([self._id, *letters.sealed], {self._id, *self._peers})
        crypto.add_own_mask(vector, self._seed, self._context)
        for peer, letter in letters.sealed.items():
            shared = crypto.agreed(self._mask_key, self._peers[peer].mask_key)
            crypto.add_pair_mask(vector, shared, self._context, self._id, peer)
            secret = self._letter_secrets[peer]
            self._held[peer] = crypto.unseal(letter, secret, self._context, peer, self._id)
        self._expected = "unmask"

    def unmask(self, task: pb.Unmask) -> pb.Shares:
        """Shares of the survivors' seeds, and of the mask keys of those that dropped out."""
        self._begin("unmask")
        if both := sorted(set(task.survivors).intersection(task.dropped)):
            raise TaskRefused(f"The server asks for both kinds of share of {both[0]!r:.100}.")
        if self._id not in task.survivors or not set(task.dropped) <= self._held.keys():
            raise TaskRefused("The server asks for a share that this client must keep, or lacks.")
        self._check_enough(list(task.survivors), set(self._held))
        most = self.cohort_size - (len(self._peers) + 1 - len(task.survivors))
        if not graph.fewest_survivors(self.cohort_size) <= task.survivor_count <= most:
            raise TaskRefused("Too few clients are left, or the server miscounts them.")
        self._check_min_cohort(task.survivor_count)
        return pb.Shares(
            by_owner={owner: self._held[owner][:SHARE_BYTES] for owner in task.survivors}
            | {owner: self._held[owner][SHARE_BYTES:] for owner in task.dropped},
            seed=self._seed if graph.guards_seed(self.cohort_size, self._min_cohort) else b"",
        )

    def _check_min_cohort(self, size: int) -> None:
        admit_cohort(self._min_cohort, size=size, place="a secure sum")

    def _begin(self, step: str) -> None:
        expected, self._expected = self._expected, None
        if step != expected:
            raise TaskRefused("A secure sum's steps come in order, and each only once.")

    def _check_enough(self, named: list[str], known: set[str]) -> None:
        threshold = graph.shape_for(self.cohort_size).threshold
        if len(known.intersection(named)) != len(named):
            raise TaskRefused("The server names a client twice, or one that is no neighbour.")
        if len(named) < threshold:
            raise TaskRefused(f"Only {len(named)} are left here, and the threshold is {threshold}.")
