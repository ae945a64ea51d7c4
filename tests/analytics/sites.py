"""A made-up study of four hospitals, and real site processes that serve any tables."""

import contextlib
import subprocess
import sys

import numpy as np
import pandas as pd

import fedcontract as fc

SIZES = {"east": 150, "north": 260, "south": 190, "west": 120}
_SITE = """
import sys, fedcontract as fc
address, name, path = sys.argv[1:]
fc.deploy.run_client(address, path, insecure=True, client_id=name, patience=5)
"""


def patients(seed=0):
    """The pooled table. West has no burning pain, and only east has stage 3."""
    random = np.random.default_rng(seed)
    site = np.repeat(list(SIZES), list(SIZES.values()))
    count = len(site)
    age = np.round(random.normal(55, 9, count) + 4 * (site == "south")).astype(int)
    sex = random.choice(["Female", "Male"], count, p=[0.4, 0.6])
    pain = random.choice(["burning", "dull", "sharp"], count)
    pain[(site == "west") & (pain == "burning")] = "dull"
    pressure = np.round(random.normal(100 + 0.6 * age, 15), 1)
    smoker = random.random(count) < 0.4
    risk = 0.04 * (age - 55) + 0.5 * (sex == "Male") + 0.6 * smoker - 0.4 * (pain == "dull")
    failure, leaving = random.exponential(np.exp(-risk) * 30), random.exponential(60, count)
    return pd.DataFrame(
        {
            "site": site,
            "age": age,
            "sex": sex,
            "pain": pain,
            "pressure": np.where(random.random(count) < 0.1, np.nan, pressure),
            "smoker": pd.Series(smoker, dtype=object).mask(random.random(count) < 0.1),
            "stage": random.integers(0, np.where(site == "east", 4, 3)),
            "visits": random.poisson(np.exp(0.5 + risk / 2)),
            "ill": (random.random(count) < 1 / (1 + np.exp(0.4 - risk))).astype(int),
            "time": np.ceil(np.minimum(failure, leaving)),
            "event": (failure <= leaving).astype(int),
            "stamp": 1e9 + np.round(random.normal(size=count), 3),
        }
    )


@contextlib.contextmanager
def serving(frames, folder):
    """A server whose clients are processes with the default policy, each on its own CSV file."""
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(fc.deploy.Server("127.0.0.1:0", insecure=True))
        for name, frame in frames.items():
            frame.to_csv(path := folder / f"{name}.csv", index=False)
            process = subprocess.Popen([sys.executable, "-c", _SITE, server.address, name, path])
            stack.callback(process.wait)
            stack.callback(process.kill)
        server.wait_for(list(frames), timeout=120)
        yield server
