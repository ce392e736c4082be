; Hopper's warpgroup MMA, as the PTX ISA describes it. ptx/ turns its inline PTX into these calls.
;
; The first lane of each warp reads the operands and multiplies at once. Until the wait it reads them again after every
; barrier, so that a write to a tile which the hardware could still be reading is a race.
; accumulators.py guards the result.

%Operand = type {
  i64,                    ; 0 its matrix descriptor
  i64,                    ; 1 its first row or column
  i64,                    ; 2 how many of those
  i64,                    ; 3 whether it is transposed
  i64                     ; 4 its group
}

%InFlight = type {
  i64,                    ; 0 operands recorded
  i64,                    ; 1 operands waited for
  [${MAX_COPIES} x %Operand] ; 2 a ring
}

@in_flight = internal global [32 x %InFlight] zeroinitializer
@shared_base = internal global i64 0
; While this is set, a byte that may not be read was overwritten after the wgmma started.
@reading_again = internal global i1 false
; The left operand, the right one, what is added to their product, and the result, for the warp's 16 rows.
@left = internal global [16 x [256 x float]] zeroinitializer, align 64
@right = internal global [16 x [256 x float]] zeroinitializer, align 64
@zeros = internal global [16 x [256 x float]] zeroinitializer, align 64
@result = internal global [16 x [256 x float]] zeroinitializer, align 64

define internal ptr @own_in_flight() {
  %thread = load i64, ptr @thread
  %warp = lshr i64 %thread, 5
  %in_flight = getelementptr %InFlight, ptr @in_flight, i64 %warp
  ret ptr %in_flight
}

define internal i1 @leads_warp() {
  %lane = call i32 @lane_id()
  %leads = icmp eq i32 %lane, 0
  ret i1 %leads
}

define internal void @reset_in_flight() {
begin:
  %leads = call i1 @leads_warp()
  br i1 %leads, label %warp, label %done
warp:
  store i1 false, ptr @reading_again
  %in_flight = call ptr @own_in_flight()
  call void @llvm.memset(ptr %in_flight, i8 0, i64 16, i1 false)
  br label %done
done:
  ret void
}

define internal ptr @committed_groups() {
  %ordering = call ptr @ordering()
  %place = getelementptr %Ordering, ptr %ordering, i64 0, i32 6
  ret ptr %place
}

define internal ptr @waited_groups() {
  %ordering = call ptr @ordering()
  %place = getelementptr %Ordering, ptr %ordering, i64 0, i32 7
  ret ptr %place
}

; How many groups must have been waited for before the result of the latest wgmma may be used.
define i64 @sim.wgmma.ticket() {
  %place = call ptr @committed_groups()
  %groups = load i64, ptr %place
  %ticket = add i64 %groups, 1
  ret i64 %ticket
}

define void @sim.wgmma.redeem(i64 %ticket) {
  %place = call ptr @waited_groups()
  %groups = load i64, ptr %place
  %ready = icmp ule i64 %ticket, %groups
  call void @sim.require(i1 %ready, i64 ${ACCUMULATOR_IN_FLIGHT}, i64 0, i64 0, i64 0)
  ret void
}

define internal void @after_barrier() {
begin:
  %leads = call i1 @leads_warp()
  br i1 %leads, label %read, label %done
read:
  call void @read_operands_again()
  br label %done
done:
  ret void
}

define internal void @read_operands_again() noinline {
begin:
  %in_flight = call ptr @own_in_flight()
  %recorded_place = getelementptr %InFlight, ptr %in_flight, i64 0, i32 0
  %recorded = load i64, ptr %recorded_place
  %waited_place = getelementptr %InFlight, ptr %in_flight, i64 0, i32 1
  %waited = load i64, ptr %waited_place
  br label %operand
operand:
  %i = phi i64 [ %waited, %begin ], [ %next, %read ]
  %pending = icmp ult i64 %i, %recorded
  br i1 %pending, label %read, label %done
read:
  %slot = urem i64 %i, ${MAX_COPIES}
  %place = getelementptr %InFlight, ptr %in_flight, i64 0, i32 2, i64 %slot
  %record = load %Operand, ptr %place
  store i1 true, ptr @reading_again
  call void @read_operand(%Operand %record, i64 0, ptr null)
  store i1 false, ptr @reading_again
  %next = add i64 %i, 1
  br label %operand
done:
  ret void
}

