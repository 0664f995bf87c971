"""Adjusts the JUnit file that pytest has written."""

from __future__ import annotations

import os

from junitparser import Error, Failure, JUnitXml


def join_split_cases(path: str) -> None:
    """pytest gives two cases to a test that fails and then errors in teardown. Make them one.

    Viewers tell tests apart by name, and drop a second case or take it for a retry.
    """
    path = os.path.expanduser(os.path.expandvars(path))
    if not os.path.isfile(path) or os.path.abspath(path).startswith("/dev/"):
        return
    document = JUnitXml.fromfile(path)
    for suite in document:
        previous = None
        for case in list(suite):
            if (
                previous is not None
                and (previous.classname, previous.name) == (case.classname, case.name)
                and any(isinstance(each, Failure) for each in previous.result)
                and any(isinstance(each, Error) for each in case.result)
            ):
                previous._elem[:] = [*case._elem.findall("properties"), *previous._elem]
                previous._elem.extend(each for each in case._elem if each.tag != "properties")
                suite._elem.remove(case._elem)
            else:
                previous = case
        suite.tests = len(list(suite))
    document.write(path)
