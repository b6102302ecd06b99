"""How the time and the output of a build grow with the size of a spec, in multiples of Adafactor.

python -m benchmarks.build_scaling [COPIES ...]
"""

import argparse
import re
import timeit
from functools import partial

from optdsl.common import resources
from optdsl.compiler import generate
from optdsl.frontend import analyse, source_from_text


def stacked_adafactor(copies: int, chained: bool = False) -> str:
    """One optimizer that holds Adafactor several times, each with its own options, state and values.

    Side by side, the copies all start from the same parameter. Chained, each starts from the one before.
    """
    text = (resources.folder("specs") / "adafactor.opt").read_text(encoding="utf-8")
    declarations, update = text.partition("replaces torch.optim.Adafactor\n")[2].split("    update:\n")
    names = {*re.findall(r"(\w+)(?:: float|: \(| = )", re.sub("#.*", "", declarations + update))} - {"param", "float"}
    own_name = re.compile(rf"\b({'|'.join(names)})\b")
    if not chained:
        update = update.replace("param = ", "total += ")

    def repeated(part: str) -> str:
        return "".join(own_name.sub(rf"\1_{number}", part) for number in range(copies))

    body = repeated(update) if chained else f"        total = 0\n{repeated(update)}        param = total / {copies}\n"
    return f"optimizer Stacked:\n{repeated(declarations)}    update:\n{body}"


def built_bytes(text: str) -> int:
    program = analyse(source_from_text(text, "stacked.opt")).program
    assert program is not None
    return sum(len(content.encode()) for content in generate(program, "stacked.opt").values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("copies", nargs="*", type=int, default=[1, 2, 5, 10], metavar="COPIES")
    parser.add_argument("--chained", action="store_true", help="make each copy wait for the one before")
    arguments = parser.parse_args()
    print("| Copies | Spec | Output | Output per byte | Time | Time per copy |\n|---|---|---|---|---|---|")
    for copies in arguments.copies:
        text = stacked_adafactor(copies, arguments.chained)
        size = built_bytes(text)
        seconds = min(timeit.repeat(partial(built_bytes, text), number=1, repeat=3))
        sizes = f"{len(text) / 1000:.1f} kB | {size / 1000:.0f} kB | {size / len(text):.0f}"
        print(f"| {copies} | {sizes} | {seconds:.2f} s | {seconds / copies:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
