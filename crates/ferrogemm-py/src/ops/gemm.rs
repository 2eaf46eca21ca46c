//! `ferrogemm.gemm`.

use ferrogemm::{DType, Gemm, Operand, Tensor};
use pyo3::prelude::*;

use crate::call::{Call, Gradients, Names, Object, scalar};
use crate::error::Result;

/// Computes `alpha * a @ b + c + bias`, summed in FP32 and rounded once, and returns it.
///
/// `a` is [M, K] and `b` is [K, N], in any strides; weights stored as [N, K] go in as `w.T`. Both
/// are BF16, both FP16, or `b` is quantized in any format and `a` is anything. `a` may have a
/// leading batch axis, which `b` either has too or shares. `c` has the result's shape and may be
/// `out`; `bias` is [N]. Without `out` or `out_dtype` the result has the type of a plain `a`, or BF16.
#[pyfunction]
#[pyo3(signature = (a, b, *, out=None, c=None, bias=None, alpha=None, out_dtype=None, settings=None))]
#[pyo3(
    text_signature = "(a, b, *, out=None, c=None, bias=None, alpha=1.0, out_dtype=None, settings=None)"
)]
#[allow(clippy::too_many_arguments)]
pub fn gemm<'py>(
    a: &Object<'py>,
    b: &Object<'py>,
    out: Option<&Object<'py>>,
    c: Option<&Object<'py>>,
    bias: Option<&Object<'py>>,
    alpha: Option<&Object<'py>>,
    out_dtype: Option<&Object<'py>>,
    settings: Option<&Object<'py>>,
) -> Result<Object<'py>> {
    Call::with(a.py(), settings, Gradients::Refuse, |call| {
        let (a, b) = (call.factor(Names::A, a)?, call.factor(Names::B, b)?);
        let mut gemm = with_epilogue(call, Gemm::new(a, b), c, alpha)?;
        if let Some(bias) = call.optional("bias", bias)? {
            gemm = gemm.bias(bias);
        }
        let dtype = if a.values.dtype() == DType::F16 { DType::F16 } else { DType::BF16 };
        let shape = || product_shape(&a.values, &b.values);
        call.run_into(out, out_dtype, dtype, shape, |stream, out| gemm.run(stream, out))
    })
}

/// Adds the optional `c` and `alpha` arguments to a product.
pub fn with_epilogue<'a, 'py>(
    call: &'a Call<'py>,
    gemm: Gemm<'a>,
    c: Option<&'a Object<'py>>,
    alpha: Option<&Object<'py>>,
) -> Result<Gemm<'a>> {
    let gemm = gemm.alpha(scalar("alpha", alpha, "a float")?.unwrap_or(1.0));
    Ok(call.optional("c", c)?.map_or(gemm, |c| gemm.c(c)))
}

/// Operands that do not multiply get an empty output, and then the library's complaint.
pub fn product_shape(a: &Tensor<'_>, b: &Tensor<'_>) -> Vec<usize> {
    let depth = |values: &Tensor<'_>, stored: usize| {
        stored.saturating_mul(Operand::from(*values).values_per_element())
    };
    match (a.shape(), b.shape()) {
        ([rows @ .., a_k], [.., b_k, n]) if depth(a, *a_k) == depth(b, *b_k) => {
            [rows, &[*n]].concat()
        }
        _ => vec![0],
    }
}
