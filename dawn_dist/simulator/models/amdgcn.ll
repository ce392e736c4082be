; AMD's instructions, as the CDNA and RDNA ISA guides describe them. @sim.NAME stands in for @llvm.NAME.

; Whether the matrix instructions read a subnormal half or bfloat as zero, as those of the MI200 series do.
@sim.flushes = global i64 0

define i32 @sim.amdgcn.workitem.id.x() {
  %id = call i32 @thread_id()
  ret i32 %id
}

define i32 @sim.amdgcn.wave.id() {
  %id = call i32 @warp_id()
  ret i32 %id
}

; It makes waves wait for each other, but not for their memory accesses. That takes a fence on each side.
define void @sim.amdgcn.s.barrier() {
  %ordering = call ptr @ordering()
  %unreleased_place = getelementptr %Ordering, ptr %ordering, i64 0, i32 3
  %unreleased = load i8, ptr %unreleased_place
  %released = icmp eq i8 %unreleased, 0
  call void @sim.require(i1 %released, i64 ${NO_RELEASE}, i64 0, i64 0, i64 0)
  %unacquired = getelementptr %Ordering, ptr %ordering, i64 0, i32 4
  store i8 1, ptr %unacquired
  call void @stop(ptr @BARRIER)
  ret void
}

; RDNA 4 splits the barrier in two. Nothing may touch shared memory between the halves.
define void @sim.amdgcn.s.barrier.signal(i32 %barrier) {
  call void @sim.require_operand(i32 %barrier, i32 -1, i64 1)
  call void @sim.amdgcn.s.barrier()
  %ordering = call ptr @ordering()
  %unacquired = getelementptr %Ordering, ptr %ordering, i64 0, i32 4
  store i8 2, ptr %unacquired
  ret void
}

define void @sim.amdgcn.s.barrier.wait(i16 %barrier) {
  %wide = sext i16 %barrier to i32
  call void @sim.require_operand(i32 %wide, i32 -1, i64 1)
  %ordering = call ptr @ordering()
  %unacquired = getelementptr %Ordering, ptr %ordering, i64 0, i32 4
  %state = load i8, ptr %unacquired
  %signalled = icmp eq i8 %state, 2
  call void @sim.require(i1 %signalled, i64 ${DEADLOCK}, i64 0, i64 0, i64 0)
  store i8 1, ptr %unacquired
  ret void
}

define i32 @sim.amdgcn.readlane.i32(i32 %word, i32 %lane) {
  %lanes = load i32, ptr @warp_size
  %mask = sub i32 %lanes, 1
  %source = and i32 %lane, %mask
  %taken = call i32 @exchange(i32 %word, i32 %source)
  ret i32 %taken
}

define i32 @sim.amdgcn.readfirstlane.i32(i32 %word) {
  %taken = call i32 @exchange(i32 %word, i32 0)
  ret i32 %taken
}

; The source lane is given as a byte address.
define i32 @sim.amdgcn.ds.bpermute(i32 %address, i32 %word) {
  %lane = lshr i32 %address, 2
  %taken = call i32 @sim.amdgcn.readlane.i32(i32 %word, i32 %lane)
  ret i32 %taken
}

; Only the mode whose pattern has three masks of 5 bits, for the lane's number: and, or, xor.
define i32 @sim.amdgcn.ds.swizzle(i32 %word, i32 %pattern) {
  %mode = lshr i32 %pattern, 15
  call void @sim.require_operand(i32 %mode, i32 0, i64 2)
  %lane = call i32 @lane_id()
  %set = lshr i32 %pattern, 5
  %flip = lshr i32 %pattern, 10
  %1 = and i32 %lane, %pattern
  %2 = or i32 %1, %set
  %3 = xor i32 %2, %flip
  %source = call i32 @within(i32 %3, i32 32)
  %taken = call i32 @exchange(i32 %word, i32 %source)
  ret i32 %taken
}

; Lane %index, modulo %width, of this lane's group of so many.
define internal i32 @within(i32 %index, i32 %width) {
  %lane = call i32 @lane_id()
  %mask = sub i32 %width, 1
  %change = xor i32 %lane, %index
  %low = and i32 %change, %mask
  %result = xor i32 %lane, %low
  ret i32 %result
}

