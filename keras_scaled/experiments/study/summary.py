"""Summarize a study: whether the ranking transfers, and whether depth or width helps."""

from collections import defaultdict
from collections.abc import Iterator

from keras_scaled.experiments.study.analysis import Analysis, DatasetStats
from keras_scaled.experiments.study.correlation import MIN_FOR_INTERVAL
from keras_scaled.messages import format_name_list

STRONG_CORRELATION = 0.7


def format_summary(analysis: Analysis) -> str:
    return " ".join(filter(None, (_describe_transfer(analysis), _describe_size_effects(analysis))))


def generate_notes(data: DatasetStats) -> Iterator[str]:
    """Yield notes on the runs on `data` that failed, are missing or stayed at chance level."""
    if data.failed:
        names = format_name_list(data.failed)
        yield f"the runs of {names} failed or are missing, and are left out."
    if data.failed_again:
        yield f"a later seed of {format_name_list(data.failed_again)} failed or is missing."
    chance_error = 1 - 1.1 / data.classes if data.classes else 1
    if at_chance := [network for network, error in data.errors.items() if error >= chance_error]:
        effect = ", which sways Pearson's r" * (len(data.errors) >= MIN_FOR_INTERVAL)
        yield f"{format_name_list(at_chance)} stayed at chance{effect}."


def _describe_transfer(analysis: Analysis) -> str:
    """Return a sentence on how the reference's ranking correlates with each other data set's."""
    reference, *others = (data.name for data in analysis.data)
    if not others:
        return f"With {reference} alone, there is no ranking to carry over."
    groups = defaultdict(list)
    for name in others:
        result = analysis.get_correlation(reference, name)
        if result.pearson is None or result.spearman is None:
            groups["cannot be compared with"].append(f"{name} ({result.reason})")
            continue
        verb = {1: "partly carries over to", 0: "shows no clear link to", -1: "reverses on"}
        is_strong = result.sign > 0 and min(result.pearson, result.spearman) >= STRONG_CORRELATION
        differs = abs(result.pearson - result.spearman) > 0.2
        values = f"r = {result.pearson:.2f}" + f", but {result.spearman:.2f} by rank" * differs
        groups["carries over to" if is_strong else verb[result.sign]].append(f"{name} ({values})")
    clauses = [f"{verb} {_join_names(names)}" for verb, names in groups.items()]
    return f"The ranking on {reference} {'; it '.join(clauses)}."


def _describe_size_effects(analysis: Analysis) -> str:
    """Return sentences on how cumulative depth and width correlate with the error."""
    effects = {}
    for field in ("depth", "width") if analysis.stages else ():
        groups = defaultdict(list)
        for data in analysis.data:
            result = getattr(data, field)
            verb = {-1: "helps", 0: "has no clear effect", 1: "hurts"}[result.sign]
            groups["cannot be judged" if result.reason else verb].append(data.name)
        clauses = [f"{verb} on {_join_names(names)}" for verb, names in groups.items()]
        if len(groups) == 1 and len(analysis.data) > 2:
            (verb,) = groups
            clauses = [f"{verb} on {'every' if verb in ('helps', 'hurts') else 'any'} data set"]
        effects[field] = "; it ".join(clauses)
    reasons = {result.reason for data in analysis.data for result in (data.depth, data.width)}
    if effects and None not in reasons:
        suffix = f" ({reasons.pop()})" if len(reasons) == 1 else ""
        return f"Depth and width cannot be judged{suffix}."
    return " ".join(f"{field.capitalize()} {effect}." for field, effect in effects.items())


def _join_names(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
