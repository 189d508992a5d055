"""The report's text."""

from collections.abc import Iterator, Mapping

from tilesieve._selftest.results import CaseResult, Check, Outcome

_OUTPUT_LINES = 30
_LINE_LENGTH = 240


def heading(facts: Mapping[str, str]) -> str:
    return "\n".join(f"{name:10} {value}" for name, value in facts.items())


def section(backend: str, outcome: Outcome) -> str:
    passed = sum(result.passed for result in outcome.results)
    verdict = "passed" if outcome.passed else "FAILED"
    lines = [f"{backend}: {verdict}, {passed} of {len(outcome.planned)} cases right"]
    for result in outcome.results:
        lines += _case_lines(result)
    if outcome.accident:
        lines.append(f"  FAIL  the process {outcome.accident}")
    if not_run := outcome.unfinished[1:]:
        lines.append(f"  Not run: {', '.join(not_run)}")
    if not outcome.passed and (output := outcome.output.strip()):
        lines.append("  Its last output:")
        lines += [f"  | {line[:_LINE_LENGTH]}" for line in output.splitlines()[-_OUTPUT_LINES:]]
    return "\n".join(lines)


def _case_lines(result: CaseResult) -> Iterator[str]:
    start = f"  {'ok' if result.passed else 'FAIL':4}  {result.name:24}"
    if not result.checks:
        yield f"{start}  {result.exception}"
    elif result.passed:
        yield f"{start}  {_figures(max(result.checks, key=_share_of_bound))}"
    else:
        yield from (f"{start}  {_figures(check)}" for check in result.checks if not check.passed)


def _share_of_bound(check: Check) -> float:
    return check.error / check.bound if check.bound else 0


def _figures(check: Check) -> str:
    error, bound = (f"{each:.1e}" if check.bound else f"{each:<7.0f}" for each in (check.error, check.bound))
    return f"error {error}  bound {bound}  {check.name}{f': {check.where}' if check.where else ''}"