; Each lane of a row of 16 has a nibble, which picks a lane of the neighbouring row.
define i32 @sim.amdgcn.permlanex16.i32(i32 %old, i32 %word, i32 %low, i32 %high, i1 %inactive, i1 %bound) {
  %lane = call i32 @lane_id()
  %upper = and i32 %lane, 8
  %is_low = icmp eq i32 %upper, 0
  %nibbles = select i1 %is_low, i32 %low, i32 %high
  %eighth = and i32 %lane, 7
  %shift = shl i32 %eighth, 2
  %index = lshr i32 %nibbles, %shift
  %own_row = call i32 @within(i32 %index, i32 16)
  %source = xor i32 %own_row, 16
  %taken = call i32 @exchange(i32 %word, i32 %source)
  ret i32 %taken
}

; A lane outside the masks of rows and banks keeps %old. So does one with no source, unless %bound gives it zero.
define i32 @sim.amdgcn.update.dpp.i32(i32 %old, i32 %word, i32 %control, i32 %rows, i32 %banks, i1 %bound) {
  %lane = call i32 @lane_id()
  %source = call i32 @dpp_source(i32 %lane, i32 %control)
  %valid = icmp sge i32 %source, 0
  %some = select i1 %valid, i32 %source, i32 0
  %taken = call i32 @exchange(i32 %word, i32 %some)
  %row = lshr i32 %lane, 4
  %quad = lshr i32 %lane, 2
  %bank = and i32 %quad, 3
  %row_bit = lshr i32 %rows, %row
  %bank_bit = lshr i32 %banks, %bank
  %both = and i32 %row_bit, %bank_bit
  %enabled = trunc i32 %both to i1
  %missing = select i1 %bound, i32 0, i32 %old
  %read = select i1 %valid, i32 %taken, i32 %missing
  %result = select i1 %enabled, i32 %read, i32 %old
  ret i32 %result
}

; Negative if there is none.
define internal i32 @dpp_source(i32 %lane, i32 %control) {
begin:
  %kind = lshr i32 %control, 4
  %n = and i32 %control, 15
  %in_row = and i32 %lane, 15
  %is_quad = icmp ult i32 %control, 256
  br i1 %is_quad, label %quad_perm, label %rows
quad_perm:
  %in_quad = and i32 %lane, 3
  %shift = shl i32 %in_quad, 1
  %picked = lshr i32 %control, %shift
  %of_quad = call i32 @within(i32 %picked, i32 4)
  ret i32 %of_quad
rows:
  %above = add i32 %in_row, %n
  %below = sub i32 %in_row, %n
  %flipped = xor i32 %in_row, %n
  switch i32 %kind, label %single [
    i32 16, label %row_shl  i32 17, label %row_shr  i32 18, label %row_ror  i32 21, label %row_share
    i32 22, label %row_xmask ]
single:
  switch i32 %control, label %unknown [
    i32 320, label %row_mirror  i32 321, label %row_half_mirror  i32 322, label %row_bcast15
    i32 323, label %row_bcast31 ]
row_shl:
  br label %in_its_row
row_shr:
  br label %in_its_row
row_ror:
  %rotated = and i32 %below, 15
  br label %in_its_row
row_share:
  br label %in_its_row
row_xmask:
  br label %in_its_row
in_its_row:
  %index = phi i32 [ %above, %row_shl ], [ %below, %row_shr ], [ %rotated, %row_ror ], [ %n, %row_share ],
                   [ %flipped, %row_xmask ]
  %inside = icmp ult i32 %index, 16
  %of_row = call i32 @within(i32 %index, i32 16)
  %if_inside = select i1 %inside, i32 %of_row, i32 -1
  ret i32 %if_inside
row_mirror:
  %mirrored = xor i32 %lane, 15
  ret i32 %mirrored
row_half_mirror:
  %half_mirrored = xor i32 %lane, 7
  ret i32 %half_mirrored
row_bcast15:
  %row_start = and i32 %lane, 48
  %before_row = sub i32 %row_start, 1
  ret i32 %before_row
row_bcast31:
  %half_start = and i32 %lane, 32
  %before_half = sub i32 %half_start, 1
  ret i32 %before_half
unknown:
  call void @sim.require(i1 false, i64 ${UNMODELLED_OPERAND}, i64 3, i64 0, i64 0)
  unreachable
}

