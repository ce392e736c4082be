; The thread pool and launch runner, which is linked into every CPU program.
;
;   pool *dawn_open(i64 threads)     starts threads - 1 workers; null if the system refuses
;   i64   dawn_run(pool, launches, i64 count, kernels, bases, scratch, i64 scratch_stride)
;   void  dawn_close(pool)           joins the workers; no call may be in progress
;
; A launch's tiles are dealt out as one contiguous range for each thread, the caller being thread 0. A thread
; takes from the front of its own range, so it walks adjacent weights and keeps to the same rows from launch to
; launch. Then it takes from the back of the others'. The launch is over when its tiles are, so a worker that is
; asleep or descheduled delays nothing unless it holds a tile.
;
; What keeps a late worker out of a finished call's memory: a thread reads which launch is open only after it has
; claimed a tile, and that launch cannot end before the thread reports the tile. A claim that was meant for an
; earlier launch and succeeds is simply a claim on the open one. Until then a thread touches only the pool.
;
; pool.py appends what differs between architectures: @futex_syscall and @relax.

; The table that runtime/cpu/tables.py writes is a run of these, each followed by its arguments and then its dims.
%Launch = type {
  i64,                    ; 0 index into the kernels
  i64,                    ; 1 tiles, below 2^31
  i64,                    ; 2 number of arguments
  i64,                    ; 3 number of dims
  [0 x %Argument]         ; 4
}
%Argument = type { i64, i64 }  ; index into the bases, offset in bytes

%Call = type {
  ptr,                    ; 0 kernels: their entry points
  ptr,                    ; 1 bases: the address of each buffer
  ptr,                    ; 2 scratch memory of thread 0
  i64                     ; 3 bytes from one thread's scratch memory to the next
}

; Words that different threads write are 128 bytes apart, since cache lines are fetched in pairs.
; Both futex words count in twos. Their lowest bit says that a thread sleeps on them and must be woken.
%Pool = type {
  i32,                    ; 0 epoch: a futex word that changes with each shared launch
  i32,                    ; 1 status: the first that was not zero in the open launch
  ptr,                    ; 2 the open launch
  %Call,                  ; 3 its call
  [80 x i8],
  i32,                    ; 5 unreported tiles: a futex word
  [124 x i8],
  i32,                    ; 7 taken: a caller is using the workers
  [124 x i8],
  i64,                    ; 9 threads
  i32,                    ; 10 closing
  [116 x i8],
  [0 x %Seat]             ; 12 one for each thread
}
%Seat = type {
  i64,                    ; 0 unclaimed tiles: the first in the low half, the one after the last in the high half
  ptr,                    ; 1 the pool
  i64,                    ; 2 the thread's number
  i64,                    ; 3 its pthread_t
  [96 x i8]
}

; Waking a sleeper takes tens of microseconds. A worker stays up across one-tile launches and the Python between
; two calls. The caller stays up for about as long as a large tile takes; a longer wait means that the worker was
; descheduled, perhaps for want of this very core.
@worker_spin_ns = private constant i64 1000000
@caller_spin_ns = private constant i64 300000

declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i64 @syscall(i64, ...)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

; ---- Running a call ----

; Returns 0, or the index of the launch that failed in the high half and its status in the low half.
define i64 @dawn_run(ptr %pool, ptr %launches, i64 %count, ptr %kernels, ptr %bases, ptr %scratch, i64 %stride) nounwind {
entry:
  %call.0 = insertvalue %Call poison, ptr %kernels, 0
  %call.1 = insertvalue %Call %call.0, ptr %bases, 1
  %call.2 = insertvalue %Call %call.1, ptr %scratch, 2
  %call = insertvalue %Call %call.2, i64 %stride, 3
  br label %loop
loop:
  %index = phi i64 [ 0, %entry ], [ %index.next, %advance ]
  %launch = phi ptr [ %launches, %entry ], [ %launch.next, %advance ]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %run, label %done
run:
  %status = call i32 @run_launch(ptr %pool, ptr %launch, %Call %call)
  %ok = icmp eq i32 %status, 0
  br i1 %ok, label %advance, label %failed
advance:
  %dims = call ptr @dims_of(ptr %launch)
  %dims.count.at = getelementptr %Launch, ptr %launch, i64 0, i32 3
  %dims.count = load i64, ptr %dims.count.at
  %launch.next = getelementptr i64, ptr %dims, i64 %dims.count
  %index.next = add i64 %index, 1
  br label %loop
failed:
  %high = shl i64 %index, 32
  %low = zext i32 %status to i64
  %result = or i64 %high, %low
  ret i64 %result
done:
  ret i64 0
}

