"""Turns Lark's parse tree into the syntax tree."""

import unicodedata
from dataclasses import replace
from typing import Any, cast

from lark import Token, Tree

from optdsl.common.interface import IDLE
from optdsl.diagnostics import Log, error, limits
from optdsl.diagnostics.source import Source, Span
from optdsl.syntax import literals, tree
from optdsl.syntax.lines import Line, span_of
from optdsl.syntax.spelling import on_one_line

# The grammar fixes what the children of each rule are, which no type can tell.
Parsed = Tree[Any]

_DEFINITIONS = {
    "alias": tree.Alias,
    "pin": tree.Pin,
    "report": tree.Report,
    "mode": tree.Mode,
}
_WORDS = {"True": True, "False": False, "None": None}


class TreeBuilder:
    def __init__(self, source: Source, lines: list[Line], log: Log) -> None:
        self._source = source
        self._log = log
        self._lines = {token.line: line for line in lines for token in line.tokens}
        self._inner: tree.Name | None = None  # What the wrapper at hand calls the rule that it wraps.

    def block(self, parsed: Parsed, depth: int = 0) -> tree.Block:
        """Leaves out `pass`, and strings on lines of their own, which are documentation."""
        children = [parsed] if parsed.data == "branch" else parsed.children
        statements = []
        for child in children:
            if child.data != "pass" and _lone_string(child) is None:
                with self._log.catching():
                    statement = self._statement(child, depth + 1)
                    statements += statement if isinstance(statement, list) else [statement]
        return tuple(statements)

    def _statement(self, parsed: Parsed, depth: int) -> tree.Statement | list[tree.Statement]:
        line = self._lines[parsed.meta.line]
        span, comment = self._span(parsed), "\n".join(map(literals.comment, line.comments)).strip()
        if parsed.data in ("optimizer", "function", "update", "method", "idle", "branch", "loop"):
            span = span_of(self._source, line.tokens[0], line.tokens[-1])
        self._limit(span, depth)

        def expression(child: Parsed) -> tree.Expression:
            return self._expression(child, depth)

        rule: list[Any] = [parsed.data, *parsed.children]
        match rule:
            case "import_from", module, imports:
                names = tuple(self._name(each.children[0]) for each in imports.children)
                aliases = tuple(self._name(each.children[1] or each.children[0]) for each in imports.children)
                return tree.Import(span, comment, self._name(module), names, aliases)
            case "function", name, parameters, body:
                signature = self._signature(parameters.children if parameters else [], depth)
                doc, blocks = literals.docstring(_lone_string(body.children[0]) or ""), self.block(body, depth)
                return tree.Function(span, comment, self._name(name), *signature, *_opened(blocks), doc=doc)
            case "optimizer", name, inner, base, body:
                doc = literals.docstring(_lone_string(body.children[0]) or "")
                inner, base = inner and self._name(inner), base and self._base(base, depth)
                self._inner = inner
                block, self._inner = _as_declarations(self.block(body, depth)), None
                return tree.Optimizer(span, comment, self._name(name), inner, base, doc, block)
            case "option", name, kind, default:
                is_tuple = kind is not None and kind.data == "members"
                parts = kind.children if is_tuple else []
                pairs: list[Any] = [m.children for m in parts if isinstance(m, Tree)] or (
                    [(name, kind)] if kind else []
                )
                presets = tuple(self._literal(each) for each in parts if isinstance(each, Token))
                members = tuple(self._member(*pair) for pair in pairs)
                default = default and expression(default)
                return tree.Option(span, comment, self._name(name), members, is_tuple, default, presets)
            case "group_default", name, value, *words:
                return tree.Default(
                    span, comment, self._name(name), expression(value), tuple(map(self._literal, words))
                )
            case "alias" | "pin" | "report" | "mode" as kind, name, value:
                return _DEFINITIONS[kind](span, comment, self._name(name), expression(value))
            case "formerly", names, value:
                return tree.Formerly(span, comment, self._names(names), expression(value))
            case "state", name, value, *words:
                test = expression(words.pop().children[0]) if words and not isinstance(words[-1], Token) else None
                names = tuple(map(self._name, words))
                return tree.State(span, comment, self._name(name), expression(value), names, test)
            case "order", names:
                return tree.Order(span, comment, self._names(names))
            case "require" | "expect" as word, test, advice:
                advice = literals.string(advice) if advice else ""
                return tree.Require(span, comment, expression(test), _text(line, test), word == "require", advice)
            case "view", value:
                return tree.View(span, comment, expression(value), _text(line, value))
            case "probe", method:
                return tree.Probe(span, comment, self._name(method))
            case "method", name, body:
                doc = literals.docstring(_lone_string(body.children[0]) or "") or comment
                return tree.Method(span, comment, self._name(name), doc, self.block(body, depth))
            case "idle", body:
                return tree.Method(span, comment, tree.Name(span, IDLE), "", self.block(body, depth))
            case "replaces", value:
                return tree.Replaces(span, comment, expression(value))
            case "accept", what:
                return tree.Accept(span, comment, self._name(what))
            case "prefer", what:
                return tree.Prefer(span, comment, self._name(what))
            case "update", body:
                return tree.Update(span, comment, self.block(body, depth))
            case "branch", test, then, otherwise:
                sides = self.block(then, depth), self.block(otherwise, depth) if otherwise else ()
                return tree.If(span, comment, expression(test), _text(line, test), *sides)
            case "loop", names, over, body:
                return tree.For(span, comment, self._names(names), expression(over), self.block(body, depth))
            case "assign", target, "=", value if self._calls_inner(value):
                return _taking_step(span, comment, expression(target), expression(value))
            case "assign", target, "=", value if "tuple" in (target.data, value.data):
                return _several(span, comment, expression(target), expression(value))
            case "assign", target, operator, value:
                return self._assign(span, comment, expression(target), operator, expression(value))
            case "return", value:
                return tree.Return(span, comment, expression(value))
            case "bare", value:
                match node := expression(value):
                    case tree.Call(callee=tree.Name() as callee, arguments=()):
                        return tree.Invoke(span, comment, callee)
                return tree.Bare(span, comment, node)
        raise AssertionError(f"the grammar has a statement that is not built: {parsed.data}")

    def _assign(
        self, span: Span, comment: str, target: tree.Expression, operator: Token, value: tree.Expression
    ) -> tree.Assign:
        target = _target(target)
        if isinstance(value, tree.Tuple) and operator != "=":
            raise error(value.span, f"'{operator}' takes one value", "write decimals with '.'")
        if operator != "=":
            old = tree.Name(target.span, target.text)
            value = tree.Binary(span, old, operator[:-1], value, span_of(self._source, operator))
        return tree.Assign(span, comment, target, value, operator[:-1])

    def _calls_inner(self, parsed: Parsed) -> bool:
        if self._inner is None or parsed.data != "call" or (callee := parsed.children[0]).data != "name":
            return False
        return self._name(cast(Token, callee.children[0])).text == self._inner.text

    def _signature(
        self, parameters: list[Any], depth: int
    ) -> tuple[tuple[tree.Name, ...], tuple[tree.Expression, ...]]:
        names, defaults = [], []
        for token, default in (each.children for each in parameters):
            names.append(self._name(token))
            if default:
                defaults.append(self._expression(default, depth))
            elif defaults:
                raise error(names[-1].span, "this argument follows one with a default", "give it one, or move it first")
        return tuple(names), tuple(defaults)

    def _base(self, parsed: Parsed, depth: int) -> tree.Base:
        token, inner = cast(list[Any], parsed.children)
        name = self._name(token)
        self._limit(name.span, depth)
        return tree.Base(name.span, name.text, inner and self._base(inner, depth + 1))

    def _member(self, name: Token, kind: Parsed) -> tree.Member:
        tokens: list[Any] = kind.children[::2]
        columns: tuple[tree.Name, ...] = ()
        if kind.data == "table":
            tokens, columns = [kind.children[0], *kind.children[2:]], self._names(kind.children[1])
        alternatives = (self._name(t) if t.type == "NAME" else self._literal(t) for t in tokens)
        return tree.Member(self._name(name), tuple(alternatives), columns)

    def _expression(self, parsed: Parsed, depth: int) -> tree.Expression:
        span = self._span(parsed)
        rule: list[Any] = [parsed.data, *parsed.children]
        # Long lists of operands become chains of binary operators, so their length counts as depth.
        depth += max(1, len(parsed.children) - 2)
        self._limit(span, depth)

        def build(child: Parsed) -> tree.Expression:
            return self._expression(child, depth)

        match rule:
            case "name", token:
                return self._name(token)
            case "literal", token:
                return self._literal(token)
            case "tuple", *items:
                return tree.Tuple(span, tuple(map(build, items)))
            case "unary", operator, operand:
                return _unary(span, str(operator), build(operand))
            case "binary" | "logical", left, operator, right:
                place = span_of(self._source, operator)
                return tree.Binary(span, build(left), str(operator), build(right), place)
            case "comparison", *chain:
                operators = tuple(" ".join(comparator.children) for comparator in chain[1::2])
                return tree.Comparison(span, tuple(map(build, chain[::2])), operators)
            case "conditional", then, test, otherwise:
                return tree.Conditional(span, build(then), build(test), build(otherwise))
            case "attribute", owner, name:
                return tree.Attribute(span, build(owner), self._name(name))
            case "subscript", owner, index:
                return tree.Subscript(span, build(owner), build(index))
            case "call", callee, *arguments:
                pairs = (argument.children for argument in arguments)
                return tree.Call(span, build(callee), tuple((k and self._name(k), build(v)) for k, v in pairs))
        raise AssertionError(f"the grammar has an expression that is not built: {parsed.data}")

    def _literal(self, token: Token) -> tree.Literal:
        span = span_of(self._source, token)
        if token.type == "NUMBER":
            return tree.Literal(span, literals.number(token, span))
        return tree.Literal(span, literals.string(token) if token.type == "STRING" else _WORDS[token])

    def _name(self, token: Token) -> tree.Name:
        return tree.Name(span_of(self._source, token), unicodedata.normalize("NFKC", str(token)))

    def _names(self, parsed: Tree[Token]) -> tuple[tree.Name, ...]:
        return tuple(self._name(token) for token in parsed.children if isinstance(token, Token))

    def _span(self, parsed: Parsed) -> Span:
        meta = parsed.meta
        return Span(self._source, meta.line, meta.column, meta.end_line, meta.end_column)

    def _limit(self, span: Span, depth: int) -> None:
        if depth > limits.NESTING:
            message = f"this is nested more than {limits.NESTING} deep"
            self._log.stop(span, message, "give its parts names, on lines of their own")


