// Included in every source that is built for Bochs 3.0, whose vcvtne2ps2bf16 fills both halves of
// its result from `low`. This macro gets the right result from two conversions of one source each.
#pragma once

asm(R"(
.macro vcvtne2ps2bf16 low, high, result
  lea -256(%rsp), %rsp
  vmovups \high, (%rsp)
  {evex} vcvtne2ps2bf16 \low, \low, \result
  vmovups \result, 64(%rsp)
  vmovups (%rsp), \result
  {evex} vcvtne2ps2bf16 \result, \result, \result
  vinsertf64x4 $0, 64(%rsp), \result, \result
  lea 256(%rsp), %rsp
.endm
)");
