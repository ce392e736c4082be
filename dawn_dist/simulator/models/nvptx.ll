; NVIDIA's instructions, as the PTX ISA describes them. @sim.NAME stands in for the intrinsic @llvm.NAME.

define i32 @sim.nvvm.read.ptx.sreg.tid.x() {
  %id = call i32 @thread_id()
  ret i32 %id
}

define i32 @sim.nvvm.read.ptx.sreg.ntid.x() {
  %threads = load i32, ptr @block_size
  ret i32 %threads
}

define i32 @sim.nvvm.read.ptx.sreg.laneid() {
  %id = call i32 @lane_id()
  ret i32 %id
}

; It orders memory by itself, but does not wait for asynchronous copies.
define void @sim.nvvm.barrier.cta.sync.aligned.all(i32 %barrier) {
  call void @stop(ptr @BARRIER)
  call void @after_barrier()
  ret void
}

; The manual promises only that the same lane is elected each time.
define { i32, i1 } @sim.nvvm.elect.sync(i32 %members) {
  call void @require_whole_warp(i32 %members)
  call void @stop(ptr @EXCHANGE)
  %leads = call i1 @leads_warp()
  %result = insertvalue { i32, i1 } zeroinitializer, i1 %leads, 1
  ret { i32, i1 } %result
}

; forms.py names each form of redux.sync after this.
define internal <32 x i32> @words_of_warp(i32 %word, i32 %members) {
  call void @sim.require_operand(i32 %members, i32 -1, i64 2)
  call i32 @exchange(i32 %word, i32 0)
  %offers = load <32 x i128>, ptr @exchanged, align 16
  %words = trunc <32 x i128> %offers to <32 x i32>
  ret <32 x i32> %words
}

define internal void @require_whole_warp(i32 %members) {
  call void @sim.require_operand(i32 %members, i32 -1, i64 1)
  ret void
}

; Each of the selector's four nibbles picks a byte of %high and %low, or with its top bit that byte's sign.
define i32 @sim.nvvm.prmt(i32 %low, i32 %high, i32 %selector) {
  %narrow = trunc i32 %selector to i16
  %nibbles = bitcast i16 %narrow to <4 x i4>
  %indices = and <4 x i4> %nibbles, splat (i4 7)
  %wide = zext <4 x i4> %indices to <4 x i8>
  %bytes = call <4 x i8> @pick_bytes(i32 %low, i32 %high, <4 x i8> %wide)
  %signs = ashr <4 x i8> %bytes, splat (i8 7)
  %signed = icmp slt <4 x i4> %nibbles, zeroinitializer
  %chosen = select <4 x i1> %signed, <4 x i8> %signs, <4 x i8> %bytes
  %word = bitcast <4 x i8> %chosen to i32
  ret i32 %word
}

define internal <4 x i8> @pick_bytes(i32 %low, i32 %high, <4 x i8> %indices) {
  %1 = insertelement <2 x i32> poison, i32 %low, i32 0
  %2 = insertelement <2 x i32> %1, i32 %high, i32 1
  %pair = bitcast <2 x i32> %2 to <1 x i64>
  %pairs = shufflevector <1 x i64> %pair, <1 x i64> poison, <4 x i32> zeroinitializer
  %wide = zext <4 x i8> %indices to <4 x i64>
  %shifts = shl <4 x i64> %wide, splat (i64 3)
  %shifted = lshr <4 x i64> %pairs, %shifts
  %bytes = trunc <4 x i64> %shifted to <4 x i8>
  ret <4 x i8> %bytes
}

; %limits holds a clamp in bits 0-4 and a segment mask in bits 8-12. A lane whose partner is past them keeps its own.
define internal i32 @shuffle(i32 %members, i32 %word, i32 %partner, i32 %limits, i1 %upwards) {
  call void @require_whole_warp(i32 %members)
  %lane = call i32 @lane_id()
  %bound = call i32 @in_segment(i32 %limits, i32 %limits)
  %not_above = icmp sle i32 %partner, %bound
  %not_below = icmp sge i32 %partner, %bound
  %valid = select i1 %upwards, i1 %not_below, i1 %not_above
  %source = select i1 %valid, i32 %partner, i32 %lane
  %taken = call i32 @exchange(i32 %word, i32 %source)
  ret i32 %taken
}

