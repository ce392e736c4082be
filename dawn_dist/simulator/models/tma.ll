; Hopper's tensor memory accelerator in its tiled mode, as the PTX ISA describes cp.async.bulk.tensor.
;
; The bytes move at once. A load's target may not be touched until a wait for its mbarrier's phase, and a store's source
; may not be written until the wait for its group.

; The hardware's 128 bytes are opaque, so this layout is the simulator's own. tensor_maps.py has it too.
; Dimensions run from the innermost outwards.
%TensorMap = type {
  i64,                    ; 0 the tensor's address
  [5 x i64],              ; 1 strides in bytes, of which the first is an element's size
  [5 x i32],              ; 2 the tensor's sizes
  [5 x i32],              ; 3 the box's sizes
  i32,                    ; 4 the rank
  i32                     ; 5 the swizzle's width in bytes, or 0
}

define void @sim.tma.load(
    ptr %target, ptr %map, ptr %mbarrier, i32 %rank, i32 %x0, i32 %x1, i32 %x2, i32 %x3, i32 %x4) {
  %number = call i64 @mbarrier_number(ptr %mbarrier)
  %barrier = getelementptr %Barrier, ptr @barriers, i64 %number
  %phase = load i32, ptr %barrier
  %when = shl i32 %phase, 11
  %who = trunc i64 %number to i32
  %both = or i32 %when, %who
  %stamp = or i32 %both, u0x80000400
  %bytes = call i64 @move_box(ptr %target, ptr %map, i32 %stamp, i32 %rank, i32 %x0, i32 %x1, i32 %x2, i32 %x3, i32 %x4)
  %expected = call ptr @barrier_field(ptr %barrier, i64 3)
  %fewer = sub i64 0, %bytes
  call void @increase(ptr %expected, i64 %fewer)
  call void @complete_if_due(ptr %barrier)
  ret void
}

define void @sim.tma.store(ptr %source, ptr %map, i32 %rank, i32 %x0, i32 %x1, i32 %x2, i32 %x3, i32 %x4) {
begin:
  %bytes = call i64 @move_box(ptr %source, ptr %map, i32 0, i32 %rank, i32 %x0, i32 %x1, i32 %x2, i32 %x3, i32 %x4)
  %address = call i64 @address(ptr %source, i64 3)
  %found = call { %Region, i64 } @locate(i64 %address, i64 %bytes, i64 1, i64 3)
  %own_reads = call { ptr, i32 } @own_reads({ %Region, i64 } %found)
  %reads = extractvalue { ptr, i32 } %own_reads, 0
  call void @enqueue(i64 1, ptr %reads, i64 %bytes)
  %own = call i32 @own_stamp()
  %in_flight = or i32 %own, u0x80000000
  br label %mark
mark:
  %i = phi i64 [ 0, %begin ], [ %next, %mark ]
  %place = getelementptr i32, ptr %reads, i64 %i
  store i32 %in_flight, ptr %place
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %bytes
  br i1 %more, label %mark, label %done
done:
  ret void
}

define void @sim.nvvm.cp.async.bulk.commit.group() {
  %groups = call ptr @queue_field(i64 1, i64 0)
  call void @increase(ptr %groups, i64 1)
  ret void
}

define void @sim.nvvm.cp.async.bulk.wait.group(i32 %newest) {
  call i1 @finish_copies(i64 1, i32 %newest)
  ret void
}

; The difference is in global memory, where the simulator sees no races.
define void @sim.nvvm.cp.async.bulk.wait.group.read(i32 %newest) {
  call i1 @finish_copies(i64 1, i32 %newest)
  ret void
}

; Shared memory goes to another block when this one ends.
define internal void @require_stores_done() {
  %started_place = call ptr @queue_field(i64 1, i64 1)
  %started = load i64, ptr %started_place
  %finished_place = call ptr @queue_field(i64 1, i64 2)
  %finished = load i64, ptr %finished_place
  %done = icmp eq i64 %started, %finished
  call void @sim.require(i1 %done, i64 ${UNFINISHED_STORE}, i64 0, i64 0, i64 0)
  ret void
}

