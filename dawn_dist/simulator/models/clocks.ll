; Says whether one access to shared memory is ordered before another, with vector clocks.
;
; Time is counted in epochs. A new one starts at each barrier, and every access is stamped with its epoch. A barrier for
; the whole block orders all earlier epochs. Any other barrier passes a clock from those who arrive to those who wait.
; A thread that arrives speaks for all that its warp has done so far.

; For each warp, the epoch before which its accesses are ordered. Then for each mbarrier, its phases that are complete.
%Clock = type <${CLOCK_ENTRIES} x i32>

%Knowledge = type {
  [${CLOCK_ENTRIES} x i32], ; 0 its clock
  <32 x i32>,             ; 1 the warps' entries at its last proxy fence
  i32                     ; 2 field 2 of its %Ordering just before that fence
}

@epoch = internal global i32 0
@epoch_used = internal global i1 false
; The epoch that began at the last barrier for the whole block.
@barrier_epoch = internal global i32 0
@knowledge = internal global [${MAX_THREADS} x %Knowledge] zeroinitializer
@knowledge_used = internal global i1 false
; The join of all threads' clocks: now, and at the last barrier for the whole block.
@observed = internal global [${CLOCK_ENTRIES} x i32] zeroinitializer
@settled = internal global [${CLOCK_ENTRIES} x i32] zeroinitializer
; Writes before this epoch are ordered before some thread's proxy fence: now, and at that barrier.
@publishing = internal global i32 0
@published = internal global i32 0

define internal void @reset_clocks() {
begin:
  store i32 1, ptr @epoch
  store i32 1, ptr @barrier_epoch
  store i32 0, ptr @publishing
  store i32 0, ptr @published
  %used = load i1, ptr @knowledge_used
  br i1 %used, label %clear, label %done
clear:
  %bytes = ptrtoint ptr getelementptr (%Knowledge, ptr null, i64 ${MAX_THREADS}) to i64
  call void @llvm.memset(ptr @knowledge, i8 0, i64 %bytes, i1 false)
  store %Clock zeroinitializer, ptr @observed, align 4
  store %Clock zeroinitializer, ptr @settled, align 4
  store i1 false, ptr @knowledge_used
  br label %done
done:
  ret void
}

; The result is the new epoch.
define internal i32 @pass_block_barrier() {
  %epoch = load i32, ptr @epoch
  %next = add i32 %epoch, 1
  store i32 %next, ptr @epoch
  store i32 %next, ptr @barrier_epoch
  call void @join(ptr @settled, ptr @observed)
  %publishing = load i32, ptr @publishing
  store i32 %publishing, ptr @published
  ret i32 %next
}

define internal ptr @own_knowledge() {
  %thread = load i64, ptr @thread
  %knowledge = getelementptr %Knowledge, ptr @knowledge, i64 %thread
  ret ptr %knowledge
}

define internal i32 @entry_of(ptr %clock, i32 %index) {
  %place = getelementptr i32, ptr %clock, i32 %index
  %entry = load i32, ptr %place
  ret i32 %entry
}

define internal void @join(ptr %into, ptr %from) noinline {
  %first = load %Clock, ptr %into, align 4
  %second = load %Clock, ptr %from, align 4
  %both = call %Clock @llvm.umax(%Clock %first, %Clock %second)
  store %Clock %both, ptr %into, align 4
  ret void
}

; Adds to %clock what this thread knows, and what its warp has done.
define internal void @release_into(ptr %clock) noinline {
  %used = load i1, ptr @epoch_used
  %step = zext i1 %used to i32
  %epoch = load i32, ptr @epoch
  %next = add i32 %epoch, %step
  %room = icmp ult i32 %next, ${MAX_BARRIERS}
  call void @sim.require(i1 %room, i64 ${TOO_MANY_BARRIERS}, i64 0, i64 0, i64 0)
  store i32 %next, ptr @epoch
  store i1 false, ptr @epoch_used
  %own = call ptr @own_knowledge()
  call void @join(ptr %clock, ptr %own)
  %warp = call i32 @warp_id()
  %place = getelementptr i32, ptr %clock, i32 %warp
  store i32 %next, ptr %place
  ret void
}

define internal void @acquire_from(ptr %clock) {
  %own = call ptr @own_knowledge()
  call void @join(ptr %own, ptr %clock)
  call void @join(ptr @observed, ptr %clock)
  store i1 true, ptr @knowledge_used
  ret void
}

; What %warp did before this epoch is ordered before what this thread does now.
define internal i32 @known(i32 %warp) {
  %own = call ptr @own_knowledge()
  %entry = call i32 @entry_of(ptr %own, i32 %warp)
  %barrier = load i32, ptr @barrier_epoch
  %known = call i32 @llvm.umax(i32 %entry, i32 %barrier)
  ret i32 %known
}

