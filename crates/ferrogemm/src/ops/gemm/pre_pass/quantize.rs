//! Quantizing a layer's activations into the layout that the GEMM reads best.

use crate::format::{Factor, PER_WORD, Scales};
use crate::kernel::VECTOR_BYTES;
use crate::ops::gemm::job::Product;
use crate::ops::quantize::Quantization;
use crate::tensor::Matrices;
use crate::{DType, Format, Result};

/// Points the product at the result of [`quantize_rows`], and returns the work that fills it.
pub(crate) fn replace_a(
    product: &mut Product,
    format: Format,
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<Quantization> {
    let (a, quantization) =
        quantize_rows(product.a.values, [product.m, product.k], format, allocate)?;
    product.a = a;
    Ok(quantization)
}

/// A quantized `x` in the memory that `allocate` gives, and the work that fills it. The format is
/// [`Format::FP8_TOKEN`] or [`Format::MXFP8`].
pub(crate) fn quantize_rows(
    x: Matrices,
    [m, k]: [usize; 2],
    format: Format,
    allocate: impl FnOnce(usize) -> Result<u64>,
) -> Result<(Factor, Quantization)> {
    let [_, blocks] = format.scale_shape(m, k);
    let (room, [row_stride, col_stride]) = match format.scale() {
        // A GEMM fetches the scales of a tile's rows together.
        DType::F32 => (blocks, [1, m]),
        // It fetches these a word at a time.
        _ => (blocks.next_multiple_of(PER_WORD), [blocks.next_multiple_of(PER_WORD), 1]),
    };
    let row_bytes = k.next_multiple_of(VECTOR_BYTES);
    let address = allocate(m * (row_bytes + room * format.scale().size()))?;
    let values = Matrices::rows(address, format.element(), row_bytes).window([0; 3], [1, m, k]);
    let scales = Matrices::rows(address + (m * row_bytes) as u64, format.scale(), row_stride);
    let scales = Matrices { col_stride, ..scales }.window([0; 3], [1, m, blocks]);
    let padded = Scales { is_padded: format.scale() == DType::E8M0, ..Scales::of(scales, format) };
    let quantization = Quantization::of_activations([1, m, k], x, values, scales);
    Ok((Factor { values, scales: Some(padded) }, quantization))
}