; The workers serve one launch at a time. A caller that finds them taken does its launch alone and never waits.
define internal i32 @run_launch(ptr %pool, ptr %launch, %Call %call) nounwind {
entry:
  %tiles.at = getelementptr %Launch, ptr %launch, i64 0, i32 1
  %tiles = load i64, ptr %tiles.at
  %threads = call i64 @threads_of(ptr %pool)
  %several.tiles = icmp sgt i64 %tiles, 1
  %several.threads = icmp sgt i64 %threads, 1
  %worth.sharing = and i1 %several.tiles, %several.threads
  br i1 %worth.sharing, label %take, label %alone
take:
  %taken.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %taken = atomicrmw xchg ptr %taken.at, i32 1 acquire
  %ours = icmp eq i32 %taken, 0
  br i1 %ours, label %shared, label %alone
shared:
  call void @open_launch(ptr %pool, ptr %launch, %Call %call, i64 %tiles)
  call void @take_part(ptr %pool, i64 0)
  call void @await_tiles(ptr %pool)
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %status = load atomic i32, ptr %status.at monotonic, align 4
  store atomic i32 0, ptr %taken.at release, align 4
  ret i32 %status
alone:
  %own.status = call i32 @run_alone(ptr %launch, %Call %call, i64 %tiles)
  ret i32 %own.status
}

define internal i32 @run_alone(ptr %launch, %Call %call, i64 %tiles) nounwind {
entry:
  %count = call i64 @pointer_count(ptr %launch)
  %buffers = alloca ptr, i64 %count
  %kernel = call ptr @resolve(ptr %launch, %Call %call, i64 0, ptr %buffers)
  %dims = call ptr @dims_of(ptr %launch)
  br label %loop
loop:
  %tile = phi i64 [ 0, %entry ], [ %tile.next, %run ]
  %more = icmp slt i64 %tile, %tiles
  br i1 %more, label %run, label %done
run:
  %status = call i32 %kernel(ptr %buffers, ptr %dims, i64 %tile)
  %tile.next = add i64 %tile, 1
  %ok = icmp eq i32 %status, 0
  br i1 %ok, label %loop, label %done
done:
  %result = phi i32 [ 0, %loop ], [ %status, %run ]
  ret i32 %result
}

; Describes the launch, then deals its tiles, then tells the workers. Any range may be claimed once it is stored.
define internal void @open_launch(ptr %pool, ptr %launch, %Call %call, i64 %tiles) nounwind {
entry:
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  store atomic i32 0, ptr %status.at monotonic, align 4
  %launch.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  store ptr %launch, ptr %launch.at
  %call.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  store %Call %call, ptr %call.at
  %tiles.32 = trunc i64 %tiles to i32
  %unreported = shl i32 %tiles.32, 1
  %unreported.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  store atomic i32 %unreported, ptr %unreported.at monotonic, align 4
  %threads = call i64 @threads_of(ptr %pool)
  br label %deal
deal:
  ; Thread t's range ends at ceil((t + 1) * tiles / threads). Rounding up favours the caller, which is surely awake.
  %thread = phi i64 [ 0, %entry ], [ %thread.next, %deal ]
  %front = phi i64 [ 0, %entry ], [ %back, %deal ]
  %thread.next = add i64 %thread, 1
  %scaled = mul i64 %thread.next, %tiles
  %scaled.less = sub i64 %scaled, 1
  %last = udiv i64 %scaled.less, %threads
  %back = add i64 %last, 1
  %back.high = shl i64 %back, 32
  %range = or i64 %back.high, %front
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %thread
  store atomic i64 %range, ptr %seat release, align 8
  %more = icmp ult i64 %thread.next, %threads
  br i1 %more, label %deal, label %announce
announce:
  call void @advance_epoch(ptr %pool)
  ret void
}

define internal void @await_tiles(ptr %pool) nounwind {
entry:
  %unreported.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %spin_ns = load i64, ptr @caller_spin_ns
  br label %check
check:
  %word = load atomic i32, ptr %unreported.at acquire, align 4
  %over = icmp ult i32 %word, 2
  br i1 %over, label %done, label %wait
wait:
  call void @await_change(ptr %unreported.at, i32 %word, i64 %spin_ns, i1 false)
  br label %check
done:
  ret void
}

; ---- Tiles ----

