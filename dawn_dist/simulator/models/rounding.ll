; Conversions that LLVM's code for the host calls, and that only a C compiler's library would supply, and flushing.

define bfloat @__truncsfbf2(float %value) {
  %bits = bitcast float %value to i32
  %upper = lshr i32 %bits, 16
  %odd = and i32 %upper, 1
  %bias = add i32 %odd, 32767
  %biased = add i32 %bits, %bias
  %rounded = lshr i32 %biased, 16
  %quiet = or i32 %upper, 64
  %nan = fcmp uno float %value, 0.0
  %wide = select i1 %nan, i32 %quiet, i32 %rounded
  %narrow = trunc i32 %wide to i16
  %result = bitcast i16 %narrow to bfloat
  ret bfloat %result
}

define bfloat @__truncdfbf2(double %value) {
  %single = call float @round_to_odd(double %value)
  %result = call bfloat @__truncsfbf2(float %single)
  ret bfloat %result
}

define half @__truncdfhf2(double %value) {
  %single = call float @round_to_odd(double %value)
  %result = fptrunc float %single to half
  ret half %result
}

; Towards zero, with the last bit set if anything was lost. Rounding that again gives what one rounding would.
define internal float @round_to_odd(double %value) {
  %nearest = fptrunc double %value to float
  %back = fpext float %nearest to double
  %inexact = fcmp one double %back, %value
  %back_size = call double @llvm.fabs(double %back)
  %size = call double @llvm.fabs(double %value)
  %rounded_up = fcmp ogt double %back_size, %size
  %bits = bitcast float %nearest to i32
  %excess = zext i1 %rounded_up to i32
  %truncated = sub i32 %bits, %excess
  %sticky = zext i1 %inexact to i32
  %odd = or i32 %truncated, %sticky
  %result = bitcast i32 %odd to float
  ret float %result
}

; A subnormal number as a zero of its sign.
define float @sim.flush(float %value) {
  %size = call float @llvm.fabs(float %value)
  %subnormal = fcmp olt float %size, 0x3810000000000000
  %zero = call float @llvm.copysign(float 0.0, float %value)
  %result = select i1 %subnormal, float %zero, float %value
  ret float %result
}
