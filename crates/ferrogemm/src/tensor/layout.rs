//! Shapes and strides, and the arithmetic that keeps a view inside its memory.

use std::array;

use crate::{Error, Result};

pub(crate) const MAX_RANK: usize = 5;

/// Sizes and element strides, outermost first. Axes past the rank have size one, so that loops over
/// all of them unroll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Layout {
    #[inline(always)]
    pub fn new(shape: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = checked_rank(shape)?;
        if strides.len() != rank {
            return Err(Error::invalid("strides", format!("{rank} strides"), strides.len()));
        }
        let padded = |entries: &[usize]| array::from_fn(|axis| *entries.get(axis).unwrap_or(&1));
        Ok(Self { rank, shape: padded(shape), strides: padded(strides) })
    }

    pub fn row_major(shape: &[usize]) -> Result<Self> {
        let rank = checked_rank(shape)?;
        let mut strides = [1_usize; MAX_RANK];
        for axis in (1..rank).rev() {
            strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
        }
        Self::new(shape, &strides[..rank])
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Elements from the first to one past the last, or `None` if that overflows.
    #[inline(always)]
    pub fn span(&self) -> Option<usize> {
        if self.is_empty() {
            return Some(0);
        }
        let mut span = 1_usize;
        for axis in 0..MAX_RANK {
            span = span.checked_add((self.shape[axis] - 1).checked_mul(self.strides[axis])?)?;
        }
        Some(span)
    }

    /// Exchanges the last two axes. Vectors and scalars stay as they are.
    #[inline]
    pub fn transposed(mut self) -> Self {
        if self.rank >= 2 {
            self.shape.swap(self.rank - 2, self.rank - 1);
            self.strides.swap(self.rank - 2, self.rank - 1);
        }
        self
    }

    /// The same elements with all axes but the last as one, if a single stride reaches them in order.
    pub fn as_matrix(&self) -> Option<Self> {
        let mut axes = self.axes().rev();
        let (cols, col_stride) = axes.next()?;
        let mut moving = axes.filter(|&(size, _)| size != 1);
        let (mut rows, row_stride) = moving.next().unwrap_or((1, cols));
        for (size, stride) in moving {
            if !self.is_empty() && rows.checked_mul(row_stride) != Some(stride) {
                return None;
            }
            rows = rows.checked_mul(size)?;
        }
        Self::new(&[rows, cols], &[row_stride, col_stride]).ok()
    }

    /// Whether each axis steps over everything that the smaller strides reach, so that no two
    /// indices share an element.
    pub fn is_one_to_one(&self) -> bool {
        // Innermost first, which is usually sorted already.
        let mut axes = [(1, 0); MAX_RANK];
        axes.iter_mut().zip(self.axes().rev()).for_each(|(slot, axis)| *slot = axis);
        let axes = &mut axes[..self.rank];
        axes.sort_unstable_by_key(|&(_, stride)| stride);
        let mut reach = 0;
        self.is_empty()
            || axes.iter().filter(|&&(size, _)| size > 1).all(|&(size, stride)| {
                let clear = stride > reach;
                reach += (size - 1) * stride;
                clear
            })
    }

    /// Pairs of size and stride.
    pub fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        self.shape().iter().copied().zip(self.strides().iter().copied())
    }
}

fn checked_rank(shape: &[usize]) -> Result<usize> {
    if shape.len() > MAX_RANK {
        return Err(Error::invalid("shape", format!("at most {MAX_RANK} axes"), shape.len()));
    }
    Ok(shape.len())
}
