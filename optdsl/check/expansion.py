"""Rewrites an optimizer that calls parts into one that declares all that they do, and calls a `Copy` of each.

So the later steps know nothing of prefixes, bound options or named conditions.
"""

from __future__ import annotations

import math
import unicodedata
from dataclasses import replace
from typing import TypeVar

from optdsl.check import options
from optdsl.check.additions import Additions
from optdsl.check.advice import for_unknown_function
from optdsl.check.flow import Flow
from optdsl.check.hoisting import Hoister, Views
from optdsl.check.modules import Module
from optdsl.check.names import assigned, bind
from optdsl.check.parts import LASTING, Called, Calls, Copy, Functions, declared_names, fields_of, key_in_function
from optdsl.check.statics import Declared, Passed, spelled, substituted, text_of
from optdsl.check.vocabulary import BUILTINS, check_declarable
from optdsl.diagnostics import AlreadyReported, Log, did_you_mean, error
from optdsl.diagnostics.source import Span
from optdsl.syntax import tree

_Code = TypeVar("_Code", bound=tree.Update | tree.Method)
# The declarations that are hoisted one by one.
_ADDED = (tree.Require, tree.Alias, tree.Default, tree.Formerly, tree.Report, tree.Prefer)


def expand(modules: list[Module], functions: Functions, log: Log) -> bool:
    """Replaces each file's optimizer, and tells whether all could be rewritten."""
    written = {module: module.optimizer for module in modules if module.optimizer}
    nodes = list(tree.walk(tuple(written.values())))
    attributes = {each.name for each in nodes if isinstance(each, tree.Attribute)}
    avoided = {each.text for each in nodes if isinstance(each, tree.Name) and each not in attributes}
    added: dict[Module, Additions] = {}
    # A name may be chosen, or read, before a later call declares it. A second round then knows all that is declared.
    for _ in range(2):
        functions.copies.clear()
        taken = set(avoided)
        added = {file: Additions(each, taken, added.get(file), log) for file, each in written.items() if not each.base}
        done = {module: _InOptimizer(written[module], functions, each).run() for module, each in added.items()}
        names = {name for each in added.values() for name in (*each.owners, *each.shown)}
        if all(each.is_settled(names) for each in added.values()):
            break
        avoided |= names
    for module, optimizer in done.items():
        module.optimizer = module.definitions[optimizer.name.text] = optimizer
        module.added_by = added[module].first_calls
    return not any(each.has_failed for each in added.values())


