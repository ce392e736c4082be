; Checks and performs every access of a kernel. A kernel's pointers are the device's, never the host's: the upper
; bits name a region (see regions.py), so an access that strays cannot land in a neighbour.
;
; Each byte of shared memory has a stamp for its last write and one for its last reads:
;
;   bit 31        an asynchronous copy to it, or from it, has not been waited for
;   bits 11-30    the epoch (see clocks.ll); 0 if there has been no such access
;   bit 10        several threads did this with no barrier between
;   bits 0-9      the thread, or one of them
;
; A TMA load's write stamp has bits 31 and 10, its mbarrier in place of the thread, and the phase in place of the epoch.
;
; Two threads race if they touch a byte with no barrier between and one of them writes. Whichever comes second finds the
; other's stamp, so the order in which threads run does not matter. Writes of the same value do not race.

%Region = type {
  i64,                    ; 0 its address on the device
  i64,                    ; 1 bytes; 0 if there is no such region
  i64,                    ; 2 address space
  ptr,                    ; 3 contents
  i64,                    ; 4 bytes from one thread's contents to the next's, for private memory
  ptr,                    ; 5 shared memory: write stamps. Otherwise a flag for each byte that has been written
  ptr                     ; 6 shared memory: read stamps, in @sim.planes planes
}

%Copy = type { ptr, i64, i64 }  ; its stamps, their number, its group

%Queue = type {
  i64,                    ; 0 groups committed
  i64,                    ; 1 copies started
  i64                     ; 2 copies waited for
}

%Ordering = type {
  [2 x %Queue],           ; 0 for cp.async, and for TMA stores; @rings has their copies
  i32,                    ; 1 the epoch of its last proxy fence
  i32,                    ; 2 the epoch of its oldest write to shared memory since its last proxy fence, or 0
  i8,                     ; 3 it has touched shared memory since its last release fence
  i8,                     ; 4 1 if it has passed a barrier that needs an acquire fence; 2 if it must first wait
  i8,                     ; 5 it has passed a wgmma.fence
  i64,                    ; 6 groups of wgmma committed
  i64                     ; 7 groups of wgmma waited for
}

@sim.regions = global ptr null
@sim.region_count = global i64 0
; Where a barrier may order only some warps, each warp has its own read stamps. Only otherwise is there just one plane.
@sim.planes = global i64 1
; The operands of a store, or of a masked access. No thread stops while it uses them.
@sim.value = global [${MAX_VALUE_BYTES} x i8] zeroinitializer, align 64
@sim.mask = global [${MAX_VALUE_BYTES} x i8] zeroinitializer, align 64
@sim.addresses = global [${MAX_VALUE_BYTES} x i64] zeroinitializer, align 64

@orderings = internal global [${MAX_THREADS} x %Ordering] zeroinitializer
@rings = internal global [2 x [${MAX_THREADS} x [${MAX_COPIES} x %Copy]]] zeroinitializer

define internal ptr @ordering() {
  %thread = load i64, ptr @thread
  %ordering = getelementptr %Ordering, ptr @orderings, i64 %thread
  ret ptr %ordering
}

define internal void @reset_ordering() {
  %ordering = call ptr @ordering()
  store %Ordering zeroinitializer, ptr %ordering
  ret void
}