; Runs tiles until none is left to claim, and reports them all at once. After a failure they are only counted.
define internal void @take_part(ptr %pool, i64 %thread) nounwind {
entry:
  %victim.at = alloca i64
  store i64 %thread, ptr %victim.at
  %first = call i64 @next_tile(ptr %pool, i64 %thread, ptr %victim.at)
  %none = icmp slt i64 %first, 0
  br i1 %none, label %done, label %joined
joined:
  %launch.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %launch = load ptr, ptr %launch.at
  %call.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %call = load %Call, ptr %call.at
  %count = call i64 @pointer_count(ptr %launch)
  %buffers = alloca ptr, i64 %count
  %kernel = call ptr @resolve(ptr %launch, %Call %call, i64 %thread, ptr %buffers)
  %dims = call ptr @dims_of(ptr %launch)
  %status.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  br label %loop
loop:
  %tile = phi i64 [ %first, %joined ], [ %tile.next, %claim ]
  %held = phi i32 [ 2, %joined ], [ %held.next, %claim ]
  %earlier = load atomic i32, ptr %status.at monotonic, align 4
  %healthy = icmp eq i32 %earlier, 0
  br i1 %healthy, label %run, label %claim
run:
  %status = call i32 %kernel(ptr %buffers, ptr %dims, i64 %tile)
  %ok = icmp eq i32 %status, 0
  br i1 %ok, label %claim, label %failed
failed:
  cmpxchg ptr %status.at, i32 0, i32 %status monotonic monotonic
  br label %claim
claim:
  %tile.next = call i64 @next_tile(ptr %pool, i64 %thread, ptr %victim.at)
  %held.next = add i32 %held, 2
  %more = icmp sge i64 %tile.next, 0
  br i1 %more, label %loop, label %report
report:
  ; From here on the call's memory may be gone.
  %unreported.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %before = atomicrmw sub ptr %unreported.at, i32 %held release
  %after = sub i32 %before, %held
  %caller.sleeps = icmp eq i32 %after, 1
  br i1 %caller.sleeps, label %wake, label %done
wake:
  call void @futex_wake(ptr %unreported.at)
  br label %done
done:
  ret void
}

; A tile from the range of thread *victim, or of those after it; -1 once the search is back at %thread's own.
; Ranges only shrink during a launch, so one round by the caller, who dealt them, leaves none unclaimed.
define internal i64 @next_tile(ptr %pool, i64 %thread, ptr %victim.at) nounwind {
entry:
  br label %try
try:
  %victim = load i64, ptr %victim.at
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %victim
  %own = icmp eq i64 %victim, %thread
  %tile = call i64 @claim(ptr %seat, i1 %own)
  %found = icmp sge i64 %tile, 0
  br i1 %found, label %done, label %move
move:
  %threads = call i64 @threads_of(ptr %pool)
  %after = add i64 %victim, 1
  %wraps = icmp eq i64 %after, %threads
  %victim.next = select i1 %wraps, i64 0, i64 %after
  store i64 %victim.next, ptr %victim.at
  %round = icmp eq i64 %victim.next, %thread
  br i1 %round, label %done, label %try
done:
  ret i64 %tile
}

; Takes the first tile of a thread's own range or the last of another's; -1 if the range is empty.
define internal i64 @claim(ptr %range.at, i1 %own) nounwind {
entry:
  br label %look
look:
  %range = load atomic i64, ptr %range.at monotonic, align 8
  %front = and i64 %range, u0xFFFFFFFF
  %back = lshr i64 %range, 32
  %any = icmp ult i64 %front, %back
  br i1 %any, label %take, label %empty
take:
  %step = select i1 %own, i64 1, i64 -4294967296
  %rest = add i64 %range, %step
  %exchange = cmpxchg weak ptr %range.at, i64 %range, i64 %rest acquire monotonic
  %won = extractvalue { i64, i1 } %exchange, 1
  br i1 %won, label %claimed, label %look
claimed:
  %last = sub i64 %back, 1
  %tile = select i1 %own, i64 %front, i64 %last
  ret i64 %tile
empty:
  ret i64 -1
}

