"""`cox` and `kaplan_meier` give what statsmodels gives on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import fedcontract as fc
from fedcontract.analytics import FitError, Study, WithheldError, cox, kaplan_meier

ENDS = {"duration": "time", "event": "event"}


def clients(frame):
    return fc.simulation.datasets.from_table(frame, "site")


def assert_same_hazards(found, frame, terms):
    frame = frame.dropna(subset=[name for name in frame if name in terms])
    given = {"status": frame.event, "strata": frame.site, "ties": "efron"}
    expected = sm.PHReg.from_formula(f"time ~ {terms}", frame, **given).fit(tol=1e-12)
    assert list(found.params.index) == expected.model.exog_names
    for name in "params", "bse", "pvalues", "llf":
        np.testing.assert_allclose(getattr(found, name), getattr(expected, name), 1e-7)
    np.testing.assert_allclose(found.conf_int(), expected.conf_int(), 1e-7)
    assert found.llnull == pytest.approx(expected.model.loglike(0 * expected.params))
    assert (found.rows, found.events) == (len(frame), frame.event.sum())


def assert_same_curve(found, frame):
    """Compare with two copies of the rows, whose times are moved to those that are shown.

    Whoever is censored between two times leaves at the earlier time in one of the copies.
    """
    found = pd.DataFrame(found).dropna()
    times, after = np.array([0, *found.index, 1e9]), np.searchsorted(found.index, frame.time) + 1
    leaves_early = (frame.event == 0) & (frame.time < times[after])
    moved = times[np.concatenate([after, after - leaves_early])]
    expected = sm.SurvfuncRight(moved, [*frame.event] * 2).summary().drop(1e9, errors="ignore")
    shown = found[found["num events"] > 0]
    np.testing.assert_allclose(
        shown.iloc[:, [0, 1, 3]], expected.iloc[:, [0, 1, 3]] * [1, 2**0.5, 0.5]
    )
    assert found["num at risk"].tolist() == [(frame.time >= x).sum() for x in found.index]


def test_cox_is_the_stratified_fit(table, pooled):
    terms = "age + sex + pain + smoker + pressure"
    found = cox(table, terms, **ENDS)
    assert_same_hazards(found, pooled, terms)
    assert found.sites == ("east", "north", "south", "west")
    assert f"{np.exp(found.params['age']):.4f}" in str(found.summary())


@pytest.mark.parametrize("times", ["untied", "few", "no events at a site"])
def test_cox_with_any_pattern_of_times(pooled, times):
    changes = {
        "untied": {"time": pooled.time + np.random.default_rng(0).random(len(pooled))},
        "few": {"time": pooled.time // 25},
        "no events at a site": {"event": pooled.event * (pooled.site != "west")},
    }
    frame = pooled.assign(**changes[times])
    assert_same_hazards(cox(clients(frame), "age * stage", **ENDS), frame, "age * stage")


def test_cox_is_the_same_far_from_zero_and_with_a_site_that_has_only_gaps(pooled):
    frame = pooled.assign(far=(pooled.age + 1e12).mask(pooled.site == "west"))
    frame["status"] = np.where(frame.event, "dead", "alive")
    found = cox(clients(frame), "time ~ far", duration="time", event="status == 'dead'")
    expected = cox(clients(pooled[pooled.site != "west"]), "~ age", **ENDS)
    np.testing.assert_allclose([found.params, found.bse], [expected.params, expected.bse], 1e-9)


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("age + size", "Collinearity: size does not vary within the sites"),
        ("age + I(age / 3)", "Collinearity: age, I"),
        ("age + I((event == 0) & (stage == 1))", r"Separation: .* by I\(\(event == 0\)"),
    ],
)
def test_cox_names_terms_that_have_no_estimate(pooled, terms, message):
    frame = pooled.assign(size=pooled.groupby("site").age.transform("size") / 7)[::8]
    with pytest.raises(FitError, match=message):
        cox(clients(frame), terms, **ENDS)


def test_cox_gives_up_on_a_term_that_orders_the_events(pooled):
    with pytest.raises(FitError, match=r"(?i)separation"):  # It takes over a hundred rounds.
        cox(clients(pooled[pooled.site == "west"]), "I(1 / time)", **ENDS)


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ({"duration": "time", "event": "stage"}, "An event is 0 or 1"),
        ({"duration": "time", "event": "sex"}, "Cannot use sex: it needs numbers"),
        ({"duration": "I(time - 2)", "event": "event"}, "is negative at the sites"),
    ],
)
def test_follow_up_that_makes_no_sense_is_refused(table, ends, message):
    with pytest.raises(ValueError, match=message):
        cox(table, "age", **ends)
    with pytest.raises(ValueError, match=message):
        kaplan_meier(table, **ends, times=[10])


def test_curves_on_the_grid_of_the_durations_are_exact(table, pooled):
    found = kaplan_meier(table, **ENDS, times=np.unique(pooled.time))
    expected = sm.SurvfuncRight(pooled.time, pooled.event).summary()
    shown = found.table[found.table["num events"] > 0]
    np.testing.assert_allclose(shown, expected.fillna(0), 1e-12)
    assert found.rows == len(pooled) and not found.withheld.any()


def test_a_coarse_grid_stays_near_the_curve_of_the_exact_times(pooled):
    frame = pooled.assign(time=pooled.time - np.random.default_rng(0).random(len(pooled)))
    found, exact = (
        kaplan_meier(clients(frame), **ENDS, times=[15, 30]),
        sm.SurvfuncRight(frame.time, frame.event),
    )
    expected = exact.surv_prob[np.searchsorted(exact.surv_times, [15, 30]) - 1]
    assert (abs(found.surv_prob - expected) < found.surv_prob_se / 3).all()


def test_a_row_whose_status_is_unknown_is_left_out_and_not_censored(pooled):
    frame = pooled.assign(status=pooled.event.map({0: "alive", 1: "dead"}).mask(pooled.stage == 1))
    ends = {"duration": "time", "event": "status == 'dead'"}
    found = kaplan_meier(clients(frame), **ends, times=[10, 20])
    assert_same_curve(found.table, frame.dropna(subset="status"))


def test_curves_by_group(table, pooled):
    times = range(5, 45, 5)
    found = kaplan_meier(Study(table, min_records=3), **ENDS, times=times, by="smoker")
    for group, frame in pooled.groupby("smoker"):
        assert_same_curve(found.table.xs(group), frame)
    assert found.rows == pooled.smoker.count()
    ends = found.conf_int()
    assert ((ends[0] < found.surv_prob) & (found.surv_prob < ends[1])).all()

    (axes,) = found.plot().axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["False", "True"]
    assert axes.lines[1].get_xydata().tolist() == [
        [0, 1],
        *map(list, found.surv_prob.xs(True).items()),
    ]


def test_a_time_with_too_few_events_is_withheld_and_the_later_ones_are_still_right(pooled):
    frame = pooled.assign(time=pooled.time.mask(pooled.index == pooled.event.idxmax(), 10.5))
    found = kaplan_meier(Study(clients(frame), min_records=3), **ENDS, times=[10, 10.7, 20, 30])
    assert found.withheld.tolist() == [False, True, False, False]
    assert str(found).splitlines()[3].split() == ["10.7", *["withheld"] * 4]
    assert_same_curve(found.table, frame)
    assert found.plot().axes[0].lines[0].get_xdata().tolist() == [0, 10, 20, 30]


def test_a_grid_that_would_disclose_the_times_of_events_is_refused(table, pooled):
    with pytest.raises(WithheldError, match=f"events for {pooled.event.sum() // 3} times.* 200"):
        kaplan_meier(Study(table, min_records=3), **ENDS, times=range(100), by="sex")


@pytest.mark.parametrize("times", [[], [3, 2], [-1, 2], [1, np.nan], 12, "soon"])
def test_times_must_rise(table, times):
    with pytest.raises(ValueError, match="times must rise"):
        kaplan_meier(table, **ENDS, times=times)
