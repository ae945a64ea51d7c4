"""The time of `analytics.glm` on a million rows at four sites, beside statsmodels on them all.

The model has 20 terms besides the intercept: 15 numbers, a text column of five levels and one of
two. Both start from a DataFrame in memory and end with standard errors. The sites are simulated
with `min_records=3`, and the time includes splitting the table and finding the columns' levels.
"""

import argparse
import statistics
import time

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf

import fedcontract as fc

NUMBERS = [f"x{number}" for number in range(15)]
TERMS = " + ".join([*NUMBERS, "region", "sex"])


def made_up(rows):
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(rows, len(NUMBERS))), columns=NUMBERS)
    predictor = table.to_numpy() @ random.normal(0, 0.2, len(NUMBERS))
    return table.assign(
        site=random.choice(list("abcd"), rows),
        region=random.choice(["centre", "east", "north", "south", "west"], rows),
        sex=random.choice(["female", "male"], rows),
        gaussian=random.normal(predictor),
        binomial=random.binomial(1, 1 / (1 + np.exp(-predictor))),
        poisson=random.poisson(np.exp(predictor)),
    )


def federated(table, family):
    study = fc.analytics.Study(fc.simulation.datasets.from_table(table, "site"), min_records=3)
    fit = fc.analytics.glm(study, f"{family} ~ {TERMS}", family=family)
    return np.array([fit.params, fit.bse])


def pooled(table, family):
    fit = smf.glm(f"{family} ~ {TERMS}", table, family=getattr(sm.families, family.title())()).fit()
    return np.array([fit.params, fit.bse])


def timed(fit, *arguments):
    """The seconds on the clock, those of the processor, and the fit."""
    clock, processor = time.perf_counter(), time.process_time()
    result = fit(*arguments)
    return time.perf_counter() - clock, time.process_time() - processor, result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--families", nargs="+", default=["gaussian", "binomial", "poisson"])
    options = parser.parse_args()
    table = made_up(options.rows)
    for fit in federated, pooled:  # Leave the imports out of the times.
        fit(table[:2000], "gaussian")
    for family in options.families:
        runs = [
            [timed(x, table, family) for x in (federated, pooled)] for _ in range(options.repeats)
        ]
        print(f"{family}: largest difference {np.abs(runs[0][0][2] - runs[0][1][2]).max():.0e}")
        for at, kind in enumerate(["clock", "processor"]):
            ours, theirs = (statistics.median(run[side][at] for run in runs) for side in (0, 1))
            print(f"  {kind}: {ours:.1f} s, statsmodels {theirs:.1f} s, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
