; Checks and performs every access of a kernel. A kernel's pointers are the device's, never the host's: the upper
; bits name a region (see regions.py), so an access that strays cannot land in a neighbour.
;
; Each byte of shared memory has a stamp for its last write and one for its last reads:
;
;   bit 31        an asynchronous copy to it has not been waited for
;   bits 11-30    the epoch; 0 if there has been no such access
;   bit 10        several threads did this in that epoch
;   bits 0-9      the thread, or one of them
;
; Two threads race if they touch a byte in one epoch and one of them writes. Whichever comes second finds the
; other's stamp, so the order in which threads run does not matter. Writes of the same value do not race.

%Region = type {
  i64,                    ; 0 its address on the device
  i64,                    ; 1 bytes; 0 if there is no such region
  i64,                    ; 2 address space
  ptr,                    ; 3 contents
  i64,                    ; 4 bytes from one thread's contents to the next's, for private memory
  ptr,                    ; 5 shared memory: write stamps. Otherwise a flag for each byte that has been written
  ptr                     ; 6 shared memory: read stamps
}

%Copy = type { ptr, i64, i64 }  ; its write stamps, their number, its group

%Ordering = type {
  i64,                    ; 0 groups committed
  i64,                    ; 1 copies started
  i64,                    ; 2 copies waited for
  i8,                     ; 3 it has touched shared memory since its last release fence
  i8,                     ; 4 it has passed a barrier that needs an acquire fence, and none since
  [${MAX_COPIES} x %Copy] ; 5 a ring
}

@sim.regions = global ptr null
@sim.region_count = global i64 0
; The operands of a store, or of a masked access. No thread stops while it uses them.
@sim.value = global [${MAX_VALUE_BYTES} x i8] zeroinitializer, align 64
@sim.mask = global [${MAX_VALUE_BYTES} x i8] zeroinitializer, align 64
@sim.addresses = global [${MAX_VALUE_BYTES} x i64] zeroinitializer, align 64

@orderings = internal global [${MAX_THREADS} x %Ordering] zeroinitializer

define internal ptr @ordering() {
  %thread = load i64, ptr @thread
  %ordering = getelementptr %Ordering, ptr @orderings, i64 %thread
  ret ptr %ordering
}

define internal void @reset_ordering() {
  %ordering = call ptr @ordering()
  call void @llvm.memset(ptr %ordering, i8 0, i64 26, i1 false)
  ret void
}

define internal i32 @first_stamp_of_epoch() {
  %epoch = load i32, ptr @epoch
  %stamp = shl i32 %epoch, 11
  ret i32 %stamp
}

define internal i32 @own_stamp() {
  %now = call i32 @first_stamp_of_epoch()
  %thread = call i32 @thread_id()
  %stamp = or i32 %now, %thread
  ret i32 %stamp
}

; Shared and private addresses are 32 bits wide, and wrap.
define internal i64 @address(ptr %pointer, i64 %space) {
  %wide = ptrtoint ptr %pointer to i64
  %narrow = and i64 %wide, 4294967295
  %shared = icmp eq i64 %space, 3
  %private = icmp eq i64 %space, 5
  %wraps = or i1 %shared, %private
  %address = select i1 %wraps, i64 %narrow, i64 %wide
  ret i64 %address
}

define internal void @require_aligned(i64 %address, i64 %size, i64 %align) {
  %low_bits = sub i64 %align, 1
  %rest = and i64 %address, %low_bits
  %aligned = icmp eq i64 %rest, 0
  call void @sim.require(i1 %aligned, i64 ${MISALIGNED}, i64 %address, i64 %size, i64 %align)
  ret void
}

; The region that holds all of an access, and the access's offset in it.
define internal { %Region, i64 } @locate(i64 %address, i64 %size, i64 %align, i64 %space) alwaysinline {
  %is_static = icmp ult i64 %address, 4294967296
  %static = lshr i64 %address, ${STATIC_SHIFT}
  %allocation = lshr i64 %address, ${ALLOCATION_SHIFT}
  %named = select i1 %is_static, i64 %static, i64 %allocation
  %count = load i64, ptr @sim.region_count
  %known = icmp ult i64 %named, %count
  %index = select i1 %known, i64 %named, i64 0
  %regions = load ptr, ptr @sim.regions
  %place = getelementptr %Region, ptr %regions, i64 %index
  %region = load %Region, ptr %place
  %start = extractvalue %Region %region, 0
  %bytes = extractvalue %Region %region, 1
  %offset = sub i64 %address, %start
  %room = call i64 @llvm.usub.sat(i64 %bytes, i64 %offset)
  %inside = icmp ule i64 %size, %room
  call void @sim.require(i1 %inside, i64 ${OUT_OF_BOUNDS}, i64 %address, i64 %size, i64 0)
  %its_space = extractvalue %Region %region, 2
  %same = icmp eq i64 %space, %its_space
  %generic = icmp eq i64 %space, 0
  %reachable = or i1 %same, %generic
  call void @sim.require(i1 %reachable, i64 ${WRONG_SPACE}, i64 %address, i64 %size, i64 %space)
  call void @require_aligned(i64 %address, i64 %size, i64 %align)
  %1 = insertvalue { %Region, i64 } poison, %Region %region, 0
  %2 = insertvalue { %Region, i64 } %1, i64 %offset, 1
  ret { %Region, i64 } %2
}

