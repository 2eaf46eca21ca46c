//! The rows of tensors with any leading axes, numbered by one index.

use crate::Tensor;
use crate::tensor::Matrices;

/// All of a tensor's axes but the last.
const MAX_AXES: usize = 4;

/// Leading axes, innermost first. Neighbours are joined where one stride serves both in every tensor.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowAxes {
    /// Ones follow those that are in use.
    pub sizes: [usize; MAX_AXES],
    /// The tensors' axis that gives each its stride.
    sources: [Option<usize>; MAX_AXES],
    rank: usize,
}

impl RowAxes {
    /// The tensors have one shape, of at least one axis.
    pub fn shared_by(tensors: &[&Tensor<'_>]) -> Self {
        let shape = tensors[0].shape();
        let (mut sizes, mut sources) = ([1_usize; MAX_AXES], [None; MAX_AXES]);
        if shape.contains(&0) {
            return Self { sizes: [0; MAX_AXES], sources, rank: shape.len() };
        }
        let mut last = 0;
        for axis in (0..shape.len() - 1).rev().filter(|&axis| shape[axis] > 1) {
            let continues = |inner: usize| {
                let mut strides = tensors.iter().map(|tensor| tensor.strides());
                strides.all(|of| of[inner].checked_mul(sizes[last]) == Some(of[axis]))
            };
            last += usize::from(!sources[last].is_none_or(continues));
            sources[last].get_or_insert(axis);
            sizes[last] *= shape[axis];
        }
        Self { sizes, sources, rank: shape.len() }
    }

    /// It cannot overflow, since an output has that many distinct rows.
    pub fn count(&self) -> usize {
        self.sizes.iter().product()
    }

    pub fn rows(&self, tensor: &Tensor<'_>) -> Rows {
        let strides = self.sources.map(|axis| axis.map_or(0, |axis| tensor.strides()[axis]));
        Rows { strides, ..Rows::repeated(tensor) }
    }

    /// For tensors of two or three axes.
    pub fn rows_of_stack(&self, stack: Matrices) -> Rows {
        let stride =
            |axis| if axis + 2 == self.rank { stack.row_stride } else { stack.batch_stride };
        Rows { strides: self.sources.map(|axis| axis.map_or(0, stride)), ..Rows::first_of(stack) }
    }
}

/// One tensor's rows along some [`RowAxes`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Rows {
    pub first: Matrices,
    pub strides: [usize; MAX_AXES],
}

impl Rows {
    /// The tensor's first row, for every index.
    pub fn repeated(tensor: &Tensor<'_>) -> Self {
        Self::first_of(Matrices::of(tensor))
    }

    fn first_of(stack: Matrices) -> Self {
        Self { first: Matrices { batch_stride: 0, row_stride: 0, ..stack }, strides: [0; MAX_AXES] }
    }

    pub fn row(&self, axes: &RowAxes, mut index: usize) -> Matrices {
        let mut row = self.first;
        for (size, stride) in axes.sizes.into_iter().zip(self.strides) {
            row.address += (index % size * stride * row.dtype.size()) as u64;
            index /= size;
        }
        row
    }
}