define void @sim.nvvm.wgmma.fence.sync.aligned() {
  %ordering = call ptr @ordering()
  %fenced = getelementptr %Ordering, ptr %ordering, i64 0, i32 5
  store i8 1, ptr %fenced
  ret void
}

define void @sim.nvvm.wgmma.commit_group.sync.aligned() {
  %groups = call ptr @committed_groups()
  call void @increase(ptr %groups, i64 1)
  ret void
}

define void @sim.nvvm.wgmma.wait_group.sync.aligned(i64 %newest) {
begin:
  %in_flight = call ptr @own_in_flight()
  %groups_place = call ptr @committed_groups()
  %groups = load i64, ptr %groups_place
  %due = call i64 @llvm.usub.sat(i64 %groups, i64 %newest)
  %done_place = call ptr @waited_groups()
  %done_before = load i64, ptr %done_place
  %done_now = call i64 @llvm.umax(i64 %done_before, i64 %due)
  store i64 %done_now, ptr %done_place
  %recorded_place = getelementptr %InFlight, ptr %in_flight, i64 0, i32 0
  %recorded = load i64, ptr %recorded_place
  %waited_place = getelementptr %InFlight, ptr %in_flight, i64 0, i32 1
  %oldest = load i64, ptr %waited_place
  %leads = call i1 @leads_warp()
  br i1 %leads, label %operand, label %done
operand:
  %i = phi i64 [ %oldest, %begin ], [ %next, %operand ]
  store i64 %i, ptr %waited_place
  %slot = urem i64 %i, ${MAX_COPIES}
  %group_place = getelementptr %InFlight, ptr %in_flight, i64 0, i32 2, i64 %slot, i32 4
  %group = load i64, ptr %group_place
  %pending = icmp ult i64 %i, %recorded
  %is_due = icmp ult i64 %group, %due
  %ends = and i1 %pending, %is_due
  %next = add i64 %i, 1
  br i1 %ends, label %operand, label %done
done:
  ret void
}

; Every form starts here, so that the whole warp must take part. A left operand in registers lies as for mma.m16n8k16.
define void @sim.wgmma.meet(i32 %a01, i32 %a23, i32 %a45, i32 %a67) {
  %ordering = call ptr @ordering()
  %fenced_place = getelementptr %Ordering, ptr %ordering, i64 0, i32 5
  %flag = load i8, ptr %fenced_place
  %fenced = icmp ne i8 %flag, 0
  call void @sim.require(i1 %fenced, i64 ${NO_WGMMA_FENCE}, i64 0, i64 0, i64 0)
  %1 = insertelement <4 x i32> poison, i32 %a01, i32 0
  %2 = insertelement <4 x i32> %1, i32 %a23, i32 1
  %3 = insertelement <4 x i32> %2, i32 %a45, i32 2
  %4 = insertelement <4 x i32> %3, i32 %a67, i32 3
  %lane = call i32 @lane_id()
  %mine = getelementptr [16 x i8], ptr @offered, i32 %lane
  store <4 x i32> %4, ptr %mine
  call void @stop(ptr @EXCHANGE)
  ret void
}