; Loads the box whose corner is at these coordinates with %stamp, or stores it if that is 0. The result is its bytes.
; It is dense in shared memory, but for the swizzle. Outside the tensor, a load gives zeros and a store does nothing.
define internal i64 @move_box(
    ptr %shared, ptr %map_pointer, i32 %stamp, i32 %rank, i32 %x0, i32 %x1, i32 %x2, i32 %x3, i32 %x4) noinline {
begin:
  %corner = alloca [5 x i32]
  %1 = insertvalue [5 x i32] poison, i32 %x0, 0
  %2 = insertvalue [5 x i32] %1, i32 %x1, 1
  %3 = insertvalue [5 x i32] %2, i32 %x2, 2
  %4 = insertvalue [5 x i32] %3, i32 %x3, 3
  %5 = insertvalue [5 x i32] %4, i32 %x4, 4
  store [5 x i32] %5, ptr %corner
  %map = call ptr @sim.read(ptr %map_pointer, i64 128, i64 64, i64 0)
  %fields = load %TensorMap, ptr %map, align 1
  %wide_rank = zext i32 %rank to i64
  call void @require_tensor_map(ptr %map, i64 %wide_rank)
  %base = extractvalue %TensorMap %fields, 0
  %element = extractvalue %TensorMap %fields, 1, 0
  %swizzle = extractvalue %TensorMap %fields, 5
  %narrow_width = call i32 @llvm.umax(i32 %swizzle, i32 16)
  %width = zext i32 %narrow_width to i64
  %start = call i64 @address(ptr %shared, i64 3)
  call void @require_aligned(i64 %start, i64 16, i64 128)
  %first = sext i32 %x0 to i64
  %first_byte = mul i64 %first, %element
  %first_address = add i64 %base, %first_byte
  call void @require_aligned(i64 %first_address, i64 16, i64 16)
  %loads = icmp ne i32 %stamp, 0
  br label %piece
piece:
  %done = phi i64 [ 0, %begin ], [ %next, %moved ]
  %index = udiv i64 %done, %element
  br label %dimension
dimension:
  %d = phi i64 [ 0, %piece ], [ %next_d, %dimension ]
  %rest = phi i64 [ %index, %piece ], [ %outer, %dimension ]
  %address_so_far = phi i64 [ %base, %piece ], [ %address, %dimension ]
  %given_so_far = phi i64 [ 16, %piece ], [ %given, %dimension ]
  %stride_place = getelementptr %TensorMap, ptr %map, i64 0, i32 1, i64 %d
  %stride = load i64, ptr %stride_place, align 1
  %sizes = getelementptr %TensorMap, ptr %map, i64 0, i32 2
  %size = call i64 @signed_entry(ptr %sizes, i64 %d)
  %boxes = getelementptr %TensorMap, ptr %map, i64 0, i32 3
  %box = call i64 @signed_entry(ptr %boxes, i64 %d)
  %origin = call i64 @signed_entry(ptr %corner, i64 %d)
  %inner = urem i64 %rest, %box
  %outer = udiv i64 %rest, %box
  %x = add i64 %origin, %inner
  %offset = mul i64 %x, %stride
  %address = add i64 %address_so_far, %offset
  ; A negative coordinate leaves no room, as it is large when unsigned.
  %room = call i64 @llvm.usub.sat(i64 %size, i64 %x)
  %is_innermost = icmp eq i64 %d, 0
  %unit = select i1 %is_innermost, i64 %element, i64 16
  %room_bytes = mul i64 %room, %unit
  %given = call i64 @llvm.umin(i64 %given_so_far, i64 %room_bytes)
  %next_d = add i64 %d, 1
  %more_dimensions = icmp ult i64 %next_d, %wide_rank
  br i1 %more_dimensions, label %dimension, label %place
place:
  %dense = add i64 %start, %done
  %swizzled = call i64 @swizzle(i64 %dense, i64 %width)
  %global = inttoptr i64 %address to ptr
  %in_box = icmp eq i64 %outer, 0
  br i1 %in_box, label %move, label %end
move:
  br i1 %loads, label %load, label %store
load:
  %from_global = call ptr @sim.read(ptr %global, i64 %given, i64 16, i64 1)
  call ptr @write_async(i64 %swizzled, ptr %from_global, i64 %given, i64 16, i32 %stamp)
  br label %moved
store:
  %from_shared = call ptr @read_async(i64 %swizzled)
  call void @sim.write(ptr %global, ptr %from_shared, i64 %given, i64 16, i64 1)
  br label %moved
moved:
  %next = add i64 %done, 16
  br label %piece
end:
  ret i64 %done
}

; A kernel may have written the map itself, so it is checked here as the driver would have.
define internal void @require_tensor_map(ptr %map, i64 %rank) {
begin:
  %fields = load %TensorMap, ptr %map, align 1
  %its_rank = extractvalue %TensorMap %fields, 4
  %wide_rank = zext i32 %its_rank to i64
  %same_rank = icmp eq i64 %rank, %wide_rank
  %element = extractvalue %TensorMap %fields, 1, 0
  %less_one = sub i64 %element, 1
  %sized = icmp ult i64 %less_one, 8
  %columns = extractvalue %TensorMap %fields, 3, 0
  %narrow_element = trunc i64 %element to i32
  %row = mul i32 %columns, %narrow_element
  %odd_bytes = and i32 %row, 15
  %whole = icmp eq i32 %odd_bytes, 0
  %typed = and i1 %same_rank, %sized
  %sound = and i1 %typed, %whole
  call void @sim.require(i1 %sound, i64 ${WRONG_TENSOR_MAP}, i64 %rank, i64 0, i64 0)
  %swizzle = extractvalue %TensorMap %fields, 5
  %plain = icmp eq i32 %swizzle, 0
  %fitted = icmp eq i32 %swizzle, %row
  %modelled = or i1 %plain, %fitted
  call void @sim.require(i1 %modelled, i64 ${UNMODELLED_OPERAND}, i64 2, i64 0, i64 0)
  %boxes = getelementptr %TensorMap, ptr %map, i64 0, i32 3
  br label %dimension
dimension:
  %d = phi i64 [ 0, %begin ], [ %next, %dimension ]
  %box = call i64 @signed_entry(ptr %boxes, i64 %d)
  %last = sub i64 %box, 1
  %in_range = icmp ult i64 %last, 256
  call void @sim.require(i1 %in_range, i64 ${WRONG_TENSOR_MAP}, i64 %rank, i64 0, i64 0)
  %next = add i64 %d, 1
  %more = icmp ult i64 %next, %rank
  br i1 %more, label %dimension, label %done
done:
  ret void
}

define internal i64 @signed_entry(ptr %array, i64 %index) {
  %place = getelementptr i32, ptr %array, i64 %index
  %entry = load i32, ptr %place, align 1
  %wide = sext i32 %entry to i64
  ret i64 %wide
}
