"""Resolves every name and call, in all of the text: dead sides and functions that nothing calls too."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter

from optdsl.check import advice
from optdsl.check.inner import InnerRule
from optdsl.check.modules import Module
from optdsl.check.outline import Ancestor, Outline
from optdsl.check.parts import Copy, Functions, declared_names, fields_of, key_in_function, members_of
from optdsl.check.statics import Passed
from optdsl.check.vocabulary import BUILTINS, CONSTANTS, GIVEN, OWN_RANK, SCALARS, TENSORS, Signature, check_declarable
from optdsl.common.settings import SETTINGS
from optdsl.diagnostics import AlreadyReported, Log, SpecError, error
from optdsl.ir import DECOMPOSITIONS, REDUCTIONS, Given
from optdsl.syntax import tree

Owner = tree.Function | tree.Optimizer


@dataclass(frozen=True)
class Callee:
    """A spec's function or a built-in's name, with the arguments of one call by their parameters' names."""

    function: tree.Function | str
    arguments: dict[str, tree.Expression]


@dataclass
class Resolution:
    """`broken` has the nodes whose errors are reported. `reads` has the names that each definition reads.

    `routines` are the functions that multiply matrices, transpose them or loop.
    """

    calls: dict[tree.Call, Callee] = field(default_factory=dict)
    facts: dict[tree.Expression, Given] = field(default_factory=dict)
    constants: dict[tree.Name, float] = field(default_factory=dict)
    inner_options: dict[tree.Expression, str] = field(default_factory=dict)  # For `Inner.lr`: the option's name.
    broken: set[tree.Expression] = field(default_factory=set)
    reads: dict[Owner, set[str]] = field(default_factory=dict)
    routines: set[tree.Function] = field(default_factory=set)
    whole_numbers: set[int] = field(default_factory=set)


def resolve(modules: Iterable[Module], functions: Functions, outline: Outline | None, log: Log) -> Resolution:
    resolution = Resolution()
    calls = {}
    for module in modules:
        for function in module.definitions.values():
            if isinstance(function, tree.Function):
                resolver = _Resolver(function, functions, resolution, log, outline)
                resolver.function(function)
                calls[function] = resolver.calls
    _refuse_recursion(calls, resolution, log)
    if outline:
        for each in outline.lineage:
            _Resolver(each.optimizer, functions, resolution, log, outline).optimizer(each, outline)
        for copy in (each for each in functions.copies.values() if each.body):
            _Resolver(copy, functions, resolution, log, outline).copy(copy)
    return resolution


def assigned(block: tree.Block) -> list[tree.Name]:
    kinds = tree.Assign | tree.Unpack | tree.For | tree.Invoke
    statements = (each for each in tree.flatten(block) if isinstance(each, kinds))
    return [name for each in statements for name in ((each.name,) if isinstance(each, tree.Assign) else each.names)]


def _needs_routine(node: tree.Expression | tree.Statement) -> bool:
    match node:
        case tree.For() | tree.Binary(operator="@") | tree.Attribute(name=tree.Name(text="T")):
            return True
    return False