class _Caller(Flow):
    """An optimizer or a function, as a place that parts are called from. `stack` has the calls that lead here.

    `options` has the declarations of those that it can name. `forwarded` has what its own caller has bound for the
    parts that it calls: a value for each field of an option, or the key of a state.
    """

    def __init__(self, functions: Functions, additions: Additions) -> None:
        super().__init__(functions)
        self.additions, self.root = additions, self
        self.prefix, self.is_declaring = "", False
        self.stack: tuple[tuple[tree.Function, Span], ...] = ()
        self.options: dict[str, tree.Option] = {}
        self.forwarded: dict[str, list[tree.Expression]] = {}
        self.named: dict[str, tuple[tree.Name, tree.Expression]] = {}
        self.reaches: set[str] = set()

    @property
    def calls(self) -> Calls:
        return tuple(span for _, span in self.stack)

    @property
    def called_from(self) -> Span | None:
        return self.stack[0][1] if self.stack else None

    def name(self, node: tree.Name) -> tree.Expression:
        return replace(self.named[node.text][1], span=node.span) if node.text in self.named else node

    def target(self, node: tree.Name) -> tree.Name:
        with self.additions.catching(self.called_from):
            if node.text in self.named:
                raise error(node.span, f"'{node.text}' names a condition, and can't be assigned", "use another name")
        return node

    def call(self, node: tree.Call) -> tree.Call:
        function = self.functions.written(node)
        if function and self.functions.declares(function):
            with self.additions.catching(self.called_from):
                if not function.body:
                    advice = "call it on a line of its own, among the declarations"
                    raise error(node.span, f"'{function.name.text}' only declares, and has no result", advice)
                if self.functions.declares(function, (tree.View,)):
                    advice = "keep the views in a function that only declares, and call that among the declarations"
                    raise error(node.span, f"'{function.name.text}' has both views and a result", advice)
                return _InFunction(self, node, function).run()
        return node

    def declarations(self, block: tree.Block) -> tree.Block:
        """A call on a line of its own leaves its views in its place."""
        done: list[tree.Statement] = []
        for statement in block:
            with self.additions.catching(self.called_from), self.obstructed("this call is in a declaration"):
                done += self._declaration(statement)
        return tuple(done)

    def code(self, block: _Code) -> _Code:
        outer, self.meanings = self.meanings, dict(self.meanings)
        with self.obstructed("this call is in a method" if isinstance(block, tree.Method) else ""):
            block = replace(block, body=self.block(block.body))
        self.meanings = outer
        return block

    def _declaration(self, statement: tree.Statement) -> tree.Block:
        match statement:
            case tree.Use(value=call):
                return self._use(tree.mapped(call, self.expression))
            case tree.If():
                test, sides = self.expression(statement.test), []
                for block, holds in ((statement.then, True), (statement.otherwise, False)):
                    with self.under(self.static(test), holds):
                        sides.append(self.declarations(block))
                return (
                    replace(statement, test=test, text=text_of(statement, test), then=sides[0], otherwise=sides[1]),
                )
            case tree.Condition():
                statement = replace(statement, value=self.expression(statement.value))
                self._name_condition(statement.name, self._static_condition(statement))
            case tree.Require():
                test = self.expression(statement.test)
                statement = replace(statement, test=test, text=text_of(statement, test))
            case tree.State(value=value, condition=tree.Expression() as test):
                statement = replace(statement, value=self.expression(value), condition=self.expression(test))
            case tree.State() | tree.View() | tree.Report() | tree.Default():
                statement = replace(statement, value=self.expression(statement.value))
        return (statement,)

    def _static_condition(self, statement: tree.Condition) -> tree.Expression:
        check_declarable(statement.name)
        if (value := self.static(statement.value)) is None or isinstance(value, tree.Tuple):
            message = "a name among the declarations can read only options, and the parameter's rank and sizes"
            place = "below the declarations, and end with 'return'" if self.stack else "under 'update:'"
            raise error(statement.span, message, f"move it {place}, or declare a 'state'")
        return Passed(value.span, value, statement.name.text)

    def _name_condition(self, name: tree.Name, value: tree.Expression) -> None:
        _, first = self.named.setdefault(name.text, (name, value))
        if spelled(first) != spelled(value):
            message = f"'{name.text}' already names another condition: {spelled(first)}"
            raise error(name.span, message, "use another name, or import a second copy of the function 'as' a prefix")

    def _use(self, call: tree.Call) -> tree.Block:
        function = self.functions.written(call)
        if isinstance(callee := call.callee, tree.Name):
            defined = self.functions.module_of(callee).homes
            if callee.text not in defined and callee.text not in BUILTINS:
                raise error(callee.span, *for_unknown_function(callee.text, defined))
        if function is None or function.body or not function.declarations:
            advice = "among declarations, only a function that declares and has no 'return' is called in this way"
            raise error(call.span, "this call declares nothing, or has a result that is not used", advice)
        (part := _InFunction(self, call, function)).run()
        for name, value in part.named.values():
            with self.additions.catching(self.called_from or call.span):
                self._name_condition(replace(name, text=self.functions.prefix(call) + name.text), value)
        return (Views(call.span, "", part.views),) if self.stack and part.views else part.views


