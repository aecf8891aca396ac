"""What the generators share: one kernel of a program, taken out and put back."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from hetsched.errors import VariantError
from hetsched.kernel import ir
from hetsched.kernel.analysis import read_program
from hetsched.kernel.cuda.device_code import for_todays_compilers
from hetsched.kernel.info import ProgramInfo, choose_kernel
from hetsched.kernel.loops import uncast
from hetsched.kernel.source import Source, load_any_source
from hetsched.variants.cuda_printing import CudaPrinter, specialised_head, with_typedefs
from hetsched.variants.printing import Printer, tidy

ID_QUERIES = ("get_global_id", "get_local_id")
SIZE_QUERIES = ("get_global_size", "get_local_size", "get_enqueued_local_size")
_COLLECTIVE = re.compile(
    r"(get_\w*)?sub_group|work_group_(?!barrier)|async_work|get_\w+_linear_id|intel_sub"
)
_SPECIALISATION = re.compile(rb"template\s*<\s*>")
_TEXTURE_READ = re.compile(rb"\btex(1Dfetch|[123]D)\s*[<(]")
_REFERENCE = re.compile(rb"\bconst\s[\w\s:<>,]*&\s*\w+\s*=[^=]")
"""The IR takes a reference to a constant for a copy."""


class Rewrite:
    def __init__(self, program: ProgramInfo, kernel: str | None, doing: str) -> None:
        self.program, self.module, self._doing = program, program.module, doing
        self.kernel = self.module.kernels[
            choose_kernel(program.kernels, kernel, self.module.unread).name
        ]
        self.printer = CudaPrinter if program.source.cuda else Printer
        self.functions = self.module.reachable(self.kernel)
        self.new_text = ""
        """What `replaced` last put in the kernel's place."""
        self._words = set(
            re.findall(
                r"\w+",
                "\n".join([program.text.decode(), *program.source.lines * program.source.cuda]),
            )
        )
        if program.errors or program.varies:
            self.refuse(
                self.kernel.line, "its source differs between devices; fix the macros with -D"
            )
        for function in self.functions:
            if program.source.cuda and _TEXTURE_READ.search(program.text, *function.extent[1:]):
                self.refuse(function.line, "it reads a texture")
            for node in function.body.walk():
                self._check(node, function)
        if why := program.kernels[self.kernel.name].why_fixed:
            self.refuse(self.kernel.line, why)
        self.is_volatile = any(function.volatile for function in self.functions)
        called = (
            n.function
            for f in self.module.functions.values()
            for n in f.body.walk()
            if isinstance(n, ir.Call)
        )
        if any(self.module.functions.get(key) is self.kernel for key in called):
            self.refuse(self.kernel.line, "another kernel calls it")

    def _check(self, node: ir.Node, function: ir.Function) -> None:
        if isinstance(node, ir.Unknown):
            why = f"it holds a construct that is not modelled ({node.what})"
            self.refuse(node.line or function.line, why)
        if isinstance(node, ir.Call) and _COLLECTIVE.match(node.name):
            name = node.spelled.partition("(")[0] or node.name
            self.refuse(node.line, f"{name} depends on the shape of the work-group")
        if (
            isinstance(node, ir.Call)
            and node.name in ID_QUERIES + SIZE_QUERIES
            and dimension(node) is None
        ):
            self.refuse(node.line, f"the dimension of {node.name} is not a constant")

    def refuse(self, line: int, why: str) -> NoReturn:
        raise VariantError(
            f"{self.program.source.where(line)}: {self.kernel.name} cannot be {self._doing}: {why}."
        )

    def fresh(self, name: str) -> str:
        """A name that the program does not use."""
        names = itertools.chain(
            [name], (f"{name}{'_' * name[-1].isdigit()}{i}" for i in itertools.count(2))
        )
        self._words.add(free := next(other for other in names if other not in self._words))
        return free

    def head(self, function: ir.Function) -> str:
        """Its text up to the body, as the user wrote it."""
        start, body, end = function.extent
        if function.unprintable:
            self.refuse(function.line, function.unprintable)
        if _REFERENCE.search(self.program.text, body, end):
            self.refuse(function.line, "it declares a reference to a constant")
        written = " ".join(self.program.text[start:body].decode().split())
        return specialised_head(function, written) if self._is_instance(function) else written

    @staticmethod
    def _is_instance(function: ir.Function) -> bool:
        return function.is_kernel and "<" in function.name

    def replaced(
        self, head: str, body: list[str], before: Sequence[str] = (), note: str = ""
    ) -> str:
        """The whole program, with the kernel's new text."""
        text, (start, _, end) = self.program.text, self.kernel.extent
        # A template stays for its other instances, and the new text is a specialisation after it.
        stays = self._is_instance(self.kernel) and not _SPECIALISATION.match(text, start)
        prefix = text[: end if stays else start].decode()
        # What stands before the kernel on its own, such as an attribute, belongs to it.
        kept = (
            max(
                prefix.rfind(";"),
                prefix.rfind("}"),
                *(m.end() - 1 for m in re.finditer(r"#.*\n|^", prefix)),
            )
            + 1
        )
        head = " ".join([*prefix[kept:].split(), head])
        new = "\n".join(
            ["", "", *before, *[f"// {note}"] * bool(note), head + " {", *body, "}", ""]
        )
        self.new_text = tidy(new).strip()
        result = prefix[:kept] + new + text[end:].decode()
        cuda = self.program.source.cuda
        result = tidy(with_typedefs(for_todays_compilers(result)) if cuda else result)
        flags = [word for word in self.program.source.options if word.startswith("-cl-")]
        self.check_result(load_any_source(result, flags, self.kernel.name))
        return result

    def check_result(self, source: Source) -> None:
        module = read_program(source).module
        lost = (why for name, why in module.unread.items() if name not in self.module.unread)
        if error := next(iter(module.errors), None) or next(lost, None):
            why = f"the result does not compile ({error.partition('error: ')[2]})"
            self.refuse(self.kernel.line, why)


def dimension(call: ir.Call) -> int | None:
    argument = uncast(call.args[0]) if call.args else None
    return int(argument.value) if isinstance(argument, ir.Const) else None


def without_tail_returns(body: Sequence[ir.Node]) -> ir.Block:
    """`if (c) return; rest` becomes `if (c) {} else { rest }`, so that the rest stays together."""
    for i, node in enumerate(body):
        if isinstance(node, ir.Return) and not any(isinstance(n, ir.Label) for n in body):
            return ir.Block(tuple(body[:i]))
        if isinstance(node, ir.If) and node.otherwise is None and isinstance(node.then, ir.Block):
            ends = any(isinstance(part, ir.Return) for part in node.then.body)
            if ends and not any(isinstance(part, ir.Label) for part in body):
                rest = without_tail_returns(body[i + 1 :])
                return ir.Block(
                    (
                        *body[:i],
                        replace(node, then=without_tail_returns(node.then.body), otherwise=rest),
                    )
                )
    return ir.Block(tuple(body))
