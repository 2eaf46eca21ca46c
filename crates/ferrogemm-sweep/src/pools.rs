//! Device memory that all cases share.

use ferrogemm::internals::{Output, Part};
use ferrogemm::{DType, Device, Result, Tensor};

/// Where each pool starts. Planning needs only their alignment.
#[derive(Clone, Copy)]
pub struct Pools {
    /// FP8, FP4 or INT4.
    pub codes: u64,
    /// BF16, whose bits serve as FP16 too.
    pub halves: u64,
    pub scales: u64,
    /// E8M0 or E4M3, whose bytes serve as zero points too.
    pub scale_codes: u64,
    pub out: u64,
    pub offsets: u64,
}

impl Pools {
    pub const IMAGINARY: Self = Self {
        codes: 1 << 40,
        halves: 2 << 40,
        scales: 3 << 40,
        scale_codes: 4 << 40,
        out: 5 << 40,
        offsets: 6 << 40,
    };

    pub fn of(self, part: Part, dtype: DType) -> u64 {
        match (part, dtype.size()) {
            (Part::Values(_), 1) => self.codes,
            (Part::Values(_), _) => self.halves,
            (Part::Scales(_), 1) | (Part::ZeroPoints(_), _) => self.scale_codes,
            (Part::Scales(_), _) => self.scales,
            (Part::Offsets, _) => self.offsets,
        }
    }
}

/// The room that [`view`] needs.
pub fn bytes(Output { dtype, shape }: &Output) -> usize {
    let padded_rows = shape
        .iter()
        .rev()
        .enumerate()
        .map(|(axis, size)| size.next_multiple_of(if axis == 1 { 4 } else { 1 }));
    (padded_rows.product::<usize>() * dtype.size()).next_multiple_of(1024)
}

/// A row-major tensor, or one whose matrices lie by column.
///
/// # Safety
/// Before the result is read, there must be [`bytes`] of memory at `address`.
pub unsafe fn view(
    address: u64,
    Output { dtype, shape }: &Output,
    by_column: bool,
) -> Result<Tensor<'static>> {
    let mut strides: Vec<usize> =
        (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
    if let ([.., rows, _], [.., down, across], true) = (&shape[..], &mut strides[..], by_column) {
        (*down, *across) = (1, rows.next_multiple_of(4));
    }
    // SAFETY: passed on from the caller.
    unsafe { Tensor::from_raw_parts(address, *dtype, Device::Cuda(0), shape, &strides) }
}
