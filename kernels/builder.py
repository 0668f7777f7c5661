"""Builds one kernel: a template from a .cl file, plus generated functions that read and write its tensors."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, cast

import jinja2
import numpy as np

from .formats import format_of
from .lanes import without_borders
from .language.errors import Unsupported
from .language.expression import TRUE, Expr, Index, constant, flatten, symbol
from .language.sizes import Size
from .language.tensor import Constant, Copy, Input, Tensor
from .language.types import DOUBLE, FLOAT, HALF, INT32, DType, c_type, is_float, register_type, suffix
from .language.views import Rearranged
from .launch import STATUS_BYTES, Array, Block, Launch, Source, Weight
from .pixels import folding, image_for, pack_pixels, whole_pixels
from .precision import stored_type
from .statements import Statements, first_of_run
from .target import Settings

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("headrace.kernels", "."),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)


class Generated(Tensor):
    """A tensor with a kernel of its own. Its operands are stored tensors or constants, or views of them."""

    takes_epilogue = True  # whether its kernel stores through `Kernel.define_epilogue`, and so can fuse what follows

    def generate(self, job: Job) -> list[Launch]:
        raise NotImplementedError


class Entropy(Tensor):
    """64 bits that are new in every run, and unlike those of any other such tensor."""

    inline = True

    def __init__(self) -> None:
        super().__init__((), np.dtype(np.uint64))


@dataclass(eq=False)
class Group:
    """What one kernel computes. Only `root` is stored.

    `anchors` are the generated tensors in it: none, one, or reductions over the same rows. `route` holds the
    views that lead from the kernel's own index to the root's.
    """

    root: Tensor
    anchors: list[Generated] = field(default_factory=list)
    route: tuple[Rearranged, ...] = ()
    spreads: bool = False  # the root has an element for each one that the reductions read, as in a softmax

    @property
    def label(self) -> str:
        root = self.root
        return (self.anchors[-1] if self.anchors else root.operands[0] if isinstance(root, Copy) else root).label


@dataclass
class Shared:
    """What all the kernels of one trace have in common."""

    settings: Settings
    blocks: dict[Tensor, Block]
    status: Block = field(default_factory=lambda: Block("status", "status", STATUS_BYTES))
    streams: dict[Entropy, int] = field(default_factory=dict)
    checks: dict[str, int] = field(default_factory=dict)
    images: dict[Tensor, Block] = field(default_factory=dict)  # where `element` reads these, in place of `blocks`
    weights_in_images: bool = False


@dataclass(frozen=True)
class Job:
    group: Group
    shared: Shared
    to_image: bool = False  # stores of whole pixels go to the root's image

    @property
    def settings(self) -> Settings:
        return self.shared.settings


def address_in(x: Tensor, index: Index) -> Expr:
    """Where an element of a stored tensor lies, in elements from its start."""
    order = range(x.rank) if x.known else x.order
    return flatten([index[axis] for axis in order], [x.shape[axis] for axis in order])


def _weight_array(x: Tensor, dtype: DType) -> Array:
    return np.ascontiguousarray(x.array(), dtype)


class Kernel:
    """Collects a kernel's arguments and functions while its generator describes it."""

    def __init__(self, job: Job) -> None:
        self.settings, self.group, self._shared = job.settings, job.group, job.shared
        self._to_image = job.to_image
        self._pointers: dict[Block | Weight, tuple[str, str]] = {}  # each one's name and C type
        self._writes: set[Block] = set()
        self._sizes: dict[int, str] = {}
        self._libraries: dict[tuple[str, DType, int], None] = {}
        self._functions: list[str] = []

    def size(self, size: int) -> str:
        """C text for a size: a literal, or an argument if it varies."""
        return self._sizes.setdefault(size, f"size{len(self._sizes)}") if isinstance(size, Size) else str(size)

    def pointer(self, x: Tensor, writes: bool = False) -> str:
        """The name of a pointer to a stored or known tensor."""
        dtype = stored_type(x, self.settings)
        if x.known:
            return self.attach(Weight((x.key, dtype), x.size * dtype.itemsize, lambda: _weight_array(x, dtype)), dtype)
        return self.attach(self._shared.blocks[x], dtype, writes)

    def attach(self, memory: Block | Weight, dtype: DType, writes: bool = False) -> str:
        """The name of a pointer to any memory, such as a scratch block of the generator's own."""
        if writes:
            self._writes.add(cast(Block, memory))
        cell = format_of(dtype).cell
        self._require(cell)
        kind = "image2d_t" if memory.image else "ushort" if cell == HALF else c_type(cell)
        return self._pointers.setdefault(memory, (f"data{len(self._pointers)}", kind))[0]

    def _image(self, x: Tensor, dtype: DType) -> Block | Weight | None:
        if x.known and self._shared.weights_in_images and (image := image_for(x, dtype, self.settings.target)):
            return Weight((x.key, image), image.nbytes, lambda: pack_pixels(x, image), image=image)
        return self._shared.images.get(x)

    def status(self) -> str:
        return self.attach(self._shared.status, np.dtype(np.int32), writes=True)

    def check_number(self, message: str) -> str:
        """An argument, so that layers which differ only in their names share a program."""
        number = self._shared.checks.setdefault(message, len(self._shared.checks) + 1)
        return self._sizes.setdefault(number, f"size{len(self._sizes)}")

    def include(self, library: str, dtype: DType, width: int) -> None:
        self._require(dtype)
        self._libraries[library, dtype, width] = None

    def _require(self, dtype: DType) -> None:
        if dtype == DOUBLE and not self.settings.target.doubles:
            raise Unsupported(f"{self.settings.target.name} has no float64")

    def element(
        self, x: Tensor, index: Sequence[Expr], given: Mapping[Any, Expr] | None = None, guard: Expr = TRUE
    ) -> Expr:
        """An element of `x`: read if it is stored, and computed here if not. `given` tensors have that value."""

        @cache
        def fetch(x: Tensor, index: Index, guard: Expr) -> Expr:
            if given and x in given:
                return given[x]
            if x.size == 0:
                return constant(0, x.dtype)
            if isinstance(x, Constant) and (x.varying or x.size == 1):
                return x.element(index, fetch, guard)
            if x.known or isinstance(x, Input) or (x in self._shared.blocks and x is not self.group.root):
                form = format_of(stored_type(x, self.settings))
                if self.settings.images and (image := self._image(x, stored_type(x, self.settings))):
                    name = self.attach(image, form.cell)
                    return Expr("pixel", register_type(form.cell), (*folding(x).locate(index), guard), name)
                source = (self.pointer(x), form.cell)
                return form.decode(Expr("read", register_type(form.cell), (address_in(x, index), guard), source))
            return self._entropy(x) if isinstance(x, Entropy) else x.element(index, fetch, guard)

        return fetch(x, tuple(index), guard)

    def _entropy(self, x: Entropy) -> Expr:
        stream = self._shared.streams.setdefault(x, len(self._shared.streams))
        low, high = (Expr("read", INT32, (constant(at), TRUE), (self.status(), INT32)).astype(x.dtype) for at in (2, 3))
        return high * 2**32 + low + stream

    def define(self, name: str, parameters: str, value: Expr, width: int = 1) -> None:
        """Gives the template a function that returns `value`. `parameters` declares the variables in it."""
        body = self._body((value,), width, lambda body, value: body.lines.append(f"return {body.value(value)};"))
        self._add_function(c_type(value.dtype, width), name, parameters, body)

    def _body(self, values: tuple[Expr, ...], width: int, finish: Callable[..., None]) -> Statements:
        body = Statements(self, width)
        if self.settings.target.kind == "cpu" and (fast := without_borders(values, width)):
            branch = Statements(self, width)
            finish(branch, *fast[1])
            body.lines += [f"if ({body.scalar(fast[0])}) {{", *(f"    {line}" for line in branch.lines), "} else {"]
            finish(body, *values)
            body.lines.append("}")
        else:
            finish(body, *values)
        return body

    def define_store(self, name: str, parameters: str, root_index: Index, value: Expr, width: int = 1) -> None:
        """Gives the template a function that stores `value` in the root."""
        root = self.group.root
        dtype = stored_type(root, self.settings)
        form, narrowed = format_of(dtype), dtype == HALF and root.dtype == FLOAT and not root.from_packed
        if self._to_image and (pixels := whole_pixels(root, root_index, width)):
            body, image = Statements(self, width), self.attach(self._shared.images[root], dtype, writes=True)
            if narrowed:
                body.watch_overflow(value)
            # OpenCL lets an image round towards zero, so it is given values that need no rounding.
            body.store_pixels(image, pixels, value.astype(dtype))
        else:
            to, values = self.pointer(root, writes=True), (address_in(root, root_index), form.encode(value))
            body = self._body(values, width, lambda body, at, value: body.store(to, form.cell, at, value, narrowed))
        self._add_function("void", name, parameters, body)

    def root_index(self, index: Sequence[Expr]) -> Index:
        """Where the kernel's own index lands in the root."""
        index = tuple(index)
        for view in self.group.route:
            index = view.forward(index)
        return index

    def define_epilogue(
        self,
        parameters: str,
        index: Callable[[int], Sequence[Expr]],
        widths: Iterable[int],
        from_sums: Callable[[Expr, Sequence[Expr]], Expr] | None = None,
    ) -> None:
        """Gives the template, for each width W, the fused work that follows the anchor:

            epilogueW(parameters..., value)  returns the root's value, given the anchor's at `index(W)`
            storeW(parameters..., result)    stores that

        They are apart so that a template can start many reads before its first branch. `index(W)` is
        written with `vector_variable`. RESULT(W) is the type that passes between them. With `from_sums`, the
        template's value is an int, from which that makes the anchor's.
        """
        (anchor,), root = self.group.anchors, self.group.root
        self._functions.append("#define RESULT(width) RESULT_##width")
        for width in dict.fromkeys(widths):
            at, value = self.root_index(index(width)), symbol("value", INT32 if from_sums else anchor.dtype, width > 1)
            self._functions.append(f"#define RESULT_{width} {c_type(root.dtype, width)}")
            declared = f"{parameters}, {c_type(value.dtype, width)} value"
            value = from_sums(value, index(width)) if from_sums else value
            self.define(f"epilogue{width}", declared, self.element(root, at, {anchor: value}), width)
            declared = f"{parameters}, {c_type(root.dtype, width)} result"
            self.define_store(f"store{width}", declared, at, symbol("result", root.dtype, width > 1), width)

    def define_epilogue_prefetch(self, parameters: str, index: Sequence[Expr], row: Expr) -> None:
        """Gives a CPU's template `prefetch_epilogue`, for the memory that the epilogue touches anew in each `row`."""
        (anchor,), root = self.group.anchors, self.group.root
        at = self.root_index(index)
        value = self.element(root, at, {anchor: symbol("value", anchor.dtype, True)})
        body, touched = Statements(self, 1), [part for part in value.walk() if part.kind == "read"]
        if not self._to_image:
            touched.append(Expr("read", FLOAT, (address_in(root, at), TRUE), (self.pointer(root, writes=True), FLOAT)))
        for read in touched:
            first, parts = first_of_run(read.args[0]), set(read.args[0].walk())
            if first is not None and row in parts and not any(part.kind in ("read", "pixel") for part in parts):
                body.lines.append(f"PREFETCH({read.data[0]} + {body.scalar(first)});")
        self._add_function("void", "prefetch_epilogue", parameters, body)

    def _add_function(self, returns: str, name: str, parameters: str, body: Statements) -> None:
        names = ", ".join(re.findall(r"(\w+)\s*(?:,|$)", parameters))
        self._functions.append(
            f"INLINE {returns} {name}_(PARAMETERS, {parameters}) {{\n    " + "\n    ".join(body.lines) + "\n}\n"
            f"#define {name}({names}) {name}_(ARGUMENTS, {names})\n"
        )

    def launch(
        self,
        template: str,
        groups: Sequence[int],
        group_size: Sequence[int],
        constants: Mapping[str, int | str],
        *,
        flops: int = 0,
        variant: str = "",
        hopper: int = 0,
        local_bytes: int | None = None,
        **options: Any,
    ) -> Launch:
        """`constants` become macros, and may be varying sizes. `options` go to Jinja, and must be hashable."""
        name = template.rpartition("/")[2].removesuffix(".cl")
        macros = tuple(
            (key, value if isinstance(value, str) else self.size(int(value) if isinstance(value, bool) else value))
            for key, value in constants.items()
        )
        pointers = tuple((*each, memory in self._writes) for memory, each in self._pointers.items())
        local = (*group_size, 1, 1)[:3]
        text = "\n".join(
            [
                self._render(
                    "prelude.cl", name=name, local=local, macros=macros, pointers=pointers, sizes=len(self._sizes)
                ),
                *(self._library(*library) for library in self._libraries),
                *self._functions,
                self._render(template, **options),
            ]
        )
        return Launch(
            label=self.group.label,
            source=Source(f"{name}_kernel", text, hopper, local_bytes),
            global_size=tuple(count * size for count, size in zip(groups, group_size, strict=True)),
            local_size=tuple(group_size),
            memory=tuple(self._pointers),
            writes=frozenset(self._writes),
            scalars=cast(tuple[np.generic, ...], tuple(self._sizes)),  # Sizes until the trace is evaluated
            flops=flops,
            variant=variant or name,
        )

    def _library(self, name: str, dtype: DType, width: int) -> str:
        kinds = {"T": c_type(dtype, width), "S": c_type(dtype), "n": suffix(width)}
        return self._render(f"library/{name}.cl", width=width, floating=is_float(dtype), **kinds)

    def _render(self, template: str, **options: Any) -> str:
        target = self.settings.target
        return _render(
            template, ptx=target.compute_capability >= 80, cpu=target.kind == "cpu", half=self.settings.half, **options
        )


def render(template: str, **options: Any) -> str:
    return _templates.get_template(template).render(options) + "\n"


_render = lru_cache(maxsize=4096)(render)
