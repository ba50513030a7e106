"""Writes random Python functions of loops and conditions over the rows of a tensor."""

import random

# The values stay small whole numbers, so no test on them is decided by rounding.
PRELUDE = """\
import torch
from types import SimpleNamespace

def wrap(v):
    return (v + 5) % 11 - 5

def model(x):
    T = len(x)
    a, b, acc = x[0] * 0, x[-1] + 1, torch.zeros(3)
    box, table = SimpleNamespace(h=x[0] * 2), {"h": x[0] - 1}
    out, items = torch.zeros_like(x), [x[0] * 3]
    n, last = 0, None
"""
EARLY = "a, b, acc, box.h, table['h'], out, torch.stack(items), n"
PLACES = ["a", "b", "box.h", "table['h']"]
HEADS = [
    ("for {t} in range(T):", "x[{t}]"),
    ("for {t} in range(1, T):", "x[{t} - 1]"),
    ("for {t} in range(T - 1, -1, -2):", "x[{t}]"),
    ("for {t} in range(2, T - 1, 3):", "x[{t} + 1]"),
    ("for {t} in reversed(range(T)):", "x[{t}]"),
    ("for {t} in range(0, T, 4):", "x[{t} : {t} + 4].sum(0)"),
    ("for {t}, r{t} in enumerate(x):", "r{t}"),
    ("for {t}, r{t} in enumerate(x.split(3)):", "r{t}.sum(0)"),
    ("for {t}, r{t} in zip(range(T), x[1:].unbind()):", "r{t}"),
    ("for {t}, r{t} in enumerate(items[::-1][:3]):", "r{t}"),
    ("for {t} in range(int(x[0, 0].abs())):", "x[0]"),
    ("for {t} in range(2):", "x[-1]"),
]


class Writer:
    def __init__(self, seed):
        self.random, self.rows, self.indices = random.Random(seed), ["x[0]"], ["T"]

    def function(self):
        lines = [*self.loop(2), *self.block(1, in_loop=False)]
        lines += ["if last is not None:", "    a = a + last", f"return {EARLY}"]
        return PRELUDE + "".join(f"    {line}\n" for line in lines)

    def pick(self, *options):
        return self.random.choice(options)

    def tensor(self):
        first = self.pick(*PLACES, "items[-1]", "acc")
        second = self.pick(self.rows[-1], self.rows[-1], self.indices[-1], "n", "len(items)")
        return f"wrap({first} {self.pick('+', '-', '* 2 +')} {second})"

    def test(self, depth=1):
        index, value = self.indices[-1], f"{self.tensor()}[{self.random.randrange(3)}]"
        tests = [f"{value} > 0", f"{value}.item() < -2", f"{value} == 1", "len(items) > 3"]
        if len(self.indices) > 1:
            tests += [f"{index} == {self.pick(0, 1, 5, 11)}", f"{index} % 3 == 1", "n > 4"]
        if depth and self.random.random() < 0.25:
            return f"({self.test(0)}) {self.pick('and', 'or', 'and not')} ({self.test(0)})"
        return self.pick(*tests)

    def simple(self):
        row = self.indices[-1] if len(self.indices) > 1 else 0
        return self.pick(
            *[f"{self.pick(*PLACES)} = {self.tensor()}"] * 3,
            "a, b = b, a",
            f"acc += {self.rows[-1]}",
            f"out[{row} % T] = {self.tensor()}",
            f"items.append({self.tensor()})",
            f"items.insert(0, {self.tensor()})",
            f"n += {self.pick(1, 2, self.indices[-1])}",
            f"last = {self.tensor()}",
        )

    def block(self, depth, in_loop=True):
        lines = []
        for _ in range(self.random.randint(1, 3)):
            kind = self.random.random() if depth else 1
            if kind < 0.15:
                lines += self.loop(depth - 1)
            elif kind < 0.35:
                lines += [f"if {self.test()}:", *indented(self.block(depth - 1, in_loop))]
                lines += self.pick([], ["else:", *indented(self.block(0))])
            elif kind < 0.5 and in_loop:
                jump = self.pick("break", "break", "continue", f"return {EARLY}")
                lines += [f"if {self.test()}:", f"    {jump}"]
            else:
                lines.append(self.simple())
        return lines

    def loop(self, depth):
        t = f"t{len(self.indices)}"
        if self.random.random() < 0.2:
            test = self.pick(f"{t} < T - 1", f"{t} < 6 and {self.test(0)}")
            head, row = [f"{t} = -1", f"while {test}:", f"    {t} += 1"], f"x[{t} % T]"
        else:
            line, row = (text.format(t=t) for text in self.random.choice(HEADS))
            head = [line]
        self.rows.append(row)
        self.indices.append(t)
        body = [self.simple(), *self.block(depth)]
        self.rows.pop()
        self.indices.pop()
        return [*head, *indented(body), *self.pick([], [], [], ["else:", f"    {self.simple()}"])]


def indented(lines):
    return [f"    {line}" for line in lines]