class _InOptimizer(_Caller):
    def __init__(self, optimizer: tree.Optimizer, functions: Functions, additions: Additions) -> None:
        super().__init__(functions, additions)
        self._optimizer, self.options = optimizer, additions.options
        self.meanings |= {name: Declared(optimizer.span, name) for name in ("param", *additions.owners)}
        self.meanings |= {x.name.text: None for x in tree.flatten(optimizer.body) if isinstance(x, tree.State)}

    def run(self) -> tree.Optimizer:
        additions, body = self.additions, list[tree.Statement]()
        self.is_declaring = True
        for statement in self._optimizer.body:
            done = self.declarations((statement,))
            body += (*additions.early, *done)
            additions.early.clear()
            additions.has_views |= tree.contains(done, tree.View)
        self.is_declaring = False
        for kind in (tree.Update, tree.Method):
            body = [self.code(each) if isinstance(each, kind) else each for each in body]
        for target in (name for x in body if isinstance(x, tree.Update | tree.Method) for name in assigned(x.body)):
            with additions.catching():
                if owner := additions.states.get(target.text):
                    message = f"'{target.text}' belongs to '{owner.name.text}', and only that function can assign it"
                    raise error(target.span, message, "use another name")
        for name in (name for each in body if isinstance(each, tree.Order) for name in each.names):
            with additions.catching():
                if name.text not in additions.states:
                    advice = did_you_mean(name.text, additions.states, f"write 'state {name.text} = zeros(param)'")
                    raise error(
                        name.span, f"state '{name.text}' has no first value, and no function declares it", advice
                    )
        return replace(self._optimizer, body=additions.joined(body))

    def name(self, node: tree.Name) -> tree.Expression:
        if self.additions.is_state(node.text):
            self.meanings[node.text] = None
        return super().name(node)

    def _name_condition(self, name: tree.Name, value: tree.Expression) -> None:
        self.additions.claim(name)
        super()._name_condition(name, value)