define internal ptr @contents({ %Region, i64 } %found) alwaysinline {
  %base = extractvalue { %Region, i64 } %found, 0, 3
  %stride = extractvalue { %Region, i64 } %found, 0, 4
  %offset = extractvalue { %Region, i64 } %found, 1
  %thread = load i64, ptr @thread
  %skip = mul i64 %thread, %stride
  %own = getelementptr i8, ptr %base, i64 %skip
  %contents = getelementptr i8, ptr %own, i64 %offset
  ret ptr %contents
}

define internal i1 @is_shared({ %Region, i64 } %found) alwaysinline {
  %space = extractvalue { %Region, i64 } %found, 0, 2
  %shared = icmp eq i64 %space, 3
  ret i1 %shared
}

define internal ptr @write_stamps({ %Region, i64 } %found) alwaysinline {
  %base = extractvalue { %Region, i64 } %found, 0, 5
  %offset = extractvalue { %Region, i64 } %found, 1
  %stamps = getelementptr i32, ptr %base, i64 %offset
  ret ptr %stamps
}

define internal ptr @read_stamps({ %Region, i64 } %found) alwaysinline {
  %base = extractvalue { %Region, i64 } %found, 0, 6
  %offset = extractvalue { %Region, i64 } %found, 1
  %stamps = getelementptr i32, ptr %base, i64 %offset
  ret ptr %stamps
}

; Where the host keeps these bytes.
define ptr @sim.read(ptr %pointer, i64 %size, i64 %align, i64 %space) {
begin:
  %empty = icmp eq i64 %size, 0
  br i1 %empty, label %nothing, label %check
nothing:
  ret ptr @sim.value
check:
  %address = call i64 @address(ptr %pointer, i64 %space)
  %found = call { %Region, i64 } @locate(i64 %address, i64 %size, i64 %align, i64 %space)
  %shared = call i1 @is_shared({ %Region, i64 } %found)
  br i1 %shared, label %stamp, label %done
stamp:
  %writes = call ptr @write_stamps({ %Region, i64 } %found)
  %reads = call ptr @read_stamps({ %Region, i64 } %found)
  call void @stamp_read(ptr %writes, ptr %reads, i64 %address, i64 %size)
  br label %done
done:
  %contents = call ptr @contents({ %Region, i64 } %found)
  ret ptr %contents
}

define void @sim.write(ptr %pointer, ptr %source, i64 %size, i64 %align, i64 %space) {
begin:
  %empty = icmp eq i64 %size, 0
  br i1 %empty, label %done, label %check
check:
  %address = call i64 @address(ptr %pointer, i64 %space)
  %found = call { %Region, i64 } @locate(i64 %address, i64 %size, i64 %align, i64 %space)
  %contents = call ptr @contents({ %Region, i64 } %found)
  %shared = call i1 @is_shared({ %Region, i64 } %found)
  br i1 %shared, label %stamp, label %flag
stamp:
  %writes = call ptr @write_stamps({ %Region, i64 } %found)
  %reads = call ptr @read_stamps({ %Region, i64 } %found)
  call void @stamp_write(ptr %writes, ptr %reads, i64 %address, i64 %size, ptr %contents, ptr %source, i1 false)
  br label %copy
flag:
  %flags = extractvalue { %Region, i64 } %found, 0, 5
  %writable = icmp ne ptr %flags, null
  call void @sim.require(i1 %writable, i64 ${READ_ONLY}, i64 %address, i64 %size, i64 0)
  %offset = extractvalue { %Region, i64 } %found, 1
  %its_flags = getelementptr i8, ptr %flags, i64 %offset
  call void @llvm.memset(ptr %its_flags, i8 1, i64 %size, i1 false)
  br label %copy
copy:
  call void @llvm.memmove(ptr %contents, ptr %source, i64 %size, i1 false)
  br label %done
done:
  ret void
}