; Replaces the accumulators in @sim.value, or %adds to them. Of each four, two are at (g, p) in the next 8 columns, and
; then two at (g + 8, p). %base has the address bits that a descriptor lacks.
define void @sim.wgmma.multiply(
    i64 %base, i1 %in_registers, i64 %a, i64 %a_transposed, i64 %b, i64 %b_transposed, i64 %columns, i64 %format,
    i1 %adds) {
begin:
  %g = call i32 @group_id()
  %p = call i32 @first_of_pair()
  %leads = call i1 @leads_warp()
  br i1 %leads, label %lead, label %add
lead:
  store i64 %base, ptr @shared_base
  call void @start_operand(i64 %b, i64 0, i64 %columns, i64 %b_transposed, i64 %format, ptr @right)
  br i1 %in_registers, label %registers, label %shared
registers:
  call void @gather_fragment(i64 %format)
  br label %multiply
shared:
  %thread = load i64, ptr @thread
  %in_group = and i64 %thread, 127
  %top = lshr i64 %in_group, 1
  call void @start_operand(i64 %a, i64 %top, i64 16, i64 %a_transposed, i64 %format, ptr @left)
  br label %multiply
multiply:
  call void @multiply_add(ptr @left, ptr @right, ptr @zeros, ptr @result, i64 16, i64 %columns, i64 16, i64 256)
  br label %add
add:
  %i = phi i64 [ 0, %begin ], [ 0, %multiply ], [ %next, %add ]
  %pair = trunc i64 %i to i32
  %half = and i32 %pair, 1
  %down = shl i32 %half, 3
  %row = add i32 %g, %down
  %eighth = lshr i32 %pair, 1
  %across = shl i32 %eighth, 3
  %column = add i32 %p, %across
  %term_place = getelementptr [256 x float], ptr @result, i32 %row, i32 %column
  %term = load <2 x float>, ptr %term_place
  %sum_place = getelementptr <2 x float>, ptr @sim.value, i64 %i
  %sum = load <2 x float>, ptr %sum_place
  %added = fadd <2 x float> %sum, %term
  %total = select i1 %adds, <2 x float> %added, <2 x float> %term
  store <2 x float> %total, ptr %sum_place
  %next = add i64 %i, 1
  %covered = shl i64 %next, 2
  %more = icmp ult i64 %covered, %columns
  br i1 %more, label %add, label %done
done:
  ret void
}

define internal void @start_operand(i64 %descriptor, i64 %first, i64 %count, i64 %transposed, i64 %format, ptr %into) {
  %in_flight = call ptr @own_in_flight()
  %group_place = call ptr @committed_groups()
  %group = load i64, ptr %group_place
  %recorded_place = getelementptr %InFlight, ptr %in_flight, i64 0, i32 0
  %recorded = load i64, ptr %recorded_place
  %waited_place = getelementptr %InFlight, ptr %in_flight, i64 0, i32 1
  %waited = load i64, ptr %waited_place
  %pending = sub i64 %recorded, %waited
  %room = icmp ult i64 %pending, ${MAX_COPIES}
  call void @sim.require(i1 %room, i64 ${TOO_MANY_COPIES}, i64 0, i64 0, i64 0)
  %1 = insertvalue %Operand poison, i64 %descriptor, 0
  %2 = insertvalue %Operand %1, i64 %first, 1
  %3 = insertvalue %Operand %2, i64 %count, 2
  %4 = insertvalue %Operand %3, i64 %transposed, 3
  %record = insertvalue %Operand %4, i64 %group, 4
  %slot = urem i64 %recorded, ${MAX_COPIES}
  %place = getelementptr %InFlight, ptr %in_flight, i64 0, i32 2, i64 %slot
  store %Operand %record, ptr %place
  %next = add i64 %recorded, 1
  store i64 %next, ptr %recorded_place
  call void @read_operand(%Operand %record, i64 %format, ptr %into)
  ret void
}

