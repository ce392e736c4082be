; Barriers for part of a block: mbarriers, named barriers, and those of one warp. clocks.ll says what they order.

%Barrier = type {
  i64,                    ; 0 phases completed
  i64,                    ; 1 arrivals in this phase
  i64,                    ; 2 arrivals that complete a phase
  i64,                    ; 3 bytes of TMA loads that this phase still expects
  i64,                    ; 4 an mbarrier's address
  i64,                    ; 5 field 0 when that was last initialised
  [${CLOCK_ENTRIES} x i32], ; 6 the join of all arrivals
  [${CLOCK_ENTRIES} x i32]  ; 7 field 6 when the last phase completed
}

; The mbarriers, then 16 named barriers, then one for each warp.
%Barriers = type { [${MAX_MBARRIERS} x %Barrier], [16 x %Barrier], [32 x %Barrier] }

@barriers = internal global %Barriers zeroinitializer
@barriers_used = internal global i1 false
; An mbarrier's 8 bytes hold this plus its number, for as long as it is valid.
@MBARRIER = private constant i64 u0x6D62617272000000

define internal void @reset_barriers() {
begin:
  %used = load i1, ptr @barriers_used
  br i1 %used, label %clear, label %done
clear:
  %bytes = ptrtoint ptr getelementptr (%Barriers, ptr null, i64 1) to i64
  call void @llvm.memset(ptr @barriers, i8 0, i64 %bytes, i1 false)
  store i1 false, ptr @barriers_used
  br label %done
done:
  ret void
}

define internal ptr @barrier_field(ptr %barrier, i64 %field) {
  %place = getelementptr i64, ptr %barrier, i64 %field
  ret ptr %place
}

; The result is the phase that it arrived in.
define internal i64 @arrive(ptr %barrier) noinline {
  store i1 true, ptr @barriers_used
  %phase = load i64, ptr %barrier
  %clock = getelementptr %Barrier, ptr %barrier, i64 0, i32 6
  call void @release_into(ptr %clock)
  %arrivals = call ptr @barrier_field(ptr %barrier, i64 1)
  call void @increase(ptr %arrivals, i64 1)
  call void @complete_if_due(ptr %barrier)
  ret i64 %phase
}

define internal void @complete_if_due(ptr %barrier) noinline {
begin:
  %arrivals_place = call ptr @barrier_field(ptr %barrier, i64 1)
  %arrivals = load i64, ptr %arrivals_place
  %expected_place = call ptr @barrier_field(ptr %barrier, i64 2)
  %expected = load i64, ptr %expected_place
  %in_range = icmp ule i64 %arrivals, %expected
  call void @sim.require(i1 %in_range, i64 ${TOO_MANY_ARRIVALS}, i64 %expected, i64 0, i64 0)
  %bytes_place = call ptr @barrier_field(ptr %barrier, i64 3)
  %bytes = load i64, ptr %bytes_place
  %arrived = icmp eq i64 %arrivals, %expected
  %loaded = icmp eq i64 %bytes, 0
  %due = and i1 %arrived, %loaded
  br i1 %due, label %complete, label %done
complete:
  store i64 0, ptr %arrivals_place
  call void @increase(ptr %barrier, i64 1)
  %joined = getelementptr %Barrier, ptr %barrier, i64 0, i32 6
  %released = getelementptr %Barrier, ptr %barrier, i64 0, i32 7
  call void @join(ptr %released, ptr %joined)
  store i1 true, ptr @progress
  br label %done
done:
  ret void
}

; Until the barrier's phase differs from %phase in these %bits. An mbarrier keeps only the lowest.
define internal void @await(ptr %barrier, i64 %phase, i64 %bits) noinline {
begin:
  br label %look
look:
  %now = load i64, ptr %barrier
  %change = xor i64 %now, %phase
  %visible = and i64 %change, %bits
  %over = icmp ne i64 %visible, 0
  br i1 %over, label %done, label %poll
poll:
  call void @poll()
  br label %look
done:
  %released = getelementptr %Barrier, ptr %barrier, i64 0, i32 7
  call void @acquire_from(ptr %released)
  ret void
}