define void @sim.fill(ptr %pointer, i8 %byte, i64 %size, i64 %align, i64 %space) {
begin:
  call void @llvm.memset(ptr @sim.value, i8 %byte, i64 ${MAX_VALUE_BYTES}, i1 false)
  br label %piece
piece:
  %done = phi i64 [ 0, %begin ], [ %next, %piece ]
  %claim = phi i64 [ %align, %begin ], [ 1, %piece ]
  %left = sub i64 %size, %done
  %length = call i64 @llvm.umin(i64 %left, i64 ${MAX_VALUE_BYTES})
  %place = getelementptr i8, ptr %pointer, i64 %done
  call void @sim.write(ptr %place, ptr @sim.value, i64 %length, i64 %claim, i64 %space)
  %next = add i64 %done, %length
  %more = icmp ult i64 %next, %size
  br i1 %more, label %piece, label %end
end:
  ret void
}

; Moves the elements that @sim.mask picks between @sim.value and @sim.addresses. If they are %adjacent, %align is a
; claim about the first address, picked or not. Otherwise it is one about each.
define void @sim.masked(i1 %store, i1 %adjacent, i64 %count, i64 %size, i64 %align, i64 %space) {
begin:
  br label %element
element:
  %i = phi i64 [ 0, %begin ], [ %next, %skip ]
  %flag_place = getelementptr i8, ptr @sim.mask, i64 %i
  %flag = load i8, ptr %flag_place
  %picked = icmp ne i8 %flag, 0
  br i1 %picked, label %access, label %skip
access:
  %pointer_place = getelementptr ptr, ptr @sim.addresses, i64 %i
  %pointer = load ptr, ptr %pointer_place
  %claimed_place = select i1 %adjacent, ptr @sim.addresses, ptr %pointer_place
  %claimed = load ptr, ptr %claimed_place
  %claimed_address = call i64 @address(ptr %claimed, i64 %space)
  call void @require_aligned(i64 %claimed_address, i64 %size, i64 %align)
  %offset = mul i64 %i, %size
  %value = getelementptr i8, ptr @sim.value, i64 %offset
  br i1 %store, label %write, label %read
write:
  call void @sim.write(ptr %pointer, ptr %value, i64 %size, i64 1, i64 %space)
  br label %skip
read:
  %contents = call ptr @sim.read(ptr %pointer, i64 %size, i64 1, i64 %space)
  call void @llvm.memcpy(ptr %value, ptr %contents, i64 %size, i1 false)
  br label %skip
skip:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %element, label %done
done:
  ret void
}

; Sixteen bytes at a time, since a matmul does little else. The stamps are padded for that.
define internal void @stamp_read(ptr %writes, ptr %reads, i64 %address, i64 %size) {
begin:
  call void @note_shared_access(i64 %address, i64 %size)
  %now_scalar = call i32 @first_stamp_of_epoch()
  %now = call <16 x i32> @spread(i32 %now_scalar)
  %own_scalar = call i32 @own_stamp()
  %own = call <16 x i32> @spread(i32 %own_scalar)
  %steps = call <16 x i32> @llvm.stepvector.v16i32()
  br label %piece
piece:
  %done = phi i64 [ 0, %begin ], [ %next, %mark ]
  %left_wide = sub i64 %size, %done
  %left_scalar = trunc i64 %left_wide to i32
  %left = call <16 x i32> @spread(i32 %left_scalar)
  %live = icmp ult <16 x i32> %steps, %left
  %write_place = getelementptr i32, ptr %writes, i64 %done
  %write = load <16 x i32>, ptr %write_place, align 4
  %never = icmp eq <16 x i32> %write, zeroinitializer
  %recent = icmp uge <16 x i32> %write, %now
  %foreign = icmp ne <16 x i32> %write, %own
  %unordered = and <16 x i1> %recent, %foreign
  %unsafe = or <16 x i1> %never, %unordered
  %wrong = and <16 x i1> %unsafe, %live
  %wrong_bits = bitcast <16 x i1> %wrong to i16
  %fine = icmp eq i16 %wrong_bits, 0
  br i1 %fine, label %mark, label %blame
mark:
  %read_place = getelementptr i32, ptr %reads, i64 %done
  %read = load <16 x i32>, ptr %read_place, align 4
  %stale = icmp ult <16 x i32> %read, %now
  %mine = icmp eq <16 x i32> %read, %own
  %alone = or <16 x i1> %stale, %mine
  %several = or <16 x i32> %read, splat (i32 1024)
  %stamp = select <16 x i1> %alone, <16 x i32> %own, <16 x i32> %several
  %kept = select <16 x i1> %live, <16 x i32> %stamp, <16 x i32> %read
  store <16 x i32> %kept, ptr %read_place, align 4
  %next = add i64 %done, 16
  %more = icmp ult i64 %next, %size
  br i1 %more, label %piece, label %end
blame:
  %first = call i16 @llvm.cttz(i16 %wrong_bits, i1 true)
  %culprit = extractelement <16 x i32> %write, i16 %first
  %written = icmp ne i32 %culprit, 0
  call void @sim.require(i1 %written, i64 ${NEVER_WRITTEN}, i64 %address, i64 %size, i64 0)
  %landed = icmp sgt i32 %culprit, 0
  call void @require_of(i1 %landed, i64 ${READ_IN_FLIGHT}, i64 %address, i64 %size, i32 %culprit)
  call void @require_of(i1 false, i64 ${READ_AFTER_WRITE}, i64 %address, i64 %size, i32 %culprit)
  unreachable
end:
  ret void
}