; Fills %buffers with a pointer for each argument and one to the thread's scratch memory. Returns the kernel.
define internal ptr @resolve(ptr %launch, %Call %call, i64 %thread, ptr %buffers) nounwind {
entry:
  %bases = extractvalue %Call %call, 1
  %count.at = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %count = load i64, ptr %count.at
  br label %loop
loop:
  %index = phi i64 [ 0, %entry ], [ %index.next, %argument ]
  %slot = getelementptr ptr, ptr %buffers, i64 %index
  %more = icmp ult i64 %index, %count
  br i1 %more, label %argument, label %done
argument:
  %view.at = getelementptr %Launch, ptr %launch, i64 0, i32 4, i64 %index
  %view = load %Argument, ptr %view.at
  %buffer = extractvalue %Argument %view, 0
  %offset = extractvalue %Argument %view, 1
  %base.at = getelementptr ptr, ptr %bases, i64 %buffer
  %base = load ptr, ptr %base.at
  %pointer = getelementptr i8, ptr %base, i64 %offset
  store ptr %pointer, ptr %slot
  %index.next = add i64 %index, 1
  br label %loop
done:
  %scratch = extractvalue %Call %call, 2
  %stride = extractvalue %Call %call, 3
  %scratch.offset = mul i64 %thread, %stride
  %scratch.own = getelementptr i8, ptr %scratch, i64 %scratch.offset
  store ptr %scratch.own, ptr %slot
  %kernels = extractvalue %Call %call, 0
  %number = load i64, ptr %launch
  %kernel.at = getelementptr ptr, ptr %kernels, i64 %number
  %kernel = load ptr, ptr %kernel.at
  ret ptr %kernel
}

define internal i64 @pointer_count(ptr %launch) nounwind {
  %arguments.at = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %arguments = load i64, ptr %arguments.at
  %count = add i64 %arguments, 1
  ret i64 %count
}

define internal ptr @dims_of(ptr %launch) nounwind {
  %arguments.at = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %arguments = load i64, ptr %arguments.at
  %dims = getelementptr %Launch, ptr %launch, i64 0, i32 4, i64 %arguments
  ret ptr %dims
}

define internal i64 @threads_of(ptr %pool) nounwind {
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %threads = load i64, ptr %threads.at
  ret i64 %threads
}

; ---- Workers ----

define ptr @dawn_open(i64 %threads) nounwind {
entry:
  %end = getelementptr %Pool, ptr null, i64 0, i32 12, i64 %threads
  %size = ptrtoint ptr %end to i64
  %pool = call ptr @aligned_alloc(i64 128, i64 %size)
  %no.memory = icmp eq ptr %pool, null
  br i1 %no.memory, label %refused, label %clear
clear:
  call void @llvm.memset.p0.i64(ptr %pool, i8 0, i64 %size, i1 false)
  %threads.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  store i64 %threads, ptr %threads.at
  br label %loop
loop:
  %thread = phi i64 [ 1, %clear ], [ %thread.next, %start ]
  %more = icmp ult i64 %thread, %threads
  br i1 %more, label %start, label %done
start:
  %seat = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %thread
  %pool.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  store ptr %pool, ptr %pool.at
  %thread.at = getelementptr %Seat, ptr %seat, i64 0, i32 2
  store i64 %thread, ptr %thread.at
  %handle.at = getelementptr %Seat, ptr %seat, i64 0, i32 3
  %error = call i32 @pthread_create(ptr %handle.at, ptr null, ptr @work, ptr %seat)
  %thread.next = add i64 %thread, 1
  %started = icmp eq i32 %error, 0
  br i1 %started, label %loop, label %undo
undo:
  call void @dismiss(ptr %pool, i64 %thread)
  br label %refused
refused:
  ret ptr null
done:
  ret ptr %pool
}

define void @dawn_close(ptr %pool) nounwind {
  %threads = call i64 @threads_of(ptr %pool)
  call void @dismiss(ptr %pool, i64 %threads)
  ret void
}

; Joins the workers with numbers below %started, and frees the pool.
define internal void @dismiss(ptr %pool, i64 %started) nounwind {
entry:
  %closing.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  store atomic i32 1, ptr %closing.at monotonic, align 4
  call void @advance_epoch(ptr %pool)
  br label %loop
loop:
  %thread = phi i64 [ 1, %entry ], [ %thread.next, %join ]
  %more = icmp ult i64 %thread, %started
  br i1 %more, label %join, label %done
join:
  %handle.at = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %thread, i32 3
  %handle = load i64, ptr %handle.at
  call i32 @pthread_join(i64 %handle, ptr null)
  %thread.next = add i64 %thread, 1
  br label %loop
done:
  call void @free(ptr %pool)
  ret void
}

