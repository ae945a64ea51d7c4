"""A model never gets round a site's `min_records`: it uses secure sums, or it is refused."""

import contextlib
import threading

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import fedcontract as fc
from fedcontract.analytics import Study, WithheldError, cox, glm, kaplan_meier
from fedcontract.analytics.queries import Query

ENDS = {"duration": "time", "event": "event"}


def with_rare(pooled, **counts):
    """A column `rare` that is 1 in so many rows of each site, and `kind`, which says so in text."""
    rare = pooled.groupby("site").cumcount() < pooled.site.map(counts).fillna(0)
    return pooled.assign(rare=1 * rare, kind=np.where(rare, "odd", "usual"))


def study_of(frame, min_records=3, **options):
    table = fc.simulation.datasets.from_table(frame, "site")
    return Study(table, min_records=min_records, **options)


@pytest.fixture
def ways(monkeypatch):
    """For each contract that is run, by name, the ways in which the audit finds values to leave."""
    found, run = {}, Query.__call__

    def spy(query, *given):
        contract = query.contract(*given)
        if contract.body.name not in found:
            found[contract.body.name] = {x.how for x in fc.audit.report(contract).stages[0].up}
        return run(query, *given)

    monkeypatch.setattr(Query, "__call__", spy)
    return found


@contextlib.contextmanager
def federation(frame, folder, **policies):
    threads = []
    with fc.deploy.Server("127.0.0.1:0", insecure=True) as server:
        for site, rows in frame.groupby("site"):
            rows.to_csv(path := folder / f"{site}.csv", index=False)
            options = {"insecure": True, "client_id": site, "work_dir": folder / site}
            options["patience"] = 5
            options["policy"] = fc.audit.Policy(**policies.get(site, {}))
            arguments = server.address, path
            threads.append(threading.Thread(None, fc.deploy.run_client, None, arguments, options))
            threads[-1].start()
        server.wait_for(list(frame.site.unique()), timeout=60)
        yield server.clients
    for thread in threads:
        thread.join()


def test_a_level_that_is_small_at_one_site_leaves_it_only_in_secure_sums(pooled, ways):
    frame = with_rare(pooled, east=2, north=9)
    found = glm(study_of(frame), "visits ~ rare")
    pd.testing.assert_series_equal(found.bse, smf.glm("visits ~ rare", frame).fit().bse)
    for name in "rows_in_cells", "column_totals", "null_model_step", "glm_step":
        assert ways[name] == {"secure_sum"}


@pytest.mark.parametrize(
    ("terms", "named"),
    [
        ("rare", "rare"),
        ("I(rare - 0.5)", "rare"),
        ("kind", r"kind\[odd\]"),
        ("C(kind, Sum)", r"C\(kind, Sum\)\[odd\]"),
        ("np.where(kind == 'odd', 1, 2)", r"kind\[odd\]"),
    ],
)
def test_no_way_of_writing_a_term_discloses_a_level_of_two_rows(pooled, terms, named, ways):
    study = study_of(with_rare(pooled, south=2), levels={"kind": ["odd", "usual"]})
    with pytest.raises(WithheldError, match=f"Too few rows have {named} at all the sites"):
        glm(study, f"visits ~ age + {terms}")
    assert "column_totals" not in ways


def test_the_server_learns_nothing_of_someone_who_is_alone_in_a_cell(pooled, monkeypatch):
    """The person is east's first. Whatever else they are, the server gets the same answers."""
    answers, run = [], Query.__call__

    def spy(query, *given):
        sums = run(query, *given)
        answers[-1].append(repr(sums))
        return sums

    monkeypatch.setattr(Query, "__call__", spy)
    frame = with_rare(pooled, east=1)
    # Swapping with another of the site's rows keeps the size of every cell.
    other = frame.index[(frame.ill != frame.ill[0]) & (frame.event != frame.event[0])][0]
    for person in 0, other:
        answers.append([])
        with pytest.raises(WithheldError, match="have rare at all the sites"):
            glm(study_of(frame.assign(rare=1 * (frame.index == person))), "ill ~ event + rare")
    assert answers[0] == answers[1]


@pytest.mark.parametrize("count", [2, 4])
def test_a_site_with_a_few_rows_sends_only_secure_sums(pooled, ways, count):
    frame = pooled[(pooled.site != "west") | (pooled.groupby("site").cumcount() < count)]
    formula = "stamp ~ center(age) + time"
    found = glm(study_of(frame), formula)
    pd.testing.assert_series_equal(found.bse, smf.glm(formula, frame).fit().bse, rtol=1e-4)
    assert ways["moments"] == ways["glm_step"] == {"secure_sum"}


def test_a_single_site_has_no_others_to_hide_a_cell_among(pooled):
    study = study_of(with_rare(pooled[pooled.site == "east"], east=2))
    with pytest.raises(WithheldError, match=r"rare at the site east.*No other site"):
        glm(study, "age ~ rare")


def test_two_terms_that_share_one_row_are_refused(pooled):
    frame = with_rare(pooled, east=10)
    frame["other"] = 1 * frame.index.isin(range(9, 20))
    with pytest.raises(WithheldError, match="have rare and other at all the sites"):
        glm(study_of(frame), "age ~ rare + other")


def test_a_level_that_no_site_may_name_is_not_dropped_in_silence(pooled):
    frame = with_rare(pooled, east=2, west=2)
    with pytest.raises(ValueError, match=r"list it in levels=.* at the sites east, west"):
        glm(study_of(frame), "age ~ kind")
    found = glm(study_of(frame), "age ~ kind", levels={"kind": ["odd", "usual"]})
    pd.testing.assert_series_equal(found.params, smf.glm("age ~ kind", frame).fit().params)


def test_a_site_with_two_events_is_not_asked_for_its_own_likelihood(pooled, ways):
    frame = with_rare(pooled, east=1000, north=1000, south=1000, west=2)
    cox(study_of(frame), "age", duration="time", event="rare")
    assert ways["cox_step"] == {"secure_sum"}


def test_each_real_site_has_its_own_rules_kept(pooled, tmp_path):
    frame = with_rare(pooled, east=2, north=3)
    rules = {"west": {"only_record_sums": True}, "south": {"min_records": 6}}
    with federation(frame, tmp_path, **rules) as clients:
        with pytest.raises(WithheldError, match=r"(?s)rare at the site east.*only_record_sums"):
            glm(clients, "age ~ rare")
        with pytest.raises(WithheldError, match=r"(?s)between two of the times.*only_record_sums"):
            kaplan_meier(clients, **ENDS, times=range(2, 60, 2))
        with pytest.raises(WithheldError, match="rare at all the sites together"):
            glm(clients.of(["east", "north", "south"]), "age ~ rare")

        # The sites go on, and one that admits only record sums takes part in an ordinary model.
        found = glm(clients, "age ~ stage")
        pd.testing.assert_series_equal(found.bse, smf.glm("age ~ stage", frame).fit().bse)


def test_sites_that_require_secure_sums_take_part(pooled, tmp_path):
    frame = with_rare(pooled[pooled.site < "o"], east=2, north=9)
    rules = {site: {"require_secure_aggregation": True} for site in frame.site}
    with federation(frame, tmp_path, **rules) as clients:
        study = Study(clients, secure=True)
        expected = smf.glm("age ~ rare", frame).fit()
        pd.testing.assert_series_equal(glm(study, "age ~ rare").bse, expected.bse)
