; Seven doubles for each row of a matrix: the counts of NaNs, zeros and finite values; then, over the finite values,
; the least, the greatest, and the sums of (value - origin) and of its square, with one origin a row.
; There is at least one row, and the width is a positive multiple of 8.
; compiled.py fills in the integer type of an element's bits, and the lines that decode %bits into %value.

define void @row_sums(ptr %matrix, ptr %table, ptr %origins, ptr %out, i64 %height, i64 %width) nounwind {
entry:
  br label %start_row

start_row:
  %row = phi i64 [0, %entry], [%row.next, %end_row]
  %row.next = add i64 %row, 1
  %first = mul i64 %row, %width
  %stop = add i64 %first, %width
  %origin.at = getelementptr float, ptr %origins, i64 %row
  %origin.one = load <1 x float>, ptr %origin.at, align 4
  %origin = shufflevector <1 x float> %origin.one, <1 x float> poison, <8 x i32> zeroinitializer
  %origin.wide = fpext <8 x float> %origin to <8 x double>
  br label %eight_values

eight_values:
  %i = phi i64 [%first, %start_row], [%i.next, %eight_values]
  %nans = phi <8 x i32> [zeroinitializer, %start_row], [%nans.next, %eight_values]
  %zeros = phi <8 x i32> [zeroinitializer, %start_row], [%zeros.next, %eight_values]
  %count = phi <8 x i32> [zeroinitializer, %start_row], [%count.next, %eight_values]
  %low = phi <8 x float> [splat (float 0x7FF0000000000000), %start_row], [%low.next, %eight_values]  ; +infinity
  %high = phi <8 x float> [splat (float 0xFFF0000000000000), %start_row], [%high.next, %eight_values]  ; -infinity
  %total = phi <8 x double> [zeroinitializer, %start_row], [%total.next, %eight_values]
  %squares = phi <8 x double> [zeroinitializer, %start_row], [%squares.next, %eight_values]

  %at = getelementptr $stored, ptr %matrix, i64 %i
  %bits = load <8 x $stored>, ptr %at, align 1
  $decode

  %masked = fsub <8 x float> %value, %value  ; 0 for a finite value, else NaN
  %is_finite = fcmp ord <8 x float> %masked, zeroinitializer
  %is_nan = fcmp uno <8 x float> %value, zeroinitializer
  %is_zero = fcmp oeq <8 x float> %value, zeroinitializer
  %count.step = zext <8 x i1> %is_finite to <8 x i32>
  %nans.step = zext <8 x i1> %is_nan to <8 x i32>
  %zeros.step = zext <8 x i1> %is_zero to <8 x i32>
  %count.next = add <8 x i32> %count, %count.step
  %nans.next = add <8 x i32> %nans, %nans.step
  %zeros.next = add <8 x i32> %zeros, %zeros.step

  %finite_or_nan = fsub <8 x float> %value, %masked  ; a NaN loses both comparisons
  %is_lower = fcmp olt <8 x float> %finite_or_nan, %low
  %is_higher = fcmp ogt <8 x float> %finite_or_nan, %high
  %low.next = select <8 x i1> %is_lower, <8 x float> %finite_or_nan, <8 x float> %low
  %high.next = select <8 x i1> %is_higher, <8 x float> %finite_or_nan, <8 x float> %high

  %finite_or_origin = select <8 x i1> %is_finite, <8 x float> %value, <8 x float> %origin
  %double = fpext <8 x float> %finite_or_origin to <8 x double>
  %gap = fsub <8 x double> %double, %origin.wide
  %square = fmul <8 x double> %gap, %gap
  %total.next = fadd <8 x double> %total, %gap
  %squares.next = fadd <8 x double> %squares, %square

  %i.next = add i64 %i, 8
  %more_values = icmp ult i64 %i.next, %stop
  br i1 %more_values, label %eight_values, label %end_row

end_row:
  %nans.all = call i32 @llvm.vector.reduce.add.v8i32(<8 x i32> %nans.next)
  %zeros.all = call i32 @llvm.vector.reduce.add.v8i32(<8 x i32> %zeros.next)
  %count.all = call i32 @llvm.vector.reduce.add.v8i32(<8 x i32> %count.next)
  %low.all = call nnan float @llvm.vector.reduce.fmin.v8f32(<8 x float> %low.next)
  %high.all = call nnan float @llvm.vector.reduce.fmax.v8f32(<8 x float> %high.next)
  %figure0 = uitofp i32 %nans.all to double
  %figure1 = uitofp i32 %zeros.all to double
  %figure2 = uitofp i32 %count.all to double
  %figure3 = fpext float %low.all to double
  %figure4 = fpext float %high.all to double
  %figure5 = call double @llvm.vector.reduce.fadd.v8f64(double 0.0, <8 x double> %total.next)
  %figure6 = call double @llvm.vector.reduce.fadd.v8f64(double 0.0, <8 x double> %squares.next)
  %figures0 = insertvalue [7 x double] poison, double %figure0, 0
  %figures1 = insertvalue [7 x double] %figures0, double %figure1, 1
  %figures2 = insertvalue [7 x double] %figures1, double %figure2, 2
  %figures3 = insertvalue [7 x double] %figures2, double %figure3, 3
  %figures4 = insertvalue [7 x double] %figures3, double %figure4, 4
  %figures5 = insertvalue [7 x double] %figures4, double %figure5, 5
  %figures6 = insertvalue [7 x double] %figures5, double %figure6, 6
  %out.at = getelementptr [7 x double], ptr %out, i64 %row
  store [7 x double] %figures6, ptr %out.at
  %more_rows = icmp ult i64 %row.next, %height
  br i1 %more_rows, label %start_row, label %done

done:
  ret void
}

declare i32 @llvm.vector.reduce.add.v8i32(<8 x i32>)
declare float @llvm.vector.reduce.fmin.v8f32(<8 x float>)
declare float @llvm.vector.reduce.fmax.v8f32(<8 x float>)
declare double @llvm.vector.reduce.fadd.v8f64(double, <8 x double>)
declare <8 x float> @llvm.masked.gather.v8f32.v8p0(<8 x ptr>, i32, <8 x i1>, <8 x float>)
