//! The FP32 product that the host's operations are built on.

use gemm_common::Parallelism;

/// Adds `a @ b.T` to the first `n` columns of `sums`, whose rows are `pitch` apart, on this thread.
/// Each factor comes with its strides along its rows and along K.
pub(crate) fn add_product(
    [m, n, k]: [usize; 3],
    (a, [a_row, a_k]): (&[f32], [usize; 2]),
    (b, [b_row, b_k]): (&[f32], [usize; 2]),
    sums: &mut [f32],
    pitch: usize,
) {
    if m == 0 || n == 0 || k == 0 {
        return;
    }
    assert!((m - 1) * a_row + (k - 1) * a_k < a.len() && (n - 1) * b_row + (k - 1) * b_k < b.len());
    assert!(n <= pitch && (m - 1) * pitch + n <= sums.len());
    // SAFETY: all three extents were just checked.
    unsafe {
        // The crate is column-major, so it is given the transposed product.
        #[rustfmt::skip]
        gemm_f32::gemm::f32::get_gemm_fn()(
            n, m, k,
            sums.as_mut_ptr(), pitch as isize, 1, true,
            b.as_ptr(), b_k as isize, b_row as isize,
            a.as_ptr(), a_row as isize, a_k as isize,
            1.0, 1.0, false, false, false, Parallelism::None,
        );
    }
}
