"""The mark `quick`, which says beside a parametrized test which of its cases CI runs. The others need `--slow`.

    @pytest.mark.quick(backend=["foreach"])                 # Every spec on this back end,
    @pytest.mark.quick(backend=["c"], spec=ONE_OF_EACH)     # and three of them on this one.

A case is quick if one of the marks fits it. A test's own marks replace those of its module.
"""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    cases = yield
    if cases and isinstance(cases, list):
        _mark_the_rest_slow(cases)
    return cases


def _mark_the_rest_slow(cases):
    """Given all the cases of one test, marks as slow those that no `quick` mark fits."""
    marks = [mark for mark in cases[0].own_markers if mark.name == "quick"] or list(cases[0].iter_markers("quick"))
    quick = {case for mark in marks for case in _chosen(cases, mark)}
    for case in cases:
        if marks and case not in quick:
            case.add_marker(pytest.mark.slow)


def _chosen(cases, mark):
    """The cases that a mark fits. Each value that it names must choose one, or a typo would take cases from CI."""
    test = f"{cases[0].originalname}: the mark `quick`"
    parameters = cases[0].callspec.params if hasattr(cases[0], "callspec") else {}
    if mark.args or not mark.kwargs:
        pytest.fail(f"{test} takes keywords, such as backend=['c']", pytrace=False)
    for name, values in mark.kwargs.items():
        if name not in parameters:
            pytest.fail(f"{test} names `{name}`, which is not a parameter of the test", pytrace=False)
        if not isinstance(values, list | tuple) or not values:
            pytest.fail(f"{test} needs a list of values for `{name}`", pytrace=False)
    chosen = [case for case in cases if all(case.callspec.params[name] in mark.kwargs[name] for name in mark.kwargs)]
    for name, values in mark.kwargs.items():
        for value in values:
            if value not in [case.callspec.params[name] for case in chosen]:
                pytest.fail(f"{test} fits no case with {name}={value!r}", pytrace=False)
    return chosen