define internal i32 @in_segment(i32 %index, i32 %limits) {
  %lane = call i32 @lane_id()
  %shifted = lshr i32 %limits, 8
  %segment_mask = and i32 %shifted, 31
  %within_mask = xor i32 %segment_mask, 31
  %segment = and i32 %lane, %segment_mask
  %within = and i32 %index, %within_mask
  %result = or i32 %segment, %within
  ret i32 %result
}

define i32 @sim.nvvm.shfl.sync.bfly.i32(i32 %members, i32 %word, i32 %flip, i32 %limits) {
  %lane = call i32 @lane_id()
  %bits = and i32 %flip, 31
  %partner = xor i32 %lane, %bits
  %taken = call i32 @shuffle(i32 %members, i32 %word, i32 %partner, i32 %limits, i1 false)
  ret i32 %taken
}

define i32 @sim.nvvm.shfl.sync.idx.i32(i32 %members, i32 %word, i32 %index, i32 %limits) {
  %partner = call i32 @in_segment(i32 %index, i32 %limits)
  %taken = call i32 @shuffle(i32 %members, i32 %word, i32 %partner, i32 %limits, i1 false)
  ret i32 %taken
}

define i32 @sim.nvvm.shfl.sync.up.i32(i32 %members, i32 %word, i32 %distance, i32 %limits) {
  %lane = call i32 @lane_id()
  %bits = and i32 %distance, 31
  %partner = sub i32 %lane, %bits
  %taken = call i32 @shuffle(i32 %members, i32 %word, i32 %partner, i32 %limits, i1 true)
  ret i32 %taken
}

; forms.py names each form of cp.async after this. The bytes move at once, but nothing may touch them until the wait.
define internal void @copy_async(ptr %target, ptr %source, i64 %size, i32 %source_size) noinline {
  %given = zext i32 %source_size to i64
  %fits = icmp ule i64 %given, %size
  call void @sim.require(i1 %fits, i64 ${SOURCE_TOO_LONG}, i64 %given, i64 %size, i64 0)
  %bytes = call ptr @sim.read(ptr %source, i64 %given, i64 %size, i64 1)
  %address = call i64 @address(ptr %target, i64 3)
  %own = call i32 @own_stamp()
  %in_flight = or i32 %own, u0x80000000
  %writes = call ptr @write_async(i64 %address, ptr %bytes, i64 %given, i64 %size, i32 %in_flight)
  call void @enqueue(i64 0, ptr %writes, i64 %size)
  ret void
}

define void @sim.nvvm.cp.async.commit.group() {
  %groups = call ptr @queue_field(i64 0, i64 0)
  call void @increase(ptr %groups, i64 1)
  ret void
}

; The copies land as the thread's own writes: other threads need a barrier after this.
define void @sim.nvvm.cp.async.wait.group(i32 %newest) noinline {
begin:
  %any = call i1 @finish_copies(i64 0, i32 %newest)
  br i1 %any, label %wrote, label %done
wrote:
  call void @note_unfenced()
  br label %done
done:
  ret void
}

define internal ptr @queue_field(i64 %queue, i64 %field) {
  %ordering = call ptr @ordering()
  %start = getelementptr %Queue, ptr %ordering, i64 %queue
  %place = getelementptr i64, ptr %start, i64 %field
  ret ptr %place
}

define internal ptr @queued(i64 %queue, i64 %number) {
  %thread = load i64, ptr @thread
  %slot = urem i64 %number, ${MAX_COPIES}
  %place = getelementptr [${MAX_THREADS} x [${MAX_COPIES} x %Copy]], ptr @rings, i64 %queue, i64 %thread, i64 %slot
  ret ptr %place
}

define internal void @enqueue(i64 %queue, ptr %stamps, i64 %size) {
  %group_place = call ptr @queue_field(i64 %queue, i64 0)
  %group = load i64, ptr %group_place
  %started_place = call ptr @queue_field(i64 %queue, i64 1)
  %started = load i64, ptr %started_place
  %finished_place = call ptr @queue_field(i64 %queue, i64 2)
  %finished = load i64, ptr %finished_place
  %pending = sub i64 %started, %finished
  %room = icmp ult i64 %pending, ${MAX_COPIES}
  call void @sim.require(i1 %room, i64 ${TOO_MANY_COPIES}, i64 0, i64 0, i64 0)
  %place = call ptr @queued(i64 %queue, i64 %started)
  %1 = insertvalue %Copy poison, ptr %stamps, 0
  %2 = insertvalue %Copy %1, i64 %size, 1
  %3 = insertvalue %Copy %2, i64 %group, 2
  store %Copy %3, ptr %place
  call void @increase(ptr %started_place, i64 1)
  ret void
}