def _opened(body: tree.Block) -> tuple[tree.Block, tree.Block]:
    """The declarations that open a function, and the rest of it."""
    count = 0
    for index, statement in enumerate(body):
        inside = list(tree.flatten(_as_declarations((statement,))))
        if any(isinstance(each, tree.Assign | tree.Unpack | tree.For | tree.Return) for each in inside):
            break
        if not all(isinstance(each, tree.Condition | tree.If | tree.Bare) for each in inside):
            count = index + 1
    else:
        count = count and len(body)  # It only declares, so the assignments at its end name conditions too.
    return _as_declarations(body[:count]), body[count:]


def _as_declarations(block: tree.Block, is_guarded: bool = False) -> tree.Block:
    """Among declarations, an assignment names a condition, and a call brings in what its function declares."""

    def declaration(statement: tree.Statement) -> tree.Statement:
        match statement:
            case tree.Assign(name=name, value=value, operator="") if not is_guarded and not isinstance(
                value, tree.Literal
            ):
                is_plain = name.text.isidentifier()  # Not one of `a, b = ...`.
                return tree.Condition(statement.span, statement.comment, name, value) if is_plain else statement
            case tree.Invoke(name=name, names=()):
                return tree.Use(statement.span, statement.comment, tree.Call(statement.span, name, ()))
            case tree.Bare(value=tree.Call(callee=tree.Name()) as call):
                return tree.Use(statement.span, statement.comment, call)
            case tree.If(then=then, otherwise=otherwise):
                return replace(
                    statement, then=_as_declarations(then, True), otherwise=_as_declarations(otherwise, True)
                )
        return statement

    return tuple(map(declaration, block))


