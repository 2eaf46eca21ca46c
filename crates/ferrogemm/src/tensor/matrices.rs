//! The form that validation reduces a view to.

use crate::{DType, Tensor};

/// A stack of matrices whose sizes the operation holds. Strides count elements, and an axis of
/// length one, or one that the view lacks, has stride zero and so broadcasts. So has every axis of
/// an empty view, whose own strides nothing bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Matrices {
    pub address: u64,
    pub dtype: DType,
    pub batch_stride: usize,
    pub row_stride: usize,
    pub col_stride: usize,
}

impl Matrices {
    /// The view's last three axes.
    pub fn of(tensor: &Tensor<'_>) -> Self {
        let (shape, strides) = (tensor.shape(), tensor.strides());
        let is_empty = tensor.layout().is_empty();
        let stride = |from_end: usize| match shape.len().checked_sub(from_end) {
            Some(axis) if shape[axis] > 1 && !is_empty => strides[axis],
            _ => 0,
        };
        Self {
            address: tensor.address(),
            dtype: tensor.dtype(),
            batch_stride: stride(3),
            row_stride: stride(2),
            col_stride: stride(1),
        }
    }

    /// Rows that lie one after the other, `row_stride` apart.
    pub fn rows(address: u64, dtype: DType, row_stride: usize) -> Self {
        Self { address, dtype, batch_stride: 0, row_stride, col_stride: 1 }
    }

    pub fn transposed(self) -> Self {
        Self { row_stride: self.col_stride, col_stride: self.row_stride, ..self }
    }

    /// The part of `shape` that starts at (batch, row, column).
    pub fn window(self, [batch, row, col]: [usize; 3], shape: [usize; 3]) -> Self {
        let stride = |axis: usize, stride: usize| if shape[axis] > 1 { stride } else { 0 };
        Self {
            address: self.address_of(batch, row, col),
            batch_stride: stride(0, self.batch_stride),
            row_stride: stride(1, self.row_stride),
            col_stride: stride(2, self.col_stride),
            ..self
        }
    }

    /// The address of one element.
    pub fn address_of(&self, batch: usize, row: usize, col: usize) -> u64 {
        let offset = batch * self.batch_stride + row * self.row_stride + col * self.col_stride;
        self.address + (offset * self.dtype.size()) as u64
    }
}