; All but the newest groups get the stamp of an access that the thread makes now. False if there were none.
define internal i1 @finish_copies(i64 %queue, i32 %newest) noinline {
begin:
  %groups_place = call ptr @queue_field(i64 %queue, i64 0)
  %groups = load i64, ptr %groups_place
  %spared = zext i32 %newest to i64
  %due = call i64 @llvm.usub.sat(i64 %groups, i64 %spared)
  %started_place = call ptr @queue_field(i64 %queue, i64 1)
  %started = load i64, ptr %started_place
  %finished_place = call ptr @queue_field(i64 %queue, i64 2)
  %oldest = load i64, ptr %finished_place
  %own = call i32 @own_stamp()
  store i1 true, ptr @epoch_used
  br label %copy
copy:
  %finished = phi i64 [ %oldest, %begin ], [ %next, %land ]
  %pending = icmp ult i64 %finished, %started
  br i1 %pending, label %look, label %done
look:
  %next = add i64 %finished, 1
  %place = call ptr @queued(i64 %queue, i64 %finished)
  %record = load %Copy, ptr %place
  %stamps = extractvalue %Copy %record, 0
  %size = extractvalue %Copy %record, 1
  %group = extractvalue %Copy %record, 2
  %lands = icmp ult i64 %group, %due
  br i1 %lands, label %land, label %done
land:
  %i = phi i64 [ 0, %look ], [ %next_i, %land ]
  %stamp = getelementptr i32, ptr %stamps, i64 %i
  store i32 %own, ptr %stamp
  %next_i = add i64 %i, 1
  %more = icmp ult i64 %next_i, %size
  br i1 %more, label %land, label %copy
done:
  store i64 %finished, ptr %finished_place
  %any = icmp ne i64 %finished, %oldest
  ret i1 %any
}

define void @sim.nvvm.cp.async.wait.all() {
  call void @sim.nvvm.cp.async.commit.group()
  call void @sim.nvvm.cp.async.wait.group(i32 0)
  ret void
}

; forms.py names each form of ldmatrix after these two. Lane 8m + r gives the address of row r of matrix m.
define internal void @load_rows(ptr %row, i32 %matrices, i64 %space) noinline {
  %lane = call i32 @lane_id()
  %matrix = lshr i32 %lane, 3
  %used = icmp ult i32 %matrix, %matrices
  br i1 %used, label %read, label %meet
read:
  %contents = call ptr @sim.read(ptr %row, i64 16, i64 16, i64 %space)
  %mine = getelementptr [16 x i8], ptr @offered, i32 %lane
  call void @llvm.memcpy(ptr %mine, ptr %contents, i64 16, i1 false)
  br label %meet
meet:
  call void @stop(ptr @EXCHANGE)
  ret void
}

; Each four lanes receive a row, two elements apiece. With .trans they receive a column.
define internal i32 @fragment_of_rows(i32 %matrix, i1 %transposed) {
  %group = call i32 @group_id()
  %pair = call i32 @first_of_pair()
  %second = add i32 %pair, 1
  %low = call i16 @element_of_rows(i32 %matrix, i32 %group, i32 %pair, i1 %transposed)
  %high = call i16 @element_of_rows(i32 %matrix, i32 %group, i32 %second, i1 %transposed)
  %1 = insertelement <2 x i16> poison, i16 %low, i32 0
  %2 = insertelement <2 x i16> %1, i16 %high, i32 1
  %word = bitcast <2 x i16> %2 to i32
  ret i32 %word
}

define internal i16 @element_of_rows(i32 %matrix, i32 %i, i32 %j, i1 %transposed) {
  %row = select i1 %transposed, i32 %j, i32 %i
  %column = select i1 %transposed, i32 %i, i32 %j
  %place = getelementptr [8 x [8 x i16]], ptr @exchanged, i32 %matrix, i32 %row, i32 %column
  %element = load i16, ptr %place
  ret i16 %element
}

