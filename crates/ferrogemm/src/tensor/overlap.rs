//! Whether two views can touch the same bytes.

use super::Tensor;

impl Tensor<'_> {
    /// Whether both views name the same elements in the same order.
    pub(crate) fn is_same_view(&self, other: &Tensor<'_>) -> bool {
        let same_steps = (self.layout.axes().zip(other.strides()))
            .all(|((size, stride), &other_stride)| size <= 1 || stride == other_stride);
        (self.address, self.dtype, self.device) == (other.address, other.dtype, other.device)
            && self.shape() == other.shape()
            && same_steps
    }

    /// False only if the views are certainly disjoint. Besides separate address ranges, it
    /// recognises interleaved slices of one buffer, such as two column ranges of a matrix.
    pub(crate) fn may_overlap(&self, other: &Tensor<'_>) -> bool {
        if self.device != other.device || self.layout.is_empty() || other.layout.is_empty() {
            return false;
        }
        let end = |view: &Tensor<'_>| {
            let span = view.layout.span().expect("every view fits the address space");
            view.address + (span * view.dtype.size()) as u64
        };
        if end(self) <= other.address || end(other) <= self.address {
            return false;
        }
        let mut periods = self.byte_axes().chain(other.byte_axes()).map(|(_, step)| step);
        !periods.any(|period| {
            let (mine, theirs) = (self.address % period, other.address % period);
            let gap = (theirs + period - mine) % period;
            self.bytes_within(period) <= gap && other.bytes_within(period) <= period - gap
        })
    }

    /// The span of the axes whose steps are not multiples of `period`.
    fn bytes_within(&self, period: u64) -> u64 {
        let moving = self.byte_axes().filter(|(_, step)| !step.is_multiple_of(period));
        self.dtype.size() as u64 + moving.map(|(size, step)| (size - 1) * step).sum::<u64>()
    }

    /// Sizes and byte steps of the axes that move.
    fn byte_axes(&self) -> impl Iterator<Item = (u64, u64)> + '_ {
        (self.layout.axes().filter(|&(size, stride)| size > 1 && stride > 0))
            .map(|(size, stride)| (size as u64, (stride * self.dtype.size()) as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn never_calls_views_that_share_an_element_disjoint() {
        let data = [0.0_f32; 64];
        let whole = Tensor::from_slice(&data, &[64]).unwrap();
        let mut views = Vec::new();
        for offset in [0, 1, 3, 4, 9] {
            for (shape, strides) in
                [([3, 2], [8, 1]), ([2, 4], [8, 1]), ([4, 3], [1, 6]), ([3, 3], [12, 2])]
            {
                let cells = (0..shape[0]).flat_map(|i| {
                    (0..shape[1]).map(move |j| offset + i * strides[0] + j * strides[1])
                });
                views.push((
                    whole.as_strided(offset, &shape, &strides).unwrap(),
                    cells.collect::<Vec<_>>(),
                ));
            }
        }
        for (first, first_cells) in &views {
            for (second, second_cells) in &views {
                let shared = first_cells.iter().any(|cell| second_cells.contains(cell));
                assert!(!shared || first.may_overlap(second), "{first:?} {second:?}");
            }
        }
    }

    #[test]
    fn column_ranges_of_one_matrix_are_disjoint() {
        let data = [0.0_f32; 32];
        let whole = Tensor::from_slice(&data, &[32]).unwrap();
        let left = whole.as_strided(0, &[4, 5], &[8, 1]).unwrap();
        assert!(!left.may_overlap(&whole.as_strided(5, &[4, 3], &[8, 1]).unwrap()));
        assert!(left.may_overlap(&whole.as_strided(4, &[4, 3], &[8, 1]).unwrap()));
    }
}