; In pieces of 8 elements, which it keeps as floats unless %into is null.
;
; A descriptor has, in units of 16 bytes: the start in bits 0-13, the leading offset in 16-29 and the stride in 32-45.
; Bits 62-63 give the width of a line: 128, 64 or 32 bytes. Lines come in eights, a stride apart. A line runs along k,
; or if transposed along the rows or columns, which then go on a leading offset later.
define internal void @read_operand(%Operand %record, i64 %format, ptr %into) noinline {
begin:
  %descriptor = extractvalue %Operand %record, 0
  %first = extractvalue %Operand %record, 1
  %count = extractvalue %Operand %record, 2
  %flag = extractvalue %Operand %record, 3
  %transposed = icmp ne i64 %flag, 0
  %mode = lshr i64 %descriptor, 62
  %swizzled = icmp ne i64 %mode, 0
  %base_offset = and i64 %descriptor, u0xE000000000000
  %plain = icmp eq i64 %base_offset, 0
  %modelled = and i1 %swizzled, %plain
  call void @sim.require(i1 %modelled, i64 ${UNMODELLED_OPERAND}, i64 2, i64 0, i64 0)
  %width = lshr i64 256, %mode
  %width_bits = sub i64 8, %mode
  %last_byte = sub i64 %width, 1
  %start = call i64 @descriptor_field(i64 %descriptor, i64 0)
  %leading = call i64 @descriptor_field(i64 %descriptor, i64 16)
  %stride = call i64 @descriptor_field(i64 %descriptor, i64 32)
  %base = load i64, ptr @shared_base
  %pieces = shl i64 %count, 1
  %keeps = icmp ne ptr %into, null
  %is_left = icmp eq ptr %into, @left
  %k_step = select i1 %is_left, i64 1, i64 256
  %index_step = select i1 %is_left, i64 256, i64 1
  %step = select i1 %transposed, i64 %index_step, i64 %k_step
  br label %piece
piece:
  %i = phi i64 [ 0, %begin ], [ %next, %skip ]
  %pair = lshr i64 %i, 1
  %odd = and i64 %i, 1
  %eighth_k = shl i64 %odd, 3
  %every_k = and i64 %i, 15
  %eighth_index = and i64 %pair, -8
  %k = select i1 %transposed, i64 %every_k, i64 %eighth_k
  %index = select i1 %transposed, i64 %eighth_index, i64 %pair
  %placed = add i64 %first, %index
  %line = select i1 %transposed, i64 %k, i64 %placed
  %along = select i1 %transposed, i64 %placed, i64 %k
  %along_bytes = shl i64 %along, 1
  %panel = lshr i64 %along_bytes, %width_bits
  %in_line = and i64 %along_bytes, %last_byte
  %eight = lshr i64 %line, 3
  %in_eight = and i64 %line, 7
  %to_panel = mul i64 %panel, %leading
  %to_eight = mul i64 %eight, %stride
  %to_line = mul i64 %in_eight, %width
  %at_panel = add i64 %start, %to_panel
  %at_eight = add i64 %at_panel, %to_eight
  %at_line = add i64 %at_eight, %to_line
  %unswizzled = add i64 %at_line, %in_line
  %offset = call i64 @swizzle(i64 %unswizzled, i64 %width)
  %address = add i64 %base, %offset
  br i1 %keeps, label %keep, label %touch
touch:
  %pointer = inttoptr i64 %address to ptr
  call ptr @sim.read(ptr %pointer, i64 16, i64 16, i64 3)
  br label %skip
keep:
  %contents = call ptr @read_async(i64 %address)
  %bits = load <8 x i16>, ptr %contents, align 1
  %floats = call <8 x float> @widened(<8 x i16> %bits, i64 %format)
  %to_k = mul i64 %k, %k_step
  %to_index = mul i64 %index, %index_step
  %to_corner = add i64 %to_k, %to_index
  %corner = getelementptr float, ptr %into, i64 %to_corner
  %adjacent = icmp eq i64 %step, 1
  br i1 %adjacent, label %together, label %element
together:
  store <8 x float> %floats, ptr %corner, align 4
  br label %skip
element:
  %j = phi i64 [ 0, %keep ], [ %next_j, %element ]
  %value = extractelement <8 x float> %floats, i64 %j
  %place = getelementptr [256 x float], ptr %corner, i64 %j
  store float %value, ptr %place
  %next_j = add i64 %j, 1
  %more_elements = icmp ult i64 %next_j, 8
  br i1 %more_elements, label %element, label %skip
skip:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %pieces
  br i1 %more, label %piece, label %done
done:
  ret void
}

