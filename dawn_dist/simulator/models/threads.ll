; Runs one block, with each of its threads as a coroutine.
;
; A thread runs until it reaches a warp-wide instruction, a barrier or its end. Warps take turns only at barriers,
; so one set of exchange buffers serves them all. No check depends on this order: see memory.ll.
; At a barrier for only part of the block (see barriers.ll) a thread polls, and its warp's buffers are set aside.
;
; machine.py joins the .ll files, fills in the names in braces, and adds @switch and @start for the host.

%Thread = type {
  ptr,                    ; 0 its stack pointer while it is stopped; null before it starts
  i64,                    ; 1 why it stopped
  i64                     ; 2 the site where it did; 0 at its end
}

; faults.py reads this.
%Report = type { i64, i64, i64, i64, i64, i64 }  ; violation, thread, site, and three details

@ENDED = private constant i64 0
@BARRIER = private constant i64 1
@EXCHANGE = private constant i64 2
@MULTIPLY = private constant i64 3
@POLL = private constant i64 4

@sim.report = global %Report zeroinitializer
; The kernel sets this before each instruction that comes here.
@sim.site = global i64 0
; Blocks along x, y and z. A block's number counts along x first.
@sim.grid = global [3 x i64] [i64 1, i64 1, i64 1]

@threads = internal global [${MAX_THREADS} x %Thread] zeroinitializer
@thread = internal global i64 0
@block_ids = internal global <3 x i32> zeroinitializer
@block_size = internal global i64 0
@warp_size = internal global i64 0
@entry = internal global ptr null
@arguments = internal global ptr null
@scheduler = internal global ptr null
; The threads that are polling, the last to do so, and whether a barrier has opened since they all had a turn.
@pollers = internal global i64 0
@last_poller = internal global i64 0
@progress = internal global i1 false

; What each lane gives to an exchange, and a copy that stays whole while the first lanes go on to the next one.
@offered = internal global [64 x [16 x i8]] zeroinitializer, align 64
@exchanged = internal global [64 x [16 x i8]] zeroinitializer, align 64
; D = A * B + C, row-major. An instruction uses a square of 16 or 32, and one with fewer columns ignores the rest.
@A = internal global [32 x [32 x float]] zeroinitializer, align 64
@B = internal global [32 x [32 x float]] zeroinitializer, align 64
@C = internal global [32 x [32 x float]] zeroinitializer, align 64
@D = internal global [32 x [32 x float]] zeroinitializer, align 64
@square = internal global i64 0
@depth = internal global i64 0
; For each warp: @offered, @A, @B and @C.
@set_aside = internal global [32 x [4 x [4096 x i8]]] zeroinitializer, align 64

; Saves the caller's stack pointer in the first argument, and goes on with another stack, or starts one.
declare hidden void @switch(ptr, ptr)
declare hidden void @start(ptr, ptr, ptr)

; False after a violation, which is then in the report.
define zeroext i1 @sim.run(ptr %entry, ptr %arguments, i64 %block, i64 %count, i64 %warp_size, ptr %stacks) {
begin:
  store ptr %entry, ptr @entry
  store ptr %arguments, ptr @arguments
  call void @place_block(i64 %block)
  store i64 %warp_size, ptr @warp_size
  store i64 %count, ptr @block_size
  store i64 0, ptr @pollers
  call void @reset_clocks()
  call void @reset_barriers()
  store %Report zeroinitializer, ptr @sim.report
  %bytes = mul i64 %count, 24
  call void @llvm.memset(ptr @threads, i8 0, i64 %bytes, i1 false)
  br label %warp
warp:
  %first = phi i64 [ 0, %begin ], [ %end, %next_warp ], [ 0, %pass ], [ 0, %poll ]
  %polls = phi i1 [ false, %begin ], [ %polls, %next_warp ], [ false, %pass ], [ true, %poll ]
  %full = add i64 %first, %warp_size
  %end = call i64 @llvm.umin(i64 %full, i64 %count)
  %ran = call i1 @run_warp(i64 %first, i64 %end, ptr %stacks, i1 %polls)
  br i1 %ran, label %next_warp, label %failed
next_warp:
  %more = icmp ult i64 %end, %count
  br i1 %more, label %warp, label %round
round:
  %pollers = load i64, ptr @pollers
  %blocked = icmp ne i64 %pollers, 0
  br i1 %blocked, label %poll, label %meet
poll:
  %progress = load i1, ptr @progress
  store i1 false, ptr @progress
  br i1 %progress, label %warp, label %deadlock
deadlock:
  %poller = load i64, ptr @last_poller
  %its_site = call i64 @site_of(i64 %poller)
  call void @record(i64 ${DEADLOCK}, i64 %poller, i64 %its_site, i64 0, i64 0, i64 0)
  br label %failed
meet:
  %met = call i1 @together(i64 0, i64 %count)
  br i1 %met, label %decide, label %failed
decide:
  %stop = call i64 @stop_of(i64 0)
  %ENDED = load i64, ptr @ENDED
  %ended = icmp eq i64 %stop, %ENDED
  br i1 %ended, label %done, label %pass
pass:
  %next = call i32 @pass_block_barrier()
  %room = icmp ult i32 %next, ${MAX_BARRIERS}
  br i1 %room, label %warp, label %endless
endless:
  %site = call i64 @site_of(i64 0)
  call void @record(i64 ${TOO_MANY_BARRIERS}, i64 0, i64 %site, i64 0, i64 0, i64 0)
  br label %failed
done:
  ret i1 true
failed:
  ret i1 false
}

