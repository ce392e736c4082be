; Runs one block, with each of its threads as a coroutine.
;
; A thread runs until it reaches a warp-wide instruction, a barrier or its end. Warps take turns only at barriers,
; so one set of exchange buffers serves them all. No check depends on this order: see memory.ll.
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

@sim.report = global %Report zeroinitializer
; The kernel sets this before each instruction that comes here.
@sim.site = global i64 0

@threads = internal global [${MAX_THREADS} x %Thread] zeroinitializer
@thread = internal global i64 0
@block = internal global i64 0
@warp_size = internal global i64 0
@entry = internal global ptr null
@arguments = internal global ptr null
@scheduler = internal global ptr null
; One more than the barriers that the block has passed.
@epoch = internal global i32 0

; What each lane gives to an exchange, and a copy that stays whole while the first lanes go on to the next one.
@offered = internal global [64 x [16 x i8]] zeroinitializer, align 64
@exchanged = internal global [64 x [16 x i8]] zeroinitializer, align 64
; D = A * B + C, row-major. An instruction with fewer columns ignores the rest.
@A = internal global [16 x [16 x float]] zeroinitializer, align 64
@B = internal global [16 x [16 x float]] zeroinitializer, align 64
@C = internal global [16 x [16 x float]] zeroinitializer, align 64
@D = internal global [16 x [16 x float]] zeroinitializer, align 64

; Saves the caller's stack pointer in the first argument, and goes on with another stack, or starts one.
declare hidden void @switch(ptr, ptr)
declare hidden void @start(ptr, ptr, ptr)

; False after a violation, which is then in the report.
define zeroext i1 @sim.run(ptr %entry, ptr %arguments, i64 %block, i64 %count, i64 %warp_size, ptr %stacks) {
begin:
  store ptr %entry, ptr @entry
  store ptr %arguments, ptr @arguments
  store i64 %block, ptr @block
  store i64 %warp_size, ptr @warp_size
  store i32 1, ptr @epoch
  store %Report zeroinitializer, ptr @sim.report
  %bytes = mul i64 %count, 24
  call void @llvm.memset(ptr @threads, i8 0, i64 %bytes, i1 false)
  br label %warp
warp:
  %first = phi i64 [ 0, %begin ], [ %end, %next_warp ], [ 0, %pass ]
  %full = add i64 %first, %warp_size
  %end = call i64 @llvm.umin(i64 %full, i64 %count)
  %ran = call i1 @run_warp(i64 %first, i64 %end, ptr %stacks)
  br i1 %ran, label %next_warp, label %failed
next_warp:
  %more = icmp ult i64 %end, %count
  br i1 %more, label %warp, label %meet
meet:
  %met = call i1 @together(i64 0, i64 %count)
  br i1 %met, label %decide, label %failed
decide:
  %stop = call i64 @stop_of(i64 0)
  %ENDED = load i64, ptr @ENDED
  %ended = icmp eq i64 %stop, %ENDED
  br i1 %ended, label %done, label %pass
pass:
  %epoch = load i32, ptr @epoch
  %next = add i32 %epoch, 1
  store i32 %next, ptr @epoch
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

; Until its threads are all at one barrier, or have all ended.
define internal i1 @run_warp(i64 %first, i64 %end, ptr %stacks) {
begin:
  br label %lane
lane:
  %thread = phi i64 [ %first, %begin ], [ %next, %next_lane ], [ %first, %exchange ], [ %first, %multiply ]
  call void @resume(i64 %thread, ptr %stacks)
  %violation = load i64, ptr @sim.report
  %fine = icmp eq i64 %violation, 0
  br i1 %fine, label %next_lane, label %failed
next_lane:
  %next = add i64 %thread, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %lane, label %meet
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

define internal i32 @block_id() {
  %block = load i64, ptr @block
  %id = trunc i64 %block to i32
  ret i32 %id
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
  %place = getelementptr [16 x float], ptr %matrix, i32 %row, i32 %column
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

; The manuals leave the order and rounding of the sum open. Here each step is rounded to the nearest float.
define internal void @multiply_matrices() {
begin:
  br label %step
step:
  %k = phi i32 [ 0, %begin ], [ %next_k, %next_step ]
  %so_far = phi ptr [ @C, %begin ], [ @D, %next_step ]
  %b_row = call ptr @element(ptr @B, i32 %k, i32 0)
  %b = load <16 x float>, ptr %b_row
  br label %row
row:
  %i = phi i32 [ 0, %step ], [ %next_i, %row ]
  %a_place = call ptr @element(ptr @A, i32 %i, i32 %k)
  %a_first = load float, ptr %a_place
  %a_vector = insertelement <16 x float> poison, float %a_first, i32 0
  %a = shufflevector <16 x float> %a_vector, <16 x float> poison, <16 x i32> zeroinitializer
  %c_row = call ptr @element(ptr %so_far, i32 %i, i32 0)
  %c = load <16 x float>, ptr %c_row
  %d = call <16 x float> @llvm.fmuladd(<16 x float> %a, <16 x float> %b, <16 x float> %c)
  %d_row = call ptr @element(ptr @D, i32 %i, i32 0)
  store <16 x float> %d, ptr %d_row
  %next_i = add i32 %i, 1
  %more_rows = icmp ult i32 %next_i, 16
  br i1 %more_rows, label %row, label %next_step
next_step:
  %next_k = add i32 %k, 1
  %more_steps = icmp ult i32 %next_k, 16
  br i1 %more_steps, label %step, label %done
done:
  ret void
}