define internal i32 @own_stamp() {
  %epoch = load i32, ptr @epoch
  %now = shl i32 %epoch, 11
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

; From one plane of read stamps to the next.
define internal i64 @pitch({ %Region, i64 } %found) alwaysinline {
  %bytes = extractvalue { %Region, i64 } %found, 0, 1
  %pitch = add i64 %bytes, ${STAMP_PADDING}
  ret i64 %pitch
}

; The thread's plane of read stamps, and the epoch before which all reads in that plane are ordered.
define internal { ptr, i32 } @own_reads({ %Region, i64 } %found) alwaysinline {
begin:
  %first = call ptr @read_stamps({ %Region, i64 } %found)
  %barrier = load i32, ptr @barrier_epoch
  %planes = load i64, ptr @sim.planes
  %one = icmp eq i64 %planes, 1
  br i1 %one, label %done, label %of_warp
of_warp:
  %pitch = call i64 @pitch({ %Region, i64 } %found)
  %warp = call i32 @warp_id()
  %plane = zext i32 %warp to i64
  %skip = mul i64 %plane, %pitch
  %its = getelementptr i32, ptr %first, i64 %skip
  %known = call i32 @known(i32 %warp)
  br label %done
done:
  %stamps = phi ptr [ %first, %begin ], [ %its, %of_warp ]
  %epoch = phi i32 [ %barrier, %begin ], [ %known, %of_warp ]
  %1 = insertvalue { ptr, i32 } poison, ptr %stamps, 0
  %2 = insertvalue { ptr, i32 } %1, i32 %epoch, 1
  ret { ptr, i32 } %2
}

; Where the host keeps these bytes.
define ptr @sim.read(ptr %pointer, i64 %size, i64 %align, i64 %space) noinline {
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
  %reads = call { ptr, i32 } @own_reads({ %Region, i64 } %found)
  call void @stamp_read(ptr %writes, { ptr, i32 } %reads, i64 %address, i64 %size)
  br label %done
done:
  %contents = call ptr @contents({ %Region, i64 } %found)
  ret ptr %contents
}

define void @sim.write(ptr %pointer, ptr %source, i64 %size, i64 %align, i64 %space) noinline {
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
  %pitch = call i64 @pitch({ %Region, i64 } %found)
  %own = call i32 @own_stamp()
  call void @stamp_write(
      ptr %writes, ptr %reads, i64 %pitch, i64 %address, i64 %size, ptr %contents, ptr %source, i32 %own)
  call void @note_unfenced()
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

; Fills @sim.value with %given bytes of global memory, and zeros up to %size.
define void @sim.fetch(ptr %pointer, i64 %given, i64 %size, i64 %align) {
  %contents = call ptr @sim.read(ptr %pointer, i64 %given, i64 %align, i64 1)
  call void @llvm.memset(ptr @sim.value, i8 0, i64 %size, i1 false)
  call void @llvm.memmove(ptr @sim.value, ptr %contents, i64 %given, i1 false)
  ret void
}

; An asynchronous copy's write of %given bytes, and zeros up to %size. The result is where their stamps are.
define internal ptr @write_async(i64 %address, ptr %source, i64 %given, i64 %size, i32 %stamp) noinline {
  %found = call { %Region, i64 } @locate(i64 %address, i64 %size, i64 %size, i64 3)
  %contents = call ptr @contents({ %Region, i64 } %found)
  %writes = call ptr @write_stamps({ %Region, i64 } %found)
  %reads = call ptr @read_stamps({ %Region, i64 } %found)
  %pitch = call i64 @pitch({ %Region, i64 } %found)
  call void @stamp_write(ptr %writes, ptr %reads, i64 %pitch, i64 %address, i64 %size, ptr null, ptr null, i32 %stamp)
  call void @llvm.memset(ptr %contents, i8 0, i64 %size, i1 false)
  call void @llvm.memcpy(ptr %contents, ptr %source, i64 %given, i1 false)
  ret ptr %writes
}

; 16 bytes of shared memory, as wgmma and TMA read them.
define internal ptr @read_async(i64 %address) noinline {
  %found = call { %Region, i64 } @locate(i64 %address, i64 16, i64 16, i64 3)
  %writes = call ptr @write_stamps({ %Region, i64 } %found)
  %reads = call { ptr, i32 } @own_reads({ %Region, i64 } %found)
  call void @stamp_read(ptr %writes, { ptr, i32 } %reads, i64 %address, i64 16)
  call void @require_published(ptr %writes, i64 %address)
  %contents = call ptr @contents({ %Region, i64 } %found)
  ret ptr %contents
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
define internal void @stamp_read(ptr %writes, { ptr, i32 } %reads, i64 %address, i64 %size) {
begin:
  call void @note_shared_access(i64 %address, i64 %size)
  %barrier = load i32, ptr @barrier_epoch
  %plane = extractvalue { ptr, i32 } %reads, 0
  %known = extractvalue { ptr, i32 } %reads, 1
  %own_scalar = call i32 @own_stamp()
  %own = call <16 x i32> @spread(i32 %own_scalar)
  ; Where every barrier is the whole block's, what two threads could read since the last one, all can.
  %planes = load i64, ptr @sim.planes
  %one = icmp eq i64 %planes, 1
  %crowded_scalar = or i32 %own_scalar, 2047
  %or_none = select i1 %one, i32 %crowded_scalar, i32 0
  %crowded = call <16 x i32> @spread(i32 %or_none)
  br label %piece
piece:
  %done = phi i64 [ 0, %begin ], [ %next, %marked ]
  %live = call <16 x i1> @live_bytes(i64 %size, i64 %done)
  %read_place = getelementptr i32, ptr %plane, i64 %done
  %read = load <16 x i32>, ptr %read_place, align 4
  %by_anyone = or <16 x i32> %read, splat (i32 1023)
  %differs = icmp ne <16 x i32> %by_anyone, %crowded
  %new = and <16 x i1> %differs, %live
  %new_bits = bitcast <16 x i1> %new to i16
  %nothing_new = icmp eq i16 %new_bits, 0
  br i1 %nothing_new, label %marked, label %check
check:
  %write_place = getelementptr i32, ptr %writes, i64 %done
  %write = load <16 x i32>, ptr %write_place, align 4
  %never = icmp eq <16 x i32> %write, zeroinitializer
  %foreign = call <16 x i1> @foreign_since(<16 x i32> %write, i32 %barrier)
  %unsafe = or <16 x i1> %never, %foreign
  %suspect = and <16 x i1> %unsafe, %live
  %suspects = bitcast <16 x i1> %suspect to i16
  %fine = icmp eq i16 %suspects, 0
  br i1 %fine, label %mark, label %examine
examine:
  call void @require_readable(ptr %write_place, i16 %suspects, i64 %address, i64 %size)
  br label %mark
mark:
  %shared = call <16 x i1> @foreign_since(<16 x i32> %read, i32 %known)
  %later = call <16 x i32> @llvm.umax(<16 x i32> %read, <16 x i32> %own)
  %several = or <16 x i32> %later, splat (i32 1024)
  %stamp = select <16 x i1> %shared, <16 x i32> %several, <16 x i32> %own
  %kept = select <16 x i1> %live, <16 x i32> %stamp, <16 x i32> %read
  store <16 x i32> %kept, ptr %read_place, align 4
  br label %marked
marked:
  %next = add i64 %done, 16
  %more = icmp ult i64 %next, %size
  br i1 %more, label %piece, label %end
end:
  ret void
}

define internal void @require_readable(ptr %writes, i16 %suspects, i64 %address, i64 %size) cold noinline {
begin:
  %wrong = call i16 @unordered(ptr %writes, i16 %suspects)
  %fine = icmp eq i16 %wrong, 0
  br i1 %fine, label %done, label %blame
blame:
  %culprit = call i32 @first_of(ptr %writes, i16 %wrong)
  %again = load i1, ptr @reading_again
  %first_time = xor i1 %again, true
  call void @sim.require(i1 %first_time, i64 ${OPERAND_IN_FLIGHT}, i64 %address, i64 %size, i64 0)
  %written = icmp ne i32 %culprit, 0
  call void @sim.require(i1 %written, i64 ${NEVER_WRITTEN}, i64 %address, i64 %size, i64 0)
  call void @require_landed(i32 %culprit, i64 ${READ_IN_FLIGHT}, i64 %address, i64 %size)
  call void @require_of(i1 false, i64 ${READ_AFTER_WRITE}, i64 %address, i64 %size, i32 %culprit)
  unreachable
done:
  ret void
}

; If %stamp is that of an asynchronous copy, %old and %new are not read.
define internal void @stamp_write(
    ptr %writes, ptr %reads, i64 %pitch, i64 %address, i64 %size, ptr %old, ptr %new, i32 %stamp) noinline {
begin:
  call void @note_shared_access(i64 %address, i64 %size)
  %barrier = load i32, ptr @barrier_epoch
  %planes = load i64, ptr @sim.planes
  %fresh = call <16 x i32> @spread(i32 %stamp)
  br label %piece
piece:
  %done = phi i64 [ 0, %begin ], [ %next, %mark ]
  %live = call <16 x i1> @live_bytes(i64 %size, i64 %done)
  br label %readers
readers:
  %plane = phi i64 [ 0, %piece ], [ %next_plane, %unread ]
  %skip = mul i64 %plane, %pitch
  %index = add i64 %skip, %done
  %read_place = getelementptr i32, ptr %reads, i64 %index
  %read = load <16 x i32>, ptr %read_place, align 4
  %warp = trunc i64 %plane to i32
  %known = call i32 @known(i32 %warp)
  %reading = call <16 x i1> @foreign_since(<16 x i32> %read, i32 %known)
  %raced = and <16 x i1> %reading, %live
  %raced_bits = bitcast <16 x i1> %raced to i16
  %free = icmp eq i16 %raced_bits, 0
  br i1 %free, label %unread, label %blame
blame:
  %reader = call i32 @first_of(ptr %read_place, i16 %raced_bits)
  %finished = icmp sgt i32 %reader, 0
  call void @require_of(i1 %finished, i64 ${SOURCE_IN_FLIGHT}, i64 %address, i64 %size, i32 %reader)
  call void @require_of(i1 false, i64 ${WRITE_AFTER_READ}, i64 %address, i64 %size, i32 %reader)
  unreachable
unread:
  %next_plane = add i64 %plane, 1
  %more_planes = icmp ult i64 %next_plane, %planes
  br i1 %more_planes, label %readers, label %writers
writers:
  %write_place = getelementptr i32, ptr %writes, i64 %done
  %write = load <16 x i32>, ptr %write_place, align 4
  %foreign = call <16 x i1> @foreign_since(<16 x i32> %write, i32 %barrier)
  %suspect = and <16 x i1> %foreign, %live
  %suspects = bitcast <16 x i1> %suspect to i16
  %fine = icmp eq i16 %suspects, 0
  br i1 %fine, label %mark, label %examine
examine:
  %wrong = call i16 @unordered(ptr %write_place, i16 %suspects)
  %old_piece = getelementptr i8, ptr %old, i64 %done
  %new_piece = getelementptr i8, ptr %new, i64 %done
  call void @require_harmless(
      ptr %write_place, i16 %wrong, ptr %old_piece, ptr %new_piece, i32 %stamp, i64 %address, i64 %size)
  br label %mark
mark:
  %again_bits = phi i16 [ 0, %writers ], [ %wrong, %examine ]
  %again = bitcast i16 %again_bits to <16 x i1>
  %several = or <16 x i32> %write, splat (i32 1024)
  %written = select <16 x i1> %again, <16 x i32> %several, <16 x i32> %fresh
  %kept = select <16 x i1> %live, <16 x i32> %written, <16 x i32> %write
  store <16 x i32> %kept, ptr %write_place, align 4
  %next = add i64 %done, 16
  %more = icmp ult i64 %next, %size
  br i1 %more, label %piece, label %end
end:
  ret void
}

; Each of these bytes has another write that is not ordered before this one.
define internal void @require_harmless(
    ptr %writes, i16 %bytes, ptr %old, ptr %new, i32 %stamp, i64 %address, i64 %size) noinline {
begin:
  %plain = icmp sgt i32 %stamp, 0
  br label %look
look:
  %left = phi i16 [ %bytes, %begin ], [ %rest, %byte ]
  %none = icmp eq i16 %left, 0
  br i1 %none, label %done, label %byte
byte:
  %write = call i32 @first_of(ptr %writes, i16 %left)
  call void @require_landed(i32 %write, i64 ${WRITE_IN_FLIGHT}, i64 %address, i64 %size)
  call void @require_of(i1 %plain, i64 ${WRITE_AFTER_WRITE}, i64 %address, i64 %size, i32 %write)
  %i = call i16 @llvm.cttz(i16 %left, i1 true)
  %old_place = getelementptr i8, ptr %old, i16 %i
  %old_byte = load i8, ptr %old_place
  %new_place = getelementptr i8, ptr %new, i16 %i
  %new_byte = load i8, ptr %new_place
  %same = icmp eq i8 %old_byte, %new_byte
  call void @require_of(i1 %same, i64 ${WRITE_AFTER_WRITE}, i64 %address, i64 %size, i32 %write)
  %below = sub i16 %left, 1
  %rest = and i16 %left, %below
  br label %look
done:
  ret void
}

define internal void @require_landed(i32 %stamp, i64 %violation, i64 %address, i64 %size) {
  %by_tma = call i1 @is_tma_load(i32 %stamp)
  %which = select i1 %by_tma, i64 ${NO_MBARRIER_WAIT}, i64 %violation
  %landed = icmp sgt i32 %stamp, 0
  call void @require_of(i1 %landed, i64 %which, i64 %address, i64 %size, i32 %stamp)
  ret void
}

define internal i1 @is_tma_load(i32 %stamp) {
  %flags = and i32 %stamp, u0x80000400
  %both = icmp eq i32 %flags, u0x80000400
  ret i1 %both
}

define internal <16 x i1> @live_bytes(i64 %size, i64 %done) alwaysinline {
  %steps = call <16 x i32> @llvm.stepvector.v16i32()
  %left_wide = sub i64 %size, %done
  %left_scalar = trunc i64 %left_wide to i32
  %left = call <16 x i32> @spread(i32 %left_scalar)
  %live = icmp slt <16 x i32> %steps, %left
  ret <16 x i1> %live
}

; The stamps that are in flight, or from %epoch on and not this thread's alone.
define internal <16 x i1> @foreign_since(<16 x i32> %stamps, i32 %epoch) alwaysinline {
  %first_scalar = shl i32 %epoch, 11
  %first = call <16 x i32> @spread(i32 %first_scalar)
  %thread_scalar = call i32 @thread_id()
  %thread = call <16 x i32> @spread(i32 %thread_scalar)
  %recent = icmp uge <16 x i32> %stamps, %first
  %who = and <16 x i32> %stamps, splat (i32 u0x800007FF)
  %other = icmp ne <16 x i32> %who, %thread
  %foreign = and <16 x i1> %recent, %other
  ret <16 x i1> %foreign
}

; Those of the %suspects whose write is not ordered before what this thread does now.
define internal i16 @unordered(ptr %writes, i16 %suspects) noinline {
begin:
  br label %stamp
stamp:
  %left = phi i16 [ %suspects, %begin ], [ %rest, %stamp ]
  %so_far = phi i16 [ 0, %begin ], [ %wrong, %stamp ]
  %write = call i32 @first_of(ptr %writes, i16 %left)
  %equal = call i16 @equal_stamps(ptr %writes, i32 %write)
  %these = and i16 %left, %equal
  %rest = xor i16 %left, %these
  %ordered = call i1 @is_ordered(i32 %write)
  %added = select i1 %ordered, i16 0, i16 %these
  %wrong = or i16 %so_far, %added
  %more = icmp ne i16 %rest, 0
  br i1 %more, label %stamp, label %done
done:
  ret i16 %wrong
}

define internal i32 @first_of(ptr %stamps, i16 %bytes) {
  %i = call i16 @llvm.cttz(i16 %bytes, i1 true)
  %place = getelementptr i32, ptr %stamps, i16 %i
  %stamp = load i32, ptr %place
  ret i32 %stamp
}

define internal i16 @equal_stamps(ptr %place, i32 %stamp) {
  %stamps = load <16 x i32>, ptr %place, align 4
  %wanted = call <16 x i32> @spread(i32 %stamp)
  %equal = icmp eq <16 x i32> %stamps, %wanted
  %bytes = bitcast <16 x i1> %equal to i16
  ret i16 %bytes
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
  store i1 true, ptr @epoch_used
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
  %state = load i8, ptr %unacquired
  %unwaited = and i8 %state, 2
  store i8 %unwaited, ptr %unacquired
  ret void
}
