"""Writes a spec again with a random layout, and perhaps with comments in every place where one may stand."""

import re
from itertools import count

from optdsl.diagnostics.source import Source
from optdsl.syntax.parser import read

REMARKS = ("# note {}", "#tight {}", "##  wide {}  ", "# β\u0302 ({}, 'x\\", "#", "# {} " + "long " * 20)


def scrambled(text, rng, remarks=0.0):
    """`remarks` is the chance of a new comment in each place. With none, only the layout differs."""
    return _Scrambler(rng, remarks).text(text)


class _Scrambler:
    def __init__(self, rng, remarks):
        self.rng, self.remarks, self.numbers = rng, remarks, count()
        self.indents = [""]

    def text(self, text):
        reading = read(Source("", text))
        written = text.split("\n")
        out, done = [], 0
        for line in reading.lines:
            del self.indents[line.depth + 1 :]
            if line.depth == len(self.indents):
                self.indents.append(self.indents[-1] + self.rng.choice([" ", "  ", "\t", " " * 7]))
            indent = self.indents[-1]
            for between in written[done : line.tokens[0].line - 1]:
                out += [indent + between.strip()] if between.strip() else [self.spaces()] * self.rng.randint(1, 3)
            out += self.remark_lines(["", ""])
            after = [each for each in line.comments if each.start_pos > line.tokens[0].start_pos]
            done = max(each.end_line for each in [*line.tokens, *after])
            code = indent + self.code(line.tokens) + self.spaces()
            after += self.some_remarks()
            out += [code + "".join(after[:1]), *(" " * len(code.split("\n")[-1]) + each for each in after[1:])]
        return "\n".join([*out, *written[done:], *self.remark_lines([""])]).rstrip("\n") + self.rng.choice(["", "\n\n"])

    def code(self, tokens):
        tokens = self.bracketed(list(tokens))
        code, is_call, last = "", [], None
        for token in tokens:
            if token == ")" and is_call[-1] and last not in ("(", ",") and self.rng.random() < 0.2:
                code += self.gap(True) + ","
            if last is not None:
                would_join = re.match(r"\w[\w.\"']|[\"']{2}|[-+*/<>=!]{2}", last[-1] + token[0])
                code += self.gap(bool(is_call)) or " " * bool(would_join or last[-1] == ".")
            if token in ("(", "["):
                is_call.append(getattr(last, "type", "") == "NAME" and tokens[0] != "optimizer")
            elif token in (")", "]"):
                is_call.pop()
            code, last = code + self.requoted(token), token
        return code

    def bracketed(self, tokens):
        """Puts brackets round a value where they mean nothing."""
        is_header = tokens[0] in ("if", "elif") and tokens[-1] == ":"
        is_assignment = len(tokens) > 2 and tokens[1] in ("=", "+=", "-=", "*=")
        while (is_header or is_assignment or tokens[0] == "return") and self.rng.random() < 0.3:
            tokens.insert(1 + is_assignment, "(")
            tokens.insert(len(tokens) - is_header, ")")
        return tokens

    def requoted(self, token):
        can_change = token.startswith('"') and "'" not in token and '"' not in token.strip('"')
        return token.replace('"', "'") if can_change and self.rng.random() < 0.5 else token

    def gap(self, in_brackets):
        if in_brackets and self.rng.random() < 0.15:
            lines = ["".join(self.some_remarks()[:1]), *self.remark_lines([""])]
            return self.spaces() + "\n".join(lines) + "\n" + self.spaces()
        return " \\\n" + self.spaces() if self.rng.random() < 0.02 else self.spaces()

    def spaces(self):
        return self.rng.choice(["", "", " ", "   ", "\t"])

    def some_remarks(self):
        number = self.rng.randint(1, 2) if self.rng.random() < self.remarks else 0
        return [self.rng.choice(REMARKS).format(next(self.numbers)) for _ in range(number)]

    def remark_lines(self, blanks):
        lines = [" " * self.rng.randint(0, 12) + each for each in self.some_remarks() + self.some_remarks()]
        return self.rng.sample(lines + blanks, len(lines) + self.rng.randint(0, len(blanks))) if lines else []
