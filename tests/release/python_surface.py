"""Lists the package's public names, and compares two such listings.

A line is `module:name kind (parameters) facts...`. Run as a module, it prints the listing.
"""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def public_names(module_name="ferrogemm"):
    module = importlib.import_module(module_name)
    listed = getattr(module, "__all__", None)
    names = {*(vars(module) if listed is None else listed), *getattr(module, "_ON_FIRST_USE", ())}
    dunders = {"__all__", "__version__"} & set(vars(module))
    for name in sorted({*filter(is_public, names), *dunders}):
        yield f"{module_name}:{name}"
        if inspect.isclass(cls := getattr(module, name)):
            yield from (f"{module_name}:{name}.{member}" for member in members(cls))
    for child in pkgutil.iter_modules(getattr(module, "__path__", [])):
        if is_public(child.name):
            yield from public_names(f"{module_name}.{child.name}")


def is_public(name):
    return not name.startswith("_")


def package_of(cls):
    return cls.__module__.partition(".")[0]


def fields(cls):
    is_dataclass = dataclasses.is_dataclass(cls)
    return {field.name: field for field in dataclasses.fields(cls)} if is_dataclass else {}


def members(cls):
    """What torch and Python contribute is theirs to keep."""
    own = [name for base in cls.__mro__ if package_of(base) == "ferrogemm" for name in vars(base)]
    return sorted(filter(is_public, {*own, *fields(cls)}))


def describe(name):
    """The name's line as the package is now, or None if it is gone."""
    module, _, path = name.partition(":")
    owner_path, _, last = path.rpartition(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{owner_path}")
        value = None if last in fields(owner) else getattr(owner, last)
    except (AttributeError, ImportError):
        return None
    if last == "__all__":
        return f"{name} value {' '.join(sorted(value))}"
    if inspect.ismodule(value):
        return f"{name} module"
    if inspect.isclass(value):
        return f"{name} class {' '.join(class_facts(value))}"
    if not callable(value):
        return f"{name} value"
    if not inspect.isclass(owner):
        return f"{name} function {signature(value)}"
    is_static = isinstance(inspect.getattr_static(owner, last), staticmethod)
    if is_static or getattr(value, "__self__", None) is owner:
        return f"{name} function {signature(value)}"
    return f"{name} method {signature(value, skip=1)}"


def class_facts(cls):
    if not issubclass(cls, BaseException):
        yield signature(cls)
    for base in cls.__mro__[1:-1]:
        if is_public(base.__name__):
            yield f"is:{package_of(base)}.{base.__name__}".replace("builtins.", "")
    if hasattr(cls, "_fields"):
        # One more field would break unpacking, even with a default.
        yield f"unpacks:{','.join(cls._fields)}"


def signature(function, skip=0):
    made = {
        name: field.default_factory()
        for name, field in fields(function).items()
        if field.default_factory is not dataclasses.MISSING
    }
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    bare = [Parameter(p.name, p.kind, default=made.get(p.name, p.default)) for p in parameters]
    return str(inspect.Signature(bare))


def parse_parameters(text):
    """Defaults stay as their source text."""
    node = ast.parse(f"def f{text}: ...").body[0].args
    positional = [(a, Parameter.POSITIONAL_ONLY) for a in node.posonlyargs]
    positional += [(a, Parameter.POSITIONAL_OR_KEYWORD) for a in node.args]
    defaults = [None] * (len(positional) - len(node.defaults)) + node.defaults
    rows = [(a, kind, default) for (a, kind), default in zip(positional, defaults)]
    rows += [(a, Parameter.KEYWORD_ONLY, d) for a, d in zip(node.kwonlyargs, node.kw_defaults)]
    rows += [(a, kind, None) for a, kind in zip((node.vararg, node.kwarg), VARIADIC) if a]
    return [
        Parameter(a.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for a, kind, default in rows
    ]


def parameter_breaks(old, new):
    old_places, new_places = ([p for p in side if p.kind in POSITIONAL] for side in (old, new))
    by_name = {p.name: p for p in new if p.kind in NAMED}
    successors = set()
    for place, was in enumerate(old):
        if was.kind in VARIADIC:
            if was.kind not in {p.kind for p in new}:
                yield f"no longer takes {was}"
            elif was.kind is Parameter.VAR_POSITIONAL and len(new_places) != len(old_places):
                yield f"{was} starts elsewhere"
            continue
        now = by_name.get(was.name)
        if was.kind in POSITIONAL:
            in_place = new_places[place] if place < len(new_places) else None
            now = in_place if was.kind is Parameter.POSITIONAL_ONLY or in_place is now else None
        if now is None:
            yield f"{was.name} is gone or has moved"
            continue
        successors.add(now.name)
        if was.default not in (Parameter.empty, now.default):
            yield f"{was.name} no longer defaults to {was.default}"
    for now in new:
        if now.name not in successors and now.kind not in VARIADIC and now.default is now.empty:
            yield f"{now.name} is newly required"


def breaks(old_line, new_line):
    """Why code written for the old line could fail with the new one."""
    if new_line is None:
        return ["is gone"]
    (old_kind, old_signature, old_facts), (new_kind, new_signature, new_facts) = (
        re.fullmatch(r"\S+ (\w+) ?(\(.*\))?(.*)", line).groups() for line in (old_line, new_line)
    )
    if old_kind != new_kind:
        return [f"was a {old_kind}, and is a {new_kind}"]
    found = [f"lost {fact}" for fact in old_facts.split() if fact not in new_facts.split()]
    if old_signature:
        found += parameter_breaks(*map(parse_parameters, (old_signature, new_signature or "()")))
    return found


if __name__ == "__main__":
    print(*map(describe, public_names()), sep="\n")