; A selector's byte picks one of %high and %low (0-7), the sign of an odd one (8-11), zeros (12) or ones.
define i32 @sim.amdgcn.perm(i32 %high, i32 %low, i32 %selector) {
  %codes = bitcast i32 %selector to <4 x i8>
  %plain = icmp ult <4 x i8> %codes, splat (i8 8)
  %doubled = shl <4 x i8> %codes, splat (i8 1)
  %odd = or <4 x i8> %doubled, splat (i8 1)
  %either = select <4 x i1> %plain, <4 x i8> %codes, <4 x i8> %odd
  %indices = and <4 x i8> %either, splat (i8 7)
  %bytes = call <4 x i8> @pick_bytes(i32 %low, i32 %high, <4 x i8> %indices)
  %signs = ashr <4 x i8> %bytes, splat (i8 7)
  %picked = select <4 x i1> %plain, <4 x i8> %bytes, <4 x i8> %signs
  %is_ones = icmp ugt <4 x i8> %codes, splat (i8 12)
  %constants = sext <4 x i1> %is_ones to <4 x i8>
  %is_constant = icmp uge <4 x i8> %codes, splat (i8 12)
  %chosen = select <4 x i1> %is_constant, <4 x i8> %constants, <4 x i8> %picked
  %word = bitcast <4 x i8> %chosen to i32
  ret i32 %word
}

; A buffer resource is an i128 here: the base, and above it the size. Only raw buffers are modelled, which have no
; stride, add no thread id (bit 23), have a format (bits 15-18), and on RDNA choose the raw range check (bits 28-29).
define i128 @sim.amdgcn.make.buffer.rsrc.p8.p1(ptr %base, i16 %stride, i64 %bytes, i32 %flags) {
  %wide_stride = zext i16 %stride to i32
  call void @sim.require_operand(i32 %wide_stride, i32 0, i64 2)
  %lanes = load i32, ptr @warp_size
  %is_rdna = icmp eq i32 %lanes, 32
  %raw = select i1 %is_rdna, i32 u0x30000000, i32 0
  %modes = and i32 %flags, u0xF0800000
  call void @sim.require_operand(i32 %modes, i32 %raw, i64 4)
  %format = and i32 %flags, u0x78000
  %has_format = icmp ne i32 %format, 0
  call void @sim.require(i1 %has_format, i64 ${UNMODELLED_OPERAND}, i64 4, i64 0, i64 0)
  %low = ptrtoint ptr %base to i128
  %records = trunc i64 %bytes to i32
  %size = zext i32 %records to i128
  %high = shl i128 %size, 64
  %resource = or i128 %high, %low
  ret i128 %resource
}

define ptr @sim.buffer.pointer(i128 %resource, i32 %offset, i32 %scalar_offset) {
  %base = inttoptr i128 %resource to ptr
  %first = zext i32 %offset to i64
  %second = zext i32 %scalar_offset to i64
  %both = add i64 %first, %second
  %pointer = getelementptr i8, ptr %base, i64 %both
  ret ptr %pointer
}

; How many of an access's bytes are in range. Each word is checked by itself.
; Chips differ on a word that straddles the end, and on whether the scalar offset counts, so neither may matter.
define i64 @sim.buffer.extent(i128 %resource, i32 %offset, i32 %scalar_offset, i64 %size) {
  %high = lshr i128 %resource, 64
  %bytes = trunc i128 %high to i64
  %first = zext i32 %offset to i64
  %second = zext i32 %scalar_offset to i64
  %room = call i64 @llvm.usub.sat(i64 %bytes, i64 %first)
  %extent = call i64 @llvm.umin(i64 %room, i64 %size)
  %less_room = call i64 @llvm.usub.sat(i64 %room, i64 %second)
  %agreed = icmp ule i64 %extent, %less_room
  %whole = icmp eq i64 %extent, %size
  %odd_bytes = and i64 %extent, 3
  %words = icmp eq i64 %odd_bytes, 0
  %clean = or i1 %whole, %words
  %certain = and i1 %agreed, %clean
  call void @sim.require(i1 %certain, i64 ${UNCERTAIN_RANGE}, i64 %first, i64 %size, i64 %bytes)
  ret i64 %extent
}

define internal void @require_no_broadcast(i32 %cbsz, i32 %abid, i32 %blgp) {
  call void @sim.require_operand(i32 %cbsz, i32 0, i64 4)
  call void @sim.require_operand(i32 %abid, i32 0, i64 5)
  call void @sim.require_operand(i32 %blgp, i32 0, i64 6)
  ret void
}

define internal float @as_read(ptr %values, i32 %e, float %least_normal) {
  %place = getelementptr float, ptr %values, i32 %e
  %value = load float, ptr %place
  %setting = load i64, ptr @sim.flushes
  %flushes = icmp ne i64 %setting, 0
  %size = call float @llvm.fabs(float %value)
  %subnormal = fcmp olt float %size, %least_normal
  %lost = and i1 %flushes, %subnormal
  %read = select i1 %lost, float 0.0, float %value
  ret float %read
}