; The reverse of ldmatrix: lane 8m + r stores row r of matrix m.
define internal void @store_rows(ptr %row, <4 x i32> %words, i32 %matrices, i1 %transposed) noinline {
begin:
  %lane = call i32 @lane_id()
  %mine = getelementptr [16 x i8], ptr @offered, i32 %lane
  store <4 x i32> %words, ptr %mine
  call void @stop(ptr @EXCHANGE)
  %matrix = lshr i32 %lane, 3
  %r = and i32 %lane, 7
  %used = icmp ult i32 %matrix, %matrices
  br i1 %used, label %element, label %done
element:
  %c = phi i32 [ 0, %begin ], [ %next, %element ]
  %group = select i1 %transposed, i32 %c, i32 %r
  %along = select i1 %transposed, i32 %r, i32 %c
  %member = lshr i32 %along, 1
  %half = and i32 %along, 1
  %from = getelementptr [4 x [4 x [2 x i16]]], ptr @exchanged, i32 %group, i32 %member, i32 %matrix, i32 %half
  %value = load i16, ptr %from
  %to = getelementptr i16, ptr @sim.value, i32 %c
  store i16 %value, ptr %to
  %next = add i32 %c, 1
  %more = icmp ult i32 %next, 8
  br i1 %more, label %element, label %write
write:
  call void @sim.write(ptr %row, ptr @sim.value, i64 16, i64 16, i64 3)
  br label %done
done:
  ret void
}

; The manual's groupID, and twice its threadID_in_group.
define internal i32 @group_id() {
  %lane = call i32 @lane_id()
  %group = lshr i32 %lane, 2
  ret i32 %group
}

define internal i32 @first_of_pair() {
  %lane = call i32 @lane_id()
  %member = and i32 %lane, 3
  %first = shl i32 %member, 1
  ret i32 %first
}

define { float, float, float, float } @sim.nvvm.mma.m16n8k16.row.col.f32.f32(
    <2 x half> %a01, <2 x half> %a23, <2 x half> %a45, <2 x half> %a67, <2 x half> %b01, <2 x half> %b23,
    float %c0, float %c1, float %c2, float %c3) {
  %1 = fpext <2 x half> %a01 to <2 x float>
  %2 = fpext <2 x half> %a23 to <2 x float>
  %3 = fpext <2 x half> %a45 to <2 x float>
  %4 = fpext <2 x half> %a67 to <2 x float>
  %5 = fpext <2 x half> %b01 to <2 x float>
  %6 = fpext <2 x half> %b23 to <2 x float>
  %d = call { float, float, float, float } @m16n8k16(
      <2 x float> %1, <2 x float> %2, <2 x float> %3, <2 x float> %4, <2 x float> %5, <2 x float> %6,
      float %c0, float %c1, float %c2, float %c3)
  ret { float, float, float, float } %d
}

define { float, float, float, float } @sim.nvvm.mma.m16n8k16.row.col.bf16(
    i32 %a01, i32 %a23, i32 %a45, i32 %a67, i32 %b01, i32 %b23, float %c0, float %c1, float %c2, float %c3) {
  %1 = call <2 x float> @two_bfloats(i32 %a01)
  %2 = call <2 x float> @two_bfloats(i32 %a23)
  %3 = call <2 x float> @two_bfloats(i32 %a45)
  %4 = call <2 x float> @two_bfloats(i32 %a67)
  %5 = call <2 x float> @two_bfloats(i32 %b01)
  %6 = call <2 x float> @two_bfloats(i32 %b23)
  %d = call { float, float, float, float } @m16n8k16(
      <2 x float> %1, <2 x float> %2, <2 x float> %3, <2 x float> %4, <2 x float> %5, <2 x float> %6,
      float %c0, float %c1, float %c2, float %c3)
  ret { float, float, float, float } %d
}

