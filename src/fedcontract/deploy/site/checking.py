"""Checking a site before a study does: what its file means, and the faults in its data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import attrs

from fedcontract import toml_files
from fedcontract.audit.policy import Policy
from fedcontract.data.schema import Schema
from fedcontract.deploy.site.settings import WITHIN_BUDGET, Settings
from fedcontract.deploy.site.sources import LatestVersion
from fedcontract.deploy.site_data.data_files import NO_TABLE, DataFile, is_data_frame


def summary(settings: Settings) -> Iterator[str]:
    """Sentences that say what a file has been understood to mean."""
    trust = "with mutual TLS" if settings.credentials else "in plain text"
    yield f"The site {settings.client_id} dials {settings.address} {trust}."
    yield f"Its work folder is {settings.work_dir}"
    yield f"Its policy is the default{changes(Policy(), settings.policy, ', except that')}."
    rules = settings.approval
    waivers = f", but for the waivers {' and '.join(sorted(rules.waive))}" if rules.waive else ""
    yield (
        f"Each new contract needs approval{waivers}."
        if rules.required
        else "Nothing needs approval."
    )
    if WITHIN_BUDGET in rules.waive and not settings.policy.has_budget:
        yield f"The policy has no budget, so {WITHIN_BUDGET} waives nothing."


def changes(old: Policy, new: Policy, opening: str) -> str:
    """A clause with the rules that differ, after these words. It is empty if none do."""
    before, after = as_json(old), as_json(new)
    found = [f"{x} is {'not set' if y is None else y}" for x, y in after.items() if y != before[x]]
    return f"{opening} {', '.join(found)}" if found else ""


def as_json(rules: attrs.AttrsInstance) -> dict[str, object]:
    """A table of rules, as the log has it."""
    fields = attrs.asdict(rules, recurse=False)
    return {key: sorted(x) if isinstance(x, frozenset) else x for key, x in fields.items()}


def faults_of(
    settings: Settings,
    name: str,
    schema: Schema | None,
    columns: Iterable[str] | None = None,
    *,
    for_model: bool = True,
) -> list[str]:
    """Why a data set cannot be read, or does not fit a schema. The messages may quote the data."""
    toml_files.refuse_unknown([name], settings.data, "data set")
    try:
        data_set = LatestVersion(settings.data[name], settings.folder)()
        data_set.prepare(settings.policy)
        data = data_set.source() if callable(data_set.source) else data_set.source
        data = DataFile(data) if is_data_frame(data) else data
        if schema is not None:
            is_table = isinstance(data, DataFile)
            return data.check(schema, columns, for_model=for_model) if is_table else [NO_TABLE]
        if isinstance(data, DataFile) and data._arrays is None:
            data._table_with([])
    except Exception as error:  # A loader may raise anything.
        return [str(error) or type(error).__name__]
    return []