; forms.py names each MFMA and WMMA after this. The lanes form groups of %square, and x is a lane's place in its group.
; Its %count operands are A[x][k] and B[k][x] for its group's share of k. Where the first group has all of k, the second
; must repeat it. Its accumulators are in column x, and the groups take the rows in turns of %run.
define internal void @matrix_core(
    ptr %a, ptr %b, ptr %c, i32 %square, i32 %depth, i32 %count, i32 %run, i32 %lanes,
    float %least_normal) alwaysinline {
begin:
  %warp_size = load i32, ptr @warp_size
  %fits = icmp eq i32 %warp_size, %lanes
  %wide_lanes = zext i32 %lanes to i64
  call void @sim.require(i1 %fits, i64 ${WRONG_WAVE_SIZE}, i64 %wide_lanes, i64 0, i64 0)
  %lane = call i32 @lane_id()
  %x = urem i32 %lane, %square
  %group = udiv i32 %lane, %square
  %groups = udiv i32 %lanes, %square
  %results = udiv i32 %square, %groups
  %first_k = mul i32 %group, %count
  %all_of_k = icmp eq i32 %count, %depth
  %not_first = icmp ne i32 %group, 0
  %repeats = and i1 %all_of_k, %not_first
  br label %operand
operand:
  %e = phi i32 [ 0, %begin ], [ %next_e, %given ]
  %a_e = call float @as_read(ptr %a, i32 %e, float %least_normal)
  %b_e = call float @as_read(ptr %b, i32 %e, float %least_normal)
  br i1 %repeats, label %compare, label %give
compare:
  call void @require_repeated(ptr @A, i32 %x, i32 %e, float %a_e, i64 1)
  call void @require_repeated(ptr @B, i32 %e, i32 %x, float %b_e, i64 2)
  br label %given
give:
  %k = add i32 %first_k, %e
  call void @put(ptr @A, i32 %x, i32 %k, float %a_e)
  call void @put(ptr @B, i32 %k, i32 %x, float %b_e)
  br label %given
given:
  %next_e = add i32 %e, 1
  %more_operands = icmp ult i32 %next_e, %count
  br i1 %more_operands, label %operand, label %addend
addend:
  %i = phi i32 [ 0, %given ], [ %next_i, %addend ]
  %c_place = getelementptr float, ptr %c, i32 %i
  %c_i = load float, ptr %c_place
  %c_row = call i32 @accumulator_row(i32 %i, i32 %group, i32 %groups, i32 %run)
  call void @put(ptr @C, i32 %c_row, i32 %x, float %c_i)
  %next_i = add i32 %i, 1
  %more_addends = icmp ult i32 %next_i, %results
  br i1 %more_addends, label %addend, label %meet
meet:
  %wide_square = zext i32 %square to i64
  %wide_depth = zext i32 %depth to i64
  call void @multiply(i64 %wide_square, i64 %wide_depth)
  br label %take
take:
  %j = phi i32 [ 0, %meet ], [ %next_j, %take ]
  %d_row = call i32 @accumulator_row(i32 %j, i32 %group, i32 %groups, i32 %run)
  %d_j = call float @get(ptr @D, i32 %d_row, i32 %x)
  %d_place = getelementptr float, ptr %c, i32 %j
  store float %d_j, ptr %d_place
  %next_j = add i32 %j, 1
  %more_results = icmp ult i32 %next_j, %results
  br i1 %more_results, label %take, label %done
done:
  ret void
}

define internal i32 @accumulator_row(i32 %e, i32 %group, i32 %groups, i32 %run) {
  %round = udiv i32 %e, %run
  %in_run = urem i32 %e, %run
  %earlier = mul i32 %round, %groups
  %turn = add i32 %earlier, %group
  %first = mul i32 %turn, %run
  %row = add i32 %first, %in_run
  ret i32 %row
}

define internal void @require_repeated(ptr %matrix, i32 %row, i32 %column, float %value, i64 %number) noinline {
  %first = call float @get(ptr %matrix, i32 %row, i32 %column)
  %first_bits = bitcast float %first to i32
  %bits = bitcast float %value to i32
  call void @sim.require_operand(i32 %bits, i32 %first_bits, i64 %number)
  ret void
}