; Until its threads are all at one barrier, or have all ended, or some are polling. With %polls it starts with those.
define internal i1 @run_warp(i64 %first, i64 %end, ptr %stacks, i1 %polls) {
begin:
  %POLL = load i64, ptr @POLL
  br i1 %polls, label %restore, label %lane
restore:
  call void @move_buffers(i64 %first, i1 false)
  br label %lane
lane:
  %thread = phi i64 [ %first, %begin ], [ %first, %restore ], [ %next, %next_lane ], [ %first, %exchange ],
                    [ %first, %multiply ]
  %all = phi i1 [ true, %begin ], [ false, %restore ], [ %all, %next_lane ], [ true, %exchange ], [ true, %multiply ]
  %others = phi i1 [ false, %begin ], [ false, %restore ], [ %blocked, %next_lane ], [ false, %exchange ],
                   [ false, %multiply ]
  %before = call i64 @stop_of(i64 %thread)
  %was_polling = icmp eq i64 %before, %POLL
  %runs = or i1 %all, %was_polling
  br i1 %runs, label %run, label %next_lane
run:
  call void @resume(i64 %thread, ptr %stacks)
  %violation = load i64, ptr @sim.report
  %fine = icmp eq i64 %violation, 0
  br i1 %fine, label %next_lane, label %failed
next_lane:
  %after = call i64 @stop_of(i64 %thread)
  %is_polling = icmp eq i64 %after, %POLL
  %blocked = or i1 %others, %is_polling
  %next = add i64 %thread, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %lane, label %stopped
stopped:
  br i1 %blocked, label %save, label %meet
save:
  call void @move_buffers(i64 %first, i1 true)
  br label %done
meet:
  %met = call i1 @together(i64 %first, i64 %end)
  br i1 %met, label %decide, label %failed
decide:
  %stop = call i64 @stop_of(i64 %first)
  %BARRIER = load i64, ptr @BARRIER
  %warp_wide = icmp ugt i64 %stop, %BARRIER
  br i1 %warp_wide, label %count, label %done
count:
  %lanes = sub i64 %end, %first
  %warp_size = load i64, ptr @warp_size
  %whole = icmp eq i64 %lanes, %warp_size
  br i1 %whole, label %execute, label %partial
execute:
  %EXCHANGE = load i64, ptr @EXCHANGE
  %exchanges = icmp eq i64 %stop, %EXCHANGE
  br i1 %exchanges, label %exchange, label %multiply
exchange:
  call void @llvm.memcpy(ptr @exchanged, ptr @offered, i64 1024, i1 false)
  br label %lane
multiply:
  call void @multiply_matrices()
  br label %lane
partial:
  %site = call i64 @site_of(i64 %first)
  call void @record(i64 ${PARTIAL_WARP}, i64 %first, i64 %site, i64 %lanes, i64 %warp_size, i64 0)
  br label %failed
done:
  ret i1 true
failed:
  ret i1 false
}

; Some of a blocked warp's lanes may have gone on to a warp-wide instruction, and left their operands.
define internal void @move_buffers(i64 %first, i1 %saves) noinline {
  call void @move_buffer(i64 %first, i1 %saves, i64 0, ptr @offered, i64 1024)
  call void @move_buffer(i64 %first, i1 %saves, i64 1, ptr @A, i64 4096)
  call void @move_buffer(i64 %first, i1 %saves, i64 2, ptr @B, i64 4096)
  call void @move_buffer(i64 %first, i1 %saves, i64 3, ptr @C, i64 4096)
  ret void
}