def _target(node: tree.Expression) -> tree.Name:
    if not isinstance(node, tree.Name):
        advice = "write 'name = value'; to change some elements, use where(condition, new, old)"
        if isinstance(node, tree.Attribute):
            advice = "leave out '.data'" if node.name.text == "data" else f"write {node.name.text} alone"
        raise error(node.span, "only a plain name can be assigned", advice)
    return node


def _several(span: Span, comment: str, targets: tree.Expression, value: tree.Expression) -> list[tree.Statement]:
    """Every value is computed before any name changes, under a name that no spec can spell."""
    names = tuple(map(_target, targets.items if isinstance(targets, tree.Tuple) else (targets,)))
    if isinstance(value, tree.Call | tree.Subscript):
        return [tree.Unpack(span, comment, names, value)]
    items = value.items if isinstance(value, tree.Tuple) else (value,)
    # In brackets, several values for one name are a table. Without them, a comma is more likely a decimal point.
    is_bracketed = (value.span.line, value.span.column) != (items[0].span.line, items[0].span.column)
    if isinstance(targets, tree.Name) and is_bracketed:
        return [tree.Assign(span, comment, targets, value)]
    if len(items) != len(names):
        advice = "give each name one value" + "; write decimals with '.'" * (len(items) > len(names))
        if isinstance(value, tree.Attribute) and value.name.text == "shape":
            advice = "take each size alone: param.shape[-2], param.shape[-1]"
        elif isinstance(value, tree.Name):
            advice += "; for a tuple option, remove this line: its members have their names already"
        raise error(value.span, f"there are {len(names)} on the left of '=', and {len(items)} on the right", advice)
    held = [tree.Name(name.span, f"new {name.text}") for name in names]
    pairs = [*zip(held, items, strict=True), *zip(names, held, strict=True)]
    return [tree.Assign(span, "" if at else comment, *pair) for at, pair in enumerate(pairs)]


