"""What one `ask` may choose from, and which pending proposals a call means."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpsig.bo.domain import Domain
from gpsig.bo.limits import TOLERANCE, find_conflict
from gpsig.bo.plans import is_plan, read_plans
from gpsig.bo.tables import RecordsLike
from gpsig.bo.trials import CLOSE, PENDING, SAME, Entry, Trials
from gpsig.data.typing import Numbers


class Request(NamedTuple):
    """The plans that may be proposed: a whole domain, or only those of a pool, as its paths and its codes."""

    domain: Domain
    pool: tuple[NDArray, NDArray] | None


def read_request(trials: Trials, prefix: Numbers | None, settings: RecordsLike | None, among: Any) -> Request:
    """From the arguments of `ask`."""
    domain = read_domain(trials, prefix, settings)
    if among is None:
        return Request(domain, None)
    if prefix is not None:
        raise ValueError("among= holds whole plans, so it cannot go with a prefix.")
    paths, codes = read_plans(among, settings, trials.path_format, domain.settings)
    if len(paths) == 0:
        raise ValueError("among= holds no plan.")
    for position, plan in enumerate(zip(paths, codes, strict=True)):
        breach = trials.breach(*plan)
        if breach is not None:
            raise ValueError(f"Plan {position} of among= lies outside the space: {breach}. Leave it out.")
    return Request(domain, (paths, codes))


def read_domain(trials: Trials, prefix: Numbers | None, settings: RecordsLike | None) -> Domain:
    """The plans that begin with this prefix, and have these settings."""
    space = trials.space
    start = trials.path_format.read_start([] if prefix is None else prefix)
    (fixed,) = space.setting_codes.read(settings, 1, allow_missing=True)
    breach = space.setting_codes.breach(fixed)
    if breach is not None:
        raise ValueError(f"No plan of the space has these settings: {breach}.")
    left_out = [name for name, code in zip(space.settings, fixed, strict=True) if np.isnan(code)]
    if len(start) and left_out:
        raise ValueError(
            f"A running batch's settings cannot be chosen anew. Say what {left_out} it is running with, as in "
            "settings=plan.settings."
        )
    names = trials.path_format.channel_names
    conflict = find_conflict(space.limits.after(start), names, tolerance=TOLERANCE) if len(start) else None
    if conflict is not None:
        raise ValueError(
            "No path can go on from this prefix. With what is left of the budgets, and with the next step's bounds "
            f"narrowed by any rate or direction: {conflict}."
        )
    return Domain(space.limits, space.setting_codes, prefix=start, fixed=fixed)


def find_pending(trials: Trials, plans: Any, settings: RecordsLike | None, numbers: list[int] | None) -> list[Entry]:
    """The pending trials that have these numbers, or else that these plans are close to."""
    if (plans is None) == (numbers is None):
        raise TypeError("Give either the proposals, or their numbers as trial=.")
    if numbers is None:
        numbers = []
        paths, codes = read_plans(plans, settings, trials.path_format, trials.space.setting_codes)
        for position, plan in enumerate(zip(paths, codes, strict=True)):
            unclaimed = trials.pending.without(numbers)
            number = unclaimed.nearest(unclaimed.distances(*plan))
            if number is None:
                raise ValueError(f"Path {position} is not pending. `pending` lists the paths that are.")
            numbers.append(number)
    entries = [trials.entry(number) for number in numbers]
    for entry in entries:
        if entry.status != PENDING:
            raise ValueError(f"Trial {entry.number} is not pending, but {entry.status}.")
    return entries


def find_replaced(
    trials: Trials, domain: Domain, plan: Any, number: int | None, settings: RecordsLike | None
) -> tuple[int | None, str | None]:
    """The number of the proposal that a half-run batch was following, if any, and a warning if one is due."""
    if plan is not None or number is not None:
        if not domain.has_prefix:
            raise ValueError("replaces goes with a prefix, as trial does. To withdraw a proposal, `cancel` it.")
        entries = find_pending(trials, plan, None if is_plan(plan) else settings, None if number is None else [number])
        return entries[0].number if entries else None, None
    pending = trials.pending
    if not domain.has_prefix or len(pending) == 0:
        return None, None
    distances = pending.distances(domain.prefix, domain.fixed)
    matches = pending.numbers[distances <= (SAME if distances.min() <= SAME else CLOSE)].tolist()
    if len(matches) > 1:
        raise ValueError(
            f"The pending trials {matches} all begin like this prefix. Say which one the batch is with trial=, or pass "
            "replaces=[] for none."
        )
    if matches:
        return matches[0], None
    return None, (
        "No pending proposal has this prefix and these settings, so none is replaced. If the batch strayed from one, "
        "`cancel` that. Pass its number as trial=, or replaces=[] for none."
    )
