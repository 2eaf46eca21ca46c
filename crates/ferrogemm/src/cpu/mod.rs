//! What the operations share on the host.

pub(crate) mod element;
pub(crate) mod factor;
pub(crate) mod lines;
pub(crate) mod matmul;
pub(crate) mod threads;

use crate::{Error, Result};

pub(crate) fn zeros(len: usize) -> Result<Vec<f32>> {
    let mut values = Vec::new();
    let bytes = len.saturating_mul(size_of::<f32>());
    values.try_reserve_exact(len).map_err(|_| Error::OutOfMemory { bytes })?;
    values.resize(len, 0.0);
    Ok(values)
}
