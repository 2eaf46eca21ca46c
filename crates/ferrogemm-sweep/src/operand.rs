//! Operands of each format, laid out in pools of device memory.

use ferrogemm::DType::{BF16, E4M3, E8M0, F32, U8};
use ferrogemm::internals::SideFormat;
use ferrogemm::{DType, Device, Operand, Result, Tensor};

/// Where each pool starts. Planning needs only their alignment.
#[derive(Clone, Copy)]
pub struct Pools {
    /// FP8 or FP4.
    pub codes: u64,
    pub bf16: u64,
    pub scales: u64,
    /// E8M0 or E4M3.
    pub scale_codes: u64,
    pub out: u64,
    pub offsets: u64,
}

impl Pools {
    pub const IMAGINARY: Self = Self {
        codes: 1 << 40,
        bf16: 2 << 40,
        scales: 3 << 40,
        scale_codes: 4 << 40,
        out: 5 << 40,
        offsets: 6 << 40,
    };
}

/// An operand's values, and the type of its scales with their rows and depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format(pub DType, pub Option<(DType, usize, usize)>);

pub const WIDE: Format = Format(BF16, None);
pub const TOKEN_FP8: Format = Format(E4M3, Some((F32, 1, 128)));
pub const MXFP8: Format = Format(E4M3, Some((E8M0, 1, 32)));
pub const MXFP4: Format = Format(U8, Some((E8M0, 1, 32)));

impl Format {
    fn stored_depth(self, k: usize) -> usize {
        if self.0 == U8 { k / 2 } else { k }
    }

    /// Of the values and of the scales.
    pub fn bytes(self, matrices: usize, rows: usize, k: usize) -> [usize; 2] {
        let scales = self.1.map_or(0, |(dtype, _, depth)| k.div_ceil(depth) * dtype.size());
        [self.stored_depth(k) * self.0.size(), scales]
            .map(|line| (matrices * rows.next_multiple_of(4) * line).next_multiple_of(1024))
    }

    /// # Safety
    /// Before the result is read, the pools must hold [`Format::bytes`] from these offsets on.
    pub unsafe fn operand(
        self,
        pools: Pools,
        [of_values, of_scales]: [usize; 2],
        matrices: Option<usize>,
        [rows, k]: [usize; 2],
    ) -> Result<Operand<'static>> {
        let stack = |address, dtype, [rows, cols]: [usize; 2], [down, across]: [usize; 2]| {
            let skipped = usize::from(matrices.is_none());
            let (shape, strides) =
                ([matrices.unwrap_or(1), rows, cols], [rows * cols, down, across]);
            // SAFETY: passed on from the caller.
            unsafe { view(address, dtype, &shape[skipped..], &strides[skipped..]) }
        };
        let (pool, len) =
            (if self.0 == BF16 { pools.bf16 } else { pools.codes }, self.stored_depth(k));
        let values = stack(pool + of_values as u64, self.0, [rows, len], [len, 1])?;
        let Some((dtype, span, depth)) = self.1 else { return Ok(values.into()) };
        let (pool, count) =
            (if dtype == F32 { pools.scales } else { pools.scale_codes }, k.div_ceil(depth));
        let strides =
            if (dtype, span) == (F32, 1) { [1, rows.next_multiple_of(4)] } else { [count, 1] };
        let scales = stack(pool + of_scales as u64, dtype, [rows.div_ceil(span), count], strides)?;
        Ok(Operand::scaled(values, scales))
    }

    pub fn of_kernel(self, k: usize) -> SideFormat {
        SideFormat {
            values: self.0,
            scales: self.1.map(|(dtype, ..)| dtype),
            k_per_scale: self.1.map_or(128, |(.., depth)| depth as u32),
            has_aligned_scales: self.1.is_none_or(|(dtype, _, depth)| {
                (k.div_ceil(depth) * dtype.size()).is_multiple_of(4)
            }),
        }
    }
}

/// # Safety
/// As for [`Tensor::from_raw_parts`].
pub unsafe fn view(
    address: u64,
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
) -> Result<Tensor<'static>> {
    // SAFETY: passed on from the caller.
    unsafe { Tensor::from_raw_parts(address, dtype, Device::Cuda(0), shape, strides) }
}