class _Resolver:
    """Resolves one function or optimizer."""

    def __init__(
        self, owner: Owner, functions: Functions, resolution: Resolution, log: Log, outline: Outline | None
    ) -> None:
        self._outline = outline
        self.calls: dict[tree.Function, list[tree.Call]] = {}
        self._owner, self._functions = owner, functions
        self._resolution = resolution
        self._log = log
        self._reads = resolution.reads[owner] = set()
        self._visible: set[str] = set()
        self._hidden: dict[str, advice.Explanation] = {}
        self._in_routine = False
        self._inner: InnerRule | None = None

    def function(self, function: tree.Function) -> None:
        self._declare([function.name])
        self._declare(function.parameters, TENSORS)
        declared = [name for each in tree.flatten(function.declarations) for name in declared_names(each)]
        for index, name in enumerate((*function.parameters, *declared)):
            if any(name.text == earlier.text for earlier in function.parameters[:index]):
                self._log.error(name.span, f"'{name.text}' is already an argument", "use another name")
        self._defaults(function)
        own = {*(name.text for name in (*function.parameters, *declared)), *self._functions.conditions(function)}
        self._visible = {*GIVEN, *own}
        self._statements(function.declarations)
        for method in (each for each in function.declarations if isinstance(each, tree.Method)):
            self._visible = {*GIVEN, *own}
            self._body(method.body, own)
        if function.body or not function.declarations:
            self._code(function, own)

    def copy(self, copy: Copy) -> None:
        for each in (x for x in copy.declarations if isinstance(x, tree.Option) and x.name.text not in fields_of(x)):
            self._hide_tuple(each.name.text, fields_of(each))
        self._code(copy, {*(name.text for name in copy.parameters), *copy.options, *map(key_in_function, copy.reaches)})

    def _defaults(self, function: tree.Function) -> None:
        for value in function.defaults:
            names = (each for each in tree.walk(value) if isinstance(each, tree.Name) and each.text not in CONSTANTS)
            if name := next(names, None):
                self._resolution.broken.add(value)
                self._log.error(
                    name.span, "an argument's default must be written out", "to follow an option, declare it"
                )
            else:
                self._expression(value)

    def _hide_tuple(self, name: str, members: Iterable[str]) -> None:
        self._hidden[name] = (f"'{name}' is a tuple", f"use its members by name: {', '.join(members)}")

    def _code(self, function: tree.Function, own: set[str]) -> None:
        self._visible = {*SCALARS, *own}
        self._hidden |= {name: (f"a function can't see '{name}'", "pass it as an argument") for name in TENSORS}
        self._in_routine = any(map(_needs_routine, tree.walk(function.body)))
        self._body(function.body, own)
        calls = (self._resolution.calls.get(each) for each in tree.walk(function.body) if isinstance(each, tree.Call))
        if self._in_routine or any(callee and callee.function in DECOMPOSITIONS for callee in calls):
            self._resolution.routines.add(function)
        if not self._always_returns(function.body):
            message = f"'{function.name.text}' can end without a result"
            self._log.error(function.name.span, message, "end every path with 'return value'")

    def optimizer(self, ancestor: Ancestor, outline: Outline) -> None:
        optimizer, own = ancestor.optimizer, ancestor.names
        if optimizer.inner:
            inner = {*outline.option_names, *outline.states, *outline.shared}.difference(own)
            self._inner = InnerRule(optimizer, outline)
            self._hidden = {name: self._inner.why_hidden(name) for name in inner}
        for name, option in outline.options.items():
            if option.is_tuple and not option.preset and name in own:
                self._hide_tuple(name, (member.name for member in option.fields))
            for member in (each for each in members_of(option) if name in own and each not in own):
                hint = f"to read it here too, declare 'option {name}' in the optimizer"
                self._hidden.setdefault(member, (f"'{member}' is a name of the function that declares '{name}'", hint))
        self._visible = (declared := {*GIVEN, *own} - self._hidden.keys()).copy()
        self._statements(optimizer.body)
        for block in (each for layer in outline.layers if layer.optimizer is optimizer for each in layer.blocks):
            self._visible = declared.copy()
            self._body(block.body, own)

    def _body(self, block: tree.Block, declared: Collection[str] = ()) -> None:
        names = assigned(block)
        self._declare(names, {*TENSORS, *(SETTINGS.keys() & declared)})
        self._visible.update(name.text for name in names)
        self._statements(block)

    def _declare(self, names: Iterable[tree.Name], allowed: Collection[str] = ()) -> None:
        for name in names:
            if name.text not in allowed:
                with self._log.catching():
                    check_declarable(name)

    def _always_returns(self, block: tree.Block) -> bool:
        for index, statement in enumerate(block):
            sides = (statement.then, statement.otherwise) if isinstance(statement, tree.If) else ((),)
            returns = [self._always_returns(side) for side in sides]
            if isinstance(statement, tree.Return) or all(returns):
                if index + 1 < len(block):
                    self._log.error(block[index + 1].span, "this line is after the last 'return'", "remove it")
                return True
        return False

    def _statements(self, block: tree.Block) -> None:
        for statement in tree.flatten(block):
            match statement:
                case tree.Require():
                    # An option that only a requirement reads has no effect, so it is still unused.
                    reads, self._reads = self._reads, set()
                    self._expression(statement.test)
                    self._reads = reads
                case tree.For(over=tree.Tuple() as rows) | tree.View(value=tree.Tuple() as rows):
                    self._expression(rows)
                case tree.For(over=tree.Call(callee=tree.Name(text="range"), arguments=bounds)):
                    self._expressions(*(node for _, node in bounds))
                case tree.If():
                    self._expression(statement.test)
                case tree.Condition() | tree.Use():
                    self._expression(statement.value)
                case tree.State(condition=condition) if condition:
                    self._expressions(statement.value, condition)
                case tree.Assign() | tree.Unpack() | tree.State() | tree.Report() | tree.Default() | tree.Return():
                    self._expression(statement.value)

    def _expression(self, node: tree.Expression) -> None:
        with self._log.catching():
            try:
                self._resolve(node)
            except SpecError:
                self._resolution.broken.add(node)
                raise

    def _expressions(self, *nodes: tree.Expression) -> None:
        for node in nodes:
            self._expression(node)

    def _resolve(self, node: tree.Expression) -> None:
        match node:
            case tree.Name(text=name):
                self._reads.add(name)
                if name in CONSTANTS and name not in self._visible and name not in self._hidden:
                    self._resolution.constants[node] = CONSTANTS[name]
                elif name not in self._visible:
                    raise error(node.span, *self._why_unknown(name))
            case Passed():  # Its names are checked where it is written.
                names = {each.text for each in tree.walk(node) if isinstance(each, tree.Name)}
                names -= {self._inner.name} if self._inner else set()
                outer, self._visible = self._visible, self._visible | names
                self._expressions(node.value)
                self._visible = outer
            case tree.Literal(value=int(number)):
                self._resolution.whole_numbers.add(number)
            case tree.Tuple():
                self._expressions(*node.items)
            case tree.Unary():
                self._expressions(node.operand)
            case tree.Binary():
                self._expressions(node.left, node.right)
                if node.operator in advice.FOREIGN_OPERATORS:
                    raise error(node.operator_span, *advice.FOREIGN_OPERATORS[node.operator])
            case tree.Comparison():
                self._expressions(*node.operands)
            case tree.Conditional():
                self._expressions(node.then, node.test, node.otherwise)
            case _ if node in self._resolution.inner_options:  # A part's named condition holds a wrapper's argument.
                pass
            case tree.Attribute(owner=tree.Name() as owner) if self._inner and self._is_inner(owner):
                self._resolution.inner_options[node] = self._inner.option(node)
            case tree.Attribute() | tree.Subscript() if matrix := self._matrix_in(node):
                self._expressions(matrix)
            case tree.Subscript() if self._may_take_a_row(node):
                self._expressions(node.owner, node.index)
            case tree.Attribute() | tree.Subscript():
                self._resolution.facts[node] = self._fact(node)
            case tree.Call():
                if found := advice.for_call(node, self._functions.module_of(node.callee).homes):
                    raise error(node.span, *found)
                self._expressions(*(value for key, value in node.arguments if not self._is_scope(node, key)))
                self._resolution.calls[node] = self._callee(node)

    def _why_unknown(self, name: str) -> advice.Explanation:
        if name in self._hidden:
            return self._hidden[name]
        if isinstance(self._owner, tree.Function) and self._outline and (kind := self._outline.kind_of(name)):
            return advice.for_name_of_the_optimizer(name, kind)
        return advice.for_unknown_name(name, self._visible, self._inner.name if self._inner else None)

    def _is_inner(self, name: tree.Name) -> bool:
        return self._inner is not None and name.text == self._inner.name and name.text not in self._visible

    def _is_scope(self, call: tree.Call, keyword: tree.Name | None) -> bool:
        """What follows `per=` in a reduction is a word, and no value."""
        name = call.callee.text if isinstance(call.callee, tree.Name) else ""
        is_built_in = name in REDUCTIONS and name not in self._functions.module_of(call.callee).homes
        return keyword is not None and keyword.text == "per" and is_built_in

    def _may_take_a_row(self, node: tree.Subscript) -> bool:
        """Whether this could index a table. Only elaboration can tell if a name holds one."""
        if isinstance(node.index, tree.Literal) and isinstance(node.index.value, str):
            return False
        owner = node.owner
        return isinstance(owner, tree.Tuple) or (
            isinstance(owner, tree.Name) and owner.text not in {*TENSORS, *self._hidden}
        )

    def _matrix_in(self, node: tree.Attribute | tree.Subscript) -> tree.Expression | None:
        """The `x` of `x.T` or `x.shape[i]`. A routine may call its own argument `param`."""
        match node:
            case tree.Attribute(name=tree.Name(text="T")):
                return node.owner
            case tree.Subscript(owner=tree.Attribute(name=tree.Name(text="shape"), owner=owner)):
                is_param = isinstance(owner, tree.Name) and owner.text == "param"
                return None if is_param and not (self._in_routine and "param" in self._visible) else owner
        return None

    def _fact(self, node: tree.Attribute | tree.Subscript) -> Given:
        match node:
            case tree.Attribute(
                owner=tree.Name(text="param"), name=tree.Name(text="ndim" | "numel" | "prefers_bfloat16" as fact)
            ):
                return Given(fact)
            case tree.Attribute(owner=tree.Name(text="param"), name=tree.Name(text="own_ndim")):
                return OWN_RANK
            case tree.Attribute():
                raise error(node.span, *advice.for_attribute(node))
        match node.owner:
            case tree.Attribute(owner=tree.Name(text="param"), name=tree.Name(text="shape" | "own_shape" as which)):
                if isinstance(node.index, tree.Literal) and type(node.index.value) is int:
                    return Given(which, node.index.value, is_static=which == "own_shape")
                raise error(node.index.span, "an axis must be a whole number, written out", "such as 0 or -1")
            case tree.Attribute():
                raise error(node.owner.span, *advice.for_attribute(node.owner))
            case tree.Name(text=name) if name in self._hidden:
                raise error(node.span, *self._hidden[name])
        raise error(node.span, *advice.for_subscript(node))

    def _callee(self, call: tree.Call) -> Callee:
        callee = call.callee
        if isinstance(callee, tree.Attribute):
            raise error(callee.span, *advice.for_method(callee))
        if not isinstance(callee, tree.Name):
            raise error(callee.span, "this is not a function", "to multiply, write '*'")
        name, module = callee.text, self._functions.module_of(callee)
        function = self._functions.copies.get(callee) or module.definition(name)
        if isinstance(function, Copy):
            self._reads |= function.reaches
        elif (
            isinstance(self._owner, tree.Optimizer)
            and (part := self._functions.written(call))
            and self._functions.declares(part)
        ):
            message = f"'{name}' has declarations, which a derived optimizer can't add"
            raise error(callee.span, message, "call it in the base")
        if isinstance(function, tree.Function):
            self.calls.setdefault(function, []).append(call)
            given = bind(call, name, self._functions.signature(function))
            return Callee(function, given | {x: value for x, value in function.default_of.items() if x not in given})
        if name in module.homes and function is None:
            raise AlreadyReported
        if name in BUILTINS:
            return Callee(name, bind(call, name, BUILTINS[name]))
        if self._is_inner(callee):
            form = f"write '{name}()' on a line of its own, or 'keep, move = {name}()'"
            raise error(call.span, "the inner rule can't be called inside an expression", form)
        if name in self._visible:
            raise error(callee.span, f"'{name}' is not a function", "to multiply, write '*'")
        raise error(callee.span, *advice.for_unknown_function(name, [*BUILTINS, *module.homes]))