define internal i64 @arrive_among(ptr %barrier, i32 %threads) noinline {
  %count = zext i32 %threads to i64
  %arrivals_place = call ptr @barrier_field(ptr %barrier, i64 1)
  %arrivals = load i64, ptr %arrivals_place
  %expected_place = call ptr @barrier_field(ptr %barrier, i64 2)
  %expected = load i64, ptr %expected_place
  %first = icmp eq i64 %arrivals, 0
  %same = icmp eq i64 %expected, %count
  %agreed = or i1 %first, %same
  call void @sim.require(i1 %agreed, i64 ${BARRIER_COUNTS_DIFFER}, i64 %count, i64 %expected, i64 0)
  store i64 %count, ptr %expected_place
  %phase = call i64 @arrive(ptr %barrier)
  ret i64 %phase
}

define internal void @meet_among(ptr %barrier, i32 %threads) noinline {
  %phase = call i64 @arrive_among(ptr %barrier, i32 %threads)
  call void @await(ptr %barrier, i64 %phase, i64 -1)
  call void @after_barrier()
  ret void
}

define internal ptr @named_barrier(i32 %name, i32 %threads) {
  %exists = icmp ult i32 %name, 16
  call void @sim.require(i1 %exists, i64 ${UNMODELLED_OPERAND}, i64 1, i64 0, i64 0)
  %odd_threads = and i32 %threads, 31
  call void @sim.require_operand(i32 %odd_threads, i32 0, i64 2)
  %barrier = getelementptr %Barriers, ptr @barriers, i64 0, i32 1, i32 %name
  ret ptr %barrier
}

define void @sim.nvvm.barrier.cta.sync.aligned.count(i32 %name, i32 %threads) {
  %barrier = call ptr @named_barrier(i32 %name, i32 %threads)
  call void @stop(ptr @EXCHANGE)
  call void @meet_among(ptr %barrier, i32 %threads)
  ret void
}

; The threads may be at different instructions.
define void @sim.nvvm.barrier.cta.sync.all(i32 %name) {
  %threads = load i32, ptr @block_size
  %barrier = call ptr @named_barrier(i32 %name, i32 %threads)
  call void @meet_among(ptr %barrier, i32 %threads)
  ret void
}

define void @sim.nvvm.bar.warp.sync(i32 %members) {
  call void @require_whole_warp(i32 %members)
  call void @sim.amdgcn.wave.barrier()
  ret void
}

; A wave's accesses to shared memory complete in order, so it is enough that the compiler moves none across this.
define void @sim.amdgcn.wave.barrier() {
  %warp = call i32 @warp_id()
  %barrier = getelementptr %Barriers, ptr @barriers, i64 0, i32 2, i32 %warp
  %lanes = load i32, ptr @warp_size
  call void @meet_among(ptr %barrier, i32 %lanes)
  ret void
}

; An address keeps its number, and its phases go on counting, so that the stamps of earlier loads keep their meaning.
define void @sim.nvvm.mbarrier.init.shared(ptr %pointer, i32 %count) {
begin:
  %less_one = sub i32 %count, 1
  %in_range = icmp ult i32 %less_one, u0xFFFFF
  call void @sim.require(i1 %in_range, i64 ${UNMODELLED_OPERAND}, i64 2, i64 0, i64 0)
  %address = call i64 @address(ptr %pointer, i64 3)
  br label %search
search:
  %number = phi i64 [ 0, %begin ], [ %next, %search ]
  %room = icmp ult i64 %number, ${MAX_MBARRIERS}
  call void @sim.require(i1 %room, i64 ${TOO_MANY_MBARRIERS}, i64 0, i64 0, i64 0)
  %barrier = getelementptr %Barrier, ptr @barriers, i64 %number
  %address_place = call ptr @barrier_field(ptr %barrier, i64 4)
  %its = load i64, ptr %address_place
  %free = icmp eq i64 %its, 0
  %same = icmp eq i64 %its, %address
  %found = or i1 %free, %same
  %next = add i64 %number, 1
  br i1 %found, label %fill, label %search
fill:
  store i1 true, ptr @barriers_used
  %phase = load i64, ptr %barrier
  %expected = zext i32 %count to i64
  %1 = insertvalue [5 x i64] zeroinitializer, i64 %expected, 1
  %2 = insertvalue [5 x i64] %1, i64 %address, 3
  %3 = insertvalue [5 x i64] %2, i64 %phase, 4
  %fields = call ptr @barrier_field(ptr %barrier, i64 1)
  store [5 x i64] %3, ptr %fields
  %MBARRIER = load i64, ptr @MBARRIER
  %word = add i64 %MBARRIER, %number
  store i64 %word, ptr @sim.value
  call void @sim.write(ptr %pointer, ptr @sim.value, i64 8, i64 8, i64 3)
  ret void
}