class _InFunction(_Caller):
    """One call of a part. `views` and `named` are what it leaves to a caller that has it among its declarations."""

    def __init__(self, caller: _Caller, call: tree.Call, function: tree.Function) -> None:
        super().__init__(caller.functions, caller.additions)
        self._caller, self._call, self._function = caller, call, function
        self.root, self.prefix = caller.root, caller.prefix + self.functions.prefix(call)
        self.stack, self.depth = (*caller.stack, (function, call.span)), caller.depth + 1
        self.conditions, self.obstacle, self.is_declaring = caller.conditions, caller.obstacle, caller.is_declaring
        self.meanings["param"] = Declared(call.span, "param")
        self.views: tree.Block = ()
        self._arguments: dict[str, tree.Expression] = {}  # The bound options are among them.
        # The optimizer's names for the fields of its other options, and for its states and modes.
        self._free: dict[str, str] = {}
        self._kept: dict[str, str] = {}
        self._keys: dict[str, str] = {}  # What the body calls those states and modes, once it is reached.

    def run(self) -> tree.Call:
        call = self._call
        self._check_place()
        self._bind()
        with self.additions.catching(self.called_from):
            copy = self._copy()
            self._caller.reaches |= copy.reaches
            self.functions.copies[callee := replace(call.callee)] = copy
            return tree.Call(call.span, callee, tuple(zip(copy.parameters, self._arguments.values(), strict=True)))
        raise AlreadyReported

    def name(self, node: tree.Name) -> tree.Expression:
        return self.target(node) if node.text in self._keys else super().name(node)

    def target(self, node: tree.Name) -> tree.Name:
        return replace(node, text=self._keys[node.text]) if node.text in self._keys else super().target(node)

    def _name_condition(self, name: tree.Name, value: tree.Expression) -> None:
        declared = (x for each in tree.flatten(self._function.declarations) for x in declared_names(each))
        for other in (each for each in (*self._function.parameters, *declared) if each.text == name.text):
            advice = "use another name, or assign it below the declarations"
            raise error(name.span, f"'{name.text}' is declared twice", advice, (other.span, "it is also declared here"))
        super()._name_condition(name, value)

    def _check_place(self) -> None:
        function, span = self._function, self._call.span
        if any(function is each for each, _ in self._caller.stack):
            raise AlreadyReported  # The resolver reports recursion.
        self.additions.count_call(span, self.depth)
        if self.obstacle and self.functions.declares(function, LASTING):
            message = f"'{function.name.text}' has state, and {self.obstacle}"
            raise error(span, message, "call it once in the update, and give its result a name")

    def _bind(self) -> None:
        function, caller, span = self._function, self._caller, self._call.span
        own = {each.name.text for each in tree.flatten(function.declarations) if isinstance(each, tree.Option)}
        given, bindable = (
            bind(self._call, function.name.text, self.functions.signature(function)),
            self.functions.bindable(function),
        )
        given |= {name: substituted(value, {}) for name, value in function.default_of.items() if name not in given}
        parameters, prefix = [each.text for each in function.parameters], self.functions.prefix(self._call)
        for name in (*given, *(each for each in bindable if each not in given and prefix + each in caller.forwarded)):
            if name in parameters:
                self._arguments[name] = given[name]
            elif isinstance(declared := bindable[name], tree.State):
                self.forwarded[name] = [self._key(given[name])] if name in given else caller.forwarded[prefix + name]
            else:
                values = self._fields(declared, given[name]) if name in given else caller.forwarded[prefix + name]
                fields = fields_of(declared) if name in own else [f"{name} {at}" for at in range(len(values))]
                self._arguments |= dict(zip(fields, values, strict=True))
                self.forwarded[name] = [tree.Name(span, each) for each in fields]
                self.meanings[name] = caller.fixed(given[name]) if isinstance(given.get(name), tree.Name) else None
        self.meanings |= {name: caller.fixed(value) for name, value in self._arguments.items()}

    def _key(self, node: tree.Expression) -> tree.Name:
        key = (
            unicodedata.normalize("NFKC", node.value)
            if isinstance(node, tree.Literal) and isinstance(node.value, str)
            else ""
        )
        if not key.isidentifier():
            raise error(
                node.span, "a call can only give a state another key", 'write a name in quotes, as in "average"'
            )
        return tree.Name(node.span, self._caller.prefix + key)

    def _check_choices(self, option: tree.Option, value: tree.Expression) -> None:
        """Refuses to bind an option with a choice that the part lacks, unless the call is under a test of it."""
        name = self._caller.fixed(value)
        other = self.additions.options.get(name.text) if isinstance(name, tree.Name) else None
        tests = tree.walk(tuple(each.test for each in self.conditions))
        if other is None or any(isinstance(each, tree.Name) and each.text == other.name.text for each in tests):
            return
        for choice in (each for each in _choices(other) if each not in _choices(option)):
            message = f"'{other.name.text}' can be \"{choice}\", and the option '{option.name.text}' can't"
            raise error(value.span, message, "pass one that fits, or put the call under a test of it")

    def _fields(self, option: tree.Option, value: tree.Expression) -> list[tree.Expression]:
        """What a bound option's value gives each of `fields_of(option)`."""
        span, items = value.span, value.items if isinstance(value, tree.Tuple) else (value,)
        if all(isinstance(each, tree.Literal) for each in items):
            options.literal_for(options.declare(option), value)
        if not option.is_tuple:
            self._check_choices(option, value)
            return [value]
        count, preset = len(option.members), list[tree.Expression]([tree.Literal(span, None)] * bool(option.presets))
        if isinstance(value, tree.Literal):
            return [*[tree.Literal(span, math.nan)] * count, value]
        if isinstance(value, tree.Tuple) and len(items) == count:
            return [*items, *preset]
        other = self._caller.options.get(value.text) if isinstance(value, tree.Name) else None
        presets = [{each.value for each in x.presets} for x in (other or option, option)]
        if other and other.is_tuple and len(other.members) == count and presets[0] in (set(), presets[1]):
            return [*(tree.Name(span, each) for each in fields_of(other)), *([] if other.presets else preset)]
        advice = f"pass {count} values in brackets, or an option of the same form"
        raise error(span, f"'{option.name.text}' is a tuple of {count}", advice)

    def _copy(self) -> Copy:
        function = self._function
        for statement in tree.flatten(function.declarations):
            self._declare(statement)
        self.forwarded = {
            name: each for name, each in self.forwarded.items() if name not in (*self.options, *self._kept)
        }
        declarations = self.declarations(function.declarations)
        parameters = [each.text for each in function.parameters]
        bound = self._arguments.keys() - parameters
        hoister = Hoister(
            self,
            self.additions,
            declarations,
            self.calls,
            self.prefix,
            parameters,
            bound,
            self._kept,
            self.is_declaring,
        )
        states = self._hoist(hoister)
        body = self._body()
        for method in (each for each in declarations if isinstance(each, tree.Method)):
            hoister.add_method(self.code(method))
        used = {each.text for each in tree.walk(function.body) if isinstance(each, tree.Name)}
        self.reaches |= {*self._kept.values(), *(full for name, full in self._free.items() if name in used)}
        spans = {name: each.name.span for name, each in self.options.items()}
        spans |= {each.text: each.span for each in function.parameters}
        names = tuple(tree.Name(spans.get(name, function.name.span), name) for name in self._arguments)
        signature = function.span, function.comment, function.name, names, ()
        return Copy(*signature, function.declarations, body, self._free, frozenset(self.reaches), states)

    def _declare(self, statement: tree.Statement) -> None:
        """Gives it its name in the optimizer, and adds it if it is a key of the groups."""
        if not (names := declared_names(statement)):
            return
        additions, call, calls, name = self.additions, self._call.span, self.calls, names[0].text
        full = replace(names[0], text=self.prefix + name)
        if isinstance(statement, tree.State) and name in self.forwarded:
            full = tree.Name((key := self.forwarded[name][0]).span, spelled(key))
            check_declarable(full, is_key=statement.is_shared)
        elif self.prefix and name not in self.forwarded and not isinstance(statement, tree.Method):
            check_declarable(replace(full, span=call), is_key=True)
        match statement:
            case tree.Option():
                self.options[name] = statement
                if name not in self.forwarded:
                    added = additions.add_option(replace(statement, name=full), self.prefix, calls)
                    self.meanings[name] = Declared(call, full.text)
                    self._add_free(dict(zip(fields_of(statement), fields_of(added), strict=True)))
            case tree.Pin():
                if additions.claim(full, calls):
                    additions.late.append(replace(statement, name=full))
                self._add_free({name: full.text})
            case tree.Method():
                additions.claim(names[0], calls, once=True)
            case tree.Mode() | tree.State():
                if isinstance(statement, tree.Mode):
                    additions.add_mode(replace(statement, name=full), calls)
                else:
                    is_one = statement.is_shared
                    additions.claim(full, calls, None if is_one else (self._function, name), once=is_one)
                additions.states[full.text], self._kept[name] = self._function, full.text
                self.meanings[name] = Declared(call, full.text) if isinstance(statement, tree.Mode) else None

    def _add_free(self, names: dict[str, str]) -> None:
        for name, full in names.items():
            meaning = self.root.meanings.get(full, own := Declared(self._call.span, full))
            if not (isinstance(meaning, Declared) and meaning.text == full):
                message = f"the update has assigned '{full}', which this call reads as an option"
                raise error(self.stack[0][1], message, "pass the new value by name, or give it another name")
            self._free[name], self.meanings[name] = full, own

    def _hoist(self, hoister: Hoister) -> Called | None:
        follows_view = self.additions.has_views
        for each in tree.flatten(hoister.declarations):
            follows_view |= isinstance(each, tree.View | Views)
            if isinstance(each, _ADDED) or (isinstance(each, tree.State) and each.is_shared):
                with self.additions.catching(self.called_from):
                    hoister.add(each, follows_view)
        self.views = hoister.views()
        return hoister.states()

    def _body(self) -> tree.Block:
        for loop in (each for each in tree.flatten(self._function.body) if isinstance(each, tree.For)):
            for name in (each for each in assigned((loop,)) if each.text in self._kept):
                advice = "work on a plain name in the loop, and assign the state after it"
                raise error(name.span, f"a loop can't assign the state '{name.text}'", advice)
        declared, self._keys = self.meanings, {name: key_in_function(full) for name, full in self._kept.items()}
        self.meanings = declared | {key: declared[name] for name, key in self._keys.items()}
        body = self.block(self._function.body)
        self.meanings, self._keys = declared, {}
        return body


def _choices(option: tree.Option) -> list[str]:
    literals = (each for member in option.members for each in member.alternatives if isinstance(each, tree.Literal))
    return [each.value for each in literals if isinstance(each.value, str) and not option.is_tuple]
