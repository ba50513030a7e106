"""The dot product of four bytes with four bytes in each lane, by the best instruction at hand.

None of these saturates. `pmaddubsw` would on 8-bit weights, so it only meets 4-bit ones.
"""

from tvm import tirx

from ....codegen import Target
from ....ops.terms import Term, vector_type

_X86 = {4: "sse2", 8: "avx2", 16: "avx512bw"}  # What has integers in so many lanes.
_VNNI = {8: "avxvnni", 16: "avx512vnni"}
_PAIRS = {4: "x86.sse2.pmadd.wd", 8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}
_BYTE_PAIRS = {
    4: "x86.ssse3.pmadd.ub.sw.128",
    8: "x86.avx2.pmadd.ub.sw",
    16: "x86.avx512.pmaddubs.w.512",
}


def pairs_of(target: Target, lanes: int) -> str | None:
    """What multiplies int16s and adds each two neighbours, with a result of so many lanes."""
    if "simd128" in target.features:
        return "wasm.dot"
    return _PAIRS[lanes] if _X86.get(lanes) in target.features else None


class Dots:
    """Operands and sums are vectors of int32."""

    def __init__(self, target: Target) -> None:
        features, self.lanes = target.features, target.lanes("int32")
        if "avx2" not in features:
            self.lanes = min(self.lanes, 4)
        self._vnni = _VNNI.get(self.lanes) in features
        self._pairs = pairs_of(target, self.lanes)
        self._has_byte_pairs = "ssse3" in features
        self.is_signed = "dotprod" in features  # Whether both operands are taken to be signed.
        self.is_native = self._vnni or self.is_signed  # Whether one instruction does it all.
        self.has_small = self.is_native or self._has_byte_pairs or "simd128" in features

    def add(self, total: Term, unsigned: Term, signed: Term) -> Term:
        if self.is_native:
            name = "aarch64.neon.sdot"
            if self._vnni:
                name = f"x86.avx512.vpdpbusd.{32 * self.lanes}"
            return self._call(name, "int32", total, *self._as("int8", unsigned, signed))
        if not self._pairs:
            for shift in range(0, 32, 8):
                total += (unsigned >> shift & 0xFF) * (signed << 24 - shift >> 24)
            return total
        (u,), (s,) = self._as("uint16", unsigned), self._as("int16", signed)
        for halves in (u & 0xFF, s << 8 >> 8), (u >> 8, s >> 8):
            total += self._call(self._pairs, "int32", *halves)
        return total

    def add_small(self, total: Term, small: Term, signed: Term) -> Term:
        """The same for bytes below 16, which are both signed and unsigned."""
        if self.is_native or not self._has_byte_pairs:
            return self.add(total, small, signed)
        pairs = self._call(_BYTE_PAIRS[self.lanes], "int16", *self._as("int8", small, signed))
        ones = Term(total.scope, pairs.like(1).spread(pairs.lanes), "int16", pairs.lanes)
        return total + self._call(_PAIRS[self.lanes], "int32", pairs, ones)

    def _as(self, dtype: str, *words: Term) -> list[Term]:
        lanes = self.lanes * (4 if dtype == "int8" else 2)
        views = (tirx.reinterpret(vector_type(dtype, lanes), x.spread(self.lanes)) for x in words)
        return [Term(words[0].scope, x, dtype, lanes, nodes=3) for x in views]

    def _call(self, name: str, dtype: str, *operands: Term) -> Term:
        lanes, scope = self.lanes * (2 if dtype == "int16" else 1), operands[0].scope
        expr = tirx.call_llvm_pure_intrin(
            vector_type(dtype, lanes), f"llvm.{name}", *(x.expr for x in operands)
        )
        return scope.keep(Term(scope, expr, dtype, lanes, nodes=2))