def bind(call: tree.Call, name: str, signature: Signature) -> dict[str, tree.Expression]:
    form = signature.spelled(name)
    parameters = signature.required + signature.optional
    bound: dict[str, tree.Expression] = {}
    has_keywords = False
    for position, (keyword, argument) in enumerate(call.arguments):
        if keyword:
            has_keywords = True
            if keyword.text not in parameters + signature.by_name:
                message = f"'{name}' has no argument '{keyword.text}'"
                raise error(keyword.span, message, advice.for_unknown_keyword(name, keyword.text, form))
            if keyword.text in bound:
                raise error(keyword.span, f"'{keyword.text}' is given twice", f"the form is {form}")
            bound[keyword.text] = argument
        elif has_keywords:
            raise error(argument.span, "this argument follows a named one", "name it too, or move it first")
        elif position < len(parameters) or signature.is_variadic:
            bound[parameters[position] if position < len(parameters) else str(position)] = argument
        else:
            raise error(argument.span, f"'{name}' has too many arguments", f"the form is {form}")
    for parameter in signature.required:
        if parameter not in bound:
            hint = f"; over the elements of x, write a{name}(x)" if signature.is_variadic else ""
            raise error(call.span, f"'{name}' is missing its argument '{parameter}'", f"the form is {form}{hint}")
    return bound


def _refuse_recursion(
    calls: dict[tree.Function, dict[tree.Function, list[tree.Call]]], resolution: Resolution, log: Log
) -> None:
    while True:
        try:
            TopologicalSorter(calls).prepare()
        except CycleError as cycle:
            callee, caller, *_ = cycle.args[1]
            for call in calls[caller].pop(callee):
                resolution.broken.add(call)
                message = f"'{caller.name.text}' calls itself through this call"
                log.error(call.span, message, "functions are inlined, so they can't recurse")
        else:
            return