def _taking_step(span: Span, comment: str, targets: tree.Expression, call: tree.Expression) -> tree.Invoke:
    assert isinstance(call, tree.Call) and isinstance(call.callee, tree.Name)
    form = f"write 'keep, move = {call.callee.text}()'"
    if call.arguments:
        raise error(call.span, "the inner rule takes no arguments", "it gets 'param' and 'grad' as they are here")
    if not isinstance(targets, tree.Tuple) or len(targets.items) != 2:
        raise error(targets.span, "the inner rule gives two values: a factor of the weights, and a step", form)
    return tree.Invoke(span, comment, call.callee, tuple(map(_target, targets.items)))


def _unary(span: Span, operator: str, operand: tree.Expression) -> tree.Expression:
    if operator != "not" and isinstance(operand, tree.Literal):
        value = operand.value
        if isinstance(value, int | float) and not isinstance(value, bool):
            return tree.Literal(span, -value if operator == "-" else value)
    return tree.Unary(span, operator, operand)


def _lone_string(statement: Any) -> str | None:
    if statement.data != "bare" or statement.children[0].data != "literal":
        return None
    (token,) = statement.children[0].children
    return literals.string(token) if token.type == "STRING" else None


def _text(line: Line, parsed: Parsed) -> str:
    """An expression as the formatter spells it on one line, so that a spec's layout never reaches its program."""
    tokens = [token for token in line.tokens if parsed.meta.start_pos <= (token.start_pos or 0) < parsed.meta.end_pos]
    return literals.plain_text(on_one_line(tokens)).replace("\n", " ")