define void @sim.nvvm.mbarrier.inval.shared(ptr %pointer) {
  call i64 @mbarrier_number(ptr %pointer)
  store i64 -1, ptr @sim.value
  call void @sim.write(ptr %pointer, ptr @sim.value, i64 8, i64 8, i64 3)
  ret void
}

; Each use reads the mbarrier's bytes, so it races with an initialisation that no barrier orders before it.
define internal i64 @mbarrier_number(ptr %pointer) noinline {
  %contents = call ptr @sim.read(ptr %pointer, i64 8, i64 8, i64 3)
  %word = load i64, ptr %contents, align 1
  %MBARRIER = load i64, ptr @MBARRIER
  %number = sub i64 %word, %MBARRIER
  %valid = icmp ult i64 %number, ${MAX_MBARRIERS}
  %address = call i64 @address(ptr %pointer, i64 3)
  call void @sim.require(i1 %valid, i64 ${NOT_AN_MBARRIER}, i64 %address, i64 8, i64 0)
  ret i64 %number
}

define void @sim.mbarrier.arrive(ptr %pointer, i32 %count, i32 %bytes) {
  %some = icmp sgt i32 %count, 0
  call void @sim.require(i1 %some, i64 ${UNMODELLED_OPERAND}, i64 3, i64 0, i64 0)
  %number = call i64 @mbarrier_number(ptr %pointer)
  %barrier = getelementptr %Barrier, ptr @barriers, i64 %number
  %expected = zext i32 %bytes to i64
  %bytes_place = call ptr @barrier_field(ptr %barrier, i64 3)
  call void @increase(ptr %bytes_place, i64 %expected)
  %wide = zext i32 %count to i64
  %others = sub i64 %wide, 1
  %arrivals = call ptr @barrier_field(ptr %barrier, i64 1)
  call void @increase(ptr %arrivals, i64 %others)
  call void @note_phase(i64 %number)
  call i64 @arrive(ptr %barrier)
  call void @read_operands_again()
  ret void
}

; Whoever waits for the present phase learns that it is complete.
define internal void @note_phase(i64 %number) {
  %barrier = getelementptr %Barrier, ptr @barriers, i64 %number
  %phase = load i32, ptr %barrier
  %complete = add i32 %phase, 1
  %index = add i64 %number, 32
  %place = getelementptr %Barrier, ptr %barrier, i64 0, i32 6, i64 %index
  store i32 %complete, ptr %place
  ret void
}

; The hardware may give up after a while. This never does.
define i1 @sim.mbarrier.try_wait.parity(ptr %pointer, i32 %parity) {
  %number = call i64 @mbarrier_number(ptr %pointer)
  %barrier = getelementptr %Barrier, ptr @barriers, i64 %number
  %first_place = call ptr @barrier_field(ptr %barrier, i64 5)
  %first = load i64, ptr %first_place
  %wide = zext i32 %parity to i64
  %phase = add i64 %first, %wide
  call void @await(ptr %barrier, i64 %phase, i64 1)
  ret i1 true
}