define internal void @stamp_write(ptr %writes, ptr %reads, i64 %address, i64 %size, ptr %old, ptr %new, i1 %async) {
begin:
  call void @note_shared_access(i64 %address, i64 %size)
  br i1 %async, label %stamp, label %unpublished
unpublished:
  call void @note_published(i1 false)
  br label %stamp
stamp:
  %now = call i32 @first_stamp_of_epoch()
  %own = call i32 @own_stamp()
  %in_flight = or i32 %own, 2147483648
  %fresh = select i1 %async, i32 %in_flight, i32 %own
  br label %byte
byte:
  %i = phi i64 [ 0, %stamp ], [ %next, %mark ]
  %read_place = getelementptr i32, ptr %reads, i64 %i
  %read = load i32, ptr %read_place
  %unread = call i1 @ordered(i32 %read, i32 %now, i32 %own)
  call void @require_of(i1 %unread, i64 ${WRITE_AFTER_READ}, i64 %address, i64 %size, i32 %read)
  %write_place = getelementptr i32, ptr %writes, i64 %i
  %write = load i32, ptr %write_place
  %unwritten = call i1 @ordered(i32 %write, i32 %now, i32 %own)
  br i1 %unwritten, label %mark, label %again
again:
  %landed = icmp sgt i32 %write, 0
  call void @require_of(i1 %landed, i64 ${WRITE_IN_FLIGHT}, i64 %address, i64 %size, i32 %write)
  %old_place = getelementptr i8, ptr %old, i64 %i
  %old_byte = load i8, ptr %old_place
  %new_place = getelementptr i8, ptr %new, i64 %i
  %new_byte = load i8, ptr %new_place
  %same = icmp eq i8 %old_byte, %new_byte
  %harmless = select i1 %async, i1 false, i1 %same
  call void @require_of(i1 %harmless, i64 ${WRITE_AFTER_WRITE}, i64 %address, i64 %size, i32 %write)
  %several = or i32 %write, 1024
  br label %mark
mark:
  %written = phi i32 [ %fresh, %byte ], [ %several, %again ]
  store i32 %written, ptr %write_place
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %size
  br i1 %more, label %byte, label %end
end:
  ret void
}

define internal i1 @ordered(i32 %stamp, i32 %now, i32 %own) {
  %earlier = icmp ult i32 %stamp, %now
  %mine = icmp eq i32 %stamp, %own
  %ordered = or i1 %earlier, %mine
  ret i1 %ordered
}

; The report's last detail is the thread in the stamp.
define internal void @require_of(i1 %holds, i64 %violation, i64 %address, i64 %size, i32 %stamp) alwaysinline {
  %thread = and i32 %stamp, 1023
  %other = zext i32 %thread to i64
  call void @sim.require(i1 %holds, i64 %violation, i64 %address, i64 %size, i64 %other)
  ret void
}

define internal <16 x i32> @spread(i32 %word) {
  %first = insertelement <16 x i32> poison, i32 %word, i32 0
  %all = shufflevector <16 x i32> %first, <16 x i32> poison, <16 x i32> zeroinitializer
  ret <16 x i32> %all
}

define internal void @note_shared_access(i64 %address, i64 %size) {
  %ordering = call ptr @ordering()
  %unreleased = getelementptr %Ordering, ptr %ordering, i64 0, i32 3
  store i8 1, ptr %unreleased
  %unacquired_place = getelementptr %Ordering, ptr %ordering, i64 0, i32 4
  %unacquired = load i8, ptr %unacquired_place
  %acquired = icmp eq i8 %unacquired, 0
  call void @sim.require(i1 %acquired, i64 ${NO_ACQUIRE}, i64 %address, i64 %size, i64 0)
  ret void
}

define void @sim.release() {
  %ordering = call ptr @ordering()
  %unreleased = getelementptr %Ordering, ptr %ordering, i64 0, i32 3
  store i8 0, ptr %unreleased
  ret void
}

define void @sim.acquire() {
  %ordering = call ptr @ordering()
  %unacquired = getelementptr %Ordering, ptr %ordering, i64 0, i32 4
  store i8 0, ptr %unacquired
  ret void
}
