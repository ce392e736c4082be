// Each element becomes the mean of its two neighbours in the row. See docs/walkthroughs.md.
func.func @blur(%image: memref<?x64xf32>, %blurred: memref<?x62xf32>) {
  %zero = arith.constant 0 : index
  %two = arith.constant 2.0 : f32
  %rows = memref.dim %image, %zero : memref<?x64xf32>
  affine.for %row = 0 to %rows {
    affine.for %column = 0 to 62 {
      %left = affine.load %image[%row, %column] : memref<?x64xf32>
      %right = affine.load %image[%row, %column + 2] : memref<?x64xf32>
      %sum = arith.addf %left, %right : f32
      %mean = arith.divf %sum, %two : f32
      affine.store %mean, %blurred[%row, %column] : memref<?x62xf32>
    }
  }
  return
}