; The epoch is read before looking for tiles, so a launch that opens meanwhile ends the wait at once.
define internal ptr @work(ptr %seat) nounwind {
entry:
  %pool.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %pool = load ptr, ptr %pool.at
  %thread.at = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %thread = load i64, ptr %thread.at
  %closing.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %spin_ns = load i64, ptr @worker_spin_ns
  br label %loop
loop:
  %epoch = load atomic i32, ptr %pool acquire, align 4
  %closing = load atomic i32, ptr %closing.at monotonic, align 4
  %open = icmp eq i32 %closing, 0
  br i1 %open, label %serve, label %done
serve:
  call void @take_part(ptr %pool, i64 %thread)
  call void @await_change(ptr %pool, i32 %epoch, i64 %spin_ns, i1 true)
  br label %loop
done:
  ret ptr null
}

; ---- Waiting ----

; Only the thread that has taken the pool calls this. Workers change nothing but the lowest bit, which it clears.
define internal void @advance_epoch(ptr %epoch.at) nounwind {
entry:
  %epoch = load atomic i32, ptr %epoch.at monotonic, align 4
  %odd = or i32 %epoch, 1
  %next = add i32 %odd, 1
  %replaced = atomicrmw xchg ptr %epoch.at, i32 %next release
  %sleepers = trunc i32 %replaced to i1
  br i1 %sleepers, label %wake, label %done
wake:
  call void @futex_wake(ptr %epoch.at)
  br label %done
done:
  ret void
}

; Waits for a futex word to differ from %seen in more than its lowest bit, and may return early. Spins for
; %spin_ns nanoseconds, then sets that bit and sleeps. A %polite thread offers its core to others while it spins:
; that suits a worker, which holds no tile here, but would cost the caller a whole time slice.
define internal void @await_change(ptr %word.at, i32 %seen, i64 %spin_ns, i1 %polite) nounwind {
entry:
  %soon = call i1 @changes_soon(ptr %word.at, i32 %seen)
  br i1 %soon, label %done, label %time
time:
  %start = call i64 @now()
  br label %spin
spin:
  br i1 %polite, label %yield, label %look
yield:
  call i32 @sched_yield()
  br label %look
look:
  %changed = call i1 @changes_soon(ptr %word.at, i32 %seen)
  br i1 %changed, label %done, label %check
check:
  %now = call i64 @now()
  %waited = sub i64 %now, %start
  %spins = icmp slt i64 %waited, %spin_ns
  br i1 %spins, label %spin, label %sleep
sleep:
  ; If the word has moved on, the exchange fails and the system sees that there is nothing to wait for.
  %marked = or i32 %seen, 1
  cmpxchg ptr %word.at, i32 %seen, i32 %marked monotonic monotonic
  call void @futex_wait(ptr %word.at, i32 %marked)
  br label %done
done:
  ret void
}

; Watches the word for a few microseconds.
define internal i1 @changes_soon(ptr %word.at, i32 %seen) nounwind {
entry:
  br label %look
look:
  %looks = phi i32 [ 0, %entry ], [ %looks.next, %pause ]
  %word = load atomic i32, ptr %word.at monotonic, align 4
  %difference = xor i32 %word, %seen
  %changed = icmp ugt i32 %difference, 1
  br i1 %changed, label %done, label %pause
pause:
  call void @relax()
  %looks.next = add i32 %looks, 1
  %more = icmp ult i32 %looks.next, 256
  br i1 %more, label %look, label %done
done:
  ret i1 %changed
}

define internal i64 @now() nounwind {
  %time.at = alloca { i64, i64 }
  call i32 @clock_gettime(i32 1, ptr %time.at)  ; CLOCK_MONOTONIC
  %time = load { i64, i64 }, ptr %time.at
  %seconds = extractvalue { i64, i64 } %time, 0
  %fraction = extractvalue { i64, i64 } %time, 1
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}

define internal void @futex_wait(ptr %word.at, i32 %expected) nounwind {
  %number = load i64, ptr @futex_syscall
  %value = zext i32 %expected to i64
  call i64 (i64, ...) @syscall(i64 %number, ptr %word.at, i64 128, i64 %value, ptr null)  ; FUTEX_WAIT_PRIVATE
  ret void
}

define internal void @futex_wake(ptr %word.at) nounwind {
  %number = load i64, ptr @futex_syscall
  call i64 (i64, ...) @syscall(i64 %number, ptr %word.at, i64 129, i64 u0x7FFFFFFF)  ; FUTEX_WAKE_PRIVATE, everyone
  ret void
}