; False also for a byte that was never written.
define internal i1 @is_ordered(i32 %stamp) {
begin:
  %who = and i32 %stamp, 1023
  %upper = lshr i32 %stamp, 11
  %when = and i32 %upper, u0xFFFFF
  %by_tma = call i1 @is_tma_load(i32 %stamp)
  br i1 %by_tma, label %phase, label %epoch
phase:
  %index = add i32 %who, 32
  %own = call ptr @own_knowledge()
  %seen = call i32 @entry_of(ptr %own, i32 %index)
  %settled = call i32 @entry_of(ptr @settled, i32 %index)
  %phases = call i32 @llvm.umax(i32 %seen, i32 %settled)
  %complete = icmp ult i32 %when, %phases
  ret i1 %complete
epoch:
  %warp = call i32 @warp_of(i32 %who)
  %known = call i32 @known(i32 %warp)
  %earlier = icmp ult i32 %when, %known
  %thread = call i32 @thread_id()
  %alone = and i32 %stamp, 2047
  %mine = icmp eq i32 %alone, %thread
  %either = or i1 %earlier, %mine
  %landed = icmp sgt i32 %stamp, 0
  %ordered = and i1 %either, %landed
  ret i1 %ordered
}

; wgmma and TMA read shared memory through the asynchronous proxy. They see an ordinary write only if a proxy fence lies
; somewhere on the way from it: in the writer, in the reader, or in any thread between two barriers for the whole block.
define void @sim.nvvm.fence.proxy.async.shared_cta() {
  %ordering = call ptr @ordering()
  %own = call ptr @own_knowledge()
  %fenced_place = getelementptr %Ordering, ptr %ordering, i64 0, i32 1
  %unfenced_place = getelementptr %Ordering, ptr %ordering, i64 0, i32 2
  %before_place = getelementptr %Knowledge, ptr %own, i64 0, i32 2
  %fenced = load i32, ptr %fenced_place
  %unfenced = load i32, ptr %unfenced_place
  %before = load i32, ptr %before_place
  %epoch = load i32, ptr @epoch
  %again = icmp eq i32 %fenced, %epoch
  %kept = select i1 %again, i32 %before, i32 %unfenced
  store i32 %kept, ptr %before_place
  store i32 %epoch, ptr %fenced_place
  store i32 0, ptr %unfenced_place
  %barrier = load i32, ptr @barrier_epoch
  store i32 %barrier, ptr @publishing
  %first = insertelement <32 x i32> poison, i32 %barrier, i32 0
  %floor = shufflevector <32 x i32> %first, <32 x i32> poison, <32 x i32> zeroinitializer
  %warps = load <32 x i32>, ptr %own, align 4
  %known = call <32 x i32> @llvm.umax(<32 x i32> %warps, <32 x i32> %floor)
  %known_place = getelementptr %Knowledge, ptr %own, i64 0, i32 1
  store <32 x i32> %known, ptr %known_place, align 4
  store i1 true, ptr @knowledge_used
  store i1 true, ptr @epoch_used
  ret void
}

define internal void @note_unfenced() {
  %ordering = call ptr @ordering()
  %place = getelementptr %Ordering, ptr %ordering, i64 0, i32 2
  %oldest = load i32, ptr %place
  %none = icmp eq i32 %oldest, 0
  %epoch = load i32, ptr @epoch
  %since = select i1 %none, i32 %epoch, i32 %oldest
  store i32 %since, ptr %place
  ret void
}

; For the 16 write stamps at %writes.
define internal void @require_published(ptr %writes, i64 %address) {
begin:
  br label %stamp
stamp:
  %left = phi i16 [ -1, %begin ], [ %rest, %stamp ]
  %write = call i32 @first_of(ptr %writes, i16 %left)
  %published = call i1 @is_published(i32 %write)
  call void @require_of(i1 %published, i64 ${NO_PROXY_FENCE}, i64 %address, i64 16, i32 %write)
  %equal = call i16 @equal_stamps(ptr %writes, i32 %write)
  %others = xor i16 %equal, -1
  %rest = and i16 %left, %others
  %more = icmp ne i16 %rest, 0
  br i1 %more, label %stamp, label %done
done:
  ret void
}

define internal i1 @is_published(i32 %stamp) {
begin:
  %when = ashr i32 %stamp, 11
  %published = load i32, ptr @published
  ; A TMA load's stamp is negative.
  %by_anyone = icmp slt i32 %when, %published
  br i1 %by_anyone, label %yes, label %reader
reader:
  %who = and i32 %stamp, 1023
  %warp = call i32 @warp_of(i32 %who)
  %own = call ptr @own_knowledge()
  %at_fence = getelementptr %Knowledge, ptr %own, i64 0, i32 1
  %known = call i32 @entry_of(ptr %at_fence, i32 %warp)
  %by_reader = icmp ult i32 %when, %known
  br i1 %by_reader, label %yes, label %writer
writer:
  %fenced_place = getelementptr %Ordering, ptr @orderings, i32 %who, i32 1
  %unfenced_place = getelementptr %Ordering, ptr @orderings, i32 %who, i32 2
  %before_place = getelementptr %Knowledge, ptr @knowledge, i32 %who, i32 2
  %fenced = load i32, ptr %fenced_place
  %its_known = call i32 @known(i32 %warp)
  %earlier = icmp ult i32 %fenced, %its_known
  %thread = call i32 @thread_id()
  %mine = icmp eq i32 %who, %thread
  %counts = or i1 %earlier, %mine
  %since_place = select i1 %counts, ptr %unfenced_place, ptr %before_place
  %since = load i32, ptr %since_place
  ; With no unfenced write this wraps to the largest epoch.
  %last_fenced = sub i32 %since, 1
  %by_writer = icmp ule i32 %when, %last_fenced
  ret i1 %by_writer
yes:
  ret i1 true
}