; A TF32 lies where a pair of 16-bit elements would, so it is paired with a zero. Its lowest 13 bits are ignored.
define { float, float, float, float } @sim.nvvm.mma.m16n8k8.row.col.tf32(
    i32 %a0, i32 %a1, i32 %a2, i32 %a3, i32 %b0, i32 %b1, float %c0, float %c1, float %c2, float %c3) {
  %1 = call <2 x float> @tf32_and_zero(i32 %a0)
  %2 = call <2 x float> @tf32_and_zero(i32 %a1)
  %3 = call <2 x float> @tf32_and_zero(i32 %a2)
  %4 = call <2 x float> @tf32_and_zero(i32 %a3)
  %5 = call <2 x float> @tf32_and_zero(i32 %b0)
  %6 = call <2 x float> @tf32_and_zero(i32 %b1)
  %d = call { float, float, float, float } @m16n8k16(
      <2 x float> %1, <2 x float> %2, <2 x float> %3, <2 x float> %4, <2 x float> %5, <2 x float> %6,
      float %c0, float %c1, float %c2, float %c3)
  ret { float, float, float, float } %d
}

define internal <2 x float> @tf32_and_zero(i32 %word) {
  %cut = and i32 %word, -8192
  %spaced = zext i32 %cut to i64
  %pair = bitcast i64 %spaced to <2 x float>
  ret <2 x float> %pair
}

define internal <2 x float> @two_bfloats(i32 %word) {
  %narrow = bitcast i32 %word to <2 x bfloat>
  %wide = fpext <2 x bfloat> %narrow to <2 x float>
  ret <2 x float> %wide
}

; With g for groupID and p for twice threadID_in_group, a lane's pairs of elements start at these rows and columns.
; Those of B go down a column, and the others along a row.
;
;   a0 a1 (g, p)    a2 a3 (g + 8, p)    a4 a5 (g, p + 8)    a6 a7 (g + 8, p + 8)
;   b0 b1 (p, g)    b2 b3 (p + 8, g)
;   c0 c1 (g, p)    c2 c3 (g + 8, p)
define internal { float, float, float, float } @m16n8k16(
    <2 x float> %a01, <2 x float> %a23, <2 x float> %a45, <2 x float> %a67, <2 x float> %b01, <2 x float> %b23,
    float %c0, float %c1, float %c2, float %c3) alwaysinline {
  %g = call i32 @group_id()
  %g8 = add i32 %g, 8
  %p = call i32 @first_of_pair()
  %p1 = add i32 %p, 1
  %p8 = add i32 %p, 8
  call void @put_along(ptr @A, i32 %g, i32 %p, <2 x float> %a01)
  call void @put_along(ptr @A, i32 %g8, i32 %p, <2 x float> %a23)
  call void @put_along(ptr @A, i32 %g, i32 %p8, <2 x float> %a45)
  call void @put_along(ptr @A, i32 %g8, i32 %p8, <2 x float> %a67)
  call void @put_down(ptr @B, i32 %p, i32 %g, <2 x float> %b01)
  call void @put_down(ptr @B, i32 %p8, i32 %g, <2 x float> %b23)
  call void @put(ptr @C, i32 %g, i32 %p, float %c0)
  call void @put(ptr @C, i32 %g, i32 %p1, float %c1)
  call void @put(ptr @C, i32 %g8, i32 %p, float %c2)
  call void @put(ptr @C, i32 %g8, i32 %p1, float %c3)
  call void @multiply(i64 16, i64 16)
  %d0 = call float @get(ptr @D, i32 %g, i32 %p)
  %d1 = call float @get(ptr @D, i32 %g, i32 %p1)
  %d2 = call float @get(ptr @D, i32 %g8, i32 %p)
  %d3 = call float @get(ptr @D, i32 %g8, i32 %p1)
  %1 = insertvalue { float, float, float, float } poison, float %d0, 0
  %2 = insertvalue { float, float, float, float } %1, float %d1, 1
  %3 = insertvalue { float, float, float, float } %2, float %d2, 2
  %4 = insertvalue { float, float, float, float } %3, float %d3, 3
  ret { float, float, float, float } %4
}

define internal void @put_along(ptr %matrix, i32 %row, i32 %column, <2 x float> %pair) {
  %place = call ptr @element(ptr %matrix, i32 %row, i32 %column)
  store <2 x float> %pair, ptr %place, align 4
  ret void
}

define internal void @put_down(ptr %matrix, i32 %row, i32 %column, <2 x float> %pair) {
  %first = extractelement <2 x float> %pair, i32 0
  call void @put(ptr %matrix, i32 %row, i32 %column, float %first)
  %below = add i32 %row, 1
  %second = extractelement <2 x float> %pair, i32 1
  call void @put(ptr %matrix, i32 %below, i32 %column, float %second)
  ret void
}