define internal void @move_buffer(i64 %first, i1 %saves, i64 %number, ptr %buffer, i64 %bytes) {
  %warp = lshr i64 %first, 5
  %aside = getelementptr [4 x [4096 x i8]], ptr @set_aside, i64 %warp, i64 %number
  %to = select i1 %saves, ptr %aside, ptr %buffer
  %from = select i1 %saves, ptr %buffer, ptr %aside
  call void @llvm.memcpy(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret void
}

; Lets the other threads run.
define internal void @poll() {
  %thread = load i64, ptr @thread
  store i64 %thread, ptr @last_poller
  call void @increase(ptr @pollers, i64 1)
  call void @stop(ptr @POLL)
  call void @increase(ptr @pollers, i64 -1)
  ret void
}

define internal void @increase(ptr %counter, i64 %step) {
  %before = load i64, ptr %counter
  %after = add i64 %before, %step
  store i64 %after, ptr %counter
  ret void
}

define internal void @resume(i64 %thread, ptr %stacks) {
  store i64 %thread, ptr @thread
  %saved = getelementptr %Thread, ptr @threads, i64 %thread, i32 0
  %stack = load ptr, ptr %saved
  %fresh = icmp eq ptr %stack, null
  br i1 %fresh, label %start, label %switch
start:
  %above = add i64 %thread, 1
  %top = getelementptr [${STACK_BYTES} x i8], ptr %stacks, i64 %above
  call void @start(ptr @scheduler, ptr %top, ptr @live)
  ret void
switch:
  call void @switch(ptr @scheduler, ptr %stack)
  ret void
}

define internal void @live() {
  call void @reset_ordering()
  call void @reset_in_flight()
  %entry = load ptr, ptr @entry
  %arguments = load ptr, ptr @arguments
  call void %entry(ptr %arguments)
  call void @require_stores_done()
  store i64 0, ptr @sim.site
  call void @stop(ptr @ENDED)
  unreachable
}

define internal void @stop(ptr %why) {
  %thread = load i64, ptr @thread
  %saved = getelementptr %Thread, ptr @threads, i64 %thread, i32 0
  %stop_field = getelementptr %Thread, ptr @threads, i64 %thread, i32 1
  %site_field = getelementptr %Thread, ptr @threads, i64 %thread, i32 2
  %stop = load i64, ptr %why
  store i64 %stop, ptr %stop_field
  %site = load i64, ptr @sim.site
  store i64 %site, ptr %site_field
  %scheduler = load ptr, ptr @scheduler
  call void @switch(ptr %saved, ptr %scheduler)
  store i64 %site, ptr @sim.site
  ret void
}

; Whether these threads stopped at one instruction. If not, the report blames one that has not ended.
define internal i1 @together(i64 %first, i64 %end) {
begin:
  %site = call i64 @site_of(i64 %first)
  br label %compare
compare:
  %thread = phi i64 [ %first, %begin ], [ %next, %same ]
  %its = call i64 @site_of(i64 %thread)
  %equal = icmp eq i64 %its, %site
  br i1 %equal, label %same, label %apart
same:
  %next = add i64 %thread, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %compare, label %done
done:
  ret i1 true
apart:
  %stop = call i64 @stop_of(i64 %first)
  %its_stop = call i64 @stop_of(i64 %thread)
  %swap = icmp ugt i64 %its_stop, %stop
  %waiting = select i1 %swap, i64 %thread, i64 %first
  %absent = select i1 %swap, i64 %first, i64 %thread
  %here = call i64 @site_of(i64 %waiting)
  %there = call i64 @site_of(i64 %absent)
  call void @record(i64 ${DIVERGENCE}, i64 %waiting, i64 %here, i64 %absent, i64 %there, i64 0)
  ret i1 false
}

define internal i64 @stop_of(i64 %thread) {
  %field = getelementptr %Thread, ptr @threads, i64 %thread, i32 1
  %stop = load i64, ptr %field
  ret i64 %stop
}

define internal i64 @site_of(i64 %thread) {
  %field = getelementptr %Thread, ptr @threads, i64 %thread, i32 2
  %site = load i64, ptr %field
  ret i64 %site
}

define internal void @record(i64 %violation, i64 %thread, i64 %site, i64 %a, i64 %b, i64 %c) {
  %1 = insertvalue %Report poison, i64 %violation, 0
  %2 = insertvalue %Report %1, i64 %thread, 1
  %3 = insertvalue %Report %2, i64 %site, 2
  %4 = insertvalue %Report %3, i64 %a, 3
  %5 = insertvalue %Report %4, i64 %b, 4
  %6 = insertvalue %Report %5, i64 %c, 5
  store %Report %6, ptr @sim.report
  ret void
}

; Ends the block unless %holds. Its threads own nothing, so their stacks are just left.
define void @sim.require(i1 %holds, i64 %violation, i64 %a, i64 %b, i64 %c) alwaysinline {
  br i1 %holds, label %fine, label %broken
fine:
  ret void
broken:
  call void @fail(i64 %violation, i64 %a, i64 %b, i64 %c)
  unreachable
}

define void @sim.require_operand(i32 %value, i32 %modelled, i64 %number) alwaysinline {
  %equal = icmp eq i32 %value, %modelled
  call void @sim.require(i1 %equal, i64 ${UNMODELLED_OPERAND}, i64 %number, i64 0, i64 0)
  ret void
}

define internal void @fail(i64 %violation, i64 %a, i64 %b, i64 %c) cold noinline {
  %thread = load i64, ptr @thread
  %site = load i64, ptr @sim.site
  call void @record(i64 %violation, i64 %thread, i64 %site, i64 %a, i64 %b, i64 %c)
  call void @stop(ptr @ENDED)
  unreachable
}

define internal i32 @thread_id() {
  %thread = load i64, ptr @thread
  %id = trunc i64 %thread to i32
  ret i32 %id
}

define internal i32 @blocks_along(i64 %axis) {
  %place = getelementptr i64, ptr @sim.grid, i64 %axis
  %blocks = load i32, ptr %place
  ret i32 %blocks
}

define internal i32 @block_id(i64 %axis) {
  %place = getelementptr i32, ptr @block_ids, i64 %axis
  %id = load i32, ptr %place
  ret i32 %id
}

define internal void @place_block(i64 %block) {
  %grid = load [3 x i64], ptr @sim.grid
  %width = extractvalue [3 x i64] %grid, 0
  %height = extractvalue [3 x i64] %grid, 1
  %x = urem i64 %block, %width
  %rows = udiv i64 %block, %width
  %y = urem i64 %rows, %height
  %z = udiv i64 %rows, %height
  %1 = insertelement <3 x i64> poison, i64 %x, i32 0
  %2 = insertelement <3 x i64> %1, i64 %y, i32 1
  %3 = insertelement <3 x i64> %2, i64 %z, i32 2
  %ids = trunc <3 x i64> %3 to <3 x i32>
  store <3 x i32> %ids, ptr @block_ids
  ret void
}

define internal i32 @warp_of(i32 %thread) {
  %warp_size = load i32, ptr @warp_size
  %shift = call i32 @llvm.cttz(i32 %warp_size, i1 true)
  %warp = lshr i32 %thread, %shift
  ret i32 %warp
}

define internal i32 @warp_id() {
  %thread = call i32 @thread_id()
  %warp = call i32 @warp_of(i32 %thread)
  ret i32 %warp
}

define internal i32 @lane_id() {
  %thread = load i64, ptr @thread
  %warp_size = load i64, ptr @warp_size
  %mask = sub i64 %warp_size, 1
  %lane = and i64 %thread, %mask
  %id = trunc i64 %lane to i32
  ret i32 %id
}

; Gives a word to the warp, and takes the one that lane %source gave.
define internal i32 @exchange(i32 %word, i32 %source) {
  %lane = call i32 @lane_id()
  %mine = getelementptr [16 x i8], ptr @offered, i32 %lane
  store i32 %word, ptr %mine
  call void @stop(ptr @EXCHANGE)
  %theirs = getelementptr [16 x i8], ptr @exchanged, i32 %source
  %taken = load i32, ptr %theirs
  ret i32 %taken
}

define internal ptr @element(ptr %matrix, i32 %row, i32 %column) {
  %place = getelementptr [32 x float], ptr %matrix, i32 %row, i32 %column
  ret ptr %place
}

define internal void @put(ptr %matrix, i32 %row, i32 %column, float %value) {
  %place = call ptr @element(ptr %matrix, i32 %row, i32 %column)
  store float %value, ptr %place
  ret void
}

define internal float @get(ptr %matrix, i32 %row, i32 %column) {
  %place = call ptr @element(ptr %matrix, i32 %row, i32 %column)
  %value = load float, ptr %place
  ret float %value
}

; Waits for the warp to fill in @A, @B and @C, and for their product.
define internal void @multiply(i64 %square, i64 %depth) {
  store i64 %square, ptr @square
  store i64 %depth, ptr @depth
  call void @stop(ptr @MULTIPLY)
  ret void
}

define internal void @multiply_matrices() {
  %square = load i64, ptr @square
  %depth = load i64, ptr @depth
  call void @multiply_add(ptr @A, ptr @B, ptr @C, ptr @D, i64 %square, i64 %square, i64 %depth, i64 32)
  ret void
}

; In tiles of 4 by 16. The rows of all four matrices are %pitch apart.
; The manuals leave the order and rounding of the sum open. Here each step is rounded to the nearest float.
define internal void @multiply_add(
    ptr %a, ptr %b, ptr %c, ptr %d, i64 %rows, i64 %columns, i64 %depth, i64 %pitch) alwaysinline {
begin:
  br label %tile
tile:
  %row = phi i64 [ 0, %begin ], [ %next_row, %keep ]
  %column = phi i64 [ 0, %begin ], [ %next_column, %keep ]
  %left = mul i64 %row, %pitch
  %corner = add i64 %left, %column
  %a_rows = getelementptr float, ptr %a, i64 %left
  %b_columns = getelementptr float, ptr %b, i64 %column
  %c0_place = getelementptr float, ptr %c, i64 %corner
  %c1_place = getelementptr float, ptr %c0_place, i64 %pitch
  %c2_place = getelementptr float, ptr %c1_place, i64 %pitch
  %c3_place = getelementptr float, ptr %c2_place, i64 %pitch
  %c0 = load <16 x float>, ptr %c0_place
  %c1 = load <16 x float>, ptr %c1_place
  %c2 = load <16 x float>, ptr %c2_place
  %c3 = load <16 x float>, ptr %c3_place
  br label %step
step:
  %k = phi i64 [ 0, %tile ], [ %next_k, %step ]
  %s0 = phi <16 x float> [ %c0, %tile ], [ %d0, %step ]
  %s1 = phi <16 x float> [ %c1, %tile ], [ %d1, %step ]
  %s2 = phi <16 x float> [ %c2, %tile ], [ %d2, %step ]
  %s3 = phi <16 x float> [ %c3, %tile ], [ %d3, %step ]
  %down = mul i64 %k, %pitch
  %b_place = getelementptr float, ptr %b_columns, i64 %down
  %b_row = load <16 x float>, ptr %b_place
  %a0 = getelementptr float, ptr %a_rows, i64 %k
  %a1 = getelementptr float, ptr %a0, i64 %pitch
  %a2 = getelementptr float, ptr %a1, i64 %pitch
  %a3 = getelementptr float, ptr %a2, i64 %pitch
  %d0 = call <16 x float> @add_scaled(ptr %a0, <16 x float> %b_row, <16 x float> %s0)
  %d1 = call <16 x float> @add_scaled(ptr %a1, <16 x float> %b_row, <16 x float> %s1)
  %d2 = call <16 x float> @add_scaled(ptr %a2, <16 x float> %b_row, <16 x float> %s2)
  %d3 = call <16 x float> @add_scaled(ptr %a3, <16 x float> %b_row, <16 x float> %s3)
  %next_k = add i64 %k, 1
  %more_steps = icmp ult i64 %next_k, %depth
  br i1 %more_steps, label %step, label %keep
keep:
  %d0_place = getelementptr float, ptr %d, i64 %corner
  %d1_place = getelementptr float, ptr %d0_place, i64 %pitch
  %d2_place = getelementptr float, ptr %d1_place, i64 %pitch
  %d3_place = getelementptr float, ptr %d2_place, i64 %pitch
  store <16 x float> %d0, ptr %d0_place
  store <16 x float> %d1, ptr %d1_place
  store <16 x float> %d2, ptr %d2_place
  store <16 x float> %d3, ptr %d3_place
  %right = add i64 %column, 16
  %same_rows = icmp ult i64 %right, %columns
  %below = add i64 %row, 4
  %next_column = select i1 %same_rows, i64 %right, i64 0
  %next_row = select i1 %same_rows, i64 %row, i64 %below
  %more = icmp ult i64 %next_row, %rows
  br i1 %more, label %tile, label %done
done:
  ret void
}

define internal <16 x float> @add_scaled(ptr %factor_place, <16 x float> %row, <16 x float> %sum) alwaysinline {
  %factor = load float, ptr %factor_place
  %first = insertelement <16 x float> poison, float %factor, i32 0
  %factors = shufflevector <16 x float> %first, <16 x float> poison, <16 x i32> zeroinitializer
  %result = call <16 x float> @llvm.fmuladd(<16 x float> %factors, <16 x float> %row, <16 x float> %sum)
  ret <16 x float> %result
}
