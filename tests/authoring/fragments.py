"""Checks code in the docs that can't be run alone: the names, keyword arguments and commands in it must exist."""

import argparse
import ast
import importlib
import importlib.util
import inspect
import pkgutil
import re
import shlex
from functools import cache

from optdsl import optim, wrappers
from optdsl.frontend import analyse
from optdsl.runtime.combined import Combined
from tests.support.catalogue import ROOT

CLASSES = {name: each for name in optim.__all__ if hasattr(each := getattr(optim, name), "rule")}
MODULES = {"optdsl": "optdsl", "torch": "torch", "optim": "optdsl.optim"} | {x: f"optdsl.optim.{x}" for x in CLASSES}


@cache
def attributes_of_optimizers():
    programs = [analyse(getattr(wrappers, name).sources[0]).wrapper for name in wrappers.__all__]
    methods = {method.method for program in programs for method in program.methods}
    # Accelerate's wrapper keeps the real one as `optimizer`, and ZeroRedundancyOptimizer as `optim`.
    classes = (*CLASSES.values(), Combined)
    return {"state", "param_groups", "defaults", "optimizer", "optim", *methods}.union(*map(dir, classes))


def dotted(node):
    """The full name of something in torch or optdsl, or None."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return MODULES.get(node.id) if isinstance(node, ast.Name) else None


def resolved(name):
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return LookupError


def is_optimizer(node):
    if isinstance(node, ast.Call):
        return bool(dotted(node.func)) and resolved(dotted(node.func)) in CLASSES.values()
    return isinstance(node, ast.Name) and node.id == "optimizer"


def faults_in_python(text, own_methods=(), may_be_prose=False):
    try:
        tree = ast.parse(text)
    except SyntaxError as error:
        return [] if may_be_prose else [f"{error} in {text}"]
    if may_be_prose and re.search(r"\.(py|opt|md|c|jinja)$", text):
        return []
    faults = []
    for node in ast.walk(tree):
        if (name := dotted(node)) and resolved(name) is LookupError:
            faults.append(f"there is no {name}")
        elif isinstance(node, ast.Attribute) and is_optimizer(node.value):
            is_known = node.attr in (*attributes_of_optimizers(), *own_methods)
            faults += [] if is_known else [f"no optimizer has {node.attr}"]
        elif isinstance(node, ast.Call) and (name := dotted(node.func) or "").startswith("optdsl."):
            try:
                inspect.signature(resolved(name)).bind_partial(**{each.arg: None for each in node.keywords if each.arg})
            except (TypeError, ValueError) as error:
                faults.append(f"{name}: {error}")
    return faults


def faults_in_command(line):
    return [each for each in line.split("&&") if not exists(shlex.split(each, comments=True))]


def exists(words):
    match words:
        case ["optdsl", command, *arguments] if not command.startswith("-"):
            if importlib.util.find_spec(f"optdsl.tools.{command}") is None:
                return False
            importlib.import_module(f"optdsl.tools.{command}").add_arguments(parser := argparse.ArgumentParser())
            return {each for each in arguments if each.startswith("-")} <= set(
                re.findall(r"-[\w-]+", parser.format_help())
            )
        case ["make", target, *_]:
            return re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE) is not None
        case ["python", "-m", module, *_]:
            return importlib.util.find_spec(module) is not None
    return all(
        (ROOT / each).exists()
        for each in words
        if each.startswith(("tests/", "examples/", "specs/")) and "*" not in each
    )