; The address's bits from 7 up flip as many of those from 4 up as stay inside a line of %width bytes.
define internal i64 @swizzle(i64 %address, i64 %width) {
  %flippable = sub i64 %width, 16
  %upper = lshr i64 %address, 3
  %flips = and i64 %upper, %flippable
  %swizzled = xor i64 %address, %flips
  ret i64 %swizzled
}

define internal i64 @descriptor_field(i64 %descriptor, i64 %shift) {
  %shifted = lshr i64 %descriptor, %shift
  %units = and i64 %shifted, 16383
  %bytes = shl i64 %units, 4
  ret i64 %bytes
}

; The formats are 0 for float16, 1 for bfloat16 and 2 for TF32, which counts as two elements: itself and a zero.
define internal <8 x float> @widened(<8 x i16> %bits, i64 %format) {
  %halves = bitcast <8 x i16> %bits to <8 x half>
  %from_halves = fpext <8 x half> %halves to <8 x float>
  %brains = bitcast <8 x i16> %bits to <8 x bfloat>
  %from_brains = fpext <8 x bfloat> %brains to <8 x float>
  %words = bitcast <8 x i16> %bits to <4 x i32>
  %cut = and <4 x i32> %words, splat (i32 -8192)
  %spaced = zext <4 x i32> %cut to <4 x i64>
  %from_words = bitcast <4 x i64> %spaced to <8 x float>
  %is_half = icmp eq i64 %format, 0
  %is_brain = icmp eq i64 %format, 1
  %from_others = select i1 %is_brain, <8 x float> %from_brains, <8 x float> %from_words
  %floats = select i1 %is_half, <8 x float> %from_halves, <8 x float> %from_others
  ret <8 x float> %floats
}

; Word w of lane l has two elements of row l / 4 + 8 * (bit 0 of w), from k = 2 * (l % 4) + 8 * (bit 1 of w) on.
define internal void @gather_fragment(i64 %format) {
begin:
  br label %lane
lane:
  %l = phi i32 [ 0, %begin ], [ %next, %lane ]
  %given = getelementptr [16 x i8], ptr @exchanged, i32 %l
  %bits = load <8 x i16>, ptr %given
  %floats = call <8 x float> @widened(<8 x i16> %bits, i64 %format)
  %pairs = bitcast <8 x float> %floats to <4 x i64>
  %g = lshr i32 %l, 2
  %member = and i32 %l, 3
  %place0 = getelementptr [128 x i64], ptr @left, i32 %g, i32 %member
  %place1 = getelementptr [128 x i64], ptr %place0, i32 8, i32 0
  %place2 = getelementptr [128 x i64], ptr %place0, i32 0, i32 4
  %place3 = getelementptr [128 x i64], ptr %place0, i32 8, i32 4
  %pair0 = extractelement <4 x i64> %pairs, i32 0
  %pair1 = extractelement <4 x i64> %pairs, i32 1
  %pair2 = extractelement <4 x i64> %pairs, i32 2
  %pair3 = extractelement <4 x i64> %pairs, i32 3
  store i64 %pair0, ptr %place0
  store i64 %pair1, ptr %place1
  store i64 %pair2, ptr %place2
  store i64 %pair3, ptr %place3
  %next = add i32 %l, 1
  %more = icmp ult i32 %next, 32
  br i1 %more, label %lane, label %done
done:
  ret void
}
