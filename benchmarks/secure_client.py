"""What the four steps of a secure sum of 100,000 values cost one client, by the cohort's size.

Only the client and its neighbours are made, with certificates. The time is processor time.
"""

import statistics
import tempfile
import time

import numpy as np

import fedcontract as fc
from fedcontract.deploy import federation_pb2 as pb
from fedcontract.deploy.secure import graph
from fedcontract.deploy.secure.masker import Masker

SUM, COHORTS = pb.SumId(call="benchmark"), [100, 1_000, 10_000, 100_000, 1_000_000]


def cost(cohort, credentials):
    """Seconds, and the bytes of the protocol's messages in both directions."""
    names = [str(number) for number in range(graph.shape_for(cohort).degree + 1)]
    neighbours = [Masker(SUM, name, credentials[name]).keys() for name in names[1:]]
    share = pb.Share(sum=SUM, cohort_size=cohort, neighbours=neighbours)
    unmask = pb.Unmask(sum=SUM, survivors=names, survivor_count=cohort)

    start = time.process_time()
    client = Masker(SUM, "0", credentials["0"])
    keys, letters = client.keys(), client.share(share)
    # Its own letters stand in for its neighbours', since opening costs the same if it fails.
    client.mask(np.zeros(100_000, np.uint64), letters)
    shares = client.unmask(unmask)
    seconds = time.process_time() - start
    return seconds, sum(x.ByteSize() for x in (keys, share, letters, letters, unmask, shares))


with tempfile.TemporaryDirectory() as folder:
    authority = fc.deploy.Authority(folder)
    ids = map(str, range(graph.shape_for(max(COHORTS)).degree + 1))
    issued = {name: fc.deploy.Credentials.load(authority.issue_client(name)) for name in ids}
    for size in COHORTS:
        times, sizes = zip(*(cost(size, issued) for _ in range(5)), strict=True)
        print(
            f"{size:,} clients: {graph.shape_for(size).degree} neighbours, "
            f"{1000 * statistics.median(times):.0f} ms, {sizes[0] / 1000:.0f} kB"
        )
